"""Dense max-pool. Windows are numbered across planes, and a method's type selects the code that searches them.

Each method writes the winners of windows [first, last) from the start of `out`: their values, or their cells
if `buffers` has a second pointer.
"""

from typing import Any, NamedTuple

from ..lang.jit import by_type, inlined
from ..lang.memory import finish_streams, lanes_of, load, prefetch
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, quotient
from ..runs import fill, stream_copy
from ..runtime.launch import range_kernel
from .contenders import Buffers, against_any, against_later, contenders, overall_winner
from .geometry import Geometry
from .separable import Blocking, find_in_two_passes
from .stencil import Stencil, find_by_stencil

WINNERS_AT_ONCE = 2048


class Runs(NamedTuple):
    """Each window is one contiguous run of at least a vector, as in global pooling."""

    length: int
    stride: int


def _find_in_runs(
    x: Pointer, out: Pointer, geometry: Geometry, runs: Runs, buffers: Buffers, first: int, last: int
) -> None:
    lanes, number = lanes_of(x), quotient(first, geometry.windows)
    plane, window = x + number * geometry.cells, first - number * geometry.windows
    for index in range(last - first):
        start, end = window * runs.stride, window * runs.stride + runs.length - lanes
        best = other = contenders(buffers, load(plane + start), start)
        for cell in range(start + lanes, end, lanes):
            prefetch(plane + (cell + 1024))
            best, other = other, against_later(best, contenders(buffers, load(plane + cell), cell))
        best = against_any(against_any(best, other), contenders(buffers, load(plane + end), end))
        out[index] = overall_winner(best)
        window += 1
        if window == geometry.windows:
            plane, window = plane + geometry.cells, 0


_find = by_type(3, {Stencil: find_by_stencil, Runs: _find_in_runs, Blocking: find_in_two_passes})


@range_kernel
def max_pool_dense_forward(
    x: Pointer, out: Pointer, geometry: Geometry, method: Any, buffers: Buffers, first: int, last: int
) -> None:
    _find(x, out + first, geometry, method, buffers, first, last)


@inlined
def _add_at(plane: Pointer, cells: Pointer, gradients: Pointer, count: int) -> None:
    for index in range(count):
        plane[cells[index]] += gradients[index]


@range_kernel
def max_pool_dense_backward(
    dy: Pointer,
    x: Pointer,
    dx: Pointer,
    geometry: Geometry,
    method: Any,
    buffers: Buffers,
    winners: Pointer,
    staged: Pointer,
    streams: bool,
    first: int,
    last: int,
) -> None:
    """The range is of planes, so that overlapping windows always add up in one order.

    If it `streams`, each plane adds up in `staged`, which stays in cache.
    """
    windows, cells = geometry.windows, geometry.cells
    plane, plane_end, sums = first - 1, first * windows, staged
    step = WINNERS_AT_ONCE if windows > WINNERS_AT_ONCE else maximum(quotient(512, windows), 1) * windows
    for start in range(first * windows, last * windows, step):
        stop = minimum(start + step, last * windows)
        _find(x, winners, geometry, method, buffers, start, stop)
        at = start
        while at < stop:
            if at == plane_end:  # cleared just before use, while it will stay in cache
                plane, plane_end = plane + 1, plane_end + windows
                sums = staged if streams else dx + plane * cells
                fill(sums, cells, 0)
            count = minimum(plane_end, stop) - at
            _add_at(sums, winners + (at - start), dy + at, count)
            at += count
            if streams and at == plane_end:
                stream_copy(dx + plane * cells, sums, cells)
    if streams:
        finish_streams()


@range_kernel
def max_pool_indexed_backward(
    dy: Pointer, indices: Pointer, dx: Pointer, geometry: Geometry, first: int, last: int
) -> None:
    for plane in range(first, last):
        target, at = dx + plane * geometry.cells, plane * geometry.windows
        fill(target, geometry.cells, 0)
        _add_at(target, indices + at, dy + at, geometry.windows)
