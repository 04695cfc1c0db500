"""Products of small matrices, accumulated in registers."""

from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir

from ..lang.loops import State, fold, when
from ..lang.memory import CACHE_LINE, lanes_of, load, load_first, splat, store, store_first
from ..lang.staging import primitive
from ..lang.target import vector_bytes
from ..lang.values import I32, INT64, Pointer, Vector, as_vector, call_intrinsic
from ..lang.vector import minimum, multiply_add, quotient, select, to_bits
from ..routines import routine
from ..runs import load_upto
from ..targets import tuning
from .problem import Bytes, Floats, Words, bytes_of, either

# Which operand is the tile of (query, key) pairs, and how it is held. The other operand's rows are data.
RIGHT_KEYS_BY_QUERIES, LEFT_KEYS_BY_QUERIES, LEFT_QUERIES_BY_KEYS = range(3)
_SHORT = 4  # the rows of a register tile, for those that are left over
_NARROW = 8  # and for panels that aren't the widest


class Product(NamedTuple):
    """out (rows, columns) from left (rows, depth) and right (depth, columns), whose rows fill whole registers."""

    out: Floats
    out_stride: int
    left: Floats
    left_stride: int
    left_step: int  # along the depth
    right: Floats
    right_stride: int
    rows: int
    depth: int
    columns: int


class Ahead(NamedTuple):
    """Rows that will be needed next: one for each step of the depth. A burst of prefetches would stall."""

    data: Bytes
    stride: int
    nbytes: int  # of each row


@primitive
def prefetch_far(source: Pointer) -> None:
    """Prefetch a line into the L2 cache, which can wait for more lines at once than L1."""
    call_intrinsic("llvm.prefetch.p0", ir.VoidType(), [source.address, I32(0), I32(2), I32(1)])


def _sum_tile(product: Product, rows: list[Any], column: Any, registers: int, ahead: Ahead, lines: int) -> State:
    """Meanwhile it fetches the first `lines` of each row ahead."""
    lefts = [product.left + row * product.left_stride for row in rows]
    is_fetching = ahead.nbytes > 0
    start = either(is_fetching, ahead.data, bytes_of(product.right))
    stride = select(is_fetching, ahead.stride, 0)

    def add_outer_product(level: Vector, sums: State) -> State:
        for line in range(lines):
            prefetch_far(start + (level * stride + line * CACHE_LINE))
        right = load(product.right + (level * product.right_stride + column), registers)
        at = level * product.left_step
        return [multiply_add(left[at], right, total) for left, total in zip(lefts, sums, strict=True)]

    return fold(product.depth, [splat(product.out, 0, registers)] * len(rows), add_outer_product)


def _store_tile(targets: list[Pointer], sums: State, accumulates: Any, registers: int, count: Any = None) -> None:
    """All rows are loaded before any is stored, since the last row may stand in the tile several times."""

    def add_old(_: Vector, sums: State) -> State:
        olds = [load(row, registers) if count is None else load_first(row, count) for row in targets]
        return [total + old for total, old in zip(sums, olds, strict=True)]

    for row, total in zip(targets, fold(accumulates != 0, sums, add_old), strict=True):
        if count is None:
            store(row, total)
        else:
            store_first(row, total, count)


class _Run(NamedTuple):
    """Register tiles of one height, one below the other."""

    height: int
    first_row: Any
    tiles: Any
    may_overhang: bool  # if so, the last row stands in for those below it


def _runs(rows: Any, registers: int) -> list[_Run]:
    if registers < tuning().tile_registers:
        return [_Run(_NARROW, 0, quotient(rows + (_NARROW - 1), _NARROW), True)]
    height = tuning().tile_rows
    tall = quotient(rows, height)
    tall -= (tall > 0) & (rows - tall * height == 2 * _SHORT - height)  # 4 + 4 rows waste less than 6 + 2
    short = quotient(rows - tall * height + (_SHORT - 2), _SHORT)
    done = tall * height + short * _SHORT
    return [_Run(height, 0, tall, False), _Run(_SHORT, tall * height, short, True), _Run(1, done, rows - done, False)]


def _multiply_panel(
    product: Product, accumulates: Any, ahead: Ahead, registers: int, first: Any, number: Vector, fetched: State
) -> State:
    """Multiply by one panel of the right operand, which stays in L1 while the left one passes.

    `fetched` holds how many bytes of each row ahead have been asked for.
    """
    lanes = lanes_of(product.out, registers)
    column = first + number * lanes
    columns_left = product.columns - column

    def multiply_tile(run: _Run, index: Vector, fetched: State) -> State:
        top = index * run.height + run.first_row
        rows = [minimum(top + step, product.rows - 1) if run.may_overhang else top + step for step in range(run.height)]
        # With few rows there are few tiles, so each fetches as much as it reads.
        lines = max(registers * vector_bytes() // CACHE_LINE, 1) if run.height <= _SHORT else 1
        asked: Any = fetched[0]
        rest = Ahead(ahead.data + asked, ahead.stride, ahead.nbytes - asked)
        sums = _sum_tile(product, rows, column, registers, rest, lines)
        targets = [product.out + (row * product.out_stride + column) for row in rows]
        with when(registers > 1 or columns_left >= lanes):
            _store_tile(targets, sums, accumulates, registers)
        if registers == 1:
            with when(columns_left < lanes):
                _store_tile(targets, sums, accumulates, 1, columns_left)
        return [asked + lines * CACHE_LINE]

    for run in _runs(product.rows, registers):
        fetched = fold(run.tiles, fetched, partial(multiply_tile, run))
    return fetched


@primitive
def _multiply(product: Product, accumulates: int, ahead: Ahead) -> None:
    """Multiply in panels that are as wide as the columns allow."""
    done = as_vector(0, INT64, None)
    fetched: State = [done]
    for registers in sorted({tuning().tile_registers, 2, 1}, reverse=True):
        lanes = lanes_of(product.out, registers)
        panels = quotient(product.columns - done + (lanes - 1 if registers == 1 else 0), lanes)
        fetched = fold(panels, fetched, partial(_multiply_panel, product, accumulates, ahead, registers, done))
        done += panels * lanes


@routine
def multiply(product: Product, accumulates: int, ahead: Ahead) -> None:
    """Set `out = left @ right`, or add that. An element's rounding doesn't depend on where it stands."""
    _multiply(product, accumulates, ahead)


@routine
def add_if_not_finite(product: Product, words: Words, form: int) -> int:
    """If the data isn't finite, add the product over the pairs that `words` allows. Return whether it was added.

    `multiply` can't skip an excluded pair, only weigh it by 0, which is wrong for inf and NaN.
    """
    data = product.right
    stride = product.right_stride
    width = product.columns
    if form == RIGHT_KEYS_BY_QUERIES:
        data = product.left
        stride = product.left_step
        width = product.rows
    zeros = splat(data, 0)
    for level in range(product.depth):
        for at in range(0, width, lanes_of(data)):
            zeros += load_upto(data + (level * stride + at), width - at) * 0
    if to_bits(zeros != 0) == 0:
        return 0

    for row in range(product.rows):
        out = product.out + row * product.out_stride
        for level in range(product.depth):
            factor = product.left[row * product.left_stride + level * product.left_step]
            right = product.right + level * product.right_stride
            key = row if form == LEFT_KEYS_BY_QUERIES else level
            for column in range(product.columns):
                query = column if form == RIGHT_KEYS_BY_QUERIES else level if form == LEFT_KEYS_BY_QUERIES else row
                if (words[query] >> key) & 1:
                    out[column] += factor * right[column]
    return 1
