"""Builds a CSR result from parts that threads make independently."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from sparsenn_kernels.csr import Csr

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


def _row_bounds(indptr: Array, pieces: int) -> list[int]:
    """Cuts rows into at most `pieces` runs of about equal entries."""
    rows, entries = len(indptr) - 1, int(indptr[-1])
    if pieces == 1:
        return [0, rows]
    cuts = indptr.searchsorted([entries * piece // pieces for piece in range(1, pieces)]).tolist()
    return sorted({0, *cuts, rows})


def for_rows(task: Callable[[int, int], Returned], indptr: Array, seconds: float) -> list[Returned]:
    """Calls `task(first_row, last_row)` on runs of rows with about equal entries."""
    bounds = _row_bounds(indptr, pieces_for(seconds))
    return run_tasks(lambda piece: task(bounds[piece], bounds[piece + 1]), len(bounds) - 1, seconds)


def filter_entries(x: Csr, kernel: Callable[[Csr, int, int], int], seconds_per_entry: float) -> Csr:
    """Runs `kernel(out, first_row, last_row)`, which makes at most one entry from each entry of `x`."""
    assembly = Assembly(x.rows, x.columns, x.data.dtype)

    def make_part(first_row: int, last_row: int) -> Part:
        room = assembly.room(x.indptr[last_row] - x.indptr[first_row])
        return assembly.part(room, kernel(room, first_row, last_row), first_row, last_row)

    return assembly.join(for_rows(make_part, x.indptr, len(x.data) * seconds_per_entry))
