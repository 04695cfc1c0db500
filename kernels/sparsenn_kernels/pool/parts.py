"""How CSR pooling shares out its work and gathers its result.

The planes are cut into parts with about equal entries. Each part writes to its own stretch of a shared
`room`, and the stretches are then joined. Within a part, work goes in batches of whole planes, small enough
for the workspace to stay in cache.
"""

from typing import Any, NamedTuple

from ..csr import Csr, entry_at
from ..lang.jit import helper, inlined
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, quotient
from ..runs import copy, lower_bound
from ..runtime.kernel import kernel
from ..runtime.launch import range_kernel
from .geometry import Geometry

BATCH_PAIRS = 1024
# The table of parts has these columns, and a last row that holds the ends.
PART_COLUMNS = 3
_PLANE, _START, COUNT = range(PART_COLUMNS)


class Job(NamedTuple):
    geometry: Geometry
    lookup: Any  # a `Lookup` or `NoLookup`
    parts: Any
    room: Csr
    capacity: int  # of each workspace array: more than any part's pairs


class Source(NamedTuple):
    """A matrix whose entries make pairs."""

    csr: Csr
    plane_size: int
    growth: int  # the most pairs for one entry


def one_part(planes: int) -> list[list[int]]:
    """The table that leaves the planes whole."""
    return [[0, 0, 0], [planes, 0, 0]]


@inlined
def _plane_of(x: Csr, entry: int, plane_size: int) -> int:
    row = lower_bound(x.indptr, 0, x.rows, entry + 1) - 1
    plane: int = quotient(row * x.columns + x.indices[entry], plane_size)
    return plane


@kernel
def plan_parts(
    lead: Source, other: Source, out_size: int, planes: int, parts: Pointer, count: int
) -> tuple[int, int, int]:
    """Cuts by the entries of `lead`, whose pairs may each make an entry of the result, in planes of `out_size`.

    Returns the room needed, and a part's most pairs and planes.
    """
    entries, plane, start, most_pairs, most_planes = lead.csr.indptr[lead.csr.rows], 0, 0, 0, 0
    lead_entry = other_entry = 0
    for part in range(count):
        parts[part * PART_COLUMNS + _PLANE], parts[part * PART_COLUMNS + _START] = plane, start
        entry = quotient(entries * (part + 1), count)
        end = planes if entry == entries else _plane_of(lead.csr, entry, lead.plane_size)
        lead_end = entry_at(lead.csr, end * lead.plane_size)
        other_end = entry_at(other.csr, end * other.plane_size)
        pairs = (lead_end - lead_entry) * lead.growth
        start += minimum(pairs, (end - plane) * out_size)
        most_pairs = maximum(pairs + (other_end - other_entry) * other.growth, most_pairs)
        most_planes, plane, lead_entry, other_entry = maximum(end - plane, most_planes), end, lead_end, other_end
    parts[count * PART_COLUMNS + _PLANE] = planes
    return start, most_pairs, most_planes


@inlined
def open_part(job: Job, part: int) -> tuple[Csr, int, int]:
    """The part's stretch of the room, and its planes [first, last)."""
    row, room = job.parts + part * PART_COLUMNS, job.room
    stretch = Csr(room.indptr, room.indices + row[_START], room.data + row[_START], room.rows, room.columns)
    return stretch, row[_PLANE], row[PART_COLUMNS + _PLANE]


@primitive
def close_part(job: Job, part: Any, count: int) -> None:
    job.parts[part * PART_COLUMNS + COUNT] = count


@range_kernel
def join_parts(room: Csr, parts: Pointer, plane_size: int, whole: Csr, first: int, last: int) -> None:
    before = 0
    for part in range(last):
        row = parts + part * PART_COLUMNS
        if part >= first:
            copy(whole.indices + before, room.indices + row[_START], row[COUNT])
            copy(whole.data + before, room.data + row[_START], row[COUNT])
            start, stop = row[_PLANE] * plane_size, row[PART_COLUMNS + _PLANE] * plane_size
            for ended in range(quotient(start, room.columns), quotient(stop, room.columns)):
                whole.indptr[ended + 1] += before
        before += row[COUNT]


@helper
def end_of_batch(x: Csr, plane_size: int, plane: int, last_plane: int, entries: int) -> int:
    entry = entry_at(x, plane * plane_size) + entries
    if entry >= x.indptr[x.rows]:
        return last_plane
    end: int = minimum(_plane_of(x, entry, plane_size) + 1, last_plane)
    return end


@helper
def keep_nonzeros(offsets: Pointer, values: Pointer, size: int, out: Pointer) -> int:
    """Copies the values that aren't 0 in the type of `out`, drops the others' offsets, and returns how many stay."""
    kept = 0
    for index in range(size):
        offsets[kept], out[kept] = offsets[index], values[index]
        kept += out[kept] != 0
    return kept


@helper
def place_entries(out: Csr, count: int, offsets: Pointer, size: int, start: int, stop: int) -> int:
    """Indexes the `size` values after the first `count`, which stand at sorted offsets into positions [start, stop)."""
    index = 0
    for row in range(quotient(start, out.columns), quotient(stop - 1, out.columns) + 1):
        base = row * out.columns - start
        if index < size and offsets[size - 1] - base < out.columns:
            for rest in range(index, size):  # vectorises, unlike the search below
                out.indices[count + rest] = offsets[rest] - base
            index = size
        while index < size and offsets[index] - base < out.columns:
            out.indices[count + index] = offsets[index] - base
            index += 1
        if out.columns <= stop - start - base:
            out.indptr[row + 1] = count + index
    return count + size
