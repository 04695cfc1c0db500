"""A residual network of CIFAR's size, trained through `sparsenn.autograd`, beside the same one in PyTorch."""

from functools import partial

import autograd
import numpy as np
import torch
import torch.nn.functional as F

import sparsenn.autograd as nn
from harness import Sides, assert_agree, row
from rows.pretrained import photographs


def _layers(widths, blocks):
    """Each convolution's name, inputs, outputs, kernel and stride."""
    yield "stem", 3, widths[0], 3, 1
    for number, width in enumerate(np.repeat(widths, blocks).tolist()):
        inputs = widths[max(number - 1, 0) // blocks]
        yield f"{number}a", inputs, width, 3, width // inputs
        yield f"{number}b", width, width, 3, 1
        if width > inputs:
            yield f"{number}shortcut", inputs, width, 1, 2


def _features(x, layer, relu, names):
    x = relu(layer("stem", x))
    for number in range(sum(name.endswith("a") for name in names)):
        shortcut = layer(f"{number}shortcut", x) if f"{number}shortcut" in names else x
        x = relu(layer(f"{number}b", relu(layer(f"{number}a", x))) + shortcut)
    return x


def _steps(widths, blocks, batch, dtype):
    """The loss's gradient for every parameter, on patches of photographs. Both sides update their running arrays."""
    rng, strides, parameters = np.random.default_rng(0), {}, {}
    for name, inputs, outputs, kernel, strides[name] in _layers(widths, blocks):
        weight = rng.standard_normal((outputs, inputs, kernel, kernel), np.float32) / (kernel * inputs**0.5)
        parameters[name] = [weight, np.ones(outputs, np.float32), np.zeros(outputs, np.float32)]
    running = {name: np.array([[0], [1]], dtype) * arrays[1] for name, arrays in parameters.items()}
    parameters["scores"] = [rng.standard_normal((10, widths[-1]), np.float32) / 8, np.zeros(10, np.float32)]
    parameters = {name: [each.astype(dtype) for each in arrays] for name, arrays in parameters.items()}
    images = (
        photographs(4)
        .unfold(2, 32, 32)
        .unfold(3, 32, 32)
        .permute(0, 2, 3, 4, 5, 1)
        .reshape(-1, 32, 32, 3)[:batch]
        .numpy()
        .astype(dtype)
    )
    labels = rng.integers(10, size=batch)

    def our_loss(parameters):
        def layer(name, x):
            weight, *affine = parameters[name]
            y = nn.conv2d(x, weight, None, strides[name], weight.shape[2] // 2, channels_last=True)
            return nn.batch_norm(y, *running[name], *affine, training=True, channels_last=True)

        x = _features(images, layer, nn.relu, strides)
        pooled = nn.avg_pool2d(x, x.shape[1], channels_last=True).reshape(batch, -1)
        return nn.cross_entropy(nn.linear(pooled, *parameters["scores"]), labels)

    def ours():
        return [each for arrays in autograd.grad(our_loss)(parameters).values() for each in arrays]

    def in_pytorch(layout):
        def leaf(array):
            return (
                torch.tensor(array).to(memory_format=layout) if array.ndim == 4 else torch.tensor(array)
            ).requires_grad_()

        leaves = {name: [*map(leaf, arrays)] for name, arrays in parameters.items()}
        x, statistics = (
            torch.tensor(images).movedim(3, 1).contiguous(memory_format=layout),
            {name: torch.tensor(each) for name, each in running.items()},
        )

        def layer(name, x):
            weight, *affine = leaves[name]
            y = F.conv2d(x, weight, None, strides[name], weight.shape[2] // 2)
            return F.batch_norm(y, *statistics[name], *affine, training=True)

        def theirs():
            pooled = F.adaptive_avg_pool2d(_features(x, layer, partial(F.relu, inplace=True), strides), 1).flatten(1)
            loss = F.cross_entropy(F.linear(pooled, *leaves["scores"]), torch.from_numpy(labels))
            return torch.autograd.grad(loss, [each for arrays in leaves.values() for each in arrays])

        return theirs

    peers = {"PyTorch": in_pytorch(torch.contiguous_format), "PyTorch, channels last": in_pytorch(torch.channels_last)}
    return ours, peers


def step(widths, blocks, batch):
    def check():
        """In float64. In float32, ReLUs at 0 fall either way, and PyTorch's own layouts differ as much as we do."""
        ours, peers = _steps(widths, blocks, 8, np.float64)
        for peer in peers.values():
            assert_agree(ours(), peer())

    return Sides(*_steps(widths, blocks, batch, np.float32), check=check)


TABLES = {
    "models": [
        row("ResNet-20 training step in NumPy, 128 images of 32×32", 1.3, step, (16, 32, 64), 3, 128, headline=True),
        row("ResNet-18 training step in NumPy, 32 images of 32×32", 1.3, step, (64, 128, 256, 512), 2, 32),
    ]
}
