"""A program: launches that were recorded once on stand-in arrays, and then run on any arrays of the same layouts.

While it records, each stand-in is a buffer of address space that nothing touches. Afterwards the buffers that are
neither inputs nor outputs get places in one arena, which they share wherever their lifetimes don't overlap.
"""

import bisect
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparsenn_kernels.lang.memory import CACHE_LINE
from sparsenn_kernels.runtime.launch import RangeKernel
from sparsenn_kernels.runtime.replay import ALWAYS, Frame, replay

from . import threads

_ARENA = 1  # the number of its base address. Those of the inputs and the outputs follow


@dataclass(eq=False)
class Buffer:
    cells: NDArray[np.uint8]
    first_step: int
    last_step: int
    replaces: "Buffer | None" = None  # whose place it may take, if it is the last to read that one

    @property
    def address(self) -> int:
        return int(self.cells.ctypes.data)


class _Recorded(NamedTuple):
    header: tuple[int, ...]
    frame: Frame
    seconds: float


class Program(NamedTuple):
    table: NDArray[np.int64]
    steps: list[int]  # the first launch of each, and then the number of launches
    pauses: list[int]  # the launches between which Python can see Ctrl-C, from 0 to their number
    threads: int
    arena_bytes: int
    constants: list[Any]  # the arrays that the table points to

    def run(self, bases: list[int], edges: Sequence[int] | None = None) -> None:
        """`bases` are the addresses of the arena, the inputs and the outputs. It runs launches between `edges`."""
        addresses, edges = np.array([0, *bases], np.int64), edges or self.pauses
        for number in range(1, len(edges)):
            team = threads.sharing(self.threads, 1) or (0,) * 6
            if replay(self.table, addresses, team, edges[number - 1], edges[number]):
                raise IndexError("out-of-bounds access in a recorded launch")


class Recorder:
    """Within `threads.recording(recorder.add)`, launches come here instead of running."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []
        self._by_address: list[tuple[int, int]] = []  # sorted, with each buffer's number
        self._launches: list[_Recorded] = []
        self._steps, self._constants = [0], list[Any]()
        self._condition: tuple[Any, int] = None, ALWAYS

    def reserve(self, nbytes: int) -> Buffer:
        return self._new_buffer(np.frombuffer(mmap.mmap(-1, max(nbytes, 1)), np.uint8))

    def _new_buffer(self, cells: NDArray[np.uint8]) -> Buffer:
        self._buffers.append(buffer := Buffer(cells, len(self._steps), len(self._steps)))
        bisect.insort(self._by_address, (buffer.address, len(self._buffers) - 1))
        return buffer

    def _find(self, address: int) -> tuple[int, int]:
        """The number of the buffer that holds it and the offset there; or -1 and the address."""
        if before := bisect.bisect(self._by_address, (address, len(self._buffers))):
            start, number = self._by_address[before - 1]
            if address < start + len(self._buffers[number].cells):
                return number, address - start
        return -1, address

    def buffer_at(self, address: int) -> Buffer:
        return self._buffers[self._find(address)[0]]

    def _locate(self, array: Any, is_workspace: bool) -> tuple[int, int]:
        number, offset = self._find(array.__array_interface__["data"][0])
        if number < 0 and is_workspace:
            self._new_buffer(array.view(np.uint8))
            number, offset = len(self._buffers) - 1, 0
        if number < 0:
            self._constants.append(array)
        else:
            self._buffers[number].last_step = len(self._steps)
        return number, offset

    def add(self, kernel: RangeKernel, arguments: tuple[Any, ...], work: tuple[int, ...], seconds: float) -> None:
        """`work` is the range, the threads and their smallest chunk."""
        frame = Frame(arguments, self._locate)
        entry = kernel.address(arguments, tuple(frame.types))
        cell, wanted = self._condition
        if cell is not None:
            frame.add_address(cell)
        self._launches.append(_Recorded((entry, *work, wanted, len(frame.words)), frame, seconds))

    @contextmanager
    def only_if(self, cell: NDArray[np.int64], wanted: int) -> Iterator[None]:
        """The launches within run only if an earlier one has put this value in the cell."""
        self._condition = cell, wanted
        yield
        self._condition = None, ALWAYS

    def end_step(self) -> bool:
        """All that a step's launches touch is alive throughout it. Returns whether there were any."""
        if has_launches := len(self._launches) > self._steps[-1]:
            self._steps.append(len(self._launches))
        return has_launches

    def _pauses(self) -> Iterator[int]:
        yield 0
        seconds = 0.0
        for number, launch in enumerate(self._launches):
            seconds += launch.seconds
            if seconds > threads.LONGEST_LAUNCH_SECONDS:
                yield number
                seconds = launch.seconds
        yield len(self._launches)

    def finish(self, external: Sequence[Buffer]) -> tuple[Program, dict[Buffer, tuple[int, int]]]:
        """The program, and for each buffer the number of its base address and its offset from that."""
        places = {buffer: (number, 0) for number, buffer in enumerate(external, _ARENA + 1)}
        offsets, arena_bytes = _planned([buffer for buffer in self._buffers if buffer not in places])
        places |= {buffer: (_ARENA, offset) for buffer, offset in offsets.items()}

        starts, words = [], list[int]()
        for header, frame, _ in self._launches:
            bases = [0] * len(frame.words)
            for at, number in frame.buffers.items():
                if number >= 0:
                    bases[at], offset = places[self._buffers[number]]
                    frame.words[at] += offset
            starts.append(len(self._launches) + len(words))
            words += (*header, *frame.words, *bases)
        table, most_threads = (
            np.array(starts + words, np.int64),
            max([each.header[3] for each in self._launches] or [1]),
        )
        return Program(table, self._steps, list(self._pauses()), most_threads, arena_bytes, self._constants), places


def _planned(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each one's offset in the arena, and its size. In the order of their birth, they take the first gap that fits."""
    offsets: dict[Buffer, int] = {}
    alive: list[tuple[int, int, Buffer]] = []  # start, stop and owner, by start
    arena_bytes = 0
    for buffer in buffers:
        size, old = -(-len(buffer.cells) // CACHE_LINE) * CACHE_LINE, buffer.replaces
        alive = [place for place in alive if place[2].last_step >= buffer.first_step]
        if old in offsets and old.last_step == buffer.first_step:
            start, alive = offsets[old], [place for place in alive if place[2] is not old]
        else:
            start = 0
            for taken, stop, _ in alive:
                if start + size <= taken:
                    break
                start = stop
        bisect.insort(alive, (start, start + size, buffer), key=lambda place: place[0])
        offsets[buffer], arena_bytes = start, max(arena_bytes, start + size)
    return offsets, arena_bytes
