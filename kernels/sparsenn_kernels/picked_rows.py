"""Products with the rows of a dense table that a list of indices picks.

A table is (pointer, row stride), and its rows are `width` contiguous elements.
"""

from typing import Any

from .lang.floats import load_first_floats, load_first_like, load_floats, widened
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
# Which later rows a sum prefetches. Most of a graph's nodes have few edges, so there it runs on into the next node's.
NO_ROWS, OWN_ROWS, NEXT_LISTS_ROWS = range(3)
LIST_PADDING = 16  # the valid picks that must follow a list for that, which is how far ahead it looks


@primitive
def _prefetch_rows(rows: tuple[Pointer, ...], at: int) -> None:
    for row in rows:
        prefetch(row + at)


@primitive
def prefetch_like(like: Vector, source: Pointer) -> None:
    """Prefetch as many elements as `like` has lanes."""
    for at in range(0, lane_count(like), CACHE_LINE // source.dtype.itemsize):
        prefetch(source + at)


@inlined
def _prefetch_picked_row(
    like: Vector, width: int, table: Table, picks: Pointer, index: int, count: int, which: int
) -> None:
    """Prefetch the row of an upcoming pick. A row fills `width` of the lanes of `like`."""
    data, stride = table
    if which == OWN_ROWS:
        prefetch_like(like, data + stride * picks[minimum(index + _AHEAD, count - 1)])
    elif which == NEXT_LISTS_ROWS:
        row = data + stride * picks[index + LIST_PADDING]
        prefetch_like(like, row)
        prefetch(row + (width - 1))  # a row that isn't aligned ends on one more cache line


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
    """Set `out[i] = vector @ table[picks[i]]`."""
    panel = lanes_of(vector, 2)
    whole = width - width % panel
    for index in range(0, count, 4):
        rows = _four_rows(table, picks, index, count)
        sums = zero_tile(vector, 4, 2)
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
    start: Vector, weights: Pointer, data: Pointer, stride: int, picks: Pointer, count: int, prefetched: int
) -> Any:
    """Return start + weights @ table[picks], over as many columns as `start` has lanes."""
    total = start
    for first in range(0, count, RUN):
        run = _zeros_like(start)
        for index in range(first, minimum(first + RUN, count)):
            _prefetch_picked_row(start, lane_count(start), (data, stride), picks, index, count, prefetched)
            row = widened(load_like(start, in_register(data + stride * picks[index])))
            run = multiply_add(weights[index], row, run)
        total += run
    return total


@inlined
def ragged_weighted_sum(
    start: Vector, weights: Pointer, table: Table, picks: Pointer, count: int, width: int, prefetched: int
) -> Any:
    """Return `weighted_sum` over only the first `width` columns, which are at most as many as `start` has lanes."""
    data, stride = table
    total = start
    for first in range(0, count, RUN):
        run = _zeros_like(start)
        for index in range(first, minimum(first + RUN, count)):
            _prefetch_picked_row(start, width, table, picks, index, count, prefetched)
            row = widened(load_first_like(start, data + stride * picks[index], width))
            run = multiply_add(weights[index], row, run)
        total += run
    return total


@inlined
def _add_block(zeros: Vector, out: Pointer, weights: Pointer, table: Table, picks: Pointer, count: int, at: int) -> int:
    """Add to as many columns from `at` as `zeros` has lanes, and return the next column."""
    data, stride = table
    total = weighted_sum(zeros, weights, data + at, stride, picks, count, OWN_ROWS)
    store(out + at, load_like(zeros, out + at) + total)
    return at + lane_count(zeros)


@helper
def add_weighted_rows(out: Pointer, weights: Pointer, table: Table, picks: Pointer, count: int, width: int) -> None:
    """Add `weights @ table[picks]` to `out`."""
    data, stride = table
    lanes = lanes_of(out)
    at = 0
    while width - at >= 8 * lanes:
        at = _add_block(splat(out, 0, 8), out, weights, table, picks, count, at)
    if width - at >= 4 * lanes:
        at = _add_block(splat(out, 0, 4), out, weights, table, picks, count, at)
    if width - at >= 2 * lanes:
        at = _add_block(splat(out, 0, 2), out, weights, table, picks, count, at)
    if at < width and count:
        start = load_first(out + at, width - at, 0, 2)
        total = ragged_weighted_sum(start, weights, (data + at, stride), picks, count, width - at, NO_ROWS)
        store_first(out + at, total, width - at)
