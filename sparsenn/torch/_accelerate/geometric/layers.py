"""The message passing of each layer that we know, in terms of the graph ops.

A layer's own `forward` runs, with a `LayerCall` as its `self`. So its projections, loops, norms and caches stay PyTorch
Geometric's, and only `propagate`, `edge_updater` and GAT's scores of the nodes are ours. Whatever those decline goes to
the layer's own.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...._ops.graphs import EdgeMap
from ..._graphs import aggregate, edge_scores, edge_softmax, gatv2_scores
from ..rules import RULES
from ..verdicts import Declined, attempt
from . import attention_vectors
from .checks import is_templated, reduction_of
from .graph import Ends, ends_of, is_matrix, map_of, require_takeable


class _Passing:
    """The message passing within one call of a layer. Its steps share a map, which never outlives the call."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.reduce: Any = reduction_of(layer)
        self.attention: Tensor | None = None  # which a TransformerConv's `forward` may return
        self._adjacency: Any = None
        self._map: EdgeMap | None = None

    def edges(self, adjacency: Any, sources: int, targets: int) -> EdgeMap:
        if self._map is None or adjacency is not self._adjacency or self._map.num_nodes != (sources, targets):
            self._map = map_of(self.layer, adjacency, (sources, targets))
            self._adjacency = adjacency
        return self._map

    def attended_edges(self, adjacency: Any, ends: Ends) -> EdgeMap:
        """Return the map for an attention layer, which reads a matrix's pattern alone."""
        if self.layer.node_dim != 0:
            raise Declined("its node_dim has been changed")
        layout = adjacency.layout if is_matrix(adjacency) else None
        is_coalesced = layout == torch.sparse_coo and adjacency.is_coalesced()
        if layout not in (None, torch.sparse_csr) and not is_coalesced:
            raise Declined("its matrix is neither CSR nor coalesced COO")
        return self.edges(adjacency, len(ends.source), ends.targets)

    def dropout(self, attention: Tensor) -> Tensor:
        """Drop as `accelerate` does anywhere else: by our kernel, unless the call is small."""
        p = self.layer.dropout
        rule = RULES[functional.dropout]
        if self.layer.training and 0 < p < 1 and rule.size(attention, p) >= 1:
            dropped: Tensor = rule.run(attention, p)
            return dropped
        return functional.dropout(attention, p=p, training=self.layer.training)


def _matrix_weights(passing: _Passing, matrix: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix with no repeats, and its values. Layers multiply by those, and ignore an `edge_weight`."""
    layer = passing.layer
    if not layer.fuse or {"add": "sum"}.get(layer.aggr, layer.aggr) != passing.reduce:
        raise Declined("it has a sparse matrix, and an aggregation that isn't given by name")
    if x.dim() != 2:
        raise Declined("it has a sparse matrix, and features that aren't 2-D")
    if matrix.layout != torch.sparse_coo:
        return matrix, matrix.values()
    matrix = matrix.coalesce()
    return matrix, matrix.values().clone()  # PyTorch Geometric marks it coalesced in place, which counts as a write


def _must_copy(passing: _Passing, ends: Ends, weight: Tensor | None) -> bool:
    """Return whether to clone the features before autograd saves them.

    PyTorch Geometric saves only the rows that it gathers, so its caller may overwrite x before the backward pass. A
    trained root projection saves x itself, and then that already raises.
    """
    layer = passing.layer
    is_weight_trained = weight is not None and weight.requires_grad
    is_saved = is_weight_trained or (ends.source.requires_grad and passing.reduce in ("max", "min"))
    root = getattr(layer, "lin_r", None) or getattr(layer, "lin_root", None)
    is_saved_by_root = root is not None and ends.source is ends.target and root.weight.requires_grad
    return is_saved and torch.is_grad_enabled() and not is_saved_by_root


def _propagate_features(passing: _Passing, adjacency: Any, x: Any, edge_weight: Any = None, size: Any = None) -> Tensor:
    """For the layers whose message is a source's features, perhaps times the edge's weight."""
    ends = ends_of(passing.layer, adjacency, size, x)
    features = ends.source
    if features.dim() < 2 or passing.layer.node_dim not in (-2, features.dim() - 2):
        raise Declined("its nodes aren't along the last axis but one")
    if is_matrix(adjacency):
        adjacency, edge_weight = _matrix_weights(passing, adjacency, features)
    require_takeable(features, edge_weight)
    edges = passing.edges(adjacency, features.shape[-2], ends.targets)
    if edge_weight is not None and edge_weight.dim() != 1:
        edge_weight = edge_weight.view(-1)
    if _must_copy(passing, ends, edge_weight):
        features = features.clone()
    if edge_weight is not None and passing.reduce in ("max", "min") and not features.requires_grad:
        edge_weight = edge_weight.clone()  # PyTorch Geometric saves it only for the features' gradient
    if features.dim() == 2:
        return aggregate(features, edge_weight, edges=edges, reduce=passing.reduce)
    batched = aggregate(features.movedim(-2, 0), edge_weight, edges=edges, reduce=passing.reduce)
    return batched.movedim(0, -2).contiguous()


def _propagate_attended(passing: _Passing, adjacency: Any, x: Any, alpha: Tensor, size: Any = None) -> Tensor:
    ends = ends_of(passing.layer, adjacency, size, x)
    require_takeable(ends.source, alpha)
    return aggregate(ends.source, alpha, edges=passing.attended_edges(adjacency, ends), reduce=passing.reduce)


def _gat_attention(passing: _Passing, adjacency: Any, alpha: Any, edge_attr: Any, size: Any = None) -> Tensor:
    layer = passing.layer
    ends = ends_of(layer, adjacency, size, alpha)
    target = ends.source.new_zeros(ends.targets, layer.heads) if ends.target is None else ends.target
    require_takeable(ends.source, target, edge_attr if layer.lin_edge is not None else None)
    edges = passing.attended_edges(adjacency, ends)
    scores = edge_scores(ends.source, target, edges=edges, combine="add")  # (edges, heads)
    if edge_attr is not None and layer.lin_edge is not None:
        projected = layer.lin_edge(edge_attr.view(-1, 1) if edge_attr.dim() == 1 else edge_attr)
        scores = scores + (projected.view(-1, layer.heads, layer.out_channels) * layer.att_edge).sum(dim=-1)
    return passing.dropout(edge_softmax(functional.leaky_relu(scores, layer.negative_slope), edges=edges))


def _gatv2_attention(passing: _Passing, adjacency: Any, x: Any, edge_attr: Any) -> Tensor:
    layer = passing.layer
    if edge_attr is not None:
        raise Declined("its edge features are as wide as its channels")
    ends = ends_of(layer, adjacency, None, x)
    attention = layer.att.clone().squeeze(0)  # a frozen weight's copy is a plain tensor
    require_takeable(ends.source, ends.target, attention)
    assert ends.target is not None
    edges = passing.attended_edges(adjacency, ends)
    scores = gatv2_scores(ends.source, ends.target, attention, edges=edges, negative_slope=layer.negative_slope)
    return passing.dropout(edge_softmax(scores, edges=edges))


def _propagate_transformer(
    passing: _Passing, adjacency: Any, query: Tensor, key: Tensor, value: Tensor, edge_attr: Any
) -> Tensor:
    layer = passing.layer
    if edge_attr is not None or layer.lin_edge is not None:
        raise Declined("its edge features are as wide as its channels")
    require_takeable(query, key, value)
    edges = passing.attended_edges(adjacency, ends_of(layer, adjacency, None, key, query))
    scores = edge_scores(key, query, edges=edges) / math.sqrt(layer.out_channels)
    attention = edge_softmax(scores, edges=edges)
    dropped = passing.dropout(attention)
    # Our softmax saves its result. The caller may overwrite that, unless PyTorch Geometric saves it for `value`.
    may_be_overwritten = dropped is not attention or not value.requires_grad
    passing.attention = attention.clone() if attention.requires_grad and may_be_overwritten else attention
    return aggregate(value, dropped, edges=edges, reduce=passing.reduce)


class Steps(NamedTuple):
    """What stands in for a layer's methods. Each takes the `_Passing`, and then that method's arguments."""

    propagate: Callable[..., Tensor]
    edge_updater: Callable[..., Tensor] | None = None


STEPS = {
    **dict.fromkeys(
        ["GCNConv", "SAGEConv", "GraphConv", "GINConv", "LGConv", "SGConv", "APPNP"], Steps(_propagate_features)
    ),
    "GATConv": Steps(_propagate_attended, _gat_attention),
    "GATv2Conv": Steps(_propagate_attended, _gatv2_attention),
    "TransformerConv": Steps(_propagate_transformer),
}
_OP_NAMES = {"propagate": "aggregate", "edge_updater": "edge_scores"}


def _take(passing: _Passing, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    layer = passing.layer
    if layer.flow != "source_to_target" and not is_templated(layer, method):
        raise Declined("its flow is reversed, and its methods aren't the generated ones")
    return getattr(STEPS[type(layer).__name__], method)(passing, *args, **kwargs)


def _run(passing: _Passing, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = attempt(_OP_NAMES[method], _take, passing, method, args, kwargs)
    return getattr(passing.layer, method)(*args, **kwargs) if result is None else result


class LayerCall:
    """Stands in for a layer as the `self` of one call of its `forward`. So threads that share a layer share no map."""

    __slots__ = ("_passing",)
    _passing: _Passing

    def __init__(self, layer: Any) -> None:
        object.__setattr__(self, "_passing", _Passing(layer))

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # by which a layer names itself in an error
        return type(self._passing.layer)

    @property
    def _alpha(self) -> Any:
        """A TransformerConv's attention weights. On the layer, another thread's call could replace them."""
        passing = self._passing
        return passing.layer._alpha if passing.attention is None else passing.attention

    def __getattr__(self, name: str) -> Any:
        if name in attention_vectors.NAMES:
            return attention_vectors.attention_vector(self._passing.layer, name)
        return getattr(self._passing.layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._passing.layer, name, value)

    def propagate(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self._passing, "propagate", args, kwargs)

    def edge_updater(self, *args: Any, **kwargs: Any) -> Any:
        return _run(self._passing, "edge_updater", args, kwargs)
