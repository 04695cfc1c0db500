"""Pooling with channels last, average pooling, and the overhead of a small pool."""

from functools import partial

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F

import sparsenn
from harness import Sides, row
from peers import in_torch_layouts, threaded_copy, torch_call, torch_step
from workloads import normal, step

X = (32, 64, 56, 56)


def _sides(kind, shape, options, channels_last, dtype=np.float32):
    """Our op, its input, and PyTorch's on a tensor of the same memory, whose result is viewed in our layout."""
    name = f"{kind}_pool{len(shape) - 2}d"

    def theirs(x):
        if channels_last:
            return getattr(F, name)(x.movedim(-1, 1), *options).movedim(1, -1)
        return getattr(F, name)(x, *options)

    return getattr(sparsenn, name), normal(shape).astype(dtype), theirs


def forward(kind, shape, *options, channels_last=False):
    ours, x, theirs = _sides(kind, shape, options, channels_last)
    tensor = torch.from_numpy(x)
    limit = threaded_copy(x.nbytes + theirs(tensor).numpy().nbytes) if x.size > 10_000 else None
    if not channels_last:
        function = getattr(F, ours.__name__)
        return Sides(lambda: ours(x, *options), {"PyTorch": lambda: function(tensor, *options)}, limit)
    return Sides(lambda: ours(x, *options, channels_last=True), {"PyTorch": lambda: theirs(tensor)}, limit)


def pool_step(kind, shape, *options, channels_last=False):
    ours, x, theirs = _sides(kind, shape, options, channels_last)
    leaf = torch.from_numpy(x).requires_grad_()
    dy = normal(tuple(theirs(leaf).shape), seed=1)
    upstream = torch.from_numpy(dy)
    peers = {"PyTorch": lambda: torch.autograd.grad(theirs(leaf), leaf, upstream)}
    if not channels_last:
        peers = in_torch_layouts(partial(torch_step, theirs), dy, x)
    return Sides(step(ours, dy, x, *options, channels_last=channels_last), peers)


def average_csr(shape, density):
    full = normal(shape, density=density)
    x, peers = (
        sp.csr_array(full.reshape(shape[0], -1)),
        in_torch_layouts(partial(torch_call, partial(F.avg_pool2d, kernel_size=2)), full),
    )
    return Sides(lambda: sparsenn.avg_pool2d(x, 2, input_shape=shape), peers)


def last(name, floor, build, *args):
    return row(f"{name}, channels last", floor, build, *args, channels_last=True)


TABLES = {
    "ops": [
        row("pool 2×2 on (1, 8, 12, 12): call overhead", 1.2, forward, "max", (1, 8, 12, 12), 2),
        row("average pool 2×2 step on X", 2, pool_step, "avg", X, 2),
        row("average pool 2×2, X as 1% CSR, peers given it dense", 1, average_csr, X, 0.01),
        last("pool 2×2 step (64, 28, 28, 32)", 1, pool_step, "max", (64, 28, 28, 32), 2),
        last("pool 3×3, stride 2, padding 1 (16, 112, 112, 64)", 1, forward, "max", (16, 112, 112, 64), 3, 2, 1),
    ],
    "other shapes": [
        last("pool 2×2 step (64, 14, 14, 64)", 1, pool_step, "max", (64, 14, 14, 64), 2),
        last(
            "pool 3×3, stride 2, padding 1, step (16, 112, 112, 64)", 1, pool_step, "max", (16, 112, 112, 64), 3, 2, 1
        ),
        last("pool 2×2 step (8, 128, 128, 3)", 1, pool_step, "max", (8, 128, 128, 3), 2),
        last("average pool 2×2 step (32, 56, 56, 64)", 1, pool_step, "avg", (32, 56, 56, 64), 2),
        last("average pool 7×7, global, step (32, 7, 7, 2048)", 1, pool_step, "avg", (32, 7, 7, 2048), 7),
        row("average pool 7×7, global, step (32, 2048, 7, 7)", 1, pool_step, "avg", (32, 2048, 7, 7), 7),
        row(
            "average pool 3×3, stride 1, padding 1, step (16, 192, 35, 35)",
            2,
            pool_step,
            "avg",
            (16, 192, 35, 35),
            3,
            1,
            1,
        ),
        row("average pool 1-D, 2, step (32, 64, 3136)", 2, pool_step, "avg", (32, 64, 3136), 2),
        row("average pool 2×2×2 step (4, 16, 32, 48, 48)", 2, pool_step, "avg", (4, 16, 32, 48, 48), 2),
    ],
}
