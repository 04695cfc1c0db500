"""A graph's edges, sorted by one of their ends and cut into spans for the kernels."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.graphs import sorting as kernels
from sparsenn_kernels.graphs.spans import Spans
from sparsenn_kernels.picked_rows import LIST_PADDING

from ..._runtime.threads import kernel_threads, run_kernel
from ..._storage.sparse import Array

LONGEST_SPAN = 2048  # a node with more edges is a hub, which threads share
JOB_EDGES = 256
_EDGES_PER_SPAN = 4  # the overhead of a span, in edges
_COUNT_SECONDS = 1.5e-9  # per edge
_PLACE_SECONDS = 4e-9
_MOVE_SECONDS = 2e-9  # per edge and head


class Hubs(NamedTuple):
    """The nodes whose edges are cut into several spans."""

    nodes: Array
    spans: Spans
    first_spans: Array  # of each node
    span_counts: Array


def _spans(starts: Array, stops: Array, nodes: Array, neighbors: Array, numbers: Array) -> Spans:
    """Group spans into jobs by their edges, so that threads get equal work however the degrees are skewed."""
    work = (stops - starts + _EDGES_PER_SPAN).cumsum()
    total = int(work[-1]) if len(work) else 0
    jobs = work.searchsorted(np.arange(0, total + JOB_EDGES, JOB_EDGES), "right")
    return Spans(starts, stops, nodes, jobs, neighbors, numbers)


def _move(by_edge: Array, by_head: Array, numbers: Array, *, restores: bool) -> None:
    heads, edges = by_head.shape
    arguments = (by_edge, by_head, numbers, edges, heads, restores)
    run_kernel(kernels.move_edge_values, arguments, edges, by_head.size * _MOVE_SECONDS)


class SortedEdges:
    """The edges as the rows of a CSR pattern, with repeats. Those of one node keep the caller's order."""

    def __init__(self, keys: Array, other_ends: Array, nodes: int, other_nodes: int) -> None:
        """`keys` and `other_ends` are contiguous, of one type, and known to be in range."""
        self.keys = keys
        self.other_ends = other_ends
        self.nodes = nodes
        self.other_nodes = other_nodes
        self.edges = edges = len(keys)
        self.indptr = np.empty(nodes + 1, np.int64)
        lists = np.empty((2, edges + LIST_PADDING), keys.dtype)  # as one array, which sooner gets huge pages
        lists[:, edges:] = 0  # the kernels look that far ahead, to prefetch
        self.numbers = lists[0]
        self.neighbors = lists[1]

        # A counting sort. Each part has a count for every node, so there are no more parts than edges per node.
        parts = max(min(kernel_threads(edges * _PLACE_SECONDS), edges // (nodes + 1)), 1)
        counts = np.zeros((parts, nodes), keys.dtype)
        run_kernel(kernels.count_edges, (keys, edges, counts, nodes, parts), parts, edges * _COUNT_SECONDS)
        largest_degree = kernels.counts_to_cursors(counts, nodes, parts, self.indptr)
        self.was_sorted = bool((keys[:-1] <= keys[1:]).all())
        if self.was_sorted:
            self.numbers[:edges] = np.arange(edges, dtype=keys.dtype)
            self.neighbors[:edges] = other_ends
        else:
            arguments = (keys, edges, counts, nodes, parts, self.numbers)
            run_kernel(kernels.place_edges, arguments, parts, edges * _PLACE_SECONDS)
            _move(other_ends, self.neighbors[None, :edges], self.numbers, restores=False)

        starts = self.indptr[:-1]
        stops = self.indptr[1:]
        self.hubs = self._cut_hubs() if largest_degree > LONGEST_SPAN else None
        if self.hubs is not None:  # their own spans are empty
            stops = stops.copy()
            stops[self.hubs.nodes] = starts[self.hubs.nodes]
        self.spans = _spans(starts, stops, np.arange(nodes, dtype=np.int64), self.neighbors, self.numbers)

    @cached_property
    def degrees(self) -> Array:
        return self.indptr[1:] - self.indptr[:-1]

    def _cut_hubs(self) -> Hubs:
        nodes = np.flatnonzero(self.degrees > LONGEST_SPAN).astype(np.int64, copy=False)
        span_counts = -(-self.degrees[nodes] // LONGEST_SPAN)
        first_spans = span_counts.cumsum() - span_counts
        owners = nodes.repeat(span_counts)
        places = np.arange(len(owners)) - first_spans.repeat(span_counts)  # of each span, among its node's
        starts = self.indptr[owners] + places * LONGEST_SPAN
        stops = np.minimum(starts + LONGEST_SPAN, self.indptr[owners + 1])
        return Hubs(nodes, _spans(starts, stops, owners, self.neighbors, self.numbers), first_spans, span_counts)

    def sort(self, values: Array) -> Array:
        """Return contiguous values, (edges, heads) in the caller's order, as (heads, edges) in sorted order.

        The result may be a view of `values`.
        """
        if self.was_sorted and values.shape[1] == 1:
            return values.reshape(1, self.edges)
        by_head = np.empty(values.shape[::-1], values.dtype)
        _move(values, by_head, self.numbers, restores=False)
        return by_head

    def restore(self, by_head: Array, out: Array) -> None:
        """Undo `sort`, into `out`."""
        _move(out, by_head, self.numbers, restores=True)

    def with_values(self, values: Array) -> Csr:
        """Return the matrix that has these sorted values. Unlike other CSR matrices it may be unsorted within a row."""
        return Csr(self.indptr, self.neighbors[: self.edges], values, self.nodes, self.other_nodes)
