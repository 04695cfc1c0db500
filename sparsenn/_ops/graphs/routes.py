"""The routes of a reduction over each node's edges, and the costs that the graph ops share.

Following the edges over dense features belongs to both paths: it reads every feature, and no absent edge. The dense
path adds a product with the adjacency matrix, and the sparse one a route that skips the features' zeros too.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.graphs import reductions
from sparsenn_kernels.products.entries import product_of_csrs
from sparsenn_kernels.products.strided import Strided

from ..._planning.costs import Model, Work, add_work
from ..._planning.dispatch import NeedsDensePath, Request, Route, Run
from ..._planning.trace import untraced
from ..._runtime.threads import run_kernel
from ..._storage.convert import csr_bytes, to_csr, to_dense
from ..._storage.forms import Form
from ..._storage.operands import FLOAT64, DType
from ..._storage.sparse import Array, Operand
from ..drivers.routes import densifying_work, scaled, scan_work, transposing_work
from ..linear import linear
from ..products.corrupt import CORRUPT_WEIGHT, all_finite
from ..products.routes import may_lead, no_bias
from ..products.workers import INT64, Workers, workspace_bytes
from . import launches, sorting
from .edges import GraphSizes
from .sorting import SortedEdges

# (the result, the sorted edges, a contiguous weight of (edges, heads) or None, the features)
Reduce = Callable[[Array, SortedEdges, Array | None, Operand], None]

BY_EDGES = Model(
    "graph/edges",
    overhead=1e-5,
    edges=1e-9,  # for each head
    summed_cells=5e-11,  # of the edges' gathered features
    compared_cells=8e-11,
    scored_cells=7e-11,
    scored_entries=9e-10,
    result_cells=2e-10,
    softmax_cells=8e-9,
    # The other routes' kinds, since a backward op adds the work of its weight's gradient to any route.
    entry_edges=1.2e-8,
    entry_products=7e-10,
    entry_result_cells=6e-10,
    matrix_edges=2e-9,
    matrix_cells=3e-10,
    matrix_products=1.2e-11,
)
BY_ENTRIES = BY_EDGES.named("graph/feature_entries")
_BY_MATRIX = BY_EDGES.named("graph/adjacency_matrix")
_SPARSEST_MATRIX = 0.05  # of a graph whose adjacency matrix is ever made, so that memory still follows the edges


class Reduction(NamedTuple):
    """A reduction of the features at the graph's sources into its targets."""

    graph: GraphSizes
    features: Form
    heads: int
    reduce: str
    dtype: DType  # to compute in
    held_bytes: float  # what the call holds besides this reduction's workspace

    @property
    def width(self) -> int:
        return math.prod(self.features.shape[1:])

    @property
    def channels(self) -> int:
        return self.width // max(self.heads, 1)

    @property
    def is_sum(self) -> bool:
        return self.reduce in ("sum", "mean")


def edge_route(
    request: Request, graph: GraphSizes, work: Work, nbytes: float, prepare: Callable[[float], Run]
) -> Route:
    """Make a route that follows the edges, on whichever path is asked for."""
    path = "dense" if request.path == "dense" else "sparse"
    density = min(graph.num_edges / max(graph.num_sources * graph.num_targets, 1), 1.0)
    return Route(path, BY_EDGES, add_work({"overhead": 1}, work), nbytes, prepare, density)


def dense_bytes(dtype: DType, *operands: Form | None) -> float:
    """Return what it takes to have these operands dense, contiguous and of `dtype`."""
    return sum([x.dense_copy_bytes(dtype) + x.csr_copy_bytes(dtype) for x in operands if x is not None])


def workspace_of_spans(graph: GraphSizes, heads: int, width: int, dtype: DType) -> float:
    """Return a bound on the bytes of the sorted weights, and of the rows that the hubs' spans fill and join."""
    hub_spans = 2 * (graph.num_edges // sorting.LONGEST_SPAN)
    return graph.num_edges * heads * dtype.itemsize + hub_spans * width * 4 * FLOAT64.itemsize


def _prepare_by_edges(reduction: Reduction, seconds: float) -> Reduce:
    heads = reduction.heads
    channels = reduction.channels
    is_sum = reduction.is_sum
    may_scatter = reduction.reduce == "sum" and reduction.width == 1

    def run(out: Array, by_node: SortedEdges, weight: Array | None, x: Operand) -> None:
        table = to_dense(x, out.dtype)
        if may_scatter and weight is not None and not by_node.came_sorted:
            launches.scatter_edges(out, by_node, weight, table, seconds)
            return
        messages = launches.messages_of(by_node, weight, heads, channels, out.dtype)
        if is_sum:
            launches.sum_edges(out, by_node, messages, table, seconds, is_mean=reduction.reduce == "mean")
        else:
            launches.find_extremes(out, by_node, messages, table, reduction.reduce, seconds)

    return run


def _by_edges(request: Request, reduction: Reduction) -> Route:
    graph, x, heads, _, dtype, held_bytes = reduction
    work = {
        "edges": graph.num_edges * heads,
        "summed_cells" if reduction.is_sum else "compared_cells": scaled(dtype, graph.num_edges * reduction.width),
        "result_cells": scaled(dtype, graph.num_targets * reduction.width),
        **densifying_work(x, dtype),
    }
    nbytes = held_bytes + dense_bytes(dtype, x) + workspace_of_spans(graph, heads, reduction.width, dtype)
    return edge_route(request, graph, work, nbytes, lambda seconds: _prepare_by_edges(reduction, seconds))


def _as_csr(by_node: SortedEdges, weight: Array | None, dtype: DType) -> Csr:
    return by_node.with_values(
        np.ones(by_node.num_edges, dtype) if weight is None else by_node.sort(weight.reshape(-1, 1))[0]
    )


def _divide_by_degrees(out: Array, by_node: SortedEdges) -> None:
    rows = out.reshape(len(out), -1)
    rows /= np.maximum(by_node.degrees, 1).astype(out.dtype)[:, None]


def _by_feature_entries(request: Request, reduction: Reduction) -> Route:
    graph, x, _, reduce, dtype, held_bytes = reduction
    workspace = (reduction.width, FLOAT64 if reduction.is_sum else INT64)
    checks_weight = request.path == "auto" and not x.is_sparse

    def prepare(seconds: float) -> Reduce:
        kernel = product_of_csrs if reduction.is_sum else reductions.extremes_of_entries
        workers = Workers(kernel, graph.num_targets, seconds, workspace)

        def run(out: Array, by_node: SortedEdges, weight: Array | None, features: Operand) -> None:
            if checks_weight and weight is not None and not all_finite(weight):
                raise NeedsDensePath(CORRUPT_WEIGHT)
            matrices = (_as_csr(by_node, weight, dtype), to_csr(features, dtype))
            if reduction.is_sum:
                workers(*matrices, Strided(no_bias(dtype), 0, 0), Strided(out, reduction.width, 1))
            else:
                workers(*matrices, 1.0 if reduce == "max" else -1.0, out)
            if reduce == "mean":
                _divide_by_degrees(out, by_node)

        return run

    own_work = {
        "overhead": 3,
        "entry_edges": graph.num_edges,
        "entry_products": graph.num_edges * x.entries / graph.num_sources,
        "entry_result_cells": graph.num_targets * reduction.width,
    }
    work = add_work(own_work, transposing_work(x) if x.is_sparse else scan_work(dtype, x.size, x.entries))
    nbytes = held_bytes + graph.num_edges * dtype.itemsize + workspace_bytes(graph.num_targets, workspace)
    nbytes += x.csr_copy_bytes(dtype) if x.is_sparse else 2 * csr_bytes(x.rows, x.entries, dtype)
    return Route("sparse", BY_ENTRIES, work, nbytes, prepare, x)


def _by_matrix(reduction: Reduction) -> Route:
    graph, x, _, reduce, dtype, held_bytes = reduction
    cells = graph.num_targets * graph.num_sources

    def prepare(seconds: float) -> Reduce:
        by_edges = _prepare_by_edges(reduction, seconds)

        def run(out: Array, by_node: SortedEdges, weight: Array | None, features: Operand) -> None:
            table = to_dense(features, dtype)
            if not all_finite(table):  # times an absent edge's 0, NaN or inf would reach every target
                by_edges(out, by_node, weight, table)
                return
            matrix = np.empty((graph.num_targets, graph.num_sources), dtype)
            arguments = (_as_csr(by_node, weight, dtype), matrix)
            run_kernel(reductions.fill_adjacency, arguments, graph.num_targets, seconds / 4, indptr=by_node.indptr)
            with untraced():
                linear(
                    matrix, table.reshape(graph.num_sources, -1).T, path="dense", out=out.reshape(graph.num_targets, -1)
                )
            if reduce == "mean":
                _divide_by_degrees(out, by_node)

        return run

    work = {
        "overhead": 5,
        "matrix_edges": graph.num_edges,
        "matrix_cells": scaled(dtype, cells + x.size),
        "matrix_products": scaled(dtype, cells * reduction.width),
        "result_cells": scaled(dtype, graph.num_targets * reduction.width),
        **densifying_work(x, dtype),
    }
    nbytes = held_bytes + dense_bytes(dtype, x) + (cells + graph.num_edges) * dtype.itemsize
    return Route("dense", _BY_MATRIX, work, nbytes, prepare)


def reduction_routes(request: Request, reduction: Reduction) -> Iterator[Route]:
    """Yield the routes, each prepared as a `Reduce`. The sparse path never makes a sparse matrix dense."""
    graph = reduction.graph
    x = reduction.features
    is_plain_product = reduction.heads == 1 and graph.num_edges > 0 and x.size > 0
    can_skip = is_plain_product and x.ndim == 2
    if can_skip and may_lead(request, x):
        yield _by_feature_entries(request, reduction)
    if not (can_skip and x.is_sparse and request.path == "sparse"):
        yield _by_edges(request, reduction)
    if (
        is_plain_product
        and reduction.is_sum
        and graph.num_edges >= _SPARSEST_MATRIX * graph.num_sources * graph.num_targets
    ):
        yield _by_matrix(reduction)
