"""Entry points: compiled on first use, once for each set of argument types."""

import functools
import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numba
import numpy as np
from numba.core.compiler_lock import global_compiler_lock

from ..lang.jit import OPTIONS, Fixed
from ..lang.numba_types import PointerType
from . import cache

Returned = TypeVar("Returned")

compile_listeners: list[Callable[[str], None]] = []
"""Each is called with a kernel's name just before that kernel is compiled rather than loaded."""

if hasattr(os, "register_at_fork"):  # a child forked in mid-compilation would wait for this lock for ever
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


_SCALARS: dict[Any, Any] = {int: numba.int64, float: numba.float64, bool: numba.boolean}


@functools.cache
def _open_fields(record: type) -> tuple[int, ...] | None:
    """The fields of a named tuple whose annotations leave their types open; None for any other class."""
    if not hasattr(record, "_fields"):
        return None
    hints = record.__annotations__.values()
    return tuple(at for at, hint in enumerate(hints) if hint not in _SCALARS and _open_fields(hint) != ())


def key_of(arguments: tuple[Any, ...], fields: tuple[int, ...] | None = None) -> tuple[Any, ...]:
    """A cheap stand-in for the arguments' Numba types."""
    key: list[Any] = []
    for at in fields or range(len(arguments)):
        value = arguments[at]
        kind: Any = type(value)
        if kind is np.ndarray:
            key.append(value.dtype)
        elif kind is int or not isinstance(value, tuple):
            key.append(kind)
        elif kind is Fixed:
            key.append(value)
        else:
            inner = _open_fields(kind)
            key.append(kind if inner == () else (kind, key_of(value, inner)))
    return tuple(key)


def numba_type(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        if type(value) is not np.ndarray or not value.dtype.isnative:
            raise TypeError(f"kernels take plain arrays in native byte order, got {value!r}")
        return PointerType(np.dtype(np.uint8 if value.dtype == bool else value.dtype.str))
    if isinstance(value, Fixed):
        return numba.types.NamedUniTuple(numba.types.IntegerLiteral(value.value), 1, Fixed)
    if isinstance(value, tuple):
        hints = type(value).__annotations__.values() if hasattr(value, "_fields") else [None] * len(value)
        fields = [_SCALARS.get(hint) or numba_type(field) for hint, field in zip(hints, value, strict=True)]
        return numba.types.BaseTuple.from_types(fields, type(value))
    return numba.int64 if type(value) is int else numba.typeof(value)


class Kernel(Generic[Returned]):
    """A serial function that runs without the GIL, compiled on first use.

    An array argument, alone or in a named tuple, arrives as a `Pointer` to its first element. So rank,
    strides and writability never make a new signature, and the caller answers for the layout.
    """

    def __init__(self, function: Callable[..., Returned]) -> None:
        self._function, self.name = function, function.__name__
        self._by_key: dict[tuple[Any, ...], Callable[..., Returned]] = {}
        self._by_signature: dict[str, Any] = {}

    def __call__(self, *arguments: Any) -> Returned:
        key = key_of(arguments)
        if key not in self._by_key:
            self._by_key[key] = self.specialized(*arguments)
        return self._by_key[key](*arguments)

    def specialized(self, *arguments: Any) -> Callable[..., Returned]:
        """The compiled code for arguments of exactly these types. It doesn't check them again."""
        entry: Callable[..., Returned] = self.compiled(tuple(map(numba_type, arguments))).entry_point
        return entry

    def compiled(self, types: tuple[Any, ...]) -> Any:
        signature = repr(types)
        with global_compiler_lock:
            compiled = self._by_signature.get(signature) or cache.load(self._function, signature)
            if compiled is None:
                compiled = self._compile(types)
                cache.save(self._function, signature, compiled)
            self._by_signature[signature] = compiled
        return compiled

    def _compile(self, types: tuple[Any, ...]) -> Any:
        if numba.config.DISABLE_JIT:
            raise RuntimeError("sparsenn's kernels can't run uncompiled; unset NUMBA_DISABLE_JIT")
        for listener in compile_listeners:
            listener(self._function.__name__)
        dispatcher = numba.njit(nogil=True, **OPTIONS)(self._function)
        dispatcher.compile(types)
        return dispatcher.overloads[types]


def kernel(function: Callable[..., Returned]) -> Kernel[Returned]:
    """An entry point, called from Python."""
    return Kernel(function)
