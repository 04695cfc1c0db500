"""One tile of scores, held as keys × queries in rows of BLOCK elements.

With queries across the lanes, each query's running maximum and sum are plain vector operations, and keys
and values are read where they lie. Forward and backward run the same `score_tile`, so they round alike.
"""

import math
from typing import Any, NamedTuple

from ..lang.loops import fold, repeat, when
from ..lang.memory import CACHE_LINE, int_scratch, lanes_of, splat, store
from ..lang.staging import primitive
from ..lang.values import INT64, Pointer, as_vector
from ..lang.vector import quotient, select
from ..random_bits import counter_at
from ..routines import call, routine
from .masks import Keys, keys_fields
from .moves import fetch
from .problem import BLOCK, DENSE, TILE, Block, Floats, Heads, Problem, Words, bytes_of, either, padded, row_of
from .products import Product
from .readers import position_of

RowsAhead = tuple[Pointer, int, int]  # the fields of `products.Ahead`


class Space(NamedTuple):
    """The part of a thread's workspace that scoring uses."""

    scores: Floats
    bias_rows: Floats  # queries × keys
    bias: Floats  # keys × queries
    cap_slopes: Floats
    query_columns: Floats  # (width, BLOCK), scaled
    key_rows: Floats  # (BLOCK, width), if they can't be read in place
    rest: Floats  # the kernel's own
    words: Words
    cursors: Words


def tile_workspace(width: int, value_width: int, matrices: int) -> int:
    """Return the size of a `Space` whose rest is one tile and some matrices of BLOCK rows, of either width."""
    return 5 * TILE + BLOCK * (2 + matrices) * (max(width, value_width) + CACHE_LINE // 4)


@primitive
def space_fields(problem: Problem, work: Pointer) -> tuple[Any, ...]:
    tiles = [work + index * TILE for index in range(5)]
    matrix = BLOCK * padded(work, problem.width)
    return *tiles, tiles[-1] + matrix, tiles[-1] + 2 * matrix, int_scratch(BLOCK), int_scratch(BLOCK)


@primitive
def fill_registers(target: Pointer, count: Any, value: Any) -> None:
    """Fill `count` elements, which are whole registers."""
    lanes = lanes_of(target)
    values = splat(target, value)
    repeat(quotient(count, lanes), lambda index: store(target + index * lanes, values))


@primitive
def load_block(
    problem: Problem, heads: Heads, block: Block, width: int, scale: float, rows: Pointer, columns: Pointer
) -> None:
    """Load the block's part of a matrix, scaled: as padded rows, and as (width, BLOCK) with zeros to spare."""
    stride = padded(rows, width)
    call(heads.pack, rows, stride, row_of(heads, block.head, block.first, rows), heads.stride, block.size, width, scale)
    fill_registers(rows + block.size * stride, (block.lanes - block.size) * stride, 0)
    call(problem.steps.turn, columns, BLOCK, rows, stride, block.size, width)


@primitive
def nothing_ahead(like: Pointer) -> RowsAhead:
    return bytes_of(like), 0, 0


@primitive
def rows_ahead(heads: Heads, block: Block, first: int, width: int) -> RowsAhead:
    """Return a head's keys or values from `first` on, to prefetch. Only its first block needs that."""
    start = heads.data + (heads.offsets[block.head] + first * heads.stride)
    return start, heads.stride, select(block.first == 0, width * heads.itemsize, 0)


@primitive
def next_tile_ahead(problem: Problem, block: Block, key: int) -> RowsAhead:
    """Return what to prefetch from `key` on: the block's far-apart rows of a dense mask, or else the keys."""
    mask = problem.mask
    is_spread = (mask.kind == DENSE) & (mask.row_stride != 0) & (block.size == BLOCK)
    start = mask.values + position_of(mask, select(is_spread, block.head, 0), block.first, key) * mask.itemsize
    rows, stride, nbytes = rows_ahead(problem.key, block, key, problem.width)
    return (
        either(is_spread, start, rows),
        select(is_spread, mask.row_stride * mask.itemsize, stride),
        select(is_spread, (BLOCK + 1) * mask.itemsize, nbytes),
    )


@primitive
def find(problem: Problem, block: Block, first: int, count: Any, follows: int, space: Space) -> Any:
    """Run `find_keys`, if anything restricts them."""
    arguments = (problem.mask, block, first, count, follows, space.cursors, space.words, space.bias_rows)
    return fold(problem.steps.find != 0, [count], lambda *_: [call(problem.steps.find, *arguments)])[0]


@routine
def score_tile(problem: Problem, block: Block, first: int, count: int, follows: int, space: Space) -> Any:
    """Write the modified scores, with -inf for excluded pairs. Return what `find_keys` does."""
    steps = problem.steps
    width = problem.width
    found = find(problem, block, first, count, follows, space)
    keys = Keys(*keys_fields(first, found))
    if keys.size == 0:
        return 0
    rows, stride = fetch(problem.key, block.head, keys.first, keys.size, width, space.key_rows)
    product = Product(space.scores, BLOCK, rows, stride, 1, space.query_columns, BLOCK, keys.size, width, block.lanes)
    call(steps.multiply, product, False, rows_ahead(problem.value, block, keys.first, problem.value_width))
    if keys.is_biased:
        call(steps.turn, space.bias, BLOCK, space.bias_rows + keys.trimmed, BLOCK, block.size, keys.size)
    if keys.is_biased or problem.softcap:
        call(
            steps.modify,
            space.scores,
            keys.size,
            block.lanes,
            problem.softcap,
            space.cap_slopes,
            keys.is_biased,
            space.bias,
        )
    if keys.is_partial:
        call(steps.exclude, space.scores, keys.size, block.lanes, space.words, -math.inf)
    return found


@primitive
def drop(problem: Problem, block: Block, keys: Keys, source: Pointer, target: Pointer) -> None:
    row = block.head * problem.queries + block.first
    counter = counter_at(problem.dropout.origin, row, problem.keys, keys.first)
    call(problem.steps.drop, problem.dropout, counter, problem.keys, keys.size, block.size, source, target)


@primitive
def add_product(problem: Problem, product: Product, form: int, keys: Keys, words: Pointer, ahead: RowsAhead) -> None:
    """Add a product of a tile and some data, to which excluded pairs add nothing, whatever the data holds."""
    steps = problem.steps
    (is_added,) = fold(
        keys.is_partial, [as_vector(0, INT64, None)], lambda *_: [call(steps.add_if_not_finite, product, words, form)]
    )
    with when(is_added == 0):
        call(steps.multiply, product, True, ahead)
