"""Convolutions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._planning.dispatch import Path
from ._memory_format import channels_last_order
from ._pools import Sizes, per_axis
from ._routing import apply, given


def _convolve(
    axes: int, operands: tuple[Tensor, Tensor, Tensor | None], sizes: tuple[Any, ...], **options: Any
) -> Tensor:
    input, weight, bias = operands
    tensors = given({"x": input, "weight": weight}, bias=bias)
    order = channels_last_order(axes, input, weight)
    options |= dict(zip(("stride", "padding", "dilation"), map(per_axis, sizes), strict=True))
    options["channels_last"] = order is not None
    result: Tensor = apply(f"conv{axes}d", tensors, options, order=order, heeds_autocast=True)
    return result


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.conv1d`."""
    options = {"groups": groups, "input_shape": input_shape, "weight_shape": weight_shape, "path": path}
    return _convolve(1, (input, weight, bias), (stride, padding, dilation), **options)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.conv2d`. If the input or the weight is channels-last, so is the result."""
    options = {"groups": groups, "input_shape": input_shape, "weight_shape": weight_shape, "path": path}
    return _convolve(2, (input, weight, bias), (stride, padding, dilation), **options)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    input_shape: Sequence[int] | None = None,
    weight_shape: Sequence[int] | None = None,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.conv3d`. If the input or the weight is channels-last, so is the result."""
    options = {"groups": groups, "input_shape": input_shape, "weight_shape": weight_shape, "path": path}
    return _convolve(3, (input, weight, bias), (stride, padding, dilation), **options)
