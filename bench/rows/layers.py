"""Norms, activations and losses: a forward and a backward call, against PyTorch's."""

import numpy as np
import torch
import torch.nn.functional as F

import sparsenn
from harness import Sides, row
from workloads import normal, step

TOKENS, HIDDEN, SCORES = (4096, 768), (1024, 3072), (1024, 32000)


def _against_torch(ours, theirs, dy, arrays):
    leaves, upstream = [torch.from_numpy(x).requires_grad_() for x in arrays], torch.from_numpy(dy)
    return Sides(ours, {"PyTorch": lambda: torch.autograd.grad(theirs(*leaves), leaves, upstream)})


def norm_step(name, shape):
    dy, x = normal(shape, seed=1), normal(shape)
    parameters = [normal(shape[-1], seed=seed) for seed in range(2, 4 if name == "layer_norm" else 3)]
    ours = step(getattr(sparsenn, name), dy, x, shape[-1:], *parameters)
    return _against_torch(ours, lambda x, *rest: getattr(F, name)(x, shape[-1:], *rest), dy, [x, *parameters])


def layer_step(name, shape, *options):
    dy, x, theirs = normal(shape, seed=1), normal(shape), getattr(F, name)
    return _against_torch(step(getattr(sparsenn, name), dy, x, *options), lambda x: theirs(x, *options), dy, [x])


def cross_entropy_step(shape):
    dy, x = np.ones((), np.float32), normal(shape)
    target = np.random.default_rng(0).integers(0, shape[1], (shape[0], *shape[2:]))
    classes = torch.from_numpy(target)
    return _against_torch(step(sparsenn.cross_entropy, dy, x, target), lambda x: F.cross_entropy(x, classes), dy, [x])


TABLES = {
    "layers": [
        row("layer norm step (4096, 768)", 1, norm_step, "layer_norm", TOKENS),
        row("RMS norm step (4096, 768)", 3, norm_step, "rms_norm", TOKENS),
        row("GELU step (1024, 3072)", 1.3, layer_step, "gelu", HIDDEN),
        row("SiLU step (1024, 3072)", 1.2, layer_step, "silu", HIDDEN),
        row("log-softmax step (1024, 32000)", 1.5, layer_step, "log_softmax", SCORES, -1),
        row("cross-entropy step (1024, 32000)", 2.5, cross_entropy_step, SCORES, headline=True),
    ],
    "other shapes": [
        row("layer norm step (100000, 25)", 1, norm_step, "layer_norm", (100_000, 25)),
        row("log-softmax step (8, 21, 128, 128), axis 1", 1, layer_step, "log_softmax", (8, 21, 128, 128), 1),
        row("cross-entropy step (100000, 10)", 1, cross_entropy_step, (100_000, 10)),
        row("cross-entropy step (8, 21, 128, 128)", 1, cross_entropy_step, (8, 21, 128, 128)),
    ],
}
