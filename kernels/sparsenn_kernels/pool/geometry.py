"""Which cells a window holds, which windows hold a cell, and which cell wins.

A plane is one channel of one sample. Cells and windows are numbered in row-major order within it.
"""

from typing import Any, NamedTuple

from ..lang.jit import helper, inlined
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, quotient
from ..runtime.kernel import kernel
from ..windows import Slide


class Geometry(NamedTuple):
    """Every window holds at least one cell."""

    depth: Slide
    height: Slide
    width: Slide
    cells: int  # per plane
    windows: int  # per plane
    overlap: int  # no cell lies in more windows than this
    fewest_cells: int  # no window holds fewer cells than this


@primitive
def beats(challenger: Any, holder: Any) -> Any:
    """Whether a later cell takes a window from an earlier one. NaN wins, and the first NaN stays."""
    return ~(challenger <= holder) & (holder == holder)


@inlined
def cells_along(slide: Slide, window: int) -> tuple[int, int]:
    """The coordinate of a window's first cell, and its number of cells. Padding isn't counted."""
    first, count = window * slide.stride - slide.before, slide.kernel
    if first < 0:
        skipped = -first if slide.dilation == 1 else quotient(slide.dilation - 1 - first, slide.dilation)
        first, count = first + skipped * slide.dilation, count - skipped
    if first + (count - 1) * slide.dilation >= slide.size:
        room = slide.size - 1 - first
        count = (room if slide.dilation == 1 else quotient(room, slide.dilation)) + 1
    return first, count


@inlined
def unravel(index: int, middle: int, inner: int) -> tuple[int, int, int]:
    line = quotient(index, inner)
    outer = 0 if line < middle else quotient(line, middle)
    return outer, line - outer * middle, index - line * inner


@helper
def window_box(geometry: Geometry, window: int) -> tuple[int, int, int, int]:
    """A window's first cell, and its number of cells along each axis."""
    layer, line, column = unravel(window, geometry.height.windows, geometry.width.windows)
    layer, layers = cells_along(geometry.depth, layer)
    line, lines = cells_along(geometry.height, line)
    column, columns = cells_along(geometry.width, column)
    return (layer * geometry.height.size + line) * geometry.width.size + column, layers, lines, columns


@inlined
def cell_steps(geometry: Geometry) -> tuple[int, int, int]:
    """The distance between a window's neighbouring cells along each axis."""
    line = geometry.width.size
    layer = line * geometry.height.size
    return layer * geometry.depth.dilation, line * geometry.height.dilation, geometry.width.dilation


@inlined
def _strides_in(slide: Slide, distance: int) -> int:
    return distance >> (slide.stride - 1) if slide.stride <= 2 else quotient(distance, slide.stride)


@inlined
def _windows_over(slide: Slide, coordinate: int) -> tuple[int, int]:
    """The windows whose extent covers a coordinate. A dilated one may still step over it."""
    padded = coordinate + slide.before
    past_first = maximum(padded - (slide.kernel - 1) * slide.dilation, 0)
    return _strides_in(slide, past_first + slide.stride - 1), minimum(_strides_in(slide, padded) + 1, slide.windows)


@inlined
def _lands_on(slide: Slide, window: int, coordinate: int) -> bool:
    return slide.dilation == 1 or (coordinate + slide.before - window * slide.stride) % slide.dilation == 0


@inlined
def list_windows(geometry: Geometry, cell: int, base: int, out: Pointer) -> int:
    """Writes `base` plus each window that holds a cell, and returns how many do."""
    depth, height, width = geometry.depth, geometry.height, geometry.width
    layer, line, column = unravel(cell, height.size, width.size)
    first_d, last_d = _windows_over(depth, layer)
    first_h, last_h = _windows_over(height, line)
    first_w, last_w = _windows_over(width, column)
    count = 0
    for d in range(first_d, last_d):
        for h in range(first_h, last_h):
            if _lands_on(depth, d, layer) and _lands_on(height, h, line):
                for w in range(first_w, last_w):
                    if _lands_on(width, w, column):
                        out[count] = base + (d * height.windows + h) * width.windows + w
                        count += 1
    return count


@kernel
def tabulate_windows(geometry: Geometry, table: Pointer) -> None:
    """Fills row `cell` of a (cells, overlap) table with that cell's windows, leaving the rest alone."""
    for cell in range(geometry.cells):
        list_windows(geometry, cell, 0, table + cell * geometry.overlap)


@kernel
def tabulate_line_starts(geometry: Geometry, table: Pointer) -> None:
    """For each output line, the first cell of each of its input lines, with real ones repeated for padding."""
    depth, height = geometry.depth, geometry.height
    for d in range(depth.windows):
        layer, layers = cells_along(depth, d)
        for h in range(height.windows):
            line, lines = cells_along(height, h)
            for i in range(depth.kernel):
                for j in range(height.kernel):
                    at_depth = layer + minimum(i, layers - 1) * depth.dilation
                    table[0] = (
                        at_depth * height.size + line + minimum(j, lines - 1) * height.dilation
                    ) * geometry.width.size
                    table += 1


@kernel
def tabulate_first_cells(geometry: Geometry, table: Pointer) -> None:
    for window in range(geometry.windows):
        table[window] = window_box(geometry, window)[0]


@kernel
def find_misplaced_index(indices: Pointer, geometry: Geometry, first_plane: int, last_plane: int) -> int:
    """Where the first line starts that has an index which is not a cell of its own window, or -1."""
    depth, height, width = geometry.depth, geometry.height, geometry.width
    layer_step, line_step, _ = cell_steps(geometry)
    extent = (width.kernel - 1) * width.dilation
    position = first_plane * geometry.windows
    for _ in range(first_plane, last_plane):
        for d in range(depth.windows):
            layer, layers = cells_along(depth, d)
            for h in range(height.windows):
                line, lines = cells_along(height, h)
                given, placed = indices + position, 0
                for i in range(layers):
                    for j in range(lines):
                        start = (layer * height.size + line) * width.size + i * layer_step + j * line_step
                        for w in range(width.windows):
                            column = minimum(maximum(given[w], -1), geometry.cells) - start
                            offset = column - (w * width.stride - width.before)
                            inside = (column >= 0) & (column < width.size) & (offset >= 0) & (offset <= extent)
                            placed += inside and (width.dilation == 1 or offset % width.dilation == 0)
                if placed != width.windows:
                    return position
                position += width.windows
    return -1
