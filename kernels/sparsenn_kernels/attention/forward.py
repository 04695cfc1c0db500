"""Dense attention forward: each block of queries sweeps its tiles of keys with a running softmax."""

from ..exp import exp
from ..lang.jit import helper, inlined, merged
from ..lang.memory import int_scratch, lanes_of, load, lowest, scratch, splat, store
from ..lang.values import Pointer, Vector
from ..lang.vector import halves, joined, maximum, minimum, quotient, to_bits
from ..runs import fill
from ..runtime.launch import range_kernel
from ..softmax.formulas import reciprocal_or_zero, shift_for
from ..tiles import multiply, transpose
from .problem import BLOCK, Problem, Softmaxed, row_of
from .rows import attend_row
from .tile import (
    TILE,
    Block,
    find_keys,
    is_finite,
    is_handful,
    load_columns,
    nearby_rows,
    numbered_block,
    score,
    start_block,
    tile_dropout_factors,
)


def forward_workspace(width: int, value_width: int) -> int:
    return 2 * TILE + BLOCK * (width + 2 * value_width + 64)


@inlined
def _scale_columns(columns: Pointer, rows: int, factors: Vector) -> None:
    for row in range(rows):
        store(columns + row * BLOCK, load(columns + row * BLOCK, 2) * factors)


@helper
def _exponentiate(
    scores: Pointer, keys: int, lanes: int, running: tuple[Pointer, Pointer, Pointer], value_width: int
) -> None:
    """Turns scores into weights under the new running maximum, and rescales what is already summed."""
    peaks, totals, sums = running
    for column in range(0, lanes, lanes_of(scores, 2)):
        previous, at = load(peaks + column, 2), scores + column
        peak, other = previous, load(at + (keys - 1) * BLOCK, 2)
        for key in range(0, keys - 1, 2):
            peak, other = maximum(load(at + key * BLOCK, 2), peak), maximum(load(at + (key + 1) * BLOCK, 2), other)
        peak = maximum(other, peak)
        shift, total = shift_for(peak), splat(scores, 0, 2)
        for key in range(0, keys - 1, 2):  # two at once, to fill the gaps in exp's long chain of steps
            row, next_row = at + key * BLOCK, at + (key + 1) * BLOCK
            weights, next_weights = halves(exp(joined(load(row, 2) - shift, load(next_row, 2) - shift)))
            store(row, weights)
            store(next_row, next_weights)
            total += weights + next_weights
        if keys & 1:
            weights = exp(load(at + (keys - 1) * BLOCK, 2) - shift)
            store(at + (keys - 1) * BLOCK, weights)
            total += weights
        correction = exp(previous - shift)
        store(peaks + column, peak)
        store(totals + column, load(totals + column, 2) * correction + total)
        if to_bits((peak != previous) & (previous != lowest(scores))):
            _scale_columns(sums + column, value_width, correction)


@inlined
def _apply_factors(weights: Pointer, factors: Pointer, keys: int, lanes: int) -> None:
    for key in range(keys):
        for at in range(key * BLOCK, key * BLOCK + lanes, lanes_of(weights, 2)):
            store(weights + at, load(weights + at, 2) * load(factors + at, 2))


@merged
def _attend_block(problem: Problem, results: Softmaxed, block: Block, work: Pointer) -> bool:
    """Returns False, having written nothing, if a non-finite value lies where some query must ignore it."""
    width, value_width, head = problem.width, problem.value_width, block.head
    scores, extra = work, work + TILE  # the bias, and later the dropout factors
    columns = extra + TILE
    sums = columns + width * BLOCK  # the unnormalised output, (value_width, BLOCK)
    spare = sums + value_width * BLOCK
    peaks, totals = scratch(work, BLOCK), scratch(work, BLOCK)
    words, cursors = int_scratch(BLOCK), int_scratch(BLOCK)
    load_columns(columns, problem.query, block, width, problem.scale)
    fill(sums, value_width * BLOCK, 0)
    if block.product_lanes < block.lanes:  # subnormal leftovers would be slow
        fill(scores, TILE, 0)
    fill(peaks, BLOCK, lowest(work))
    fill(totals, BLOCK, 0)

    start, stop = start_block(problem, block, cursors)
    for first in range(start, stop, BLOCK):
        keys = find_keys(problem, block, first, minimum(stop - first, BLOCK), words, cursors, extra)
        if keys.size == 0:
            continue
        score(
            scores,
            (row_of(problem.key, head, keys.first), problem.key.stride),
            columns,
            width,
            block,
            keys,
            words,
            extra,
        )
        _exponentiate(scores, keys.size, block.lanes, (peaks, totals, sums), value_width)
        if problem.dropout.threshold:
            tile_dropout_factors(problem, block, keys, extra)
            _apply_factors(scores, extra, keys.size, block.lanes)
        values = nearby_rows(problem.value, head, keys, value_width, spare)
        if keys.is_partial and not is_finite(values, keys.size, value_width):
            return False
        multiply(
            (sums, BLOCK), (values[0], 1, values[1]), (scores, BLOCK), value_width, keys.size, block.product_lanes, True
        )

    row = head * problem.queries + block.first
    for column in range(0, block.lanes, lanes_of(work, 2)):
        _scale_columns(sums + column, value_width, reciprocal_or_zero(load(totals + column, 2)))
    transpose((results.output + row * value_width, value_width), (sums, BLOCK), value_width, block.size, 1.0, False)
    for index in range(block.size):
        results.shifts[row + index], results.totals[row + index] = shift_for(peaks[index]), totals[index]
    return True


@range_kernel
def attention_dense_forward(problem: Problem, results: Softmaxed, work: Pointer, first: int, last: int) -> None:
    """Blocks are numbered across heads."""
    per_head = quotient(problem.queries + BLOCK - 1, BLOCK)
    for number in range(first, last):
        head = quotient(number, per_head)
        block = numbered_block(problem, work, head, number - head * per_head)
        if is_handful(work, block) or not _attend_block(problem, results, block, work):
            for query in range(block.first, block.first + block.size):
                attend_row(problem, results, head, query)
