"""CSR max-pool.

The planes are cut into parts with about equal entries. Each part writes to its own stretch of a shared
`room`, and the stretches are then joined. Within a part, work goes in batches of whole planes, small enough
for the workspace to stay in cache.
"""

from typing import Any, NamedTuple

from ..csr import Csr, entry_at
from ..lang.jit import by_type, helper, inlined
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, quotient, unpredictable
from ..ranking import rank
from ..runs import copy, fill, lower_bound
from ..runtime.kernel import kernel
from ..runtime.launch import range_kernel
from .geometry import Geometry, beats, cell_steps, window_box
from .pairs import (
    Lookup,
    Workspace,
    admit_zeros,
    carve,
    hold_contests,
    list_positions,
    pair_up,
    pool_positives,
    winning_position,
)

_BATCH_PAIRS = 1024
# The table of parts has these columns, and a last row that holds the ends.
PART_COLUMNS = 3
_PLANE, _START, _COUNT = range(PART_COLUMNS)


class Job(NamedTuple):
    geometry: Geometry
    lookup: Lookup
    parts: Any
    room: Csr
    capacity: int  # of each workspace array: more than any part's pairs


class DenseInput(NamedTuple):
    values: Any


class GivenIndices(NamedTuple):
    cells: Any


@inlined
def _plane_of(x: Csr, entry: int, plane_size: int) -> int:
    row = lower_bound(x.indptr, 0, x.rows, entry + 1) - 1
    plane: int = quotient(row * x.columns + x.indices[entry], plane_size)
    return plane


@kernel
def plan_parts(
    lead: Csr, growth: int, other: Csr, geometry: Geometry, planes: int, parts: Pointer, count: int, is_backward: bool
) -> tuple[int, int, int]:
    """Cuts by the entries of `lead`, each of which makes at most `growth` pairs and entries of the result.

    Backward, `other` is a sparse `x`, if it has rows. Returns the room needed, and a part's most pairs and planes.
    """
    lead_size, out_size = (geometry.windows, geometry.cells) if is_backward else (geometry.cells, geometry.windows)
    entries, plane, start, most_pairs, most_planes = lead.indptr[lead.rows], 0, 0, 0, 0
    for part in range(count):
        parts[part * PART_COLUMNS + _PLANE], parts[part * PART_COLUMNS + _START] = plane, start
        entry = quotient(entries * (part + 1), count)
        end = planes if entry == entries else _plane_of(lead, entry, lead_size)
        pairs = (entry_at(lead, end * lead_size) - entry_at(lead, plane * lead_size)) * growth
        start += minimum(pairs, (end - plane) * out_size)
        if other.rows:
            pairs += (entry_at(other, end * out_size) - entry_at(other, plane * out_size)) * geometry.overlap
        most_pairs, most_planes, plane = maximum(pairs, most_pairs), maximum(end - plane, most_planes), end
    parts[count * PART_COLUMNS + _PLANE] = planes
    return start, most_pairs, most_planes


@inlined
def _open_part(job: Job, part: int) -> tuple[Csr, int, int]:
    row, room = job.parts + part * PART_COLUMNS, job.room
    stretch = Csr(room.indptr, room.indices + row[_START], room.data + row[_START], room.rows, room.columns)
    return stretch, row[_PLANE], row[PART_COLUMNS + _PLANE]


@kernel
def count_results(parts: Pointer, count: int) -> int:
    total = 0
    for part in range(count):
        total += parts[part * PART_COLUMNS + _COUNT]
    return total


@range_kernel
def join_parts(room: Csr, parts: Pointer, plane_size: int, whole: Csr, first: int, last: int) -> None:
    before = 0
    for part in range(last):
        row = parts + part * PART_COLUMNS
        if part >= first:
            copy(whole.indices + before, room.indices + row[_START], row[_COUNT])
            copy(whole.data + before, room.data + row[_START], row[_COUNT])
            start, stop = row[_PLANE] * plane_size, row[PART_COLUMNS + _PLANE] * plane_size
            for ended in range(quotient(start, room.columns), quotient(stop, room.columns)):
                whole.indptr[ended + 1] += before
        before += row[_COUNT]


@helper
def _end_of_batch(x: Csr, plane_size: int, plane: int, last_plane: int, entries: int) -> int:
    entry = entry_at(x, plane * plane_size) + entries
    if entry >= x.indptr[x.rows]:
        return last_plane
    end: int = minimum(_plane_of(x, entry, plane_size) + 1, last_plane)
    return end


@helper
def _drop_zeros(offsets: Pointer, values: Pointer, size: int) -> int:
    kept = 0
    for index in range(size):
        value = values[index]
        offsets[kept], values[kept] = offsets[index], value
        kept += value != 0
    return kept


@helper
def _append(out: Csr, count: int, offsets: Pointer, values: Pointer, size: int, start: int, stop: int) -> int:
    """Stores values that stand at sorted offsets into positions [start, stop)."""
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
    copy(out.data + count, values, size)
    return count + size


@range_kernel
def max_pool_csr_forward(
    x: Csr, job: Job, integers: Pointer, values: Pointer, indices: Pointer, has_indices: bool, first: int, last: int
) -> None:
    """`indices`, if wanted, already holds each window's first cell."""
    geometry, work = job.geometry, carve(integers, values, job.capacity)
    for part in range(first, last):
        (y, plane, last_plane), count = _open_part(job, part), 0
        while plane < last_plane:
            end = _end_of_batch(x, geometry.cells, plane, last_plane, quotient(_BATCH_PAIRS, geometry.overlap))
            start, stop = plane * geometry.windows, end * geometry.windows
            pairs, paired = pair_up(x, geometry, job.lookup, work, plane, end)
            slots = -1 if has_indices else pool_positives(geometry, work, paired, pairs, stop - start)
            if slots < 0:
                slots = rank(work.keys, pairs, stop - start, work.windows, work.ranking)
                hold_contests(work, paired, pairs, slots, has_indices)
                for slot in range(slots if has_indices else 0):
                    position = winning_position(x, geometry, work, plane, slot)
                    indices[start + work.windows[slot]] = position - quotient(position, geometry.cells) * geometry.cells
                admit_zeros(geometry, work, slots)
                slots = _drop_zeros(work.windows, work.best, slots)
            count = _append(y, count, work.windows, work.best, slots, start, stop)
            plane = end
        job.parts[part * PART_COLUMNS + _COUNT] = count


# Each of these finds where the entries of `dy` in planes [plane, end) send their gradients, as positions
# counted from `plane`. It may shorten the batch. It returns the targets, their number and the batch's end.
Targets = tuple[Pointer, int, int]


def _targets_in_csr(x: Csr, dy: Csr, job: Job, work: Workspace, plane: int, end: int) -> Targets:
    geometry = job.geometry
    end = _end_of_batch(x, geometry.cells, plane, end, quotient(_BATCH_PAIRS, geometry.overlap))
    start, stop = plane * geometry.windows, end * geometry.windows
    pairs, paired = pair_up(x, geometry, job.lookup, work, plane, end)
    targets = work.keys + pairs  # ranked together with the pairs, the gradients find their windows' slots
    count = list_positions(dy, start, stop, targets)[1]
    hold_contests(work, paired, pairs, rank(work.keys, pairs + count, stop - start, work.windows, work.ranking), True)
    for index in range(count):
        targets[index] = winning_position(x, geometry, work, plane, targets[index]) - plane * geometry.cells
    return targets, count, end


def _targets_in_dense(x: DenseInput, dy: Csr, job: Job, work: Workspace, plane: int, end: int) -> Targets:
    geometry, targets = job.geometry, work.keys
    values, (layer_step, line_step, column_step) = x.values + plane * geometry.cells, cell_steps(geometry)
    count = list_positions(dy, plane * geometry.windows, end * geometry.windows, targets)[1]
    for index in range(count):
        local = quotient(targets[index], geometry.windows)
        first, layers, lines, columns = window_box(geometry, targets[index] - local * geometry.windows)
        first += local * geometry.cells
        winner, best = first, values[first]
        for layer in range(layers):
            for line in range(lines):
                for column in range(columns):
                    position = first + layer * layer_step + line * line_step + column * column_step
                    wins = beats(values[position], best)
                    winner, best = unpredictable(wins, position, winner), unpredictable(wins, values[position], best)
        targets[index] = winner
    return targets, count, end


def _targets_in_indices(indices: GivenIndices, dy: Csr, job: Job, work: Workspace, plane: int, end: int) -> Targets:
    geometry, targets = job.geometry, work.keys
    count = list_positions(dy, plane * geometry.windows, end * geometry.windows, targets)[1]
    for index in range(count):
        cell = indices.cells[plane * geometry.windows + targets[index]]
        targets[index] = quotient(targets[index], geometry.windows) * geometry.cells + cell
    return targets, count, end


_find_targets = by_type(0, {Csr: _targets_in_csr, DenseInput: _targets_in_dense, GivenIndices: _targets_in_indices})


@range_kernel
def max_pool_csr_backward(
    dy: Csr, job: Job, integers: Pointer, values: Pointer, source: Any, first: int, last: int
) -> None:
    geometry, work = job.geometry, carve(integers, values, job.capacity)
    cells, sums = work.windows, work.best
    for part in range(first, last):
        (dx, plane, last_plane), count = _open_part(job, part), 0
        while plane < last_plane:
            end = _end_of_batch(dy, geometry.windows, plane, last_plane, _BATCH_PAIRS)
            targets, size, end = _find_targets(source, dy, job, work, plane, end)
            start, stop = plane * geometry.cells, end * geometry.cells
            slots, gradients = (
                rank(targets, size, stop - start, cells, work.ranking),
                dy.data + entry_at(dy, plane * geometry.windows),
            )
            fill(sums, slots, 0)
            for index in range(size):
                sums[targets[index]] += gradients[index]
            count = _append(dx, count, cells, sums, _drop_zeros(cells, sums, slots), start, stop)
            plane = end
        job.parts[part * PART_COLUMNS + _COUNT] = count
