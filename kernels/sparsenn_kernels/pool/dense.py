"""Dense pooling with channels first. Windows are numbered across planes, and a method's type selects its code.

Each method writes windows [first, last) from the start of `out`: the winners' values, or their cells if `buffers`
has a second pointer, or the windows' sums.
"""

from typing import Any

from ..lang.jit import by_type, inlined
from ..lang.memory import finish_streams, scratch
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, quotient
from ..runs import fill, stream_copy
from ..runtime.launch import range_kernel
from .contenders import Buffers, Sums
from .contiguous import Runs, find_in_runs, sum_runs
from .divisors import Divisors, divide_sums
from .geometry import Geometry
from .separable import Blocking, find_in_two_passes
from .stencil import Stencil, find_by_stencil

_WINNERS_AT_ONCE = 2048
_SUMS_AT_ONCE = 4096  # divided while they are still in cache

_find = by_type(3, {Stencil: find_by_stencil, Runs: find_in_runs, Blocking: find_in_two_passes})
_sum = by_type(3, {Stencil: find_by_stencil, Runs: sum_runs, Blocking: find_in_two_passes})


@range_kernel
def max_pool_dense_forward(
    x: Pointer, outs: Buffers, geometry: Geometry, method: Any, buffers: Buffers, skipped: int, first: int, last: int
) -> None:
    """`outs` holds only the maxima. They and the range start after `skipped` windows."""
    _find(x, outs[0] + first, geometry, method, buffers, skipped + first, skipped + last)


@range_kernel
def max_pool_dense_indexed_forward(
    x: Pointer, outs: Buffers, geometry: Geometry, method: Any, buffers: Buffers, skipped: int, first: int, last: int
) -> None:
    """Likewise for the maxima and their indices. The maxima are looked up while their cells are still in cache."""
    (y, indices), plane = outs, quotient(skipped + first, geometry.windows)
    for start in range(first, last, _WINNERS_AT_ONCE):
        stop = minimum(start + _WINNERS_AT_ONCE, last)
        _find(x, indices + start, geometry, method, buffers, skipped + start, skipped + stop)
        while start < stop:
            plane_end = (plane + 1) * geometry.windows - skipped
            for window in range(start, minimum(plane_end, stop)):
                y[window] = x[plane * geometry.cells + indices[window]]
            start, plane = minimum(plane_end, stop), plane + (plane_end <= stop)


@range_kernel
def avg_pool_dense_forward(
    x: Pointer, y: Pointer, geometry: Geometry, method: Any, buffer: Pointer, divisors: Divisors, first: int, last: int
) -> None:
    for start in range(first, last, _SUMS_AT_ONCE):
        stop = minimum(start + _SUMS_AT_ONCE, last)
        _sum(x, y + start, geometry, method, Sums(buffer), start, stop)
        divide_sums(y, geometry, divisors, start, stop)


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
    staged: Pointer,
    streams: bool,
    first: int,
    last: int,
) -> None:
    """The range is of planes, so that overlapping windows always add up in one order.

    If it `streams`, each plane adds up in `staged`, which stays in cache.
    """
    windows, cells, winners = geometry.windows, geometry.cells, scratch(buffers[1], _WINNERS_AT_ONCE)
    plane, plane_end, sums = first - 1, first * windows, staged
    step = _WINNERS_AT_ONCE if windows > _WINNERS_AT_ONCE else maximum(quotient(512, windows), 1) * windows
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
