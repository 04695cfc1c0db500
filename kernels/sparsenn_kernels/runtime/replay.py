"""Runs a list of recorded launches, with no Python between them.

A table starts with where each launch lies in it. A launch is the fields below, then its frame's words, and then for
each word the number of the base address to add to it. Base 0 is zero, so a table serves any arrays, and any thread.
A launch may be wanted only if a cell has a certain value. The cell's address is then its last word.
"""

import struct
from collections.abc import Callable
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

Locate = Callable[[Any, bool], tuple[int, int]]  # an array, and whether it is a workspace -> its base and its offset


class Frame:
    """The words that the launcher would give a kernel for these arguments."""

    def __init__(self, arguments: tuple[Any, ...], locate: Locate) -> None:
        self.words: list[int] = []
        self.bases: dict[int, int] = {}  # by the place of a word that is an address
        self.types: list[Any] = []  # equal for arguments that take the same compiled code
        self._locate = locate
        self._add(arguments)

    def _add(self, values: tuple[Any, ...]) -> None:
        self.types.append(kind := type(values))
        declared = getattr(kind, "__annotations__", {}).values() or [None] * len(values)
        for value, annotation in zip(values, declared, strict=True):
            if annotation is int or annotation is bool:
                self.words.append(int(value))
            elif isinstance(value, tuple):
                self._add(value)
            elif isinstance(value, np.ndarray):
                self._add_array(value, kind is PerThread)
            elif annotation is float or isinstance(value, float | np.floating):
                self.types.append(annotation or type(value))
                self.words += struct.unpack("q", struct.pack("d", value))
            else:
                self.types.append((type(value), value if kind.__name__ == "Fixed" else None))
                self.words.append(int(value or 0))

    def add_address(self, array: Any) -> None:
        self.bases[len(self.words)], offset = self._locate(array, False)
        self.words.append(offset)

    def _add_array(self, array: Any, is_workspace: bool) -> None:
        base, offset = self._locate(array, is_workspace)
        bounds = np.lib.array_utils.byte_bounds(array) if CHECK_BOUNDS else ()
        self.types.append(array.dtype)
        for word in (offset, *[offset + bound - array.ctypes.data for bound in bounds]):
            self.bases[len(self.words)] = base
            self.words.append(word)


@kernel
def replay(table: Pointer, bases: Pointer, team: Any, first: int, last: int) -> Any:
    """Returns nonzero if a bounds check failed. `team` is the fields of `Sharing`, with the board as an address."""
    frame, failed = int_scratch(_FRAME_WORDS), 0
    for number in range(first, last):
        launch = table + table[number]
        words, size = launch + HEADER, launch[_SIZE]
        for index in range(size):
            frame[index] = words[index] + bases[words[size + index]]
        if launch[_WANTED] != ALWAYS and words_at(frame[size - 1])[0] != launch[_WANTED]:
            continue
        threads = minimum(launch[_THREADS], team[1])
        sharing = Sharing(words_at(team[0]), threads, launch[_SMALLEST], team[3], team[4], team[5])
        failed |= share_out(sharing, launch[_ENTRY], address_of(frame), launch[_FIRST], launch[_LAST])
    return failed
