"""Finds the winners or the sums of windows that are each one run of cells."""

from typing import NamedTuple

from ..lang.memory import lanes_of, load, load_first, prefetch, splat
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient, sum_of
from .contenders import Buffers, against_any, against_later, contenders, overall_winner
from .geometry import Geometry

_PREFETCH_CELLS = 1024
_VECTORS_PER_SUM = 32  # these partial sums are added in float64


class Runs(NamedTuple):
    """Each window is one contiguous run of at least a vector, as in global pooling."""

    length: int
    stride: int


def find_in_runs(
    x: Pointer, out: Pointer, geometry: Geometry, runs: Runs, buffers: Buffers, first: int, last: int
) -> None:
    lanes, number = lanes_of(x), quotient(first, geometry.windows)
    plane, window = x + number * geometry.cells, first - number * geometry.windows
    for index in range(last - first):
        start, end = window * runs.stride, window * runs.stride + runs.length - lanes
        best = other = contenders(buffers, load(plane + start), start)
        for cell in range(start + lanes, end, lanes):
            prefetch(plane + (cell + _PREFETCH_CELLS))
            best, other = other, against_later(buffers, best, contenders(buffers, load(plane + cell), cell))
        best = against_any(buffers, against_any(buffers, best, other), contenders(buffers, load(plane + end), end))
        out[index] = overall_winner(buffers, best)
        window += 1
        if window == geometry.windows:
            plane, window = plane + geometry.cells, 0


def sum_runs(x: Pointer, out: Pointer, geometry: Geometry, runs: Runs, buffers: Buffers, first: int, last: int) -> None:
    lanes, number = lanes_of(x), quotient(first, geometry.windows)
    plane, window = x + number * geometry.cells, first - number * geometry.windows
    whole = runs.length & -lanes
    for index in range(last - first):
        run, total = plane + window * runs.stride, 0.0
        sums = load_first(run + whole, runs.length - whole)
        for start in range(0, whole, _VECTORS_PER_SUM * lanes):
            for cell in range(start, minimum(start + _VECTORS_PER_SUM * lanes, whole), lanes):
                prefetch(run + (cell + _PREFETCH_CELLS))
                sums += load(run + cell)
            total, sums = total + sum_of(sums), splat(x, 0)
        out[index] = total
        window += 1
        if window == geometry.windows:
            plane, window = plane + geometry.cells, 0
