"""CSR average pool. Sums are float64 whatever the type of the values."""

from ..csr import Csr
from ..lang.jit import helper
from ..lang.values import Pointer
from ..lang.vector import quotient
from ..ranking import sum_by_key
from ..runtime.launch import range_kernel
from .divisors import Divisors, divisor_of_window
from .geometry import Geometry, cell_steps, start_walk, walk_on, window_box
from .pairs import Workspace, carve, list_positions, pair_up
from .parts import BATCH_PAIRS, Job, close_part, end_of_batch, keep_nonzeros, open_part, place_entries


@range_kernel
def avg_pool_csr_forward(
    x: Csr, job: Job, integers: Pointer, values: Pointer, sums: Pointer, divisors: Divisors, first: int, last: int
) -> None:
    geometry, work = job.geometry, carve(integers, values, job.capacity)
    for part in range(first, last):
        (y, plane, last_plane), count = open_part(job, part), 0
        while plane < last_plane:
            end = end_of_batch(x, geometry.cells, plane, last_plane, quotient(BATCH_PAIRS, geometry.overlap))
            start, stop = plane * geometry.windows, end * geometry.windows
            pairs, paired = pair_up(x, geometry, job.lookup, work, plane, end)
            slots = sum_by_key(work.keys, paired, pairs, stop - start, work.windows, sums, work.ranking)
            for slot in range(slots):
                sums[slot] /= divisors.uniform or divisor_of_window(geometry, divisors, work.windows[slot])
            slots = keep_nonzeros(work.windows, sums, slots, y.data + count)
            count = place_entries(y, count, work.windows, slots, start, stop)
            plane = end
        close_part(job, part, count)


@helper
def _list_shares(dy: Csr, geometry: Geometry, divisors: Divisors, work: Workspace, plane: int, end: int) -> int:
    """Pairs each entry in planes [plane, end) with its window's cells, counted from `plane`. Returns how many."""
    first, count = list_positions(dy, plane * geometry.windows, end * geometry.windows, work.positions)
    steps, pairs = cell_steps(geometry), 0
    for entry in range(count):
        window = work.positions[entry]
        share = dy.data[first + entry] / (divisors.uniform or divisor_of_window(geometry, divisors, window))
        local = quotient(window, geometry.windows)
        box = window_box(geometry, window - local * geometry.windows)
        walk, past = start_walk(box, steps)
        while walk[0] < past:
            work.keys[pairs], work.values[pairs] = local * geometry.cells + walk[0], share
            pairs, walk = pairs + 1, walk_on(walk, box, steps)
    return pairs


@range_kernel
def avg_pool_csr_backward(
    dy: Csr,
    job: Job,
    integers: Pointer,
    values: Pointer,
    sums: Pointer,
    divisors: Divisors,
    most_cells: int,
    first: int,
    last: int,
) -> None:
    """No window holds more than `most_cells`."""
    geometry, work = job.geometry, carve(integers, values, job.capacity)
    for part in range(first, last):
        (dx, plane, last_plane), count = open_part(job, part), 0
        while plane < last_plane:
            end = end_of_batch(dy, geometry.windows, plane, last_plane, quotient(BATCH_PAIRS, most_cells))
            start, stop = plane * geometry.cells, end * geometry.cells
            pairs = _list_shares(dy, geometry, divisors, work, plane, end)
            slots = sum_by_key(work.keys, work.values, pairs, stop - start, work.windows, sums, work.ranking)
            slots = keep_nonzeros(work.windows, sums, slots, dx.data + count)
            count = place_entries(dx, count, work.windows, slots, start, stop)
            plane = end
        close_part(job, part, count)
