"""Which cells a window holds, which windows hold a cell, and which cell wins.

A plane is what pools apart from the rest: one channel of one sample, or with channels last, a whole sample. A site
is a place along the pooled axes, and has a cell or a window for each of the plane's channels. Cells, windows and
sites are numbered in row-major order within a plane.
"""

from typing import Any, NamedTuple

from ..lang.jit import helper, inlined
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, quotient, select
from ..windows import Slide, unravel

Box = tuple[int, int, int, int]  # a window's first site or cell, and how many it holds along each axis
Steps = tuple[int, ...]  # between a window's neighbouring sites or cells, along each axis
Walk = tuple[int, int, int]  # a site or cell in a window, and the lines and columns left from there
Place = tuple[int, int, int, int]  # a plane, and a window along each axis


class Geometry(NamedTuple):
    """Every window holds at least one cell."""

    depth: Slide
    height: Slide
    width: Slide
    channels: int  # per plane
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
def site_and_channel(geometry: Geometry, index: int) -> tuple[int, int]:
    site = index if geometry.channels == 1 else quotient(index, geometry.channels)
    return site, index - site * geometry.channels


@inlined
def place_of(geometry: Geometry, site: int) -> Place:
    """Where a site of the result lies, counting across planes."""
    layer, h, w = unravel(site, geometry.height.windows, geometry.width.windows)
    plane = quotient(layer, geometry.depth.windows)
    return plane, layer - plane * geometry.depth.windows, h, w


@primitive
def next_line(geometry: Geometry, place: Place) -> Place:
    plane, d, h, _ = place
    ends_layer = h + 1 == geometry.height.windows
    ends_plane = ends_layer & (d + 1 == geometry.depth.windows)
    return plane + ends_plane, select(ends_plane, 0, d + ends_layer), select(ends_layer, 0, h + 1), 0


@inlined
def next_place(geometry: Geometry, place: Place) -> Place:
    plane, d, h, w = place
    return (plane, d, h, w + 1) if w + 1 < geometry.width.windows else next_line(geometry, place)


@inlined
def box_of_sites(geometry: Geometry, d: int, h: int, w: int) -> Box:
    layer, layers = cells_along(geometry.depth, d)
    line, lines = cells_along(geometry.height, h)
    column, columns = cells_along(geometry.width, w)
    return (layer * geometry.height.size + line) * geometry.width.size + column, layers, lines, columns


@helper
def window_box(geometry: Geometry, window: int) -> Box:
    """The cells of one window."""
    site, channel = site_and_channel(geometry, window)
    d, h, w = unravel(site, geometry.height.windows, geometry.width.windows)
    first, layers, lines, columns = box_of_sites(geometry, d, h, w)
    return first * geometry.channels + channel, layers, lines, columns


@primitive
def site_steps(geometry: Geometry) -> Steps:
    # A dilation beyond the axis is never applied, and could overflow.
    layers, lines, columns = (minimum(slide.dilation, slide.size) for slide in geometry[:3])
    return layers * geometry.height.size * geometry.width.size, lines * geometry.width.size, columns


@primitive
def cell_steps(geometry: Geometry) -> Steps:
    return tuple(step * geometry.channels for step in site_steps(geometry))


@primitive
def start_walk(box: Box, steps: Steps) -> tuple[Walk, int]:
    """A walk in row-major order, which goes on while its position is below the end that comes with it.

    LLVM would unroll three counted loops, which costs more than it saves in windows of usual sizes.
    """
    last = sum(((count - 1) * step for count, step in zip(box[1:], steps, strict=True)), box[0])
    return (box[0], box[2], box[3]), last + 1


@inlined
def walk_on(walk: Walk, box: Box, steps: Steps) -> Walk:
    position, lines_left, columns_left = walk
    if columns_left > 1:
        return position + steps[2], lines_left, columns_left - 1
    line_start = position - (box[3] - 1) * steps[2]
    if lines_left > 1:
        return line_start + steps[1], lines_left - 1, box[3]
    return line_start - (box[2] - 1) * steps[1] + steps[0], box[2], box[3]


@inlined
def _strides_in(slide: Slide, distance: int) -> int:
    return distance >> (slide.stride - 1) if slide.stride <= 2 else quotient(distance, slide.stride)


@inlined
def windows_over(slide: Slide, coordinate: int) -> tuple[int, int]:
    """The windows [first, last) whose extent covers a coordinate. A dilated one may still step over it."""
    padded = coordinate + slide.before
    past_first = maximum(padded - (slide.kernel - 1) * slide.dilation, 0)
    last = minimum(_strides_in(slide, padded) + 1, slide.windows)
    return minimum(_strides_in(slide, past_first + slide.stride - 1), last), last


@inlined
def _to_next_tap(slide: Slide, window: int, coordinate: int) -> int:
    """0 if a window over a coordinate lands on it, or else how many windows later one might."""
    if slide.dilation == 1:
        return 0
    offset = coordinate + slide.before - window * slide.stride
    missed_by = offset - quotient(offset, slide.dilation) * slide.dilation
    windows: int = quotient(missed_by + slide.stride - 1, slide.stride)
    return windows


@helper
def list_windows(geometry: Geometry, cell: int, base: int, out: Pointer) -> int:
    """Writes `base` plus each window that holds a cell, and returns how many do."""
    depth, height, width = geometry.depth, geometry.height, geometry.width
    site, channel = site_and_channel(geometry, cell)
    layer, line, column = unravel(site, height.size, width.size)
    d, last_d = windows_over(depth, layer)
    first_h, last_h = windows_over(height, line)
    first_w, last_w = windows_over(width, column)
    count = 0
    while d < last_d:
        skip_d, h = _to_next_tap(depth, d, layer), first_h
        while skip_d == 0 and h < last_h:
            skip_h, w = _to_next_tap(height, h, line), first_w
            while skip_h == 0 and w < last_w:
                skip_w = _to_next_tap(width, w, column)
                if skip_w == 0:
                    out[count] = base + ((d * height.windows + h) * width.windows + w) * geometry.channels + channel
                    count += 1
                w += maximum(skip_w, 1)
            h += maximum(skip_h, 1)
        d += maximum(skip_d, 1)
    return count
