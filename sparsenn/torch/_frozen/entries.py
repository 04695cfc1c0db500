"""Where a call enters a frozen model: at its `forward`, or at a part of it, as `generate` calls an encoder."""

import inspect
import warnings
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..._ops.frozen.weights import Precision
from ..._planning.trace import Decision, is_tracing, record
from ..._runtime.threads import borrow
from .. import _context
from .._threads import team
from . import frames
from .capture import PART_NAME, Capturer, sharing_graphs, traceable
from .encoder import EncoderForward
from .geometric import GeometricLayerForward
from .session import ENTRY_NAME, Session, current
from .sparse import SparseProducts, holds_sparse_tensor, is_sparse, sparse_products_set_aside

STAND_INS = (EncoderForward, GeometricLayerForward)  # for the `forward` of the modules that each suits
_OBSERVED = "a tracer, a transform or a mode must see the model's calls"
_SPARSE = "it has a sparse tensor"


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the tensors among a call's arguments, at any depth."""
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor):
            found.append(value)
        elif value is not None:
            found += [leaf for _, leaf in frames.leaves(value) if isinstance(leaf, Tensor)]
    return found


def _obstacle(tensors: list[Tensor], *, holds_sparse: bool) -> str | None:
    """Return why this call can't be captured, if it can't. The model's parts then each decide for themselves."""
    if _context.function_modes() or _context.is_unusual() or _context.is_compiling():
        return _OBSERVED
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if _context.has_global_hooks():  # Dynamo doesn't notice when one is added
        return "a global hook must see each module's call"
    if any(tensor.is_nested for tensor in tensors):  # on which Dynamo's guards abort the process
        return "an input is a nested tensor"
    if holds_sparse or any(map(is_sparse, tensors)):
        return _SPARSE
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
        module: nn.Module,
        function: Callable[..., Any],
        captured: FunctionType,
        session: Session,
        capturer: Capturer,
        *,
        is_whole_model: bool = False,
        skips_padding: bool = False,
    ) -> None:
        self.__wrapped__ = function  # by which `inspect` finds the signature
        self.session = session
        self.skips_padding = skips_padding  # never a part's, whose padded outputs the rest of the model may read
        self._captured = captured  # `function`, wrapped for Dynamo
        self._capturer = capturer
        parts = [part for part in module.modules() if not _context.is_scripted(part)]
        self._holds_sparse = any(map(holds_sparse_tensor, parts))
        self._may_warn = [True] if is_whole_model else []  # a list, so that only one thread can pop it

    def __reduce__(self) -> tuple[Any, ...]:
        """Give None in a part's copies and pickles. `Module` does so itself, but not all of PyTorch's subclasses."""
        return type(None), ()

    @_context.never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and _is_within_a_frozen_call():
            return self.__wrapped__(*args, **kwargs)  # which joins the caller's graph
        return self._enter(args, kwargs)

    @_context.never_compiled
    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with sparse_products_set_aside():
            tensors = _tensors(args, kwargs)
            obstacle = _obstacle(tensors, holds_sparse=self._holds_sparse)
            if current.session is self.session:  # the code around this part isn't captured
                return self._run(args, kwargs, obstacle)
            return self._run_outermost(args, kwargs, tensors, obstacle)

    def _run_outermost(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor], obstacle: str | None
    ) -> Any:
        """Run a call from outside the model, with gradients off and with PyTorch's threads."""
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
            result = self._run(args, kwargs, obstacle)
            self._finish(obstacle)
            return result
        except Exception:
            for fallback in current.fallbacks:  # the inputs may have been at fault, and not the code
                fallback.matches_exact_sizes = True
            raise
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
            with SparseProducts() if obstacle is _SPARSE else nullcontext():
                return self.__wrapped__(*args, **kwargs)
        finally:
            current.is_captured = was_captured

    def _finish(self, obstacle: str | None) -> None:
        """Tell the trace and the user what a successful call left to PyTorch."""
        reason = obstacle or current.obstacle or self._capturer.last_failure or "Dynamo captured no graph"
        is_left_to_pytorch = obstacle not in (None, _SPARSE) or not (current.has_run_a_graph or current.has_run_a_step)
        if is_tracing() and is_left_to_pytorch:
            record(Decision("forward", "torch", None, reason))
        if self._may_warn and obstacle != _OBSERVED:
            try:
                self._may_warn.pop()
            except IndexError:
                return
            if not current.has_run_a_step:
                warn_of_no_kernels(reason)


def _structure(module: nn.Module) -> tuple[Any, ...]:
    """Return a key that is equal for parts that can probably share their graphs, such as a transformer's layers."""
    return type(module), tuple(parameter.shape for parameter in module.parameters() if not is_lazy(parameter))


def install(model: nn.Module, *, skips_padding: bool, precision: Precision) -> None:
    """Give the model and each part with parameters an entry.

    A part's entry is where `Module.compile` would put one.
    """
    session = Session(precision)
    capturer = Capturer()
    first_of_structure: dict[Hashable, FunctionType] = {}
    for module in model.modules():
        for stand_in in STAND_INS:
            if stand_in.suits(module):
                vars(module)["forward"] = stand_in(module)  # type: ignore[arg-type]
        if module is model or _context.is_scripted(module) or next(module.parameters(), None) is None:
            continue
        call = module._call_impl
        twin = first_of_structure.setdefault(_structure(module), traceable(call, PART_NAME))
        module._compiled_call_impl = Entry(module, call, sharing_graphs(twin, call), session, capturer)

    forward = model.forward
    captured = traceable(forward, ENTRY_NAME)
    entry = Entry(model, forward, captured, session, capturer, is_whole_model=True, skips_padding=skips_padding)
    vars(model)["forward"] = entry
