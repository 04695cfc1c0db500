"""Builds a CSR result from parts that threads make independently."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparsenn_kernels.csr import Csr, Stretch

from .._runtime.threads import pieces_for, run_tasks
from .sparse import Array, index_type

Returned = TypeVar("Returned")
_COPY_SECONDS = 0.7e-9  # per entry


class Part(NamedTuple):
    indices: Array
    data: Array
    first_row: int  # the rows that end in this part
    last_row: int


class Assembly:
    def __init__(self, rows: int, columns: int, dtype: np.dtype[Any]) -> None:
        self._indptr = np.zeros(rows + 1, np.int64)
        self._rows, self._columns, self._dtype, self._index = rows, columns, dtype, index_type(columns)

    def room(self, capacity: int) -> Csr:
        """Where a kernel writes one part."""
        indices, data = np.empty(capacity, self._index), np.empty(capacity, self._dtype)
        return Csr(self._indptr, indices, data, self._rows, self._columns)

    def part(self, room: Csr, count: int, first_row: int, last_row: int) -> Part:
        indices, data = room.indices, room.data
        if count < len(data):
            indices, data = indices[:count], data[:count]
            if 4 * count < len(room.data):  # don't hold on to much unused room
                indices, data = indices.copy(), data.copy()
        return Part(indices, data, first_row, last_row)

    def part_at(self, room: Csr, count: int, start: int, stop: int) -> Part:
        """A part that covers row-major positions [start, stop)."""
        return self.part(room, count, start // self._columns, stop // self._columns)

    def join(self, parts: list[Part]) -> Csr:
        if len(parts) == 1 and parts[0].data.base is None:
            return Csr(self._indptr, parts[0].indices, parts[0].data, self._rows, self._columns)
        starts = [0]
        for part in parts:
            starts.append(starts[-1] + len(part.data))
        whole = self.room(starts[-1])

        def place(number: int) -> None:
            part, start, stop = parts[number], starts[number], starts[number + 1]
            whole.indices[start:stop], whole.data[start:stop] = part.indices, part.data
            if start:
                self._indptr[part.first_row + 1 : part.last_row + 1] += start

        run_tasks(place, len(parts), starts[-1] * _COPY_SECONDS)
        return whole


def for_stretches(task: Callable[[Stretch], Returned], x: Csr, seconds: float) -> list[Returned]:
    """Calls `task` on about equal stretches of the entries, however they are spread over the rows."""
    entries, pieces = len(x.data), min(pieces_for(seconds), len(x.data))
    if pieces <= 1:
        return [task(Stretch(0, entries, 0, x.rows))]
    cuts = [entries * piece // pieces for piece in range(pieces + 1)]
    rows = [0, *(x.indptr.searchsorted(cuts[1:], "right") - 1).tolist()]
    return run_tasks(lambda at: task(Stretch(cuts[at], cuts[at + 1], rows[at], rows[at + 1])), pieces, seconds)


def filter_entries(x: Csr, kernel: Callable[[Csr, Stretch], int], seconds: float) -> Csr:
    """Runs `kernel(out, stretch)`, which makes at most one entry from each entry of `x`."""
    assembly = Assembly(x.rows, x.columns, x.data.dtype)

    def make_part(stretch: Stretch) -> Part:
        room = assembly.room(stretch.last - stretch.first)
        return assembly.part(room, kernel(room, stretch), stretch.first_row, stretch.last_row)

    return assembly.join(for_stretches(make_part, x, seconds))
