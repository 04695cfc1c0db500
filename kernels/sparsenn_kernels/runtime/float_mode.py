"""A thread's floating-point mode: how it rounds, and whether it flushes subnormal numbers to zero."""

import ctypes
import sys
from typing import Any

WORDS = 16  # C's fenv_t is at most 32 bytes on the systems that we know

_library = ctypes.PyDLL("ucrtbase" if sys.platform == "win32" else None)  # these calls keep the GIL
read, write = _library.fegetenv, _library.fesetenv
_Mode = ctypes.c_int64 * WORDS


def current() -> Any:
    """This thread's mode, for another to `write`."""
    mode = _Mode()
    read(mode)
    return mode
