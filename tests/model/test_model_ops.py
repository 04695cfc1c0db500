"""Each op's kernels against its reference in float64, at degenerate sizes and at the edges of vectors and blocks."""

import inspect
import math

import numpy as np
import pytest

import sparsenn
from graph_support import check, constant, graph_of, normal
from sparsenn._model import compose, ops
from sparsenn._model.model import Model
from sparsenn._model.ops.functions import REFERENCES, converted
from sparsenn._model.ops.gathers import linear_taps, nearest_taps
from sparsenn._model.types import BFLOAT16, BOOL, FLOAT16, FLOAT32
from sparsenn_kernels.model.formula import FUNCTIONS

pytestmark = pytest.mark.kernels


def layouts(x):
    """The same values: contiguous, with the axes reversed in memory, and with gaps."""
    return [x, np.asfortranarray(x) if x.ndim else x, np.repeat(x[..., None], 2, -1)[..., 0]]


def test_every_function():
    assert FUNCTIONS.keys() == REFERENCES.keys()
    special = np.array([0, -0.0, 1e-6, -0.5, 1, 2.5, -3, 7, -20, 20, np.inf, np.nan], FLOAT32)
    for name, function in FUNCTIONS.items():
        values = special[:-2] if name in ("gelu", "gelu_tanh", "silu") else special
        operands = list(np.meshgrid(*[values] * len(inspect.signature(function).parameters), sparse=True))
        if name == "where":
            operands[0] = operands[0] > 0
        check(lambda graph, *nodes, name=name: graph.add(ops.Elementwise(name), *nodes), *operands)


@pytest.mark.parametrize(
    "shape", [(), (1,), (0, 3), (3, 1, 5), (2, 17, 16), (3, 511), (2, 513), (1100, 3), (2, 3, 4, 5)]
)
def test_a_formula_broadcasts_any_layout(rng, shape):
    def build(graph, x, y):
        return compose.apply(graph, "tanh", compose.apply(graph, "add", compose.apply(graph, "multiply", x, y), 0.5))

    for x in layouts(normal(rng, *shape)):
        for _ in range(3):
            other = [size if rng.random() < 0.5 else 1 for size in shape][rng.integers(len(shape) + 1) :]
            (formula,) = check(build, x, normal(rng, *other))
            assert isinstance(formula.op, ops.Formula)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, BOOL, np.dtype(np.int32), np.dtype(np.int64)], ids=str)
def test_casts(rng, dtype):
    values = np.round(normal(rng, 5, 19) * 100) / 7
    for x in layouts(converted(values, dtype)):
        check(lambda graph, x: compose.cast(graph, x, FLOAT32), x)
    check(lambda graph, x: compose.cast(graph, x, dtype), values, in_kernels=dtype.kind != "i")


@pytest.mark.parametrize("kind", ["sum", "mean", "max", "min", "variance"])
def test_reductions(rng, kind):
    for shape, axes in [((1,), (0,)), ((3, 17), (1,)), ((130, 33), (0,)), ((2, 5000), (1,)), ((3, 1, 4), (1,))]:
        check(lambda graph, x, axes=axes: graph.add(ops.Reduce(kind, axes), x), normal(rng, *shape) + 3)
    x = normal(rng, 2, 18, 3, 5)
    x[0, 1, 2, 3] = np.nan
    for axes in [(2, 3), (1,), (0, 2), (1, 3), (0, 1, 2, 3)]:
        for layout in layouts(x):
            check(lambda graph, x, axes=axes: graph.add(ops.Reduce(kind, axes), x), layout)


def test_a_sum_of_nothing_is_left_to_numpy():
    check(lambda graph, x: graph.add(ops.Reduce("sum", (1,)), x), np.zeros((3, 0), FLOAT32), in_kernels=False)


@pytest.mark.parametrize("shape", [(1,), (3, 1, 4), (2, 17, 16), (130, 33), (2, 5000), (0, 3)])
def test_cumsum(rng, shape):
    def build(graph, x):
        return [graph.add(ops.CumSum(axis), x) for axis in range(len(shape))]

    for x in layouts(normal(rng, *shape) + 3):
        check(build, x)


@pytest.mark.parametrize("shape", [(1, 1), (3, 2), (2, 17, 33), (2, 700)])
def test_softmax_and_norms(rng, shape):
    def build(graph, x):
        scale, shift = constant(graph, rng, shape[-1]), constant(graph, rng, shape[-1])
        softmaxes = [graph.add(ops.Softmax(axis), x) for axis in range(len(shape))]
        rms = graph.add(ops.LayerNorm(0.01, is_centred=False), x, scale=scale)
        return [*softmaxes, rms, graph.add(ops.LayerNorm(0.01), x, shift=shift), compose.log_softmax(graph, x, 0)]

    for x in layouts(normal(rng, *shape)):
        check(build, x)


@pytest.mark.parametrize("groups", [1, 3, 6])
def test_a_group_norm_is_numpys(rng, groups):
    x, scale, shift = normal(rng, 2, 6, 5, 4) + 10, normal(rng, 6), normal(rng, 6)
    grouped = x.reshape(2, groups, -1).astype(np.float64)
    expected = (grouped - grouped.mean(2, keepdims=True)) / np.sqrt(grouped.var(2, keepdims=True) + 1e-5)
    expected = expected.reshape(x.shape) * scale[:, None, None] + shift[:, None, None]
    graph = graph_of(lambda graph, x, *vectors: compose.group_norm(graph, x, groups, 1e-5, *vectors), x, scale, shift)
    for layout in layouts(x):
        np.testing.assert_allclose(Model(graph).run([layout, scale, shift])[0], expected, atol=2e-5)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((1, 1), (1, 1)),
        ((7, 5), (5, 17)),
        ((2, 3, 13, 4), (2, 3, 4, 130)),
        ((2, 3, 5, 4), (3, 4, 2)),
        ((1, 5, 600), (3, 600, 2)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
    ],
)
def test_matrix_products(rng, a, b):
    for left, right in zip(layouts(normal(rng, *a)), layouts(normal(rng, *b)), strict=True):
        check(compose.matmul, left, right)


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)
def test_gathers(rng, axis, dtype):
    x = normal(rng, 3, 3, 18).astype(dtype)
    check(lambda graph, *nodes: graph.add(ops.Gather(axis), *nodes), x, rng.integers(-3, 3, (2, 4)))
    check(lambda graph, *nodes: graph.add(ops.Gather(axis, "zeros"), *nodes), x, rng.integers(-9, 3, 5))
    shape = [4 if at == axis else size for at, size in enumerate(x.shape)]
    for indices in (rng.integers(-3, 3, shape), np.broadcast_to(rng.integers(3, size=shape[1:]), shape)):
        check(lambda graph, *nodes: graph.add(ops.GatherElements(axis), *nodes), x.astype(FLOAT32), indices)


@pytest.mark.parametrize("op", [ops.Gather(0), ops.Gather(0, "error"), ops.GatherElements(0)], ids=str)
@pytest.mark.parametrize("dtype", [FLOAT32, np.int8], ids=str)
def test_an_index_out_of_range_raises_and_leaves_it_usable(op, dtype):
    x, good = np.arange(3).astype(dtype), np.array([2, 0])
    model = Model(graph_of(lambda graph, *nodes: graph.add(op, *nodes), x, good))
    for bad in (3, -4, 2**62, -(2**63), *[-1] * (op.negative == "error")):
        with pytest.raises(IndexError, match="out of range"):
            model.run([x, np.array([0, bad])])
        assert model.run([x, good])[0].tolist() == [2, 0]


@pytest.mark.parametrize("taps", [nearest_taps, linear_taps])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 5, 17)])
def test_resizing(rng, taps, shape):
    def build(graph, x):
        def find(length, size):
            return taps((np.arange(size) + 0.5) * length / size - 0.5, length)

        return [graph.add(ops.Resize(axis, size, find), x) for axis in range(3) for size in (1, 7)]

    for x in layouts(normal(rng, *shape)):
        check(build, x)


def test_views_joins_and_padding(rng):
    def build(graph, x, empty):
        turned = compose.reshape(graph, compose.transpose(graph, x, (2, 0, 1)), (5, 8))
        sliced = graph.add(ops.Slice(1, 1, 3, 2), turned)
        joined = graph.add(
            ops.Concat(1), sliced, turned, empty, graph.add(ops.Expand((5, 2)), constant(graph, rng, 5, 1))
        )
        return joined, joined, graph.add(ops.Pad(((1, 0), (2, 3)), 7.0), sliced), sliced, x

    for x in layouts(normal(rng, 2, 4, 5)):
        check(build, x, normal(rng, 5, 0))
    check(lambda graph, x: compose.apply(graph, "relu", graph.add(ops.Slice(0, 4, 3, -2), x)), normal(rng, 5))


@pytest.mark.parametrize("kind", ["max", "average"])
def test_pools_are_the_librarys(rng, kind):
    x = normal(rng, 2, 16, 7, 6)
    options = {"kernel_size": (3, 2), "stride": (2, 2), "padding": ((1, 1), (0, 1)), "ceil_mode": True}
    pool = ops.Pool(kind, *list(options.values())[:3], ceil_mode=True)
    check(lambda graph, x: graph.add(pool, x), x)
    expected = (sparsenn.max_pool2d if kind == "max" else sparsenn.avg_pool2d)(
        x.transpose(0, 2, 3, 1), **options, channels_last=True
    )
    np.testing.assert_allclose(pool.reference(x).transpose(0, 2, 3, 1), expected, atol=1e-6)


@pytest.mark.parametrize(("groups", "kept"), [(1, 1.0), (1, 0.1), (16, 1.0), (4, 1.0)])
@pytest.mark.parametrize("output_padding", [None, (1, 0)])
def test_convolutions(rng, groups, kept, output_padding):
    conv = ops.Conv(
        stride=(2, 1), padding=((1, 0), (1, 1)), dilation=(1, 2), groups=groups, output_padding=output_padding
    )
    weight = normal(rng, 16, 16 // groups, 3, 2)
    weight *= rng.random(weight.shape) < kept

    def build(graph, x):
        return graph.add(conv, x, graph.add_constant(weight), bias=constant(graph, rng, 16))

    for x in [*layouts(normal(rng, 2, 16, 5, 6)), np.broadcast_to(normal(rng, 1, 1, 2, 1), (2, 16, 2, 3))]:
        check(build, x)


@pytest.mark.parametrize(
    ("queries", "keys", "width"), [(1, 1, 1), (13, 70, 20), (7, 7, 64), (1, 131, 37), (131, 140, 8)]
)
def test_attention(rng, queries, keys, width):
    allowed = rng.random((2, 1, queries, keys)) < 0.7
    allowed[0, 0, 0] = False

    def build(graph, query, key, value, allowed, bias):
        causal = graph.add(ops.Attention(0.3, is_causal=True), query, key, value)
        masked = graph.add(ops.Attention(1 / math.sqrt(width)), query, key, value, allowed=allowed, bias=bias)
        return causal, masked, graph.add(ops.Attention(0.1), query, key, value, addend=bias)

    operands = [normal(rng, 2, 4, queries, width), *normal(rng, 2, 2, 2, keys, width), allowed, normal(rng, 4, 1, keys)]
    for layout in zip(*map(layouts, operands), strict=True):
        check(build, *layout)
