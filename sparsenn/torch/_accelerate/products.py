"""Linear layers and convolutions. Each of a step's three products goes to whoever should be faster on its data."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._ops.linear import linear
from ..._ops.relu import relu
from ..._planning.dispatch import Choice, contest
from ..._planning.trace import Decision, is_tracing, record
from ..._runtime import settings
from ..._storage.forms import Form
from ..._tools.estimates import quote
from .. import _calls, _context
from .._calls import Call, Like
from .._tensors import Storage
from .layouts import alias

NO_ZEROS = "a sample showed almost no zeros to skip, and PyTorch's dense product is as fast"
_CALL_SECONDS = 20e-6  # PyTorch's own overhead
_TAKING_SECONDS = 80e-6  # ours, from tensors to arrays and back
_GLANCE, _NEARLY_FULL = 127, 0.85  # entries, and their share of nonzeros

Gradients = list[Tensor | None]


class Product(NamedTuple):
    """One layer's call, as ours and as PyTorch's."""

    call: Call
    forward: Callable[..., Tensor]  # (x, weight, bias)
    backward: Callable[[Tensor, Tensor, Tensor, list[bool]], Sequence[Tensor | None]]  # (dy, x, weight, wanted)
    # PyTorch's work in any one of the three products:
    multiplies: float  # in float32, at the CPU's full speed
    moved_bytes: float
    may_be_full: bool = False  # whether the dispatcher is asked even if there are no zeros


def _quote(op: Callable[..., Any], **arguments: Any) -> Choice:
    choice: Choice = _calls.run_op(partial(quote, op), arguments)
    return choice


@cache
def _rates() -> tuple[float, float]:
    """The seconds of a multiply and of a byte moved. They are read off two of our own prices, each bound by one of
    them, so that both sides of a contest follow one calibration."""
    square = np.zeros((1024, 1024), np.float32)
    product, copy = _quote(linear, x=square, weight=square, path="dense"), _quote(relu, x=square, path="dense")
    return product.seconds / 1024**3, copy.seconds / (2 * square.nbytes)


settings.listeners.append(_rates.cache_clear)


def _has_zeros(tensor: Tensor) -> bool:
    """A glance, at a tenth of what asking the dispatcher costs. If it is wrong, only a gain is missed."""
    span = tensor.numel()
    if span == 0 or _context.is_recorded():
        return False
    if not tensor.is_contiguous():
        span = 1 + sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    step = span // _GLANCE | 1
    count = span // step
    sample = (tensor.detach() if tensor.requires_grad else tensor).as_strided((count,), (step,))
    return int(torch.count_nonzero(sample)) <= _NEARLY_FULL * count


def _wins(product: Product, op: Callable[..., Any], has_zeros: bool, arguments: Callable[[], dict[str, Any]]) -> bool:
    """Asks the dispatcher, with PyTorch as one more route."""
    density, reason = None, NO_ZEROS
    try:
        if _context.is_recorded():
            reason = "a tracer or another dispatch mode must see it"
        elif has_zeros or product.may_be_full:
            multiply, byte = _rates()
            seconds = _CALL_SECONDS + product.multiplies * multiply + product.moved_bytes * byte
            choice = contest(_quote(op, **arguments()), "torch", seconds, _TAKING_SECONDS)
            if choice.path != "torch":
                return True
            density, reason = choice.lead.density if isinstance(choice.lead, Form) else choice.lead, choice.reason
    except (ValueError, TypeError, MemoryError) as error:
        reason = str(error)
    if is_tracing():
        record(Decision(op.__name__, "torch", density, reason))
    return False


def _forward(product: Product, tensors: Sequence[Tensor], has_zeros: bool) -> Tensor | None:
    call = product.call
    if _wins(product, call.spec.forward, has_zeros, lambda: _calls.forward_arguments(call, [*map(alias, tensors)])):
        return _calls.forward(call, [*map(alias, tensors)], for_backward=False)[0]
    return None


def _backward(ctx: Any, dy: Tensor) -> Gradients:
    product, wanted = ctx.product, list(ctx.needs_input_grad[2:])
    kept = dict(zip(("x", "weight"), ctx.saved_tensors, strict=True))

    def aliases() -> tuple[Tensor, dict[str, Tensor]]:
        return alias(dy), {name: alias(tensor) for name, tensor in kept.items() if tensor is not None}

    def arguments(at: int) -> dict[str, Any]:
        only = [index == at for index in range(len(wanted))]
        return _calls.backward_arguments(product.call, *aliases(), ctx.likes, only)

    # PyTorch's gradients can be differentiated again, traced and batched.
    is_plain = type(dy) is Tensor and dy.layout == torch.strided and not _context.is_batched(dy)
    is_plain = is_plain and not (torch.is_grad_enabled() or _context.is_unusual() or _context.is_compiling())
    dy_has_zeros = is_plain and _has_zeros(dy)

    def wins(at: int) -> bool:
        has_zeros = dy_has_zeros or ctx.have_zeros[1 - at]
        return _wins(product, product.call.spec.backward, has_zeros, partial(arguments, at))

    is_ours = [is_plain and wanted[at] and wins(at) for at in (0, 1)]
    is_ours += [any(is_ours) and is_wanted for is_wanted in wanted[2:]]  # the bias's comes with either
    is_theirs = [is_wanted and not taken for is_wanted, taken in zip(wanted, is_ours, strict=True)]

    gradients: Gradients = [None] * len(wanted)
    if any(is_theirs):
        # An operand that wasn't saved isn't read, but for its shape.
        x, weight = (
            dy.new_empty(()).expand(like.shape) if tensor is None else tensor
            for tensor, like in zip(kept.values(), ctx.likes, strict=False)
        )
        gradients = list(product.backward(dy.to_dense(), x, weight, [*is_theirs, False][:3]))[: len(wanted)]
    found = iter(_calls.backward(product.call, *aliases(), ctx.likes, is_ours) if any(is_ours) else ())
    return [next(found) if taken else gradient for taken, gradient in zip(is_ours, gradients, strict=True)]


class _Shared(torch.autograd.Function):
    """Taken even when the forward product is PyTorch's, since the gradient that arrives may be mostly zeros."""

    @staticmethod
    def forward(ctx: Any, product: Product, have_zeros: tuple[bool, bool], *tensors: Tensor) -> Tensor:
        x, weight = tensors[:2]
        needs_dx, needs_dweight = ctx.needs_input_grad[2:4]
        ctx.product, ctx.likes = product, [Like(tuple(tensor.shape), Storage(tensor.dtype)) for tensor in tensors]
        is_convolution = weight.dim() > 2  # for which PyTorch reads the layouts of both
        ctx.save_for_backward(
            x if needs_dweight or is_convolution else None, weight if needs_dx or is_convolution else None
        )
        ctx.have_zeros = have_zeros
        y = _forward(product, tensors, any(have_zeros))
        y = product.forward(*tensors) if y is None else y
        return y.detach()  # not a view, so that the model may change it in place

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx, dy)


def multiply(product: Product, tensors: Sequence[Tensor], is_large: bool = True) -> Tensor | None:
    """None if it is all PyTorch's.

    Unless the call `is_large`, the hope of zeros in its gradient alone isn't worth a place in the graph.
    """
    have_zeros = _has_zeros(tensors[0]), _has_zeros(tensors[1])
    has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if has_graph and (is_large or product.may_be_full or any(have_zeros)):
        return _Shared.apply(product, have_zeros, *tensors)  # type: ignore[no-untyped-call,no-any-return]
    return _forward(product, tensors, any(have_zeros))
