"""`edge_softmax`, which normalizes each head's scores over the edges that share a target."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparsenn_kernels.graphs.softmax import HEAD_LANES, softmax_heads_backward, softmax_heads_forward
from sparsenn_kernels.runtime.launch import RangeKernel

from ..._planning.dispatch import Choice, Path, Request, Run
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._runtime.threads import run_kernel
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.operands import float_type, require_shape
from ..._storage.result import OutFormat
from ..._storage.sparse import Array
from ..softmax.sparse import Segments
from .drafts import filled, require_rows
from .edges import EdgeMap, GraphSizes, sizes_of
from .routes import dense_bytes, edge_route
from .sorting import SortedEdges


def _segments(by_target: SortedEdges, heads: int) -> Segments:
    """Return the rows of values that are (heads, sorted edges). Targets without an edge get none."""
    starts = by_target.indptr[:-1][by_target.degrees > 0]
    head_starts = np.arange(heads, dtype=np.int64)[:, None] * by_target.num_edges
    return Segments(np.append(head_starts + starts, heads * by_target.num_edges))


def _plan(
    request: Request, graph: GraphSizes, operands: Sequence[Form], kernel: RangeKernel, compute: Callable[..., Array]
) -> Choice:
    """Plan a call of the `kernel` that has a lane for each head, if the heads and the graph suit it.

    Otherwise the call sorts each operand, applies `compute(segments, *sorted)`, and restores the caller's order.
    """
    result = request.result(operands[0].shape, float_type(*operands), operands)
    dtype = result.compute
    heads = math.prod(result.shape[1:])

    def fill(seconds: float, buffer: Array, *arguments: Any) -> None:
        *given, edges = arguments
        by_target = edges._by_target
        arrays = [to_dense(operand, dtype) for operand in given]
        if heads % HEAD_LANES == 0 and by_target.hubs is None:
            spans = by_target.spans
            run_kernel(kernel, (spans, heads, *arrays, buffer), len(spans.jobs) - 1, seconds)
            return
        by_head = [by_target.sort(array.reshape(-1, heads)).reshape(-1) for array in arrays]
        computed = compute(_segments(by_target, heads), *by_head)
        by_target.restore(computed.reshape(heads, -1), buffer)

    def prepare(seconds: float) -> Run:
        return filled(result, partial(fill, seconds))

    segment_bytes = min(graph.num_targets, graph.num_edges) * heads * (16 + dtype.itemsize)
    sorted_bytes = (len(operands) + 1) * result.size * dtype.itemsize
    nbytes = result.buffered_nbytes + dense_bytes(dtype, *operands) + segment_bytes + sorted_bytes
    return request.produce(result, edge_route(request, graph, {"softmax_cells": result.size}, nbytes, prepare))


def _draft(request: Request, scores: Form, sizes: Sequence[int]) -> Choice:
    graph = GraphSizes(*sizes)
    require_rows("scores", scores, graph.num_edges, "edges")
    return _plan(
        request, graph, [scores], softmax_heads_forward, lambda segments, values: segments.softmax(values, length=0)[0]
    )


def _draft_backward(request: Request, dy: Form, y: Form, sizes: Sequence[int]) -> Choice:
    graph = GraphSizes(*sizes)
    require_rows("y", y, graph.num_edges, "edges")
    require_shape("dy", dy, y.shape, "y")
    return _plan(request, graph, [dy, y], softmax_heads_backward, Segments.gradient)


_forward = Planner("edge_softmax", _draft, "scores", in_place=True)
_backward = Planner("edge_softmax_backward", _draft_backward, "dy", "y", in_place=True)


@op
def edge_softmax(
    scores: Any, *, edges: EdgeMap, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """Take the softmax of `scores`, `(E, ...)`, over the edges that share a target.

    A target whose scores are all `-inf` gives zeros. NaN or `+inf` makes its own target's edges NaN.

    >>> import sparsenn
    >>> sparsenn.edge_softmax([7.0, 3.0, 7.0], edges=sparsenn.edge_map([[0, 2, 1], [2, 0, 2]]))
    array([0.5, 1. , 0.5])
    """
    return _forward.run((scores,), (sizes_of(edges),), path, out, out_format, edges)


@op
def edge_softmax_backward(
    dy: Any, y: Any, *, edges: EdgeMap, path: Path = "auto", out: Array | None = None, out_format: OutFormat = None
) -> Any:
    """Return the gradient of `edge_softmax`, given its output `y`. An edge where `y` is 0 takes no part.

    >>> import sparsenn
    >>> sparsenn.edge_softmax_backward([1.0, 0.0], [0.5, 0.5], edges=sparsenn.edge_map([[0, 1], [2, 2]]))
    array([ 0.25, -0.25])
    """
    return _backward.run((dy, y), (sizes_of(edges),), path, out, out_format, edges)
