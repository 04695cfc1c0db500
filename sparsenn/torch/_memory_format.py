"""Which order of axes lets a tensor pass without a copy, and gives a result laid out as PyTorch's is."""

from typing import Any

import torch
from torch import Tensor

from ._calls import Order
from ._context import suggested_format

_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}


def is_preserved(op: str, memory_format: Any) -> bool:
    """Check a `memory_format` argument, and return whether it is `torch.preserve_format`."""
    if memory_format is not torch.contiguous_format and memory_format is not torch.preserve_format:
        raise ValueError(
            f"{op}: memory_format must be torch.contiguous_format or torch.preserve_format, got {memory_format!r}"
        )
    return memory_format is torch.preserve_format


def _is_dense(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested


def memory_order(tensor: Any) -> Order | None:
    """Return the axes from the outermost in memory to the innermost, or None if that is their order already."""
    if not _is_dense(tensor) or tensor.is_contiguous():
        return None
    strides = tensor.stride()
    order = list(range(tensor.dim()))
    # An insertion sort, which the compiler can follow on symbolic strides. A broadcast axis keeps its place.
    movable = [axis for axis in order if strides[axis] != 0]
    ranked: list[int] = []
    for axis in movable:
        ranked.insert(len([other for other in ranked if strides[other] >= strides[axis]]), axis)
    for place, axis in zip(movable, ranked, strict=True):
        order[place] = axis
    return None if ranked == movable else tuple(order)


def _looks_channels_last(tensor: Any, rank: int) -> bool:
    if not _is_dense(tensor) or tensor.dim() != rank or tensor.stride(1) > tensor.stride(-1):
        return False
    return suggested_format(tensor) is not torch.contiguous_format


def channels_last_order(axes: int, input: Any, weight: Any = None) -> Order | None:
    """Return the order that puts the channels last if, as PyTorch judges, the input or the weight lies so."""
    rank = axes + 2
    if rank not in _CHANNELS_LAST or not _is_dense(input) or input.dim() != rank:
        return None
    is_channels_last = _looks_channels_last(input, rank) or _looks_channels_last(weight, rank)
    return _CHANNELS_LAST[rank] if is_channels_last else None
