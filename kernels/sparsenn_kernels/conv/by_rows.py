"""The product engine's loop for scattered zeros, in which each window skips its own.

A job is one tile of windows and one chunk of a group's outputs. It goes through the weights a panel at a time, and
each panel stays in the L1 cache while all the tile's rows meet it.

With few outputs a nonzero would feed too few sums to repay finding it, or even loading it. So the taps along the width
can be spread over the columns: the rows are then source cells, and each adds to the sums of all its windows at once,
which lie side by side.
"""

from typing import Any, NamedTuple

from ..lang.jit import inlined
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..products.epilogue import Epilogue
from ..products.panels import WORD, LeftOperand, mark_nonzeros, multiply_panel, pad_row_tables
from ..products.prefetch import QUEUE_CAPACITY, PrefetchQueue, enqueue_matrix, enqueue_slice
from ..products.register_tile import SPARE_ROWS
from ..products.strided import Strided
from ..runs import fill
from ..runtime.launch import range_kernel
from ..windows import unravel
from .geometry import Gather, Tile, numbered_tile, windows_in
from .packing import Packing, Panels, chunk_outputs, chunk_pitch, chunk_weights, panel_depth, panel_segments
from .tiles import enqueue_source, enqueue_target, finish_tile, list_windows, real_cells, stage_source, staged_line


class RowBlocking(NamedTuple):
    """The sizes of a job, and how it runs."""

    staged: int  # the elements of a staged tile: whole words, with one to spare
    rows: int  # of sums
    prefetches_weights: bool  # they are too large to stay in cache
    is_in_place: bool  # a tile lies in the source just as it would be staged
    skips_zeros: bool


def workspace(packing: Packing, blocking: RowBlocking) -> tuple[int, int]:
    """Return the sizes of the kernel's `work` and `tables`."""
    sums = (blocking.rows + packing.spread) * packing.chunk
    tables = 2 * (blocking.rows + SPARE_ROWS) + 2 * QUEUE_CAPACITY + SPARE_ROWS + blocking.staged // WORD
    return blocking.staged + sums, tables


@inlined
def _list_rows(gather: Gather, tile: Tile, spread: int, pitch: int, starts: Pointer, sum_starts: Pointer) -> int:
    """Write where each row's inputs and sums begin, and return the number of rows."""
    if spread == 1:
        list_windows(gather, tile, starts)
        for row in range(windows_in(tile)):
            sum_starts[row] = row * pitch
        return windows_in(tile)
    _, _, first, last = real_cells(gather.width, tile.column, tile.columns, 0)
    rows = 0
    for line in range(tile.images * tile.layers * tile.lines):
        start = staged_line(gather, tile, line)
        for cell in range(first, last):
            starts[rows] = start + cell * gather.width.pitch
            sum_starts[rows] = (line * (tile.columns + spread - 1) + cell) * pitch
            rows += 1
    return rows


@inlined
def _tile_inputs(
    gather: Gather, blocking: RowBlocking, tile: Tile, source: Pointer, group: int, staging: Pointer, bits: Pointer
) -> Pointer:
    """Return a tile's inputs, in place or copied to `staging`. To skip zeros, also mark their nonzeros in `bits`."""
    inputs = gather.channels.inputs
    if blocking.is_in_place:
        values = source + (tile.image * gather.batch.source_step + tile.column * inputs)
        cells = windows_in(tile) * inputs
    else:
        stage_source(gather, tile, source, group * inputs, inputs, staging)
        values = staging
        cells = tile.images * gather.batch.pitch
    if blocking.skips_zeros:
        mark_nonzeros(bits, values, cells)
    return values


@range_kernel
def gather_by_panels(
    gather: Gather,
    source: Pointer,
    weights: Pointer,
    epilogue: Epilogue,
    target: Pointer,
    packing: Packing,
    panels: Panels,
    blocking: RowBlocking,
    loops: Pointer,
    work: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """Compute jobs [first, last), which are numbered by (tile, group, chunk)."""
    channels = gather.channels
    gap = packing.spread - 1  # the unused rows of sums before each line
    staging = work
    sums = work + blocking.staged
    starts = tables
    sum_starts = starts + (blocking.rows + SPARE_ROWS)
    job_addresses = sum_starts + (blocking.rows + SPARE_ROWS)
    panel_addresses = job_addresses + QUEUE_CAPACITY
    bits = panel_addresses + (QUEUE_CAPACITY + SPARE_ROWS)
    values = staging

    for number in range(first, last):
        index, group, chunk = unravel(number, channels.groups, packing.chunks)
        tile = numbered_tile(gather, index)
        if chunk == 0 or number == first:  # otherwise the previous job had the same inputs
            values = _tile_inputs(gather, blocking, tile, source, group, staging, bits)
        outputs = chunk_outputs(gather, packing, chunk)
        channel = group * channels.outputs + chunk * packing.chunk
        pitch = chunk_pitch(gather, packing, chunk)
        columns = packing.spread * pitch

        rows = _list_rows(gather, tile, packing.spread, pitch, starts, sum_starts)
        sum_rows = tile.images * tile.layers * tile.lines * (tile.columns + gap) + gap
        pad_row_tables(starts, sum_starts, rows, sum_rows * pitch)
        fill(sums, (sum_rows + packing.spread) * pitch, 0)
        left = LeftOperand(values, bits, starts, sum_starts, rows)

        # Each panel prefetches the next, and an equal share of what the end of the job needs.
        for_job = enqueue_target(PrefetchQueue(job_addresses, 0), gather, tile, target, channel, outputs)
        if chunk + 1 == packing.chunks and number + 1 < last:
            next_index, next_group, _ = unravel(number + 1, channels.groups, packing.chunks)
            next_tile = numbered_tile(gather, next_index)
            for_job = enqueue_source(for_job, gather, next_tile, source, next_group * channels.inputs, channels.inputs)
        all_panels = quotient(columns + packing.strip - 1, packing.strip) * panels.number
        share = quotient(for_job.length + all_panels - 1, all_panels)
        queued = 0

        panel = chunk_weights(weights, packing, group, chunk)
        for column in range(0, columns, packing.strip):
            width = minimum(columns - column, packing.strip)
            for block in range(panels.number):
                size = panel_depth(panels, block) * width
                queue = PrefetchQueue(panel_addresses, 0)
                if blocking.prefetches_weights:
                    queue = enqueue_matrix(queue, Strided(panel + size, size, 1), 1, size)
                queue = enqueue_slice(queue, for_job, queued, share)
                queued += share
                multiply_panel(loops, left, panel_segments(panels, block), panel, width, sums + column, queue)
                panel += size
        finish_tile(gather, tile, epilogue, target, channel, outputs, Strided(sums + gap * pitch, pitch, 1), gap)
