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
from ..lang.memory import cast, lanes_of, load_first, prefetch, splat, store, store_first
from ..lang.staging import primitive
from ..lang.target import vector_bytes
from ..lang.values import Pointer, Vector
from ..lang.vector import lane_count, maximum, quotient, select
from ..picked_rows import LIST_PADDING, NEXT_LISTS_ROWS, prefetch_like, ragged_weighted_sum, weighted_sum
from ..runs import fill
from ..runtime.launch import RangeKernel, range_kernel
from .spans import Messages, Spans, weights_of

Vectors = Sequence[Vector]
Step = Callable[[Messages, Vector, Vectors, Vectors], Vectors]  # (messages, weight, features, state) -> state
Finish = Callable[[Vectors, Vectors], Vectors]  # (the node's own features, state) -> results
_REGISTERS = 4 if vector_bytes() == 64 else 2  # of channels at a time, which leaves room for several tables


class _Block(NamedTuple):
    """Some columns of one head, for the spans of one job."""

    first_span: int
    last_span: int
    head: int
    column: int
    is_mean: bool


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
        if ragged > 0:
            total = ragged_weighted_sum(
                splat(out, 0, 2), weights, (columns, width), picks, count, ragged, NEXT_LISTS_ROWS
            )
            store_first(out + (span * width + block.column), _finished(total, count, block.is_mean), ragged)
        else:
            whole = weighted_sum(zeros, weights, columns, width, picks, count, NEXT_LISTS_ROWS)
            store(out + (span * width + block.column), _finished(whole, count, block.is_mean))
    return ragged if ragged > 0 else lane_count(zeros)


@inlined
def _finished(total: Any, count: int, is_mean: bool) -> Any:
    return total * (1 / maximum(count, 1)) if is_mean else total


@inlined
def _sum_column(spans: Spans, messages: Messages, table: Pointer, out: Pointer, block: _Block) -> None:
    """For features that are one number to a node."""
    for span in range(block.first_span, block.last_span):
        start = spans.starts[span]
        count = spans.stops[span] - start
        weights = weights_of(messages, 0, start)
        total = 0.0
        for index in range(count):
            total += weights[index] * table[spans.neighbors[start + index]]
        out[span] = _finished(total, count, block.is_mean)


@range_kernel
def sum_edges(
    spans: Spans, messages: Messages, table: Pointer, out: Pointer, is_mean: bool, first: int, last: int
) -> None:
    """The sparse product, with a weight for each head. A job's spans share each choice of a block of columns."""
    lanes = lanes_of(out)
    for job in range(first, last):
        if messages.heads * messages.channels == 1:
            _sum_column(spans, messages, table, out, _Block(spans.jobs[job], spans.jobs[job + 1], 0, 0, is_mean))
            continue
        for head in range(messages.heads):
            left = messages.channels
            while left > 0:
                block = _Block(
                    spans.jobs[job], spans.jobs[job + 1], head, (head + 1) * messages.channels - left, is_mean
                )
                if left >= 8 * lanes:
                    left -= _sum_block(splat(out, 0, 8), spans, messages, table, out, block, 0)
                elif left >= 4 * lanes:
                    left -= _sum_block(splat(out, 0, 4), spans, messages, table, out, block, 0)
                elif left >= 2 * lanes:
                    left -= _sum_block(splat(out, 0, 2), spans, messages, table, out, block, 0)
                elif left == lanes:
                    left -= _sum_block(splat(out, 0), spans, messages, table, out, block, 0)
                else:
                    left -= _sum_block(splat(out, 0, 2), spans, messages, table, out, block, left)


@range_kernel
def scatter_edges(
    sources: Pointer,
    targets: Pointer,
    weights: Pointer,
    x: Pointer,
    totals: Pointer,
    edges: int,
    nodes: int,
    parts: int,
    first: int,
    last: int,
) -> None:
    """The weighted sum of one number to a node. Each part of the edges, unsorted, adds to float64 totals of its own.

    Such small tables stay in cache, and a loop over each node's few edges would mispredict its end every time.
    """
    for part in range(first, last):
        sums = totals + part * nodes
        fill(sums, nodes, 0)
        for edge in range(quotient(edges * part, parts), quotient(edges * (part + 1), parts)):
            sums[targets[edge]] += weights[edge] * x[sources[edge]]


def _reduction(name: str, gathered: int, initial: tuple[float, ...], step: Step, finish: Finish | None) -> RangeKernel:
    """Make the kernel `(spans, messages, tables, results, is_whole)` that folds `step` over each span's edges.

    The first `gathered` tables are read at each edge's other end, and the rest at the span's own node.
    """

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
    ) -> None:
        width = messages.heads * messages.channels
        picks = spans.neighbors + spans.starts[span]
        count = spans.stops[span] - spans.starts[span]
        own_row = width * spans.nodes[span]
        own = [load_first(table + (own_row + at), channels, 0, _REGISTERS) for table in tables[gathered:]]

        def add_edge(index: Any, state: Vectors) -> Vectors:
            features = []
            for table in tables[:gathered]:
                later_row = table + (width * picks[index + LIST_PADDING] + at)
                prefetch_like(state[0], later_row)
                prefetch(later_row + (lane_count(state[0]) - 1))
                features.append(load_first(table + (width * picks[index] + at), channels, 0, _REGISTERS))
            return step(messages, weights[index], [*features, *own], state)

        state = fold(count, [splat(results[0], value, _REGISTERS) for value in initial], add_edge)
        finished = state if finish is None else finish(own, state)
        for result, partial, whole in zip(results, state, finished, strict=True):
            value = select(count > 0, select(is_whole, whole, partial), 0)
            store_first(result + (span * width + at), value, channels)

    def reduce_spans(
        spans: Spans,
        messages: Messages,
        tables: tuple[Pointer, ...],
        results: tuple[Pointer, ...],
        is_whole: bool,
        first: int,
        last: int,
    ) -> None:
        channels = messages.channels
        for span in range(spans.jobs[first], spans.jobs[last]):
            for head in range(messages.heads):
                weights = weights_of(messages, head, spans.starts[span])
                for channel in range(0, channels, lanes_of(results[0], _REGISTERS)):
                    at = head * channels + channel
                    reduce_block(spans, messages, weights, tables, results, is_whole, span, at, channels - channel)

    return range_kernel(named(name, reduce_spans))


def is_winner(message: Any, extreme: Any) -> Any:
    """Return whether a message is the maximum or minimum. If it is NaN, so is the extreme."""
    return (message == extreme) | (message != message)


def _extremes(name: str, beats: Callable[[Any, Any], Any], worst: float) -> RangeKernel:
    """Tables: x. Results: the extreme."""

    def step(messages: Messages, weight: Vector, features: Vectors, state: Vectors) -> Vectors:
        message = features[0] * weight
        return [select(beats(message, state[0]) | (message != message), message, state[0])]

    return _reduction(name, 1, (worst,), step, None)


def _shares(name: str, beats: Callable[[Any, Any], Any], worst: float) -> RangeKernel:
    """Tables: x, and the node's dy. Results: the extreme, and each winner's share of dy; unfinished, their count."""

    def step(messages: Messages, weight: Vector, features: Vectors, state: Vectors) -> Vectors:
        message = features[0] * weight
        extreme, winners = state
        takes_over = beats(message, extreme) | ((message != message) & (extreme == extreme))
        winners = select(takes_over, 0, winners)
        extreme = select(takes_over, message, extreme)
        return [extreme, select(is_winner(message, extreme), winners + 1, winners)]

    def finish(own: Vectors, state: Vectors) -> Vectors:
        return [state[0], own[0] / state[1]]

    return _reduction(name, 1, (worst, 0.0), step, finish)


def _add_won_share(messages: Messages, weight: Vector, features: Vectors, state: Vectors) -> Vectors:
    extreme, share, x = features
    return [state[0] + select(is_winner(x * weight, extreme), share * weight, 0)]


def _add_leaky_slope(messages: Messages, weight: Vector, features: Vectors, state: Vectors) -> Vectors:
    neighbor, own = features
    return [state[0] + select(neighbor + own > 0, weight, weight * messages.negative_slope)]


EXTREMES = {"max": _extremes("max_edges", operator.gt, -math.inf), "min": _extremes("min_edges", operator.lt, math.inf)}
SHARES = {"max": _shares("max_shares", operator.gt, -math.inf), "min": _shares("min_shares", operator.lt, math.inf)}
# By source. Tables: the targets' extremes and shares, and the node's x. Result: dx.
sum_won_shares = _reduction("sum_won_shares", 2, (0.0,), _add_won_share, None)
# Tables: the other end's features, and the node's. Result: the weighted sum of the leaky ReLU's slopes at their sum.
sum_leaky_slopes = _reduction("sum_leaky_slopes", 1, (0.0,), _add_leaky_slope, None)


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
