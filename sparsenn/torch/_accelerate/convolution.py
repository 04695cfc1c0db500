"""The rule for convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._calls import Call
from .._memory_format import channels_last_order
from .layouts import require_images
from .products import Product, multiply
from .verdicts import Declined

_FEWEST_PRODUCTS = 200e6  # below which planning and packing the weights eat the gain
_DENSEST = 0.65
_FEWEST_REORDERED_CHANNELS = 16
_PRODUCTS_PER_REORDERED_ELEMENT = 25  # that take as long


def _each(sizes: Any, axes: int) -> tuple[int, ...]:
    given = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    return given * axes if len(given) == 1 else given


def size(input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *args: Any, **kwargs: Any) -> float:
    axes = weight.dim() - 2
    positions = input.numel() / max(input.shape[-axes - 1], 1) / max(math.prod(_each(stride, axes)), 1)
    return positions * weight.numel() / _FEWEST_PRODUCTS


def _padding(padding: Any, weight: Tensor, stride: tuple[int, ...], dilation: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(padding, str):
        return _each(padding, len(dilation))
    totals = [(kernel - 1) * step for kernel, step in zip(weight.shape[2:], dilation, strict=True)]
    if padding != "valid" and (padding != "same" or any(total % 2 for total in totals) or set(stride) != {1}):
        raise Declined("its padding is uneven")
    return tuple(0 if padding == "valid" else total // 2 for total in totals)


def _handicap(weight: Tensor, groups: int, is_channels_last: bool) -> float:
    """PyTorch's time over that of our dense path. It reorders channels-first images for its kernels, and back."""
    outputs, inputs = weight.shape[:2]
    if min(inputs, outputs // groups) < _FEWEST_REORDERED_CHANNELS:
        return 0.85
    if is_channels_last:
        return 0.95
    reordering = _PRODUCTS_PER_REORDERED_ELEMENT * (inputs * groups + outputs) / weight.numel()
    return min(1.05 + reordering, 1.4)


def run(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    if not input.dim() == weight.dim() == axes + 2:
        raise Declined("its input isn't a batch")
    require_images(axes, input)
    stride, dilation = _each(stride, axes), _each(dilation, axes)
    padding = _padding(padding, weight, stride, dilation)
    order = channels_last_order(axes, input, weight)
    if order is None and weight.stride(1) == 1 and math.prod(weight.shape[1:]) > weight.stride(-1) > 1:
        raise Declined("its weight could be in either layout")

    def forward(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return getattr(functional, f"conv{axes}d")(x, weight, bias, stride, padding, dilation, groups)  # type: ignore[no-any-return]

    def backward(dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Sequence[Tensor | None]:
        geometry = (stride, padding, dilation, False, [0] * axes, groups)
        return torch.ops.aten.convolution_backward(dy, x, weight, weight.shape[:1], *geometry, wanted)  # type: ignore[no-any-return]

    tensors = (input, weight) if bias is None else (input, weight, bias)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    call = Call(
        f"conv{axes}d", ("x", "weight", "bias")[: len(tensors)], options | {"channels_last": bool(order)}, order
    )
    handicap = _handicap(weight, groups, bool(order))
    return multiply(Product(call, forward, backward, handicap, _DENSEST, may_be_full=True), tensors)
