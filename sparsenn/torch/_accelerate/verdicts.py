"""What a rule is, and why and how a call is left to PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._planning.trace import Decision, is_tracing, record
from .. import _context

_FLOATS = (torch.float32, torch.float64)
TOO_SMALL = "it is too small to repay taking it"


class Declined(Exception):
    """Raised before anything is changed. The call stays PyTorch's."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Rule(NamedTuple):
    """How to size and to take a call of one of PyTorch's functions. Both `size` and `run` take its arguments.

    `size` is the call's work, as a multiple of the least that is worth taking. Checkpointing runs a call first without
    gradients and then with them, so neither that nor a random op's verdict may depend on whether they are on.
    """

    op: str
    size: Callable[..., float]
    run: Callable[..., Any]


def record_refusal(op: str, reason: str) -> None:
    if is_tracing():
        record(Decision(op, "torch", None, reason))


def attempt(op: str, take: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Return the result of `take`, or None if the call is left to PyTorch, with the reason in the trace."""
    try:
        return take(*args, **kwargs)
    except Declined as verdict:
        record_refusal(op, verdict.reason)
    except (ValueError, TypeError, IndexError, AttributeError, ZeroDivisionError, MemoryError) as error:
        record_refusal(op, str(error))  # PyTorch may take the call, or has its own words for the fault
    return None


def why_not(tensors: list[Tensor], *, selector: Any = None, sparse: Any = None) -> str | None:
    """Return what rules out any call on these tensors, if anything does.

    Only the `selector`, a mask or the classes, needn't be floats. Only the `sparse` one needn't be dense.
    """
    for tensor in tensors:
        if type(tensor) not in _context.PLAIN:
            return f"it has a {type(tensor).__name__}"
        if not tensor.is_cpu:
            return f"it is on {tensor.device}"
        if tensor.is_nested:
            return "it has a nested tensor"
        if tensor.layout != torch.strided and tensor is not sparse:
            return f"it has a tensor in layout {tensor.layout}"
    dtype = tensors[0].dtype
    typed = [tensor for tensor in tensors if tensor is not selector or tensor.is_floating_point()]
    if dtype not in _FLOATS or any(tensor.dtype is not dtype for tensor in typed):
        return "it isn't all float32 or all float64"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    return "a torch.func transform or forward-mode differentiation is on" if _context.is_transformed() else None
