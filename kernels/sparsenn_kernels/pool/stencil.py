"""Finds the winners or the sums of small windows in one pass, with the window's shape compiled in and unrolled."""

from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from ..lang.jit import Fixed, helper, inlined
from ..lang.memory import int_scratch, lanes_of, load, prefetch, scratch, store, store_first
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import count_up, lane_count, maximum, minimum, quotient, select, shuffle
from .contenders import Buffers, Sums, against_later, combined, neutral
from .geometry import Geometry

MOST_CELLS, WIDEST, LONGEST_STRIDE = 27, 5, 4
_MOST_COPIED = 2560  # what the rows of a window read, for the most lanes that a register can have
_PREFETCH_CELLS = 1024
_SMALL_PLANE = 1024


class Stencil(NamedTuple):
    rows: Fixed  # input lines per window
    taps: Fixed
    stride: Fixed
    # (output lines per plane, rows): the first cell of each input line. Where one would be padding, its
    # nearest real neighbour is repeated, and a repeat never wins.
    line_starts: Any
    size: int  # of the input


def _reach(stencil: Stencil, lanes: int) -> int:
    """How many registers' worth of a line hold a vector of windows. LLVM drops any that go unused."""
    cells: int = (lanes - 1) * stencil.stride.value + stencil.taps.value
    return 1 << ((cells - 1) // lanes).bit_length()


def _window_order(stencil: Stencil, lanes: int, itemsize: int) -> list[int]:
    """Which window each lane works on. x86 shuffles are cheap only within 16 bytes, so where windows allow it,
    they stay in the part of the register that they were loaded to, and only the winners are put in order."""
    stride, part = stencil.stride.value, 16 // itemsize
    if stride != stencil.taps.value or part % stride:
        return list(range(lanes))
    return sorted(range(lanes), key=lambda window: window * stride % lanes // part)


def _without_repeats(rows: list[Vector], starts: Pointer) -> list[Vector]:
    """Zeros for the lines that stand for padding, which are those that start no later than an earlier one."""
    kept, latest = rows[:1], starts[0]
    for row in range(1, len(rows)):
        kept.append(select(starts[row] > latest, rows[row], 0))
        latest = maximum(starts[row], latest)
    return kept


def _compete(buffers: Buffers, stencil: Stencil, lines: list[Pointer], starts: Pointer, column: Any, width: Any) -> Any:
    """`lines` point at the first window's first tap, in `column`. With a `width`, some taps may be padding."""
    stride, lanes, taps = stencil.stride.value, lanes_of(buffers[0]), range(stencil.taps.value)
    rows = [load(line, _reach(stencil, lanes)) for line in lines]
    order = _window_order(stencil, lanes, lines[0].dtype.itemsize)
    if isinstance(buffers, Sums):
        rows = _without_repeats(rows, starts)
    index_type = buffers[-1].dtype if len(buffers) > 1 else np.dtype(np.int32)
    columns = count_up(index_type, lane_count(rows[0])) + column

    def padded(values: Vector) -> Any:
        return values if width is None else select((columns >= 0) & (columns < width), values, neutral(buffers))

    def pick(values: Vector, tap: int) -> Vector:
        return shuffle(values, values, [window * stride + tap for window in order])

    if len(buffers) == 1:  # folding the lines first saves most of the shuffles
        folded = padded(combined(buffers, rows))
        winners = combined(buffers, [pick(folded, tap) for tap in taps])
    else:
        firsts = pick(count_up(index_type, lane_count(rows[0])), 0) + column
        # Padding on the left stands for the first real cell, which must win if every cell is as low.
        cells = [firsts + tap if width is None else maximum(firsts + tap, 0) for tap in taps]
        fields = [
            (pick(values, tap), cells[tap] + starts[row])
            for row, values in enumerate(map(padded, rows))
            for tap in taps
        ]
        winners = reduce(partial(against_later, buffers), fields)[-1]
    return shuffle(winners, winners, [order.index(window) for window in range(lanes)])


@primitive
def _inside(buffers: Buffers, stencil: Stencil, plane: Pointer, starts: Pointer, column: int) -> Any:
    lines = [plane + (starts[row] + column) for row in range(stencil.rows.value)]
    return _compete(buffers, stencil, lines, starts, column, None)


@primitive
def _at_edge(
    buffers: Buffers, stencil: Stencil, base: Pointer, offsets: Pointer, starts: Pointer, column: int, width: int
) -> Any:
    lines = [base + offsets[row] for row in range(stencil.rows.value)]
    return _compete(buffers, stencil, lines, starts, column, width)


@primitive
def _shape(stencil: Stencil, like: Pointer) -> tuple[int, int, int, int]:
    """Rows, taps and stride, and how many cells of a line a vector of windows reads."""
    span = lanes_of(like, _reach(stencil, lanes_of(like)))
    return stencil.rows.value, stencil.taps.value, stencil.stride.value, span


@primitive
def _prefetch_rows(stencil: Stencil, plane: Pointer, starts: Pointer, column: int) -> None:
    for row in range(stencil.rows.value if stencil.stride.value > 1 else 1):
        prefetch(plane + (starts[row] + column + _PREFETCH_CELLS))


@helper
def _copy_rows(
    x: Pointer, size: int, at: int, starts: Pointer, rows: int, span: int, copy: Pointer, offsets: Pointer
) -> None:
    """Whole vectors would read outside the array at its two ends, so there they read a copy."""
    for row in range(rows):
        offsets[row] = row * span
        for cell in range(span):
            copy[row * span + cell] = x[minimum(maximum(at + starts[row] + cell, 0), size - 1)]


@inlined
def _find_in_small_planes(
    x: Pointer, out: Pointer, geometry: Geometry, stencil: Stencil, buffers: Buffers, planes: int
) -> None:
    """Goes down the lines for each vector of columns, since the lines are too short to repay a loop along them.

    Lanes past the end of a line spill into the start of the next, so the columns go from right to left. Whole
    vectors are read around the planes and written after them.
    """
    width, lanes, lines = geometry.width, lanes_of(x), geometry.depth.windows * geometry.height.windows
    rows, stride = _shape(stencil, x)[0], _shape(stencil, x)[2]
    for _ in range(planes):
        for start in range((width.windows - 1) & -lanes, -1, -lanes):
            column, starts, target = start * stride - width.before, stencil.line_starts, out + start
            for _ in range(lines):
                _prefetch_rows(stencil, x, starts, column)
                store(target, _at_edge(buffers, stencil, x + column, starts, starts, column, width.size))
                starts, target = starts + rows, target + width.windows
        x, out = x + geometry.cells, out + geometry.windows


def find_by_stencil(
    x: Pointer, out: Pointer, geometry: Geometry, stencil: Stencil, buffers: Buffers, first: int, last: int
) -> None:
    width, lanes = geometry.width, lanes_of(x)
    rows, taps, stride, span = _shape(stencil, x)
    copy, offsets = scratch(x, _MOST_COPIED), int_scratch(MOST_CELLS)
    plane_lines, line = geometry.depth.windows * geometry.height.windows, quotient(first, width.windows)
    window, plane = first - line * width.windows, quotient(line, plane_lines)
    line, base, written, count = line - plane * plane_lines, plane * geometry.cells, 0, last - first
    # A vector of windows that starts past this column has padding on its right, in a lane that is used.
    is_padded = (width.windows - 1) * stride - width.before + taps > width.size
    last_inside = width.size - taps - (lanes - 1) * stride if is_padded else width.size
    while written < count:
        if line == 0 and window == 0 and geometry.cells <= _SMALL_PLANE and base >= width.before:
            readable = quotient(maximum(stencil.size - span - base, 0), geometry.cells)
            planes = minimum(readable, quotient(maximum(count - written - lanes, 0), geometry.windows))
            _find_in_small_planes(x + base, out + written, geometry, stencil, buffers, planes)
            written, base = written + planes * geometry.windows, base + planes * geometry.cells
        starts, stop = stencil.line_starts + line * rows, minimum(width.windows, window + count - written)
        lowest_column, highest_column = -base, stencil.size - span - base - starts[rows - 1]
        for start in range(window, stop, lanes):
            column = start * stride - width.before
            _prefetch_rows(stencil, x + base, starts, column)
            if 0 <= column <= minimum(last_inside, highest_column):
                winners = _inside(buffers, stencil, x + base, starts, column)
            else:
                source, places = x + (base + column), starts
                if column < lowest_column or column > highest_column:
                    _copy_rows(x, stencil.size, base + column, starts, rows, span, copy, offsets)
                    source, places = copy, offsets
                winners = _at_edge(buffers, stencil, source, places, starts, column, width.size)
            at = written + start - window
            if at + lanes <= count:  # lanes past the end of this line are overwritten by the next
                store(out + at, winners)
            else:
                store_first(out + at, winners, count - at)
        written, window, line = written + stop - window, 0, line + 1
        if line == plane_lines:
            line, base = 0, base + geometry.cells
