"""Connects eager calls to autograd."""

import inspect
from typing import Any

import torch
from torch import Tensor

from . import _calls, _context, _operators
from ._calls import Call, Like
from ._tensors import Storage


class _NoSecondDerivative(torch.autograd.Function):
    """Raises when a gradient is differentiated again, by tying it to all that it depends on.

    PyTorch's `once_differentiable` ties it only to `dy`, so a second derivative is zero when `dy` is a constant.
    """

    @staticmethod
    def forward(ctx: Any, op: str, gradient: Tensor, *sources: Tensor) -> Tensor:
        ctx.op = op
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *unused: Tensor) -> Any:
        raise RuntimeError(f"sparsenn.torch.{ctx.op} has no second derivative; use PyTorch's own function here")


def _version_witness(tensor: Tensor) -> Tensor:
    """Return a tensor whose `_version` counts the changes to this one, without keeping its memory."""
    witness = tensor.detach()
    witness.data = tensor.new_empty(0)
    return witness


def _gradients(ctx: Any, dy: Tensor, saved: dict[str, Tensor], wanted: tuple[bool, ...]) -> list[Tensor]:
    """Run the backward op: directly, or as a custom operator if a tracer is recording."""
    if type(dy) in _context.PLAIN and not (_context.is_unusual() or _context.is_compiling() or _context.is_batched(dy)):
        return _calls.backward(ctx.call, dy, saved, ctx.likes, wanted)
    obstacle = "for a batch of upstream gradients" if _context.is_batched(dy) else _context.obstacle([dy])
    if obstacle:
        raise RuntimeError(f"sparsenn.torch.{ctx.call.op} has no backward pass {obstacle}; use PyTorch's own function")
    is_dense = dy.layout == torch.strided and all(like.storage.layout == torch.strided for like in ctx.likes)
    is_operator = is_dense and "neighbors" not in ctx.call.options  # a map has no place in a graph
    if is_operator and _context.is_recorded() and not _context.is_in_forward_mode():
        with torch.no_grad():
            return _operators.backward(
                _operators.encode(ctx.call), integers=[], dy=dy, saved=saved, likes=ctx.likes, wanted=wanted
            )
    _context.refuse_tracer(ctx.call.op)
    return _calls.backward(ctx.call, dy, saved, ctx.likes, wanted)


class Differentiable(torch.autograd.Function):
    """Any op's forward and backward, as one node of autograd's graph."""

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = _calls.forward(call, tensors, for_backward=True)
        saved = _calls.to_save(call, tensors, outputs, ctx.needs_input_grad[1:])
        ctx.witness = None
        kept = call.spec.output_as
        if kept and _calls.defaults_of(call.spec.backward)[kept] is not inspect.Parameter.empty:
            # The backward op can do without this output, so the caller may overwrite it.
            saved[kept] = outputs[0].data
            ctx.witness = _version_witness(outputs[0])
        ctx.call = call
        ctx.names = tuple(saved)
        ctx.likes = [Like(tuple(tensor.shape), Storage.of(tensor)) for tensor in tensors]
        ctx.save_for_backward(*saved.values())
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
        wanted = ctx.needs_input_grad[1:]
        if dy is None:
            return (None,) * (1 + len(wanted))
        if ctx.witness is not None and ctx.witness._version:
            del saved[ctx.call.spec.output_as]
        gradients = _gradients(ctx, dy, saved, wanted)
        if torch.is_grad_enabled():
            sources = (dy, *saved.values())
            gradients = [_NoSecondDerivative.apply(ctx.call.op, gradient, *sources) for gradient in gradients]  # type: ignore[no-untyped-call]
        found = iter(gradients)
        return None, *[next(found) if is_wanted else None for is_wanted in wanted]
