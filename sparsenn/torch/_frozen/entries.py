"""Where a call enters a frozen model: at its `forward`, or at a part of it, as `generate` calls an encoder."""

import itertools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..._planning.trace import Decision, is_tracing, record
from ..._runtime.threads import borrow
from .. import _context
from .._graph import backend
from .._threads import team
from .encoder import EncoderForward
from .session import ENTRY_NAME, Session, current

_MOST_GRAPHS = 64  # for one function: sizes of 1, optional arguments and branches each make another
_numbers = itertools.count()


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo files its graphs, and the axes that it saw vary, under the outermost code. So each entry has its own."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = call.__code__.replace(co_name=f"{ENTRY_NAME}{next(_numbers)}")
    own = FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__}, closure=call.__closure__)
    limits: dict[str, Any] = {"recompile_limit": _MOST_GRAPHS, "isolate_recompiles": True}
    return torch.compile(own, backend=backend, options={"guard_filter_fn": _context.without_subclass_guards}, **limits)


def _needs_gradient(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.requires_grad
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(value))


def _obstacle() -> str | None:
    if _context.function_modes() or _context.is_unusual() or _context.is_compiling():
        return "a tracer, a transform or a mode must see the model's calls"
    return "autocast is on" if torch.is_autocast_enabled("cpu") else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_within_a_frozen_call() -> bool:
    return current.session is not None


class Entry:
    def __init__(self, function: Callable[..., Any], session: Session, skips_padding: bool = False) -> None:
        self.skips_padding = skips_padding  # never a part's, whose padded outputs the rest of the model may read
        self.__wrapped__, self.session = function, session  # by which `inspect` finds the signature
        self._compiled: Callable[..., Any] | None = None
        self._failure: str | None = None
        self._hooks_version = 0

    @_context.never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_within_a_frozen_call():
            return self.__wrapped__(*args, **kwargs)
        return self._enter(args, kwargs)

    @_context.never_compiled
    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_gradients = torch.is_grad_enabled()
        if has_gradients and any(map(_needs_gradient, (*args, *kwargs.values()))):
            raise ValueError(
                "a frozen model computes no gradients, and an input needs one; call it under torch.no_grad(), "
                "or use sparsenn.torch.accelerate in place of freeze"
            )
        previous = borrow(team())
        try:
            current.session, current.skips_padding, current.has_run_a_graph = self.session, self.skips_padding, False
            torch._C._set_grad_enabled(False)
            return self._run(args, kwargs)
        finally:
            current.session, current.is_captured = None, False
            torch._C._set_grad_enabled(has_gradients)
            borrow(previous)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        failure = reason = self._failure or _obstacle()
        if reason is None:
            if (version := self.session.hooks_version()) != self._hooks_version or self._compiled is None:
                self._compiled, self._hooks_version = _compiled(self.__wrapped__), version
            current.is_captured = True
            try:
                result = self._compiled(*args, **kwargs)
            except _context.CaptureError as error:
                cause = getattr(error, "inner_exception", error)
                reason = f"it can't be captured: {type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
            else:
                if is_tracing() and not current.has_run_a_graph:
                    record(Decision("forward", "torch", None, "Dynamo captured no graph"))
                return result
        current.is_captured = False
        if is_tracing():
            record(Decision("forward", "torch", None, reason))
        result = self.__wrapped__(*args, **kwargs)  # if the call is at fault, this raises PyTorch's own error
        if failure is None:
            self._failure = reason
        return result


def install(model: nn.Module, skips_padding: bool) -> None:
    """A part's entry is where `Module.compile` would put one. Copies and pickles of the part leave that out."""
    session = Session(model)
    for module in model.modules():
        if EncoderForward.suits(module):
            vars(module)["forward"] = EncoderForward(module)  # type: ignore[arg-type]
        if module is not model and not _context.is_scripted(module) and next(module.parameters(), None) is not None:
            module._compiled_call_impl = Entry(module._call_impl, session)
    forward = vars(model).get("forward") or MethodType(type(model).forward, model)
    vars(model)["forward"] = Entry(forward, session, skips_padding)
