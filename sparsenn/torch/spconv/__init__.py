"""A stand-in for `spconv.pytorch` 2.3 on the CPU, with autograd. It loads spconv's checkpoints."""

from typing import Any as _Any

from . import conv, modules
from ._tensor import SparseConvTensor
from .conv import (
    SparseConv1d,
    SparseConv2d,
    SparseConv3d,
    SparseInverseConv1d,
    SparseInverseConv2d,
    SparseInverseConv3d,
    SubMConv1d,
    SubMConv2d,
    SubMConv3d,
)
from .modules import Identity, SparseModule, SparseSequential, ToDense

__all__ = [
    "Identity",
    "SparseConv1d",
    "SparseConv2d",
    "SparseConv3d",
    "SparseConvTensor",
    "SparseInverseConv1d",
    "SparseInverseConv2d",
    "SparseInverseConv3d",
    "SparseModule",
    "SparseSequential",
    "SubMConv1d",
    "SubMConv2d",
    "SubMConv3d",
    "ToDense",
    "conv",
    "modules",
]


def __getattr__(name: str) -> _Any:
    raise AttributeError(f"sparsenn.torch.spconv has no {name!r}; of spconv's names it has {', '.join(__all__)}")
