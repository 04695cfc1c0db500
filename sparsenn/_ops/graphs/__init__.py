"""Message passing over a graph's edges: the ops, and their records."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from ..._planning.spec import Arguments, Gradient, OpSpec, Samples, Trial, declare
from ..._planning.splits import Whole
from ..._storage.operands import FLOAT32, DType
from ..._storage.sparse import Shape
from ..sampling import Dice, as_rows, backward_arguments, generated, normal
from .aggregation import aggregate, aggregate_backward
from .edges import WHOLE_GRAPHS, EdgeMap, edge_map
from .scores import edge_scores, edge_scores_backward, scores_shape
from .softmax import edge_softmax, edge_softmax_backward

__all__ = [
    "EdgeMap",
    "aggregate",
    "aggregate_backward",
    "edge_map",
    "edge_scores",
    "edge_scores_backward",
    "edge_softmax",
    "edge_softmax_backward",
]

_SAMPLE_DEGREE = 10


@lru_cache(maxsize=1)
def _random_graph(num_nodes: int, num_edges: int) -> EdgeMap:
    return edge_map(np.random.default_rng(0).integers(max(num_nodes, 1), size=(2, num_edges)), num_nodes)


def _as_matrix(x: Any, shape: Shape | None) -> Any:
    matrix_shape = as_rows(shape or x.shape)
    return x if x.shape == matrix_shape else x.reshape(matrix_shape)


def _aggregate_arguments(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    x = _as_matrix(x, shape)
    edges = _random_graph(x.shape[0], _SAMPLE_DEGREE * x.shape[0])
    return {"x": x, "weight": normal((edges.num_edges,), dtype), "edges": edges}


def _scores_arguments(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    x = _as_matrix(x, shape)
    edges = _random_graph(x.shape[0], _SAMPLE_DEGREE * x.shape[0])
    return {"source": x, "target": normal(x.shape, dtype), "edges": edges}


def _softmax_arguments(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    x = _as_matrix(x, shape)
    return {"scores": x, "edges": _random_graph(x.shape[0] // _SAMPLE_DEGREE + 1, x.shape[0])}


def _trials(widths: tuple[int, ...], vary: Callable[[Arguments, Dice], Arguments]) -> Any:
    """Return a function that yields random calls, both ways. `vary` draws their options."""

    def trials(spec: OpSpec, dice: Dice) -> Iterator[Trial]:
        width = dice.pick(*widths)
        shape = (dice.size(3e4, 5e5) // max(width, 16) + 1, width)
        arguments = generated(spec, shape, dice.pick(1.0, dice.spread(0.005, 0.3)), FLOAT32, dice.chance(0.7))
        arguments |= vary(arguments, dice)
        yield spec.forward, arguments
        yield spec.backward, backward_arguments(spec, arguments, FLOAT32)

    return trials


def _vary_aggregate(arguments: Arguments, dice: Dice) -> Arguments:
    options: Arguments = {"reduce": dice.pick("sum", "sum", "mean", "max", "min")}
    nodes = arguments["x"].shape[0]
    if nodes <= 600 and dice.chance(0.5):  # a nearly full graph
        edges = _random_graph(nodes, nodes * nodes // dice.pick(1, 2, 4))
        options |= {"edges": edges, "weight": normal((edges.num_edges,), FLOAT32)}
    return options


def _vary_scores(arguments: Arguments, dice: Dice) -> Arguments:
    return {"combine": dice.pick("dot", "dot", "add")}


declare(
    forward=aggregate,
    backward=aggregate_backward,
    arrays=("x", "weight"),
    gradients=(Gradient("x", "need_dx"), Gradient("weight", "need_dweight")),
    shape=lambda arguments: (arguments["edges"].num_nodes[1], *arguments["x"].shape[1:]),
    samples=Samples(
        (4096, 128), "nodes,channels", as_rows, _aggregate_arguments, _trials((1, 16, 128, 512), _vary_aggregate)
    ),
    split=Whole(WHOLE_GRAPHS),
)
declare(
    forward=edge_scores,
    backward=edge_scores_backward,
    arrays=("source", "target"),
    gradients=(Gradient("source"), Gradient("target")),
    shape=lambda arguments: scores_shape(
        arguments["source"].shape, arguments["edges"].num_edges, arguments.get("combine", "dot")
    ),
    samples=Samples((4096, 64), "nodes,channels", as_rows, _scores_arguments, _trials((4, 32, 128), _vary_scores)),
    split=Whole(WHOLE_GRAPHS),
)
declare(
    forward=edge_softmax,
    backward=edge_softmax_backward,
    arrays=("scores",),
    gradients=(Gradient("scores"),),
    shape=lambda arguments: tuple(arguments["scores"].shape),
    samples=Samples((40960, 4), "edges,heads", as_rows, _softmax_arguments, _trials((1, 4, 8), lambda *_: {})),
    split=Whole(WHOLE_GRAPHS),
    output_as="y",
)
