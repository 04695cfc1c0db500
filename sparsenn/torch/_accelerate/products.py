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

Gradients = list[Tensor | None]


class Product(NamedTuple):
    """One layer's call, as ours and as PyTorch's."""

    call: Call
    forward: Callable[..., Tensor]  # (x, weight, bias)
    backward: Callable[[Tensor, Tensor, Tensor, list[bool]], Sequence[Tensor | None]]  # (dy, x, weight, wanted)
    handicap: float  # PyTorch's time over that of our dense path


def _quote(run: Callable[[Call], Any], call: Call) -> Choice:
    choice = planned(lambda: run(call))
    if choice is None:
        raise ValueError("there is nothing to compute")
    return choice


def _density(choice: Choice) -> float | None:
    lead = choice.lead
    return lead.density if isinstance(lead, Form) else lead


def _wins(product: Product, op: str, run: Callable[[Call], Any]) -> bool:
    call, density = product.call, None
    try:
        ours = _quote(run, call)
        dense = ours if ours.path == "dense" else _quote(run, call._replace(options=call.options | {"path": "dense"}))
        if ours.seconds < _CLEAR_WIN * product.handicap * dense.seconds:
            return True
        density, reason = _density(ours), "it has too few zeros to beat PyTorch's dense product"
    except (ValueError, TypeError, MemoryError) as error:
        reason = str(error)
    if is_tracing():
        record(Decision(op, "torch", density, reason))
    return False


def _forward(product: Product, tensors: Sequence[Tensor]) -> Tensor:
    def ours(call: Call) -> Tensor:
        return _calls.forward(call, tensors, for_backward=False)[0]

    return ours(product.call) if _wins(product, product.call.op, ours) else product.forward(*tensors)


def _backward(ctx: Any, dy: Tensor) -> Gradients:
    product, wanted = ctx.product, list(ctx.needs_input_grad[1:])
    kept = dict(zip(("x", "weight"), ctx.saved_tensors, strict=True))
    saved = {name: tensor for name, tensor in kept.items() if tensor is not None}

    def ours(call: Call, asked: Sequence[bool]) -> list[Tensor]:
        return _calls.backward(call, dy, saved, ctx.likes, asked)

    def wins(at: int) -> bool:
        only = [index == at for index in range(len(wanted))]
        return _wins(product, product.call.spec.backward.__name__, lambda call: ours(call, only))

    # PyTorch's gradients can be differentiated again, traced and batched.
    is_plain = type(dy) is Tensor and dy.layout == torch.strided and not _context.is_batched(dy)
    is_plain = is_plain and not (torch.is_grad_enabled() or _context.is_unusual() or _context.is_compiling())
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
    def forward(ctx: Any, product: Product, *tensors: Tensor) -> Tensor:
        x, weight = tensors[:2]
        needs_dx, needs_dweight = ctx.needs_input_grad[1:3]
        ctx.product, ctx.likes = product, [Like(tuple(tensor.shape), Storage(tensor.dtype)) for tensor in tensors]
        is_convolution = weight.dim() > 2  # for which PyTorch reads the layouts of both
        ctx.save_for_backward(
            x if needs_dweight or is_convolution else None, weight if needs_dx or is_convolution else None
        )
        return _forward(product, tensors).detach()  # not a view, so that the model may change it in place

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_backward(ctx, dy)


def multiply(product: Product, tensors: Sequence[Tensor]) -> Tensor:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Shared.apply(product, *tensors)  # type: ignore[no-untyped-call,no-any-return]
    return _forward(product, tensors)
