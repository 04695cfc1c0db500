"""A gather by register tiles, whose rows share a list of inputs: all of them, or those that aren't zero.

A job is one tile of windows and a few strips of outputs. It goes through the depth in blocks, whose weights stay in the
second-level cache while every register tile meets them, and while the next block's arrive.
"""

from typing import Any, NamedTuple

import numpy as np

from ..lang.jit import helper, inlined
from ..lang.memory import address_of, lanes_of, load_like, store
from ..lang.staging import primitive
from ..lang.values import INT64, Pointer
from ..lang.vector import count_up, maximum, minimum, quotient
from ..products.ahead import MOST_AHEAD, RUN_BYTES, Ahead, and_matrix, and_some, fetch_run, interleaved
from ..products.epilogue import Epilogue, Patch, finish
from ..products.lists import LIST_CELLS, SHORT_TILE, Pace, entry_step, list_all
from ..products.panels import SPARE_ROWS, Depth
from ..products.strided import Strided, from_cell
from ..routines import call
from ..runtime.launch import range_kernel
from ..windows import unravel
from .geometry import Gather, Tile, numbered_tile, target_offset, window_pitch, windows_in
from .packing import Packing, Panels, chunk_weights
from .tiles import and_source, and_target, deliver, source_corner, stage_source, staged_line

_PROBING_PERIOD = 8  # after a register tile with hardly any zeros to skip, so many multiply everything unasked
_FEW_TILES = 4  # so few would wait for their first block's weights, which had better be asked for all at once
_TILE_AHEAD = 512  # addresses that one register tile's own rows may need


class Jobs(NamedTuple):
    tiles: int
    chunks: int  # of a group's strips
    strip: int  # the outputs of a register tile. It divides the packing's chunks, if there are several
    height: int  # of a register tile
    windows: int  # in a tile
    pitch: int  # between rows of sums
    staged: int  # 0 if the source is read in place
    skips: bool


def workspace(jobs: Jobs, dtype: np.dtype[Any]) -> tuple[tuple[int, np.dtype[Any]], ...]:
    """The size and the type of each."""
    rows = jobs.windows + 2 * SPARE_ROWS
    tables = 2 * rows + 2 * MOST_AHEAD + _TILE_AHEAD
    return (jobs.staged + rows * jobs.pitch, dtype), (tables, INT64), (2 * LIST_CELLS, np.dtype(np.int32))


class _Job(NamedTuple):
    tile: Tile
    group: int
    first_output: int
    outputs: int


class _Rows(NamedTuple):
    starts: Any  # of each window's inputs
    places: Any  # of its results
    number: int


@inlined
def _numbered_job(gather: Gather, jobs: Jobs, number: int) -> _Job:
    index, group, chunk = unravel(number, gather.channels.groups, jobs.chunks)
    strips = quotient(gather.channels.outputs + jobs.strip - 1, jobs.strip)
    first, last = quotient(strips * chunk, jobs.chunks), quotient(strips * (chunk + 1), jobs.chunks)
    outputs = minimum(last * jobs.strip, gather.channels.outputs) - first * jobs.strip
    return _Job(numbered_tile(gather, index), group, first * jobs.strip, outputs)


@helper
def _list_rows(gather: Gather, tile: Tile, rows: _Rows, in_bands: bool) -> None:
    """In bands of two or three lines, a register tile is a compact box, whose windows share the most zeros."""
    line, lines = 0, tile.images * tile.layers * tile.lines
    while line < lines:
        left = tile.lines - line % tile.lines
        band = (2 if left == 4 else minimum(left, 3)) if in_bands else 1
        for index in range(band):
            start, place = staged_line(gather, tile, line + index), target_offset(gather, tile, 0, line + index)
            for column in range(tile.columns):
                row = line * tile.columns + column * band + index
                rows.starts[row] = start + column * window_pitch(gather.width)
                rows.places[row] = place + column * gather.width.target_step
        line += band
    for row in range(rows.number, rows.number + 2 * SPARE_ROWS):
        rows.starts[row], rows.places[row] = rows.starts[rows.number - 1], rows.places[rows.number - 1]


@primitive
def _row_addresses(values: Pointer, starts: Pointer) -> Any:
    return load_like(count_up(INT64, SPARE_ROWS), starts) * values.dtype.itemsize + address_of(values)


@inlined
def _and_rows(ahead: Ahead, values: Pointer, starts: Pointer, rows: int, length: int) -> Ahead:
    """Runs may start within a line, and then leave a row's last line to the hardware."""
    count, addresses = ahead.runs, _row_addresses(values, starts)
    for run in range(0, address_of(values + length) - address_of(values), RUN_BYTES):
        store(ahead.addresses + count, addresses + run)
        count += rows
    return Ahead(ahead.addresses, count)


@helper
def _and_weights(ahead: Ahead, packed: Pointer, packing: Packing, job: _Job, edge: Pointer) -> Ahead:
    column, stop = job.first_output, (job.first_output + job.outputs + lanes_of(packed) - 1) & -lanes_of(packed)
    while column < stop:
        chunk = quotient(column, packing.chunk)
        block = Strided(chunk_weights(packed, packing, job.group, chunk), packing.chunk, 1)
        width = minimum((chunk + 1) * packing.chunk, stop) - column
        ahead = and_matrix(ahead, from_cell(block, edge[1], column - chunk * packing.chunk), edge[3] - edge[1], width)
        column += width
    return ahead


@range_kernel
def gather_by_lists(
    gather: Gather,
    source: Pointer,
    packed: Pointer,
    epilogue: Epilogue,
    target: Pointer,
    packing: Packing,
    blocks: Panels,
    jobs: Jobs,
    loops: Pointer,
    set_bits: Pointer,
    work: Any,
    tables: Any,
    lists: Any,
    first: int,
    last: int,
) -> None:
    """The range is of (tile, group, chunk). Results whose channels come last are finished a register tile at a time."""
    channels, height, room = gather.channels, jobs.height, jobs.windows + 2 * SPARE_ROWS
    values, sums, every_input, live_inputs = work, work + jobs.staged, lists, lists + LIST_CELLS
    for_block, for_tile, is_direct = tables + 2 * room, tables + (2 * room + MOST_AHEAD), channels.target_step == 1
    lanes, step = lanes_of(work), entry_step(address_of(work + packing.chunk) - address_of(work))
    keeps_sums, all_jobs = blocks.number > 1 or not is_direct, jobs.tiles * channels.groups * jobs.chunks

    for number in range(first, last):
        job = _numbered_job(gather, jobs, number)
        following = _numbered_job(gather, jobs, minimum(number + 1, all_jobs - 1))
        rows = _Rows(tables, tables + room, windows_in(job.tile))
        if job.first_output == 0 or number == first:
            _list_rows(gather, job.tile, rows, is_direct and jobs.skips)
            if jobs.staged:
                stage_source(gather, job.tile, source, job.group * channels.inputs, channels.inputs, values)
            else:
                values = source_corner(gather, job.tile, source, job.group * channels.inputs)
        channel, outputs = job.group * channels.outputs + job.first_output, job.outputs
        first_chunk, strips = quotient(job.first_output, packing.chunk), quotient(outputs + jobs.strip - 1, jobs.strip)
        register_tiles = quotient(rows.number + height - 1, height)

        for block in range(blocks.number):
            edge, is_last = blocks.edges + 2 * block, block + 1 == blocks.number
            depth = Depth(blocks.segments + 2 * edge[0], edge[2] - edge[0])
            inputs, size, unasked = values + depth.segments[0], list_all(every_input, depth, step), 0

            if number == first and block == 0 and register_tiles <= _FEW_TILES:
                own = interleaved(_and_weights(Ahead(for_tile, 0), packed, packing, job, edge), for_block)
                for run in range(own.runs):
                    fetch_run(own.addresses[run])
            later = Ahead(for_tile, 0)
            if not is_last:
                later = _and_weights(later, packed, packing, job, edge + 2)
            elif blocks.number * jobs.chunks * channels.groups > 1:
                later = _and_weights(later, packed, packing, following, blocks.edges)
            if is_last and jobs.staged and following.first_output == 0:
                first_input = following.group * channels.inputs
                later = and_source(later, gather, following.tile, source, first_input, channels.inputs)
            if is_last and not is_direct:
                later = and_target(later, gather, job.tile, target, channel, outputs)
            later = interleaved(later, for_block)
            share = quotient(later.runs + register_tiles - 1, register_tiles)
            weights = chunk_weights(packed, packing, job.group, first_chunk) + edge[1] * packing.chunk

            for index in range(register_tiles):
                row = index * height
                real, next_row = minimum(rows.number - row, height), row + height
                listed, count = every_input, size
                if jobs.skips and unasked == 0:
                    listed, count = (
                        live_inputs,
                        call(loops[0], live_inputs, depth, values, rows.starts + row, set_bits, step),
                    )
                    unasked = _PROBING_PERIOD if 16 * count > 15 * size else 0
                unasked = maximum(unasked - 1, 0)

                ahead = Ahead(for_tile, 0)
                if jobs.staged == 0 and next_row < rows.number:
                    ahead = _and_rows(ahead, inputs, rows.starts + next_row, height, depth.segments[1])
                elif jobs.staged == 0 and not is_last:
                    coming = blocks.segments + 2 * edge[2]
                    ahead = _and_rows(ahead, values + coming[0], rows.starts, height, coming[1])
                if is_last and is_direct:
                    if epilogue.has_residual and address_of(epilogue.residual) != address_of(target):
                        ahead = _and_rows(ahead, epilogue.residual + channel, rows.places + next_row, height, outputs)
                    ahead = _and_rows(ahead, target + channel, rows.places + next_row, height, outputs)
                if register_tiles > 1 or 2 * count > size:  # one tile that skips most weights had better not ask
                    ahead = and_some(ahead, later, index * share, share)
                asked, turns, runs = 0, maximum(strips * (count >> 2), 1), maximum(ahead.runs, 1)
                period, burst = (quotient(turns, runs), 1) if turns >= runs else (1, quotient(runs + turns - 1, turns))
                panel, inside = weights, job.first_output - first_chunk * packing.chunk
                held = sums + row * jobs.pitch if keeps_sums else sums

                for column in range(0, outputs, jobs.strip):
                    columns, starts = minimum(outputs - column, jobs.strip), rows.starts + row
                    loop = loops[2 * quotient(columns + lanes - 1, lanes) + (1 if real <= SHORT_TILE else 0)]
                    pace = Pace(for_tile + asked, ahead.runs - asked, period, burst)
                    asked += call(loop, inputs, starts, listed, count, panel + inside, held, jobs.pitch, block, pace)
                    if is_last and is_direct:
                        at, places = channel + column, rows.places + row
                        to, added = target + at, epilogue.residual + at
                        finish(epilogue, Patch(held, jobs.pitch, to, added, places, real, columns, at, 0))
                    inside, held = inside + jobs.strip, held + jobs.strip if keeps_sums else held
                    if inside == packing.chunk:
                        panel, inside = panel + packing.depth * packing.chunk, 0
        if not is_direct:
            deliver(gather, job.tile, epilogue, target, channel, outputs, Strided(sums, jobs.pitch, 1), 0)
