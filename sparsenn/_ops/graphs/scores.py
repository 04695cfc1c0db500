"""`edge_scores`, which combines the features at each edge's two ends."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from sparsenn_kernels.graphs.scores import add_ends

from ..._planning.dispatch import Choice, Path, Request, Route, Run
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._runtime.threads import run_kernel
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.operands import FLOAT64, float_type, require_shape
from ..._storage.result import OutFormat, Result
from ..._storage.sparse import Array, Operand, Shape
from ..drivers.routes import finished, scaled
from . import launches
from .drafts import Dots, Gradient, as_gradient, both_gradients, dots_routes, filled, one_of, require_rows
from .edges import EdgeMap, GraphSizes, sizes_of
from .routes import Reduce, Reduction, dense_bytes, edge_route, reduction_routes, workspace_of_spans
from .sorting import SortedEdges

Combine = Literal["dot", "add"]
_WIDEST_SCATTER = 4  # a wider row for each edge is gathered by node


def scores_shape(features: Shape, num_edges: int, combine: str) -> Shape:
    return (num_edges, *features[1:-1]) if combine == "dot" else (num_edges, *features[1:])


def checked_shape(source: Form, target: Form, graph: GraphSizes, combine: Any) -> Shape:
    """Check the operands, and return the result's shape."""
    combine = one_of("combine", combine, ("dot", "add"))
    require_rows("source", source, graph.num_sources, "sources")
    require_rows("target", target, graph.num_targets, "targets")
    if source.shape[1:] != target.shape[1:]:
        raise ValueError(
            f"source and target must have the same shape after their first axis, got {source.shape} and {target.shape}"
        )
    return scores_shape(source.shape, graph.num_edges, combine)


def _adding_route(request: Request, graph: GraphSizes, source: Form, target: Form, result: Result) -> Route:
    dtype = result.compute
    width = math.prod(source.shape[1:])

    def prepare(seconds: float) -> Run:
        def fill(sums: Array, source: Operand, target: Operand, edges: EdgeMap) -> None:
            arguments = (edges._ends, graph.num_edges, to_dense(source, dtype), to_dense(target, dtype), width, sums)
            run_kernel(add_ends, arguments, graph.num_edges, seconds)

        return filled(result, fill)

    cells = scaled(dtype, result.size)
    work = {"edges": graph.num_edges, "summed_cells": 2 * cells, "result_cells": cells}
    return edge_route(request, graph, work, result.buffered_nbytes + dense_bytes(dtype, source, target), prepare)


def _draft(request: Request, source: Form, target: Form, combine: Any, sizes: Sequence[int]) -> Choice:
    graph = GraphSizes(*sizes)
    shape = checked_shape(source, target, graph, combine)
    result = request.result(shape, float_type(source, target), [source, target])
    if combine == "add":
        return request.produce(result, _adding_route(request, graph, source, target, result))

    def as_run(run_dots: Dots) -> Run:
        return filled(result, lambda dots, source, target, edges: run_dots(dots, edges, source, target))

    heads = math.prod(shape[1:])
    routes = dots_routes(request, graph, source, target, heads, result.compute, result.buffered_nbytes)
    return request.produce(result, *[finished(route, as_run) for route in routes])


def _sorted_for(edges: EdgeMap, *, is_source: bool) -> SortedEdges:
    return edges._by_source if is_source else edges._by_target


def _dot_gradient(
    request: Request, graph: GraphSizes, dy: Form, other: Form, result: Result, held_bytes: float, *, is_source: bool
) -> Choice:
    """Sum the `other` end's features, weighted by `dy`. The graph's targets are the result's rows."""
    dtype = result.compute
    reduction = Reduction(graph, other, math.prod(dy.shape[1:]), "sum", dtype, held_bytes + dense_bytes(dtype, dy))

    def as_run(run_reduction: Reduce) -> Gradient:
        def fill(gradient: Array, dy: Operand, source: Operand, target: Operand, edges: EdgeMap) -> None:
            features = target if is_source else source
            run_reduction(gradient, _sorted_for(edges, is_source=is_source), to_dense(dy, dtype), features)

        return as_gradient(result, fill)

    return request.choose(result.shape, *[finished(route, as_run) for route in reduction_routes(request, reduction)])


def _add_gradient(
    request: Request, graph: GraphSizes, dy: Form, other: Form, result: Result, held_bytes: float, *, is_source: bool
) -> Choice:
    """Sum the rows of `dy` over each node's edges."""
    dtype = result.compute
    width = math.prod(dy.shape[1:])
    parts = launches.scatter_parts(graph.num_edges, graph.num_targets)
    is_scattered = parts > 1 and 0 < width <= _WIDEST_SCATTER

    def prepare(seconds: float) -> Gradient:
        def fill(gradient: Array, dy: Operand, source: Operand, target: Operand, edges: EdgeMap) -> None:
            if is_scattered:
                launches.scatter_rows(gradient, edges._ends[0 if is_source else 1], to_dense(dy, dtype), seconds)
                return
            by_node = _sorted_for(edges, is_source=is_source)
            messages = launches.messages_of(by_node, None, 1, width, dtype)
            launches.sum_edges(gradient, by_node, messages, to_dense(dy, dtype), seconds, has_row_per_edge=True)

        return as_gradient(result, fill)

    work = {
        "edges": graph.num_edges,
        "summed_cells": scaled(dtype, dy.size),
        "result_cells": scaled(dtype, result.size),
    }
    nbytes = held_bytes + dense_bytes(dtype, dy) + workspace_of_spans(graph, 0, width, dtype)
    if is_scattered:
        nbytes += parts * result.size * FLOAT64.itemsize
    return request.choose(result.shape, edge_route(request, graph, work, nbytes, prepare))


def _draft_backward(
    request: Request, dy: Form, source: Form, target: Form, combine: Any, sizes: Sequence[int]
) -> Choice:
    graph = GraphSizes(*sizes)
    require_shape("dy", dy, checked_shape(source, target, graph, combine), "the output")
    dtype = float_type(dy, source, target)
    dsource = Result.of(source.shape, dtype)
    dtarget = Result.of(target.shape, dtype)
    held_bytes = dsource.buffered_nbytes + dtarget.buffered_nbytes
    gradient = _dot_gradient if combine == "dot" else _add_gradient
    return both_gradients(
        request,
        gradient(request, graph.transposed(), dy, target, dsource, held_bytes, is_source=True),
        gradient(request, graph, dy, source, dtarget, held_bytes, is_source=False),
    )


_forward = Planner("edge_scores", _draft, "source", "target")
_backward = Planner("edge_scores_backward", _draft_backward, "dy", "source", "target")


@op
def edge_scores(
    source: Any,
    target: Any,
    *,
    edges: EdgeMap,
    combine: Combine = "dot",
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Multiply `source[s]` and `target[t]` for each edge from `s` to `t`, and sum along the last axis.

    With `combine="add"` it returns their sum instead, which keeps the last axis.

    >>> import sparsenn
    >>> x = [[-1.0], [-3.0], [5.0]]
    >>> sparsenn.edge_scores(x, x, edges=sparsenn.edge_map([[0, 1, 2], [2, 2, 0]]))
    array([ -5., -15.,  -5.])
    """
    return _forward.run((source, target), (combine, sizes_of(edges)), path, out, out_format, edges)


@op
def edge_scores_backward(
    dy: Any, source: Any, target: Any, *, edges: EdgeMap, combine: Combine = "dot", path: Path = "auto"
) -> Any:
    """Return the gradients `(dsource, dtarget)` of `edge_scores`.

    >>> import sparsenn
    >>> x = [[-1.0], [-3.0]]
    >>> sparsenn.edge_scores_backward([2.0], x, x, edges=sparsenn.edge_map([[0], [1]]))[0].ravel()
    array([-6.,  0.])
    """
    return _backward.run((dy, source, target), (combine, sizes_of(edges)), path, None, None, edges)
