"""Message passing over a graph's edges."""

import numpy as np
from hypothesis import strategies as st

import sparsenn
from reference import graphs as reference

from . import Op, small

# Below, at and above each width of the sparse product's blocks.
_CHANNELS = st.sampled_from([1, 2, 7, 8, 16, 17, 32, 48, 64, 129, 240, 275])


def draw_edges(draw):
    """Draw a graph with repeats, loops and unconnected nodes. It may be bipartite, nearly full, or a star."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    num_nodes = (draw(st.sampled_from([9, 1, 40])), draw(st.sampled_from([9, 1, 33])))
    count = draw(st.sampled_from([50, 1, 0, 17, 300]))
    edge_index = np.stack([rng.integers(nodes, size=count) for nodes in num_nodes])
    for side in draw(st.sampled_from([(), (), (0,), (1,)])):
        edge_index[side] = 0
    return sparsenn.edge_map(edge_index, num_nodes)


def _draw_features(draw):
    return (*draw(st.lists(small, max_size=1)), draw(_CHANNELS))


def _draw_aggregate(draw):
    edges = draw_edges(draw)
    features = _draw_features(draw)
    heads = features[:-1] if draw(st.booleans()) else ()
    shapes = {"x": (edges.num_nodes[0], *features), "weight": (edges.num_edges, *heads)}
    return shapes, {"edges": edges, "reduce": draw(st.sampled_from(["sum", "mean", "max", "min"]))}


def _draw_scores(draw):
    edges = draw_edges(draw)
    features = _draw_features(draw)
    shapes = {"source": (edges.num_nodes[0], *features), "target": (edges.num_nodes[1], *features)}
    return shapes, {"edges": edges, "combine": draw(st.sampled_from(["dot", "add"]))}


def _draw_softmax(draw):
    edges = draw_edges(draw)
    return {"scores": (edges.num_edges, *draw(st.lists(small, max_size=2)))}, {"edges": edges}


_EDGES = sparsenn.edge_map(np.random.default_rng(0).integers(6, size=(2, 18)), 6)
OPS = [
    Op(
        sparsenn.aggregate,
        sparsenn.aggregate_backward,
        reference.aggregate,
        reference.aggregate_backward,
        _draw_aggregate,
        ({"x": (6, 36), "weight": (18,)}, {"edges": _EDGES}),
        saved=("x", "weight"),
        keeps_weight_pattern=False,
    ),
    Op(
        sparsenn.edge_scores,
        sparsenn.edge_scores_backward,
        reference.edge_scores,
        reference.edge_scores_backward,
        _draw_scores,
        ({"source": (6, 36), "target": (6, 36)}, {"edges": _EDGES}),
        saved=("source", "target"),
    ),
    Op(
        sparsenn.edge_softmax,
        sparsenn.edge_softmax_backward,
        reference.edge_softmax,
        reference.edge_softmax_backward,
        _draw_softmax,
        ({"scores": (18, 36)}, {"edges": _EDGES}),
        saved=("y",),
        in_place=True,
    ),
]
