"""`aggregate`, which reduces the features that arrive along each node's edges."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from sparsenn_kernels.graphs import reductions, scores

from ..._arguments import flag
from ..._planning.dispatch import Choice, Path, Request, Run
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.operands import DType, compute_type, float_type, require_shape
from ..._storage.result import OutFormat, Result
from ..._storage.sparse import Array, Operand
from ..drivers.routes import finished, scaled
from . import launches
from .drafts import Dots, Gradient, as_gradient, both_gradients, dots_routes, filled, one_of, require_rows
from .edges import EdgeMap, GraphSizes, sizes_of
from .routes import Reduce, Reduction, dense_bytes, edge_route, reduction_routes, workspace_of_spans

ReduceName = Literal["sum", "mean", "max", "min"]
_REDUCTIONS = ("sum", "mean", "max", "min")


def _checked_heads(x: Form, weight: Form | None, graph: GraphSizes) -> int:
    """Check the operands, and return how many weights an edge has."""
    require_rows("x", x, graph.num_sources, "sources")
    if weight is None or weight.shape == (graph.num_edges,):
        return 1
    if x.ndim == 3 and weight.shape == (graph.num_edges, x.shape[1]):
        return x.shape[1]
    raise ValueError(
        f"weight must have shape ({graph.num_edges},), for the map's edges, or ({graph.num_edges}, heads) for an x of "
        f"(sources, heads, channels); got {weight.shape} for an x of {x.shape}"
    )


def _dense(weight: Operand | None, dtype: DType) -> Array | None:
    return None if weight is None else to_dense(weight, dtype)


def _draft(request: Request, x: Form, weight: Form | None, reduce: Any, sizes: Sequence[int]) -> Choice:
    graph = GraphSizes(*sizes)
    reduce = one_of("reduce", reduce, _REDUCTIONS)
    heads = _checked_heads(x, weight, graph)
    result = request.result((graph.num_targets, *x.shape[1:]), float_type(x, weight), [x, weight])
    dtype = result.compute
    reduction = Reduction(graph, x, heads, reduce, dtype, result.buffered_nbytes + dense_bytes(dtype, weight))

    def as_run(run_reduction: Reduce) -> Run:
        def fill(y: Array, x: Operand, weight: Operand | None, edges: EdgeMap) -> None:
            run_reduction(y, edges._by_target, _dense(weight, dtype), x)

        return filled(result, fill)

    return request.produce(result, *[finished(route, as_run) for route in reduction_routes(request, reduction)])


def _inverse_degrees(edges: EdgeMap, dtype: DType) -> Array:
    """Return, as (edges, 1), one over the number of edges that share each edge's target."""
    per_target = (1 / np.maximum(edges._by_target.degrees, 1)).astype(dtype)
    per_edge: Array = per_target.take(edges._ends[1])
    return per_edge[:, None]


def _inverse_degrees_bytes(graph: GraphSizes, dtype: DType) -> int:
    """Return what `_inverse_degrees` holds. NumPy widens the edges' indices, and the degrees, to 8 bytes."""
    return (graph.num_edges + 2 * graph.num_targets) * (dtype.itemsize + 8)


def _sum_dx(request: Request, dy: Form, weight: Form | None, forward: Reduction, result: Result) -> Choice:
    """The same sum, over the edges reversed."""
    graph, _, heads, reduce, dtype, _ = forward
    held_bytes = result.buffered_nbytes + dense_bytes(dtype, weight)
    if reduce == "mean":
        held_bytes += _inverse_degrees_bytes(graph, dtype) + graph.num_edges * heads * dtype.itemsize
    backward = Reduction(graph.transposed(), dy, heads, "sum", dtype, held_bytes)

    def as_run(run_reduction: Reduce) -> Gradient:
        def fill(dx: Array, dy: Operand, x: Operand, weight: Operand | None, edges: EdgeMap) -> None:
            factors = _dense(weight, dtype)
            if reduce == "mean":
                inverses = _inverse_degrees(edges, dtype)
                factors = inverses if factors is None else factors.reshape(graph.num_edges, heads) * inverses
            run_reduction(dx, edges._by_source, factors, dy)

        return as_gradient(result, fill)

    return request.choose(result.shape, *[finished(route, as_run) for route in reduction_routes(request, backward)])


def _sum_dweight(request: Request, dy: Form, forward: Reduction, result: Result, held_bytes: float) -> Choice:
    """The dot product of each edge's `x` and `dy`."""
    graph, x, heads, reduce, dtype, _ = forward

    def as_run(run_dots: Dots) -> Gradient:
        def fill(dweight: Array, dy: Operand, x: Operand, weight: Operand, edges: EdgeMap) -> None:
            run_dots(dweight, edges, x, dy)
            if reduce == "mean":
                by_head = dweight.reshape(graph.num_edges, heads)
                by_head *= _inverse_degrees(edges, dtype)

        return as_gradient(result, fill)

    if reduce == "mean":
        held_bytes += _inverse_degrees_bytes(graph, dtype)
    routes = dots_routes(request, graph, x, dy, heads, dtype, held_bytes + result.buffered_nbytes)
    return request.choose(result.shape, *[finished(route, as_run) for route in routes])


def _gradients_of_heads(
    request: Request, dy: Form, weight: Form | None, forward: Reduction, dx: Result, dweight: Result
) -> Choice:
    """Find both gradients of a sum in one pass over the edges reversed, since both gather the rows of `dy`."""
    graph, x, heads, _, dtype, _ = forward

    def prepare(seconds: float) -> Run:
        def run(out: None, dy: Operand, x: Operand, weight: Operand, edges: EdgeMap) -> tuple[Any, Any]:
            sums = dx.buffer(out)
            dots = dweight.buffer(out)
            launches.multiply_heads(
                dots,
                edges._by_source,
                heads,
                seconds,
                at_neighbor=to_dense(dy, dtype),
                at_node=to_dense(x, dtype),
                weight=to_dense(weight, dtype),
                sums=sums,
            )
            return dx.from_buffer(sums, out), dweight.from_buffer(dots, out)

        return run

    work = {
        "edges": graph.num_edges * heads,
        "scored_cells": scaled(dtype, graph.num_edges * forward.width),
        "result_cells": scaled(dtype, dx.size + dweight.size),
    }
    nbytes = dx.buffered_nbytes + dweight.buffered_nbytes + dense_bytes(dtype, dy, x, weight)
    nbytes += workspace_of_spans(graph, heads=0, width=forward.width, dtype=dtype)  # no weight is sorted
    return request.choose(x.shape, edge_route(request, graph, work, nbytes, prepare))


def _extreme_gradients(
    request: Request, dy: Form, weight: Form | None, forward: Reduction, dx: Result | None, dweight: Result | None
) -> Choice:
    """Find the extremes again, and then which edges made them. No winner is stored, since several may tie."""
    graph, x, heads, reduce, dtype, _ = forward
    wanted = [result for result in (dx, dweight) if result is not None]
    passes = len(wanted) + 1

    def prepare(seconds: float) -> Run:
        seconds /= passes

        def run(out: None, dy: Operand, x: Operand, weight: Operand | None, edges: EdgeMap) -> tuple[Any, Any]:
            features = to_dense(x, dtype)
            factors = _dense(weight, dtype)
            messages = launches.messages_of(edges._by_target, factors, heads, forward.channels, dtype)
            extremes, dy_per_winner = launches.find_dy_per_winner(
                edges._by_target, messages, features, to_dense(dy, dtype), reduce, seconds
            )

            def fill_dx(buffer: Array) -> None:
                tables = (extremes, dy_per_winner, features)
                going_back = launches.messages_of(edges._by_source, factors, heads, forward.channels, dtype)
                launches.sum_terms(reductions.extreme_dx, buffer, edges._by_source, going_back, tables, seconds)

            def fill_dweight(buffer: Array) -> None:
                tables = (features, extremes, dy_per_winner)
                launches.score_edges(scores.extreme_dweight, buffer, edges._by_target, messages, tables, seconds)

            dx_array = None if dx is None else filled(dx, fill_dx)(out)
            dweight_array = None if dweight is None else filled(dweight, fill_dweight)(out)
            return dx_array, dweight_array

        return run

    work = {
        "edges": passes * graph.num_edges * heads,
        "compared_cells": scaled(dtype, (passes + 1) * graph.num_edges * forward.width),
        "result_cells": scaled(dtype, 2 * dy.size + x.size),
    }
    nbytes = sum([result.buffered_nbytes for result in wanted]) + 2 * dy.size * dtype.itemsize
    nbytes += dense_bytes(dtype, dy, x, weight) + 2 * workspace_of_spans(graph, heads, forward.width, dtype)
    return request.choose(x.shape, edge_route(request, graph, work, nbytes, prepare))


def _draft_backward(
    request: Request,
    dy: Form,
    x: Form,
    weight: Form | None,
    reduce: Any,
    need_dx: Any,
    need_dweight: bool,
    sizes: Sequence[int],
) -> Choice:
    graph = GraphSizes(*sizes)
    reduce = one_of("reduce", reduce, _REDUCTIONS)
    heads = _checked_heads(x, weight, graph)
    require_shape("dy", dy, (graph.num_targets, *x.shape[1:]), "the output")
    dtype = float_type(dy, x, weight)
    forward = Reduction(graph, x, heads, reduce, compute_type(dtype), held_bytes=0)
    dx = Result.of(x.shape, dtype) if flag("need_dx", need_dx) else None
    dweight = Result.of(weight.shape, dtype) if need_dweight and weight is not None else None
    if not forward.is_sum and (dx or dweight):
        return _extreme_gradients(request, dy, weight, forward, dx, dweight)
    if dx and dweight and reduce == "sum" and launches.suits_whole_rows(heads, forward.channels, forward.dtype):
        return _gradients_of_heads(request, dy, weight, forward, dx, dweight)
    dx_bytes = x.size * dtype.itemsize if dx else 0
    return both_gradients(
        request,
        dx and _sum_dx(request, dy, weight, forward, dx),
        dweight and _sum_dweight(request, dy, forward, dweight, dx_bytes),
    )


_forward = Planner("aggregate", _draft, "x", "weight?", sampled=["x"])
_backward = Planner("aggregate_backward", _draft_backward, "dy", "x", "weight?", sampled=["dy"])


@op
def aggregate(
    x: Any,
    weight: Any = None,
    *,
    edges: EdgeMap,
    reduce: ReduceName = "sum",
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """Reduce `weight[e] * x[s]` over the edges `e` from each source `s`, into a row for each target.

    `x` is `(sources, ...)`. `weight` is `(E,)`, or `(E, heads)` for an `x` of `(sources, heads, channels)`. `reduce` is
    "sum", "mean", "max" or "min". A target with no edge gets 0.

    >>> import sparsenn
    >>> edges = sparsenn.edge_map([[0, 1, 1, 2], [2, 2, 2, 0]])
    >>> sparsenn.aggregate([-1.0, -3.0, 5.0], edges=edges, reduce="max")
    array([ 5.,  0., -1.])
    """
    sizes = sizes_of(edges)
    return _forward.run((x, edges._weight if weight is None else weight), (reduce, sizes), path, out, out_format, edges)


@op
def aggregate_backward(
    dy: Any,
    x: Any,
    weight: Any = None,
    *,
    edges: EdgeMap,
    reduce: ReduceName = "sum",
    need_dx: bool = True,
    need_dweight: bool = True,
    path: Path = "auto",
) -> Any:
    """Return the gradients `(dx, dweight)` of `aggregate`, with `None` for one that isn't needed or wasn't given.

    Edges that tie for a maximum or a minimum share its gradient evenly.

    >>> import sparsenn
    >>> edges = sparsenn.edge_map([[0, 1, 1, 2], [2, 2, 2, 0]])
    >>> sparsenn.aggregate_backward([1.0, 1.0, 1.0], [-1.0, -3.0, 5.0], [1.0, 10.0, 100.0, 2.0], edges=edges)
    (array([  1., 110.,   2.]), array([-1., -3., -3.,  5.]))
    """
    sizes = sizes_of(edges)
    options = (reduce, need_dx, flag("need_dweight", need_dweight) and weight is not None, sizes)
    return _backward.run((dy, x, edges._weight if weight is None else weight), options, path, None, None, edges)
