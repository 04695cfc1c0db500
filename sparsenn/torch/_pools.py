"""Pools."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._planning.dispatch import Path
from ._memory_format import channels_last_order, is_preserved
from ._routing import apply

Sizes = int | Sequence[int]


def per_axis(sizes: Any) -> Any:
    """Translate PyTorch's sizes, in which a list of one stands for every axis, and an empty list for the default."""
    if not isinstance(sizes, (tuple, list)):
        return sizes
    if len(sizes) == 1 and not isinstance(sizes[0], (tuple, list)):
        return sizes[0]
    return tuple(sizes) if sizes else None


def _max_pool(axes: int, input: Tensor, sizes: tuple[Any, ...], memory_format: Any, **options: Any) -> Any:
    op = f"max_pool{axes}d"
    order = channels_last_order(axes, input) if is_preserved(op, memory_format) else None
    options |= dict(zip(("kernel_size", "stride", "padding", "dilation"), map(per_axis, sizes), strict=True))
    return apply(op, {"x": input}, options | {"channels_last": order is not None}, order=order)


def _avg_pool(axes: int, input: Tensor, sizes: tuple[Any, ...], **options: Any) -> Tensor:
    order = channels_last_order(axes, input)
    options |= dict(zip(("kernel_size", "stride", "padding"), map(per_axis, sizes), strict=True))
    options["channels_last"] = order is not None
    result: Tensor = apply(f"avg_pool{axes}d", {"x": input}, options, order=order, heeds_autocast=True)
    return result


def max_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    input_shape: Sequence[int] | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
    path: Path = "auto",
) -> Any:
    """As `sparsenn.max_pool1d`."""
    options = {"ceil_mode": ceil_mode, "return_indices": return_indices, "input_shape": input_shape, "path": path}
    return _max_pool(1, input, (kernel_size, stride, padding, dilation), memory_format, **options)


def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    input_shape: Sequence[int] | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
    path: Path = "auto",
) -> Any:
    """As `sparsenn.max_pool2d`."""
    options = {"ceil_mode": ceil_mode, "return_indices": return_indices, "input_shape": input_shape, "path": path}
    return _max_pool(2, input, (kernel_size, stride, padding, dilation), memory_format, **options)


def max_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    input_shape: Sequence[int] | None = None,
    memory_format: torch.memory_format = torch.contiguous_format,
    path: Path = "auto",
) -> Any:
    """As `sparsenn.max_pool3d`."""
    options = {"ceil_mode": ceil_mode, "return_indices": return_indices, "input_shape": input_shape, "path": path}
    return _max_pool(3, input, (kernel_size, stride, padding, dilation), memory_format, **options)


def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    divisor_override: int | None = None,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.avg_pool1d`."""
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return _avg_pool(1, input, (kernel_size, stride, padding), **options, input_shape=input_shape, path=path)


def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.avg_pool2d`."""
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return _avg_pool(2, input, (kernel_size, stride, padding), **options, input_shape=input_shape, path=path)


def avg_pool3d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    input_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.avg_pool3d`."""
    options = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad, "divisor_override": divisor_override}
    return _avg_pool(3, input, (kernel_size, stride, padding), **options, input_shape=input_shape, path=path)
