"""The gradient of a gather's weight, given that of its target: dense, or skipping the target's zeros.

The rows are the outputs, the depth is a tile's windows, and the columns are (tap, input). So the target is staged
transposed, and each panel is picked from the staged source. A dense product whose strips each lie within one run of
the source needs neither. Tiles add up in order, in parts with sums of their own.
"""

from typing import Any, NamedTuple

from ..lang.jit import helper, inlined
from ..lang.memory import aligned, int_scratch, lanes_of, load, store
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..products.ahead import MOST_AHEAD, Ahead, share_of
from ..products.outer import Terms
from ..products.panels import (
    SPARE_ROWS,
    WORD,
    Depth,
    Left,
    cut_into_segments,
    end_rows,
    mark_nonzeros,
    multiply_panel,
    padded_width,
)
from ..products.strided import Strided, copy_matrix, flipped, from_cell
from ..routines import call
from ..runs import fill, store_upto
from ..runtime.launch import range_kernel
from ..windows import unravel
from .geometry import Gather, numbered_tile, tap_weights, windows_in
from .packing import Panels
from .tiles import and_source, and_target, list_windows, load_target, stage_source


class Shares(NamedTuple):
    """A job is one part of the tiles, one group, one band of its outputs, and some of the strips of columns."""

    skips: bool
    is_picked: bool
    tiles: int
    parts: int
    band: int
    bands: int
    strips: int  # in a job
    strip: int  # a panel's width
    panel_depth: int
    staged: int
    pitch: int  # between the staged target's rows


@inlined
def _target_room(shares: Shares) -> int:
    return (shares.band * shares.pitch + 2 * WORD) & -WORD


@inlined
def strip_cells(shares: Shares) -> int:
    """Of one strip's totals."""
    return (shares.band + SPARE_ROWS) * shares.strip


def workspace(shares: Shares) -> tuple[int, int]:
    """Elements and int64s."""
    tables = 2 * (shares.band + SPARE_ROWS) + 2 * shares.pitch + MOST_AHEAD + _target_room(shares) // WORD
    return shares.staged + _target_room(shares) + (shares.panel_depth + 1) * shares.strip, tables


@helper
def _pick_panel(panel: Pointer, width: int, staged: Pointer, windows: Pointer, rows: int, picks: Depth) -> None:
    """Copies whole vectors. What overshoots a segment is overwritten by the next, or lands in spare columns."""
    lanes, column = lanes_of(panel), 0
    if picks.number == 1:
        for row in range(rows):
            line, cells = panel + row * width, staged + (windows[row] + picks.segments[0])
            for at in range(0, width, lanes):
                store(line + at, load(cells + minimum(at, (picks.segments[1] - 1) & -lanes)))
        return
    for segment in range(picks.number):
        offset, length = picks.segments[2 * segment], picks.segments[2 * segment + 1]
        for at in range(0, length, lanes):
            target, cells, room = panel + (column + at), staged + (offset + at), width - column - at
            for row in range(rows):
                store_upto(target + row * width, load(cells + windows[row]), room)
        column += length


@inlined
def _store_strip(
    gather: Gather, out: Pointer, group: int, row: int, rows: int, sums: Strided, first: int, last: int
) -> None:
    inputs, column = gather.channels.inputs, first
    while column < last:
        tap = quotient(column, inputs)
        count = minimum((tap + 1) * inputs, last) - column
        corner = from_cell(flipped(tap_weights(gather, out, group, tap)), row, column - tap * inputs)
        copy_matrix(corner, from_cell(sums, 0, column - first), rows, count)
        column += count


@range_kernel
def weigh_by_panels(
    gather: Gather,
    source: Pointer,
    target: Pointer,
    totals: Pointer,
    shares: Shares,
    columns: Panels,
    loops: Pointer,
    work: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """The range is of (part, group, band, strips). `columns` has a strip's segments in place of a panel's.

    `totals` is (parts, groups, bands, all strips, band + SPARE_ROWS, strip), with a cache line to spare.
    """
    channels, skips, strip = gather.channels, shares.skips, shares.strip
    strip_sums, across = strip_cells(shares), quotient(columns.number + shares.strips - 1, shares.strips)
    staged, values = work, work + shares.staged
    panel = values + _target_room(shares)
    starts, sum_starts = tables, tables + (shares.band + SPARE_ROWS)
    windows = sum_starts + (shares.band + SPARE_ROWS)
    targets, addresses, segments = windows + shares.pitch, windows + 2 * shares.pitch, int_scratch(32)
    bits = addresses + MOST_AHEAD

    for number in range(first, last):
        outer, band, chunk = unravel(number, shares.bands, across)
        part = quotient(outer, channels.groups)
        group, row = outer - part * channels.groups, band * shares.band
        left = Left(values, bits, starts, sum_starts, minimum(channels.outputs - row, shares.band))
        edges, strips = (
            columns.edges + 2 * chunk * shares.strips,
            minimum(columns.number - chunk * shares.strips, shares.strips),
        )
        first_input, first_output = group * channels.inputs, group * channels.outputs + row
        for index in range(left.rows):
            starts[index], sum_starts[index] = index * shares.pitch, index * strip
        for index in range(shares.pitch):
            targets[index] = index * left.rows
        end_rows(starts, sum_starts, left.rows, left.rows * strip)
        sums = aligned(totals) + ((outer * shares.bands + band) * columns.number + chunk * shares.strips) * strip_sums
        fill(sums, strips * strip_sums, 0)
        fill(panel, (shares.panel_depth + 1) * strip, 0)

        held = Strided(values, 1, shares.pitch) if shares.is_picked else Strided(values, left.rows, 1)
        last_tile = quotient(shares.tiles * (part + 1), shares.parts)
        for tile_number in range(quotient(shares.tiles * part, shares.parts), last_tile):
            tile, later = numbered_tile(gather, tile_number), Ahead(addresses, 0)
            stage_source(gather, tile, source, first_input, channels.inputs, staged)
            list_windows(gather, tile, windows)
            load_target(gather, tile, target, first_output, left.rows, held)
            if skips:
                mark_nonzeros(bits, values, left.rows * shares.pitch)
            if tile_number + 1 < last_tile:
                following = numbered_tile(gather, tile_number + 1)
                later = and_source(later, gather, following, source, first_input, channels.inputs)
                later = and_target(later, gather, following, target, first_output, left.rows)

            blocks = quotient(windows_in(tile) + shares.panel_depth - 1, shares.panel_depth)
            for index in range(strips):
                edge = edges + 2 * index
                width = padded_width(panel, skips, edge[3] - edge[1])
                picks = Depth(columns.segments + 2 * edge[0], edge[2] - edge[0])
                for block in range(blocks):
                    start = quotient(windows_in(tile) * block, blocks)
                    size = quotient(windows_in(tile) * (block + 1), blocks) - start
                    ahead, own = share_of(later, index * blocks + block, strips * blocks), sums + index * strip_sums
                    if shares.is_picked:
                        _pick_panel(panel, width, staged, windows + start, size, picks)
                        multiply_panel(
                            loops, left, cut_into_segments(segments, skips, start, size), panel, width, own, ahead
                        )
                    else:
                        terms = Terms(values, bits, targets + start, staged + picks.segments[0], windows + start, size)
                        call(loops[quotient(width, lanes_of(own))], terms, left.rows, own, strip, ahead)


@range_kernel
def add_up_weights(
    gather: Gather, totals: Pointer, out: Pointer, shares: Shares, columns: Panels, first: int, last: int
) -> None:
    """Adds the other parts' totals to the first's, and stores those. The range is of (group, band, strip)."""
    strip_sums = strip_cells(shares)
    part_size = gather.channels.groups * shares.bands * columns.number * strip_sums
    for number in range(first, last):
        group, band, index = unravel(number, shares.bands, columns.number)
        sums, row, edge = aligned(totals) + number * strip_sums, band * shares.band, columns.edges + 2 * index
        for part in range(1, shares.parts):
            for at in range(0, shares.band * shares.strip, lanes_of(sums)):
                store(sums + at, load(sums + at) + load(sums + (part * part_size + at)))
        rows = minimum(gather.channels.outputs - row, shares.band)
        _store_strip(gather, out, group, row, rows, Strided(sums, shares.strip, 1), edge[1], edge[3])
