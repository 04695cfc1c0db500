"""Products with the rows of a matrix that a list of keys picks."""

from typing import Any

from ..lang.jit import helper, inlined
from ..lang.loops import State, fold, repeat
from ..lang.memory import (
    CACHE_LINE,
    cast,
    lanes_of,
    load,
    load_first,
    prefetch,
    splat,
    store,
)
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import (
    minimum,
    multiply_add,
    quotient,
    sums_of,
)
from ..runs import load_upto, store_upto
from .problem import Heads, retyped

Table = tuple[Pointer, int]  # the first row's bytes, and the stride in bytes


@primitive
def table_of(heads: Heads, head: int) -> Table:
    return heads.data + heads.offsets[head], heads.stride


def _picked(table: Table, key: Any, like: Pointer) -> Pointer:
    return retyped(table[0] + key * table[1], like)


@primitive
def _dot_four(vector: Pointer, width: int, table: Table, keys: Pointer, count: int) -> Vector:
    """Return the products with the next four keys' rows. Past `count`, the last repeats."""
    rows = [_picked(table, keys[minimum(step, count - 1)], vector) for step in range(4)]
    lanes = lanes_of(vector)

    def add_products(at: Any, sums: State, read: Any) -> State:
        values = read(vector + at)
        return [multiply_add(values, read(row + at), total) for row, total in zip(rows, sums, strict=True)]

    def add_tails(_: Vector, sums: State) -> State:
        return add_products(whole, sums, lambda row: load_first(row, width - whole))

    whole = width & -lanes
    sums = fold(quotient(width, lanes), [splat(vector, 0)] * 4, lambda at, sums: add_products(at * lanes, sums, load))
    return sums_of(tuple(fold(whole < width, sums, add_tails)))


@inlined
def dot_listed(
    out: Pointer, vector: Pointer, width: int, scale: float, table: Table, keys: Pointer, count: int
) -> None:
    """Set `out[i] = scale * vector @ table[keys[i]]`."""
    for index in range(0, count, 4):
        store(out + index, _dot_four(vector, width, table, keys + index, count - index) * scale)


@primitive
def prefetch_row(row: Pointer, width: int) -> None:
    per_line = CACHE_LINE // row.dtype.itemsize
    repeat(quotient(width + (per_line - 1), per_line), lambda line: prefetch(row + line * per_line))


@primitive
def _add_weighted(
    sums: Pointer, at: int, registers: int, left: Any, weights: Pointer, table: Table, keys: Pointer, count: int
) -> None:
    """Over `registers` of columns, or with 0 over the `left` ones that don't fill a register."""

    def add_row(index: Vector, total: State) -> State:
        row = _picked(table, keys[index], sums) + at
        return [multiply_add(weights[index], load(row, registers) if registers else load_first(row, left), total[0])]

    (total,) = fold(count, [splat(sums, 0, registers or 1)], add_row)
    store(sums + at, load(sums + at, registers or 1) + total)


@helper
def add_weighted(sums: Pointer, width: int, weights: Pointer, table: Table, keys: Pointer, count: int) -> None:
    """Add `weights @ table[keys]` to `sums`, which is padded to whole registers."""
    at = 0
    while at < width:
        left = width - at
        if left >= lanes_of(sums, 4):
            _add_weighted(sums, at, 4, left, weights, table, keys, count)
            at += lanes_of(sums, 4)
        elif left >= lanes_of(sums, 2):
            _add_weighted(sums, at, 2, left, weights, table, keys, count)
            at += lanes_of(sums, 2)
        else:
            _add_weighted(sums, at, 0, left, weights, table, keys, count)
            at += lanes_of(sums)


@helper
def add_to_listed(
    rows: Pointer, width: int, weights: Pointer, scale: float, vector: Pointer, keys: Pointer, count: int
) -> None:
    """Add `scale * weights[i] * vector` to row `keys[i]` of a contiguous matrix."""
    for index in range(count):
        row = rows + keys[index] * width
        weight = weights[index] * cast(rows, scale)
        for at in range(0, width, lanes_of(rows)):
            total = multiply_add(weight, load_upto(vector + at, width - at), load_upto(row + at, width - at))
            store_upto(row + at, total, width - at)
