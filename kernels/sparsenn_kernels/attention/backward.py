"""Dense attention backward: each tile's weights are recomputed, and feed all three gradients at once."""

from ..exp import exp
from ..lang.jit import helper, merged
from ..lang.memory import aligned, cast, int_scratch, lanes_of, load, scratch, store
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..runs import fill
from ..runtime.kernel import kernel
from ..softmax.formulas import reciprocal_or_zero
from ..tiles import multiply, pack, transpose
from .problem import BLOCK, Gradients, Problem, Softmaxed, row_of
from .rows import add_row_gradients, mean_gradient
from .tile import (
    TILE,
    Block,
    exclude,
    find_keys,
    is_finite,
    is_handful,
    load_columns,
    nearby_rows,
    numbered_block,
    padded,
    score,
    start_block,
    tile_dropout_factors,
)


def backward_workspace(width: int, value_width: int) -> int:
    return 3 * TILE + BLOCK * (4 * width + 2 * value_width + 128)


@helper
def _differentiate(
    weights: Pointer, slopes: Pointer, factors: Pointer, has_dropout: bool, keys: int, lanes: int, stats: Pointer
) -> None:
    """Scores become the weights as applied, and the weights' gradients become the scores' gradients."""
    for column in range(0, lanes, lanes_of(weights, 2)):
        shift, inverse = load(stats + column, 2), load(stats + (BLOCK + column), 2)
        mean = load(stats + (2 * BLOCK + column), 2)
        for at in range(column, keys * BLOCK, BLOCK):
            weight, slope = exp(load(weights + at, 2) - shift) * inverse, load(slopes + at, 2)
            applied = weight
            if has_dropout:
                applied, slope = weight * load(factors + at, 2), slope * load(factors + at, 2)
            store(weights + at, applied)
            store(slopes + at, weight * (slope - mean))


@merged
def _add_by_rows(
    problem: Problem, results: Softmaxed, gradients: Gradients, block: Block, first: int, stop: int
) -> None:
    for query in range(block.first, block.first + block.size):
        add_row_gradients(problem, results, gradients, block.head, query, first, stop)


@merged
def _add_block_gradients(
    problem: Problem, results: Softmaxed, gradients: Gradients, block: Block, work: Pointer
) -> None:
    width, value_width, head = problem.width, problem.value_width, block.head
    weights, slopes, extra = work, work + TILE, work + 2 * TILE  # extra: the bias, then the dropout factors
    q_columns = extra + TILE
    dq_columns = q_columns + width * BLOCK
    dy_columns = dq_columns + width * BLOCK
    q_rows = (dy_columns + value_width * BLOCK, padded(work, width))
    dy_rows = (q_rows[0] + q_rows[1] * BLOCK, padded(work, value_width))
    spare = dy_rows[0] + dy_rows[1] * BLOCK
    stats, words, cursors = scratch(work, 192), int_scratch(BLOCK), int_scratch(BLOCK)

    load_columns(q_columns, problem.query, block, width, problem.scale)
    load_columns(dy_columns, gradients.dy, block, value_width, 1.0)
    pack(q_rows, (row_of(problem.query, head, block.first), problem.query.stride), block.size, width, problem.scale)
    pack(dy_rows, (row_of(gradients.dy, head, block.first), gradients.dy.stride), block.size, value_width, 1.0)
    fill(dq_columns, width * BLOCK, 0)
    fill(stats, 3 * BLOCK, 0)
    row = head * problem.queries + block.first
    for index in range(block.size):
        stats[index] = results.shifts[row + index]
        stats[BLOCK + index] = reciprocal_or_zero(results.totals[row + index])
        stats[2 * BLOCK + index] = mean_gradient(problem, results, gradients, head, block.first + index)
    rows_are_finite = is_finite(q_rows, block.size, width) and is_finite(dy_rows, block.size, value_width)

    start, stop = start_block(problem, block, cursors)
    for first in range(start, stop, BLOCK):
        keys = find_keys(problem, block, first, minimum(stop - first, BLOCK), words, cursors, extra)
        if keys.size == 0:
            continue
        key_rows = nearby_rows(problem.key, head, keys, width, spare)
        if keys.is_partial and not (rows_are_finite and is_finite(key_rows, keys.size, width)):
            _add_by_rows(problem, results, gradients, block, keys.first, keys.first + keys.size)
            continue
        score(weights, key_rows, q_columns, width, block, keys, words, extra)
        values = (row_of(problem.value, head, keys.first), problem.value.stride, 1)
        multiply((slopes, BLOCK), values, (dy_columns, BLOCK), keys.size, value_width, block.lanes, False)
        if problem.dropout.threshold:
            tile_dropout_factors(problem, block, keys, extra)
        _differentiate(weights, slopes, extra, problem.dropout.threshold != 0, keys.size, block.lanes, stats)
        if keys.is_partial:  # a row of NaN must not reach the keys that it excludes
            exclude(weights, block, keys.size, words, cast(work, 0))
            exclude(slopes, block, keys.size, words, cast(work, 0))
        dv, dk = (gradients.dv + keys.first * value_width, value_width), (gradients.dk + keys.first * width, width)
        multiply(dv, (weights, BLOCK, 1), dy_rows, keys.size, block.size, value_width, True)
        multiply(dk, (slopes, BLOCK, 1), q_rows, keys.size, block.size, width, True)
        multiply(
            (dq_columns, BLOCK), (key_rows[0], 1, key_rows[1]), (slopes, BLOCK), width, keys.size, block.lanes, True
        )
    transpose((gradients.dq + row * width, width), (dq_columns, BLOCK), width, block.size, problem.scale, True)


@kernel
def attention_dense_backward(
    problem: Problem, results: Softmaxed, gradients: Gradients, heads: Pointer, work: Pointer, first: int, last: int
) -> None:
    """Blocks are numbered across the listed heads, which all share one key and one value matrix."""
    per_head = quotient(problem.queries + BLOCK - 1, BLOCK)
    for number in range(first, last):
        member = quotient(number, per_head)
        block = numbered_block(problem, work, heads[member], number - member * per_head)
        row = block.head * problem.queries + block.first
        fill(gradients.dq + row * problem.width, block.size * problem.width, 0)
        if is_handful(work, block):
            _add_by_rows(problem, results, gradients, block, 0, problem.keys)
        else:
            _add_block_gradients(problem, results, gradients, block, aligned(work))
