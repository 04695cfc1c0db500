"""What stands in for each module's `forward`.

Watching costs a microsecond or two for every PyTorch call, even `.shape`. So a module is watched only while it runs
its own code, and only at input sizes at which it has been seen to make a large call. Each module decides for itself,
whatever calls it, so checkpointing's second run takes the same calls as the first.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..._planning.trace import Decision, is_tracing, record
from .. import _context
from .._context import frame_compiler, function_modes, is_jit_tracing, never_compiled_alone
from .watch import Surroundings, Watch

IN_CHARGE = "_sparsenn_forward"  # the module's attribute that names the one stand-in that may take its calls
_ABSENT = object()
_ELSEWHERE = 0  # the size class of inputs on other devices
# A module's calls are remembered by the power of two below its input's size, and attention grows with its square.
NEARLY_LARGE_ENOUGH = 1 / 4
# Watching costs a call that is only so large a tenth of its time. If nothing was taken, so many more go unwatched.
_MIDDLING, _RESTS = 10, 15
_due_warnings: set[str] = set()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
@never_compiled_alone
def _warn_once() -> None:
    """The compiler runs this as it traces, and keeps nothing of it."""
    if not torch.compiler.is_exporting():
        while _due_warnings:
            warnings.warn(_due_warnings.pop(), stacklevel=3)


def _size_class(args: tuple[Any, ...], kwargs: dict[str, Any], training: bool) -> int | None:
    """One number for how many tensors there are and, within a factor of two, how large. None if there are none."""
    count = size = 0
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is Tensor:
            if not value.is_cpu:
                return _ELSEWHERE
            count += 1
            try:  # unlike `numel`, it is hidden from `torch.jit.trace`
                size += value.nbytes
            except RuntimeError:  # it is sparse
                size += value.numel()
    key = 64 * count + size.bit_length()
    return None if not count else -key if training else key


class Forward:
    """Held in the module's own `__dict__`, so that its class, hooks and state are untouched."""

    __slots__ = ("__weakref__", "_is_worth_watching", "_last_surroundings", "_rests", "module", "previous")

    def __init__(self, module: nn.Module, previous: Callable[..., Any] | None = None) -> None:
        """An unpickled `module` has no attributes yet."""
        self.module, self.previous = module, previous  # which is another library's stand-in, if there was one
        self._is_worth_watching: dict[int | None, bool] = {_ELSEWHERE: False}
        self._last_surroundings: Surroundings | None = None
        self._rests: dict[int | None, int] = {}
        vars(module)[IN_CHARGE] = self
        _due_warnings.add(
            "torch.compile runs PyTorch's own functions, so the gain of sparsenn.torch.accelerate is dropped; "
            "use one or the other, or call sparsenn.torch's functions in the compiled code"
        )

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """By which `inspect` finds the signature, as `generate` and the exporters need."""
        return MethodType(type(self.module).forward, self.module) if self.previous is None else self.previous

    # Properties, since a `__getattr__` would slow the reading of every other attribute.
    __name__, __code__, __globals__, __self__, __func__ = (
        property(attrgetter(f"__wrapped__.__{name}__")) for name in ("name", "code", "globals", "self", "func")
    )

    def _arguments(self) -> tuple[Any, ...]:
        return self.module, self.previous

    def for_module(self, module: nn.Module) -> "Forward":
        """Return a new stand-in of the same kind, in charge of another module."""
        return type(self)(module, *self._arguments()[1:])

    def __reduce__(self) -> tuple[Any, ...]:
        if vars(self.module).get(IN_CHARGE) is self:
            return type(self), self._arguments()
        return partial, (type(self.module).forward, self.module) if self.previous is None else (self.previous,)

    @never_compiled_alone
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if is_dynamo_compiling() or frame_compiler():
            _warn_once()
        elif function_modes() or is_tracing() or self._is_due(_size_class(args, kwargs, module.training)):
            return self._considered(args, kwargs)
        if self.previous is None:
            return type(module).forward(module, *args, **kwargs)
        return self.previous(*args, **kwargs)

    def _is_due(self, key: int | None) -> bool:
        """It never rests while gradients are on, since checkpointing's second run must save what its first did."""
        if (rests := self._rests.get(key)) and not torch.is_grad_enabled():
            self._rests[key] = rests - 1
            return False
        return self._is_worth_watching.get(key, True)

    def _rest_if_idle(self, watch: Watch, key: int | None) -> None:
        is_idle = not watch.has_taken and 1 <= watch.largest_call < _MIDDLING and not torch.is_grad_enabled()
        self._rests[key] = _RESTS if is_idle else 0

    def _considered(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if vars(self.module).get(IN_CHARGE) is not self or _context.is_compiling() or is_jit_tracing():
            return self.__wrapped__(*args, **kwargs)
        if function_modes() and type(_context.top_function_mode()) is Watch:
            callers = _context.pop_function_mode()  # set aside, while this module runs its own code
            try:
                return self(*args, **kwargs)
            finally:
                _context.push_function_mode(callers)
        with _context.hidden_from_modes():
            key = _size_class(args, kwargs, self.module.training)
        if self._is_worth_watching.get(key, True) or is_tracing():
            return self._watched(args, kwargs, key)
        return self.__wrapped__(*args, **kwargs)

    def _surroundings(self) -> Surroundings:
        """Checkpointing's second run is outside the caller's `with` blocks, and must still do as the first did."""
        if self._last_surroundings is None or not _context.is_in_backward():
            self._last_surroundings = Surroundings.now()
        return self._last_surroundings

    def _left(self, args: tuple[Any, ...], kwargs: dict[str, Any], reason: str) -> Any:
        if is_tracing():
            record(Decision(type(self.module).__name__, "torch", None, reason))
        return self.__wrapped__(*args, **kwargs)

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: int | None) -> Any:
        surroundings, is_worth_it = self._surroundings(), self._is_worth_watching.get(key)
        if surroundings.obstacle and not is_tracing():
            return self.__wrapped__(*args, **kwargs)
        if not is_worth_it and any(map(_context.is_compiled, self.module.modules())):
            self._is_worth_watching[key] = False
            return self._left(args, kwargs, "it holds a compiled module, which must not see our mode")
        with (watch := Watch(sys._getframe(), surroundings, may_take=is_worth_it is not False)):
            result = self.__wrapped__(*args, **kwargs)
        self._rest_if_idle(watch, key)
        if is_worth_it is None and key is not None and not surroundings.obstacle:
            self._is_worth_watching[key] = watch.largest_call >= NEARLY_LARGE_ENOUGH
        return result


class LayerForward(Forward):
    """For one of PyTorch's layers, whose work grows with its one input. Small inputs must cost next to nothing."""

    __slots__ = ("_largest_left",)

    def __init__(self, module: nn.Module, previous: None = None) -> None:
        super().__init__(module)
        self._largest_left = {False: -1, True: -1}  # bytes of an input that was too small, by `module.training`

    @never_compiled_alone
    def __call__(self, input: Any = _ABSENT, /, *args: Any, **kwargs: Any) -> Any:
        if type(input) is Tensor and not (is_dynamo_compiling() or args or kwargs or function_modes() or is_tracing()):
            module = self.module
            try:
                is_small = input.nbytes <= self._largest_left[module.training]
            except RuntimeError:  # it is sparse
                is_small = False
            if is_small:
                return type(module).forward(module, input)
        return Forward.__call__(self, *(() if input is _ABSENT else (input, *args)), **kwargs)

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: int | None) -> Any:
        surroundings = self._surroundings()
        if surroundings.obstacle and not is_tracing():
            return self.__wrapped__(*args, **kwargs)
        with (watch := Watch(sys._getframe(), surroundings, may_take=True)):
            result = self.__wrapped__(*args, **kwargs)
        self._rest_if_idle(watch, key)
        if watch.largest_call < 1 and not surroundings.obstacle and args and _context.is_plain(args[0]):
            left, training = self._largest_left, self.module.training
            left[training] = max(left[training], args[0].numel() * args[0].element_size())
        return result
