"""Dense attention forward for a few queries, as in decoding, with no dropout.

They would leave most of a block's lanes idle. So here a tile is queries × keys: a score is a dot product
along a key's row, and the values' rows are the vectors.
"""

import itertools
from typing import Any

import numpy as np

from ..exp import exp
from ..lang.jit import inlined, merged
from ..lang.memory import int_scratch, lanes_of, load, load_first, lowest, prefetch, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector
from ..lang.vector import (
    count_up,
    lane_count,
    low_bits,
    max_of,
    maximum,
    minimum,
    multiply_add,
    quotient,
    select,
    sum_of,
    sums_of,
)
from ..runs import copy, fill, rescale
from ..runtime.launch import range_kernel
from ..softmax.formulas import reciprocal_or_zero, shift_for
from ..tiles import Tile, add_outer_product, pack, store_tile, zero_tile
from .problem import BLOCK, Heads, Problem, Softmaxed, row_of
from .rows import attend_row
from .tile import TILE, Block, Keys, find_keys, is_finite, numbered_block, padded, start_block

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


@inlined
def _fetch_step(heads: Heads, width: int, elements: int, rounds: int) -> int:
    """Prefetches in a burst would stall, so they are spread over a loop that reads `elements` in each step
    and goes over its data `rounds` times. Rows that lie apart aren't prefetched."""
    step: int = quotient(elements + rounds - 1, rounds) if heads.stride == width else 0
    return step


@inlined
def _score(problem: Problem, block: Block, keys: Keys, scores: Pointer) -> None:
    """Two queries meet four keys at a time. Meanwhile the tile's values are fetched."""
    q, k = row_of(problem.query, block.head, 0), row_of(problem.key, block.head, keys.first)
    ahead, lanes = row_of(problem.value, block.head, keys.first), lanes_of(scores)
    whole = problem.width - problem.width % lanes
    step = _fetch_step(problem.value, problem.value_width, 4 * lanes, (block.size + 1) >> 1)
    for key in range(0, keys.size, 4):
        key_rows = _rows(k, problem.key.stride, key, keys.size - 1, 4)
        for query in range(0, block.size, 2):
            query_rows, sums = _rows(q, problem.query.stride, query, block.size - 1, 2), zero_tile(scores, 8, 1)
            for at in range(0, whole, lanes):
                prefetch(ahead)
                prefetch(ahead + (step >> 1))
                ahead += step
                sums = _add_products(sums, _load_all(query_rows, at), _load_all(key_rows, at))
            if whole < problem.width:
                left = problem.width - whole
                sums = _add_products(sums, _load_tails(query_rows, whole, left), _load_tails(key_rows, whole, left))
            _store_sums(scores + (query * BLOCK + key), sums)


@inlined
def _add_values(problem: Problem, block: Block, keys: Keys, weights: Pointer, values: Pointer, sums: Pointer) -> None:
    """sums += weights @ values, four queries at a time. Meanwhile the next tile's keys are fetched."""
    stride, panel = padded(sums, problem.value_width), lanes_of(sums, 2)
    ahead = row_of(problem.key, block.head, keys.first + keys.size)
    step = _fetch_step(problem.key, problem.width, panel, (block.size + 3) >> 2)
    for column in range(0, stride, panel):
        for query in range(0, block.size, 4):
            tile = zero_tile(sums, 4, 2)
            for key in range(keys.size):
                prefetch(ahead)
                ahead += step
                row = load(values + (key * stride + column), 2)
                tile = add_outer_product(tile, weights + (query * BLOCK + key), BLOCK, row)
            store_tile(sums + (query * stride + column), stride, tile, True)


@inlined
def _exponentiate(
    problem: Problem, keys: Keys, scores: Pointer, bias: Pointer, word: int, previous: Any
) -> tuple[Any, Any]:
    """Turns one query's products into weights under the new running maximum. Returns that, and their sum."""
    peaks, total = splat(scores, previous, 2), splat(scores, 0, 2)
    allowed = (word if keys.is_partial else -1) & low_bits(keys.size)
    for at in range(0, keys.size, lanes_of(scores, 2)):
        values = load(scores + at, 2) * problem.scale
        if keys.is_biased:
            values += load(bias + (keys.trimmed + at), 2)
        values = select(_set_lanes(values, allowed >> at), values, lowest(scores))
        store(scores + at, values)
        peaks = maximum(values, peaks)
    peak = max_of(peaks)
    for at in range(0, keys.size, lanes_of(scores, 2)):
        weights = exp(load(scores + at, 2) - shift_for(peak))
        store(scores + at, weights)
        total += weights
    return peak, sum_of(total)


@merged
def _attend_head(problem: Problem, results: Softmaxed, block: Block, work: Pointer) -> bool:
    """Returns False if a non-finite value lies where some query must ignore it."""
    value_width, row = problem.value_width, block.head * problem.queries
    stride, peaks, totals = padded(work, value_width), results.shifts + row, results.totals + row
    scores, bias, spare = work, work + TILE, work + 2 * TILE
    sums, rows = spare + BLOCK * stride, (block.size + 3) & -4  # the unnormalised output, (rows, stride)
    words, cursors = int_scratch(BLOCK), int_scratch(BLOCK)
    fill(sums, rows * stride, 0)
    fill(scores, rows * BLOCK, 0)
    fill(peaks, block.size, lowest(work))
    fill(totals, block.size, 0)

    start, stop = start_block(problem, block, cursors)
    for first in range(start, stop, BLOCK):
        keys = find_keys(problem, block, first, minimum(stop - first, BLOCK), words, cursors, bias)
        if keys.size == 0:
            continue
        _score(problem, block, keys, scores)
        for query in range(block.size):
            at = query * BLOCK
            peak, total = _exponentiate(problem, keys, scores + at, bias + at, words[query], peaks[query])
            if totals[query] != 0 and peak != peaks[query]:
                correction = exp(peaks[query] - shift_for(peak))
                totals[query] *= correction
                rescale(sums + query * stride, stride, correction)
            peaks[query], totals[query] = peak, totals[query] + total
        value_rows = row_of(problem.value, block.head, keys.first)
        if not problem.value.stride == value_width == stride:
            pack((spare, stride), (value_rows, problem.value.stride), keys.size, value_width, 1.0)
            value_rows = spare
        if keys.is_partial and not is_finite((value_rows, stride), keys.size, value_width):
            return False
        _add_values(problem, block, keys, scores, value_rows, sums)

    for query in range(block.size):
        rescale(sums + query * stride, stride, reciprocal_or_zero(totals[query]))
        copy(results.output + (row + query) * value_width, sums + query * stride, value_width)
        peaks[query] = shift_for(peaks[query])
    return True


@range_kernel
def attention_few_forward(problem: Problem, results: Softmaxed, work: Pointer, first: int, last: int) -> None:
    """The range is of heads. `work` is as large as `attention_dense_forward`'s."""
    for head in range(first, last):
        if not _attend_head(problem, results, numbered_block(problem, work, head, 0), work):
            for query in range(problem.queries):
                attend_row(problem, results, head, query)
