"""The checks of `out` that depend on where arrays lie, and so are made on every call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .sparse import Array, Sparse


def plain_out(out: Any) -> Array:
    """A subclass, such as a memory map, as a plain view."""
    if not isinstance(out, np.ndarray) or isinstance(out, np.ma.MaskedArray):
        raise TypeError(f"out must be a NumPy array, got {type(out).__name__}")
    return np.asarray(out)


def _is_same_array(x: Any, out: Array) -> bool:
    return type(x) is np.ndarray and x.flags.c_contiguous and x.dtype == out.dtype and x.ctypes.data == out.ctypes.data


def _overlaps(x: Any, out: Array) -> bool:
    if isinstance(x, Sparse):
        return any(_overlaps(buffer, out) for buffer in x.buffers)
    return isinstance(x, np.ndarray) and np.shares_memory(x, out)


def check_out(out: Array, operands: Sequence[Any], in_place: bool) -> None:
    """With `in_place`, `out` may be the first operand itself."""
    flags = out.flags
    if not flags.writeable or not flags.c_contiguous:
        raise ValueError("out must be writable and C-contiguous, like the array that np.empty makes")
    for x in operands:
        if x is out:
            is_clash = not in_place
        elif x is None or (flags.owndata and type(x) is np.ndarray and x.flags.owndata):
            is_clash = False
        else:
            is_clash = _overlaps(x, out) and not (in_place and _is_same_array(x, out))
        if is_clash:
            raise ValueError("out overlaps an input; it must be an array of its own, or where the op allows, the first")
        in_place = False
