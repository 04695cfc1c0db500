"""Linear layers and convolutions. Each of a step's three products goes to whoever should be faster on its data."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._ops.linear import linear
from ..._ops.products.routes import NEARLY_FULL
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
_SAMPLED_ENTRIES = 127
_X, _WEIGHT = range(2)  # their places among a layer's tensors, which the bias follows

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
    """Return the seconds of a multiply and of a byte moved.

    They are read off two of our own prices, each bound by one of them, so that both sides follow one calibration.
    """
    square = np.zeros((1024, 1024), np.float32)
    product = _quote(linear, x=square, weight=square, path="dense")
    copy = _quote(relu, x=square, path="dense")
    return product.seconds / 1024**3, copy.seconds / (2 * square.nbytes)


settings.listeners.append(_rates.cache_clear)


def _has_zeros(tensor: Tensor) -> bool:
    """Return whether a small sample has many zeros. It costs a tenth of asking the dispatcher.

    If it is wrong, only a gain is missed.
    """
    span = tensor.numel()
    if span == 0 or _context.is_recorded():
        return False
    if not tensor.is_contiguous():
        span = 1 + sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    step = span // _SAMPLED_ENTRIES | 1
    count = span // step
    sample = (tensor.detach() if tensor.requires_grad else tensor).as_strided((count,), (step,))
    return int(torch.count_nonzero(sample)) <= NEARLY_FULL * count


def _wins(product: Product, op: Callable[..., Any], has_zeros: bool, arguments: Callable[[], dict[str, Any]]) -> bool:
    """Return whether the dispatcher picks one of our routes, with PyTorch priced as one more."""
    density = None
    reason = NO_ZEROS
    try:
        if _context.is_recorded():
            reason = "a tracer or another dispatch mode must see it"
        elif has_zeros or product.may_be_full:
            per_multiply, per_byte = _rates()
            seconds = _CALL_SECONDS + product.multiplies * per_multiply + product.moved_bytes * per_byte
            choice = contest(_quote(op, **arguments()), "torch", seconds, _TAKING_SECONDS)
            if choice.path != "torch":
                return True
            density = choice.lead.density if isinstance(choice.lead, Form) else choice.lead
            reason = choice.reason
    except (ValueError, TypeError, MemoryError) as error:
        reason = str(error)
    if is_tracing():
        record(Decision(op.__name__, "torch", density, reason))
    return False


def _forward(product: Product, tensors: Sequence[Tensor], *, has_zeros: bool) -> Tensor | None:
    call = product.call
    if _wins(product, call.spec.forward, has_zeros, lambda: _calls.forward_arguments(call, [*map(alias, tensors)])):
        return _calls.forward(call, [*map(alias, tensors)], for_backward=False)[0]
    return None


def _pytorchs_gradients(ctx: Any, dy: Tensor, saved: Iterable[Tensor | None], wanted: list[bool]) -> Gradients:
    # An operand that wasn't saved isn't read, but for its shape.
    x, weight = (
        dy.new_empty(()).expand(like.shape) if tensor is None else tensor
        for tensor, like in zip(saved, ctx.likes, strict=False)
    )
    has_bias = len(wanted) == 3
    gradients = ctx.product.backward(dy.to_dense(), x, weight, wanted if has_bias else [*wanted, False])
    return list(gradients)[: len(wanted)]


def _backward(ctx: Any, dy: Tensor) -> Gradients:
    """Return the gradients of x, the weight and any bias, each from whoever should be faster."""
    product = ctx.product
    wanted = list(ctx.needs_input_grad[2:])
    kept = dict(zip(("x", "weight"), ctx.saved_tensors, strict=True))

    def aliases() -> tuple[Tensor, dict[str, Tensor]]:
        return alias(dy), {name: alias(tensor) for name, tensor in kept.items() if tensor is not None}

    def arguments(at: int) -> dict[str, Any]:
        only = [index == at for index in range(len(wanted))]
        return _calls.backward_arguments(product.call, *aliases(), ctx.likes, only)

    # PyTorch's gradients can be differentiated again, traced and batched.
    is_plain = type(dy) is Tensor and dy.layout == torch.strided and not _context.is_batched(dy)
    is_followed = torch.is_grad_enabled() or _context.is_unusual() or _context.is_compiling()
    may_take = is_plain and not is_followed
    dy_has_zeros = may_take and _has_zeros(dy)

    def wins(at: int) -> bool:
        other_factor = _WEIGHT if at == _X else _X
        has_zeros = dy_has_zeros or ctx.have_zeros[other_factor]
        return _wins(product, product.call.spec.backward, has_zeros, partial(arguments, at))

    is_ours = [may_take and wanted[at] and wins(at) for at in (_X, _WEIGHT)]
    is_ours += [any(is_ours) and is_wanted for is_wanted in wanted[2:]]  # the bias's comes with either
    is_theirs = [is_wanted and not taken for is_wanted, taken in zip(wanted, is_ours, strict=True)]

    gradients: Gradients = [None] * len(wanted)
    if any(is_theirs):
        gradients = _pytorchs_gradients(ctx, dy, kept.values(), is_theirs)
    found = iter(_calls.backward(product.call, *aliases(), ctx.likes, is_ours) if any(is_ours) else ())
    return [next(found) if taken else gradient for taken, gradient in zip(is_ours, gradients, strict=True)]


class _Shared(torch.autograd.Function):
    """A layer whose three products may each be ours or PyTorch's.

    It is used even when the forward product is PyTorch's, since the gradient that arrives may be mostly zeros.
    """

    @staticmethod
    def forward(ctx: Any, product: Product, have_zeros: tuple[bool, bool], *tensors: Tensor) -> Tensor:
        x, weight = tensors[:2]
        needs_dx, needs_dweight = ctx.needs_input_grad[2:4]
        ctx.product = product
        ctx.likes = [Like(tuple(tensor.shape), Storage(tensor.dtype)) for tensor in tensors]
        is_convolution = weight.dim() > 2  # for which PyTorch reads the layouts of both
        saved_x = x if needs_dweight or is_convolution else None
        saved_weight = weight if needs_dx or is_convolution else None
        ctx.save_for_backward(saved_x, saved_weight)
        ctx.have_zeros = have_zeros
        y = _forward(product, tensors, has_zeros=any(have_zeros))
        y = product.forward(*tensors) if y is None else y
        return y.detach()  # not a view, so that the model may change it in place

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx, dy)


def multiply(product: Product, tensors: Sequence[Tensor], *, is_large: bool = True) -> Tensor | None:
    """Return the layer's result, or None if the whole call is left to PyTorch.

    Unless the call `is_large`, the hope of zeros in its gradient alone isn't worth a place in the graph.
    """
    have_zeros = (_has_zeros(tensors[_X]), _has_zeros(tensors[_WEIGHT]))
    has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if has_graph and (is_large or product.may_be_full or any(have_zeros)):
        return _Shared.apply(product, have_zeros, *tensors)  # type: ignore[no-untyped-call,no-any-return]
    return _forward(product, tensors, has_zeros=any(have_zeros))
