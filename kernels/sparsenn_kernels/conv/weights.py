"""The gradient of a gather's weight, given that of its target: dense, or skipping the target's zeros.

The rows are the outputs, the depth is a tile's windows, and the columns are (tap, input). So the target is staged
transposed, and each panel is picked from the staged source. Tiles add up in order, in parts that have a result each.
"""

from typing import Any, NamedTuple

from ..lang.jit import helper, inlined
from ..lang.memory import int_scratch, lanes_of, load, store
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..products.ahead import MOST_AHEAD, Ahead, share_of
from ..products.panels import (
    SPARE_ROWS,
    WORD,
    Left,
    cut_into_segments,
    end_rows,
    mark_nonzeros,
    multiply_panel,
    padded_width,
)
from ..products.strided import Strided, copy_matrix, flipped, from_cell
from ..runs import fill
from ..runtime.launch import range_kernel
from .forward import Panels
from .geometry import Gather, numbered_tile, tap_weights, unravel, windows_in
from .tiles import and_source, and_target, exchange, list_windows, stage_source


class Shares(NamedTuple):
    """A job is one part of the tiles, one group, one band of its outputs, and some of the strips of columns."""

    skips: bool
    tiles: int
    parts: int
    weight_size: int  # between the parts' results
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


def workspace(shares: Shares) -> tuple[int, int]:
    """Elements and int64s."""
    sums, panel = shares.strips * (shares.band + 1) * shares.strip, (shares.panel_depth + 1) * shares.strip
    tables = 2 * (shares.band + SPARE_ROWS) + shares.pitch + MOST_AHEAD + _target_room(shares) // WORD
    return shares.staged + _target_room(shares) + sums + panel, tables


@helper
def _pick_panel(
    panel: Pointer, width: int, staged: Pointer, windows: Pointer, depth: int, segments: Pointer, count: int
) -> None:
    """Copies whole vectors. What overshoots a segment is overwritten by the next, or lands in spare columns."""
    for window in range(depth):
        row, cells = panel + window * width, staged + windows[window]
        for segment in range(count):
            source, length = cells + segments[2 * segment], segments[2 * segment + 1]
            for at in range(0, length, lanes_of(panel)):
                store(row + at, load(source + at))
            row += length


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
    out: Pointer,
    shares: Shares,
    columns: Panels,
    work: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """The range is of (part, group, band, strips). `columns` has a strip's segments in place of a panel's."""
    channels, skips, strip = gather.channels, shares.skips, shares.strip
    strip_sums, across = (shares.band + 1) * strip, quotient(columns.number + shares.strips - 1, shares.strips)
    staged, values = work, work + shares.staged
    sums = values + _target_room(shares)  # (strips, band + 1, strip)
    panel = sums + shares.strips * strip_sums
    starts, sum_starts = tables, tables + (shares.band + SPARE_ROWS)
    windows = sum_starts + (shares.band + SPARE_ROWS)
    addresses, bits, segments = windows + shares.pitch, windows + (shares.pitch + MOST_AHEAD), int_scratch(32)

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
        end_rows(starts, sum_starts, left.rows, left.rows * strip)
        fill(sums, strips * strip_sums, 0)
        fill(panel, (shares.panel_depth + 1) * strip, 0)

        last_tile = quotient(shares.tiles * (part + 1), shares.parts)
        for tile_number in range(quotient(shares.tiles * part, shares.parts), last_tile):
            tile, later = numbered_tile(gather, tile_number), Ahead(addresses, 0)
            stage_source(gather, tile, source, first_input, channels.inputs, staged)
            list_windows(gather, tile, windows)
            exchange(gather, tile, target, first_output, left.rows, Strided(values, 1, shares.pitch), 0, False)
            if skips:
                mark_nonzeros(bits, values, left.rows * shares.pitch)
            if tile_number + 1 < last_tile:
                following = numbered_tile(gather, tile_number + 1)
                later = and_source(later, gather, following, source, first_input, channels.inputs)
                later = and_target(later, gather, following, target, first_output, left.rows)

            blocks = quotient(windows_in(tile) + shares.panel_depth - 1, shares.panel_depth)
            for index in range(strips):
                edge = edges + 2 * index
                width, picks = padded_width(panel, skips, edge[3] - edge[1]), columns.segments + 2 * edge[0]
                for block in range(blocks):
                    start = quotient(windows_in(tile) * block, blocks)
                    depth = quotient(windows_in(tile) * (block + 1), blocks) - start
                    _pick_panel(panel, width, staged, windows + start, depth, picks, edge[2] - edge[0])
                    count, ahead = (
                        cut_into_segments(segments, skips, start, depth),
                        share_of(later, index * blocks + block, strips * blocks),
                    )
                    multiply_panel(skips, left, segments, count, panel, width, sums + index * strip_sums, ahead)

        for index in range(strips):
            finished, edge = Strided(sums + index * strip_sums, strip, 1), edges + 2 * index
            _store_strip(gather, out + part * shares.weight_size, group, row, left.rows, finished, edge[1], edge[3])
