"""Attention for one query at a time, over a list of its keys. No excluded key is ever read.

This is the sparse path. The dense path uses it too, for a handful of queries and around non-finite values.
"""

from typing import Any

from ..exp import exp
from ..lang.jit import helper, inlined
from ..lang.memory import cast, int_scratch, lanes_of, load, lowest, scratch, splat, store
from ..lang.values import Pointer
from ..lang.vector import first_lanes, max_of, maximum, minimum, quotient, select, sum_of, unpredictable
from ..picked_rows import add_to_rows, add_weighted_rows, dot_rows
from ..random_bits import counter_at, is_kept, key_of
from ..runs import dot, fill, rescale
from ..runtime.kernel import kernel
from ..runtime.launch import range_kernel
from ..softmax.formulas import reciprocal_or_zero, shift_for
from .masks import LIST_CAPACITY, band_of, has_bias, list_keys
from .problem import Gradients, Problem, Softmaxed, row_of


@helper
def dropout_factors(problem: Problem, row: int, keys: Pointer, count: int, out: Pointer, step: int) -> None:
    """0 or the dropout scale for each listed key of a row of weights, `step` elements apart."""
    dropout = problem.dropout
    keyed, key = dropout.origin, key_of(dropout.origin)
    for index in range(count):
        counter = counter_at(dropout.origin, row, problem.keys, keys[index])
        if (counter ^ keyed) >> 32:
            keyed, key = counter, key_of(counter)
        out[index * step] = unpredictable(is_kept(counter, key, dropout.threshold), cast(out, dropout.scale), 0)


@inlined
def _score(problem: Problem, head: int, query: int, keys: Pointer, bias: Pointer, count: int, scores: Pointer) -> Any:
    """Writes the listed keys' scores, padded to whole vectors with -inf. Returns the greatest."""
    table = (row_of(problem.key, head, 0), problem.key.stride)
    dot_rows(scores, row_of(problem.query, head, query), table, keys, count, problem.width)
    peaks = splat(scores, lowest(scores))
    for at in range(0, count, lanes_of(scores)):
        values = load(scores + at) * problem.scale
        if has_bias(problem.mask):
            values += load(bias + at)
        values = select(first_lanes(values, count - at), values, lowest(scores))
        store(scores + at, values)
        peaks = maximum(values, peaks)
    return max_of(peaks)


@helper
def attend_row(problem: Problem, results: Softmaxed, head: int, query: int) -> None:
    like, row = results.output, head * problem.queries + query
    keys, weights = int_scratch(LIST_CAPACITY), scratch(like, LIST_CAPACITY)
    extra = scratch(like, LIST_CAPACITY)  # the bias, and later the dropout factors
    out, values = like + row * problem.value_width, (row_of(problem.value, head, 0), problem.value.stride)
    fill(out, problem.value_width, 0)
    peak, total = lowest(like), cast(like, 0)
    first, stop = band_of(problem, head, query)
    while first < stop:
        count, first = list_keys(problem.mask, head, query, first, stop, keys, extra)
        if count == 0:
            continue
        previous, peak = peak, maximum(_score(problem, head, query, keys, extra, count, weights), peak)
        shift, sums = shift_for(peak), splat(like, 0)
        if total != 0 and peak != previous:
            total *= exp(previous - shift)
            rescale(out, problem.value_width, exp(previous - shift))
        if problem.dropout.threshold:
            dropout_factors(problem, row, keys, count, extra, 1)
        for at in range(0, count, lanes_of(like)):
            exponentials = exp(load(weights + at) - shift)
            sums += exponentials
            store(weights + at, exponentials * load(extra + at) if problem.dropout.threshold else exponentials)
        total += sum_of(sums)
        add_weighted_rows(out, weights, values, keys, count, problem.value_width)
    rescale(out, problem.value_width, reciprocal_or_zero(total))
    results.shifts[row], results.totals[row] = shift_for(peak), total


@inlined
def mean_gradient(problem: Problem, results: Softmaxed, gradients: Gradients, head: int, query: int) -> Any:
    """The weighted mean of the weights' gradients, which equals dy @ output."""
    output = results.output + (head * problem.queries + query) * problem.value_width
    return dot(row_of(gradients.dy, head, query), output, problem.value_width)


@helper
def add_row_gradients(
    problem: Problem, results: Softmaxed, gradients: Gradients, head: int, query: int, first: int, stop: int
) -> None:
    """Adds what one query and its allowed keys in [first, stop) contribute to each gradient."""
    like, row = results.output, head * problem.queries + query
    keys, weights = int_scratch(LIST_CAPACITY), scratch(like, LIST_CAPACITY)
    slopes, extra = scratch(like, LIST_CAPACITY), scratch(like, LIST_CAPACITY)
    q, dy = row_of(problem.query, head, query), row_of(gradients.dy, head, query)
    key_table = (row_of(problem.key, head, 0), problem.key.stride)
    value_table = (row_of(problem.value, head, 0), problem.value.stride)
    shift, inverse = results.shifts[row], reciprocal_or_zero(results.totals[row])
    mean = mean_gradient(problem, results, gradients, head, query)
    band_first, band_stop = band_of(problem, head, query)
    first, stop = maximum(first, band_first), minimum(stop, band_stop)
    while first < stop:
        count, first = list_keys(problem.mask, head, query, first, stop, keys, extra)
        if count == 0:
            continue
        _score(problem, head, query, keys, extra, count, weights)
        dot_rows(slopes, dy, value_table, keys, count, problem.value_width)
        if problem.dropout.threshold:
            dropout_factors(problem, row, keys, count, extra, 1)
        for at in range(0, count, lanes_of(like)):
            weight = exp(load(weights + at) - shift) * inverse
            kept = load(extra + at) if problem.dropout.threshold else splat(like, 1)
            store(slopes + at, weight * (load(slopes + at) * kept - mean) * problem.scale)
            store(weights + at, weight * kept)
        add_weighted_rows(gradients.dq + row * problem.width, slopes, key_table, keys, count, problem.width)
        add_to_rows((gradients.dk, problem.width), keys, slopes, q, count, problem.width)
        add_to_rows((gradients.dv, problem.value_width), keys, weights, dy, count, problem.value_width)


@range_kernel
def attention_csr_forward(problem: Problem, results: Softmaxed, first_row: int, last_row: int) -> None:
    """Rows are numbered across heads."""
    for row in range(first_row, last_row):
        head = quotient(row, problem.queries)
        attend_row(problem, results, head, row - head * problem.queries)


@kernel
def attention_csr_backward(
    problem: Problem, results: Softmaxed, gradients: Gradients, heads: Pointer, first_row: int, last_row: int
) -> None:
    """Rows are numbered across the listed heads, which all share one key and one value matrix."""
    for row in range(first_row, last_row):
        member = quotient(row, problem.queries)
        head, query = heads[member], row - member * problem.queries
        fill(gradients.dq + (head * problem.queries + query) * problem.width, problem.width, 0)
        add_row_gradients(problem, results, gradients, head, query, 0, problem.keys)
