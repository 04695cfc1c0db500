"""The `TorchFunctionMode` that sees the calls of one module's forward pass, and takes those that we win."""

import math
import sys
from types import FrameType, FunctionType
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import multi_head_attention_forward
from torch.overrides import TorchFunctionMode, redispatch_function

from .. import _context
from . import sparse
from .rules import RULES
from .verdicts import TOO_SMALL, Declined, Rule, attempt, why_not

_RERUNNING_MODULES = ("torch.utils.checkpoint", "torch.autograd.function")
_SELECTORS = {"scaled_dot_product_attention": (3, "attn_mask"), "cross_entropy": (1, "target")}  # by place or name
_DISPATCH_MODE = "a tracer or another dispatch mode must see it"


class Surroundings(NamedTuple):
    """What the caller's `with` blocks ask of PyTorch."""

    obstacle: str | None  # to taking any call
    is_attention_chosen: bool

    @staticmethod
    def now() -> "Surroundings":
        obstacle = _DISPATCH_MODE if _context.is_recorded() else None
        if _context.function_modes():
            obstacle = f"another mode, a {type(_context.top_function_mode()).__name__}, must see it"
        return Surroundings(obstacle, _context.is_attention_chosen())


def whole_keywords(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return a call's keywords, for a mode's `__torch_function__`, which must call this directly.

    Some of PyTorch's functions forget an argument as they call a mode. Their own frame still has it.
    """
    if type(func) is not FunctionType:
        return kwargs
    code = func.__code__
    names = code.co_varnames[len(args) : code.co_argcount + code.co_kwonlyargcount]
    if len(kwargs) >= len(names):
        return kwargs
    frame = sys._getframe(2).f_back  # above the mode's, and `handle_torch_function`'s
    if frame is None or frame.f_code is not code:
        return kwargs
    return {name: frame.f_locals[name] for name in names} | kwargs


class Watch(TorchFunctionMode):
    """The mode of one forward pass, whose frame is `origin`. Unless it `may_take` calls, it only traces them."""

    def __init__(self, origin: FrameType, surroundings: Surroundings, may_take: bool) -> None:
        super().__init__()
        self._origin = id(origin)
        self._surroundings = surroundings
        self._may_take = may_take
        self._was_recorded = _context.is_recorded()
        self.largest_call = 0.0  # as its rule measures it
        self.has_taken = False

    @_context.never_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or _context.frame_compiler():
            self.largest_call = math.inf  # so that the module stays watched, or its function would be compiled twice
            return func(*args, **kwargs)
        if func in sparse.FUNCTIONS and sparse.has_sparse_operand(args, kwargs):
            self.largest_call = math.inf  # its entries, and so its work, don't show in its size
            result = attempt("linear", self._take_sparse, func, args, kwargs)
            return func(*args, **kwargs) if result is None else result
        if (rule := RULES.get(func)) is not None:
            result = self.attempt(rule, args, kwargs)
            return func(*args, **kwargs) if result is None else result
        if type(func) is not FunctionType or self._surroundings.obstacle:
            return func(*args, **kwargs)
        if func is multi_head_attention_forward and all(kind in _context.PLAIN for kind in types):
            with self:  # to see the calls within
                return redispatch_function(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return func(*args, **whole_keywords(func, args, kwargs))

    def attempt(self, rule: Rule, args: Any, kwargs: dict[str, Any]) -> Any:
        """Return our result, or None if the call is left to PyTorch."""
        return attempt(rule.op, self._take, rule, args, kwargs)

    def _take_sparse(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if self._surroundings.obstacle or _context.is_recorded():
            raise Declined(self._surroundings.obstacle or _DISPATCH_MODE)
        product = sparse.read_product(func, args, kwargs)
        sparse.require_takeable(product)
        self._require_worth_taking(product.size)
        self.has_taken = True
        return sparse.multiply(product)

    def _require_worth_taking(self, size: float) -> None:
        if size < 1:
            raise Declined(TOO_SMALL)
        if not self._may_take:
            raise Declined("its module made no large call when it first had an input of this size")
        if self._is_rerun_alone():
            raise Declined("it is in a checkpointed function or an autograd.Function, outside any module")

    def _take(self, rule: Rule, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._surroundings.obstacle:
            raise Declined(self._surroundings.obstacle)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if not tensors:
            raise Declined("it has no tensor")
        at, name = _SELECTORS.get(rule.op, (len(args), ""))
        reason = why_not(tensors, selector=args[at] if at < len(args) else kwargs.get(name))
        if _context.is_recorded() and not self._was_recorded:
            reason = _DISPATCH_MODE
        if reason and not all(map(_context.is_plain, tensors)):  # even reading a size may run a subclass's code
            self.largest_call = math.inf
            raise Declined(reason)
        size = rule.size(*args, **kwargs)
        self.largest_call = max(self.largest_call, size)
        if reason:
            raise Declined(reason)
        self._require_worth_taking(size)
        is_attention = rule.op == "scaled_dot_product_attention"
        if is_attention and (self._surroundings.is_attention_chosen or _context.is_attention_chosen()):
            raise Declined("sdpa_kernel has chosen one of PyTorch's backends")
        result = rule.run(*args, **kwargs)
        self.has_taken |= result is not None
        return result

    def _is_rerun_alone(self) -> bool:
        """Return whether the backward pass may run this call again, without the module and so without this mode.

        It would then get another dropout mask, and save other tensors.
        """
        frame: FrameType | None = sys._getframe(1)
        while frame is not None and id(frame) != self._origin:
            if frame.f_globals.get("__name__") in _RERUNNING_MODULES:
                return True
            frame = frame.f_back
        return frame is None
