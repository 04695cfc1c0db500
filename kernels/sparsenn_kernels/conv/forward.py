"""A gather by panels, in which each window can skip its own zeros.

A job is one tile and one chunk of a group's outputs. Its rows are the tile's windows, and its depth is (tap, input).
With few outputs a nonzero would feed too few sums to repay finding it, or even loading it.
So the taps along the width can be `spread`: the rows are then source cells, and each adds to the sums of all its
windows at once, which lie side by side.
"""

from typing import Any, NamedTuple

from ..lang.jit import inlined
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..products.ahead import MOST_AHEAD, Ahead, and_matrix, and_some
from ..products.epilogue import Epilogue
from ..products.panels import SPARE_ROWS, WORD, Depth, Left, end_rows, mark_nonzeros, multiply_panel
from ..products.strided import Strided
from ..runs import fill
from ..runtime.launch import range_kernel
from ..windows import unravel
from .geometry import Gather, Tile, numbered_tile, windows_in
from .packing import Packing, Panels, chunk_outputs, chunk_pitch, chunk_weights
from .tiles import and_source, and_target, deliver, list_windows, real_cells, stage_source, staged_line


class Room(NamedTuple):
    """The sizes of a thread's workspace."""

    staged: int  # whole words, with one to spare
    rows: int  # of sums
    fetches_weights: bool  # they are too large to stay in cache
    is_in_place: bool  # a tile lies in the source just as it would be staged
    skips: bool


def workspace(packing: Packing, room: Room) -> tuple[int, int]:
    """Elements and int64s."""
    tables = 2 * (room.rows + SPARE_ROWS) + 2 * MOST_AHEAD + SPARE_ROWS + room.staged // WORD
    return room.staged + (room.rows + packing.spread) * packing.chunk, tables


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
    epilogue: Epilogue,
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
    """The range is of (tile, group, chunk)."""
    groups, inputs, gap = gather.channels.groups, gather.channels.inputs, packing.spread - 1
    staged, sums = work, work + room.staged
    starts, sum_starts = tables, tables + (room.rows + SPARE_ROWS)
    for_job = sum_starts + (room.rows + SPARE_ROWS)
    for_panel, bits = for_job + MOST_AHEAD, for_job + (2 * MOST_AHEAD + SPARE_ROWS)

    for number in range(first, last):
        index, group, chunk = unravel(number, groups, packing.chunks)
        tile = numbered_tile(gather, index)
        if chunk == 0 or number == first:
            cells = windows_in(tile) * inputs if room.is_in_place else tile.images * gather.batch.pitch
            if room.is_in_place:
                staged = source + (tile.image * gather.batch.source_step + tile.column * inputs)
            else:
                stage_source(gather, tile, source, group * inputs, inputs, staged)
            mark_nonzeros(bits, staged, cells if room.skips else 0)
        outputs, channel = (
            chunk_outputs(gather, packing, chunk),
            group * gather.channels.outputs + chunk * packing.chunk,
        )
        pitch = chunk_pitch(gather, packing, chunk)
        left = Left(
            staged, bits, starts, sum_starts, _list_rows(gather, tile, packing.spread, pitch, starts, sum_starts)
        )
        sum_rows = tile.images * tile.layers * tile.lines * (tile.columns + gap) + gap
        fill(sums, (sum_rows + packing.spread) * pitch, 0)
        end_rows(starts, sum_starts, left.rows, sum_rows * pitch)

        later = and_target(Ahead(for_job, 0), gather, tile, target, channel, outputs)
        if chunk + 1 == packing.chunks and number + 1 < last:
            next_index, next_group, _ = unravel(number + 1, groups, packing.chunks)
            later = and_source(later, gather, numbered_tile(gather, next_index), source, next_group * inputs, inputs)

        panel, columns = chunk_weights(packed, packing, group, chunk), packing.spread * pitch
        shares = quotient(columns + packing.strip - 1, packing.strip) * panels.number
        done, share = 0, quotient(later.runs + shares - 1, shares)
        for column in range(0, columns, packing.strip):
            width = minimum(columns - column, packing.strip)
            for edge in range(0, 2 * panels.number, 2):
                segment, size = panels.edges[edge], (panels.edges[edge + 3] - panels.edges[edge + 1]) * width
                ahead = Ahead(for_panel, 0)
                if room.fetches_weights:
                    ahead = and_matrix(ahead, Strided(panel + size, size, 1), 1, size)
                depth = Depth(panels.segments + 2 * segment, panels.edges[edge + 2] - segment)
                ahead = and_some(ahead, later, done * share, share)
                multiply_panel(loops, left, depth, panel, width, sums + column, ahead)
                panel, done = panel + size, done + 1
        deliver(gather, tile, epilogue, target, channel, outputs, Strided(sums + gap * pitch, pitch, 1), gap)
