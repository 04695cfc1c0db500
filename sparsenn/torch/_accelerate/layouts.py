"""Checks of a tensor's strides.

A model's `.view` calls depend on strides, so a call is taken only if we know those of PyTorch's result. That includes
the stride of an axis of one element, by which PyTorch's next call may choose its layout.
"""

import torch
from torch import Tensor

from .._calls import Order
from .._memory_format import channels_last_order, memory_order
from .verdicts import Declined


def is_laid_out(tensor: Tensor, order: Order | None = None) -> bool:
    """Return whether a tensor has exactly the strides of a new one whose axes lie in this order."""
    shape = tensor.shape
    strides = tensor.stride()
    step = 1
    for axis in reversed(order or range(len(shape))):
        if strides[axis] != step:
            return False
        step *= shape[axis]
    return True


def require_compact(input: Tensor) -> None:
    order = memory_order(input)
    if not is_laid_out(input, order) or (order is not None and 1 in input.shape[1:]):
        raise Declined("its input has gaps, repeats or unusual strides")


def require_contiguous(input: Tensor) -> None:
    if not is_laid_out(input):
        raise Declined("its input isn't contiguous, or has unusual strides")


def require_images(axes: int, input: Tensor) -> None:
    """Decline an input that isn't clearly contiguous or channels-last. With one channel it could be either."""
    order = channels_last_order(axes, input)
    if not is_laid_out(input, order):
        raise Declined("its input is neither contiguous nor channels-last")
    if order is None and input.dim() == axes + 2 and input.stride(1) == 1:
        raise Declined("its input could be in either layout")


def alias(tensor: Tensor) -> Tensor:
    """Return a view to read as an array, which leaves no mark on the tensor: `numpy()` forbids resizing."""
    if tensor._is_zerotensor():  # such as the gradient of `sgn`: it has no storage to share
        return tensor
    return torch.from_dlpack(torch.to_dlpack(tensor.detach().resolve_neg()))  # type: ignore[attr-defined]
