"""Entry points: compiled on first use, once for each set of argument types."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from ..lang.numba_private import compiler_lock
from . import code, cpython, launcher, machine_code
from .layout import Layout
from .reporting import compile_listeners

__all__ = ["EntryPoint", "Kernel", "compile_listeners", "kernel"]

Returned = TypeVar("Returned")


class EntryPoint:
    """A function that runs without the GIL, compiled on first use.

    An array argument, alone or in a tuple, arrives as a `Pointer` to its first element. So rank, strides and
    writability never make a new signature, and the caller answers for the layout.

    `enter(arguments, ...)` is the launcher. Where it returns NotImplemented, repeat the call with `enter_new`.
    """

    has_range = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.name = function.__name__
        self._failure = f"out-of-bounds access in {self.name}"  # only bounds checks can fail
        self._record = np.zeros(launcher.RECORD_WORDS, np.int64)
        self._variants: dict[tuple[Any, ...], tuple[Any, Layout]] = {}
        self._addresses: dict[Hashable, int] = {}
        self.enter: Callable[..., Any] = lambda *call: NotImplemented

    def enter_new(self, arguments: tuple[Any, ...], *rest: int) -> Any:
        self.prepare(arguments)
        result = self.enter(arguments, *rest)
        if result is NotImplemented:
            raise RuntimeError(f"sparsenn can't read the arrays of NumPy {np.__version__}")
        return result

    def _loaded(self, types: Any) -> code.Loaded:
        return code.loaded(
            self._function, repr(types), partial(machine_code.of_kernel, self._function, types, self.has_range)
        )

    def address(self, arguments: tuple[Any, ...], key: Hashable) -> int:
        """Return the address of the code for arguments of these types, which `key` stands for."""
        if key not in self._addresses:
            self._addresses[key] = self._loaded(Layout(arguments).numba_type).address
        return self._addresses[key]

    def prepare(self, arguments: tuple[Any, ...]) -> None:
        """Load or compile the variant for arguments of these types."""
        layout = Layout(arguments)
        record = self._record
        with compiler_lock:
            if tuple(layout.steps) in self._variants:  # another thread came first
                return
            entry, returns = self._loaded(layout.numba_type)
            if not self._variants:
                record[launcher.NONE :] = [id(each) for each in (None, NotImplemented, IndexError, self._failure)]
                self.enter = cpython.builtin(launcher.call_kernel.address, record)
            variant = np.array(launcher.variant_words(record[launcher.VARIANTS], entry, layout.steps, returns))
            self._variants[tuple(layout.steps)] = (variant, layout)
            record[launcher.VARIANTS] = variant.ctypes.data


class Kernel(EntryPoint, Generic[Returned]):
    """A serial function. It may return a number, or a tuple of numbers."""

    def __call__(self, *arguments: Any) -> Returned:
        result: Returned = self.enter(arguments)
        return self.enter_new(arguments) if result is NotImplemented else result


def kernel(function: Callable[..., Returned]) -> Kernel[Returned]:
    """Make a function an entry point, which Python can call."""
    return Kernel(function)
