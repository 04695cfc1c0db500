"""The graph ops on tensors.

PyTorch has no such functions. Each has a twin here in its indexing and scattering, which holds a row for each edge, and
runs only for second derivatives and under tracers and transforms.
"""

import math
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .._ops import graphs
from .._ops.graphs import EdgeMap, gat, gatv2
from .._ops.graphs.aggregation import ReduceName
from .._ops.graphs.scores import Combine
from .._planning.dispatch import Path
from .._planning.spec import Op
from .._tools.estimates import quote
from . import _context, _twins
from ._tensors import check, result_type, to_array
from ._twins import Twins


def _declared_nodes(edges: Tensor) -> tuple[int, int] | None:
    """Return the size that PyTorch Geometric's `EdgeIndex` was given, if it is one and has any."""
    edge_index_class: Any = getattr(sys.modules.get("torch_geometric"), "EdgeIndex", ())
    if not isinstance(edges, edge_index_class) or edges.sparse_size() == (None, None):
        return None
    sources, targets = [
        int(ends.max(initial=-1)) + 1 if size is None else size
        for size, ends in zip(edges.sparse_size(), to_array(edges.as_tensor()), strict=True)
    ]
    return sources, targets


@_context.never_compiled
def edge_map(edges: Any, num_nodes: int | tuple[int, int] | None = None) -> EdgeMap:
    """As `sparsenn.edge_map`, for an `edge_index` tensor or a sparse one. The map serves arrays and tensors alike."""
    if not isinstance(edges, Tensor):
        return graphs.edge_map(edges, num_nodes)
    check("edge_map", "edges", edges)
    if edges.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "edge_map: edges requires a gradient, which a map would lose; "
            "pass edges.detach(), and give aggregate edges.values() as its weight"
        )
    return graphs.edge_map(to_array(edges), _declared_nodes(edges) if num_nodes is None else num_nodes)


def _call(op: Op, twins: Twins, tensors: dict[str, Tensor], options: dict[str, Any]) -> Tensor:
    for name, tensor in tensors.items():
        check(op.__name__, name, tensor)
    given = list(tensors.values())
    if not (_context.is_recorded() or _context.obstacle(given)):
        return _twins.run(twins, *given)
    shapes_alone = {name: np.broadcast_to(np.float32(0), tuple(map(int, x.shape))) for name, x in tensors.items()}
    quote(op, **shapes_alone, **options)  # which checks the arguments
    dtype = result_type(given, keeps_integers=False)
    return twins.in_pytorch(*[tensor.to(dtype) for tensor in given])


def _dense(tensor: Tensor) -> Tensor:
    if tensor.layout == torch.strided:  # `vmap` would warn of `to_dense`
        return tensor
    return tensor.to_dense(masked_grad=False)  # as in our backward ops, an unstored zero has a gradient too


def _ends(edges: EdgeMap) -> tuple[Tensor, Tensor]:
    return torch.tensor(edges.edge_index[0]), torch.tensor(edges.edge_index[1])


def _by_row(values: Tensor, like: Tensor) -> Tensor:
    """Add trailing axes, so that `values` broadcasts over each row of `like`."""
    return values.reshape(*values.shape, *[1] * (like.dim() - values.dim()))


def _reduce_by_target(rows: Tensor, edges: EdgeMap, reduce: str) -> Tensor:
    targets = _ends(edges)[1]
    shape = (edges.num_nodes[1], *rows.shape[1:])
    degrees = _by_row(torch.tensor(edges._by_target.degrees), rows)
    if reduce in ("sum", "mean"):
        totals = rows.new_zeros(shape).index_add(0, targets, rows)
        return totals if reduce == "sum" else totals / degrees.clamp(min=1)
    # The gradient of `scatter_reduce` counts its start among the ties, and has no winner for NaN.
    values = rows.detach()
    worst = values.new_full(shape, -math.inf if reduce == "max" else math.inf)
    extremes = worst.scatter_reduce(0, _by_row(targets, rows).expand_as(rows), values, f"a{reduce}")
    is_winner = (values == extremes[targets]) | values.isnan()
    ties = _reduce_by_target(is_winner.to(rows.dtype), edges, "sum")
    return _reduce_by_target(torch.where(is_winner, rows, 0) / ties[targets], edges, "sum")


def _aggregate_in_pytorch(x: Tensor, weight: Tensor | None = None, *, edges: EdgeMap, reduce: str) -> Tensor:
    if weight is None and edges._weight is not None:
        weight = torch.tensor(edges._weight, dtype=x.dtype)
    messages = _dense(x)[_ends(edges)[0]]
    return _reduce_by_target(messages if weight is None else messages * _by_row(_dense(weight), x), edges, reduce)


def _scores_in_pytorch(source: Tensor, target: Tensor, *, edges: EdgeMap, combine: str) -> Tensor:
    sources, targets = _ends(edges)
    if combine == "add":
        return _dense(source)[sources] + _dense(target)[targets]
    products = _dense(source)[sources] * _dense(target)[targets]
    return products.sum(-1) if products.dim() > 1 else products


def _softmax_in_pytorch(scores: Tensor, *, edges: EdgeMap) -> Tensor:
    scores = _dense(scores)
    targets = _ends(edges)[1]
    peaks = _reduce_by_target(scores.detach(), edges, "max")
    weights = (scores - torch.where(peaks == -math.inf, 0, peaks)[targets]).exp()
    totals = _reduce_by_target(weights, edges, "sum")
    y = weights / torch.where(totals == 0, 1, totals)[targets]
    return torch.where(y == 0, 0, y)  # such an edge takes no part in the gradient, whatever its dy


@_context.never_compiled
def aggregate(
    x: Tensor, weight: Tensor | None = None, *, edges: EdgeMap, reduce: ReduceName = "sum", path: Path = "auto"
) -> Tensor:
    """As `sparsenn.aggregate`."""
    options: dict[str, Any] = {"edges": edges, "reduce": reduce, "path": path}

    def backward(wanted: Sequence[bool], *arrays: Any) -> Any:
        return graphs.aggregate_backward(*arrays, need_dx=wanted[0], need_dweight=any(wanted[1:]), **options)

    def needed(wanted: Sequence[bool]) -> list[bool]:
        finds_winners = reduce in ("max", "min")
        return [finds_winners or any(wanted[1:]), finds_winners or wanted[0]][: len(wanted)]

    in_pytorch = partial(_aggregate_in_pytorch, edges=edges, reduce=reduce)
    twins = Twins(partial(graphs.aggregate, **options), backward, in_pytorch, needed)
    return _call(graphs.aggregate, twins, {"x": x} if weight is None else {"x": x, "weight": weight}, options)


@_context.never_compiled
def edge_scores(
    source: Tensor, target: Tensor, *, edges: EdgeMap, combine: Combine = "dot", path: Path = "auto"
) -> Tensor:
    """As `sparsenn.edge_scores`."""
    options: dict[str, Any] = {"edges": edges, "combine": combine, "path": path}
    twins = Twins(
        forward=partial(graphs.edge_scores, **options),
        backward=lambda wanted, *arrays: graphs.edge_scores_backward(*arrays, **options),
        in_pytorch=partial(_scores_in_pytorch, edges=edges, combine=combine),
        needed=lambda wanted: [combine == "dot"] * 2,
    )
    return _call(graphs.edge_scores, twins, {"source": source, "target": target}, options)


@_context.never_compiled
def edge_softmax(scores: Tensor, *, edges: EdgeMap, path: Path = "auto") -> Tensor:
    """As `sparsenn.edge_softmax`."""
    options: dict[str, Any] = {"edges": edges, "path": path}
    twins = Twins(
        forward=partial(graphs.edge_softmax, **options),
        backward=lambda wanted, dy, y: [graphs.edge_softmax_backward(dy, y, **options)],
        in_pytorch=partial(_softmax_in_pytorch, edges=edges),
        needed=lambda wanted: [True],
        reads_result=True,
    )
    return _call(graphs.edge_softmax, twins, {"scores": scores}, options)


def gatv2_scores(source: Tensor, target: Tensor, attention: Tensor, *, edges: EdgeMap, negative_slope: float) -> Tensor:
    """Return `leaky_relu(source[s] + target[t]) · attention` for each edge and head, of plain dense tensors."""
    options: dict[str, Any] = {"edges": edges, "negative_slope": negative_slope}

    def in_pytorch(source: Tensor, target: Tensor, attention: Tensor) -> Tensor:
        sums = _scores_in_pytorch(source, target, edges=edges, combine="add")
        return (functional.leaky_relu(sums, negative_slope) * attention).sum(-1)

    twins = Twins(
        forward=partial(gatv2.gatv2_scores, **options),
        backward=lambda wanted, *arrays: gatv2.gatv2_scores_backward(*arrays, **options),
        in_pytorch=in_pytorch,
        needed=lambda wanted: [True] * 3,
    )
    return _twins.run(twins, source, target, attention)


def node_scores(x: Tensor, attention: Tensor) -> Tensor:
    """Return `(x * attention).sum(-1)`, of plain dense tensors of (nodes, heads, channels) and (1, heads, channels)."""

    def backward(wanted: Sequence[bool], dy: Any, x: Any, attention: Any) -> list[Any]:
        need_dx, need_dattention = wanted
        dx = gat.node_scores_dx(dy, attention) if need_dx else None
        dattention = gat.node_scores_dattention(dy, x) if need_dattention else None
        return [dx, dattention]

    twins = Twins(
        forward=gat.node_scores,
        backward=backward,
        in_pytorch=lambda x, attention: (x * attention).sum(-1),
        needed=lambda wanted: wanted[::-1],  # each gradient reads the other operand
    )
    return _twins.run(twins, x, attention)
