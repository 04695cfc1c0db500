"""GATv2's score, `leaky_relu(source[s] + target[t]) · attention`: a private variant of `edge_scores`.

`source` and `target` are (nodes, heads, channels), `attention` is (heads, channels), and all are of one float type.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.graphs.reductions import sum_leaky_slopes
from sparsenn_kernels.graphs.scores import dot_leaky_sums

from ..._planning.dispatch import Choice, Request, Run
from ..._planning.plan import Planner
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.operands import FLOAT64, require_shape
from ..._storage.sparse import Array
from ..drivers.routes import scaled
from . import launches
from .edges import EdgeMap, GraphSizes, sizes_of
from .routes import dense_bytes, edge_route, workspace_of_spans
from .scores import checked_shape

_SUMMED_ROWS = 1024  # nodes whose terms are added in the features' own type, before float64 takes over


def _choose(
    request: Request, sizes: Sequence[int], operands: Sequence[Form], result_cells: int, run: Callable[..., Any]
) -> Choice:
    """Plan `run(seconds, *dense operands, edges, negative_slope)`. The last three operands are the forward op's."""
    graph = GraphSizes(*sizes)
    source, target, attention = operands[-3:]
    dtype = source.dtype
    shape = checked_shape(source, target, graph, "dot")
    require_shape("attention", attention, source.shape[1:], "a node's features")
    for dy in operands[:-3]:
        require_shape("dy", dy, shape, "the output")

    def prepare(seconds: float) -> Run:
        def run_dense(out: None, *arguments: Any) -> Any:
            *arrays, edges, negative_slope = arguments
            return run(seconds, *[to_dense(array, dtype) for array in arrays], edges, float(negative_slope))

        return run_dense

    work = {"edges": graph.num_edges * shape[1], "compared_cells": scaled(dtype, graph.num_edges * attention.size)}
    nbytes = result_cells * dtype.itemsize + dense_bytes(dtype, *operands)
    nbytes += workspace_of_spans(graph, shape[1], attention.size, dtype)
    return request.choose(shape, edge_route(request, graph, work, nbytes, prepare))


def _scores(seconds: float, source: Array, target: Array, attention: Array, edges: EdgeMap, slope: float) -> Array:
    heads, channels = attention.shape
    messages = launches.messages_of(edges._by_target, None, heads, channels, source.dtype)._replace(
        negative_slope=slope
    )
    scores = np.empty((edges.num_edges, heads), source.dtype)
    launches.score_edges(dot_leaky_sums, scores, edges._by_target, messages, (source, target, attention), seconds)
    return scores


@np.errstate(all="ignore")
def _gradients(
    seconds: float, dy: Array, source: Array, target: Array, attention: Array, edges: EdgeMap, slope: float
) -> tuple[Array, ...]:
    """Return `(dsource, dtarget, dattention)`.

    Let `S[n]` be the sum of `dy[e]` times the leaky ReLU's slope, over a node's edges. That node's gradient is
    `S[n] * attention`. Since `leaky_relu(z)` is its slope times `z`, `dattention` sums `S[n] * x[n]` over both ends.
    """
    heads, channels = attention.shape
    dattention = np.zeros(attention.shape, FLOAT64)
    gradients = []
    for by_node, own, other in ((edges._by_source, source, target), (edges._by_target, target, source)):
        messages = launches.messages_of(by_node, dy, heads, channels, dy.dtype)._replace(negative_slope=slope)
        slopes = np.empty_like(own)  # (nodes, heads, channels)
        launches.sum_terms(sum_leaky_slopes, slopes, by_node, messages, (other, own), seconds)
        for first in range(0, len(own), _SUMMED_ROWS):
            rows = slice(first, first + _SUMMED_ROWS)
            features = own[rows]
            if not np.isfinite(features).all():  # a node with no edge takes no part, whatever it holds
                features = np.where(by_node.degrees[rows, None, None] > 0, features, 0)
            dattention += np.einsum("nhc,nhc->hc", slopes[rows], features)
            slopes[rows] *= attention
        gradients.append(slopes)
    return *gradients, dattention.astype(dy.dtype)


def _draft(request: Request, source: Form, target: Form, attention: Form, sizes: Sequence[int]) -> Choice:
    return _choose(
        request, sizes, [source, target, attention], GraphSizes(*sizes).num_edges * attention.shape[0], _scores
    )


def _draft_backward(request: Request, dy: Form, source: Form, target: Form, attention: Form, sizes: Any) -> Choice:
    return _choose(request, sizes, [dy, source, target, attention], source.size + target.size, _gradients)


_forward = Planner("edge_scores", _draft, "source", "target", "attention")
_backward = Planner("edge_scores_backward", _draft_backward, "dy", "source", "target", "attention")


def gatv2_scores(source: Array, target: Array, attention: Array, *, edges: EdgeMap, negative_slope: float) -> Any:
    """Return the scores, (edges, heads)."""
    return _forward.run((source, target, attention), (sizes_of(edges),), "auto", None, None, edges, negative_slope)


def gatv2_scores_backward(
    dy: Array, source: Array, target: Array, attention: Array, *, edges: EdgeMap, negative_slope: float
) -> Any:
    """Return `(dsource, dtarget, dattention)`."""
    return _backward.run((dy, source, target, attention), (sizes_of(edges),), "auto", None, None, edges, negative_slope)
