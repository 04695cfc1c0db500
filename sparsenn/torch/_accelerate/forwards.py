"""What stands in for each module's `forward`.

Watching costs a microsecond or two for every PyTorch call, even `.shape`. So a module is watched only while it runs
its own code, and only at input sizes at which it has been seen to make a large call. Each module decides for itself,
whatever calls it, so checkpointing's second run takes the same calls as the first.
"""

import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn

from ..._planning.trace import is_tracing
from .._context import (
    function_modes,
    is_compiling,
    is_jit_tracing,
    pop_function_mode,
    push_function_mode,
    top_function_mode,
)
from .shortcuts import SHORTCUTS
from .watch import Watch

_ELSEWHERE = 0  # the size class of inputs on other devices
# A module's calls are remembered by the power of two below its input's size, and attention grows with its square.
NEARLY_LARGE_ENOUGH = 1 / 4


def _size_class(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    """One number for how many tensors there are and, within a factor of two, how large. None if there are none."""
    count = size = 0
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) is Tensor:
            if not value.is_cpu:
                return _ELSEWHERE
            count, size = count + 1, size + value.numel()
    return 64 * count + size.bit_length() if count else None


class Forward:
    """Held in the module's own `__dict__`, so that its class, hooks and state are untouched."""

    __slots__ = ("__weakref__", "_is_worth_watching", "module", "previous")

    def __init__(self, module: nn.Module, previous: Callable[..., Any] | None = None) -> None:
        self.module, self.previous = module, previous  # which is another library's stand-in, if there was one
        self._is_worth_watching: dict[int, bool] = {_ELSEWHERE: False}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """By which `inspect` finds the signature, as `generate` and the exporters need."""
        return self.previous or MethodType(type(self.module).forward, self.module)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`torch.jit.script` reads the source only of what `inspect` takes for a method."""
        return type(self) if self.previous else MethodType

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__", "__globals__", "__annotations__", "__self__", "__func__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, self.previous)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if is_compiling() or is_jit_tracing():
            return self._stock(args, kwargs)
        if function_modes() and type(top_function_mode()) is Watch:
            return self._unwatched(args, kwargs)
        key = _size_class(args, kwargs)
        if key is not None and module.training:
            key = -key
        is_worth_it = self._is_worth_watching.get(key)  # type: ignore[arg-type]
        if is_worth_it is False and not is_tracing():
            return self.previous(*args, **kwargs) if self.previous else type(module).forward(module, *args, **kwargs)
        return self._watched(args, kwargs, key, is_worth_it)

    def _stock(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.previous is not None:
            return self.previous(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def _unwatched(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Sets aside the calling module's mode."""
        callers = pop_function_mode()
        try:
            return self(*args, **kwargs)
        finally:
            push_function_mode(callers)

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: int | None, is_worth_it: bool | None) -> Any:
        watch = Watch(sys._getframe(), may_take=is_worth_it is not False)
        with watch:
            result = self._stock(args, kwargs)
        if is_worth_it is None and key is not None:
            self._is_worth_watching[key] = watch.largest_call >= NEARLY_LARGE_ENOUGH
        return result


class LayerForward(Forward):
    """For one of PyTorch's layers, whose work grows with its one input. Small inputs must cost next to nothing."""

    __slots__ = ("_largest_left", "_shortcut")

    def __init__(self, module: nn.Module, previous: None = None) -> None:
        super().__init__(module)
        forward = type(module).forward
        self._shortcut: Callable[[Any, Tensor], Any] = SHORTCUTS.get(forward, forward)
        self._largest_left = {False: 0, True: 0}  # elements of an input that was too small, by `module.training`

    def __call__(self, input: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if args or kwargs or type(input) is not Tensor or is_compiling() or is_jit_tracing():
            return super().__call__(*(() if input is None else (input, *args)), **kwargs)
        if function_modes() and type(top_function_mode()) is Watch:
            return self._unwatched((input,), {})
        if (input.numel() <= self._largest_left[module.training] or not input.is_cpu) and not is_tracing():
            return self._shortcut(module, input)
        with (watch := Watch(sys._getframe(), may_take=True)):
            result = self._stock((input,), {})
        if watch.largest_call < 1 and not input.is_nested:
            self._largest_left[module.training] = input.numel()
        return result
