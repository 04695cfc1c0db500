"""One query's allowed keys as a list, and products with the rows that it picks. No excluded key is ever read."""

import math
from typing import Any, NamedTuple

from ..lang.jit import helper, inlined
from ..lang.loops import State, fold
from ..lang.memory import cast, int_scratch, lanes_of, load, load_first, lowest, prefetch, scratch, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import low_bits, maximum, minimum, multiply_add, sums_of, trailing_zeros, without_lowest_bit
from ..routines import call, routine
from ..runs import load_upto, lower_bound, store_upto
from .problem import BLOCK, DENSE, PATTERN, Floats, Heads, Mask, Problem, Words, retyped, row_of
from .readers import as_bias, position_of

_RUNS = 4  # of BLOCK keys, read from a dense mask at a time
LIST_KEYS = _RUNS * BLOCK
LIST_CAPACITY = 2 * LIST_KEYS + BLOCK
Table = tuple[Pointer, int]  # the first row's bytes, and the stride in bytes


class Listed(NamedTuple):
    keys: Words
    entries: Words  # of a pattern with a bias
    bias: Floats
    scores: Floats
    cap_slopes: Floats
    next_key: Words  # one cell: where the following list starts


@primitive
def listed_fields(like: Pointer) -> tuple[Any, ...]:
    floats = [scratch(like, LIST_CAPACITY) for _ in range(3)]
    return int_scratch(LIST_CAPACITY), int_scratch(LIST_KEYS), *floats, int_scratch(1)


@routine
def list_dense(mask: Mask, head: int, query: int, first: int, stop: int, listed: Listed) -> int:
    """Lists about LIST_KEYS of the keys in [first, stop) that a dense mask, or none, allows. Returns how many."""
    count, words = 0, int_scratch(_RUNS)
    while first < stop and count < LIST_KEYS:
        runs, size, unread = maximum(minimum((stop - first) >> 6, _RUNS), 1), minimum(stop - first, BLOCK), count
        if mask.kind == DENSE:
            position = position_of(mask, head, query, first)
            call(mask.read, mask, position, BLOCK * mask.column_stride, runs, size, words, listed.bias + count)
        for run in range(runs):
            word = low_bits(size) & (words[run] if mask.kind == DENSE else -1)
            while word:
                index = trailing_zeros(word)
                listed.keys[count] = first + index
                if mask.has_bias:
                    listed.bias[count] = listed.bias[unread + index]
                count, word = count + 1, without_lowest_bit(word)
            first, unread = first + size, unread + BLOCK
    listed.next_key[0] = first
    return count


@routine
def list_pattern(mask: Mask, head: int, query: int, first: int, stop: int, listed: Listed) -> int:
    indptr, indices, count = mask.indptr + (mask.first_rows[head] + query), mask.indices, 0
    start, end = indptr[0], indptr[1]
    if first > 0:
        start = lower_bound(indices, start, end, first)
    if start < end and indices[end - 1] >= stop:
        end = lower_bound(indices, start, end, stop)
    listed.next_key[0] = stop
    if end - start > LIST_KEYS:
        end = start + LIST_KEYS
        listed.next_key[0] = indices[end]
    if not mask.has_bias:
        for index in range(end - start):
            listed.keys[index] = indices[start + index]
        return end - start  # type: ignore[no-any-return]
    edge_bias = mask.values + mask.offsets[head]
    for entry in range(start, end):
        listed.keys[count], listed.entries[count] = indices[entry], entry
        listed.bias[count] = as_bias(listed.bias, edge_bias[entry])
        count += edge_bias[entry] != -math.inf
    return count


@primitive
def table_of(heads: Heads, head: int) -> Table:
    return heads.data + heads.offsets[head], heads.stride


def _picked(table: Table, key: Any, like: Pointer) -> Pointer:
    return retyped(table[0] + key * table[1], like)


@primitive
def _dot_four(vector: Pointer, width: int, table: Table, following: Table, keys: Pointer, count: int) -> Vector:
    """With the next four keys' rows; past `count`, the last repeats."""
    picks, lanes = [keys[minimum(step, count - 1)] for step in range(4)], lanes_of(vector)
    rows, later = ([_picked(source, key, vector) for key in picks] for source in (table, following))

    def add_products(at: Any, sums: State, read: Any) -> State:
        for row in later:
            prefetch(row + at)
        values = read(vector + at)
        return [multiply_add(values, read(row + at), total) for row, total in zip(rows, sums, strict=True)]

    whole, shift = width & -lanes, lanes.bit_length() - 1
    sums = fold(width >> shift, [splat(vector, 0)] * 4, lambda index, sums: add_products(index * lanes, sums, load))
    sums = fold(
        whole < width, sums, lambda _, sums: add_products(whole, sums, lambda row: load_first(row, width - whole))
    )
    return sums_of(tuple(sums))


@inlined
def dot_listed(
    out: Pointer, vector: Pointer, width: int, scale: float, table: Table, following: Table, keys: Pointer, count: int
) -> None:
    """out[i] = scale * vector @ table[keys[i]]. Meanwhile the same rows of the `following` table are fetched."""
    for index in range(0, count, 4):
        store(out + index, _dot_four(vector, width, table, following, keys + index, count - index) * scale)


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
    """sums += weights @ table[keys]. `sums` is padded to whole registers."""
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
    """rows[keys[i]] += scale * weights[i] * vector, in a contiguous matrix."""
    for index in range(count):
        row, weight = rows + keys[index] * width, weights[index] * cast(rows, scale)
        for at in range(0, width, lanes_of(rows)):
            total = multiply_add(weight, load_upto(vector + at, width - at), load_upto(row + at, width - at))
            store_upto(row + at, total, width - at)


@routine
def score_list(problem: Problem, head: int, query: int, first: int, stop: int, listed: Listed) -> Any:
    """Lists the next keys, and writes their modified scores, followed by a register of -inf. Returns how many."""
    steps, scores = problem.steps, listed.scores
    list_keys = problem.mask.read if problem.mask.kind == PATTERN else steps.find
    count = call(list_keys, problem.mask, head, query, first, stop, listed)
    vector, tables = (
        row_of(problem.query, head, query, scores),
        (table_of(problem.key, head), table_of(problem.value, head)),
    )
    dot_listed(scores, vector, problem.width, problem.scale, tables[0], tables[1], listed.keys, count)
    if steps.modify:
        call(steps.modify, scores, 1, count, problem.softcap, listed.cap_slopes, problem.mask.has_bias, listed.bias)
    store(scores + count, splat(scores, lowest(scores)))
    return count
