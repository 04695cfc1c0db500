"""Autograd for a call that has a twin in plain PyTorch, which gives the derivatives that our kernels can't."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.threads import borrow
from . import _context
from ._calls import Like
from ._tensors import Storage, dense_storage, result_type, stand_in, to_array, to_tensor
from ._threads import team


class Twins(NamedTuple):
    """One call, as ours on arrays and as PyTorch's on tensors."""

    forward: Callable[..., Any]  # (*inputs) -> the result
    backward: Callable[..., Sequence[Any]]  # (wanted, dy, *read) -> a gradient for each input, if it is wanted
    in_pytorch: Callable[..., Tensor]
    # Which inputs the wanted gradients depend on. The others aren't saved, so the caller may overwrite them.
    needed: Callable[[Sequence[bool]], Sequence[bool]]
    reads_result: bool = False  # whether `backward` reads that, in place of the inputs
    has_dense_gradients: bool = False  # even for a sparse input


def _on_pytorchs_threads(function: Callable[..., Any], *arguments: Any) -> Any:
    previous = borrow(team())
    try:
        return function(*arguments)
    finally:
        borrow(previous)


def _forward(twins: Twins, tensors: Sequence[Tensor]) -> Tensor:
    y = _on_pytorchs_threads(twins.forward, *map(to_array, tensors))
    return to_tensor(y, dense_storage(result_type(tensors, keeps_integers=False)))


def _gradient_storages(ctx: Any) -> list[Storage]:
    return [dense_storage(like.storage.dtype) if ctx.twins.has_dense_gradients else like.storage for like in ctx.likes]


def _stored_as(gradient: Tensor, storage: Storage) -> Tensor:
    """Make a sparse input's gradient sparse, as our own are. A batch of gradients can't be."""
    if storage.layout == torch.strided or gradient.layout != torch.strided or _context.is_batched(gradient):
        return gradient
    return gradient.to_sparse(layout=storage.layout, blocksize=storage.block or None)


def _gradients_by_pytorch(ctx: Any, dy: Tensor, saved: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Any]:
    """Run the twin, and differentiate it. Each input gets a node of its own, since one may be made from another."""
    builds_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        inputs = [
            torch.zeros(like.shape, dtype=like.storage.dtype, requires_grad=is_wanted)
            if tensor is None
            else tensor.clone()
            for tensor, like, is_wanted in zip(saved, ctx.likes, wanted, strict=True)
        ]
        y = ctx.twins.in_pytorch(*inputs)
    differentiated = [tensor for tensor, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(y, differentiated, dy, create_graph=builds_graph))
    return [
        _stored_as(next(found), storage) if is_wanted else None
        for storage, is_wanted in zip(_gradient_storages(ctx), wanted, strict=True)
    ]


class _Twinned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, twins: Twins, *tensors: Tensor) -> Tensor:
        y = _forward(twins, tensors)
        needed = twins.needed(ctx.needs_input_grad[1:])
        saved = [tensor if is_needed else None for tensor, is_needed in zip(tensors, needed, strict=True)]
        ctx.save_for_backward(*saved, y if twins.reads_result else None)
        ctx.twins = twins
        ctx.likes = [Like(tuple(tensor.shape), Storage.of(tensor)) for tensor in tensors]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        twins = ctx.twins
        *saved, y = ctx.saved_tensors
        wanted = ctx.needs_input_grad[1:]
        is_plain = type(dy) in _context.PLAIN and not _context.is_batched(dy)
        if not is_plain or torch.is_grad_enabled() or _context.is_unusual() or _context.is_compiling():
            return None, *_gradients_by_pytorch(ctx, dy, saved, wanted)

        if twins.reads_result:
            read = [to_array(y)]
        else:
            read = [
                stand_in(like.shape, like.storage.dtype) if tensor is None else to_array(tensor)
                for tensor, like in zip(saved, ctx.likes, strict=True)
            ]
        arrays = _on_pytorchs_threads(twins.backward, wanted, to_array(dy), *read)
        return None, *[
            to_tensor(array, storage) if is_wanted else None
            for array, storage, is_wanted in zip(arrays, _gradient_storages(ctx), wanted, strict=False)
        ]


def run(twins: Twins, *tensors: Tensor) -> Tensor:
    """Run our call, on plain tensors that no tracer or transform follows."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Twinned.apply(twins, *tensors)  # type: ignore[no-untyped-call,no-any-return]
    return _forward(twins, tensors)
