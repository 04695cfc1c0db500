"""Runs the graph kernels on contiguous arrays of one float type. `seconds` is one thread's time for a launch.

A hub's spans run in a launch of their own, into rows that are then joined here. The cuts follow from the graph alone,
so no result depends on the threads.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from sparsenn_kernels.graphs import reductions, scores
from sparsenn_kernels.graphs.heads import HeadOperands, dot_and_sum_heads, dot_heads
from sparsenn_kernels.graphs.spans import Messages, Spans
from sparsenn_kernels.lang.target import vector_bytes
from sparsenn_kernels.products.entries import add_up_parts
from sparsenn_kernels.products.strided import Strided
from sparsenn_kernels.runtime.launch import RangeKernel

from ..._runtime.threads import run_kernel
from ..._storage.convert import to_csr, to_dense
from ..._storage.operands import FLOAT64, DType
from ..._storage.sparse import Array, Operand, Sparse
from ..products.entries import sample_lists
from .sorting import LONGEST_SPAN, Hubs, SortedEdges

_MOST_PARTS = 16  # of a scatter, each with totals of its own
_PART_EDGES = 1 << 14  # the fewest edges in a part
_PART_DEGREE = 4  # the fewest edges per node in a part
_LONGEST_ROW_BYTES = 2048  # that is read whole, so that the prefetched rows stay in the first cache
_JOINS: dict[str, Any] = {"max": np.maximum, "min": np.minimum}


@cache
def _ones(dtype: DType) -> Array:
    return np.ones(LONGEST_SPAN, dtype)


def messages_of(by_node: SortedEdges, weight: Array | None, heads: int, channels: int, dtype: DType) -> Messages:
    """Describe features of `heads` × `channels`, with no weight or one of (edges, heads) in the caller's order."""
    if weight is None:  # every span reads the same ones
        return Messages(heads, channels, _ones(dtype), edge_stride=0, head_stride=0)
    return Messages(
        heads,
        channels,
        by_node.sort(weight.reshape(by_node.num_edges, heads)),
        edge_stride=1,
        head_stride=by_node.num_edges,
    )


def _launch(kernel: RangeKernel, by_node: SortedEdges, spans: Spans, seconds: float, *arguments: Any) -> None:
    jobs = len(spans.jobs) - 1
    if by_node.hubs is not None:
        seconds *= jobs / (len(by_node.spans.jobs) + len(by_node.hubs.spans.jobs))
    run_kernel(kernel, (spans, *arguments), jobs, seconds)


def _launch_with_hubs(kernel: RangeKernel, by_node: SortedEdges, seconds: float, *arguments: Any) -> None:
    """Run a kernel whose results belong to the edges, so that a hub's spans need no joining."""
    _launch(kernel, by_node, by_node.spans, seconds, *arguments)
    if by_node.hubs is not None:
        _launch(kernel, by_node, by_node.hubs.spans, seconds, *arguments)


def _span_rows(hubs: Hubs, messages: Messages) -> Array:
    return np.empty((len(hubs.spans.starts), messages.heads * messages.channels), messages.weights.dtype)


def _rows(array: Array, messages: Messages) -> Array:
    return array.reshape(len(array), messages.heads * messages.channels)


@np.errstate(all="ignore")
def _join(operation: Any, hubs: Hubs, span_rows: Array) -> Array:
    """Reduce each hub's rows, in float64."""
    joined: Array = operation.reduceat(span_rows, hubs.first_spans, dtype=FLOAT64)
    return joined


@np.errstate(all="ignore")
def _set_hubs(out: Array, hubs: Hubs, rows: Array) -> None:
    out[hubs.nodes] = rows.reshape(len(rows), *out.shape[1:])


def sum_edges(
    out: Array,
    by_node: SortedEdges,
    messages: Messages,
    table: Array,
    seconds: float,
    *,
    is_mean: bool = False,
    has_row_per_edge: bool = False,
) -> None:
    """Sum the weighted rows of `table` over each node's edges. It has a row for each node at their other end."""

    def launch(spans: Spans, rows: Array, *, is_mean: bool) -> None:
        spans = spans._replace(neighbors=spans.edge_ids) if has_row_per_edge else spans
        _launch(reductions.sum_edges, by_node, spans, seconds, messages, table, rows, is_mean)

    launch(by_node.spans, out, is_mean=is_mean)
    if (hubs := by_node.hubs) is not None:
        launch(hubs.spans, span_rows := _span_rows(hubs, messages), is_mean=False)
        totals = _join(np.add, hubs, span_rows)
        _set_hubs(out, hubs, totals / by_node.degrees[hubs.nodes, None] if is_mean else totals)


def suits_whole_rows(heads: int, channels: int, dtype: DType) -> bool:
    """Return whether `multiply_heads` takes features of this shape."""
    head_bytes = channels * dtype.itemsize
    return heads > 1 and head_bytes % vector_bytes() == 0 and 0 < heads * head_bytes <= _LONGEST_ROW_BYTES


def multiply_heads(
    dots: Array,
    by_node: SortedEdges,
    heads: int,
    seconds: float,
    *,
    at_neighbor: Array,
    at_node: Array,
    weight: Array | None = None,
    sums: Array | None = None,
) -> None:
    """Fill `dots`, (edges, heads), with each head's `at_node[n] · at_neighbor[m]` for the edges between `n` and `m`.

    Given a `weight`, the same pass fills `sums[n]` with the sum of `weight[e] * at_neighbor[m]` over those edges.
    """
    width = math.prod(at_neighbor.shape[1:])
    operands = HeadOperands(heads, width // heads, at_neighbor, at_node, dots, weight, sums)
    if sums is None:
        unread = _ones(dots.dtype)
        _launch_with_hubs(dot_heads, by_node, seconds, operands._replace(weights=unread, sums=unread))
        return
    _launch(dot_and_sum_heads, by_node, by_node.spans, seconds, operands)
    if (hubs := by_node.hubs) is not None:
        span_rows = np.empty((len(hubs.spans.starts), width), sums.dtype)
        _launch(dot_and_sum_heads, by_node, hubs.spans, seconds, operands._replace(sums=span_rows))
        _set_hubs(sums, hubs, _join(np.add, hubs, span_rows))


def scatter_parts(num_edges: int, num_nodes: int) -> int:
    """Return how many parts a scatter cuts the edges into: a power of two, which threads share evenly."""
    most_parts = min(num_edges // max(_PART_DEGREE * num_nodes, _PART_EDGES), _MOST_PARTS)
    return 1 << max(most_parts.bit_length() - 1, 0)


def _scatter(kernel: RangeKernel, out: Array, operands: tuple[Any, ...], num_edges: int, seconds: float) -> None:
    """Run a kernel that fills totals like `out` for each part of the edges, and add those up."""
    num_nodes = len(out)
    parts = scatter_parts(num_edges, num_nodes)
    totals = np.empty((parts, out.size), FLOAT64)
    run_kernel(kernel, (*operands, totals, num_edges, num_nodes, parts), parts, seconds)
    no_bias = Strided(np.zeros(1, out.dtype), 0, 0)
    run_kernel(add_up_parts, (totals, parts, out.size, 1, no_bias, Strided(out, 1, 1)), out.size, seconds / 8)


def scatter_edges(out: Array, by_node: SortedEdges, weight: Array, x: Array, seconds: float) -> None:
    """Sum weighted features of width 1 in the caller's order, since sorting the weights would take as long."""
    operands = (by_node.other_ends, by_node.own_ends, weight, x)
    _scatter(reductions.scatter_edges, out, operands, by_node.num_edges, seconds)


def scatter_rows(out: Array, ends: Array, rows: Array, seconds: float) -> None:
    """Add each edge's short row into `out[ends[e]]`, in the caller's order."""
    width = math.prod(rows.shape[1:])
    _scatter(reductions.scatter_rows, out, (ends, rows, width), len(ends), seconds)


def _reduce(
    kernel: RangeKernel,
    results: Sequence[Array],
    by_node: SortedEdges,
    messages: Messages,
    tables: tuple[Array, ...],
    seconds: float,
    join_hubs: Callable[..., Sequence[Array]],
) -> None:
    is_whole = True
    _launch(kernel, by_node, by_node.spans, seconds, messages, tables, tuple(results), is_whole)
    if (hubs := by_node.hubs) is not None:
        span_rows = tuple([_span_rows(hubs, messages) for _ in results])
        _launch(kernel, by_node, hubs.spans, seconds, messages, tables, span_rows, not is_whole)
        for result, rows in zip(results, join_hubs(hubs, *span_rows), strict=True):
            _set_hubs(result, hubs, rows)


def sum_terms(
    kernel: RangeKernel, out: Array, by_node: SortedEdges, messages: Messages, tables: tuple[Array, ...], seconds: float
) -> None:
    """Run one of the reductions that add up a term for each edge."""
    _reduce(kernel, [out], by_node, messages, tables, seconds, lambda hubs, rows: [_join(np.add, hubs, rows)])


def find_extremes(out: Array, by_node: SortedEdges, messages: Messages, x: Array, reduce: str, seconds: float) -> None:
    """Take the "max" or the "min" of the weighted rows of `x` over each node's edges."""
    kernel = reductions.EXTREMES[reduce]
    _reduce(kernel, [out], by_node, messages, (x,), seconds, lambda hubs, rows: [_join(_JOINS[reduce], hubs, rows)])


def find_dy_per_winner(
    by_node: SortedEdges, messages: Messages, x: Array, dy: Array, reduce: str, seconds: float
) -> tuple[Array, Array]:
    """Return each target's extremes, and its `dy` divided by the number of edges that tie for them."""

    def join_hubs(hubs: Hubs, extremes: Array, counts: Array) -> list[Array]:
        overall = _join(_JOINS[reduce], hubs, extremes)
        is_winner = reductions.is_winner(extremes, overall.repeat(hubs.span_counts, axis=0))
        return [overall, _rows(dy, messages)[hubs.nodes] / _join(np.add, hubs, counts * is_winner)]

    extremes = np.empty_like(dy)
    dy_per_winner = np.empty_like(dy)
    _reduce(reductions.DY_PER_WINNER[reduce], [extremes, dy_per_winner], by_node, messages, (x, dy), seconds, join_hubs)
    return extremes, dy_per_winner


def score_edges(
    kernel: RangeKernel, out: Array, by_node: SortedEdges, messages: Messages, tables: tuple[Array, ...], seconds: float
) -> None:
    """Fill `out`, (edges, heads), by one of the scoring kernels."""
    _launch_with_hubs(kernel, by_node, seconds, messages, tables, out)


def dot_edges(
    out: Array, by_target: SortedEdges, heads: int, channels: int, source: Operand, target: Operand, seconds: float
) -> None:
    """Fill `out` with each head's dot product of the rows at an edge's two ends. A sparse matrix has one head."""
    dtype = out.dtype
    if not isinstance(source, Sparse) and not isinstance(target, Sparse):
        source = to_dense(source, dtype)
        target = to_dense(target, dtype)
        if suits_whole_rows(heads, channels, dtype):
            multiply_heads(out, by_target, heads, seconds, at_neighbor=source, at_node=target)
        else:
            messages = messages_of(by_target, None, heads, channels, dtype)
            score_edges(scores.dot_edges, out, by_target, messages, (source, target), seconds)
        return
    left, right = (
        to_csr(side, dtype) if isinstance(side, Sparse) else Strided(to_dense(side, dtype), channels, 1)
        for side in (target, source)
    )
    dots = np.empty((1, by_target.num_edges), dtype)
    sample_lists(left, right, by_target.with_values(dots[0]), seconds)
    by_target.restore(dots, out)
