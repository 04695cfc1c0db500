"""`torch.nn.functional`, run by sparsenn on CPU tensors, with autograd. Needs PyTorch.

The signatures are PyTorch's, and extra arguments are keyword-only. Any other public name is PyTorch's own, so
changing the import ports a whole file.
"""

from typing import Any as _Any

try:
    import torch
except ImportError as error:
    raise ImportError("sparsenn.torch needs PyTorch; install sparsenn's torch extra, or torch itself") from error

if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 13):
    raise ImportError(f"sparsenn.torch needs PyTorch 2.13 or later, but {torch.__version__} is installed; upgrade it")

from ._accelerate import accelerate
from ._convolutions import conv1d, conv2d, conv3d
from ._frozen.model import freeze
from ._graphs import aggregate, edge_map, edge_scores, edge_softmax
from ._layers import (
    cross_entropy,
    dropout,
    gelu,
    layer_norm,
    log_softmax,
    relu,
    rms_norm,
    silu,
    softmax,
    sparse_softmax,
)
from ._pools import avg_pool1d, avg_pool2d, avg_pool3d, max_pool1d, max_pool2d, max_pool3d
from ._products import linear, scaled_dot_product_attention
from ._profile import profile

__all__ = [
    "accelerate",
    "aggregate",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "cross_entropy",
    "dropout",
    "edge_map",
    "edge_scores",
    "edge_softmax",
    "freeze",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "profile",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "silu",
    "softmax",
    "sparse_softmax",
]

# Bound here and not looked up on demand, so that they cost nothing and the compiler sees through them.
_theirs = {name: value for name, value in vars(torch.nn.functional).items() if not name.startswith("_")}
globals().update({name: value for name, value in _theirs.items() if name not in __all__})


def __getattr__(name: str) -> _Any:
    """Tells type checkers of PyTorch's names, and finds any that were added to its module later."""
    if name.startswith("_") or not hasattr(torch.nn.functional, name):
        raise AttributeError(f"neither sparsenn.torch nor torch.nn.functional has {name!r}")
    return getattr(torch.nn.functional, name)
