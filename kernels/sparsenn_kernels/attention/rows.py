"""Attention for one query at a time, over a list of its keys: the sparse path.

The dense path uses it too, for a handful of queries. All inputs are in the compute type.
"""

from ..exp import exp
from ..lang.jit import inlined
from ..lang.memory import lanes_of, load, lowest, scratch, splat, store
from ..lang.values import Pointer
from ..lang.vector import max_of, maximum, quotient, sum_of
from ..random_bits import counter_at
from ..routines import call
from ..runs import dot
from ..runtime.launch import range_kernel
from ..softmax.formulas import reciprocal_or_zero, shift_for
from .gradients import Gradients, Schedule, Task, Unit, close_slab, open_slab, task_fields, unit_fields
from .lists import LIST_CAPACITY, NEXT_KEY, ROWS_AHEAD, Listed, listed_fields, prefetch_upcoming, score_list
from .picked import add_to_listed, add_weighted, dot_listed, prefetch_row, table_of
from .problem import (
    PATTERN,
    SPAN,
    Block,
    Posed,
    Problem,
    Softmaxed,
    assembled,
    block_fields,
    bytes_of,
    itemsize_of,
    keys_in_reach,
    padded,
    row_of,
)
from .tile import fill_registers


def row_workspace(width: int, value_width: int) -> int:
    return max(width, value_width) + 16


@inlined
def exponentiate_row(scores: Pointer, count: int, peak: Pointer, total: Pointer, sums: Pointer, stride: int) -> None:
    """Turn scores into weights under the new running maximum, and rescale the total and the sums."""
    peaks = splat(scores, peak[0])
    for at in range(0, count, lanes_of(scores)):
        peaks = maximum(load(scores + at), peaks)
    previous = peak[0]
    peak[0] = max_of(peaks)
    shift = shift_for(peak[0])
    added = splat(scores, 0)
    if total[0] != 0 and peak[0] != previous:
        correction = exp(previous - shift)
        total[0] *= correction
        for at in range(0, stride, lanes_of(sums)):
            store(sums + at, load(sums + at) * correction)
    for at in range(0, count, lanes_of(scores)):
        weights = exp(load(scores + at) - shift)
        store(scores + at, weights)
        added += weights
    total[0] += sum_of(added)


@range_kernel
def attention_csr_forward(posed: Posed, results: Softmaxed, sums: Pointer, first_row: int, last_row: int) -> None:
    """Attend for queries [first, last), which are numbered across heads."""
    problem = assembled(posed)
    steps = problem.steps
    value_width = problem.value_width
    stride = padded(sums, problem.value_width)
    listed = Listed(*listed_fields(sums))
    peak = scratch(sums, 1)
    total = scratch(sums, 1)
    for row in range(first_row, last_row):
        head = quotient(row, problem.queries)
        query = row - head * problem.queries
        is_first = problem.first_key == 0
        first, stop = keys_in_reach(problem, head, query, 1)
        prefetch_row(results.output + (row + ROWS_AHEAD) * value_width, value_width)
        while is_first or first < stop:  # a span of allowed keys at a time
            fill_registers(sums, stride, 0)
            peak[0] = lowest(sums)
            total[0] = 0
            summed = 0
            while first < stop and summed < SPAN:
                count = score_list(problem, head, query, first, stop, listed)
                first = listed.state[NEXT_KEY]
                summed = summed + count
                if count == 0:
                    continue
                exponentiate_row(listed.scores, count, peak, total, sums, stride)
                if steps.drop:
                    counter = counter_at(problem.dropout.origin, row, problem.keys, 0)
                    call(steps.drop, problem.dropout, counter, listed.keys, count, listed.scores, listed.scores)
                add_weighted(sums, value_width, listed.scores, table_of(problem.value, head), listed.keys, count)
            call(steps.merge, results, row, 1, value_width, is_first, sums, stride, peak, total)
            is_first = False


@inlined
def _add_list(
    problem: Problem,
    results: Softmaxed,
    gradients: Gradients,
    unit: Unit,
    query: int,
    listed: Listed,
    count: int,
    dq: Pointer,
) -> None:
    """Add the terms of a scored list to each gradient. Those of `dq` still lack the scale."""
    width = problem.width
    value_width = problem.value_width
    head = unit.head
    dbias = gradients.dbias
    row = head * problem.queries + query
    keys = listed.keys
    slopes = scratch(dq, LIST_CAPACITY)
    dk = gradients.sums.dk + unit.first_row * width
    dv = gradients.sums.dv + unit.first_row * value_width
    dy = row_of(gradients.dy, head, query, dq)
    prefetch_row(row_of(gradients.dy, head, query + ROWS_AHEAD, dq), value_width)
    prefetch_row(results.output + (row + ROWS_AHEAD) * value_width, value_width)
    prefetch_row(gradients.dq + (row + ROWS_AHEAD) * width, width)
    dk_bytes = width * itemsize_of(dk)
    dv_bytes = value_width * itemsize_of(dv)
    dot_listed(slopes, dy, value_width, 1.0, table_of(problem.value, head), keys, count)

    prefetch_upcoming((bytes_of(dk), dk_bytes), dk_bytes, listed)
    shift = results.statistics[2 * row]
    inverse = reciprocal_or_zero(results.statistics[2 * row + 1])
    weights = applied = listed.scores
    for at in range(0, count, lanes_of(dq)):
        store(weights + at, exp(load(weights + at) - shift) * inverse)
    if problem.steps.drop:
        applied = listed.bias  # which the scores no longer need
        counter = counter_at(problem.dropout.origin, row, problem.keys, 0)
        call(problem.steps.drop, problem.dropout, counter, keys, count, weights, applied)
    mean = dot(dy, results.output + row * value_width, value_width)  # of the weights' gradients, weighted
    for at in range(0, count, lanes_of(dq)):
        store(slopes + at, load(applied + at) * load(slopes + at) - load(weights + at) * mean)
    if dbias.add:
        places = listed.entries if problem.mask.kind == PATTERN else keys
        call(dbias.add, dbias, unit.dbias_start + query * dbias.row_stride, places, count, slopes)
    if gradients.through_cap:
        call(gradients.through_cap, slopes, 1, count, listed.cap_slopes)

    add_weighted(dq, width, slopes, table_of(problem.key, head), keys, count)
    prefetch_upcoming((bytes_of(dv), dv_bytes), dv_bytes, listed)
    add_to_listed(dk, width, slopes, problem.scale, row_of(problem.query, head, query, dq), keys, count)
    add_to_listed(dv, value_width, applied, 1.0, dy, keys, count)
    if gradients.count_additions:
        call(gradients.count_additions, gradients.sums, unit.first_row, keys, count)


@range_kernel
def attention_csr_backward(
    posed: Posed, results: Softmaxed, gradients: Gradients, schedule: Schedule, sums: Pointer, first: int, last: int
) -> None:
    """Compute the gradients of tasks [first, last), a query at a time."""
    problem = assembled(posed)
    width = problem.width
    stride = padded(sums, problem.width)
    listed = Listed(*listed_fields(sums))
    for number in range(first, last):
        task = Task(*task_fields(problem, schedule, number))
        for index in range(schedule.first_unit, task.stop_unit):
            unit = Unit(*unit_fields(problem, gradients, schedule, task, index))
            block = Block(*block_fields(problem, sums, unit.head, unit.block))
            open_slab(problem, gradients.sums, unit)
            for query in range(block.first, block.first + block.size):
                dq = gradients.dq + (unit.head * problem.queries + query) * width
                is_first = problem.first_key == 0
                key, stop = keys_in_reach(problem, unit.head, query, 1)
                while is_first or key < stop:  # a span of allowed keys at a time
                    fill_registers(sums, stride, 0)
                    summed = 0
                    while key < stop and summed < SPAN:
                        count = score_list(problem, unit.head, query, key, stop, listed)
                        key = listed.state[NEXT_KEY]
                        summed = summed + count
                        if count:
                            _add_list(problem, results, gradients, unit, query, listed, count, sums)
                    call(gradients.store_rows, dq, 1, width, is_first, sums, stride, problem.scale)
                    is_first = False
            close_slab(problem, gradients, unit)
