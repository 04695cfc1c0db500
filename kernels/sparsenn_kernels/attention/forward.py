"""Dense attention forward: each block of queries sweeps its tiles of keys with a running softmax."""

from ..exp import exp
from ..lang.jit import inlined
from ..lang.memory import lanes_of, load, lowest, scratch, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import halves, joined, maximum, minimum, quotient, to_bits
from ..routines import call
from ..runtime.launch import range_kernel
from ..softmax.formulas import shift_for
from .masks import Keys, keys_fields
from .moves import fetch
from .problem import BLOCK, SPAN, Block, Posed, Problem, Softmaxed, assembled, block_fields, keys_in_reach, padded
from .products import RIGHT_KEYS_BY_QUERIES, Product
from .tile import Space, add_product, drop, fill_registers, load_block, next_tile_ahead, space_fields

FORWARD_MATRICES = 2
_KEYS_AT_ONCE = 4  # to fill the gaps in exp's long chain of steps


@primitive
def _raised(peak: Vector, scores: Pointer) -> Vector:
    """Return the greatest of `peak` and four keys' scores. NaN is passed over, and reaches the total instead."""
    first, second, third, fourth = (load(scores + key * BLOCK) for key in range(_KEYS_AT_ONCE))
    floor = splat(scores, lowest(scores))
    pairs = maximum(first, maximum(second, floor)), maximum(third, maximum(fourth, floor))
    return maximum(maximum(*pairs), peak)  # type: ignore[no-any-return]


@primitive
def _to_weights(scores: Pointer, shift: Vector) -> Vector:
    """Exponentiate four keys' scores in place, and return their sum."""
    rows = [scores + key * BLOCK for key in range(_KEYS_AT_ONCE)]
    shifted = [load(row) - shift for row in rows]
    low, high = halves(exp(joined(joined(*shifted[:2]), joined(*shifted[2:]))))
    for row, weights in zip(rows, (*halves(low), *halves(high)), strict=True):
        store(row, weights)
    left, right = halves(low + high)
    return left + right


@inlined
def _exponentiate(scores: Pointer, keys: int, peaks: Pointer, totals: Pointer, sums: Pointer, value_width: int) -> None:
    """Turn one register of queries' scores into weights under the new running maximum, and rescale the sums."""
    stop = ((keys + _KEYS_AT_ONCE - 1) & -_KEYS_AT_ONCE) * BLOCK
    for at in range(keys * BLOCK, stop, BLOCK):
        store(scores + at, splat(scores, lowest(scores)))
    peak = previous = load(peaks)
    for at in range(0, stop, _KEYS_AT_ONCE * BLOCK):
        peak = _raised(peak, scores + at)
    shift = shift_for(peak)
    total = splat(scores, 0)
    for at in range(0, stop, _KEYS_AT_ONCE * BLOCK):
        total += _to_weights(scores + at, shift)
    correction = exp(previous - shift)
    store(peaks, peak)
    store(totals, load(totals) * correction + total)
    if to_bits((peak != previous) & (previous != lowest(scores))):
        for at in range(0, value_width * BLOCK, BLOCK):
            store(sums + at, load(sums + at) * correction)


@inlined
def attend_blocks(problem: Problem, results: Softmaxed, work: Pointer, first: int, last: int) -> None:
    """Attend for the blocks of queries [first, last), which are numbered across heads."""
    steps = problem.steps
    value_width = problem.value_width
    stride = padded(work, problem.value_width)
    space = Space(*space_fields(problem, work))
    sums = space.rest  # the unnormalised output, (value_width, BLOCK)
    value_rows = sums + stride * BLOCK  # (BLOCK, value_width); at the end of a span, the sums as rows
    peaks = scratch(work, BLOCK)
    totals = scratch(work, BLOCK)
    per_head = quotient(problem.queries + BLOCK - 1, BLOCK)
    for number in range(first, last):
        head = quotient(number, per_head)
        block = Block(*block_fields(problem, work, head, number - head * per_head))
        load_block(problem, problem.query, block, problem.width, problem.scale, space.key_rows, space.query_columns)
        start, stop = keys_in_reach(problem, head, block.first, block.size)
        for span in range(start, maximum(stop, start + 1), SPAN):  # with no keys, once, to write the zeros
            fill_registers(sums, value_width * BLOCK, 0)
            fill_registers(peaks, BLOCK, lowest(work))
            fill_registers(totals, BLOCK, 0)
            for tile in range(span, minimum(span + SPAN, stop), BLOCK):
                found = call(steps.score, problem, block, tile, minimum(stop - tile, BLOCK), tile > start, space)
                if found == 0:
                    continue
                keys = Keys(*keys_fields(tile, found))
                for lane in range(0, block.lanes, lanes_of(work)):
                    _exponentiate(space.scores + lane, keys.size, peaks + lane, totals + lane, sums + lane, value_width)
                if steps.drop:
                    drop(problem, block, keys, space.scores, space.scores)
                values, step = fetch(problem.value, head, keys.first, keys.size, value_width, value_rows)
                product = Product(
                    sums, BLOCK, values, 1, step, space.scores, BLOCK, value_width, keys.size, block.lanes
                )
                ahead = next_tile_ahead(problem, block, tile + BLOCK)
                add_product(problem, product, RIGHT_KEYS_BY_QUERIES, keys, space.words, ahead)
            call(steps.turn, value_rows, stride, sums, BLOCK, value_width, block.size)
            row = head * problem.queries + block.first
            is_first = span == start and problem.first_key == 0
            call(steps.merge, results, row, block.size, value_width, is_first, value_rows, stride, peaks, totals)


@range_kernel
def attention_dense_forward(posed: Posed, results: Softmaxed, work: Pointer, first: int, last: int) -> None:
    attend_blocks(assembled(posed), results, work, first, last)
