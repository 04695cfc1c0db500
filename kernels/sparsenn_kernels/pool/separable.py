"""Finds the winners or the sums of any windows, in two passes over a block of output lines that stays in cache.

The first folds each window's input lines into one padded line, with plain contiguous vectors. The second
slides along that line. A k × k window costs 2k steps, not k², and only the second pass needs shuffles.
"""

from typing import NamedTuple

from ..lang.jit import helper, inlined
from ..lang.memory import lanes_of, load, load_first, prefetch, splat, store, store_first
from ..lang.target import vector_bytes
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, quotient
from ..windows import unravel
from .contenders import (
    Buffers,
    Contenders,
    against_any,
    against_later,
    contenders,
    neutral,
    padding,
    put,
    take,
    take_alternate,
    take_strided,
)
from .geometry import Geometry, cells_along, site_steps

_BLOCK_CELLS = 2048
_PREFETCH_CELLS = 512


class Blocking(NamedTuple):
    lines: int  # output lines per block
    windows: int  # windows per line per block
    pitch: int  # elements per folded line, with slack for whole vectors
    workspace: int  # elements per buffer


def choose_blocking(geometry: Geometry, itemsize: int) -> Blocking:
    width, lanes = geometry.width, vector_bytes() // itemsize
    windows = min(width.windows, max(1, _BLOCK_CELLS // width.stride))
    span = (windows - 1) * width.stride + (width.kernel - 1) * width.dilation + 1
    pitch = -(-span // lanes) * lanes + lanes
    lines = max(1, _BLOCK_CELLS // pitch)
    return Blocking(lines, windows, pitch, lines * pitch + 2 * lanes + 64)


@inlined
def _fold_lines(
    plane: Pointer, cell: int, count: int, box: tuple[int, int, int, int], buffers: Buffers, at: int
) -> None:
    """Folds `count` columns of a (layers, lines) box of input lines, whose first cell is `cell`."""
    layers, layer_step, lines, line_step = box
    lanes, least = lanes_of(plane), neutral(buffers)
    for column in range(0, count, lanes):
        # A last, partial vector overlaps the one before it. Only a line shorter than a vector is masked.
        column = maximum(minimum(column, count - lanes), 0)
        best = contenders(buffers, splat(plane, least), 0)
        for layer in range(layers):
            for line in range(lines):
                here = cell + column + layer * layer_step + line * line_step
                prefetch(plane + (here + _PREFETCH_CELLS))
                values = load(plane + here) if count >= lanes else load_first(plane + here, count, least)
                field = contenders(buffers, values, here)
                best = field if layer == 0 and line == 0 else against_later(buffers, best, field)
        put(buffers, at + column, best)


@inlined
def _pad(buffers: Buffers, start: int, stop: int) -> None:
    for at in range(start, stop, lanes_of(buffers[0])):
        put(buffers, at, padding(buffers))


@inlined
def _take_windows(buffers: Buffers, at: int, stride: int, count: int) -> Contenders:
    if stride == 1:
        return take(buffers, at)
    return take_alternate(buffers, at) if stride == 2 else take_strided(buffers, at, stride, count)


@inlined
def _slide(buffers: Buffers, block: Blocking, taps: int, stride: int, dilation: int, out: Pointer) -> None:
    lanes, count = lanes_of(buffers[0]), block.windows
    for line in range(block.lines):
        for window in range(0, count, lanes):
            window = maximum(minimum(window, count - lanes), 0)
            at = line * block.pitch + window * stride
            best = _take_windows(buffers, at, stride, count)
            for tap in range(1, taps):
                best = against_any(buffers, best, _take_windows(buffers, at + tap * dilation, stride, count))
            if count >= lanes:
                store(out + (line * count + window), best[-1])
            else:
                store_first(out + line * count, best[-1], count)


@helper
def _fold_block(
    x: Pointer, geometry: Geometry, buffers: Buffers, block: Blocking, first_line: int, first_window: int
) -> None:
    depth, height, width = geometry.depth, geometry.height, geometry.width
    layer_step, line_step, _ = site_steps(geometry)
    start = first_window * width.stride - width.before
    span = (block.windows - 1) * width.stride + (width.kernel - 1) * width.dilation + 1
    left = maximum(-start, 0)
    count = minimum(start + span, width.size) - (start + left)
    plane, d, h = unravel(first_line, depth.windows, height.windows)
    layer, layers = cells_along(depth, d)
    for index in range(block.lines):
        line, lines = cells_along(height, h)
        source, cell = x + plane * geometry.cells, (layer * height.size + line) * width.size + start + left
        at = index * block.pitch
        _pad(buffers, at, at + left)
        if layers == 1 and count >= lanes_of(x):  # known conditions simplify the commonest loop
            _fold_lines(source, cell, count, (1, 0, lines, line_step), buffers, at + left)
        else:
            _fold_lines(source, cell, count, (layers, layer_step, lines, line_step), buffers, at + left)
        _pad(buffers, at + left + count, at + span)
        h += 1
        if h == height.windows:
            h, d = 0, d + 1
            if d == depth.windows:
                d, plane = 0, plane + 1
            layer, layers = cells_along(depth, d)


def find_in_two_passes(
    x: Pointer, out: Pointer, geometry: Geometry, blocking: Blocking, buffers: Buffers, first: int, last: int
) -> None:
    width, at = geometry.width, first
    while at < last:
        line = quotient(at, width.windows)
        window = at - line * width.windows
        count = minimum(minimum(width.windows - window, blocking.windows), last - at)
        lines = minimum(quotient(last - at, count), blocking.lines) if count == width.windows else 1
        block = Blocking(lines, count, blocking.pitch, blocking.workspace)
        _fold_block(x, geometry, buffers, block, line, window)
        if width.stride == 1:
            _slide(buffers, block, width.kernel, 1, width.dilation, out + (at - first))
        else:
            _slide(buffers, block, width.kernel, width.stride, width.dilation, out + (at - first))
        at += lines * count
