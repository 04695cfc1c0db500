"""Message passing, with a row for each edge and a loop over the targets. Only a map's public edges are read."""

import numpy as np


def _spread(weight, ndim):
    """Give a weight trailing axes, so that it broadcasts over an edge's message."""
    return weight.reshape(weight.shape + (1,) * (ndim - weight.ndim))


def _summed_by(nodes, count, rows):
    totals = np.zeros((count, *rows.shape[1:]))
    np.add.at(totals, nodes, rows)
    return totals


def _edges_by_target(edges):
    targets = edges.edge_index[1]
    return [(target, np.flatnonzero(targets == target)) for target in np.unique(targets)]


@np.errstate(invalid="ignore")
def _messages(x, weight, edges):
    features = x[edges.edge_index[0]]
    return features if weight is None else features * _spread(weight, x.ndim)


@np.errstate(invalid="ignore")
def aggregate(x, weight=None, *, edges, reduce="sum"):
    messages = _messages(x, weight, edges)
    y = np.zeros((edges.num_nodes[1], *x.shape[1:]))
    for target, arriving in _edges_by_target(edges):
        y[target] = getattr(np, reduce)(messages[arriving], axis=0)
    return y


def aggregate_backward(dy, x, weight=None, *, edges, reduce="sum"):
    """Without a weight it returns only `dx`."""
    sources, targets = edges.edge_index
    messages = _messages(x, weight, edges)
    dmessages = dy[targets]
    y = aggregate(x, weight, edges=edges, reduce=reduce)
    for target, arriving in _edges_by_target(edges):
        if reduce == "mean":
            dmessages[arriving] /= len(arriving)
        elif reduce != "sum":
            wins = (messages[arriving] == y[target]) | np.isnan(messages[arriving])
            dmessages[arriving] *= wins / wins.sum(axis=0)
    if weight is None:
        return _summed_by(sources, len(x), dmessages)
    dx = _summed_by(sources, len(x), dmessages * _spread(weight, x.ndim))
    return dx, (dmessages * x[sources]).sum(axis=tuple(range(weight.ndim, x.ndim)))


def edge_scores(source, target, *, edges, combine="dot"):
    sources, targets = edges.edge_index
    return (source[sources] * target[targets]).sum(-1) if combine == "dot" else source[sources] + target[targets]


def edge_scores_backward(dy, source, target, *, edges, combine="dot"):
    sources, targets = edges.edge_index
    to_sources = dy[..., None] * target[targets] if combine == "dot" else dy
    to_targets = dy[..., None] * source[sources] if combine == "dot" else dy
    return _summed_by(sources, len(source), to_sources), _summed_by(targets, len(target), to_targets)


def edge_softmax(scores, *, edges):
    y = np.zeros(scores.shape)
    for _, arriving in _edges_by_target(edges):
        weights = np.exp(scores[arriving] - scores[arriving].max(axis=0))
        y[arriving] = weights / weights.sum(axis=0)
    return y


def edge_softmax_backward(dy, scores, *, edges):
    y = edge_softmax(scores, edges=edges)
    targets = edges.edge_index[1]
    return y * (dy - _summed_by(targets, edges.num_nodes[1], dy * y)[targets])
