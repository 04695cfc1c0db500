"""A program: launches that were recorded once on views, and that then run on any arrays of the same layouts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.runtime.launch import RangeKernel
from sparsenn_kernels.runtime.replay import ALWAYS, Frame, replay, with_empty_arrays

from .._runtime import threads
from .arena import plan_arena
from .tensors import address_of
from .types import Array
from .views import Buffer, View

_NO_BASE = 0  # a constant's address is absolute
_ARENA = 1  # the number of its base address. Those of the inputs and the results follow
_ALONE = (0,) * 6  # the fields of `board.Sharing`, for one thread
_entry_points: dict[tuple[Any, ...], int] = {}  # by kernel and argument types


class Place(NamedTuple):
    """Where a buffer lies: at an offset from one of the base addresses that a run is given."""

    base: int
    offset: int


class Program(NamedTuple):
    table: Array  # as `replay` reads it
    steps: list[int]  # the first launch of each, and then the number of launches
    pauses: list[int]  # the launches between which Python can see Ctrl-C, from 0 to their number
    threads: int
    arena_bytes: int
    constants: list[Array]  # the arrays that the table points to

    def run(self, bases: list[int], max_threads: int, edges: Sequence[int] | None = None) -> None:
        """Run the launches, or those between two `edges`. `bases` is 0, and the addresses that `Place`s refer to."""
        addresses = np.array(bases, np.int64)
        for first, last in pairwise(edges or self.pauses):
            team = threads.sharing(min(self.threads, max_threads), 1) or _ALONE
            if replay(self.table, addresses, team, first, last):
                raise IndexError("out-of-bounds access in a recorded launch")


class _Launch(NamedTuple):
    entry_point: int
    work: tuple[int, ...]  # the range's two ends, the threads, and their smallest chunk
    condition: int
    frame: Frame
    seconds: float


class Recorder:
    """Within `threads.recording(recorder.add)`, launches come here instead of running."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []
        self._launches: list[_Launch] = []
        self._steps = [0]
        self._constants: dict[int, Array] = {}
        self._workspaces: dict[int, tuple[Array, Buffer]] = {}  # this step's, by identity
        self._cell: View | None = None
        self._condition = ALWAYS

    def reserve(self, nbytes: int) -> Buffer:
        step = len(self._steps)
        self._buffers.append(Buffer(nbytes, first_step=step, last_step=step))
        return self._buffers[-1]

    def _locate(self, array: View | Array, is_workspace: bool) -> tuple[Buffer | None, int]:
        """Return an argument's buffer and its offset there; or for a constant, None and its address."""
        if isinstance(array, View):
            if array.buffer.constant is not None:
                return None, self._keep(array.buffer.constant) + array.offset
            array.buffer.last_step = len(self._steps)
            return array.buffer, array.offset
        if id(array) in self._workspaces:  # which one launch of a step may pass on to the next
            return self._workspaces[id(array)][1], 0
        if not is_workspace:
            return None, self._keep(array)
        buffer = self.reserve(array.nbytes)
        self._workspaces[id(array)] = array, buffer
        return buffer, 0

    def _keep(self, constant: Array) -> int:
        self._constants[id(constant)] = constant
        return address_of(constant)

    def add(self, kernel: RangeKernel, arguments: tuple[Any, ...], work: tuple[int, ...], seconds: float) -> None:
        frame = Frame(arguments, self._locate)
        signature = (kernel, *frame.types)
        if signature not in _entry_points:
            _entry_points[signature] = kernel.address(with_empty_arrays(arguments), signature)
        if self._cell is not None:
            frame.add_address(self._cell)
        self._launches.append(_Launch(_entry_points[signature], work, self._condition, frame, seconds))

    @contextmanager
    def only_if(self, cell: View, value: int) -> Iterator[None]:
        """Make the launches within run only if an earlier one has put this value in the cell."""
        self._cell = cell
        self._condition = value
        yield
        self._cell = None
        self._condition = ALWAYS

    def end_step(self) -> bool:
        """End a step, throughout which all that its launches touch is alive. Return whether it had any launch."""
        self._workspaces.clear()
        has_launches = len(self._launches) > self._steps[-1]
        if has_launches:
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

    def finish(self, external: Sequence[Buffer]) -> tuple[Program, dict[Buffer, Place]]:
        """Return the program and each buffer's place. Each run is given the addresses of the `external` buffers."""
        places = {buffer: Place(base, 0) for base, buffer in enumerate(external, _ARENA + 1)}
        offsets, arena_bytes = plan_arena([buffer for buffer in self._buffers if buffer not in places])
        places |= {buffer: Place(_ARENA, offset) for buffer, offset in offsets.items()}

        starts = []
        words: list[int] = []
        for launch in self._launches:
            frame = launch.frame
            bases = [_NO_BASE] * len(frame.words)
            for at, buffer in frame.buffers.items():
                bases[at] = places[buffer].base
                frame.words[at] += places[buffer].offset
            starts.append(len(self._launches) + len(words))
            words += (launch.entry_point, *launch.work, launch.condition, len(bases), *frame.words, *bases)
        program = Program(
            table=np.array(starts + words, np.int64),
            steps=self._steps,
            pauses=list(self._pauses()),
            threads=max([launch.work[2] for launch in self._launches], default=1),
            arena_bytes=arena_bytes,
            constants=list(self._constants.values()),
        )
        return program, places
