"""The product engine's loop for scattered zeros, in which each window skips its own.

A job is one tile of windows and one chunk of a group's outputs. It goes through the weights a panel at a time, and
each panel stays in the L1 cache while all the tile's rows meet it. If the weights are packed on the fly, the tile is
also staged one block of the depth at a time, so that it can have many rows however deep they are.

With few outputs a nonzero would feed too few sums to repay finding it, or even loading it. So the taps along the width
can be spread over the columns: the rows are then source cells, and each adds to the sums of all its windows at once,
which lie side by side.
"""

from typing import Any, NamedTuple

from ..finite import report_non_finite
from ..lang.jit import inlined
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..products.epilogue import Epilogue
from ..products.panels import WORD, LeftOperand, mark_nonzeros, multiply_panel, pad_row_tables
from ..products.prefetch import QUEUE_CAPACITY, PrefetchQueue, enqueue_matrix, enqueue_part
from ..products.register_tile import SPARE_ROWS
from ..products.strided import Strided
from ..runs import fill
from ..runtime.launch import range_kernel
from ..windows import unravel
from .geometry import Gather, Tile, numbered_tile, windows_in
from .packing import (
    Packing,
    Panels,
    chunk_outputs,
    chunk_pitch,
    chunk_weights,
    pack_panel,
    panel_depth,
    panel_segments,
    panel_start,
    unpacked_block,
)
from .tiles import enqueue_source, enqueue_target, finish_tile, list_windows, real_cells, stage_source, staged_line


class RowBlocking(NamedTuple):
    """The sizes of a job, and how it runs."""

    staged: int  # the elements of a staged tile: whole words, with one to spare
    rows: int  # of sums
    packed_panel: int  # the elements of a panel that is packed on the fly, or 0 if the weights come packed
    prefetches_weights: bool  # they are too large to stay in cache
    is_in_place: bool  # a tile lies in the source just as it would be staged
    skips_zeros: bool


@inlined
def _staging_size(blocking: RowBlocking) -> int:
    return 0 if blocking.is_in_place else blocking.staged


def workspace(packing: Packing, blocking: RowBlocking) -> tuple[int, int]:
    """Return the sizes of the kernel's `work` and `tables`."""
    sums = (blocking.rows + packing.spread) * packing.chunk
    tables = 2 * (blocking.rows + SPARE_ROWS) + 3 * QUEUE_CAPACITY + 2 * SPARE_ROWS + blocking.staged // WORD
    return _staging_size(blocking) + blocking.packed_panel + sums, tables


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


class _Operands(NamedTuple):
    gather: Gather
    source: Any
    weights: Any
    packing: Packing
    panels: Panels
    blocking: RowBlocking
    non_finite: Any


class _Job(NamedTuple):
    tile: Tile
    group: int
    chunk: int
    outputs: int


@inlined
def _numbered_job(gather: Gather, packing: Packing, number: int) -> _Job:
    tile, group, chunk = unravel(number, gather.channels.groups, packing.chunks)
    return _Job(numbered_tile(gather, tile), group, chunk, chunk_outputs(gather, packing, chunk))


@inlined
def _staged_inputs(operands: _Operands, block: int) -> int:
    """Return how many of a cell's channels are staged at a time: on the fly one block's, and otherwise all."""
    if operands.blocking.packed_panel:
        return panel_depth(operands.panels, block)
    return operands.gather.channels.inputs


@inlined
def _stage(
    operands: _Operands, job: _Job, block: int, staging: Pointer, left: LeftOperand, bits: Pointer
) -> LeftOperand:
    """Return `left` with the inputs from this block on, in place or copied to `staging`, and their nonzero `bits`."""
    gather = operands.gather
    tile = job.tile
    start = panel_start(operands.panels, block)
    if operands.blocking.is_in_place:
        values = operands.source + (tile.image * gather.batch.source_step + tile.column * gather.channels.inputs)
        cells = windows_in(tile) * gather.channels.inputs
    else:
        first_input = job.group * gather.channels.inputs + start
        stage_source(gather, tile, operands.source, first_input, _staged_inputs(operands, block), staging)
        values = staging
        cells = tile.images * gather.batch.pitch
    if operands.blocking.skips_zeros:
        mark_nonzeros(bits, values, cells)
    # The segments' offsets count from the start of the depth, and blocks start at whole words.
    return LeftOperand(values + -start, bits + -(start >> 6), left.starts, left.sum_starts, left.rows)


@inlined
def _unpacked_panel(operands: _Operands, job: _Job, block: int, column: int) -> Strided:
    first_output = job.chunk * operands.packing.chunk + column
    return unpacked_block(
        operands.gather, operands.weights, job.group, panel_start(operands.panels, block), first_output
    )


@inlined
def _packed_panel(operands: _Operands, job: _Job, block: int, column: int, width: int) -> Pointer:
    chunk = chunk_weights(operands.weights, operands.packing, job.group, job.chunk)
    return chunk + (column * operands.packing.depth + panel_start(operands.panels, block) * width)


@inlined
def _panel(operands: _Operands, job: _Job, block: int, column: int, width: int, workspace: Pointer) -> Pointer:
    """Return the (kc, width) panel from this column, which it packs into `workspace` unless the weights come packed."""
    if not operands.blocking.packed_panel:
        return _packed_panel(operands, job, block, column, width)
    kc = panel_depth(operands.panels, block)
    pack_panel(
        workspace, width, _unpacked_panel(operands, job, block, column), kc, minimum(job.outputs - column, width)
    )
    report_non_finite(workspace, kc * width, operands.non_finite)
    return workspace


@inlined
def _enqueue_next_panel(
    queue: PrefetchQueue, operands: _Operands, job: _Job, block: int, column: int, columns: int
) -> PrefetchQueue:
    """Append the weights of the panel after this one, unless the job ends here or they stay in cache anyway."""
    column += operands.packing.strip
    if column >= columns:
        block += 1
        column = 0
    if block == operands.panels.number:
        return queue
    kc = panel_depth(operands.panels, block)
    width = minimum(columns - column, operands.packing.strip)
    if operands.blocking.packed_panel:
        return enqueue_matrix(queue, _unpacked_panel(operands, job, block, column), kc, width)
    if operands.blocking.prefetches_weights:
        return enqueue_matrix(queue, Strided(_packed_panel(operands, job, block, column, width), width, 1), kc, width)
    return queue


@inlined
def _enqueue_inputs(queue: PrefetchQueue, operands: _Operands, job: _Job, block: int) -> PrefetchQueue:
    """Append what `_stage` will read."""
    first_input = job.group * operands.gather.channels.inputs + panel_start(operands.panels, block)
    return enqueue_source(
        queue, operands.gather, job.tile, operands.source, first_input, _staged_inputs(operands, block)
    )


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
    non_finite: Pointer,
    work: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """Compute jobs [first, last), which are numbered by (tile, group, chunk).

    While it packs on the fly, it sets `non_finite[0]` if it meets a weight that is NaN or `inf`.
    """
    operands = _Operands(gather, source, weights, packing, panels, blocking, non_finite)
    on_the_fly = blocking.packed_panel > 0
    gap = packing.spread - 1  # the unused rows of sums before each line
    staging = work
    packed_panel = staging + _staging_size(blocking)
    sums = packed_panel + blocking.packed_panel
    starts = tables
    sum_starts = starts + (blocking.rows + SPARE_ROWS)
    job_addresses = sum_starts + (blocking.rows + SPARE_ROWS)
    block_addresses = job_addresses + QUEUE_CAPACITY
    panel_addresses = block_addresses + (QUEUE_CAPACITY + SPARE_ROWS)
    bits = panel_addresses + (QUEUE_CAPACITY + SPARE_ROWS)
    left = LeftOperand(staging, bits, starts, sum_starts, 0)

    for number in range(first, last):
        job = _numbered_job(gather, packing, number)
        tile = job.tile
        channel = job.group * gather.channels.outputs + job.chunk * packing.chunk
        pitch = chunk_pitch(gather, packing, job.chunk)
        columns = packing.spread * pitch
        strips = quotient(columns + packing.strip - 1, packing.strip)

        rows = _list_rows(gather, tile, packing.spread, pitch, starts, sum_starts)
        sum_rows = tile.images * tile.layers * tile.lines * (tile.columns + gap) + gap
        pad_row_tables(starts, sum_starts, rows, sum_rows * pitch)
        fill(sums, (sum_rows + packing.spread) * pitch, 0)
        left = LeftOperand(left.values, left.bits, starts, sum_starts, rows)

        # What the end of the job needs is prefetched in equal shares, by all its panels.
        for_job = enqueue_target(PrefetchQueue(job_addresses, 0), gather, tile, target, channel, job.outputs)
        if number + 1 < last and (on_the_fly or job.chunk + 1 == packing.chunks):
            for_job = _enqueue_inputs(for_job, operands, _numbered_job(gather, packing, number + 1), 0)

        for block in range(panels.number):  # kc of the depth at a time
            is_new_tile = block == 0 and (job.chunk == 0 or number == first)
            if on_the_fly or is_new_tile:
                left = _stage(operands, job, block, staging, left, bits)

            for_block = PrefetchQueue(block_addresses, 0)
            if on_the_fly and block + 1 < panels.number:
                for_block = _enqueue_inputs(for_block, operands, job, block + 1)
            for_block = enqueue_part(for_block, for_job, block, panels.number)

            for strip in range(strips):  # a panel at a time
                column = strip * packing.strip
                width = minimum(columns - column, packing.strip)
                panel = _panel(operands, job, block, column, width, packed_panel)
                queue = _enqueue_next_panel(PrefetchQueue(panel_addresses, 0), operands, job, block, column, columns)
                queue = enqueue_part(queue, for_block, strip, strips)
                multiply_panel(loops, left, panel_segments(panels, block), panel, width, sums + column, queue)
        finish_tile(gather, tile, epilogue, target, channel, job.outputs, Strided(sums + gap * pitch, pitch, 1), gap)
