"""Where a call enters a frozen model: at its `forward`, or at a part of it, as `generate` calls an encoder."""

import inspect
import warnings
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._planning.trace import Decision, is_tracing, record
from ..._runtime.threads import borrow
from .. import _context
from .._threads import team
from . import frames
from .capture import PART_NAME, Capturer, sharing_graphs, traceable
from .encoder import EncoderForward
from .session import ENTRY_NAME, Session, current

_OBSERVED = "a tracer, a transform or a mode must see the model's calls"
_NESTED = "an input is a nested tensor"


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors among a call's arguments, at any depth."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif value is not None:
            found += [leaf for _, leaf in frames.leaves(value) if isinstance(leaf, Tensor)]
    return found


def _obstacle(tensors: list[Tensor]) -> str | None:
    """Return why this call must run as the stock model's, if it must."""
    if _context.function_modes() or _context.is_unusual() or _context.is_compiling():
        return _OBSERVED
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if any(tensor.is_nested for tensor in tensors):  # on which Dynamo's guards abort the process
        return _NESTED
    return None


def warn_of_no_kernels(reason: str) -> None:
    """Warn, at the line of the user's code that made the call."""
    level = 1
    frame = inspect.currentframe()
    while frame is not None and frames.is_trusted(frame.f_code.co_filename):
        frame = frame.f_back
        level += 1
    warnings.warn(f"this frozen model runs none of sparsenn's kernels, and gains nothing: {reason}", stacklevel=level)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_within_a_frozen_call() -> bool:
    return current.session is not None


class Entry:
    """Stands in for a frozen model's `forward`, or for the call of one of its parts."""

    def __init__(
        self,
        captured: FunctionType,
        function: Callable[..., Any],
        session: Session,
        capturer: Capturer,
        *,
        is_whole_model: bool = False,
        skips_padding: bool = False,
    ) -> None:
        self.__wrapped__ = function  # by which `inspect` finds the signature
        self.session = session
        self.skips_padding = skips_padding  # never a part's, whose padded outputs the rest of the model may read
        self._captured = captured
        self._capturer = capturer
        self._may_warn = [True] if is_whole_model else []  # a list, so that only one thread can pop it

    @_context.never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and _is_within_a_frozen_call():
            return self.__wrapped__(*args, **kwargs)  # which joins the caller's graph
        return self._enter(args, kwargs)

    @_context.never_compiled
    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = _tensors(args, kwargs)
        if current.session is self.session:  # the graph broke off around this part
            return self._run(args, kwargs, _obstacle(tensors))

        has_gradients = torch.is_grad_enabled()
        if has_gradients and any(tensor.requires_grad for tensor in tensors):
            raise ValueError(
                "a frozen model computes no gradients, and an input needs one; call it under torch.no_grad(), "
                "or use sparsenn.torch.accelerate in place of freeze"
            )
        outer_call = vars(current).copy()  # of another frozen model, which calls this one
        previous_team = borrow(team())
        try:
            current.start(self.session, skips_padding=self.skips_padding)
            torch._C._set_grad_enabled(False)
            obstacle = _obstacle(tensors)
            result = self._run(args, kwargs, obstacle)
            self._finish(obstacle)
            return result
        finally:
            vars(current).update(outer_call)
            torch._C._set_grad_enabled(has_gradients)
            borrow(previous_team)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], obstacle: str | None) -> Any:
        was_captured = current.is_captured
        current.is_captured = obstacle is None
        try:
            if obstacle is None:
                return self._capturer.run(self._captured, args, kwargs)
            return self.__wrapped__(*args, **kwargs)
        finally:
            current.is_captured = was_captured

    def _finish(self, obstacle: str | None) -> None:
        """Tell the capturer, the trace and the user what a successful call left to PyTorch."""
        if current.failures:
            self._capturer.remember(current.failures)
        reason = obstacle or current.obstacle or self._capturer.last_failure or "Dynamo captured no graph"
        if is_tracing() and (obstacle or current.failures or not current.has_run_a_graph):
            record(Decision("forward", "torch", None, obstacle or self._capturer.last_failure or reason))
        if self._may_warn and obstacle != _OBSERVED:
            try:
                self._may_warn.pop()
            except IndexError:
                return
            if not current.has_run_a_step:
                warn_of_no_kernels(reason)


def _structure(module: nn.Module) -> Hashable:
    """Return a key that is equal for parts that can probably share their graphs, such as a transformer's layers."""
    return type(module), tuple(parameter.shape for parameter in module.parameters() if not is_lazy(parameter))


def install(model: nn.Module, *, skips_padding: bool) -> None:
    """Give the model and each part with parameters an entry.

    A part's entry is where `Module.compile` would put one. Copies and pickles of the part leave that out.
    """
    session = Session()
    capturer = Capturer()
    first_of_structure: dict[Hashable, FunctionType] = {}
    for module in model.modules():
        if EncoderForward.suits(module):
            vars(module)["forward"] = EncoderForward(module)  # type: ignore[arg-type]
        if module is model or _context.is_scripted(module) or next(module.parameters(), None) is None:
            continue
        call = module._call_impl
        twin = first_of_structure.setdefault(_structure(module), traceable(call, PART_NAME))
        module._compiled_call_impl = Entry(sharing_graphs(twin, call), call, session, capturer)

    forward = model.forward
    vars(model)["forward"] = Entry(
        traceable(forward, ENTRY_NAME), forward, session, capturer, is_whole_model=True, skips_padding=skips_padding
    )
