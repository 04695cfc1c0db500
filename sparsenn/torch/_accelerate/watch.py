"""The `TorchFunctionMode` that sees the calls of one module's forward pass, and takes those that we win."""

import sys
from collections.abc import Callable
from functools import cache
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._planning.trace import Decision, is_tracing, record
from .. import _context
from .rules import RULES
from .verdicts import TOO_SMALL, Declined, Rule

_FLOATS = (torch.float32, torch.float64)
_RERUNNING_MODULES = ("torch.utils.checkpoint", "torch.autograd.function")


@cache
def _open_attention() -> Callable[..., Any]:
    """`nn.MultiheadAttention`'s function, which a mode would otherwise see only whole, and not the calls within."""
    whole = functional.multi_head_attention_forward
    names = vars(functional) | {"has_torch_function": lambda tensors: False}
    return FunctionType(whole.__code__, names, whole.__name__, whole.__defaults__)


def why_not(tensors: list[Tensor]) -> str | None:
    """What rules out any call on these tensors."""
    for tensor in tensors:
        if type(tensor) not in _context.PLAIN:
            return f"it has a {type(tensor).__name__}"
        if not tensor.is_cpu:
            return f"it is on {tensor.device}"
        if tensor.is_nested or tensor.layout != torch.strided:
            return "it has a nested tensor" if tensor.is_nested else f"it has a tensor in layout {tensor.layout}"
    dtype = tensors[0].dtype
    if dtype not in _FLOATS or any(tensor.dtype is not dtype for tensor in tensors if tensor.is_floating_point()):
        return "it isn't all float32 or all float64"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    return "a torch.func transform or forward-mode differentiation is on" if _context.is_transformed() else None


class Watch(TorchFunctionMode):
    """Lasts for one forward pass, whose frame is `origin`. Unless it `may_take` calls, it only traces them."""

    def __init__(self, origin: FrameType, may_take: bool) -> None:
        super().__init__()
        self._origin, self._may_take = id(origin), may_take
        self.largest_call = 0.0  # as its rule measures it

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rule = RULES.get(func)
        if rule is None:
            if func is functional.multi_head_attention_forward and all(kind in _context.PLAIN for kind in types):
                with self:
                    return _open_attention()(*args, **kwargs)
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        try:
            return self._take(rule, args, kwargs)
        except Declined as verdict:
            reason, density = verdict.reason, verdict.density
        except (ValueError, TypeError, IndexError, AttributeError, MemoryError) as error:
            reason, density = str(error), None  # PyTorch may take the call, or has its own words for the fault
        if is_tracing():
            record(Decision(rule.op, "torch", density, reason))
        return func(*args, **kwargs)

    def _take(self, rule: Rule, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if not tensors or tensors[0].is_nested:
            raise Declined("it has a nested tensor" if tensors else "it has no tensor")
        size = rule.size(*args, **kwargs)
        self.largest_call = max(self.largest_call, size)
        if reason := why_not(tensors):
            raise Declined(reason)
        if size < 1:
            raise Declined(TOO_SMALL)
        if not self._may_take:
            raise Declined("its module made no large call when it first had an input of this size")
        if self._is_rerun_alone():
            raise Declined("it is in a checkpointed function or an autograd.Function, outside any module")
        return rule.run(*args, **kwargs)

    def _is_rerun_alone(self) -> bool:
        """Whether the backward pass may run this call again, without the module and so without this mode.

        It would then get another dropout mask, and save other tensors.
        """
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and id(frame) != self._origin:
            if frame.f_globals.get("__name__") in _RERUNNING_MODULES:
                return True
            frame = frame.f_back
        return frame is None
