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
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import fx
from torch._C._dynamo.eval_frame import set_eval_frame, set_eval_frame_isolate_recompiles_id
from torch._dynamo import config, convert_frame, eval_frame
from torch._dynamo.exc import Unsupported
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.hooks import Hooks
from torch._dynamo.types import ConvertFrameReturn, GuardedCode, wrap_guarded_code
from torch._guards import CompileId, TracingContext

from .._graph import backend
from . import frames
from .session import ENTRY_NAME, current

PART_NAME = "frozen_part_"
_MAX_GRAPHS = 64  # for one function: sizes of 1, optional arguments and branches each make another
_MAX_ATTEMPTS = 2  # of a capture that fails with an error, which another thread's changes may have caused
_SETTINGS = {  # Dynamo keeps its settings per thread
    "accumulated_recompile_limit": 2**31,  # which counts the graphs of all models that share a function
    "skip_nnmodule_hook_guards": False,  # or a hook that is added later would never run
    "use_numpy_random_stream": True,  # or `np.random` would draw from PyTorch's generator
}
_COMPILER_CHECK = re.compile(r"^is_\w*compiling$")
_numbers = itertools.count()
_capturers: weakref.WeakSet["Capturer"] = weakref.WeakSet()


class _AlreadyCaptured(BaseException):
    """Another thread captured the graph while this one waited. No code has run yet, so the call starts again."""


class _CompilerBranch(Exception):
    """The traced code may have acted otherwise than it does when run."""


class _Inputs(NamedTuple):
    """A function, and the signature of its inputs."""

    code: CodeType
    signature: Hashable
    exact: bool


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

    def run(*values: Any) -> Any:
        current.has_run_a_graph = True
        if obstacle is None:
            current.has_run_a_step = True
        elif current.obstacle is None:
            current.obstacle = obstacle
        current.is_in_a_graph = True
        try:
            return compiled(*values)
        finally:
            current.is_in_a_graph = False

    return run


def _guards_to_keep(guards: Sequence[Any]) -> list[bool]:
    """Choose a frame's guards. They also show a compiler check under an alias, or in a frame with no graph."""
    for guard in guards:
        function = guard.value if guard.has_value and isinstance(guard.value, FunctionType | CodeType) else None
        name = getattr(function, "__name__", None) or getattr(function, "co_name", "")
        if _COMPILER_CHECK.search(name):
            callers = guard.orig_guard.user_stack
            is_trusted = not callers or frames.is_trusted(callers[-1].filename)
            if not (is_trusted and current.has_compiled_a_graph):
                raise _CompilerBranch(f"its code calls {name}")
    return [not _is_needless(guard) for guard in guards]


def _is_needless(guard: Any) -> bool:
    """Return whether a guard only costs time: backward hooks never run, and a frozen weight's insides never change."""
    if guard.name.endswith(("._backward_hooks", "._backward_pre_hooks")):
        return True
    is_on_subclass = guard.guard_type == "TENSOR_SUBCLASS_METADATA_MATCH"
    is_on_insides = guard.name.endswith((".wrapped", "flatten__()[0]"))
    return (is_on_subclass or is_on_insides) and "._parameters[" in guard.name


@contextmanager
def _capturing(frame: Any) -> Iterator[None]:
    """Apply our settings, and keep the capture from showing in other threads. The caller holds Dynamo's lock."""
    with ExitStack() as stack:
        stack.enter_context(config.patch(_SETTINGS))
        stack.enter_context(torch.compiler.config.patch(dynamic_sources=frames.dynamic_sources(frame.f_locals)))
        # This context would make `is_compiling()` true in every thread, whereupon `transformers` collects all threads'
        # hidden states in one global. Traced code sees True regardless.
        stack.enter_context(patch.object(torch.compiler, "_compile_session_context", nullcontext))
        # Without that flag, another thread's compiled function would take our FX trace for its own, and raise.
        stack.enter_context(patch.object(config._config["error_on_nested_fx_trace"], "default", False))
        yield


def _describe(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)
    first_line = str(cause).strip().partition("\n")[0]
    return first_line if isinstance(cause, Unsupported | _CompilerBranch) else f"{type(cause).__name__}: {first_line}"


def _uncaptured_for(inputs: _Inputs) -> ConvertFrameReturn:
    """Return a cache entry that runs the function's own code, but only on inputs of this signature."""
    signature = inputs.signature
    exact = inputs.exact
    arguments = frozenset(part[0] for part in signature)

    def matches(frame_locals: dict[str, Any]) -> bool:
        return frames.signature({name: frame_locals.get(name) for name in arguments}, exact=exact) == signature

    guards: Any = GuardManagerWrapper()
    guards.root.add_lambda_guard(matches, ["inputs that can't be captured"], None)
    guards.finalize()
    compile_id = CompileId(frame_id=None, frame_compile_id=None)
    return wrap_guarded_code(GuardedCode(inputs.code.replace(), guards, compile_id))


class Capturer:
    """The graphs of one frozen model, and its record of what can't be captured. It holds nothing of the model."""

    def __init__(self) -> None:
        self.last_failure: str | None = None
        self._region = next(eval_frame._next_isolate_recompiles_id)  # keeps our graphs apart from other models'
        self._captured: set[_Inputs] = set()
        self._failures: Counter[_Inputs] = Counter()
        self._running: list[None] = []  # an item for each call in progress
        self._convert = convert_frame.convert_frame_assert(_compile_graph, one_graph=False, recompile_limit=_MAX_GRAPHS)
        self._torchdynamo_orig_backend = _compile_graph  # by which Dynamo recognises its cache entries
        self._callback = convert_frame.catch_errors_wrapper(self, Hooks(guard_filter_fn=_guards_to_keep))
        _capturers.add(self)

    def run(self, function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a function from `traceable`, capturing each frame that has no graph yet."""
        while True:
            self._running.append(None)
            previous_region = set_eval_frame_isolate_recompiles_id(self._region)
            previous_callback = set_eval_frame(self._callback)
            try:
                return function(*args, **kwargs)
            except _AlreadyCaptured:
                continue
            finally:
                set_eval_frame(previous_callback)
                set_eval_frame_isolate_recompiles_id(previous_region)
                self._running.pop()

    def remember(self, failures: dict[Any, int]) -> None:
        """Count the failed captures of a call that succeeded. If it raised instead, its inputs were at fault."""
        self._failures.update(failures)

    def __call__(self, frame: Any, cache_entry: Any, hooks: Hooks, frame_state: Any, skip: int = 0) -> Any:
        """Capture a frame, or else let it run as it is. Dynamo calls this with its lock held."""
        code = frame.f_code
        if code.co_flags & inspect.CO_GENERATOR or not convert_frame.has_tensor_in_frame(frame):
            return ConvertFrameReturn(apply_to_code=not _is_ours(code))
        if _is_ours(code) and self._has_graph_for(frame):
            raise _AlreadyCaptured

        kind = _Inputs(code, frames.signature(frame.f_locals, exact=False), exact=False)
        inputs = kind
        if kind in self._captured:  # so a failure here must not shadow that graph
            inputs = _Inputs(code, frames.signature(frame.f_locals, exact=True), exact=True)
        if self._failures[inputs] >= _MAX_ATTEMPTS:
            return _uncaptured_for(inputs)
        if inputs in current.failures:
            return ConvertFrameReturn(apply_to_code=False)

        current.has_compiled_a_graph = False
        try:
            with _capturing(frame):
                result = self._convert(frame, cache_entry, hooks, frame_state, skip=skip + 1)
        except Exception as error:
            self.last_failure = f"it can't be captured: {_describe(error)}"
            if (strategy := getattr(error, "frame_exec_strategy", None)) is not None:  # it has too many graphs
                return ConvertFrameReturn(frame_exec_strategy=strategy)
            is_certain = isinstance(getattr(error, "inner_exception", error), Unsupported | _CompilerBranch)
            current.failures[inputs] = _MAX_ATTEMPTS if is_certain else 1
            return ConvertFrameReturn(apply_to_code=False)
        if result.guarded_code is None:  # it makes no call of PyTorch's, though on other inputs it may
            return _uncaptured_for(inputs)
        self._captured.add(kind)
        return result

    def _has_graph_for(self, frame: Any) -> bool:
        entries = eval_frame._get_cache_entries_for_region(frame.f_code, self._region)
        return any(entry.guard_manager.check(frame.f_locals) for entry in entries)

    def _after_fork(self) -> None:
        """Start afresh if a call was in progress: its thread is gone, and may have held the guards' lock."""
        if self._running and current.session is None:
            self._region = next(eval_frame._next_isolate_recompiles_id)
            self._running.clear()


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
