"""A gather that follows the entries of a CSR weight, (groups * outputs, inputs * taps).

The vectors lie along the windows. A few registers' worth of windows at a time are unfolded into a panel with a row for
each (input, tap), and an output is the sum of the rows that its entries pick.
"""

from typing import Any, NamedTuple

from ..csr import Csr
from ..lang.jit import helper, merged
from ..lang.memory import lanes_of, load, scratch, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..picked_rows import dot_rows, weighted_sum
from ..products.ahead import MOST_AHEAD, Ahead, fetch, pace
from ..products.epilogue import Epilogue
from ..products.strided import Strided
from ..runs import fill
from ..runtime.launch import range_kernel
from ..tiles import transposed
from ..windows import unravel
from .geometry import Gather, Tile, numbered_tile, tap_offset, taps_of, windows_in
from .tiles import and_source, and_target, deliver, list_windows, load_target, stage_source

PANEL_REGISTERS = 4
_DOTS_AT_ONCE = 256
BAND = 64  # outputs that are finished together


class Unfolding(NamedTuple):
    staged: int
    pitch: int  # a tile's windows, padded to whole panels
    tiles: int
    parts: int  # of the outputs; or for the weight's gradient, of the tiles


def workspace(gather: Gather, unfolding: Unfolding, lanes: int, held_outputs: int) -> tuple[int, int]:
    """Elements and int64s."""
    panel = gather.channels.inputs * taps_of(gather) * PANEL_REGISTERS * lanes
    return unfolding.staged + held_outputs * unfolding.pitch + panel, unfolding.pitch + MOST_AHEAD


@primitive
def _unfold_square(target: Pointer, stride: int, cells: Pointer, starts: Pointer, inputs: Any) -> None:
    """Past the last input the rows are stored first, in its place."""
    lanes = range(lanes_of(cells))
    square = transposed([load(cells + starts[window]) for window in lanes])
    for index in reversed(lanes):
        store(target + minimum(inputs - 1, index) * stride, square[index])


@helper
def _unfold(gather: Gather, staged: Pointer, starts: Pointer, panel: Pointer, width: int) -> None:
    lanes, inputs, taps = lanes_of(panel), gather.channels.inputs, taps_of(gather)
    for tap in range(taps):
        cells = staged + tap_offset(gather, tap)
        for channel in range(0, inputs, lanes):
            for window in range(0, width, lanes):
                target = panel + ((channel * taps + tap) * width + window)
                _unfold_square(target, taps * width, cells + channel, starts + window, inputs - channel)


@helper
def _stage(
    gather: Gather, tile: Tile, source: Pointer, group: int, staged: Pointer, starts: Pointer, pitch: int
) -> None:
    """The spare windows repeat the first."""
    stage_source(gather, tile, source, group * gather.channels.inputs, gather.channels.inputs, staged)
    fill(starts, pitch, 0)
    list_windows(gather, tile, starts)


@merged
def _sum_band(sums: Pointer, weight: Csr, row: int, rows: int, panel: Pointer, ahead: Ahead, registers: int) -> None:
    width, rate = lanes_of(sums, registers), pace(ahead, rows)
    for index in range(rows):
        fetch(ahead, rate, index)
        entry, count = weight.indptr[row + index], weight.indptr[row + index + 1] - weight.indptr[row + index]
        zeros = splat(sums, 0, registers)
        total = weighted_sum(zeros, weight.data + entry, panel, width, weight.indices + entry, count, False)
        store(sums + index * width, total)


@range_kernel
def gather_pruned(
    gather: Gather,
    source: Pointer,
    weight: Csr,
    epilogue: Epilogue,
    target: Pointer,
    unfolding: Unfolding,
    work: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """The range is of (group, tile, part). A tile is one panel, which is as narrow as its windows allow."""
    inputs, outputs, lanes = gather.channels.inputs, gather.channels.outputs, lanes_of(work)
    staged, sums, starts, addresses = work, work + unfolding.staged, tables, tables + unfolding.pitch
    panel, bands = sums + BAND * unfolding.pitch, quotient(outputs + BAND - 1, BAND)
    for number in range(first, last):
        group, index, part = unravel(number, unfolding.tiles, unfolding.parts)
        tile = numbered_tile(gather, index)
        width = lanes if windows_in(tile) <= lanes else 2 * lanes if windows_in(tile) <= 2 * lanes else unfolding.pitch
        if part == 0 or number == first:
            _stage(gather, tile, source, group, staged, starts, unfolding.pitch)
            _unfold(gather, staged, starts, panel, width)
        for band in range(quotient(bands * part, unfolding.parts), quotient(bands * (part + 1), unfolding.parts)):
            row, rows = group * outputs + band * BAND, minimum(outputs - band * BAND, BAND)
            ahead = and_target(Ahead(addresses, 0), gather, tile, target, row, rows)
            if epilogue.has_residual:
                ahead = and_target(ahead, gather, tile, epilogue.residual, row, rows)
            if band + 1 == bands and index + 1 < unfolding.tiles:
                ahead = and_source(ahead, gather, numbered_tile(gather, index + 1), source, group * inputs, inputs)
            if width == lanes:
                _sum_band(sums, weight, row, rows, panel, ahead, 1)
            elif width == 2 * lanes:
                _sum_band(sums, weight, row, rows, panel, ahead, 2)
            else:
                _sum_band(sums, weight, row, rows, panel, ahead, PANEL_REGISTERS)
            deliver(gather, tile, epilogue, target, row, rows, Strided(sums, 1, width), 0)


@range_kernel
def weigh_pruned(
    gather: Gather,
    source: Pointer,
    target: Pointer,
    pattern: Csr,
    totals: Pointer,
    unfolding: Unfolding,
    work: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """Adds the gradient at each entry to float64 `totals`, (parts, entries). The range is of (part, group)."""
    outputs, pitch, width = gather.channels.outputs, unfolding.pitch, lanes_of(work, PANEL_REGISTERS)
    staged, held, starts, dots = work, work + unfolding.staged, tables, scratch(work, _DOTS_AT_ONCE)
    panel = held + outputs * pitch
    for number in range(first, last):
        part = quotient(number, gather.channels.groups)
        group, sums = number - part * gather.channels.groups, totals + part * pattern.indptr[pattern.rows]
        first_tile = quotient(unfolding.tiles * part, unfolding.parts)
        for index in range(first_tile, quotient(unfolding.tiles * (part + 1), unfolding.parts)):
            tile = numbered_tile(gather, index)
            _stage(gather, tile, source, group, staged, starts, pitch)
            load_target(gather, tile, target, group * outputs, outputs, Strided(held, 1, pitch))
            for window in range(0, windows_in(tile), width):
                _unfold(gather, staged, starts + window, panel, width)
                real = minimum(windows_in(tile) - window, width)
                for output in range(outputs):
                    row, gradients = group * outputs + output, held + (output * pitch + window)
                    for entry in range(pattern.indptr[row], pattern.indptr[row + 1], _DOTS_AT_ONCE):
                        count = minimum(pattern.indptr[row + 1] - entry, _DOTS_AT_ONCE)
                        dot_rows(dots, gradients, (panel, width), pattern.indices + entry, count, real)
                        for at in range(count):
                            sums[entry + at] += dots[at]
