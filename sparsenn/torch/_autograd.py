"""Connects the calls to autograd."""

from typing import Any

import torch
from torch import Tensor

from . import _calls, _compiled
from ._calls import ATTENTION, Call
from ._tensors import check, to_gradient


def seed_for(p: Any, seed: int | None) -> Tensor | None:
    """Drawn from PyTorch's generator, so that `manual_seed` and checkpointing govern the mask."""
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device="cpu") if seed is None and p != 0 else None


class _NoSecondDerivative(torch.autograd.Function):
    """Ties a gradient to all that it depends on. PyTorch's `once_differentiable` ties it only to `dy`, and so
    lets a second derivative come out as zero when `dy` is a constant."""

    @staticmethod
    def forward(ctx: Any, op: str, gradient: Tensor, *sources: Tensor) -> Tensor:
        ctx.op = op
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *unused: Tensor) -> Any:
        raise RuntimeError(f"sparsenn.torch.{ctx.op} has no second derivative; use PyTorch's own function here")


class _Op(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = _calls.forward(call, list(tensors))
        saved = call.to_save(list(tensors), outputs)
        ctx.call, ctx.names = call, list(saved)
        ctx.kinds = [(tensor.shape, tensor.dtype, tensor.layout) for tensor in tensors]
        ctx.save_for_backward(*saved.values())
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, list(ctx.needs_input_grad[1:])
        gradients: list[Tensor | None] = [None] * len(wanted)
        arrays = [] if dy is None else _calls.backward(ctx.call, dy, dict(zip(ctx.names, saved, strict=True)), wanted)
        for index, array in enumerate(arrays[: len(wanted)]):
            if wanted[index]:
                gradients[index] = to_gradient(array, *ctx.kinds[index])
                if torch.is_grad_enabled():
                    gradients[index] = _NoSecondDerivative.apply(ctx.call.op, gradients[index], dy, *saved)  # type: ignore[no-untyped-call]
        return None, *gradients


# Sparse tensors break the graph, and the compiler must not then trace into the ops.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_eagerly(call: Call, tensors: list[Tensor]) -> Any:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _Op.apply(call, *tensors)  # type: ignore[no-untyped-call]
    return _calls.forward(call, tensors)


def apply(op: str, arguments: dict[str, Tensor | None], /, **options: Any) -> Any:
    """Runs an op on named tensors, of which the differentiable ones come first."""
    optional = ("bias", "attn_mask", "seed")
    given = {name: tensor for name, tensor in arguments.items() if tensor is not None or name not in optional}
    for name, tensor in given.items():
        check(op, "input" if name == "x" else name, tensor)
    call, tensors = Call(op, tuple(given), options), [tensor for tensor in given.values() if tensor is not None]
    is_in_graph = torch.compiler.is_compiling() and all(tensor.layout == torch.strided for tensor in tensors)
    outputs = (_compiled.run if is_in_graph else _run_eagerly)(call, tensors)
    return outputs[0] if len(outputs) == 1 or op == ATTENTION else tuple(outputs)
