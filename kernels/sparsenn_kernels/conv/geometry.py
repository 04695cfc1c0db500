"""A gather: `target[window, output] = sum over taps and inputs of source[cell(window, tap), input] * weight`.

Convolution is one gather from `x` to `y`. Its `dx` is one from `dy` for each phase of the stride, with the taps that
reach that phase, reversed. All arrays are read by their own steps, in elements, so no layout needs a whole copy.
"""

from typing import NamedTuple

from ..lang.jit import helper, inlined
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..products.strided import Strided
from ..windows import unravel


class Track(NamedTuple):
    """One axis. Tap `t` of window `w` reads cell `w * stride - before + t * dilation`, or padding."""

    size: int
    windows: int
    taps: int
    stride: int
    before: int
    dilation: int
    source_step: int
    target_step: int
    weight_step: int
    tile: int = 1  # the windows of a tile along this axis
    by_tap: bool = False  # a tile is staged as a run of cells for each tap, where that is fewer than all it spans
    pitch: int = 0  # between staged cells


class Channels(NamedTuple):
    groups: int
    inputs: int  # in each group
    outputs: int
    source_step: int
    target_step: int
    group_step: int  # these three are the weight's
    input_step: int
    output_step: int


class Gather(NamedTuple):
    """The geometry of one product. A linear layer has a single tap, and its rows lie along the width."""

    batch: Track
    depth: Track
    height: Track
    width: Track
    channels: Channels
    target_start: int
    weight_start: int


class Tile(NamedTuple):
    """A box of windows: its first along each axis, and how many."""

    image: int
    layer: int
    line: int
    column: int
    images: int
    layers: int
    lines: int
    columns: int


@inlined
def tiles_along(track: Track) -> int:
    return (track.windows + track.tile - 1) // track.tile


@inlined
def window_pitch(track: Track) -> int:
    """Return the distance between neighbouring windows in a staged tile."""
    return track.pitch if track.by_tap else track.pitch * track.stride


@inlined
def tap_pitch(track: Track) -> int:
    """Return the distance between neighbouring taps in a staged tile."""
    return track.pitch * (track.tile if track.by_tap else track.dilation)


@inlined
def staged_cells(track: Track, windows: int) -> int:
    """Return how many cells along this axis are staged for so many windows."""
    if track.by_tap:
        return (track.taps - 1) * track.tile + windows
    return (windows - 1) * track.stride + (track.taps - 1) * track.dilation + 1


@inlined
def _cut(track: Track, number: int) -> tuple[int, int, int]:
    """Split a tile's number into its number among the outer axes, and its first window and windows along this one."""
    outer = quotient(number, tiles_along(track))
    first = (number - outer * tiles_along(track)) * track.tile
    return outer, first, minimum(track.windows - first, track.tile)


@helper
def numbered_tile(gather: Gather, number: int) -> Tile:
    number, column, columns = _cut(gather.width, number)
    number, line, lines = _cut(gather.height, number)
    number, layer, layers = _cut(gather.depth, number)
    _, image, images = _cut(gather.batch, number)
    return Tile(image, layer, line, column, images, layers, lines, columns)


@inlined
def windows_in(tile: Tile) -> int:
    return tile.images * tile.layers * tile.lines * tile.columns


@inlined
def lines_per_run(gather: Gather, tile: Tile) -> int:
    """Return how many of the tile's lines follow each other evenly in the target."""
    return tile.lines if gather.height.target_step == tile.columns * gather.width.target_step else 1


@helper
def target_offset(gather: Gather, tile: Tile, channel: int, number: int) -> int:
    """Return where one of the tile's lines starts in the target."""
    image, layer, line = unravel(number, tile.layers, tile.lines)
    start = gather.target_start + channel * gather.channels.target_step + tile.column * gather.width.target_step
    start += (tile.image + image) * gather.batch.target_step + (tile.layer + layer) * gather.depth.target_step
    return start + (tile.line + line) * gather.height.target_step


@inlined
def target_line(gather: Gather, tile: Tile, target: Pointer, channel: int, number: int) -> Strided:
    """Return the target as a (windows, channels) matrix, from the start of one of the tile's lines."""
    start = target + target_offset(gather, tile, channel, number)
    return Strided(start, gather.width.target_step, gather.channels.target_step)


@inlined
def taps_of(gather: Gather) -> int:
    return gather.depth.taps * gather.height.taps * gather.width.taps


@helper
def tap_weights(gather: Gather, weight: Pointer, group: int, tap: int) -> Strided:
    """Return one tap's (inputs, outputs) matrix of an unpacked weight. Taps are numbered in row-major order."""
    layer, line, column = unravel(tap, gather.height.taps, gather.width.taps)
    start = gather.weight_start + group * gather.channels.group_step + column * gather.width.weight_step
    start += layer * gather.depth.weight_step + line * gather.height.weight_step
    return Strided(weight + start, gather.channels.input_step, gather.channels.output_step)


@inlined
def tap_offset(gather: Gather, tap: int) -> int:
    """Return the distance in a staged tile from a window's start to one of its taps."""
    layer, line, column = unravel(tap, gather.height.taps, gather.width.taps)
    return layer * tap_pitch(gather.depth) + line * tap_pitch(gather.height) + column * tap_pitch(gather.width)
