"""What the graph ops' drafts share: the checks of their operands, and the plans of their gradients."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from ..._planning.costs import Work, add_work
from ..._planning.dispatch import Choice, Request, Route, Run
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.operands import DType
from ..._storage.result import Result
from ..._storage.sparse import Array, Operand, Sparse
from ..drivers.routes import densifying_work, scaled
from . import launches
from .edges import EdgeMap, GraphSizes
from .routes import BY_EDGES, BY_ENTRIES, dense_bytes, edge_route

Gradient = Callable[[Sequence[Any]], Any]  # from the call's operands, which the map follows
Dots = Callable[[Array, EdgeMap, Operand, Operand], None]  # (the result, the map, the sources' rows, the targets')


def require_rows(name: str, x: Form, count: int, of_what: str) -> None:
    if x.shape[:1] != (count,):
        advice = "" if of_what == "edges" else "; if the last nodes have no edges, give edge_map their num_nodes"
        raise ValueError(f"{name} must have a row for each of the map's {count} {of_what}, got shape {x.shape}{advice}")


def one_of(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def filled(result: Result, fill: Callable[..., None]) -> Run:
    """Return the run that makes `result` by `fill(buffer, *operands)`."""

    def run(out: Array | None, *operands: Any) -> Any:
        buffer = result.buffer(out)
        fill(buffer, *operands)
        return result.from_buffer(buffer, out)

    return run


def as_gradient(result: Result, fill: Callable[..., None]) -> Gradient:
    run = filled(result, fill)
    return lambda operands: run(None, *operands)


def both_gradients(request: Request, first: Choice | None, second: Choice | None) -> Choice:
    """Plan a backward op that returns two results, each of which is prepared as a `Gradient`."""
    # `Request.gradients` expects a layer's three, so it gets an empty third, whose result is dropped.
    no_bias = request.choose((), Route("sparse", BY_EDGES, {}, 0, lambda seconds: lambda operands: None))
    choice = request.gradients(first, second, no_bias)

    def prepare() -> Run:
        run = choice.prepare()
        return lambda *arguments: run(*arguments)[:2]

    return choice._replace(prepare=prepare)


def dots_routes(
    request: Request, graph: GraphSizes, source: Form, target: Form, heads: int, dtype: DType, held_bytes: float
) -> Iterator[Route]:
    """Yield the routes of the edges' dot products. Each prepares a `Dots` function.

    One follows a sparse matrix's entries, and the other makes both sides dense. With `path="sparse"`, the second is
    offered only if the first can't be. `held_bytes` is what the call holds besides.
    """
    width = math.prod(source.shape[1:])
    channels = width // max(heads, 1)

    def route(*, follows_entries: bool) -> Route:
        work: Work = {"edges": 2 * graph.num_edges * heads}
        nbytes = held_bytes
        for side in (source, target):
            if follows_entries and side.is_sparse:
                work = add_work(work, {"scored_entries": graph.num_edges * side.entries // side.rows})
                nbytes += side.csr_copy_bytes(dtype) + (graph.num_edges + width) * dtype.itemsize
            else:
                work = add_work(work, densifying_work(side, dtype))
                nbytes += dense_bytes(dtype, side)
        if not follows_entries:
            work = add_work(work, {"scored_cells": scaled(dtype, graph.num_edges * width)})

        def readable(side: Operand) -> Operand:
            return side if follows_entries and isinstance(side, Sparse) else to_dense(side, dtype)

        def run(seconds: float, out: Array, edges: EdgeMap, source: Operand, target: Operand) -> None:
            launches.dot_edges(out, edges._by_target, heads, channels, readable(source), readable(target), seconds)

        over_edges = edge_route(request, graph, work, nbytes, lambda seconds: partial(run, seconds))
        return over_edges._replace(model=BY_ENTRIES) if follows_entries else over_edges

    has_sparse_matrix = source.ndim == 2 and heads == 1 and (source.is_sparse or target.is_sparse)
    is_empty = width == 0 or graph.num_edges == 0
    can_follow_entries = has_sparse_matrix and not is_empty and request.path != "dense"
    if can_follow_entries:
        yield route(follows_entries=True)
    if not can_follow_entries or request.path != "sparse":
        yield route(follows_entries=False)
