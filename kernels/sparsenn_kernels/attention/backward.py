"""Dense attention backward: each tile's weights are recomputed, and feed all the gradients at once."""

from typing import Any, NamedTuple

from ..exp import exp
from ..lang.jit import inlined
from ..lang.memory import int_scratch, lanes_of, load, scratch, store
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, select
from ..routines import call
from ..runs import dot
from ..runtime.launch import range_kernel
from ..softmax.formulas import reciprocal_or_zero
from .gradients import Gradients, Schedule, Task, Unit, close_slab, open_slab, task_fields, unit_fields
from .masks import Keys, keys_fields
from .moves import fetch, fetched
from .problem import (
    BLOCK,
    PATTERN,
    SPAN,
    TILE,
    Block,
    Posed,
    Problem,
    Softmaxed,
    assembled,
    block_fields,
    keys_in_reach,
    padded,
)
from .products import LEFT_KEYS_BY_QUERIES, RIGHT_KEYS_BY_QUERIES, Product
from .tile import Space, add_product, drop, fill_registers, load_block, next_tile_ahead, nothing_ahead, space_fields

BACKWARD_MATRICES = 5


class _Held(NamedTuple):
    """The rest of the workspace. Rows are (BLOCK, a padded width), and columns (a width, BLOCK)."""

    slopes: Pointer  # a tile: the gradients of the weights, and then of the scores
    query_rows: Pointer
    dq_columns: Pointer
    dy_rows: Pointer
    dy_columns: Pointer
    value_rows: Pointer
    # For each query: its weights are exp(score - shift) * inverse, and `mean` is their gradients' weighted mean.
    shifts: Pointer
    inverses: Pointer
    means: Pointer


@primitive
def _held_fields(problem: Problem, rest: Pointer) -> tuple[Any, ...]:
    narrow, wide = (BLOCK * padded(rest, width) for width in (problem.width, problem.value_width))
    parts = [rest]
    for size in (TILE, narrow, narrow, wide, wide):
        parts.append(parts[-1] + size)
    return *parts, *[scratch(rest, BLOCK) for _ in range(3)]


@primitive
def _dbias_ahead(gradients: Gradients, start: int) -> tuple[Pointer, int, int]:
    dbias = gradients.dbias
    nbytes = select(dbias.row_stride != 0, (BLOCK + 1) * dbias.itemsize, 0)
    return dbias.data + start * dbias.itemsize, dbias.row_stride * dbias.itemsize, nbytes


@inlined
def _load_statistics(problem: Problem, results: Softmaxed, block: Block, held: _Held) -> None:
    row = block.head * problem.queries + block.first
    value_width = problem.value_width
    for query in range(block.size):
        held.shifts[query] = results.statistics[2 * (row + query)]
        held.inverses[query] = reciprocal_or_zero(results.statistics[2 * (row + query) + 1])
        dy = held.dy_rows + query * padded(held.dy_rows, value_width)
        held.means[query] = dot(dy, results.output + (row + query) * value_width, value_width)
    for query in range(block.size, block.lanes):
        held.shifts[query] = held.inverses[query] = held.means[query] = 0


@inlined
def _differentiate(problem: Problem, block: Block, keys: Keys, space: Space, held: _Held) -> Any:
    """Turn the weights' gradients into the modified scores'. Return the weights as they were applied."""
    weights = applied = space.scores
    for lane in range(0, block.lanes, lanes_of(weights)):
        shift = load(held.shifts + lane)
        inverse = load(held.inverses + lane)
        for at in range(lane, keys.size * BLOCK, BLOCK):
            store(weights + at, exp(load(weights + at) - shift) * inverse)
    if problem.steps.drop:
        applied = space.bias  # which the scores no longer need
        drop(problem, block, keys, weights, applied)
    for lane in range(0, block.lanes, lanes_of(weights)):
        mean = load(held.means + lane)
        for at in range(lane, keys.size * BLOCK, BLOCK):
            store(held.slopes + at, load(applied + at) * load(held.slopes + at) - load(weights + at) * mean)
    if keys.is_partial:  # a row of NaN must not reach the keys that it excludes
        call(problem.steps.exclude, applied, keys.size, block.lanes, space.words, 0.0)
        call(problem.steps.exclude, held.slopes, keys.size, block.lanes, space.words, 0.0)
    return applied


@inlined
def _add_tile(
    problem: Problem, gradients: Gradients, unit: Unit, block: Block, keys: Keys, space: Space, held: _Held
) -> None:
    """Add a scored tile's terms to each gradient."""
    steps = problem.steps
    sums = gradients.sums
    dbias = gradients.dbias
    slopes = held.slopes
    width = problem.width
    value_width = problem.value_width
    stride = padded(slopes, width)
    value_stride = padded(slopes, value_width)
    dbias_start = unit.dbias_start + block.first * dbias.row_stride + keys.first

    values, step = fetch(problem.value, block.head, keys.first, keys.size, value_width, held.value_rows)
    product = Product(slopes, BLOCK, values, step, 1, held.dy_columns, BLOCK, keys.size, value_width, block.lanes)
    call(steps.multiply, product, False, _dbias_ahead(gradients, dbias_start))
    weights = _differentiate(problem, block, keys, space, held)
    if dbias.add and problem.mask.kind == PATTERN:
        call(dbias.add, dbias, unit.dbias_start, problem.mask, block, keys, space.cursors, slopes)
    elif dbias.add:
        call(steps.turn, space.bias_rows, BLOCK, slopes, BLOCK, keys.size, block.size)
        call(dbias.add, dbias, dbias_start, block.size, keys.size, space.bias_rows)
    if gradients.through_cap:
        call(gradients.through_cap, slopes, keys.size, block.lanes, space.cap_slopes)

    row = unit.first_row + keys.first
    idle = nothing_ahead(slopes)
    dv = sums.dv + row * value_width
    dk = sums.dk + row * width
    product = Product(
        dv, value_width, weights, BLOCK, 1, held.dy_rows, value_stride, keys.size, block.size, value_width
    )
    add_product(problem, product, LEFT_KEYS_BY_QUERIES, keys, space.words, idle)
    product = Product(dk, width, slopes, BLOCK, 1, held.query_rows, stride, keys.size, block.size, width)
    add_product(problem, product, LEFT_KEYS_BY_QUERIES, keys, space.words, idle)
    key_rows, step = fetched(problem.key, block.head, keys.first, width, space.key_rows)
    product = Product(held.dq_columns, BLOCK, key_rows, 1, step, slopes, BLOCK, width, keys.size, block.lanes)
    ahead = next_tile_ahead(problem, block, keys.first - keys.trimmed + BLOCK)
    add_product(problem, product, RIGHT_KEYS_BY_QUERIES, keys, space.words, ahead)


@range_kernel
def attention_dense_backward(
    posed: Posed, results: Softmaxed, gradients: Gradients, schedule: Schedule, work: Pointer, first: int, last: int
) -> None:
    """Compute the gradients of tasks [first, last), in tiles."""
    problem = assembled(posed)
    steps = problem.steps
    width = problem.width
    stride = padded(work, problem.width)
    space = Space(*space_fields(problem, work))
    held = _Held(*_held_fields(problem, space.rest))
    every_key = int_scratch(BLOCK)
    for key in range(BLOCK):
        every_key[key] = key
    for number in range(first, last):
        task = Task(*task_fields(problem, schedule, number))
        for index in range(schedule.first_unit, task.stop_unit):
            unit = Unit(*unit_fields(problem, gradients, schedule, task, index))
            block = Block(*block_fields(problem, work, unit.head, unit.block))
            open_slab(problem, gradients.sums, unit)
            load_block(problem, problem.query, block, width, problem.scale, held.query_rows, space.query_columns)
            load_block(problem, gradients.dy, block, problem.value_width, 1.0, held.dy_rows, held.dy_columns)
            _load_statistics(problem, results, block, held)
            dq = gradients.dq + (block.head * problem.queries + block.first) * width
            start, stop = keys_in_reach(problem, block.head, block.first, block.size)
            for span in range(start, maximum(stop, start + 1), SPAN):  # with no keys, once, to write the zeros
                fill_registers(held.dq_columns, width * BLOCK, 0)
                for tile in range(span, minimum(span + SPAN, stop), BLOCK):
                    found = call(steps.score, problem, block, tile, minimum(stop - tile, BLOCK), tile > start, space)
                    if found == 0:
                        continue
                    keys = Keys(*keys_fields(tile, found))
                    _add_tile(problem, gradients, unit, block, keys, space, held)
                    if gradients.count_additions:
                        call(
                            gradients.count_additions, gradients.sums, unit.first_row + keys.first, every_key, keys.size
                        )
                call(steps.turn, space.key_rows, stride, held.dq_columns, BLOCK, width, block.size)
                is_first = span == start and problem.first_key == 0
                call(gradients.store_rows, dq, block.size, width, is_first, space.key_rows, stride, problem.scale)
            close_slab(problem, gradients, unit)
