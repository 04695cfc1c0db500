"""The rule for convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._calls import Call
from .._context import convolves_channels_last
from .._memory_format import channels_last_order
from .layouts import require_images
from .products import Product, multiply
from .verdicts import Declined

_FEWEST_PRODUCTS = 200e6  # below which planning and packing the weights eat the gain
_SLOWNESS = 0.95  # of PyTorch's multiplies, beside ours in a large matrix product
_REORDERING = 6  # passes over memory that take as long as transposing it
_THEIRS = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}


def each(sizes: Any, axes: int) -> tuple[int, ...]:
    given = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    return given * axes if len(given) == 1 else given


def size(input: Tensor, weight: Tensor, bias: Any = None, stride: Any = 1, *args: Any, **kwargs: Any) -> float:
    axes = weight.dim() - 2
    positions = input.numel() / max(input.shape[-axes - 1], 1) / max(math.prod(each(stride, axes)), 1)
    return positions * weight.numel() / _FEWEST_PRODUCTS


def _padding(padding: Any, weight: Tensor, stride: tuple[int, ...], dilation: tuple[int, ...]) -> tuple[int, ...]:
    if not isinstance(padding, str):
        return each(padding, len(dilation))
    totals = [(kernel - 1) * step for kernel, step in zip(weight.shape[2:], dilation, strict=True)]
    if padding != "valid" and (padding != "same" or any(total % 2 for total in totals) or set(stride) != {1}):
        raise Declined("its padding is uneven")
    return tuple(0 if padding == "valid" else total // 2 for total in totals)


def _work(input: Tensor, weight: Tensor, stride: tuple[int, ...], is_channels_last: bool) -> tuple[float, float]:
    """PyTorch's multiplies and bytes. It reorders the weight for its kernels, and channels-first images both ways."""
    positions = input.numel() / input.shape[1] / math.prod(stride)
    image_passes = 1 if is_channels_last else 1 + _REORDERING
    cells = image_passes * (input.numel() + positions * len(weight)) + _REORDERING * weight.numel()
    return _SLOWNESS * positions * weight.numel() * input.element_size() / 4, cells * input.element_size()


def run(
    axes: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not input.dim() == weight.dim() == axes + 2:
        raise Declined("its input isn't a batch")
    require_images(axes, input)
    stride, dilation = each(stride, axes), each(dilation, axes)
    padding = _padding(padding, weight, stride, dilation)
    order = channels_last_order(axes, input, weight)
    if order is None and weight.stride(1) == 1 and math.prod(weight.shape[1:]) > weight.stride(-1) > 1:
        raise Declined("its weight could be in either layout")
    geometry = (stride, padding, dilation, False, [0] * axes, groups)
    if order is not None and not convolves_channels_last(input, weight, bias, *geometry):
        raise Declined("PyTorch's result wouldn't be channels-last, as its operands are")

    def forward(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return _THEIRS[axes](x, weight, bias, stride, padding, dilation, groups)

    def backward(dy: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Sequence[Tensor | None]:
        return torch.ops.aten.convolution_backward(dy, x, weight, weight.shape[:1], *geometry, wanted)  # type: ignore[no-any-return]

    tensors = (input, weight) if bias is None else (input, weight, bias)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    call = Call(
        f"conv{axes}d", ("x", "weight", "bias")[: len(tensors)], options | {"channels_last": bool(order)}, order
    )
    work = _work(input, weight, stride, bool(order))
    return multiply(Product(call, forward, backward, *work, may_be_full=True), tensors)
