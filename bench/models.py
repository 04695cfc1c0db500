"""Whole models: LeNet, a small network on MNIST, and a transformer with only its attention swapped."""

import copy
import itertools
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F

import small_mnist
import sparsenn
import sparsenn.torch
from harness import Sides, assert_agree

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import mnist


def _torch_epoch(batches, layers, p):
    leaves = [torch.from_numpy(parameter).requires_grad_() for layer in layers for parameter in layer]
    for images, labels in batches:
        x = F.max_pool2d(torch.from_numpy(images).view(-1, 1, 28, 28), 2).flatten(1)
        x = F.dropout(F.relu(F.max_pool1d(F.linear(x, *leaves[:2]), 2)), p)
        gradients = torch.autograd.grad(F.cross_entropy(F.linear(x, *leaves[2:]), torch.from_numpy(labels)), leaves)
        with torch.no_grad():
            for leaf, gradient in zip(leaves, gradients, strict=True):
                leaf.sub_(gradient, alpha=small_mnist.RATE)


def _numpy_epoch(batches, layers, p):
    (w1, b1), (w2, b2) = layers
    rng = np.random.default_rng(0)
    for images, labels in batches:
        x = images.reshape(-1, 28, 28)
        x = np.maximum(x[:, ::2], x[:, 1::2])
        x = np.maximum(x[..., ::2], x[..., 1::2]).reshape(len(x), -1)
        wide = x @ w1.T + b1
        is_left, hidden = wide[:, ::2] >= wide[:, 1::2], np.maximum(wide[:, ::2], wide[:, 1::2])
        factors = ((hidden > 0) & (rng.random(hidden.shape, np.float32) >= p)) * np.float32(1 / (1 - p))
        hidden *= factors
        scores = hidden @ w2.T + b2
        dscores = np.exp(scores - scores.max(1, keepdims=True))
        dscores /= dscores.sum(1, keepdims=True)
        dscores[np.arange(len(x)), labels] -= 1
        dscores *= small_mnist.RATE / len(x)
        dhidden = dscores @ w2 * factors
        wide[:, ::2], wide[:, 1::2] = dhidden * is_left, dhidden * ~is_left
        for parameter, step in ((w1, wide.T @ x), (b1, wide.sum(0)), (w2, dscores.T @ hidden), (b2, dscores.sum(0))):
            parameter -= step


def mnist_epoch():
    """We start from CSR batches, and the peers from dense ones."""
    rng = np.random.default_rng(0)
    full, start = mnist.in_batches(*mnist.load(rng)[0], small_mnist.BATCH), small_mnist.initial_layers(rng)
    stored = [(sp.csr_array(images), labels) for images, labels in full]

    def epoch(name, p=small_mnist.DROPOUT, count=None):
        layers = copy.deepcopy(start)
        if name == "ours":
            small_mnist.train_epoch(stored[:count], layers, rng, p)
        else:
            (_torch_epoch if name == "PyTorch" else _numpy_epoch)(full[:count], layers, p)
        return [after - before for pair in zip(layers, start, strict=True) for after, before in zip(*pair, strict=True)]

    def check():
        for name in ("PyTorch", "NumPy"):
            assert_agree(epoch("ours", 0.0, 2), epoch(name, 0.0, 2))

    return Sides(
        lambda: epoch("ours"), {name: lambda name=name: epoch(name) for name in ("PyTorch", "NumPy")}, check=check
    )


def _torch_lenet(layers, memory_format):
    """The same network as the example's, whose hidden layer takes its inputs with the channels last."""
    (w1, b1), (w2, b2), (w3, b3), (w4, b4) = [map(torch.tensor, layer) for layer in layers]
    is_last = memory_format == torch.channels_last
    w3 = w3 if is_last else w3.view(512, 49, 64).mT.reshape(512, -1)
    filters = [weight.to(memory_format=memory_format) for weight in (w1, w2)]
    leaves = [leaf.requires_grad_() for leaf in (filters[0], b1, filters[1], b2, w3, b3, w4, b4)]

    def step(pixels, labels, p):
        x = torch.from_numpy(pixels).view(-1, 1, 28, 28).to(memory_format=memory_format)
        for weight, bias in (leaves[:2], leaves[2:4]):
            x = F.relu(F.max_pool2d(F.conv2d(x, weight, bias, padding=2), 2))
        x = F.dropout(F.relu(F.linear((x.permute(0, 2, 3, 1) if is_last else x).flatten(1), *leaves[4:6])), p)
        gradients = torch.autograd.grad(F.cross_entropy(F.linear(x, *leaves[6:]), torch.from_numpy(labels)), leaves)
        with torch.no_grad():
            for leaf, gradient in zip(leaves, gradients, strict=True):
                leaf.sub_(gradient, alpha=mnist.RATE)
        return leaves

    return step


def lenet_step():
    """On real digits, from weights that have had an epoch's training, so that the zeros are a real network's."""
    rng = np.random.default_rng(0)
    batches, layers = mnist.in_batches(*mnist.load(rng)[0])[:-1], mnist.initial_layers(rng)
    for seed, batch in enumerate(batches):
        mnist.train_step(*batch, layers, seed=seed)
    formats = {"PyTorch": torch.contiguous_format, "PyTorch, channels last": torch.channels_last}

    def check():
        mnist.train_step(*batches[0], ours := copy.deepcopy(layers), p=0.0)
        for memory_format in formats.values():
            theirs = _torch_lenet(layers, memory_format)(*batches[0], 0.0)
            assert_agree([ours[0][0], ours[1][0], ours[3][0]], [theirs[0], theirs[2], theirs[6]])

    def stepper(step):
        upcoming = itertools.cycle(batches)
        return lambda: step(*next(upcoming), p=mnist.DROPOUT)

    peers = {name: stepper(_torch_lenet(layers, memory_format)) for name, memory_format in formats.items()}
    return Sides(stepper(partial(mnist.train_step, layers=copy.deepcopy(layers))), peers, check=check)


class Transformer(torch.nn.Module):
    """Two pre-norm layers of width 256 with four heads, predicting the next token."""

    def __init__(self, width=256, heads=4, tokens=256):
        super().__init__()
        self.heads, self.embed, self.read_out = heads, torch.nn.Embedding(tokens, width), torch.nn.Linear(width, tokens)
        sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        self.layers = torch.nn.ModuleList(
            torch.nn.ModuleList(torch.nn.Linear(*size) for size in sizes) for _ in range(2)
        )

    def forward(self, text, attention, p):
        x = self.embed(text)
        for project, mix, widen, narrow in self.layers:
            q, k, v = project(F.layer_norm(x, x.shape[-1:])).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            x = x + mix(attention(q, k, v, dropout_p=p).transpose(1, 2).flatten(2))
            x = x + narrow(F.gelu(widen(F.layer_norm(x, x.shape[-1:]))))
        return F.cross_entropy(self.read_out(x)[0, :-1], text[0, 1:])


ATTENTIONS = {"ours": sparsenn.torch.scaled_dot_product_attention, "PyTorch": F.scaled_dot_product_attention}


def _trainer():
    torch.manual_seed(0)
    model, text = Transformer(), torch.randint(256, (1, 2048))
    optimiser = torch.optim.SGD(model.parameters(), 1e-3)

    def step(name, p=0.1, length=None, learn=True):
        optimiser.zero_grad()
        model(text[:, :length], ATTENTIONS[name], p).backward()
        if learn:
            optimiser.step()
        return [parameter.grad for parameter in model.parameters()]

    return step


def _peak_growth(name):
    return subprocess.run([sys.executable, __file__, name], check=True, capture_output=True, text=True).stdout.strip()


def transformer_step(against_one_thread=False):
    step = _trainer()

    def check():
        assert_agree(step("ours", 0.0, learn=False), step("PyTorch", 0.0, learn=False))

    def on_threads(count):
        sparsenn.set_num_threads(count)
        step("ours")

    if against_one_thread:
        return Sides(lambda: on_threads(2), {"our ops on one thread": lambda: on_threads(1)}, check=check)
    step("ours")  # so that the measured process loads the kernels and doesn't compile them
    note = f"A transformer step grows the process by {_peak_growth('ours')} with sparsenn's attention, "
    note += f"and by {_peak_growth('PyTorch')} with PyTorch's (peak resident size, after a short warm-up step)."
    return Sides(lambda: step("ours"), {"PyTorch": lambda: step("PyTorch")}, check=check, note=note)


def _peak_mib():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


if __name__ == "__main__":
    train = _trainer()
    train(sys.argv[1], length=64)
    if sys.platform == "linux":
        before = _peak_mib()
        train(sys.argv[1])
        print(f"{_peak_mib() - before:.0f} MiB")
    else:
        print("an unmeasured amount")
