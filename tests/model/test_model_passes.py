"""The passes: that they find what they should, and that on random graphs they change no result."""

import math
from functools import partial

import numpy as np
import pytest

import sparsenn
from graph_support import assert_right, check, constant, graph_of, in_float64, normal
from sparsenn._model import compose, ops
from sparsenn._model.graph import Graph
from sparsenn._model.model import Model
from sparsenn._model.types import FLOAT32

WIDTH = 16


class Value:
    """A node with arithmetic operators, so that a formula reads as a model would write it."""

    def __init__(self, graph, node):
        self.graph, self.node = graph, node

    def apply(self, function, *operands):
        operands = [each.node if isinstance(each, Value) else each for each in operands or [self]]
        return Value(self.graph, compose.apply(self.graph, function, *operands))

    def then(self, op, *others, **named):
        named = {name: value.node for name, value in named.items()}
        return Value(self.graph, self.graph.add(op, self.node, *[other.node for other in others], **named))

    def __add__(self, other):
        return self.apply("add", self, other)

    def __sub__(self, other):
        return self.apply("subtract", self, other)

    def __mul__(self, other):
        return self.apply("multiply", self, other)

    def __truediv__(self, other):
        return self.apply("divide", self, other)

    def __matmul__(self, other):
        return self.then(ops.MatMul(), other)

    def mean(self, axis=-1):
        return self.then(ops.Reduce("mean", (axis % self.node.rank,)))

    def weight(self, rng, *shape):
        return Value(self.graph, constant(self.graph, rng, *shape, scale=0.3))

    def linear(self, rng):
        return self @ self.weight(rng, WIDTH, WIDTH) + self.weight(rng, WIDTH)

    def heads(self):
        return self.then(ops.Reshape((*self.node.shape[:2], 2, WIDTH // 2))).then(ops.Transpose((0, 2, 1, 3)))


def on_values(function):
    def build(graph, *nodes):
        results = function(*[Value(graph, node) for node in nodes])
        return [each.node for each in results] if isinstance(results, list) else results.node

    return build


def layer_norm(x):
    centred = x - x.mean()
    return centred / ((centred * centred).mean() + 1e-3).apply("sqrt")


def attention(x, rng, mask=None, positions=None):
    query, key, value = (x.linear(rng).heads() for _ in range(3))
    if positions is not None:
        query, key = (rotated(each, positions) for each in (query, key))
    scores = query @ key.then(ops.Transpose((0, 1, 3, 2))) / 3.0
    weights = (scores if mask is None else scores + mask).then(ops.Softmax(3))
    return (weights @ value).then(ops.Transpose((0, 2, 1, 3))).then(ops.Reshape(x.node.shape))


def rotated(x, positions):
    low, high = (x.then(ops.Slice(3, start, WIDTH // 4)) for start in (0, WIDTH // 4))
    return x * positions + high.apply("negative").then(ops.Concat(3), low) * positions.apply("tanh")


ROOT = math.sqrt(2 / math.pi)
SPELLINGS = [
    ("gelu", lambda x: x * ((x / math.sqrt(2)).apply("erf") + 1.0) * 0.5),
    ("gelu", lambda x: x * 0.5 + (x * 0.5) * (x * math.sqrt(0.5)).apply("erf")),
    ("gelu_tanh", lambda x: (x * 0.5) * (((x + x * x * x * 0.044715) * ROOT).apply("tanh") + 1.0)),
    ("gelu_tanh", lambda x: x * (((x * ROOT * (x * 0.044715 * x + 1.0)).apply("tanh") + 1.0) * 0.5)),
    ("silu", lambda x: x.apply("sigmoid") * x),
    ("relu6", lambda x: x.apply("minimum", x.apply("maximum", 0.0, x), 6.0)),
    ("hardswish", lambda x: x * (x + 3.0).apply("relu6") / 6.0),
    ("hardswish", lambda x: x * x.apply("minimum", (x * (1 / 6) + 0.5).apply("relu"), 1.0)),
    (None, lambda x: x * ((x / 1.41).apply("erf") + 1.0) * 0.5),
    (None, lambda x: (x * 1.702).apply("sigmoid") * x),
]


@pytest.mark.parametrize(("activation", "spelling"), SPELLINGS)
def test_a_spelled_activation_joins_the_epilogue(rng, activation, spelling):
    linear, *rest = check(on_values(lambda x: spelling(x.linear(rng) + x)), normal(rng, 3, WIDTH) * 3)
    assert linear.named.keys() == {"bias", "residual"}
    assert linear.op.activation == activation
    assert [type(node.op) for node in rest] == ([] if activation else [ops.Formula])


def test_a_spelled_transformer_layer_is_a_few_steps(rng):
    def layer(x):
        return layer_norm(attention(x, rng).linear(rng) + x) * x.weight(rng, WIDTH) + x.weight(rng, WIDTH)

    nodes = check(on_values(layer), normal(rng, 2, 5, WIDTH), symbolic=("batch", "length"))
    assert [type(node.op) for node in nodes] == [ops.Linear, ops.Attention, ops.Linear, ops.LayerNorm]


def test_a_pruned_layer_stays_apart_from_a_full_sibling(rng):
    def build(graph, x):
        weights = [normal(rng, 32, 32), normal(rng, 32, 32), np.eye(32, dtype=FLOAT32)]
        return [graph.add(ops.Linear(), x, graph.add_constant(weight)) for weight in weights]

    x = normal(rng, 4, 32)
    assert [len(node.operands) for node in check(build, x)] == [3, 2]
    with sparsenn.trace() as decisions:
        Model(graph_of(build, x)).run([x])
    assert [each.path for each in decisions if each.op == "linear"] == ["dense", "sparse"]


def test_a_result_never_overwrites_its_own_bias():
    def build(graph, x):
        identity = graph.add_constant(np.eye(WIDTH, dtype=FLOAT32))
        y = graph.add(ops.Linear(), x, identity)
        row = compose.reshape(graph, graph.add(ops.Slice(0, 0, 1), y), (WIDTH,))
        return graph.add(
            ops.Linear(), compose.apply(graph, "add", graph.add(ops.Linear(), x, identity, bias=row), y), identity
        )

    x = np.ones((40, WIDTH), FLOAT32)
    assert (Model(graph_of(build, x)).run([x])[0] == 3).all()


def random_layer(rng, x, other, mask, positions):
    """Most treat tokens separately. The last few don't, and then no padding may be skipped."""
    length = x.node.shape[1]
    layers = [
        lambda: x.linear(rng),
        lambda: x.linear(rng).apply("relu").linear(rng) + other,
        lambda: x.linear(rng).apply("silu") * x.linear(rng),
        lambda: x.then(ops.Reshape((x.node.shape[0] * length, WIDTH))).linear(rng).then(ops.Reshape(x.node.shape)),
        lambda: layer_norm(x) * x.weight(rng, WIDTH),
        lambda: x * ((x * x).mean() + 0.1).apply("rsqrt"),
        lambda: SPELLINGS[rng.integers(len(SPELLINGS))][1](x),
        lambda: (x * other).apply("tanh") - other / 2.0,
        lambda: x.apply("maximum", x, other) + x.weight(rng, 1, 1, WIDTH),
        lambda: x.then(ops.Slice(2, 3, WIDTH - 3)).then(ops.Concat(2), other.then(ops.Slice(2, 0, 3, 2))),
        lambda: x.then(ops.Softmax(2)),
        lambda: attention(layer_norm(x), rng, mask) + x,
        lambda: attention(layer_norm(x), rng, mask, positions),
        lambda: x + other.then(ops.Slice(1, 0, 1)),
        lambda: x - other.mean(1),
        lambda: x + other.mean(0),
        lambda: attention(layer_norm(x), rng),
    ]
    return layers[rng.integers(len(layers) if rng.random() < 0.3 else len(layers) - 4)]()


def random_model(rng, x, is_real):
    mask = x.apply("where", is_real, x.weight(rng) * 0.0, -1e4).then(
        ops.Reshape((x.node.shape[0], 1, 1, x.node.shape[1]))
    )
    positions = x.mean(0).then(ops.Slice(2, 0, WIDTH // 2))
    values = [x, attention(x, rng, mask, positions)]
    for _ in range(rng.integers(1, 7)):
        values.append(random_layer(rng, values[-1], values[rng.integers(len(values))], mask, positions))
    return [values[-1], values[rng.integers(len(values))], values[-1].then(ops.Slice(1, x.node.shape[1] - 1, 1))]


def padded_batch(rng, samples, length):
    is_real = rng.random((samples, length)) < 0.4
    is_real[:, length // 2] = True
    return [normal(rng, samples, length, WIDTH), is_real]


def test_random_graphs_keep_their_results():
    skipped = 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        batches = [padded_batch(rng, *sizes) for sizes in [(3, 11), (1, 1), (1, 14)]]
        symbolic = ("batch", "length") if seed % 3 else ()
        batches = batches if symbolic else [batches[2 * (seed % 2)]]
        graph = graph_of(on_values(partial(random_model, rng)), *batches[0], symbolic=symbolic)
        model, skipping = Model(graph), Model(graph, padding_threshold=-1e4)
        for inputs in batches:
            assert_right(graph, model, inputs)
            found, expected = skipping.run(inputs), in_float64(graph, inputs)
            close = partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4, err_msg=f"seed {seed}")
            close(found[0][inputs[1]], expected[0][inputs[1]])
            close(found[1][inputs[1]], expected[1][inputs[1]])
            close(found[2], expected[2])
            assert np.isfinite(found[0]).all()
        with sparsenn.trace() as decisions:
            skipping.run(batches[0])
        skipped += any(each.op == "skip_padding" and each.path == "sparse" for each in decisions)
    assert 35 < skipped < 60


def test_a_node_that_is_inserted_again_stays_one_node():
    graph = Graph()
    x = graph.add_input("x", FLOAT32, (3,))
    graph.insert(x)
    assert graph.nodes == [x]
