"""Which layers of a model are rounded to 16-bit integers, and what that does to its results and its weights."""

import numpy as np

import sparsenn
from graph_support import normal
from sparsenn._model import compose, ops
from sparsenn._model.graph import Graph
from sparsenn._model.model import Model
from sparsenn._model.sizes import symbol
from sparsenn._model.types import FLOAT32, INT64
from sparsenn._model.weights import Weight

WIDTH = 48


def precisions(model, *inputs):
    with sparsenn.trace() as decisions:
        model.run(inputs)
    return [each.reason.partition(", in ")[2] for each in decisions if each.op == "linear"]


def relative_error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def test_only_full_layers_past_the_input_are_rounded(rng):
    weights = [normal(rng, WIDTH, WIDTH) for _ in range(4)]
    weights[3] *= rng.random((WIDTH, WIDTH)) < 0.1
    first, second, third, pruned = weights
    graph = Graph()

    def layer(x, weight):
        return graph.add(ops.Linear(), x, graph.add_constant(weight))

    x = graph.add_input("x", FLOAT32, (symbol("rows"), WIDTH))
    with_residual = compose.apply(graph, "add", layer(compose.apply(graph, "relu", x), first), x)
    graph.add_output(layer(layer(layer(with_residual, second), third), pruned))
    model = Model(graph, precision="int16")

    rows = normal(rng, 13, WIDTH)
    reads_input = "float32, since it reads the model's own input"
    assert precisions(model, rows) == [reads_input, reads_input, "int16", "float32, since it is pruned"]
    (found,) = model.run([rows])
    wide = rows.astype(np.float64)
    exact = (np.maximum(wide, 0) @ first.T + wide) @ second.T @ third.T @ pruned.T
    assert 1e-5 < relative_error(found, exact) < 2e-4


def test_a_tied_table_stays_exact(rng):
    table = normal(rng, 20, WIDTH)
    graph = Graph()
    ids = graph.add_input("ids", INT64, (5,))
    tied = graph.add_constant(Weight(table.copy()))
    embedded = graph.add(ops.Gather(0), tied, ids)
    graph.add_output(embedded)
    graph.add_output(graph.add(ops.Linear(), embedded, tied))
    model = Model(graph, precision="int16")

    numbers = np.array([3, 0, 19, 3, 7])
    rows, scores = model.run([numbers])
    np.testing.assert_array_equal(rows, table[numbers])
    assert relative_error(scores, rows.astype(np.float64) @ table.T) < 1e-4
    assert precisions(model, numbers) == ["int16"]
