"""Products with the rows of a dense table that a list of indices picks.

A table is (pointer, row stride), and its rows are `width` contiguous elements.
"""

from typing import Any

from .lang.floats import load_first_floats, load_floats, widened
from .lang.jit import helper, inlined
from .lang.memory import CACHE_LINE, lanes_of, load, load_first, load_like, prefetch, splat, store, store_first
from .lang.staging import primitive
from .lang.values import Pointer, Vector, as_vector
from .lang.vector import lane_count, minimum, multiply_add, sums_of
from .products.register_tile import in_register
from .tiles import Tile, zero_tile

Table = tuple[Pointer, int]
_AHEAD = 8  # rows
RUN = 256  # a long sum is added up in runs of this many terms, so that it drifts no more than a BLAS product


@primitive
def _prefetch_rows(rows: tuple[Pointer, ...], at: int) -> None:
    for row in rows:
        prefetch(row + at)


@primitive
def _prefetch_like(like: Vector, source: Pointer) -> None:
    for at in range(0, lane_count(like), CACHE_LINE // source.dtype.itemsize):
        prefetch(source + at)


@primitive
def _zeros_like(like: Vector) -> Vector:
    return as_vector(0, like.dtype, like.lanes)


@primitive
def _added(sums: Tile, others: Tile) -> Tile:
    return tuple(one + other for one, other in zip(sums, others, strict=True))


@primitive
def _four_rows(table: Table, picks: Pointer, index: int, count: int) -> tuple[Pointer, ...]:
    data, stride = table
    return tuple(data + stride * picks[minimum(index + step, count - 1)] for step in range(4))


@primitive
def _add_products(sums: Tile, vector: Pointer, rows: tuple[Pointer, ...], at: int) -> Tile:
    values = load(vector + at, 2)
    return tuple(multiply_add(values, load_floats(row + at, 2), total) for row, total in zip(rows, sums, strict=True))


@primitive
def _add_last_products(sums: Tile, vector: Pointer, rows: tuple[Pointer, ...], at: int, count: int) -> Tile:
    values = load_first(vector + at, count, 0, 2)
    tails = [load_first_floats(row + at, count, 2) for row in rows]
    return tuple(multiply_add(values, tail, total) for tail, total in zip(tails, sums, strict=True))


@helper
def dot_rows(out: Pointer, vector: Pointer, table: Table, picks: Pointer, count: int, width: int) -> None:
    """out[i] = vector @ table[picks[i]]"""
    panel = lanes_of(vector, 2)
    whole = width - width % panel
    for index in range(0, count, 4):
        rows, sums = _four_rows(table, picks, index, count), zero_tile(vector, 4, 2)
        later = _four_rows(table, picks, index + _AHEAD, count)
        for start in range(0, whole, RUN * panel):
            run = zero_tile(vector, 4, 2)
            for at in range(start, minimum(start + RUN * panel, whole), panel):
                _prefetch_rows(later, at)
                run = _add_products(run, vector, rows, at)
            sums = _added(sums, run)
        if whole < width:
            sums = _add_last_products(sums, vector, rows, whole, width - whole)
        if index + 4 <= count:
            store(out + index, sums_of(sums))
        else:
            store_first(out + index, sums_of(sums), count - index)


@inlined
def weighted_sum(
    start: Vector, weights: Pointer, data: Pointer, stride: int, picks: Pointer, count: int, is_far: bool
) -> Any:
    """start + weights @ table[picks], over as many columns as `start` has lanes. Far rows are prefetched."""
    total = start
    for first in range(0, count, RUN):
        run = _zeros_like(start)
        for index in range(first, minimum(first + RUN, count)):
            if is_far:
                _prefetch_like(start, data + stride * picks[minimum(index + _AHEAD, count - 1)])
            run = multiply_add(
                weights[index], widened(load_like(start, in_register(data + stride * picks[index]))), run
            )
        total += run
    return total


@helper
def add_weighted_rows(out: Pointer, weights: Pointer, table: Table, picks: Pointer, count: int, width: int) -> None:
    """out += weights @ table[picks]"""
    data, stride = table
    lanes, at = lanes_of(out), 0
    while width - at >= 8 * lanes:
        store(
            out + at, load(out + at, 8) + weighted_sum(splat(out, 0, 8), weights, data + at, stride, picks, count, True)
        )
        at += 8 * lanes
    if width - at >= 4 * lanes:
        store(
            out + at, load(out + at, 4) + weighted_sum(splat(out, 0, 4), weights, data + at, stride, picks, count, True)
        )
        at += 4 * lanes
    if width - at >= 2 * lanes:
        store(
            out + at, load(out + at, 2) + weighted_sum(splat(out, 0, 2), weights, data + at, stride, picks, count, True)
        )
        at += 2 * lanes
    for first in range(0, count if at < width else 0, RUN):
        total = splat(out, 0, 2)
        for index in range(first, minimum(first + RUN, count)):
            total = multiply_add(
                weights[index], load_first_floats(data + (stride * picks[index] + at), width - at, 2), total
            )
        store_first(out + at, load_first(out + at, width - at, 0, 2) + total, width - at)
