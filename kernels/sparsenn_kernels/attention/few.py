"""Dense attention forward for a few queries, as in decoding, with no dropout.

They would leave most of a block's lanes idle. So here a tile is queries × keys: a score is a dot product
along a key's row, and the values' rows are the vectors.
"""

import itertools
from typing import Any

import numpy as np

from ..lang.jit import inlined
from ..lang.loops import State, fold
from ..lang.memory import lanes_of, load, lowest, scratch, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector
from ..lang.vector import (
    count_up,
    halves,
    lane_count,
    low_bits,
    maximum,
    minimum,
    multiply_add,
    quotient,
    select,
    sums_of,
)
from ..routines import call
from ..runtime.launch import range_kernel
from .masks import Keys, keys_fields
from .moves import fetch
from .problem import (
    BLOCK,
    SPAN,
    Block,
    Posed,
    Problem,
    Softmaxed,
    assembled,
    block_fields,
    keys_in_reach,
    padded,
    row_of,
)
from .products import LEFT_QUERIES_BY_KEYS, Product, prefetch_far
from .rows import exponentiate_row
from .tile import Space, add_product, fill_registers, find, rows_ahead, space_fields

_KEYS_AT_ONCE = 4


def _dot_products(queries: list[Pointer], keys: list[Pointer], registers: Any, ahead: Pointer, step: Any) -> State:
    """Return, for each query and key in turn, a vector whose lanes add up to their product.

    Prefetches in a burst would stall, so each turn of the loop asks for the next `step` bytes `ahead`.
    """
    lanes = lanes_of(keys[0])
    requests = _KEYS_AT_ONCE // len(queries)

    def add_products(index: Vector, sums: State) -> State:
        for request in range(requests):
            prefetch_far(ahead + (index * step + request * quotient(step, requests)))
        pairs = itertools.product(*[[load(row + index * lanes) for row in rows] for rows in (queries, keys)])
        return [multiply_add(query, key, total) for (query, key), total in zip(pairs, sums, strict=True)]

    return fold(registers, [splat(keys[0], 0)] * (len(keys) * len(queries)), add_products)


@primitive
def _score_some(
    scores: Pointer,
    queries: tuple[Pointer, int],
    height: int,
    keys: tuple[Pointer, int],
    count: int,
    ahead: Pointer,
    step: int,
) -> Any:
    """Score `height` queries against four keys, repeating the last past `count`. Return `ahead`, advanced."""
    query, stride = queries
    key, key_stride = keys
    query_rows = [query + index * stride for index in range(height)]
    key_rows = [key + minimum(index, count - 1) * key_stride for index in range(_KEYS_AT_ONCE)]
    registers = quotient(stride, lanes_of(scores))
    totals = sums_of(tuple(_dot_products(query_rows, key_rows, registers, ahead, step)))
    for index, row in enumerate(halves(totals) if height == 2 else [totals]):
        store(scores + index * BLOCK, row)
    return ahead + registers * step


@primitive
def _set_lanes(like: Vector, word: Any) -> Any:
    """Return a mask that is true in lane i if bit i of `word` is set."""
    dtype = np.dtype(f"i{like.dtype.itemsize}")
    lanes = lane_count(like)
    return (as_vector(1, dtype, lanes) << count_up(dtype, lanes)) & word != 0


@inlined
def _score(problem: Problem, block: Block, keys: Keys, space: Space) -> None:
    """Score a tile of keys. Memory sets the pace, so meanwhile prefetch its values, unless their rows lie apart."""
    width = problem.width
    scores = space.scores
    head = block.head
    stride = padded(space.scores, problem.width)
    key_rows, key_stride = fetch(problem.key, head, keys.first, keys.size, width, space.key_rows, True)
    ahead, value_stride, value_bytes = rows_ahead(problem.value, block, keys.first, problem.value_width)
    turns = maximum(((block.size + 1) >> 1) * quotient(stride, lanes_of(scores)), 1)  # for each four keys
    step = quotient(_KEYS_AT_ONCE * value_bytes + turns - 1, turns) if value_stride == value_bytes else 0
    for key in range(0, keys.size, _KEYS_AT_ONCE):
        four = (key_rows + key * key_stride, key_stride)
        for query in range(0, block.size, 2):
            out = scores + (query * BLOCK + key)
            queries = (space.query_columns + query * stride, stride)
            if query + 1 < block.size:
                ahead = _score_some(out, queries, 2, four, keys.size - key, ahead, step)
            else:
                ahead = _score_some(out, queries, 1, four, keys.size - key, ahead, step)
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


@inlined
def attend_few_queries(problem: Problem, results: Softmaxed, work: Pointer, first: int, last: int) -> None:
    """Attend for the heads [first, last). `work` is as large as `attend_blocks`'s."""
    steps = problem.steps
    queries = problem.queries
    width = problem.width
    value_width = problem.value_width
    space = Space(*space_fields(problem, work))
    stride = padded(work, value_width)
    sums = space.rest  # the unnormalised output, (queries, stride)
    value_rows = sums + BLOCK * stride
    peaks = scratch(work, BLOCK)
    totals = scratch(work, BLOCK)
    for head in range(first, last):
        block = Block(*block_fields(problem, work, head, 0))
        q = row_of(problem.query, head, 0, work)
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
                next_keys = rows_ahead(problem.key, block, tile + BLOCK, width)
                add_product(problem, product, LEFT_QUERIES_BY_KEYS, keys, space.words, next_keys)
            is_first = span == start and problem.first_key == 0
            call(steps.merge, results, head * queries, queries, value_width, is_first, sums, stride, peaks, totals)


@range_kernel
def attention_few_forward(posed: Posed, results: Softmaxed, work: Pointer, first: int, last: int) -> None:
    attend_few_queries(assembled(posed), results, work, first, last)
