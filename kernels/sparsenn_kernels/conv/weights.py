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
from ..products.outer import Terms
from ..products.panels import (
    WORD,
    LeftOperand,
    Segments,
    cut_into_segments,
    mark_nonzeros,
    multiply_panel,
    pad_row_tables,
    padded_width,
    segment_length,
    segment_offset,
)
from ..products.prefetch import QUEUE_CAPACITY, PrefetchQueue, queue_part
from ..products.register_tile import SPARE_ROWS
from ..products.strided import Strided, copy_matrix, flipped, from_cell
from ..routines import call
from ..runs import fill, store_upto
from ..runtime.launch import range_kernel
from ..windows import unravel
from .geometry import Gather, numbered_tile, tap_weights, windows_in
from .packing import Panels, panel_depth, panel_segments, panel_start
from .tiles import enqueue_source, enqueue_target, list_windows, load_target, stage_source


class Shares(NamedTuple):
    """A job is one part of the tiles, one group, one band of its outputs, and some of the strips of columns."""

    skips: bool
    is_picked: bool  # whether panels are gathered; otherwise outer products read the staged source in place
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
    """Return the number of one strip's totals."""
    return (shares.band + SPARE_ROWS) * shares.strip


def workspace(shares: Shares) -> tuple[int, int]:
    """Return the sizes of the kernel's `work` and `tables`."""
    tables = 2 * (shares.band + SPARE_ROWS) + 2 * shares.pitch + QUEUE_CAPACITY + _target_room(shares) // WORD
    return shares.staged + _target_room(shares) + (shares.panel_depth + 1) * shares.strip, tables


@helper
def _pick_panel(panel: Pointer, width: int, staged: Pointer, windows: Pointer, rows: int, picks: Segments) -> None:
    """Gather a panel from the staged source, with a row for each window.

    It copies whole vectors. What overshoots a segment is overwritten by the next, or lands in spare columns.
    """
    lanes = lanes_of(panel)
    column = 0
    if picks.number == 1:
        for row in range(rows):
            line = panel + row * width
            cells = staged + (windows[row] + segment_offset(picks, 0))
            for at in range(0, width, lanes):
                store(line + at, load(cells + minimum(at, (segment_length(picks, 0) - 1) & -lanes)))
        return
    for segment in range(picks.number):
        offset = segment_offset(picks, segment)
        length = segment_length(picks, segment)
        for at in range(0, length, lanes):
            target = panel + (column + at)
            cells = staged + (offset + at)
            room = width - column - at
            for row in range(rows):
                store_upto(target + row * width, load(cells + windows[row]), room)
        column += length


@inlined
def _store_strip(
    gather: Gather, out: Pointer, group: int, row: int, rows: int, sums: Strided, first: int, last: int
) -> None:
    inputs = gather.channels.inputs
    column = first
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
    """Sum the gradient into `totals`, for jobs [first, last), numbered by (part, group, band, strips).

    `columns` cuts (tap, input) into strips.
    `totals` is (parts, groups, bands, all strips, band + SPARE_ROWS, strip), with a cache line to spare.
    """
    channels = gather.channels
    skips = shares.skips
    strip = shares.strip
    strip_sums = strip_cells(shares)
    across = quotient(columns.number + shares.strips - 1, shares.strips)
    staged = work
    values = work + shares.staged
    panel = values + _target_room(shares)
    starts = tables
    sum_starts = tables + (shares.band + SPARE_ROWS)
    windows = sum_starts + (shares.band + SPARE_ROWS)
    targets = windows + shares.pitch
    addresses = windows + 2 * shares.pitch
    segments = int_scratch(32)
    bits = addresses + QUEUE_CAPACITY

    for number in range(first, last):
        outer, band, chunk = unravel(number, shares.bands, across)
        part = quotient(outer, channels.groups)
        group = outer - part * channels.groups
        row = band * shares.band
        left = LeftOperand(values, bits, starts, sum_starts, minimum(channels.outputs - row, shares.band))
        first_strip = chunk * shares.strips
        strips = minimum(columns.number - first_strip, shares.strips)
        first_input = group * channels.inputs
        first_output = group * channels.outputs + row
        for index in range(left.rows):
            starts[index] = index * shares.pitch
            sum_starts[index] = index * strip
        for index in range(shares.pitch):
            targets[index] = index * left.rows
        pad_row_tables(starts, sum_starts, left.rows, left.rows * strip)
        sums = aligned(totals) + ((outer * shares.bands + band) * columns.number + first_strip) * strip_sums
        fill(sums, strips * strip_sums, 0)
        fill(panel, (shares.panel_depth + 1) * strip, 0)

        held = Strided(values, 1, shares.pitch) if shares.is_picked else Strided(values, left.rows, 1)
        last_tile = quotient(shares.tiles * (part + 1), shares.parts)
        for tile_number in range(quotient(shares.tiles * part, shares.parts), last_tile):
            tile = numbered_tile(gather, tile_number)
            for_tile = PrefetchQueue(addresses, 0)
            stage_source(gather, tile, source, first_input, channels.inputs, staged)
            list_windows(gather, tile, windows)
            load_target(gather, tile, target, first_output, left.rows, held)
            if skips:
                mark_nonzeros(bits, values, left.rows * shares.pitch)
            if tile_number + 1 < last_tile:
                following = numbered_tile(gather, tile_number + 1)
                for_tile = enqueue_source(for_tile, gather, following, source, first_input, channels.inputs)
                for_tile = enqueue_target(for_tile, gather, following, target, first_output, left.rows)

            blocks = quotient(windows_in(tile) + shares.panel_depth - 1, shares.panel_depth)
            for index in range(strips):
                width = padded_width(panel, skips, panel_depth(columns, first_strip + index))
                picks = panel_segments(columns, first_strip + index)
                for block in range(blocks):
                    start = quotient(windows_in(tile) * block, blocks)
                    size = quotient(windows_in(tile) * (block + 1), blocks) - start
                    queue = queue_part(for_tile, index * blocks + block, strips * blocks)
                    own = sums + index * strip_sums
                    if shares.is_picked:
                        _pick_panel(panel, width, staged, windows + start, size, picks)
                        depth = cut_into_segments(segments, skips, start, size)
                        multiply_panel(loops, left, depth, panel, width, own, queue)
                    else:
                        terms = Terms(
                            values, bits, targets + start, staged + segment_offset(picks, 0), windows + start, size
                        )
                        call(loops[quotient(width, lanes_of(own))], terms, left.rows, own, strip, queue)


@range_kernel
def add_up_weights(
    gather: Gather, totals: Pointer, out: Pointer, shares: Shares, columns: Panels, first: int, last: int
) -> None:
    """Add the other parts' totals to the first's, and store those. The range is of (group, band, strip)."""
    strip_sums = strip_cells(shares)
    part_size = gather.channels.groups * shares.bands * columns.number * strip_sums
    for number in range(first, last):
        group, band, index = unravel(number, shares.bands, columns.number)
        sums = aligned(totals) + number * strip_sums
        row = band * shares.band
        for part in range(1, shares.parts):
            for at in range(0, shares.band * shares.strip, lanes_of(sums)):
                store(sums + at, load(sums + at) + load(sums + (part * part_size + at)))
        rows = minimum(gather.channels.outputs - row, shares.band)
        start = panel_start(columns, index)
        stop = panel_start(columns, index + 1)
        _store_strip(gather, out, group, row, rows, Strided(sums, shares.strip, 1), start, stop)
