"""A program: launches that were recorded once on views, and that then run on any arrays of the same layouts.

A step is one op's launches, which `trace` shows as one row.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.runtime.board import Sharing
from sparsenn_kernels.runtime.launch import RangeKernel
from sparsenn_kernels.runtime.replay import ALWAYS, Frame, replay, with_empty_arrays

from .._runtime import threads
from .arena import plan_arena
from .tensors import address_of
from .types import Array
from .views import Buffer, View
from .workspace import Arena

# The slots of the base addresses that a run is given. Those of the inputs and then the results follow.
_ABSOLUTE = 0  # holds 0, for constants and for words that aren't addresses
_ARENA = 1
_STATUS = 2
_FIRST_EXTERNAL = 3
_ALONE = (0,) * len(Sharing._fields)  # a team of one thread
_entry_points: dict[tuple[Any, ...], int] = {}  # by kernel and argument types


class Place(NamedTuple):
    """Where a buffer lies: at an offset from one of the base addresses that a run is given."""

    slot: int
    offset: int


def base_addresses(arena: Arena, external: list[int]) -> list[int]:
    """Return what a run is given, in the order of the slots. `external` are the inputs' and the results' addresses."""
    return [0, arena.address, arena.status_address, *external]


class Program(NamedTuple):
    table: Array  # as `replay` reads it; see `Recorder._table`
    steps: list[int]  # step i is the launches from steps[i] to steps[i + 1]
    pauses: list[int]  # likewise for the stretches that run at once, between which Python can see Ctrl-C
    threads: int
    arena_bytes: int
    constants: list[Array]  # the arrays that the table points to

    def run(self, bases: list[int], max_threads: int, launch_range: tuple[int, int] | None = None) -> None:
        """Run all the launches, or a range of them, on these `base_addresses`."""
        addresses = np.array(bases, np.int64)
        for first, last in pairwise(launch_range or self.pauses):
            team = threads.sharing(min(self.threads, max_threads), 1) or _ALONE  # each launch has its own chunk size
            if replay(self.table, addresses, team, first, last):
                raise IndexError("out-of-bounds access in a recorded launch")


class _Work(NamedTuple):
    """The items of a launch, and how they are shared out."""

    first: int
    last: int
    threads: int
    smallest_chunk: int


class _Launch(NamedTuple):
    entry_point: int
    work: _Work
    condition: int  # the value that its flag must have, or `ALWAYS`
    words: list[int]  # of its frame
    buffers: dict[int, Buffer]  # by the position of each word that is an offset into one
    wall_seconds: float


class Excerpt(NamedTuple):
    """Consecutive launches of a recording, and the buffers that were reserved for them."""

    launches: list[_Launch]
    reserved: list[Buffer]


class Recorder:
    """Within `threads.recording(recorder.add)`, launches come here instead of running."""

    def __init__(self) -> None:
        self._buffers: list[Buffer] = []
        self._launches: list[_Launch] = []
        self._steps = [0]
        self._constants: dict[int, Buffer] = {}  # by the array's identity
        self._workspaces: dict[int, tuple[Array, Buffer]] = {}  # this step's, by identity
        self._condition_flag: View | None = None
        self._condition = ALWAYS

    def reserve(self, nbytes: int) -> Buffer:
        step = len(self._steps)
        self._buffers.append(Buffer(nbytes, first_step=step, last_step=step))
        return self._buffers[-1]

    def constant(self, array: Array) -> Buffer:
        """Return the buffer that stands for an array, which the program keeps and reads where it lies."""
        if id(array) not in self._constants:
            self._constants[id(array)] = Buffer(array.nbytes, first_step=0, last_step=0, constant=array)
        return self._constants[id(array)]

    def _locate(self, array: View | Array, is_workspace: bool) -> tuple[Buffer, int]:
        """Return an argument's buffer, which stays alive for this step, and its offset there.

        A NumPy array is a constant, unless it is a workspace, which gets a place in the arena.
        """
        if isinstance(array, View):
            array.buffer.last_step = len(self._steps)
            return array.buffer, array.offset
        if id(array) in self._workspaces:  # which one launch of a step may pass on to the next
            return self._workspaces[id(array)][1], 0
        if not is_workspace:
            return self.constant(array), 0
        buffer = self.reserve(array.nbytes)
        self._workspaces[id(array)] = array, buffer
        return buffer, 0

    def add(self, kernel: RangeKernel, arguments: tuple[Any, ...], work: tuple[int, ...], seconds: float) -> None:
        frame = Frame(arguments, self._locate)
        signature = (kernel, *frame.types)
        if signature not in _entry_points:
            _entry_points[signature] = kernel.address(with_empty_arrays(arguments), signature)
        if self._condition_flag is not None:
            frame.add_address(self._condition_flag)
        launch = _Launch(_entry_points[signature], _Work(*work), self._condition, frame.words, frame.buffers, seconds)
        self._launches.append(launch)

    @contextmanager
    def excerpting(self) -> Iterator[Excerpt]:
        """Yield an excerpt, which on exit holds what was recorded within."""
        excerpt = Excerpt(launches=[], reserved=[])
        first_launch = len(self._launches)
        first_buffer = len(self._buffers)
        yield excerpt
        excerpt.launches.extend(self._launches[first_launch:])
        excerpt.reserved.extend(self._buffers[first_buffer:])

    def repeat(self, excerpt: Excerpt, operands: dict[Buffer, Buffer]) -> dict[Buffer, Buffer]:
        """Record an excerpt again, on substitutes for its operands and its own buffers. Return all the substitutes."""
        substitutes = operands | {buffer: self.reserve(buffer.nbytes) for buffer in excerpt.reserved}
        for buffer in excerpt.reserved:
            if buffer.replaces is not None:
                substitutes[buffer].replaces = substitutes[buffer.replaces]
        for launch in excerpt.launches:
            # The kernels' constant tables and the status cell have no substitutes.
            buffers = {at: substitutes.get(buffer, buffer) for at, buffer in launch.buffers.items()}
            for buffer in buffers.values():
                buffer.last_step = len(self._steps)
            self._launches.append(launch._replace(buffers=buffers))
        return substitutes

    @contextmanager
    def only_if(self, flag: View, value: int) -> Iterator[None]:
        """Make the launches within run only if an earlier one has put this value in the flag."""
        self._condition_flag = flag
        self._condition = value
        yield
        self._condition_flag = None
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
            seconds += launch.wall_seconds
            if seconds > threads.LONGEST_LAUNCH_SECONDS:
                yield number
                seconds = launch.wall_seconds
        yield len(self._launches)

    def _threads(self) -> int:
        """Return the most threads that a launch can use, if the whole program is worth waking them for."""
        most = max([launch.work.threads for launch in self._launches], default=1)
        one_thread_seconds = sum([launch.wall_seconds * launch.work.threads for launch in self._launches])
        return min(most, threads.kernel_threads(one_thread_seconds))

    def _table(self, places: dict[Buffer, Place]) -> Array:
        """Return where each launch starts in the table, and then for each launch:

        entry point | first, last, threads, smallest chunk | condition | n | its frame's n words | their n slots

        A conditional launch's last word is its flag's address.
        """
        starts = []
        words: list[int] = []
        for launch in self._launches:
            frame = launch.words.copy()
            slots = [_ABSOLUTE] * len(frame)
            for at, buffer in launch.buffers.items():
                slots[at], offset = places[buffer]
                frame[at] += offset
            starts.append(len(self._launches) + len(words))
            words += (launch.entry_point, *launch.work, launch.condition, len(slots), *frame, *slots)
        return np.array(starts + words, np.int64)

    def finish(self, status: Buffer, external: Sequence[Buffer]) -> tuple[Program, dict[Buffer, Place]]:
        """Return the program and each buffer's place. Each run is given the addresses of the `external` buffers."""
        places = {buffer: Place(slot, 0) for slot, buffer in enumerate(external, _FIRST_EXTERNAL)}
        places[status] = Place(_STATUS, 0)
        offsets, arena_bytes = plan_arena([buffer for buffer in self._buffers if buffer not in places])
        places |= {buffer: Place(_ARENA, offset) for buffer, offset in offsets.items()}
        constants = {buffer: buffer.constant for buffer in self._constants.values() if buffer.constant is not None}
        places |= {buffer: Place(_ABSOLUTE, address_of(array)) for buffer, array in constants.items()}
        program = Program(
            table=self._table(places),
            steps=self._steps,
            pauses=list(self._pauses()),
            threads=self._threads(),
            arena_bytes=arena_bytes,
            constants=list(constants.values()),
        )
        return program, places
