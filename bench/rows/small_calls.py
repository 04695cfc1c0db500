"""Single-sample calls, whose time is mostly spent before the kernel. Pooling and attention declare their own."""

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F

import sparsenn
import sparsenn.torch
from harness import Sides, row
from workloads import normal

SAMPLE = (1, 420)


def relu(peer):
    x, out = normal(SAMPLE), np.empty(SAMPLE, np.float32)
    tensor = torch.from_numpy(x)
    if peer == "ourselves":
        return Sides(lambda: sparsenn.relu(x, out=out), {"our call without out=": lambda: sparsenn.relu(x)})
    peers = {"PyTorch": lambda: F.relu(tensor), "NumPy": lambda: np.maximum(x, 0)}
    return Sides(lambda: sparsenn.relu(x), {peer: peers[peer]})


def softmax():
    x = normal(SAMPLE)
    tensor = torch.from_numpy(x)
    return Sides(lambda: sparsenn.softmax(x), {"PyTorch": lambda: F.softmax(tensor, -1)})


def attention_on_tensors(shape):
    tensors = [torch.from_numpy(normal(shape, seed=seed)) for seed in range(3)]
    ours, theirs = sparsenn.torch.scaled_dot_product_attention, F.scaled_dot_product_attention
    return Sides(lambda: ours(*tensors), {"PyTorch": lambda: theirs(*tensors)})


def linear_csr(shape, density, outputs):
    """The weight lies as SciPy reads it without a copy."""
    x, columns = sp.csr_array(normal(shape, density=density)), normal((shape[1], outputs), seed=1)
    weight = columns.T
    return Sides(lambda: sparsenn.linear(x, weight), {"SciPy": lambda: x @ columns})


def small(name, *args):
    return row(f"{name}: call overhead", *args)


TABLES = {
    "small calls": [
        small("ReLU on (1, 420), against PyTorch", 0.9, relu, "PyTorch"),
        small("ReLU on (1, 420), against NumPy", None, relu, "NumPy"),
        small("ReLU on (1, 420) with `out=`", 0.8, relu, "ourselves"),
        small("softmax on (1, 420)", 0.9, softmax),
        small("`sparsenn.torch` attention on (1, 4, 16, 16), no gradient", 0.7, attention_on_tensors, (1, 4, 16, 16)),
        small("linear, x (8, 1000) is 1% CSR, 32 outputs", 0.8, linear_csr, (8, 1000), 0.01, 32),
    ]
}
