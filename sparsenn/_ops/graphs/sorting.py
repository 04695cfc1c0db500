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


def _spans(starts: Array, stops: Array, nodes: Array, neighbors: Array, edge_ids: Array) -> Spans:
    """Group spans into jobs by their edges, so that threads get equal work however the degrees are skewed."""
    work = (stops - starts + _EDGES_PER_SPAN).cumsum()
    total = int(work[-1]) if len(work) else 0
    jobs = work.searchsorted(np.arange(0, total + JOB_EDGES, JOB_EDGES), "right")
    return Spans(starts, stops, nodes, jobs, neighbors, edge_ids)


def _move(unsorted: Array, sorted_by_head: Array, edge_ids: Array, *, restores: bool) -> None:
    heads, num_edges = sorted_by_head.shape
    arguments = (unsorted, sorted_by_head, edge_ids, num_edges, heads, restores)
    run_kernel(kernels.move_edge_values, arguments, num_edges, sorted_by_head.size * _MOVE_SECONDS)


class SortedEdges:
    """The edges as the rows of a CSR pattern, with repeats. Those of one node keep the caller's order."""

    def __init__(self, own_ends: Array, other_ends: Array, num_nodes: int, num_other_nodes: int) -> None:
        """`own_ends` and `other_ends` are contiguous, of one type, and known to be in range."""
        self.own_ends = own_ends
        self.other_ends = other_ends
        self.num_nodes = num_nodes
        self.num_other_nodes = num_other_nodes
        self.num_edges = num_edges = len(own_ends)
        self.indptr = np.empty(num_nodes + 1, np.int64)
        lists = np.empty((2, num_edges + LIST_PADDING), own_ends.dtype)  # as one array, which sooner gets huge pages
        lists[:, num_edges:] = 0  # the kernels look that far ahead, to prefetch
        self.edge_ids = lists[0]
        self.neighbors = lists[1]

        # A counting sort. Each part has a count for every node, so there are no more parts than edges per node.
        parts = max(min(kernel_threads(num_edges * _PLACE_SECONDS), num_edges // (num_nodes + 1)), 1)
        counts = np.zeros((parts, num_nodes), own_ends.dtype)
        counting = (own_ends, num_edges, counts, num_nodes, parts)
        run_kernel(kernels.count_edges, counting, parts, num_edges * _COUNT_SECONDS)
        largest_degree = kernels.counts_to_cursors(counts, num_nodes, parts, self.indptr)
        self.came_sorted = bool((own_ends[:-1] <= own_ends[1:]).all())
        if self.came_sorted:
            self.edge_ids[:num_edges] = np.arange(num_edges, dtype=own_ends.dtype)
            self.neighbors[:num_edges] = other_ends
        else:
            run_kernel(kernels.place_edges, (*counting, self.edge_ids), parts, num_edges * _PLACE_SECONDS)
            _move(other_ends, self.neighbors[None, :num_edges], self.edge_ids, restores=False)

        starts = self.indptr[:-1]
        stops = self.indptr[1:]
        self.hubs = self._cut_hubs() if largest_degree > LONGEST_SPAN else None
        if self.hubs is not None:  # their own spans are empty
            stops = stops.copy()
            stops[self.hubs.nodes] = starts[self.hubs.nodes]
        self.spans = _spans(starts, stops, np.arange(num_nodes, dtype=np.int64), self.neighbors, self.edge_ids)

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
        return Hubs(nodes, _spans(starts, stops, owners, self.neighbors, self.edge_ids), first_spans, span_counts)

    def sort(self, values: Array) -> Array:
        """Return contiguous values, (edges, heads) in the caller's order, as (heads, edges) in sorted order.

        The result may be a view of `values`.
        """
        if self.came_sorted and values.shape[1] == 1:
            return values.reshape(1, self.num_edges)
        sorted_by_head = np.empty(values.shape[::-1], values.dtype)
        _move(values, sorted_by_head, self.edge_ids, restores=False)
        return sorted_by_head

    def restore(self, sorted_by_head: Array, out: Array) -> None:
        """Undo `sort`, into `out`."""
        _move(out, sorted_by_head, self.edge_ids, restores=True)

    def with_values(self, values: Array) -> Csr:
        """Return the matrix that has these sorted values. Unlike other CSR matrices it may be unsorted within a row."""
        return Csr(self.indptr, self.neighbors[: self.num_edges], values, self.num_nodes, self.num_other_nodes)
