"""Runs a list of recorded launches, with no Python between them.

A table starts with where each launch lies in it. A launch is the fields below, then its frame's words, and then for
each word the number of the base address to add to it. Base 0 is zero, so a table serves any arrays, and any thread.
A launch may be wanted only if a cell has a certain value. The cell's address is then its last word.
"""

import struct
from collections.abc import Callable
from functools import cache
from itertools import zip_longest
from typing import Any

import numpy as np

from ..lang.memory import address_of, int_scratch, words_at
from ..lang.target import CHECK_BOUNDS
from ..lang.values import Pointer
from ..lang.vector import minimum
from .board import Sharing, share_out
from .kernel import kernel
from .launch import PerThread
from .layout import MOST_STEPS

_ENTRY, _FIRST, _LAST, _THREADS, _SMALLEST, _WANTED, _SIZE, HEADER = range(8)
ALWAYS = -1
_FRAME_WORDS = 3 * MOST_STEPS


class StandIn:
    """An array that has no address yet. A recorded launch may take one in place of a NumPy array."""

    __slots__ = ()
    dtype: np.dtype[Any]

    @property
    def extent(self) -> int:
        """The bytes from its first element to the end of its last."""
        raise NotImplementedError


# From an array, and whether it is a workspace, to its buffer and its offset there.
Locate = Callable[[Any, bool], tuple[Any, int]]


def with_empty_arrays(value: Any) -> Any:
    """Return a kernel's arguments with an empty array in place of each stand-in, from which to read their types."""
    if isinstance(value, StandIn):
        return np.empty(0, value.dtype)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(with_empty_arrays, value))
    return value


@cache
def _annotations(kind: type) -> tuple[Any, ...]:
    return tuple(getattr(kind, "__annotations__", {}).values())


@cache
def _is_all_integers(kind: type) -> bool:
    """Return whether it is a named tuple whose every field is annotated as an integer or a flag."""
    annotations = _annotations(kind)
    return bool(annotations) and all(annotation in (int, bool) for annotation in annotations)


class Frame:
    """The words that the launcher would give a kernel for these arguments."""

    def __init__(self, arguments: tuple[Any, ...], locate: Locate) -> None:
        self.words: list[int] = []
        self.buffers: dict[int, Any] = {}  # by the position of each word that is an offset into one
        self.types: list[Any] = []  # equal for arguments that take the same compiled code
        self._locate = locate
        self._add(arguments)

    def _add(self, values: tuple[Any, ...]) -> None:
        kind = type(values)
        self.types.append(kind)
        if _is_all_integers(kind):
            self.words += map(int, values)
            return
        for value, annotation in zip_longest(values, _annotations(kind)):
            if annotation is int or annotation is bool:
                self.words.append(int(value))
            elif isinstance(value, tuple):
                self._add(value)
            elif isinstance(value, (StandIn, np.ndarray)):
                self._add_array(value, is_workspace=kind is PerThread)
            elif annotation is float or isinstance(value, (float, np.floating)):
                self.types.append(annotation or type(value))
                self.words += struct.unpack("q", struct.pack("d", value))
            else:
                self.types.append((type(value), value if kind.__name__ == "Fixed" else None))
                self.words.append(int(value or 0))

    def _add_offset(self, buffer: Any, offset: int) -> None:
        self.buffers[len(self.words)] = buffer
        self.words.append(offset)

    def add_address(self, array: Any) -> None:
        self._add_offset(*self._locate(array, False))

    def _add_array(self, array: Any, *, is_workspace: bool) -> None:
        buffer, offset = self._locate(array, is_workspace)
        self.types.append(array.dtype)
        self._add_offset(buffer, offset)
        if CHECK_BOUNDS:
            for bound in _relative_bounds(array):
                self._add_offset(buffer, offset + bound)


def _relative_bounds(array: Any) -> list[int]:
    if isinstance(array, StandIn):
        return [0, array.extent]
    return [bound - array.ctypes.data for bound in np.lib.array_utils.byte_bounds(array)]


@kernel
def replay(table: Pointer, bases: Pointer, team: Any, first: int, last: int) -> Any:
    """Run launches [first, last), and return nonzero if a bounds check failed.

    `team` is the fields of `Sharing`, with the board as an address.
    """
    frame = int_scratch(_FRAME_WORDS)
    failed = 0
    for number in range(first, last):
        launch = table + table[number]
        words = launch + HEADER
        size = launch[_SIZE]
        for index in range(size):
            frame[index] = words[index] + bases[words[size + index]]
        if launch[_WANTED] != ALWAYS and words_at(frame[size - 1])[0] != launch[_WANTED]:
            continue
        threads = minimum(launch[_THREADS], team[1])
        sharing = Sharing(words_at(team[0]), threads, launch[_SMALLEST], team[3], team[4], team[5])
        failed |= share_out(sharing, launch[_ENTRY], address_of(frame), launch[_FIRST], launch[_LAST])
    return failed
