"""Where a call goes: straight to the op, into a graph as an operator, or to PyTorch's own function."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._planning.spec import SPECS
from .._runtime.threads import borrow
from . import _calls, _context, _operators, _stock
from ._autograd import Differentiable
from ._calls import Call, Order
from ._context import PLAIN, is_compiling, is_unusual
from ._tensors import check
from ._threads import team

_NATIVE = (torch.float32, torch.float64)
_LITERAL = frozenset({type(None), bool, int, float, str})


def _is_sparse(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout != torch.strided


def _draw_by_bytes() -> Tensor:
    draws = torch.multinomial(torch.ones(256, device="cpu"), 7, replacement=True)
    return (draws << 8 * torch.arange(7, device="cpu")).sum()


def _seed() -> Tensor:
    """Draw a seed from PyTorch's generator, so that `manual_seed` and checkpointing govern the mask."""
    if torch.compiler.is_dynamo_compiling() and _context.has_memory_budget():
        # The compiler may then draw again for the backward pass. It restores the generator first only within a
        # checkpoint, and never for `randint`, which it replaces with code of its own.
        seed: Tensor = checkpoint(_draw_by_bytes, use_reentrant=False)
        return seed
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device="cpu")


def _plain(value: Any) -> Any:
    """Return an option as the NumPy API takes it. PyTorch lets a tensor of one element stand for a number."""
    if isinstance(value, (tuple, list)):
        return tuple([item if type(item) is int else _plain(item) for item in value])
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise TypeError(f"sparsenn.torch computes no gradient for a setting such as {value}; detach it")
    return value.tolist() if isinstance(value, (Tensor, np.generic)) else value


def _run_now(call: Call, tensors: list[Tensor]) -> list[Tensor]:
    """Run a call eagerly, under autograd if a gradient is needed."""
    options = {name: value if type(value) in _LITERAL else _plain(value) for name, value in call.options.items()}
    call = call._replace(options=options)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return Differentiable.apply(call, *tensors)  # type: ignore[no-untyped-call,no-any-return]
    return _calls.forward(call, tensors, for_backward=False)


# Sparse tensors break the graph, and the compiler must not then trace into the ops.
_run_untraced: Callable[[Call, list[Tensor]], list[Tensor]] = torch.compiler.disable(_run_now)  # type: ignore[no-untyped-call]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _try_directly(op: str, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
    """Run the commonest call quickly: plain dense floats, plain options and no gradient. Return None for any other."""
    if not _LITERAL.issuperset(map(type, options.values())):
        for value in options.values():
            if type(value) not in _LITERAL and not (type(value) is tuple and _LITERAL.issuperset(map(type, value))):
                return None
    arrays = {}
    has_graph = torch.is_grad_enabled()
    for name, tensor in tensors.items():
        if type(tensor) not in PLAIN or (has_graph and tensor.requires_grad):
            return None
        try:
            arrays[name] = tensor.numpy()
        except (TypeError, RuntimeError):  # it is sparse, or on another device, or of a type that NumPy lacks
            return None
    spec = SPECS[op]
    if tensors[spec.arrays[0]].dtype not in _NATIVE:
        return None
    previous = borrow(team())
    try:
        y = spec.forward(**arrays, **options)
    finally:
        borrow(previous)
    return tuple(map(torch.from_numpy, y)) if type(y) is tuple else torch.from_numpy(y)


def _obstacle(op: str, tensors: dict[str, Any]) -> str | None:
    """Return why the call must be left to PyTorch, or None."""
    if torch.is_grad_enabled():
        for name, tensor in tensors.items():
            if isinstance(tensor, Tensor) and tensor.requires_grad and not _calls.is_differentiable(op, name):
                return f"when {name} requires a gradient"
    is_plain = all(type(tensor) in PLAIN for tensor in tensors.values()) and not (is_compiling() or is_unusual())
    return None if is_plain else _context.obstacle(list(tensors.values()))


def given(required: dict[str, Tensor], **optional: Tensor | None) -> dict[str, Tensor]:
    """Return the required tensors, and those optional ones that aren't None."""
    return required | {name: tensor for name, tensor in optional.items() if tensor is not None}


def apply(
    op: str,
    tensors: dict[str, Any],
    options: dict[str, Any],
    *,
    p: Any = None,
    order: Order | None = None,
    backward_options: dict[str, Any] | None = None,
    heeds_autocast: bool = False,
) -> Any:
    """Run an op on named tensors.

    `p` is its probability of dropping, if it takes a seed. With `heeds_autocast`, PyTorch's function would change
    types under autocast, and so gets those calls. `order` is explained with `Call`.
    """
    if heeds_autocast and torch.is_autocast_enabled("cpu"):
        return _stock.call(op, tensors, options, "under autocast")
    is_random = p is not None and options["seed"] is None and not (isinstance(p, (int, float)) and p == 0)
    is_usual = not (is_compiling() or is_unusual())
    if is_usual and order is None and not is_random and (y := _try_directly(op, tensors, options)) is not None:
        return y
    if obstacle := _obstacle(op, tensors):
        return _stock.call(op, tensors, options | (backward_options or {}), obstacle)
    is_operator = not is_usual and _context.is_recorded()
    if is_operator and (_context.is_in_forward_mode() or any(_is_sparse(tensor) for tensor in tensors.values())):
        _context.refuse_tracer(op)
        is_operator = False
    for name, tensor in tensors.items():
        check(op, "input" if name == "x" else name, tensor)

    # A subclass with no rules of its own is data, and gives its class to the results.
    subclass = _context.result_class(list(tensors.values()))
    if subclass is not None:
        tensors = {name: tensor.as_subclass(Tensor) for name, tensor in tensors.items()}
    if is_random:
        tensors = tensors | {"seed": _seed()}
    call = Call(op, tuple(tensors), options, order, backward_options)
    values = list(tensors.values())
    outputs = (_operators.run if is_operator else _run_untraced)(call, values)
    if subclass is not None:
        outputs = [output.as_subclass(subclass) for output in outputs]
    return tuple(outputs) if _calls.is_extra_asked(op, options) else outputs[0]


def require_eager(op: str, tensors: dict[str, Any]) -> None:
    """Raise if the call is being traced or transformed, or has tensors that only PyTorch can take."""
    if obstacle := _context.obstacle(list(tensors.values())):
        raise RuntimeError(f"sparsenn's {op} can't run {obstacle}")
    _context.refuse_tracer(op)


def apply_eagerly(op: str, tensors: dict[str, Any], options: dict[str, Any]) -> Tensor:
    """Run an op that PyTorch has no function for, and whose options no graph can hold."""
    require_eager(op, tensors)
    for name, tensor in tensors.items():
        check(op, name, tensor)
    return _run_now(Call(op, tuple(tensors), options), list(tensors.values()))[0]
