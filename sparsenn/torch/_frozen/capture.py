"""Runs a model's Python code under Dynamo, which hands each graph that it captures to `_graph.backend`.

`torch.compile` doesn't suit a server. It raises a failed capture into the running model, gives up on a function for
good after one odd input, and tells every thread that it is being compiled. So this module gives Dynamo a callback of
its own, which Dynamo calls for each frame that no cached graph fits, before the frame starts.
"""

import inspect
import itertools
import os
import re
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import CellType, CodeType, FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._C._dynamo.eval_frame import _FrameAction as FrameAction
from torch._C._dynamo.eval_frame import _FrameExecStrategy as FrameExecStrategy
from torch._C._dynamo.eval_frame import set_eval_frame, set_eval_frame_isolate_recompiles_id
from torch._dynamo import config, convert_frame, eval_frame
from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn, GuardedCode, wrap_guarded_code
from torch._dynamo.utils import graph_break_reasons, orig_code_map
from torch._guards import CompileId, TracingContext
from torch._subclasses.fake_tensor import FakeTensor

from .._graph import backend
from . import frames
from .session import ENTRY_NAME, current

PART_NAME = "frozen_part_"
_MAX_CACHE_ENTRIES = 256  # for one function: sizes of 1, optional arguments and branches each make another
_MAX_RECAPTURES = 12  # for one kind of input. Code that appends to a growing list needs one on every call
_SETTINGS = {  # Dynamo keeps its settings per thread
    "accumulated_recompile_limit": 2**31,  # which counts the graphs of all models that share a function
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
    "use_numpy_random_stream": True,  # or `np.random` would draw from PyTorch's generator
}
_COMPILER_CHECK = re.compile(r"^is_\w*compiling$")
# Code that takes a lock often sets something up once, as `transformers` does its hooks for hidden states.
_LOCK = re.compile(r"enter a `(lock|RLock)` context")
_select_conv_backend = torch._C._select_conv_backend
_conv_memory_format = torch._C._conv_determine_backend_memory_format
_numbers = itertools.count()
_capturers: weakref.WeakSet["Capturer"] = weakref.WeakSet()


class _AlreadyCaptured(BaseException):
    """Another thread captured the graph while this one waited. No code has run yet, so the call starts again."""


class _CompilerBranch(Exception):
    """The traced code may have acted otherwise than it does when run."""


class FallbackGuard:
    """A guard that confines a frame's failed or empty capture to inputs like those that it was made for."""

    def __init__(self, frame_locals: dict[str, Any], *, matches_exact_sizes: bool) -> None:
        self.matches_exact_sizes = matches_exact_sizes  # whether other sizes get a capture of their own
        self._names = list(frame_locals)
        self._kind = frames.signature(frame_locals, exact=False)
        self._exact_signature = frames.signature(frame_locals, exact=True)

    def matches(self, frame_locals: dict[str, Any]) -> bool:
        inputs = {name: frame_locals.get(name) for name in self._names}
        if self.matches_exact_sizes:
            return frames.signature(inputs, exact=True) == self._exact_signature
        return frames.signature(inputs, exact=False) == self._kind


def traceable(function: Callable[..., Any], name: str) -> FunctionType:
    """Wrap a callable in a function with code of its own, under which Dynamo files its graphs.

    Dynamo never starts a capture in PyTorch's own code, such as `Linear.forward`, but follows calls into it.
    """

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = call.__code__.replace(co_name=f"{name}{next(_numbers)}")
    return FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__}, closure=call.__closure__)


def sharing_graphs(twin: FunctionType, function: Callable[..., Any]) -> FunctionType:
    """Wrap a callable as `traceable` does, but in the code of `twin`, whose graphs it reuses where they fit."""
    return FunctionType(twin.__code__, twin.__globals__, closure=(CellType(function),))


def _compile_graph(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    for code in TracingContext.get().traced_code:
        if any(map(_COMPILER_CHECK.search, code.co_names)) and not frames.is_trusted(code.co_filename):
            raise _CompilerBranch(f"{code.co_qualname} asks whether it is being compiled")
    current.has_compiled_a_graph = True
    compiled: Any = backend(module, inputs)
    obstacle = compiled.obstacle
    exposes_weights = compiled.exposes_weights

    def run(*values: Any) -> Any:
        current.has_run_a_graph = True
        if obstacle is None:
            current.has_run_a_step = True
        elif current.obstacle is None:
            current.obstacle = obstacle
        current.views_may_be_plain = not exposes_weights  # or else views of weights must refuse writes
        try:
            return compiled(*values)
        finally:
            current.views_may_be_plain = False

    return run


def _refuse_compiler_checks(guards: Sequence[Any]) -> None:
    """Raise if a frame's guards show a call of `is_compiling`, which finds one under an alias, or with no graph."""
    for guard in guards:
        function = guard.value if guard.has_value and isinstance(guard.value, FunctionType | CodeType) else None
        name = getattr(function, "__name__", None) or getattr(function, "co_name", "")
        if _COMPILER_CHECK.search(name):
            callers = guard.orig_guard.user_stack
            is_trusted = not callers or frames.is_trusted(callers[-1].filename)
            if not (is_trusted and current.has_compiled_a_graph):
                raise _CompilerBranch(f"its code calls {name}")


def _guards_to_keep(guards: Sequence[Any]) -> list[bool]:
    _refuse_compiler_checks(guards)
    # A module with no hooks has none that take keywords either.
    implied = {f"{guard.name}_with_kwargs" for guard in guards if _is_on_no_hooks(guard)}
    return [not (guard.name in implied or _is_needless(guard)) for guard in guards]


def _is_on_no_hooks(guard: Any) -> bool:
    return guard.name.endswith(("._forward_hooks", "._forward_pre_hooks")) and guard.has_value and not guard.value


def _is_needless(guard: Any) -> bool:
    """Return whether a guard only costs time: backward hooks never run, and a frozen weight's insides never change."""
    if guard.name.endswith(("._backward_hooks", "._backward_pre_hooks")):
        return True
    if "._forward_hooks_always_called" in guard.name:  # which only matters to a call that raises
        return True
    is_on_subclass = guard.guard_type == "TENSOR_SUBCLASS_METADATA_MATCH"
    is_on_insides = guard.name.endswith((".wrapped", "flatten__()[0]"))
    return (is_on_subclass or is_on_insides) and "._parameters[" in guard.name


def _conv_backend_for_any_size(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Choose a traced convolution's backend, of which a capture only uses the memory format.

    PyTorch chooses by size, so each of its thresholds would need another capture. But where neither operand is
    channels last, every backend gives a contiguous result.
    """
    plain = torch._C._ConvBackend.Slow2d  # type: ignore[attr-defined]
    if isinstance(input, FakeTensor) and input.dim() == weight.dim():
        if input.dim() == 3 and weight.is_contiguous():
            return plain
        if input.dim() == 4 and _conv_memory_format(input, weight, plain) == torch.contiguous_format:
            return plain
    return _select_conv_backend(input, weight, *args, **kwargs)


@contextmanager
def _capturing(frame: Any) -> Iterator[None]:
    """Apply our settings, and keep the capture from showing in other threads. The caller holds Dynamo's lock."""
    with ExitStack() as stack:
        stack.enter_context(config.patch(_SETTINGS))
        dynamic_sources = frames.dynamic_sources(frame.f_locals)
        stack.enter_context(torch.compiler.config.patch(dynamic_sources=dynamic_sources))  # type: ignore[attr-defined]
        # This context would make `is_compiling()` true in every thread, whereupon `transformers` collects all threads'
        # hidden states in one global. Traced code sees True regardless.
        stack.enter_context(patch.object(torch.compiler, "_compile_session_context", nullcontext))
        stack.enter_context(patch.object(torch._C, "_select_conv_backend", _conv_backend_for_any_size))
        yield


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def _describe(cause: Exception) -> str:
    first_line = _first_line(str(cause))
    return first_line if isinstance(cause, Unsupported | _CompilerBranch) else f"{type(cause).__name__}: {first_line}"


def _run_as_it_is(code: CodeType) -> ConvertFrameReturn:
    """Return a cache entry, as yet unguarded, that runs a function's own code."""
    guards: Any = GuardManagerWrapper()
    guards.global_scope = {"G": {}}  # which Dynamo reads when it explains a recapture
    guards.closure_vars = {}
    guards.finalize()
    compile_id = CompileId(frame_id=0, frame_compile_id=0)  # only for logs
    twin = code.replace()
    orig_code_map[twin] = code
    return wrap_guarded_code(GuardedCode(twin, guards, compile_id))


def _confined(entry: ConvertFrameReturn, frame: Any, *, matches_exact_sizes: bool) -> ConvertFrameReturn:
    """Guard a cache entry that has no graph, so that inputs of another kind still get a capture."""
    guard = FallbackGuard(frame.f_locals, matches_exact_sizes=matches_exact_sizes)
    guarded: Any = entry.guarded_code
    guarded.guard_manager.root.add_lambda_guard(guard.matches, ["inputs of the same kind"], None)
    current.fallbacks.append(guard)
    return entry


def _stop_capturing() -> ConvertFrameReturn:
    """Keep a function's graphs, and make no more. The functions that it calls may still be captured."""
    return ConvertFrameReturn(frame_exec_strategy=FrameExecStrategy(FrameAction.RUN_ONLY, FrameAction.DEFAULT))


class Capturer:
    """The graphs of one frozen model, and its record of what can't be captured. It holds nothing of the model."""

    def __init__(self) -> None:
        self.last_failure: str | None = None
        self._region = next(eval_frame._next_isolate_recompiles_id)  # keeps our graphs apart from other models'
        self._captures: Counter[Hashable] = Counter()  # by function, kind of input and module
        self._failed: set[Hashable] = set()  # by the same keys
        self._running: list[None] = []  # an item for each call in progress
        self._convert = convert_frame.convert_frame_assert(
            _compile_graph, one_graph=False, recompile_limit=_MAX_CACHE_ENTRIES
        )
        self._torchdynamo_orig_backend = _compile_graph  # by which Dynamo recognises its cache entries
        self._callback = convert_frame.catch_errors_wrapper(self, Hooks(guard_filter_fn=_guards_to_keep))
        _capturers.add(self)

    def run(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function from `traceable`, capturing each frame that has no graph yet."""
        running = self._running  # which a fork replaces
        while True:
            running.append(None)
            previous_region = set_eval_frame_isolate_recompiles_id(self._region)
            previous_callback = set_eval_frame(self._callback)
            try:
                return function(*args, **kwargs)
            except _AlreadyCaptured:
                continue
            finally:
                set_eval_frame(previous_callback)
                set_eval_frame_isolate_recompiles_id(previous_region)
                running.pop()

    def __call__(self, frame: Any, cache_entry: Any, hooks: Hooks, frame_state: Any, skip: int = 0) -> Any:
        """Capture a frame, or else let it run as it is. Dynamo calls this with its lock held."""
        code = frame.f_code
        if _is_ours(code):
            if self._has_graph_for(frame):
                raise _AlreadyCaptured
        elif code.co_flags & inspect.CO_GENERATOR or not convert_frame.has_tensor_in_frame(frame):
            return ConvertFrameReturn()  # which skips this function for good

        key = (code, frames.signature(frame.f_locals, exact=False), id(frame.f_locals.get("self")))
        if self._captures[key] >= _MAX_RECAPTURES:
            self.last_failure = f"{code.co_qualname} needs a new graph on most calls"
            return _stop_capturing()
        earlier_breaks = len(graph_break_reasons)
        current.has_compiled_a_graph = False
        try:
            with _capturing(frame):
                result = self._convert(frame, cache_entry, hooks, frame_state, skip=skip + 1)
        except Exception as error:
            return self._after_failure(frame, key, error)

        if len(graph_break_reasons) > earlier_breaks:
            self.last_failure = f"its graph breaks: {_first_line(graph_break_reasons[-1].reason)}"
        if result.guarded_code is None:
            result = _run_as_it_is(code)
        elif current.has_compiled_a_graph:
            self._captures[key] += 1
            return result
        return _confined(result, frame, matches_exact_sizes=self._captures[key] > 0)

    def _after_failure(self, frame: Any, key: Hashable, error: Exception) -> ConvertFrameReturn:
        """Let a frame that can't be captured run as it is, and decide which later calls try again."""
        cause = getattr(error, "inner_exception", error)
        self.last_failure = f"it can't be captured: {_describe(cause)}"
        if getattr(error, "frame_exec_strategy", None) is not None:  # its cache is full
            return _stop_capturing()
        is_first_failure = key not in self._failed
        self._failed.add(key)
        if is_first_failure and _LOCK.search(str(cause)):
            return ConvertFrameReturn(apply_to_code=False)  # no entry is kept, so the next call tries again
        # The sizes may be at fault if others have been captured, or if the model itself raised.
        is_models_error = not isinstance(cause, Unsupported | _CompilerBranch)
        may_depend_on_sizes = self._captures[key] > 0 or (is_first_failure and is_models_error)
        return _confined(_run_as_it_is(frame.f_code), frame, matches_exact_sizes=may_depend_on_sizes)

    def _has_graph_for(self, frame: Any) -> bool:
        entries = eval_frame._get_cache_entries_for_region(frame.f_code, self._region)
        return any(entry.guard_manager.check(frame.f_locals) for entry in entries)

    def _after_fork(self) -> None:
        """Start afresh if a call was in progress: its thread is gone, and may have held the guards' lock."""
        if self._running:
            self._region = next(eval_frame._next_isolate_recompiles_id)
            self._running = []


def _is_ours(code: CodeType) -> bool:
    return code.co_name.startswith((ENTRY_NAME, PART_NAME))


def _after_fork_in_child() -> None:
    convert_frame.compile_lock.release()
    for capturer in _capturers:
        capturer._after_fork()


if hasattr(os, "register_at_fork"):  # a fork waits for a capture to end, or the child would inherit half of one
    os.register_at_fork(
        before=convert_frame.compile_lock.acquire,
        after_in_parent=convert_frame.compile_lock.release,
        after_in_child=_after_fork_in_child,
    )
