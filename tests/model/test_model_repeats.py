"""A step that repeats an earlier one is planned once, and one that only looks like it is planned anew."""

import numpy as np
import pytest

import sparsenn
from graph_support import assert_right, check, constant, graph_of, normal
from sparsenn._model import compose, ops
from sparsenn._model.model import Model

WIDTH = 48


def residual_layers(rng, depth, kept=0.99):
    def weight(graph):
        return graph.add_constant(normal(rng, WIDTH, WIDTH) / 8 * (rng.random((WIDTH, WIDTH)) < kept))

    def build(graph, x):
        x = graph.add(ops.Softmax(1), x)
        for _ in range(depth):
            hidden = graph.add(ops.Linear(), x, weight(graph), bias=constant(graph, rng, WIDTH))
            hidden = graph.add(ops.Linear(), compose.apply(graph, "relu", hidden), weight(graph))
            x = compose.apply(graph, "add", hidden, x)
        return x

    return graph_of(build, normal(rng, 1, WIDTH), symbolic=("rows",))


@pytest.fixture
def planned_layers(monkeypatch):
    planned = []
    launch = ops.Linear.launch
    monkeypatch.setattr(
        ops.Linear, "launch", lambda op, *args, **named: planned.append(op) or launch(op, *args, **named)
    )
    return planned


@pytest.mark.parametrize("rows", [1, 50])
@pytest.mark.parametrize("depth", [3, 6])
def test_more_layers_need_no_more_planning(depth, rows, planned_layers, rng):
    graph = residual_layers(rng, depth)
    assert_right(graph, Model(graph), [normal(rng, rows, WIDTH)])
    assert len(planned_layers) == 2


def test_pruned_layers_are_each_planned(planned_layers, rng):
    graph = residual_layers(rng, 3, kept=0.1)
    assert_right(graph, Model(graph), [normal(rng, 50, WIDTH)])
    assert len(planned_layers) == 6


def test_repeated_int16_layers_keep_their_own_weights(rng):
    graph = residual_layers(rng, 3)
    x = normal(rng, 50, WIDTH)
    (exact,) = Model(graph).run([x])
    (rounded,) = Model(graph, precision="int16").run([x])
    assert 0 < np.linalg.norm(rounded - exact) < 1e-3 * np.linalg.norm(exact)


def test_a_trace_reads_each_repeated_layers_own_input(rng):
    def build(graph, *inputs):
        return [graph.add(ops.Linear(), x, constant(graph, rng, WIDTH, WIDTH)) for x in inputs]

    inputs = [normal(rng, 4, WIDTH), np.zeros((4, WIDTH), np.float32)]
    model = Model(graph_of(build, *inputs))
    with sparsenn.trace() as decisions:
        model.run(inputs)
    assert [decision.density for decision in decisions] == [1, 0]


def test_operands_that_were_one_buffer_may_be_two(rng):
    def build(graph, x, y):
        return [graph.add(ops.MatMul(), x, x), graph.add(ops.MatMul(), x, y), graph.add(ops.MatMul(), y, x)]

    check(build, normal(rng, 8, 8), normal(rng, 8, 8))


def test_slices_at_other_offsets_are_not_confused(rng):
    def build(graph, x):
        return [graph.add(ops.Softmax(1), graph.add(ops.Slice(0, start, 3), x)) for start in (0, 3)]

    check(build, normal(rng, 6, 8))


def test_a_step_that_found_an_earlier_copy_is_not_repeated(rng):
    """Both layers on `x` need it flattened, and share that copy. The layer on `y` needs its own."""

    def build(graph, x, y):
        x, y = (compose.transpose(graph, each, (1, 0, 2)) for each in (x, y))
        total = graph.add(ops.Linear(activation="relu"), x, constant(graph, rng, 5, 8))
        return [total, *[graph.add(ops.Linear(), each, constant(graph, rng, 7, 8)) for each in (x, y)]]

    check(build, normal(rng, 3, 4, 8), normal(rng, 3, 4, 8))


def test_the_sign_of_a_zero_is_a_setting(rng):
    def build(graph, x):
        return [graph.add(ops.Pad(((1, 0),), value), x) for value in (0.0, -0.0)]

    x = normal(rng, 5)
    padded = Model(graph_of(build, x)).run([x])
    assert [np.signbit(each[0]) for each in padded] == [False, True]
