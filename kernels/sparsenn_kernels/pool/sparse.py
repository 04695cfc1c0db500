"""CSR max-pool."""

from typing import Any, NamedTuple

from ..csr import Csr, entry_at
from ..lang.jit import by_type
from ..lang.values import Pointer
from ..lang.vector import quotient
from ..ranking import rank, sum_by_key
from ..runs import copy
from ..runtime.launch import range_kernel
from .pairs import (
    Workspace,
    admit_zeros,
    carve,
    hold_contests,
    list_positions,
    pair_up,
    pool_positives,
    winning_position,
)
from .parts import BATCH_PAIRS, Job, close_part, end_of_batch, keep_nonzeros, open_part, place_entries


class Located(NamedTuple):
    positions: Any  # for each entry of `dy`, where its winner lies in the whole tensor


@range_kernel
def max_pool_csr_forward(x: Csr, job: Job, integers: Pointer, values: Pointer, first: int, last: int) -> None:
    geometry, work = job.geometry, carve(integers, values, job.capacity)
    for part in range(first, last):
        (y, plane, last_plane), count = open_part(job, part), 0
        while plane < last_plane:
            end = end_of_batch(x, geometry.cells, plane, last_plane, quotient(BATCH_PAIRS, geometry.overlap))
            start, stop = plane * geometry.windows, end * geometry.windows
            pairs, paired = pair_up(x, geometry, job.lookup, work, plane, end)
            slots = pool_positives(geometry, work, paired, pairs, stop - start)
            if slots >= 0:
                copy(y.data + count, work.best, slots)
            else:
                slots = rank(work.keys, pairs, stop - start, work.windows, work.ranking)
                hold_contests(work, paired, pairs, slots, False)
                admit_zeros(geometry, work, slots)
                slots = keep_nonzeros(work.windows, work.best, slots, y.data + count)
            count = place_entries(y, count, work.windows, slots, start, stop)
            plane = end
        close_part(job, part, count)


@range_kernel
def max_pool_csr_indexed_forward(
    x: Csr, job: Job, integers: Pointer, values: Pointer, indices: Pointer, first: int, last: int
) -> None:
    """`indices` already holds each window's first site."""
    geometry, work = job.geometry, carve(integers, values, job.capacity)
    for part in range(first, last):
        (y, plane, last_plane), count = open_part(job, part), 0
        while plane < last_plane:
            end = end_of_batch(x, geometry.cells, plane, last_plane, quotient(BATCH_PAIRS, geometry.overlap))
            start, stop = plane * geometry.windows, end * geometry.windows
            pairs, paired = pair_up(x, geometry, job.lookup, work, plane, end)
            slots = rank(work.keys, pairs, stop - start, work.windows, work.ranking)
            hold_contests(work, paired, pairs, slots, True)
            for slot in range(slots):
                position = winning_position(x, geometry, work, plane, slot)
                if position != plane * geometry.cells + work.winners[slot]:  # a zero beat the best entry
                    work.best[slot] = 0
                cell = position - quotient(position, geometry.cells) * geometry.cells
                indices[start + work.windows[slot]] = quotient(cell, geometry.channels)
            slots = keep_nonzeros(work.windows, work.best, slots, y.data + count)
            count = place_entries(y, count, work.windows, slots, start, stop)
            plane = end
        close_part(job, part, count)


# Each of these finds where the entries of `dy` in planes [plane, end) send their gradients, as positions
# counted from `plane`. It may shorten the batch. It returns the targets, their number and the batch's end.
Targets = tuple[Pointer, int, int]


def _targets_in_csr(x: Csr, dy: Csr, job: Job, work: Workspace, plane: int, end: int) -> Targets:
    geometry = job.geometry
    end = end_of_batch(x, geometry.cells, plane, end, quotient(BATCH_PAIRS, geometry.overlap))
    start, stop = plane * geometry.windows, end * geometry.windows
    pairs, paired = pair_up(x, geometry, job.lookup, work, plane, end)
    targets = work.keys + pairs  # ranked together with the pairs, the gradients find their windows' slots
    count = list_positions(dy, start, stop, targets)[1]
    hold_contests(work, paired, pairs, rank(work.keys, pairs + count, stop - start, work.windows, work.ranking), True)
    for index in range(count):
        targets[index] = winning_position(x, geometry, work, plane, targets[index]) - plane * geometry.cells
    return targets, count, end


def _targets_located(located: Located, dy: Csr, job: Job, work: Workspace, plane: int, end: int) -> Targets:
    first = entry_at(dy, plane * job.geometry.windows)
    count = entry_at(dy, end * job.geometry.windows) - first
    for index in range(count):
        work.keys[index] = located.positions[first + index] - plane * job.geometry.cells
    return work.keys, count, end


_find_targets = by_type(0, {Csr: _targets_in_csr, Located: _targets_located})


@range_kernel
def max_pool_csr_backward(
    dy: Csr, job: Job, integers: Pointer, values: Pointer, sums: Pointer, source: Any, first: int, last: int
) -> None:
    """`values` has the type of a sparse `x`, and `sums` is float64."""
    geometry, work = job.geometry, carve(integers, values, job.capacity)
    for part in range(first, last):
        (dx, plane, last_plane), count = open_part(job, part), 0
        while plane < last_plane:
            end = end_of_batch(dy, geometry.windows, plane, last_plane, BATCH_PAIRS)
            targets, size, end = _find_targets(source, dy, job, work, plane, end)
            start, stop = plane * geometry.cells, end * geometry.cells
            gradients = dy.data + entry_at(dy, plane * geometry.windows)
            slots = sum_by_key(targets, gradients, size, stop - start, work.windows, sums, work.ranking)
            slots = keep_nonzeros(work.windows, sums, slots, dx.data + count)
            count = place_entries(dx, count, work.windows, slots, start, stop)
            plane = end
        close_part(job, part, count)
