"""Max-pool's indices, which are sites within a plane: checking them, and following them."""

from typing import Any, NamedTuple

from ..csr import Csr
from ..lang.jit import by_type, inlined
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, quotient, unpredictable
from ..runs import fill, lower_bound
from ..runtime.kernel import kernel
from ..runtime.launch import range_kernel
from ..windows import Slide
from .geometry import (
    Geometry,
    beats,
    box_of_sites,
    cell_steps,
    cells_along,
    next_line,
    next_place,
    place_of,
    site_and_channel,
    site_steps,
    start_walk,
    walk_on,
    window_box,
)


class Indexed(NamedTuple):
    """The winners are known."""

    indices: Any


class Searched(NamedTuple):
    """The winners are to be found in a dense array."""

    x: Any
    kinds: Any = ()  # for vectors of channels: arrays of the types in which to compare values and count sites


@kernel
def tabulate_first_sites(geometry: Geometry, table: Pointer) -> None:
    """The indices of a plane of zeros."""
    place = place_of(geometry, 0)
    for window in range(0, geometry.windows, geometry.channels):
        fill(table + window, geometry.channels, box_of_sites(geometry, place[1], place[2], place[3])[0])
        place = next_place(geometry, place)


@inlined
def _is_placed(index: int, line_start: int, width: Slide, w: int) -> bool:
    """Whether an index lies on this input line, and within window `w` along it."""
    column = minimum(maximum(index, line_start - 1) - line_start, width.size)
    offset = column - (w * width.stride - width.before)
    inside = (column >= 0) & (column < width.size) & (offset >= 0) & (offset <= (width.kernel - 1) * width.dilation)
    return inside and (width.dilation == 1 or offset % width.dilation == 0)


@range_kernel
def find_misplaced_indices(indices: Pointer, geometry: Geometry, found: Pointer, first: int, last: int) -> None:
    """Sets `found[0]` to some output line in the range with an index that is not in its own window, if any."""
    height, width, channels = geometry.height, geometry.width, geometry.channels
    layer_step, line_step, _ = site_steps(geometry)
    place = place_of(geometry, first * width.windows)
    for number in range(first, last):
        (layer, layers), (line, lines) = cells_along(geometry.depth, place[1]), cells_along(height, place[2])
        given, placed = indices + number * width.windows * channels, 0
        for i in range(layers):
            for j in range(lines):
                start = (layer * height.size + line) * width.size + i * layer_step + j * line_step
                if channels == 1:  # the innermost loop is the one that vectorises
                    for w in range(width.windows):
                        placed += _is_placed(given[w], start, width, w)
                else:
                    for w in range(width.windows):
                        for channel in range(channels):
                            placed += _is_placed(given[w * channels + channel], start, width, w)
        if placed != width.windows * channels:
            found[0] = number
            return
        place = next_line(geometry, place)


@kernel
def add_at_indices(dy: Pointer, indices: Pointer, sums: Pointer, geometry: Geometry, first: int, last: int) -> None:
    """Adds the gradients of windows [first, last), which are whole sites. `indices` starts with the first."""
    channels = geometry.channels
    for plane in range(quotient(first, geometry.windows), quotient(last - 1, geometry.windows) + 1):
        target, channel = sums + plane * geometry.cells, 0
        for window in range(maximum(plane * geometry.windows, first), minimum((plane + 1) * geometry.windows, last)):
            target[indices[window - first] * channels + channel] += dy[window]
            channel = channel + 1 if channel + 1 < channels else 0


def _winner_searched(source: Searched, geometry: Geometry, plane: int, window: int) -> int:
    values, box, steps = source.x + plane * geometry.cells, window_box(geometry, window), cell_steps(geometry)
    (walk, end), winner, best = start_walk(box, steps), box[0], values[box[0]]
    while walk[0] < end:
        value = values[walk[0]]
        wins = beats(value, best)
        winner, best = unpredictable(wins, walk[0], winner), unpredictable(wins, value, best)
        walk = walk_on(walk, box, steps)
    return winner


def _winner_indexed(source: Indexed, geometry: Geometry, plane: int, window: int) -> int:
    site: int = source.indices[plane * geometry.windows + window]
    return site * geometry.channels + site_and_channel(geometry, window)[1]


_winner = by_type(0, {Searched: _winner_searched, Indexed: _winner_indexed})


@range_kernel
def locate_winners(dy: Csr, source: Any, geometry: Geometry, positions: Pointer, first: int, last: int) -> None:
    """For entries [first, last) of `dy`, the position of the window's winner in the whole tensor."""
    row = lower_bound(dy.indptr, 0, dy.rows, first + 1) - 1
    for entry in range(first, last):
        while dy.indptr[row + 1] <= entry:
            row += 1
        window = row * dy.columns + dy.indices[entry]
        plane = quotient(window, geometry.windows)
        positions[entry] = plane * geometry.cells + _winner(source, geometry, plane, window - plane * geometry.windows)
