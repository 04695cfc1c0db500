"""Reductions over the edges of each span, into that span's row of the result.

A span `is_whole` if it has all of its node's edges. Otherwise the caller joins the spans' rows, and finishes them.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..csr import Csr
from ..drivers.along import named
from ..lang.jit import inlined
from ..lang.loops import fold
from ..lang.memory import cast, lanes_of, load, load_first, prefetch, splat, store, store_first
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector
from ..lang.vector import lane_count, maximum, minimum, quotient, select
from ..picked_rows import LIST_PADDING, NEXT_LISTS_ROWS, prefetch_like, ragged_weighted_sum, weighted_sum
from ..runs import fill, rescale
from ..runtime.launch import RangeKernel, range_kernel
from .spans import Messages, Spans, prefetch_edges, weights_of

Vectors = Sequence[Vector]
Step = Callable[[Messages, Vector, Vectors, Vectors], Vectors]  # (messages, weight, features, state) -> state
Finish = Callable[[Vectors, Vectors], Vectors]  # (the node's own features, state) -> results
_WIDE_CHANNELS = 256  # from which spans are summed one at a time, so that a row's pieces are read in quick succession


class _Block(NamedTuple):
    """Some columns of one head, for the spans of one job."""

    first_span: int
    last_span: int
    head: int
    column: int


@primitive
def _half_register(like: Pointer) -> Vector:
    """Return half a register of zeros, for short rows: a masked load is slow if any lane is on a second cache line."""
    return as_vector(0, like.dtype, lanes_of(like) // 2)


@inlined
def _sum_block(
    zeros: Vector, spans: Spans, messages: Messages, table: Pointer, out: Pointer, block: _Block, ragged: int
) -> int:
    """Sum as many columns as `zeros` has lanes, or the fewer that are `ragged`. Return how many that is."""
    width = messages.heads * messages.channels
    columns = table + block.column
    for span in range(block.first_span, block.last_span):
        start = spans.starts[span]
        count = spans.stops[span] - start
        weights = weights_of(messages, block.head, start)
        picks = spans.neighbors + start
        prefetch_edges(picks, weights)
        if ragged > 0:
            total = ragged_weighted_sum(zeros, weights, (columns, width), picks, count, ragged, NEXT_LISTS_ROWS)
            store_first(out + (span * width + block.column), total, ragged)
        else:
            whole = weighted_sum(zeros, weights, columns, width, picks, count, NEXT_LISTS_ROWS)
            store(out + (span * width + block.column), whole)
    return ragged if ragged > 0 else lane_count(zeros)


@inlined
def _sum_column(spans: Spans, messages: Messages, table: Pointer, out: Pointer, block: _Block) -> None:
    """Sum features of width 1."""
    for span in range(block.first_span, block.last_span):
        start = spans.starts[span]
        count = spans.stops[span] - start
        weights = weights_of(messages, 0, start)
        total = 0.0
        for index in range(count):
            total += weights[index] * table[spans.neighbors[start + index]]
        out[span] = total


@inlined
def _sum_spans(spans: Spans, messages: Messages, table: Pointer, out: Pointer, first_span: int, last_span: int) -> None:
    """The spans share each choice of a block of columns."""
    lanes = lanes_of(out)
    for head in range(messages.heads):
        left = messages.channels
        while left > 0:
            block = _Block(first_span, last_span, head, (head + 1) * messages.channels - left)
            if left >= 8 * lanes:
                left -= _sum_block(splat(out, 0, 8), spans, messages, table, out, block, 0)
            elif left >= 4 * lanes:
                left -= _sum_block(splat(out, 0, 4), spans, messages, table, out, block, 0)
            elif left >= 2 * lanes:
                left -= _sum_block(splat(out, 0, 2), spans, messages, table, out, block, 0)
            elif left > lanes:
                left -= _sum_block(splat(out, 0, 2), spans, messages, table, out, block, left)
            elif left == lanes:
                left -= _sum_block(splat(out, 0), spans, messages, table, out, block, 0)
            elif 2 * left > lanes:
                left -= _sum_block(splat(out, 0), spans, messages, table, out, block, left)
            else:
                left -= _sum_block(_half_register(out), spans, messages, table, out, block, left)


@range_kernel
def sum_edges(
    spans: Spans, messages: Messages, table: Pointer, out: Pointer, is_mean: bool, first: int, last: int
) -> None:
    """The sparse product, with a weight for each head."""
    width = messages.heads * messages.channels
    for job in range(first, last):
        first_span = spans.jobs[job]
        last_span = spans.jobs[job + 1]
        if width == 1:
            _sum_column(spans, messages, table, out, _Block(first_span, last_span, 0, 0))
        else:
            together = 1 if messages.channels >= _WIDE_CHANNELS else maximum(last_span - first_span, 1)
            for span in range(first_span, last_span, together):
                _sum_spans(spans, messages, table, out, span, span + together)
        if is_mean:
            for span in range(first_span, last_span):
                rescale(out + span * width, width, 1 / maximum(spans.stops[span] - spans.starts[span], 1))


@range_kernel
def scatter_edges(
    sources: Pointer,
    targets: Pointer,
    weights: Pointer,
    x: Pointer,
    totals: Pointer,
    num_edges: int,
    num_nodes: int,
    parts: int,
    first: int,
    last: int,
) -> None:
    """Scatter-add `weight[e] * x[s]`, for features of width 1. Each part of the edges has float64 totals of its own.

    Such small tables stay in cache, and a loop over each node's few edges would mispredict its end every time.
    """
    for part in range(first, last):
        sums = totals + part * num_nodes
        fill(sums, num_nodes, 0)
        for edge in range(quotient(num_edges * part, parts), quotient(num_edges * (part + 1), parts)):
            sums[targets[edge]] += weights[edge] * x[sources[edge]]


@range_kernel
def scatter_rows(
    ends: Pointer,
    rows: Pointer,
    width: int,
    totals: Pointer,
    num_edges: int,
    num_nodes: int,
    parts: int,
    first: int,
    last: int,
) -> None:
    """Scatter-add a short row for each edge, with totals as in `scatter_edges`."""
    for part in range(first, last):
        sums = totals + part * num_nodes * width
        fill(sums, num_nodes * width, 0)
        for edge in range(quotient(num_edges * part, parts), quotient(num_edges * (part + 1), parts)):
            prefetch(sums + width * ends[minimum(edge + LIST_PADDING, num_edges - 1)])
            node_sums = sums + width * ends[edge]
            for column in range(width):
                node_sums[column] += rows[edge * width + column]


class _Fold(NamedTuple):
    """How to reduce one register of channels over a span's edges."""

    gathered: int  # so many tables are read at each edge's other end, and the rest at the span's own node
    initial: tuple[float, ...]
    step: Step
    finish: Finish | None = None


def _block_reducer(how: _Fold, registers: int, *, is_ragged: bool = False) -> Callable[..., Any]:
    """Make the function that reduces some registers of a span's channels, and returns how many lanes they have.

    Each register is a vector of its own: without AVX-512, LLVM packs and unpacks the masks of a wider one.
    """
    state_size = len(how.initial)

    @primitive
    def reduce_block(
        spans: Spans,
        messages: Messages,
        weights: Pointer,
        tables: tuple[Pointer, ...],
        results: tuple[Pointer, ...],
        is_whole: Any,
        span: Any,
        at: Any,
        channels: Any,
    ) -> int:
        lanes = lanes_of(results[0])
        width = messages.heads * messages.channels
        picks = spans.neighbors + spans.starts[span]
        count = spans.stops[span] - spans.starts[span]
        columns = [at + register * lanes for register in range(registers)]

        def read(some_tables: Sequence[Pointer], row: Any, column: Any) -> list[Vector]:
            sources = [table + (width * row + column) for table in some_tables]
            return [load_first(source, channels) if is_ragged else load(source) for source in sources]

        def by_register(state: Vectors) -> list[Vectors]:
            return [state[first : first + state_size] for first in range(0, len(state), state_size)]

        owns = [read(tables[how.gathered :], spans.nodes[span], column) for column in columns]

        def add_edge(index: Any, state: Vectors) -> Vectors:
            for table in tables[: how.gathered]:
                later_row = table + (width * picks[index + LIST_PADDING] + at)
                prefetch_like(splat(table, 0, registers), later_row)
                prefetch(later_row + (registers * lanes - 1))
            new_state: list[Vector] = []
            for column, own, old in zip(columns, owns, by_register(state), strict=True):
                features = read(tables[: how.gathered], picks[index], column)
                new_state += how.step(messages, weights[index], [*features, *own], old)
            return new_state

        final = fold(count, [splat(results[0], value) for value in how.initial * registers], add_edge)
        for column, own, state in zip(columns, owns, by_register(final), strict=True):
            finished = state if how.finish is None else how.finish(own, state)
            for result, partial, whole in zip(results, state, finished, strict=True):
                value = select(count > 0, select(is_whole, whole, partial), 0)
                if is_ragged:
                    store_first(result + (span * width + column), value, channels)
                else:
                    store(result + (span * width + column), value)
        return registers * lanes

    return reduce_block


def _reduction(name: str, how: _Fold) -> RangeKernel:
    """Make the kernel `(spans, messages, tables, results, is_whole)` that folds over each span's edges."""
    reduce_four = _block_reducer(how, 4)
    reduce_two = _block_reducer(how, 2)
    reduce_rest = _block_reducer(how, 1, is_ragged=True)

    def reduce_spans(
        spans: Spans,
        messages: Messages,
        tables: tuple[Pointer, ...],
        results: tuple[Pointer, ...],
        is_whole: bool,
        first: int,
        last: int,
    ) -> None:
        lanes = lanes_of(results[0])
        for span in range(spans.jobs[first], spans.jobs[last]):
            for head in range(messages.heads):
                weights = weights_of(messages, head, spans.starts[span])
                prefetch_edges(spans.neighbors + spans.starts[span], weights)
                left = messages.channels
                while left > 0:
                    at = (head + 1) * messages.channels - left
                    if left >= 4 * lanes:
                        left -= reduce_four(spans, messages, weights, tables, results, is_whole, span, at, left)
                    elif left >= 2 * lanes:
                        left -= reduce_two(spans, messages, weights, tables, results, is_whole, span, at, left)
                    else:
                        left -= reduce_rest(spans, messages, weights, tables, results, is_whole, span, at, left)

    return range_kernel(named(name, reduce_spans))


def is_winner(message: Any, extreme: Any) -> Any:
    """Return whether a message is the maximum or minimum. If it is NaN, so is the extreme."""
    return (message == extreme) | (message != message)


def _extremes(name: str, beats: Callable[[Any, Any], Any], worst: float) -> RangeKernel:
    """Make the kernel of a maximum or a minimum. Its one table is x."""

    def step(messages: Messages, weight: Vector, features: Vectors, state: Vectors) -> Vectors:
        message = features[0] * weight
        return [select(beats(message, state[0]) | (message != message), message, state[0])]

    return _reduction(name, _Fold(gathered=1, initial=(worst,), step=step))


def _dy_per_winner(name: str, beats: Callable[[Any, Any], Any], worst: float) -> RangeKernel:
    """Make the first kernel of a maximum's or a minimum's gradient, which finds `y[t]` and `dy[t] / ties[t]`.

    Its tables are x and the node's dy. For a part of a hub, the second result is the number of ties instead.
    """

    def step(messages: Messages, weight: Vector, features: Vectors, state: Vectors) -> Vectors:
        message = features[0] * weight
        extreme, winners = state
        takes_over = beats(message, extreme) | ((message != message) & (extreme == extreme))
        winners = select(takes_over, 0, winners)
        extreme = select(takes_over, message, extreme)
        return [extreme, select(is_winner(message, extreme), winners + 1, winners)]

    def finish(own: Vectors, state: Vectors) -> Vectors:
        (dy,) = own
        extreme, winners = state
        return [extreme, dy / winners]

    return _reduction(name, _Fold(gathered=1, initial=(worst, 0.0), step=step, finish=finish))


def _add_extreme_dx(messages: Messages, weight: Vector, features: Vectors, state: Vectors) -> Vectors:
    extreme, dy_per_winner, x = features
    return [state[0] + select(is_winner(x * weight, extreme), dy_per_winner * weight, 0)]


def _add_leaky_slope(messages: Messages, weight: Vector, features: Vectors, state: Vectors) -> Vectors:
    neighbor, own = features
    return [state[0] + select(neighbor + own > 0, weight, weight * messages.negative_slope)]


EXTREMES = {"max": _extremes("max_edges", operator.gt, -math.inf), "min": _extremes("min_edges", operator.lt, math.inf)}
DY_PER_WINNER = {
    "max": _dy_per_winner("max_dy_per_winner", operator.gt, -math.inf),
    "min": _dy_per_winner("min_dy_per_winner", operator.lt, math.inf),
}
# dx[s] is the sum of w[e] * dy[t] / ties[t], over the edges whose w[e] * x[s] is y[t].
# It runs by source. Tables: the targets' extremes and dy per winner, and the node's x.
extreme_dx = _reduction("extreme_dx", _Fold(gathered=2, initial=(0.0,), step=_add_extreme_dx))
# Tables: the other end's features, and the node's. Result: the weighted sum of the leaky ReLU's slopes at their sum.
sum_leaky_slopes = _reduction("sum_leaky_slopes", _Fold(gathered=1, initial=(0.0,), step=_add_leaky_slope))


@range_kernel
def extremes_of_entries(
    graph: Csr, x: Csr, sign: float, out: Pointer, stored: Pointer, first_row: int, last_row: int
) -> None:
    """The maximum over each row's edges of a sparse `x`, or with a `sign` of -1 the minimum.

    `stored` is a workspace that counts each channel's entries: where an edge has none, its 0 competes.
    """
    for row in range(first_row, last_row):
        line = out + row * x.columns
        fill(line, x.columns, -math.inf)
        fill(stored, x.columns, 0)
        for edge in range(graph.indptr[row], graph.indptr[row + 1]):
            source = graph.indices[edge]
            weight = cast(out, sign * graph.data[edge])
            for entry in range(x.indptr[source], x.indptr[source + 1]):
                channel = x.indices[entry]
                message = weight * x.data[entry]
                line[channel] = select(message != message, message, maximum(message, line[channel]))
                stored[channel] += 1
        degree = maximum(graph.indptr[row + 1] - graph.indptr[row], 1)
        for channel in range(x.columns):
            peak = select(stored[channel] < degree, maximum(cast(out, 0), line[channel]), line[channel])
            line[channel] = sign * peak + 0.0  # which makes -0 into 0


@range_kernel
def fill_adjacency(graph: Csr, matrix: Pointer, first_row: int, last_row: int) -> None:
    """Write a graph as a dense matrix. Repeated edges add up."""
    for row in range(first_row, last_row):
        line = matrix + row * graph.columns
        fill(line, graph.columns, 0)
        for edge in range(graph.indptr[row], graph.indptr[row + 1]):
            line[graph.indices[edge]] += graph.data[edge]
