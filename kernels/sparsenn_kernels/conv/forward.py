"""A gather by panels, dense or skipping the source's zeros.

A job is one tile and one chunk of a group's outputs. Its rows are the tile's windows, and its depth is (tap, input).
With few outputs a nonzero would feed too few sums to repay finding it. So the taps along the width can be `spread`:
the rows are then source cells, and each adds to the sums of all its windows at once, which lie side by side.
"""

from typing import Any, NamedTuple

from ..lang.jit import helper, inlined
from ..lang.memory import aligned, lanes_of, load, scratch, store
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..products.ahead import MOST_AHEAD, Ahead, and_matrix, and_share
from ..products.matmul import start_sums
from ..products.panels import SPARE_ROWS, WORD, Depth, Left, end_rows, mark_nonzeros, multiply_panel, padded_width
from ..products.strided import Strided, copy_matrix, from_cell
from ..runs import fill
from ..runtime.launch import range_kernel
from ..windows import unravel
from .geometry import Gather, Tile, numbered_tile, tap_weights, taps_of, windows_in
from .tiles import and_source, and_target, exchange, list_windows, real_cells, stage_source, staged_line

_PACKED_AT_ONCE, _INPUTS_AT_ONCE = 288, 32  # rows of a register
_BLOCK_CELLS = _PACKED_AT_ONCE * 16


class Packing(NamedTuple):
    """Packed weights are (groups, chunks, strips, depth, a strip's width)."""

    skips: bool
    spread: int  # the taps among a job's columns: those along the width, or 1
    depth: int
    chunk: int  # outputs, padded
    chunks: int
    strip: int  # a panel's width


class Panels(NamedTuple):
    segments: Any  # pairs (offset in the staged tile, length), which cover the depth in order
    edges: Any  # pairs (first segment, first index along the depth), for each panel and for the end
    number: int


class Room(NamedTuple):
    """The sizes of a thread's workspace."""

    staged: int  # whole words, with one to spare
    rows: int  # of sums
    fetches_weights: bool  # they are too large to stay in cache
    is_in_place: bool  # a tile lies in the source just as it would be staged


def workspace(packing: Packing, room: Room) -> tuple[int, int]:
    """Elements and int64s."""
    tables = 2 * (room.rows + SPARE_ROWS) + 2 * MOST_AHEAD + room.staged // WORD
    return room.staged + (room.rows + 1) * packing.chunk, tables


@inlined
def _chunk_outputs(gather: Gather, packing: Packing, chunk: int) -> int:
    outputs: int = minimum(gather.channels.outputs - chunk * packing.chunk, packing.chunk)
    return outputs


@inlined
def _chunk_weights(packed: Pointer, packing: Packing, group: int, chunk: int) -> Pointer:
    return aligned(packed) + (group * packing.chunks + chunk) * (packing.depth * packing.spread * packing.chunk)


@helper
def _tap_rows(weights: Pointer, gather: Gather, packing: Packing, pitch: int, output: int, tap: int) -> Strided:
    """Where one register of outputs has a tap's (inputs, lanes) among a chunk's packed weights."""
    row = quotient(tap, packing.spread)
    column = (packing.spread - 1 - (tap - row * packing.spread)) * pitch + output  # a later tap has an earlier window
    strip_start = quotient(column, packing.strip) * packing.strip
    width = minimum(packing.spread * pitch - strip_start, packing.strip)
    strip = Strided(weights + strip_start * packing.depth, width, 1)
    return from_cell(strip, row * gather.channels.inputs, column - strip_start)


@inlined
def _has_taps_last(gather: Gather) -> bool:
    """Whether an output's (inputs, taps) are contiguous, as in a weight in C order."""
    depth, height, width, taps = gather.depth, gather.height, gather.width, taps_of(gather)
    return (
        gather.channels.input_step == taps <= _PACKED_AT_ONCE
        and (width.taps == 1 or width.weight_step == 1)
        and (height.taps == 1 or height.weight_step == width.taps)
        and (depth.taps == 1 or depth.weight_step == width.taps * height.taps)
    )


@range_kernel
def pack_weights(gather: Gather, weight: Pointer, packed: Pointer, packing: Packing, first: int, last: int) -> None:
    """The range is of (group, chunk, register). `packed` has a cache line to spare.

    A few inputs at a time go through a block that stays in cache while its taps are dealt out.
    """
    lanes, inputs, taps = lanes_of(packed), gather.channels.inputs, taps_of(gather)
    block, is_taps_last = scratch(packed, _BLOCK_CELLS), _has_taps_last(gather)  # (inputs, taps, lanes), or one tap's
    step = quotient(_PACKED_AT_ONCE, taps) if is_taps_last else _INPUTS_AT_ONCE
    for number in range(first, last):
        group, chunk, register = unravel(number, packing.chunks, quotient(packing.chunk, lanes))
        outputs, output = _chunk_outputs(gather, packing, chunk), register * lanes
        pitch, count = padded_width(packed, packing.skips, outputs), minimum(outputs - output, lanes)
        weights = _chunk_weights(packed, packing, group, chunk)
        fill(block, _PACKED_AT_ONCE * lanes * (count < lanes), 0)
        for start in range(0, inputs if output < pitch else 0, step):
            size = minimum(inputs - start, step)
            for tap in range(taps):
                source = from_cell(tap_weights(gather, weight, group, tap), start, chunk * packing.chunk + output)
                if not is_taps_last:
                    copy_matrix(Strided(block, lanes, 1), source, size, count)
                elif tap == 0:
                    copy_matrix(
                        Strided(block, lanes, 1), Strided(source.data, 1, source.column_stride), size * taps, count
                    )
                target = from_cell(_tap_rows(weights, gather, packing, pitch, output, tap), start, 0)
                for index in range(size):
                    row = index * taps + tap if is_taps_last else index
                    store(target.data + index * target.row_stride, load(block + row * lanes))


@inlined
def _list_rows(gather: Gather, tile: Tile, spread: int, pitch: int, starts: Pointer, sum_starts: Pointer) -> int:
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


@range_kernel
def gather_by_panels(
    gather: Gather,
    source: Pointer,
    packed: Pointer,
    bias: Strided,
    target: Pointer,
    packing: Packing,
    panels: Panels,
    room: Room,
    loops: Pointer,
    work: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """The range is of (tile, group, chunk). `bias` is (1, all outputs)."""
    groups, inputs, gap = gather.channels.groups, gather.channels.inputs, packing.spread - 1
    staged, sums = work, work + room.staged
    starts, sum_starts = tables, tables + (room.rows + SPARE_ROWS)
    for_job = sum_starts + (room.rows + SPARE_ROWS)
    for_panel, bits = for_job + MOST_AHEAD, for_job + 2 * MOST_AHEAD

    for number in range(first, last):
        index, group, chunk = unravel(number, groups, packing.chunks)
        tile = numbered_tile(gather, index)
        if chunk == 0 or number == first:
            cells = windows_in(tile) * inputs if room.is_in_place else tile.images * gather.batch.pitch
            if room.is_in_place:
                staged = source + (tile.image * gather.batch.source_step + tile.column * inputs)
            else:
                stage_source(gather, tile, source, group * inputs, inputs, staged)
            if packing.skips:
                mark_nonzeros(bits, staged, cells)
        outputs, channel = (
            _chunk_outputs(gather, packing, chunk),
            group * gather.channels.outputs + chunk * packing.chunk,
        )
        pitch = padded_width(sums, packing.skips, outputs)
        left = Left(
            staged, bits, starts, sum_starts, _list_rows(gather, tile, packing.spread, pitch, starts, sum_starts)
        )
        sum_rows = tile.images * tile.layers * tile.lines * (tile.columns + gap) + gap
        start_sums(sums, pitch, sum_rows + 1, outputs, from_cell(bias, 0, channel))
        end_rows(starts, sum_starts, left.rows, sum_rows * pitch)

        later = and_target(Ahead(for_job, 0), gather, tile, target, channel, outputs)
        if chunk + 1 == packing.chunks and number + 1 < last:
            next_index, next_group, _ = unravel(number + 1, groups, packing.chunks)
            later = and_source(later, gather, numbered_tile(gather, next_index), source, next_group * inputs, inputs)

        panel, columns = _chunk_weights(packed, packing, group, chunk), packing.spread * pitch
        done, shares = 0, quotient(columns + packing.strip - 1, packing.strip) * panels.number
        for column in range(0, columns, packing.strip):
            width = minimum(columns - column, packing.strip)
            for edge in range(0, 2 * panels.number, 2):
                segment, size = panels.edges[edge], (panels.edges[edge + 3] - panels.edges[edge + 1]) * width
                ahead = and_matrix(Ahead(for_panel, 0), Strided(panel + size, size, 1), 1, size * room.fetches_weights)
                depth = Depth(panels.segments + 2 * segment, panels.edges[edge + 2] - segment)
                ahead = and_share(ahead, later, done, shares)
                multiply_panel(loops, left, depth, panel, width, sums + column, ahead)
                panel, done = panel + size, done + 1
        exchange(gather, tile, target, channel, outputs, Strided(sums + gap * pitch, pitch, 1), gap, True)
