"""One tile of scores, held as keys × queries in rows of BLOCK elements.

With queries across the lanes, each query's running maximum and sum are plain vector operations, and keys
and values are read where they lie.
"""

from typing import Any, NamedTuple

import numpy as np

from ..lang.jit import helper, inlined, merged
from ..lang.memory import int_scratch, lanes_of, load, load_like, lowest, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector
from ..lang.vector import leading_zeros, low_bits, minimum, select, to_bits, trailing_zeros
from ..random_bits import counter_at, counter_lanes, draws_left, is_kept, key_of
from ..runs import fill, load_upto
from ..tiles import multiply, pack, transpose
from .masks import band_of, first_entry, read_dense_mask
from .problem import BLOCK, NO_MASK, PATTERN, Heads, Problem, row_of
from .rows import dropout_factors

TILE = BLOCK * BLOCK
LANES_PER_HANDFUL_QUERY = 8


class Block(NamedTuple):
    """Up to BLOCK neighbouring queries of one head."""

    head: int
    first: int
    size: int
    lanes: int  # `size`, rounded up to two registers
    product_lanes: int  # the same, or one register if that holds them all; the spare lanes are then stale


class Keys(NamedTuple):
    """The keys of a tile, less those at either end that no query of the block may see."""

    first: int
    size: int
    trimmed: int  # how many were left off the front
    is_partial: bool
    is_biased: bool


@inlined
def padded(like: Pointer, count: int) -> int:
    panel = lanes_of(like, 2)
    return (count + panel - 1) & -panel


@inlined
def numbered_block(problem: Problem, like: Pointer, head: int, number: int) -> Block:
    count = minimum(problem.queries - number * BLOCK, BLOCK)
    return Block(
        head,
        number * BLOCK,
        count,
        padded(like, count),
        lanes_of(like) if count <= lanes_of(like) else padded(like, count),
    )


@inlined
def is_handful(like: Pointer, block: Block) -> bool:
    """Whether so few lanes would be used that a row at a time is faster."""
    return LANES_PER_HANDFUL_QUERY * block.size <= lanes_of(like, 2)


@helper
def start_block(problem: Problem, block: Block, cursors: Pointer) -> tuple[int, int]:
    """The range of keys that the band allows the block. Points each query's cursor into a pattern there."""
    first, stop = (
        band_of(problem, block.head, block.first)[0],
        band_of(problem, block.head, block.first + block.size - 1)[1],
    )
    if problem.mask.kind == PATTERN:
        for index in range(block.size):
            cursors[index] = first_entry(problem.mask, block.first + index, first)
    return first, stop


@merged
def load_columns(target: Pointer, heads: Heads, block: Block, width: int, scale: float) -> None:
    """The block's rows of a matrix as (width, BLOCK), with zeros in the spare lanes."""
    if block.size < block.lanes:
        fill(target, width * BLOCK, 0)
    transpose((target, BLOCK), (row_of(heads, block.head, block.first), heads.stride), block.size, width, scale, False)


@helper
def find_keys(
    problem: Problem, block: Block, first: int, count: int, words: Pointer, cursors: Pointer, bias: Pointer
) -> Keys:
    """For a partial tile, bit j of `words[i]` allows key j to query i. `bias` is filled as queries × keys."""
    mask, head = problem.mask, block.head
    if (
        mask.kind == NO_MASK
        and band_of(problem, head, block.first + block.size - 1)[0] <= first
        and band_of(problem, head, block.first)[1] >= first + count
    ):
        return Keys(first, count, 0, False, False)
    by_any, by_all, is_biased = 0, -1, False
    for index in range(block.size):
        query = block.first + index
        word, nonzero = read_dense_mask(mask, head, query, first, count, bias + index * BLOCK)
        if mask.kind == PATTERN:
            word, entry, end = 0, cursors[index], mask.indptr[query + 1]
            while entry < end and mask.indices[entry] < first + count:
                word |= 1 << (mask.indices[entry] - first)
                entry += 1
            cursors[index] = entry
        band_first, band_stop = band_of(problem, head, query)
        word &= low_bits(count) & low_bits(band_stop - first) & ~low_bits(band_first - first)
        words[index] = word
        by_any, by_all, is_biased = by_any | word, by_all & word, is_biased | nonzero
    if by_any == 0:
        return Keys(first, 0, 0, False, False)
    trimmed, stop = trailing_zeros(by_any), 64 - leading_zeros(by_any)
    for index in range(block.lanes):
        words[index] = words[index] >> trimmed if index < block.size else 0
    is_partial = by_all != low_bits(stop) & ~low_bits(trimmed)
    return Keys(first + trimmed, stop - trimmed, trimmed, is_partial, is_biased)


@primitive
def _lane_words(like: Vector, words: Pointer, skipped: int) -> Vector:
    """Each lane's word from bit `skipped` on, in lanes as wide as `like`'s."""
    return as_vector(load_like(like, words) >> skipped, np.dtype(f"i{like.dtype.itemsize}"), None)


@helper
def exclude(tile: Pointer, block: Block, keys: int, words: Pointer, value: Any) -> None:
    """Overwrites the pairs that `words` doesn't allow."""
    filler = splat(tile, value, 2)
    for column in range(0, block.lanes, lanes_of(tile, 2)):
        for start in range(0, keys, 32):
            bits = _lane_words(filler, words + column, start)
            for key in range(start, minimum(start + 32, keys)):
                at = tile + (key * BLOCK + column)
                store(at, select((bits & 1) != 0, load(at, 2), filler))
                bits = bits >> 1


@helper
def nearby_rows(heads: Heads, head: int, keys: Keys, width: int, spare: Pointer) -> tuple[Pointer, int]:
    """The tile's rows of a matrix. Rows far apart would share a few cache sets, so they are copied."""
    rows = (row_of(heads, head, keys.first), heads.stride)
    if heads.stride == width:
        return rows
    copy = (spare, padded(spare, width))
    pack(copy, rows, keys.size, width, 1.0)
    return copy


@merged
def score(
    scores: Pointer,
    key_rows: tuple[Pointer, int],
    columns: Pointer,
    width: int,
    block: Block,
    keys: Keys,
    words: Pointer,
    bias: Pointer,
) -> None:
    multiply(
        (scores, BLOCK), (key_rows[0], key_rows[1], 1), (columns, BLOCK), keys.size, width, block.product_lanes, False
    )
    if keys.is_biased:  # added last: under a huge bias, the product's terms would round away one by one
        transpose((scores, BLOCK), (bias + keys.trimmed, BLOCK), block.size, keys.size, 1.0, True)
    if keys.is_partial:
        exclude(scores, block, keys.size, words, lowest(scores))


@helper
def is_finite(rows: tuple[Pointer, int], count: int, width: int) -> bool:
    """A product can't skip an excluded pair, only weigh it by 0. That is wrong for inf and NaN."""
    data, stride = rows
    faults = 0
    for row in range(count):
        for at in range(0, width, lanes_of(data)):
            values = load_upto(data + (row * stride + at), width - at)
            faults |= to_bits(values - values != 0)
    return faults == 0


@helper
def tile_dropout_factors(problem: Problem, block: Block, keys: Keys, factors: Pointer) -> None:
    dropout, row = problem.dropout, block.head * problem.queries + block.first
    counter = counter_at(dropout.origin, row, problem.keys, keys.first)
    if draws_left(counter) < (block.size - 1) * problem.keys + keys.size:  # the tile spans two hash keys
        listed = int_scratch(BLOCK)
        for index in range(keys.size):
            listed[index] = keys.first + index
        fill(factors, TILE, 0)
        for index in range(block.size):
            dropout_factors(problem, row + index, listed, keys.size, factors + index, BLOCK)
        return
    hash_key, scale = key_of(counter), splat(factors, dropout.scale, 2)
    for column in range(0, block.lanes, lanes_of(factors, 2)):
        counters = counter_lanes(scale, counter_at(counter, column, problem.keys, 0), problem.keys)
        for key in range(keys.size):
            store(factors + (key * BLOCK + column), select(is_kept(counters, hash_key, dropout.threshold), scale, 0))
            counters += 1
