"""ReLU and softmax on arrays as people hold them: in half precision, transposed, as CSC, along a short inner axis."""

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F

import sparsenn
import workloads as w
from harness import Sides, row


def in_float16(name, shape, scale, *options):
    x = (w.normal(shape) * scale).astype(np.float16)
    tensor, ours, theirs = torch.from_numpy(x), getattr(sparsenn, name), getattr(F, name)

    def check():  # to one unit in the last place, subnormal numbers included
        np.testing.assert_allclose(ours(x, *options), theirs(tensor, *options).numpy(), rtol=2**-10, atol=2**-24)

    return Sides(lambda: ours(x, *options), {"PyTorch": lambda: theirs(tensor, *options)}, check=check)


def transposed_relu(side):
    """Our result is in C order, so the peers' are too."""
    x = w.normal((side, side)).T
    tensor = torch.from_numpy(x)
    peers = {"NumPy": lambda: np.maximum(x, 0, order="C"), "PyTorch": lambda: tensor.contiguous().relu_()}
    return Sides(lambda: sparsenn.relu(x), peers)


def softmax_down_csc(side, density):
    """Our result is CSR, so the peer's is too."""
    x = sp.random_array((side, side), density=density, format="csc", dtype=np.float32, rng=0)

    def by_hand():
        counts = np.diff(x.indptr)
        starts, counts = x.indptr[:-1][counts > 0], counts[counts > 0]
        weights = np.exp(x.data - np.repeat(np.maximum.reduceat(x.data, starts), counts))
        weights /= np.repeat(np.add.reduceat(weights, starts), counts)
        return sp.csc_array((weights, x.indices, x.indptr), x.shape).tocsr()

    return Sides(lambda: sparsenn.sparse_softmax(x, 0), {"NumPy": by_hand})


TABLES = {
    "cliffs": [
        row("ReLU (2000, 2000), float16", 0.9, in_float16, "relu", (2000, 2000), 1),
        row("softmax (2000, 2000), float16, scores scaled by 4", 0.9, in_float16, "softmax", (2000, 2000), 4, -1),
        row("ReLU on a transposed (2048, 2048)", 0.9, transposed_relu, 2048),
        row("sparse softmax over axis 0 of a CSC, 20,000² at 0.2%", 0.9, softmax_down_csc, 20_000, 0.002),
        row("softmax (200000, 3, 2), axis 1", 0.9, w.softmax, (200_000, 3, 2), 1),
    ],
}
