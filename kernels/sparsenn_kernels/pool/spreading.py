"""The gradient of a dense average pool with channels first.

A window's share is its gradient over its divisor. Each block of an input line is written once: the shares of the
output lines over it are folded into one line of windows, which is then spread across the cells.
"""

from typing import Any

from ..lang.jit import inlined
from ..lang.memory import cast, lanes_of, load_like, prefetch, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import lane_count, maximum, minimum, quotient, shuffle
from ..runs import copy, fill, load_upto, store_upto
from ..runtime.launch import range_kernel
from ..windows import Slide, unravel
from .divisors import Divisors, divisors_along
from .geometry import Geometry, windows_over

BLOCK_CELLS = 2048
_PREFETCH_CELLS = 512
Span = tuple[int, int]  # [first, last)


def margin_for(width: Slide) -> int:
    """How many zeros to keep on each side of the shares, so that vectors can spread them. 0 if they shouldn't."""
    suits_vectors = width.stride <= 2 and width.windows > 1 and width.kernel <= 16 * width.windows
    return width.kernel + 1 if suits_vectors else 0


def workspace_for(width: Slide) -> int:
    """The elements of `shares`, with slack for whole vectors."""
    return min(width.windows, (BLOCK_CELLS + width.kernel) // width.stride + 2) + 2 * margin_for(width) + 64


@inlined
def _fold(
    plane: Pointer, geometry: Geometry, divisors: Divisors, layers: Span, lines: Span, windows: Span, shares: Pointer
) -> None:
    for w in range(windows[0], windows[1], lanes_of(plane)):
        total = cast(shares, splat(plane, 0))
        for d in range(layers[0], layers[1]):
            for h in range(lines[0], lines[1]):
                line = plane + (d * geometry.height.windows + h) * geometry.width.windows
                prefetch(line + (w + _PREFETCH_CELLS))
                total += load_upto(line + w, windows[1] - w) / divisors_along(plane, geometry, divisors, d, h, w)
        store(shares + w, total)


@inlined
def _shares_over(shares: Pointer, width: Slide, column: int, like: Pointer) -> Any:
    """The gradients of a vector of cells that are a stride apart, for a stride of 1 or 2."""
    padded, shift = column + width.before, width.stride - 1
    window, tap, total = padded >> shift, padded & shift, cast(shares, splat(like, 0))
    while tap < width.kernel:
        total += load_like(total, shares + window)
        window, tap = window - 1, tap + width.stride
    return total


@primitive
def _alternated(even: Vector, odd: Vector) -> tuple[Vector, Vector]:
    lanes = lane_count(even)
    order = [lane // 2 + lane % 2 * lanes for lane in range(2 * lanes)]
    return shuffle(even, odd, order[:lanes]), shuffle(even, odd, order[lanes:])


@inlined
def _spread_by_vectors(shares: Pointer, width: Slide, line: Pointer, start: int, stop: int) -> None:
    lanes = lanes_of(line)
    while start < stop:
        prefetch(line + (start + _PREFETCH_CELLS))
        prefetch(line + (start + _PREFETCH_CELLS + lanes))
        gradients = _shares_over(shares, width, start, line)
        if width.stride == 2:
            gradients, more = _alternated(gradients, _shares_over(shares, width, start + 1, line))
            if start + lanes < stop:
                store_upto(line + (start + lanes), more, stop - start - lanes)
        store_upto(line + start, gradients, stop - start)
        start += lanes * width.stride


@inlined
def _spread_by_stretches(shares: Pointer, width: Slide, line: Pointer, start: int, stop: int) -> None:
    """The gradient is constant between one window's start or end and the next."""
    first, last = windows_over(width, start)
    while start < stop:
        ends = first * width.stride - width.before + width.kernel if first < last else stop
        starts = last * width.stride - width.before if last < width.windows else stop
        total, end = cast(shares, 0), minimum(minimum(starts, ends), stop)
        for window in range(first, last):
            total += shares[window]
        prefetch(line + (start + _PREFETCH_CELLS))
        fill(line + start, end - start, total)
        start, first, last = end, first + (end == ends), last + (end == starts)


@range_kernel
def avg_pool_dense_backward(
    dy: Pointer, dx: Pointer, geometry: Geometry, divisors: Divisors, work: Pointer, margin: int, first: int, last: int
) -> None:
    """The range is of blocks of input lines. The sums have the type of `work`."""
    depth, height, width = geometry.depth, geometry.height, geometry.width
    blocks = quotient(width.size + BLOCK_CELLS - 1, BLOCK_CELLS)
    number = quotient(first, blocks)
    line, start = dx + number * width.size, (first - number * blocks) * BLOCK_CELLS
    plane, layer, row = unravel(number, depth.size, height.size)
    previous = (-1, -1)  # the output lines over the input line before, if that is a whole line of the same layer
    shares = work
    fill(work, margin, 0)
    for _ in range(first, last):
        lines, stop = windows_over(height, row), minimum(start + BLOCK_CELLS, width.size)
        is_new = lines[0] != previous[0] or lines[1] != previous[1]
        if is_new:
            windows = windows_over(width, start)[0], windows_over(width, stop - 1)[1]
            shares = work + (margin - windows[0])
            _fold(dy + plane * geometry.windows, geometry, divisors, windows_over(depth, layer), lines, windows, shares)
            if margin:
                fill(shares + windows[1], maximum(margin, lanes_of(work)), 0)
        if margin:  # faster than a copy of the line before, which waits for its stores
            _spread_by_vectors(shares, width, line, start, stop)
        elif is_new:
            _spread_by_stretches(shares, width, line, start, stop)
        else:
            copy(line, line + (0 - width.size), width.size)
        if stop < width.size:
            start = stop
            continue
        line, start, row, previous = line + width.size, 0, row + 1, lines if blocks == 1 else (-1, -1)
        if row == height.size:
            row, layer, previous = 0, layer + 1, (-1, -1)
            if layer == depth.size:
                layer, plane = 0, plane + 1
