"""Linear layers and convolutions. Each of a step's three products goes to whoever should be faster on its data."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._planning.dispatch import Choice
from ..._planning.trace import Decision, is_tracing, record
from ..._storage.forms import Form
from ..._tools.estimates import planned
from .. import _calls, _context
from .._calls import Call, Like
from .._tensors import Storage

_CLEAR_WIN = 0.9  # of PyTorch's expected time, since both times are estimates
_TAKING_SECONDS = 150e-6
_BACKWARD_HANDICAP = 0.9  # beside the forward one, since our gradients also pack or transpose `dy`
_GLANCE = 127  # entries

Gradients = list[Tensor | None]


class Product(NamedTuple):
    """One layer's call, as ours and as PyTorch's."""

    call: Call
    forward: Callable[..., Tensor]  # (x, weight, bias)
    backward: Callable[[Tensor, Tensor, Tensor, list[bool]], Sequence[Tensor | None]]  # (dy, x, weight, wanted)
    handicap: float  # PyTorch's time over that of our dense path
    densest: float  # the share of nonzeros above which skipping the zeros can't win
    may_be_full: bool = False  # whether it is taken even so, if the handicap alone wins


def _quote(run: Callable[[Call], Any], call: Call) -> Choice:
    choice = planned(lambda: run(call))
    if choice is None:
        raise ValueError("there is nothing to compute")
    return choice


def _density(choice: Choice) -> float | None:
    lead = choice.lead
    return lead.density if isinstance(lead, Form) else lead


def _has_zeros(product: Product, tensor: Tensor) -> bool:
    """A glance, at a tenth of what asking the dispatcher costs. If it is wrong, only a gain is missed."""
    span = tensor.numel()
    if span == 0 or _context.is_recorded():
        return False
    if not tensor.is_contiguous():
        span = 1 + sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    step = span // _GLANCE | 1
    count = span // step
    sample = (tensor.detach() if tensor.requires_grad else tensor).as_strided((count,), (step,))
    return int(torch.count_nonzero(sample)) <= product.densest * count


def _wins(product: Product, op: str, handicap: float, has_zeros: bool, run: Callable[[Call], Any]) -> bool:
    call = product.call
    density, reason = None, "it has too few zeros to beat PyTorch's dense product"
    try:
        if _context.is_recorded():
            reason = "a tracer or another dispatch mode must see it"
        elif has_zeros or (product.may_be_full and _CLEAR_WIN * handicap > 1):
            ours = dense = _quote(run, call)
            if ours.path != "dense":
                dense = _quote(run, call._replace(options=call.options | {"path": "dense"}))
            if ours.seconds + _TAKING_SECONDS < _CLEAR_WIN * handicap * dense.seconds:
                return True
            density = _density(ours)
    except (ValueError, TypeError, MemoryError) as error:
        reason = str(error)
    if is_tracing():
        record(Decision(op, "torch", density, reason))
    return False


def _forward(product: Product, tensors: Sequence[Tensor], has_zeros: bool) -> Tensor:
    def ours(call: Call) -> Tensor:
        return _calls.forward(call, tensors, for_backward=False)[0]

    call = product.call
    return ours(call) if _wins(product, call.op, product.handicap, has_zeros, ours) else product.forward(*tensors)


def _backward(ctx: Any, dy: Tensor) -> Gradients:
    product, wanted = ctx.product, list(ctx.needs_input_grad[2:])
    kept = dict(zip(("x", "weight"), ctx.saved_tensors, strict=True))
    saved = {name: tensor for name, tensor in kept.items() if tensor is not None}

    def ours(call: Call, asked: Sequence[bool]) -> list[Tensor]:
        return _calls.backward(call, dy, saved, ctx.likes, asked)

    # PyTorch's gradients can be differentiated again, traced and batched.
    is_plain = type(dy) is Tensor and dy.layout == torch.strided and not _context.is_batched(dy)
    is_plain = is_plain and not (torch.is_grad_enabled() or _context.is_unusual() or _context.is_compiling())
    dy_has_zeros = is_plain and _has_zeros(product, dy)

    def wins(at: int) -> bool:
        only = [index == at for index in range(len(wanted))]
        op, has_zeros = product.call.spec.backward.__name__, dy_has_zeros or ctx.have_zeros[1 - at]
        return _wins(product, op, _BACKWARD_HANDICAP * product.handicap, has_zeros, lambda call: ours(call, only))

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
    found = iter(ours(product.call, is_ours) if any(is_ours) else ())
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
        return y.detach()  # not a view, so that the model may change it in place

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_backward(ctx, dy)


def multiply(product: Product, tensors: Sequence[Tensor], is_large: bool = True) -> Tensor:
    """Unless the call `is_large`, only zeros in `x` make it worth more than a glance."""
    have_zeros = _has_zeros(product, tensors[0]), is_large and _has_zeros(product, tensors[1])
    has_graph = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    if has_graph and (is_large or any(have_zeros)):
        return _Shared.apply(product, have_zeros, *tensors)  # type: ignore[no-untyped-call,no-any-return]
    return _forward(product, tensors, any(have_zeros))
