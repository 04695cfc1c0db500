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
from ..products.epilogue import Epilogue
from ..products.prefetch import QUEUE_CAPACITY, PrefetchQueue, prefetch_rate, prefetch_step
from ..products.strided import Strided
from ..runs import fill
from ..runtime.launch import range_kernel
from ..tiles import transposed
from ..windows import unravel
from .geometry import Gather, Tile, numbered_tile, tap_offset, taps_of, windows_in
from .tiles import enqueue_source, enqueue_target, finish_tile, list_windows, load_target, stage_source

PANEL_REGISTERS = 4
_DOTS_AT_ONCE = 256
BAND = 64  # outputs that are finished together


class Unfolding(NamedTuple):
    staged: int
    pitch: int  # a tile's windows, padded to whole panels
    tiles: int
    parts: int  # of the outputs; or for the weight's gradient, of the tiles


def workspace(gather: Gather, unfolding: Unfolding, lanes: int, held_outputs: int) -> tuple[int, int]:
    """Return the sizes of the kernels' `work` and `tables`."""
    panel = gather.channels.inputs * taps_of(gather) * PANEL_REGISTERS * lanes
    return unfolding.staged + held_outputs * unfolding.pitch + panel, unfolding.pitch + QUEUE_CAPACITY


@primitive
def _unfold_square(target: Pointer, stride: int, cells: Pointer, starts: Pointer, inputs: Any) -> None:
    """Transpose a square of windows by inputs. Rows past the last input are stored first, in its place."""
    lanes = range(lanes_of(cells))
    square = transposed([load(cells + starts[window]) for window in lanes])
    for index in reversed(lanes):
        store(target + minimum(inputs - 1, index) * stride, square[index])


@helper
def _unfold(gather: Gather, staged: Pointer, starts: Pointer, panel: Pointer, width: int) -> None:
    lanes = lanes_of(panel)
    inputs = gather.channels.inputs
    taps = taps_of(gather)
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
    """Stage a tile and list its windows. The spare windows repeat the first."""
    stage_source(gather, tile, source, group * gather.channels.inputs, gather.channels.inputs, staged)
    fill(starts, pitch, 0)
    list_windows(gather, tile, starts)


@merged
def _sum_band(
    sums: Pointer, weight: Csr, row: int, rows: int, panel: Pointer, queue: PrefetchQueue, registers: int
) -> None:
    width = lanes_of(sums, registers)
    rate = prefetch_rate(queue, rows)
    for index in range(rows):
        prefetch_step(queue, rate, index)
        entry = weight.indptr[row + index]
        count = weight.indptr[row + index + 1] - weight.indptr[row + index]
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
    """Compute jobs [first, last), numbered by (group, tile, part). A tile is one panel, as narrow as it can be."""
    inputs = gather.channels.inputs
    outputs = gather.channels.outputs
    lanes = lanes_of(work)
    staged = work
    sums = work + unfolding.staged
    starts = tables
    addresses = tables + unfolding.pitch
    panel = sums + BAND * unfolding.pitch
    bands = quotient(outputs + BAND - 1, BAND)
    for number in range(first, last):
        group, index, part = unravel(number, unfolding.tiles, unfolding.parts)
        tile = numbered_tile(gather, index)
        width = lanes if windows_in(tile) <= lanes else 2 * lanes if windows_in(tile) <= 2 * lanes else unfolding.pitch
        if part == 0 or number == first:
            _stage(gather, tile, source, group, staged, starts, unfolding.pitch)
            _unfold(gather, staged, starts, panel, width)
        for band in range(quotient(bands * part, unfolding.parts), quotient(bands * (part + 1), unfolding.parts)):
            row = group * outputs + band * BAND
            rows = minimum(outputs - band * BAND, BAND)
            queue = enqueue_target(PrefetchQueue(addresses, 0), gather, tile, target, row, rows)
            if epilogue.has_residual:
                queue = enqueue_target(queue, gather, tile, epilogue.residual, row, rows)
            if band + 1 == bands and index + 1 < unfolding.tiles:
                queue = enqueue_source(queue, gather, numbered_tile(gather, index + 1), source, group * inputs, inputs)
            if width == lanes:
                _sum_band(sums, weight, row, rows, panel, queue, 1)
            elif width == 2 * lanes:
                _sum_band(sums, weight, row, rows, panel, queue, 2)
            else:
                _sum_band(sums, weight, row, rows, panel, queue, PANEL_REGISTERS)
            finish_tile(gather, tile, epilogue, target, row, rows, Strided(sums, 1, width), 0)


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
    """Add the gradient at each entry to float64 `totals`, (parts, entries). The range is of (part, group)."""
    outputs = gather.channels.outputs
    pitch = unfolding.pitch
    width = lanes_of(work, PANEL_REGISTERS)
    staged = work
    held = work + unfolding.staged
    starts = tables
    dots = scratch(work, _DOTS_AT_ONCE)
    panel = held + outputs * pitch
    for number in range(first, last):
        part = quotient(number, gather.channels.groups)
        group = number - part * gather.channels.groups
        sums = totals + part * pattern.indptr[pattern.rows]
        first_tile = quotient(unfolding.tiles * part, unfolding.parts)
        for index in range(first_tile, quotient(unfolding.tiles * (part + 1), unfolding.parts)):
            tile = numbered_tile(gather, index)
            _stage(gather, tile, source, group, staged, starts, pitch)
            load_target(gather, tile, target, group * outputs, outputs, Strided(held, 1, pitch))
            for window in range(0, windows_in(tile), width):
                _unfold(gather, staged, starts + window, panel, width)
                real = minimum(windows_in(tile) - window, width)
                for output in range(outputs):
                    row = group * outputs + output
                    gradients = held + (output * pitch + window)
                    for entry in range(pattern.indptr[row], pattern.indptr[row + 1], _DOTS_AT_ONCE):
                        count = minimum(pattern.indptr[row + 1] - entry, _DOTS_AT_ONCE)
                        dot_rows(dots, gradients, (panel, width), pattern.indices + entry, count, real)
                        for at in range(count):
                            sums[entry + at] += dots[at]
