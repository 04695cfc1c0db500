"""Finds a function's machine code: in this process, in the disk cache, or by compiling it."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import numba

from ..lang.numba_private import compiler_lock, load_object
from . import cache, machine_code
from .reporting import announced, reported

if hasattr(os, "register_at_fork"):  # a child forked in mid-compilation would wait for this lock for ever
    os.register_at_fork(
        before=compiler_lock.acquire, after_in_parent=compiler_lock.release, after_in_child=compiler_lock.release
    )


class Loaded(NamedTuple):
    address: int
    returns: str


_loaded: dict[str, Loaded] = {}


def _compile_once(
    name: str, label: str, signature: str, make: Callable[[str], machine_code.MachineCode]
) -> machine_code.MachineCode:
    """Compile and save a kernel, or wait for the process that is already doing so."""
    if numba.config.DISABLE_JIT:
        raise RuntimeError("sparsenn's kernels can't run uncompiled; unset NUMBA_DISABLE_JIT")
    with announced(), cache.locked(name):
        compiled = cache.load(name)
        if compiled is None:
            with reported(label, signature):
                compiled = make(name)
            cache.save(name, compiled)
    return compiled


def loaded(function: Callable[..., Any], signature: str, make: Callable[[str], machine_code.MachineCode]) -> Loaded:
    """Return a function's machine code. If need be, `make` compiles it, given the name of its entry point."""
    with compiler_lock:
        name = cache.name_of(function, signature)
        if name not in _loaded:
            compiled = cache.load(name) or _compile_once(name, function.__name__, signature, make)
            _loaded[name] = Loaded(load_object(compiled.code, name), compiled.returns)
        return _loaded[name]


class CFunction:
    """Decorates a function of int64s that C can call. It is compiled on first use."""

    def __init__(self, function: Callable[..., int]) -> None:
        self._function = function
        self._address = 0

    @property
    def address(self) -> int:
        if not self._address:
            found = loaded(self._function, "", lambda name: machine_code.of_c_function(self._function, name))
            self._address = found.address
        return self._address

    def callable(self) -> Callable[..., int]:
        """Return the function for Python to call. It releases the GIL."""
        parameters = [ctypes.c_int64] * self._function.__code__.co_argcount
        return ctypes.CFUNCTYPE(ctypes.c_int64, *parameters)(self.address)
