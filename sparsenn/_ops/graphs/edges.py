"""`edge_map`, and the map that it returns."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from ..._arguments import integer
from ..._planning.public import name_error
from ..._runtime.memory import require_memory
from ..._storage.operands import LazyOperandError, operand
from ..._storage.sparse import INT64_MAX, Array, Sparse, entry_rows, index_type
from ..windows import is_sequence
from .sorting import SortedEdges

WHOLE_GRAPHS = "make an edge map for each graph, and map over whole graphs with dask.delayed"
_NODE_BYTES = 48  # of a sorting's tables, while it is made
_INDICES_PER_EDGE = 6  # its two ends, and an id and a neighbour in each sorting


class GraphSizes(NamedTuple):
    """What a plan may know of a graph."""

    num_sources: int
    num_targets: int
    num_edges: int

    def transposed(self) -> "GraphSizes":
        return GraphSizes(self.num_targets, self.num_sources, self.num_edges)


class EdgeMap:
    """A graph's edges, indexed by `edge_map`. Many layers and threads may share it.

    >>> import sparsenn
    >>> sparsenn.edge_map([[0, 1, 1], [2, 2, 0]])
    EdgeMap(3 edges, from 3 nodes to 3)
    """

    __module__ = "sparsenn"  # by which a pickle names it

    def __init__(self, ends: tuple[Array, Array], num_nodes: tuple[int, int], weight: Array | None = None) -> None:
        """`ends` are the sources and the targets. The kernels trust them, so they are checked and copied."""
        self._sizes = sizes = GraphSizes(*num_nodes, len(ends[0]))
        index = np.dtype(index_type(max(sizes)))
        node_bytes = (sizes.num_sources + sizes.num_targets) * _NODE_BYTES
        edge_bytes = sizes.num_edges * _INDICES_PER_EDGE * index.itemsize
        subject = f"a map of {sizes.num_edges} edges, from {sizes.num_sources} nodes to {sizes.num_targets},"
        require_memory(subject, node_bytes + edge_bytes)
        _require_in_range("source", np.asarray(ends[0]), sizes.num_sources)
        _require_in_range("target", np.asarray(ends[1]), sizes.num_targets)
        self._ends = np.empty((2, sizes.num_edges), index)
        self._ends[0] = ends[0]
        self._ends[1] = ends[1]
        self._weight = None if weight is None else weight.copy()  # a matrix's values

    @cached_property
    def _edge_index(self) -> Array:
        wide = self._ends.astype(np.int64)
        wide.flags.writeable = False
        return wide

    @property
    def edge_index(self) -> Array:
        """The sources and the targets, `(2, E)`, as read-only int64 in the caller's order."""
        return self._edge_index.view()

    @property
    def num_nodes(self) -> tuple[int, int]:
        """`(sources, targets)`."""
        return self._sizes.num_sources, self._sizes.num_targets

    @property
    def num_edges(self) -> int:
        return self._sizes.num_edges

    # Each sorting is made when it is first needed: inference never needs the one by source.
    @cached_property
    def _by_target(self) -> SortedEdges:
        return SortedEdges(self._ends[1], self._ends[0], self._sizes.num_targets, self._sizes.num_sources)

    @cached_property
    def _by_source(self) -> SortedEdges:
        return SortedEdges(self._ends[0], self._ends[1], self._sizes.num_sources, self._sizes.num_targets)

    def __repr__(self) -> str:
        return f"EdgeMap({self.num_edges} edges, from {self._sizes.num_sources} nodes to {self._sizes.num_targets})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored format: `edge_map`'s arguments, from which loading makes the map again."""
        if self._weight is None:
            return edge_map, (self._ends.copy(), self.num_nodes)
        sources, targets = self._ends.copy()
        return edge_map, (scipy.sparse.coo_array((self._weight.copy(), (targets, sources)), self.num_nodes[::-1]),)


def sizes_of(edges: Any) -> tuple[int, ...]:
    """Return a map's `GraphSizes` as a plain tuple, which makes a quick key."""
    if not isinstance(edges, EdgeMap):
        raise TypeError(f"edges must be a map from sparsenn.edge_map, got {type(edges).__name__}; pass edge_map(edges)")
    return tuple(edges._sizes)


def _node_counts(num_nodes: Any) -> tuple[int, int]:
    counts = num_nodes if is_sequence(num_nodes) else (num_nodes, num_nodes)
    if len(counts) != 2:
        raise ValueError(f"num_nodes must be an integer or (sources, targets), got {num_nodes!r}")
    return integer("num_nodes", counts[0], 0, INT64_MAX), integer("num_nodes", counts[1], 0, INT64_MAX)


def _of_matrix(matrix: Sparse, num_nodes: Any) -> EdgeMap:
    if matrix.ndim != 2:
        raise ValueError(f"a sparse edges must be a matrix, (targets, sources), got shape {matrix.shape}")
    targets, sources = matrix.shape
    if num_nodes is not None and _node_counts(num_nodes) != (sources, targets):
        raise ValueError(
            f"num_nodes is {num_nodes!r}, but the matrix has {sources} sources and {targets} targets; leave it out"
        )
    csr = matrix.csr
    return EdgeMap((csr.indices, entry_rows(csr)), (sources, targets), csr.data)


def _require_in_range(name: str, indices: Array, count: int) -> None:
    if len(indices) and (int(indices.min()) < 0 or int(indices.max()) >= count):
        edge = int(((indices < 0) | (indices >= count)).argmax())
        raise ValueError(
            f"edge {edge} has {name} {indices[edge]}, and there are {count} {name}s; "
            "number the nodes from 0, and pass a num_nodes above the largest"
        )


def _of_indices(indices: Array, num_nodes: Any) -> EdgeMap:
    if indices.ndim != 2 or len(indices) != 2:
        advice = "pass edges.T" if indices.shape[1:] == (2,) else "an adjacency matrix must be sparse"
        raise ValueError(f"edges must have shape (2, E), the sources and the targets, got {indices.shape}; {advice}")
    if indices.size and indices.dtype.kind not in "iu":
        raise TypeError(f"edges must be integers, got {indices.dtype}; pass edges.astype(int)")
    require_memory(f"a map of {indices.shape[1]} edges", indices.size * 4)  # before a broadcast view is read
    if num_nodes is None:
        num_nodes = max(int(indices.max()) + 1, 0) if indices.size else 0
    sources, targets = _node_counts(num_nodes)
    return EdgeMap((indices[0], indices[1]), (sources, targets))


def edge_map(edges: Any, num_nodes: int | tuple[int, int] | None = None) -> EdgeMap:
    """Index a graph's edges once, for `aggregate`, `edge_scores` and `edge_softmax`.

    `edges` is integers, `(2, E)`: the sources and then the targets, in any order. Repeats and loops each count.
    `num_nodes` is an integer or `(sources, targets)`, and by default the largest index plus one. Or `edges` is a sparse
    matrix, `(targets, sources)`, whose stored entries are the edges and whose values are `aggregate`'s default weight.

    >>> import sparsenn
    >>> sparsenn.edge_map([[0, 1, 1], [2, 2, 0]], num_nodes=(2, 4)).num_nodes
    (2, 4)
    """
    try:
        try:
            given = operand("edges", edges)
        except LazyOperandError:
            raise TypeError(f"edges is a Dask array; {WHOLE_GRAPHS}") from None
        return _of_matrix(given, num_nodes) if isinstance(given, Sparse) else _of_indices(given, num_nodes)
    except (ValueError, TypeError, MemoryError) as error:
        name_error("edge_map", error)
        raise


edge_map.__module__ = "sparsenn"  # by which a pickle names it
