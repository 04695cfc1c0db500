"""One query's allowed keys as a list, and their scores. No excluded key is ever read."""

import math
from typing import Any, NamedTuple

from ..lang.jit import inlined
from ..lang.loops import repeat
from ..lang.memory import (
    CACHE_LINE,
    int_scratch,
    lowest,
    prefetch,
    scratch,
    splat,
    store,
)
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import (
    low_bits,
    maximum,
    minimum,
    quotient,
    trailing_zeros,
    without_lowest_bit,
)
from ..routines import call, routine
from ..runs import lower_bound
from .picked import Table, dot_listed, prefetch_row, table_of
from .problem import BLOCK, DENSE, PATTERN, Floats, Mask, Problem, Words, row_of
from .products import prefetch_far
from .readers import as_bias, position_of

_RUNS = 4  # of BLOCK keys, read from a dense mask at a time
LIST_KEYS = _RUNS * BLOCK
LIST_CAPACITY = 2 * LIST_KEYS + BLOCK
NEXT_KEY, UPCOMING = range(2)
_MOST_UPCOMING = 32
# Among all the picked rows the CPU loses track of the arrays that are read in order, so those are prefetched too.
ENTRIES_AHEAD = 64
ROWS_AHEAD = 4


class Listed(NamedTuple):
    keys: Words
    entries: Words  # of a pattern with a bias
    bias: Floats
    scores: Floats
    cap_slopes: Floats
    upcoming: Words  # the keys of a pattern's next entries
    state: Words  # NEXT_KEY, where the following list starts, and UPCOMING, how many of those there are


@primitive
def listed_fields(like: Pointer) -> tuple[Any, ...]:
    floats = [scratch(like, LIST_CAPACITY) for _ in range(3)]
    return int_scratch(LIST_CAPACITY), int_scratch(LIST_KEYS), *floats, int_scratch(_MOST_UPCOMING), int_scratch(2)


@routine
def list_dense(mask: Mask, head: int, query: int, first: int, stop: int, listed: Listed) -> int:
    """List about LIST_KEYS of the keys in [first, stop) that a dense mask, or none, allows. Return how many."""
    count = 0
    words = int_scratch(_RUNS)
    while first < stop and count < LIST_KEYS:
        runs = maximum(minimum((stop - first) >> 6, _RUNS), 1)
        size = minimum(stop - first, BLOCK)
        unread = count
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
                count = count + 1
                word = without_lowest_bit(word)
            first = first + size
            unread = unread + BLOCK
    listed.state[NEXT_KEY] = first
    listed.state[UPCOMING] = 0
    return count


@routine
def list_pattern(mask: Mask, head: int, query: int, first: int, stop: int, listed: Listed) -> int:
    indptr = mask.indptr + (mask.first_rows[head] + query)
    indices = mask.indices
    count = 0
    start = indptr[0]
    end = indptr[1]
    prefetch(indices + (end + ENTRIES_AHEAD))
    if first > 0:
        start = lower_bound(indices, start, end, first)
    if start < end and indices[end - 1] >= stop:
        end = lower_bound(indices, start, end, stop)
    listed.state[NEXT_KEY] = stop
    if end - start > LIST_KEYS:
        end = start + LIST_KEYS
        listed.state[NEXT_KEY] = indices[end]
    listed.state[UPCOMING] = upcoming = maximum(minimum(end - start, minimum(mask.foreseen - end, _MOST_UPCOMING)), 0)
    for index in range(upcoming):
        listed.upcoming[index] = indices[end + index]
    if not mask.has_bias:
        for index in range(end - start):
            listed.keys[index] = indices[start + index]
        return end - start  # type: ignore[no-any-return]
    edge_bias = mask.values + mask.offsets[head]
    prefetch(edge_bias + (end + ENTRIES_AHEAD))
    for entry in range(start, end):
        listed.keys[count] = indices[entry]
        listed.entries[count] = entry
        listed.bias[count] = as_bias(listed.bias, edge_bias[entry])
        count += edge_bias[entry] != -math.inf
    return count


@primitive
def prefetch_upcoming(table: Table, nbytes: Any, listed: Listed) -> None:
    """Prefetch the next query's rows, which are picked at random from a table too large for the cache."""
    lines = quotient(nbytes + (CACHE_LINE - 1), CACHE_LINE)

    def prefetch_picked(index: Vector) -> None:
        row = table[0] + listed.upcoming[index] * table[1]
        prefetch_far(row + (nbytes - 1))  # a row that starts within a line reaches one more
        repeat(lines - 1, lambda line: prefetch_far(row + (line + 1) * CACHE_LINE))
        prefetch_far(row)

    repeat(listed.state[UPCOMING], prefetch_picked)


@inlined
def score_list(problem: Problem, head: int, query: int, first: int, stop: int, listed: Listed) -> Any:
    """List the next keys, and write their modified scores and then a register of -inf. Return how many."""
    steps = problem.steps
    scores = listed.scores
    list_keys = problem.mask.read if problem.mask.kind == PATTERN else steps.find
    count = call(list_keys, problem.mask, head, query, first, stop, listed)
    keys = table_of(problem.key, head)
    prefetch_row(row_of(problem.query, head, query + ROWS_AHEAD, scores), problem.width)
    prefetch_upcoming(keys, problem.width * problem.key.itemsize, listed)
    dot_listed(
        scores, row_of(problem.query, head, query, scores), problem.width, problem.scale, keys, listed.keys, count
    )
    prefetch_upcoming(table_of(problem.value, head), problem.value_width * problem.value.itemsize, listed)
    if steps.modify:
        call(steps.modify, scores, 1, count, problem.softcap, listed.cap_slopes, problem.mask.has_bias, listed.bias)
    store(scores + count, splat(scores, lowest(scores)))
    return count
