"""A model's `.view` calls depend on its tensors' strides, so a call is taken only if PyTorch's would be plain to us."""

from torch import Tensor

from .._memory_format import channels_last_order, memory_order
from .verdicts import Declined


def require_compact(input: Tensor) -> None:
    order = memory_order(input)
    if not (input if order is None else input.permute(order)).is_contiguous():
        raise Declined("its input has gaps or repeats in memory")


def require_contiguous(input: Tensor) -> None:
    if not input.is_contiguous():
        raise Declined("its input isn't contiguous")


def require_images(axes: int, input: Tensor) -> None:
    """In one of the two layouts, and plainly so. An axis of one element leaves PyTorch's reading of it open."""
    order = channels_last_order(axes, input)
    if order is None:
        require_contiguous(input)
        if input.dim() == axes + 2 and axes > 1 and input.stride(1) == 1:
            raise Declined("its input could be in either layout")
    else:
        require_compact(input)
