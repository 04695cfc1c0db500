"""Convolution and linear on the zeros that networks have, and the models made of them."""

from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F

import engines
import models
import sparsenn
import sparsenn.torch
from harness import Sides, assert_agree, row
from peers import in_torch_layouts, onnx_op, torch_call, torch_step
from workloads import linear, normal, step

C, FILTERS = (16, 128, 28, 28), (128, 128, 3, 3)
LAYER = (1024, 3072, 768)


def last(x):
    return np.ascontiguousarray(np.moveaxis(x, 1, -1))


def convolution(shape, filters, density=1.0, weights=1.0, channels_last=True, dtype=np.float32, **options):
    """Shapes are given with the channels first. Peers get their better layout, unless we are held to channels first."""
    x, weight, axes = normal(shape, dtype, density), normal(filters, dtype, weights, seed=1), len(shape) - 2
    theirs, held = partial(getattr(F, f"conv{axes}d"), **options), last(x) if channels_last else x
    peers = (
        in_torch_layouts(partial(torch_call, theirs), x, weight)
        if channels_last
        else {"PyTorch": torch_call(theirs, x, weight)}
    )
    if dtype == np.float32:
        attributes = {"pads": [options.get("padding", 0)] * 2 * axes, "strides": [options.get("stride", 1)] * axes}
        peers["ONNX Runtime"] = partial(
            onnx_op("Conv", x, constants=[weight], group=options.get("groups", 1), **attributes), x
        )
    ours = partial(getattr(sparsenn, f"conv{axes}d"), held, weight, channels_last=channels_last, **options)

    def check():
        y = np.moveaxis(ours(), -1, 1) if channels_last else ours()
        for peer in peers.values():
            assert_agree(y, peer())

    return Sides(ours, peers, check=check)


def _checked_step(ours, peers, channels_last=True):
    def check():
        dx, *others = ours()
        for peer in peers.values():
            assert_agree((np.moveaxis(dx, -1, 1) if channels_last else dx, *others), peer())

    return Sides(ours, peers, check=check)


def convolution_step(x_density=1.0, dy_density=1.0):
    x, weight, dy = normal(C, density=x_density), normal(FILTERS, seed=1), normal(C, density=dy_density, seed=2)
    bias = normal(FILTERS[0], seed=3)
    peers = in_torch_layouts(lambda *arrays: torch_step(partial(F.conv2d, padding=1), *arrays, bias), dy, x, weight)
    ours = step(sparsenn.conv2d, last(dy), last(x), weight, bias, padding=1, channels_last=True)
    return _checked_step(ours, peers)


def transposed_step(kernel, density, channels_last=True):
    """As in a decoder: it doubles the size of C's input, and halves its channels. Only `x` follows a ReLU."""
    x, weight, bias = normal(C, density=density), normal((128, 64, kernel, kernel), seed=1), normal(64, seed=3)
    dy, options = normal((C[0], 64, 56, 56), seed=2), {"stride": 2, "padding": kernel // 2 - 1}
    theirs, layout = partial(F.conv_transpose2d, **options), last if channels_last else np.asarray
    peers = in_torch_layouts(lambda *arrays: torch_step(theirs, *arrays, bias), dy, x, weight)
    ours = step(sparsenn.conv_transpose2d, layout(dy), layout(x), weight, bias, channels_last=channels_last, **options)
    return _checked_step(ours, peers, channels_last)


def batch_norm_step(shape, channels_last=True):
    x, dy, (weight, bias) = normal(shape), normal(shape, seed=1), normal((2, shape[1]), seed=2)
    running, layout = np.ones((2, shape[1]), np.float32), last if channels_last else np.asarray

    def theirs(x, weight, bias):
        return F.batch_norm(x, *torch.from_numpy(running), weight, bias, training=True)

    peers = in_torch_layouts(lambda dy, x: torch_step(theirs, dy, x, weight, bias), dy, x)
    ours = step(sparsenn.batch_norm, layout(dy), layout(x), *running, weight, bias, True, channels_last=channels_last)
    return _checked_step(ours, peers, channels_last)


def causal_step():
    x, weight, bias, dy = (
        normal((16, 25, 4096)),
        normal((30, 25, 7), seed=1),
        normal(30),
        normal((16, 30, 4096), seed=2),
    )
    theirs = torch_step(
        lambda x, weight, bias: F.conv1d(F.pad(x, (48, 0)), weight, bias, dilation=8), dy, x, weight, bias
    )
    return Sides(step(sparsenn.conv1d, dy, x, weight, bias, padding="causal", dilation=8), {"PyTorch": theirs})


def feed_forward(density):
    sides = linear("dense", density, LAYER, "C")
    x, weight = normal(LAYER[:2], density=density), normal(LAYER[:0:-1], seed=1)
    sides.peers["ONNX Runtime"] = partial(onnx_op("MatMul", x, constants=[np.ascontiguousarray(weight.T)]), x)
    return sides


def on_tensors():
    x, weight = torch.from_numpy(normal(LAYER[:2])), torch.from_numpy(normal(LAYER[:0:-1], seed=1))
    return Sides(lambda: sparsenn.torch.linear(x, weight), {"PyTorch": lambda: F.linear(x, weight)})


def relu_layers(batch, width=420, depth=10):
    weights = [
        np.asfortranarray(normal((width, width), seed=seed) * np.float32((2 / width) ** 0.5)) for seed in range(depth)
    ]
    sample, tensors = normal((batch, width)), list(map(torch.from_numpy, weights))

    def through(layer, x, weights):
        for weight in weights:
            x = layer(x, weight)
        return x

    network = torch.nn.Sequential()
    for tensor in tensors:
        network.extend([torch.nn.Linear(width, width, bias=False), torch.nn.ReLU()])
        network[-2].weight.data = tensor
    peers = {
        **engines.as_peers(network.eval(), torch.from_numpy(sample)),
        "NumPy": partial(through, lambda x, weight: np.maximum(x @ weight.T, 0), sample, weights),
        "PyTorch": partial(through, lambda x, weight: F.relu(F.linear(x, weight)), torch.from_numpy(sample), tensors),
    }
    return Sides(partial(through, lambda x, weight: sparsenn.relu(sparsenn.linear(x, weight)), sample, weights), peers)


def embedding_step(is_text, rows=256, columns=200_000, per_row=200, outputs=128, rate=0.01):
    """Forward, the weight's gradient and the update. In text, a word's frequency is the inverse of its rank."""
    rng = np.random.default_rng(0)
    words = (
        (columns ** rng.random((rows, per_row))).astype(int) if is_text else rng.integers(columns, size=(rows, per_row))
    )
    x = sp.csr_array((normal(words.size), (np.repeat(np.arange(rows), per_row), words.ravel())), shape=(rows, columns))
    table, dy = normal((columns, outputs), seed=1), normal((rows, outputs), seed=2)
    bag = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(table), False, mode="sum", sparse=True, include_last_offset=True
    )
    optimiser, weight = torch.optim.SGD(bag.parameters(), rate), table.T
    entries, upstream = [torch.from_numpy(part) for part in (x.indices, x.indptr, x.data)], torch.from_numpy(dy)

    def ours():
        _, backward = sparsenn.vjp(sparsenn.linear, x, weight)
        used, steps = backward(rate * dy, need_dx=False, dweight_columns=True)[1]
        weight[:, used] -= steps
        return table

    def theirs():
        optimiser.zero_grad()
        bag(*entries).backward(upstream)
        optimiser.step()
        return bag.weight

    return Sides(ours, {"PyTorch": theirs})


def one_row(kind, outputs=4096, inputs=4096):
    x, weight = (
        normal((1, inputs)),
        normal((outputs, inputs + 100 * (kind == "slice")), density=0.03 if kind == "csc" else 1, seed=1),
    )
    if kind == "float16":
        x, weight = (x / 64).astype(np.float16), weight.astype(np.float16)
        theirs = torch_call(F.linear, x, weight)

        def check():
            np.testing.assert_allclose(sparsenn.linear(x, weight), theirs(), atol=4e-3)

        return Sides(partial(sparsenn.linear, x, weight), {"PyTorch": theirs}, check=check)
    if kind == "unaligned":
        weight = np.frombuffer(bytearray(b"\0" + weight.tobytes()), np.float32, offset=1).reshape(weight.shape)
        return Sides(partial(sparsenn.linear, x, weight), {"PyTorch": torch_call(F.linear, x, weight)})
    weight = sp.csc_array(weight) if kind == "csc" else weight[:, :inputs]
    return Sides(partial(sparsenn.linear, x, weight), {"SciPy" if kind == "csc" else "NumPy": lambda: weight @ x[0]})


def tall_dweight():
    x = sp.random_array((100_000, 20_000), density=0.001, format="csr", dtype=np.float32, rng=0)
    dy, weight = normal((100_000, 1)), normal((1, 20_000), seed=1)
    return Sides(
        lambda: sparsenn.linear_backward(dy, x, weight, need_dx=False)[1:], {"SciPy": lambda: (x.T @ dy, dy.sum(0))}
    )


on_c = partial(convolution, C, FILTERS, padding=1)
CAPTIONS = {
    "convolution": "C is 3×3 with padding 1, from 128 to 128 channels, on 16 images of 28×28. "
    "We get channels last, unless the row says otherwise, and our time includes finding zeros and packing weights."
}
TABLES = {
    "models": [
        row("LeNet training step in NumPy, batch 64", 2, models.lenet_step, headline=True),
        row("one sample through ten ReLU layers of width 420", 1.1, relu_layers, 1, infers=True),
        row("64 samples through ten ReLU layers of width 420", 1, relu_layers, 64, infers=True),
        *[
            row(f"`EmbeddingBag` step, 256 CSR rows of 200,000 columns, 200 {kind} each", 1.5, embedding_step, is_text)
            for kind, is_text in [("uniform draws", False), ("words by Zipf's law", True)]
        ],
    ],
    "convolution": [
        row("C, full", 0.9, on_c),
        *[
            row(f"C, x {share:.0%} nonzero", floor, on_c, share)
            for share, floor in [(0.5, 1.25), (0.25, 2), (0.1, 3.5)]
        ],
        row("step on C, full", 0.9, convolution_step),
        row("step on C, x 50% and dy 15% nonzero", 1.8, convolution_step, 0.5, 0.15, headline=True),
        *[
            row(
                f"transposed {kernel}×{kernel} step, stride 2, 128 to 64 channels, {data}",
                floor,
                transposed_step,
                kernel,
                share,
            )
            for kernel in (2, 4)
            for data, share, floor in [("full", 1.0, 0.95), ("x 50% nonzero", 0.5, 1.25)]
        ],
        row("transposed 4×4 step, full, our channels first", None, transposed_step, 4, 1.0, channels_last=False),
        row("C with 5% of the weights", 3, on_c, weights=0.05),
        row("C, x 50% nonzero, channels first on every side", 1.15, on_c, 0.5, channels_last=False),
        row(
            "1×1, 256 to 64 channels, 16 of 56×56, x 50% nonzero",
            1.1,
            convolution,
            (16, 256, 56, 56),
            (64, 256, 1, 1),
            0.5,
        ),
        row(
            "depthwise 3×3, 128 channels, 16 of 56×56, full",
            0.9,
            convolution,
            (16, 128, 56, 56),
            (128, 1, 3, 3),
            padding=1,
            groups=128,
        ),
        *[
            row(f"C in groups of {size}, full", 0.9, convolution, C, (128, size, 3, 3), padding=1, groups=128 // size)
            for size in (4, 8, 32)
        ],
        row(
            "7×7, stride 2, 3 to 64 channels, 8 of 224×224, full",
            0.9,
            convolution,
            (8, 3, 224, 224),
            (64, 3, 7, 7),
            padding=3,
            stride=2,
        ),
        row("causal conv1d step, (16, 25, 4096) to 30 channels, kernel 7, dilation 8, full", 1, causal_step),
        row(
            "3×3, 100 to 77 channels, 8 of 30×30, x 25% nonzero",
            1,
            convolution,
            (8, 100, 30, 30),
            (77, 100, 3, 3),
            0.25,
            padding=1,
        ),
        row("C with stride 2, x 25% nonzero", 1, on_c, 0.25, stride=2),
        row("C on one image, x 25% nonzero", 1, convolution, (1, *C[1:]), FILTERS, 0.25, padding=1),
        row("C in float64, x 25% nonzero", 1, on_c, 0.25, dtype=np.float64),
        row(
            "3×3×3, 64 channels, 2 of 16×16×16, x 25% nonzero",
            1,
            convolution,
            (2, 64, 16, 16, 16),
            (64, 64, 3, 3, 3),
            0.25,
            padding=1,
        ),
    ],
    "layers": [
        row("batch norm step on X", 1.3, batch_norm_step, (32, 64, 56, 56), headline=True),
        row("batch norm step on X, our channels first", 1.3, batch_norm_step, (32, 64, 56, 56), channels_last=False),
        row("batch norm step (128, 256, 4, 4)", None, batch_norm_step, (128, 256, 4, 4)),
    ],
    "linear": [
        row(f"linear, (1024, 3072) to 768, weight in C order, x {share:.0%} nonzero", floor, feed_forward, share)
        for share, floor in [(1, 0.95), (0.5, 1.15), (0.25, 1.6), (0.1, 3), (0.03, 5)]
    ]
    + [row("`sparsenn.torch.linear`, (1024, 3072) to 768, full, against PyTorch alone", None, on_tensors)],
    "cliffs": [
        row("float16 linear, one row, 4096²", 0.9, one_row, "float16"),
        row("one row by an unaligned (50257, 768) weight", 0.9, one_row, "unaligned", 50257, 768),
        row("one row by a column slice of a weight, 4096²", 0.9, one_row, "slice"),
        row("one row by a 3% CSC weight, 4096²", 0.8, one_row, "csc"),
        row("dweight for a 0.1% CSR (100,000, 20,000), one output", 0.8, tall_dweight),
    ],
}
