"""Dense attention forward for a few queries, as in decoding, with no dropout.

They would leave most of a block's lanes idle. So here a tile is queries × keys: a score is a dot product
along a key's row, and the values' rows are the vectors.
"""

import itertools
from typing import Any

import numpy as np

from ..lang.jit import inlined
from ..lang.loops import repeat
from ..lang.memory import CACHE_LINE, lanes_of, load, load_first, lowest, scratch, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector
from ..lang.vector import count_up, lane_count, low_bits, maximum, minimum, multiply_add, quotient, select, sums_of
from ..routines import call
from ..runtime.launch import range_kernel
from ..tiles import Tile, zero_tile
from .masks import Keys, keys_fields
from .moves import fetch
from .problem import (
    BLOCK,
    SPAN,
    Block,
    Heads,
    Problem,
    Softmaxed,
    block_fields,
    keys_in_reach,
    padded,
    row_of,
)
from .products import LEFT_QUERIES_BY_KEYS, Product, prefetch_far
from .rows import exponentiate_row
from .tile import Space, add_product, fill_registers, find, nothing_ahead, space_fields

Rows = tuple[Pointer, ...]


@primitive
def _rows(data: Pointer, stride: int, first: int, last: int, count: int) -> Rows:
    """Past the end, row `last` repeats."""
    return tuple(data + stride * minimum(first + step, last) for step in range(count))


@primitive
def _load_all(rows: Rows, at: int) -> Tile:
    return tuple(load(row + at) for row in rows)


@primitive
def _load_tails(rows: Rows, at: int, count: int) -> Tile:
    return tuple(load_first(row + at, count) for row in rows)


@primitive
def _add_products(sums: Tile, queries: Tile, keys: Tile) -> Tile:
    pairs = itertools.product(queries, keys)
    return tuple(multiply_add(left, right, total) for (left, right), total in zip(pairs, sums, strict=True))


@primitive
def _store_sums(scores: Pointer, sums: Tile) -> None:
    store(scores, sums_of(sums[:4]))
    store(scores + BLOCK, sums_of(sums[4:]))


@primitive
def _set_lanes(like: Vector, word: Any) -> Any:
    """True in lane i if bit i of `word` is set."""
    dtype, lanes = np.dtype(f"i{like.dtype.itemsize}"), lane_count(like)
    return (as_vector(1, dtype, lanes) << count_up(dtype, lanes)) & word != 0


@primitive
def _prefetch_rows(heads: Heads, head: int, row: int, count: int, nbytes: int) -> None:
    def prefetch_row(index: Vector) -> None:
        start = heads.data + (heads.offsets[head] + (row + index) * heads.stride)
        repeat(quotient(nbytes + (CACHE_LINE - 1), CACHE_LINE), lambda line: prefetch_far(start + line * CACHE_LINE))

    repeat(count, prefetch_row)


@inlined
def _score(problem: Problem, block: Block, keys: Keys, space: Space) -> None:
    """Two queries meet four keys at a time. Memory sets the pace, so meanwhile the next tile's rows are fetched."""
    width, scores, head = problem.width, space.scores, block.head
    stride, whole = padded(scores, width), width & -lanes_of(scores)
    k, key_stride = fetch(problem.key, head, keys.first, keys.size, width, space.key_rows)
    for key in range(0, keys.size, 4):
        _prefetch_rows(problem.key, head, keys.first + keys.size + key, 4, width * problem.key.itemsize)
        _prefetch_rows(problem.value, head, keys.first + key, 4, problem.value_width * problem.value.itemsize)
        key_rows = _rows(k, key_stride, key, keys.size - 1, 4)
        for query in range(0, block.size, 2):
            query_rows, sums = _rows(space.query_columns, stride, query, block.size - 1, 2), zero_tile(scores, 8, 1)
            for at in range(0, whole, lanes_of(scores)):
                sums = _add_products(sums, _load_all(query_rows, at), _load_all(key_rows, at))
            if whole < width:
                sums = _add_products(sums, _load_all(query_rows, whole), _load_tails(key_rows, whole, width - whole))
            _store_sums(scores + (query * BLOCK + key), sums)
    if keys.is_biased or problem.softcap:
        bias = space.bias_rows + keys.trimmed
        call(
            problem.steps.modify, scores, block.size, keys.size, problem.softcap, space.cap_slopes, keys.is_biased, bias
        )
    for query in range(block.size):
        allowed = (space.words[query] if keys.is_partial else -1) & low_bits(keys.size)
        for at in range(0, keys.size, lanes_of(scores)):
            values = load(scores + (query * BLOCK + at))
            store(scores + (query * BLOCK + at), select(_set_lanes(values, allowed >> at), values, lowest(scores)))


@range_kernel
def attention_few_forward(problem: Problem, results: Softmaxed, work: Pointer, first: int, last: int) -> None:
    """The range is of heads. `work` is as large as `attention_dense_forward`'s."""
    steps, queries, width, value_width = problem.steps, problem.queries, problem.width, problem.value_width
    space, stride = Space(*space_fields(problem, work)), padded(work, value_width)
    sums = space.rest  # the unnormalised output, (queries, stride)
    value_rows = sums + BLOCK * stride
    peaks, totals = scratch(work, BLOCK), scratch(work, BLOCK)
    for head in range(first, last):
        block, q = Block(*block_fields(problem, work, head, 0)), row_of(problem.query, head, 0, work)
        call(
            problem.query.pack,
            space.query_columns,
            padded(work, width),
            q,
            problem.query.stride,
            queries,
            width,
            problem.scale,
        )
        start, stop = keys_in_reach(problem, head, 0, queries)
        for span in range(start, maximum(stop, start + 1), SPAN):  # with no keys, once, to write the zeros
            fill_registers(sums, queries * stride, 0)
            fill_registers(peaks, BLOCK, lowest(work))
            fill_registers(totals, BLOCK, 0)
            for tile in range(span, minimum(span + SPAN, stop), BLOCK):
                keys = Keys(
                    *keys_fields(tile, find(problem, block, tile, minimum(stop - tile, BLOCK), tile > start, space))
                )
                if keys.size == 0:
                    continue
                _score(problem, block, keys, space)
                for query in range(queries):
                    scores = space.scores + query * BLOCK
                    exponentiate_row(scores, keys.size, peaks + query, totals + query, sums + query * stride, stride)
                values, step = fetch(problem.value, head, keys.first, keys.size, value_width, value_rows, True)
                product = Product(sums, stride, space.scores, BLOCK, 1, values, step, queries, keys.size, stride)
                add_product(problem, product, LEFT_QUERIES_BY_KEYS, keys, space.words, nothing_ahead(work))
            is_first = span == start and problem.first_key == 0
            call(steps.merge, results, head * queries, queries, value_width, is_first, sums, stride, peaks, totals)
