"""A dense convolution and a depthwise one, as one step."""

import numpy as np
import pytest

import sparsenn
from graph_support import check, constant, graph_of, normal
from sparsenn._model import compose, ops
from sparsenn._model.model import Model
from sparsenn._model.ops.depthwise_pair import DepthwisePair

pytestmark = pytest.mark.kernels


def random_layer(rng, graph, x, outputs, groups):
    kernel = rng.integers(1, 4, 2).tolist()
    padding = "same" if rng.random() < 0.2 else tuple(map(tuple, rng.integers(2, 6, (2, 2)).tolist()))
    if rng.random() < 0.3:
        kernel, padding = [1, 1], ((0, 0), (0, 0))
    stride, dilation = map(tuple, rng.integers(1, 3, (2, 2)).tolist())
    op = ops.Conv(stride=stride, padding=padding, dilation=dilation, groups=groups)
    weight = constant(graph, rng, outputs, x.shape[1] // groups, *kernel)
    y = graph.add(op, x, weight, bias=constant(graph, rng, outputs) if rng.random() < 0.7 else None)
    if rng.random() < 0.3:
        variance = graph.add_constant(normal(rng, outputs) ** 2 + 1)
        y = graph.add(ops.BatchNorm(1e-5), y, mean=constant(graph, rng, outputs), variance=variance)
    activation = rng.choice(["", "relu", "relu6", "silu"]).item()
    return compose.apply(graph, activation, y) if activation else y


def block(graph, x, weight, activation="relu6"):
    """MobileNet's expansion by this weight, and its filter."""
    settings = {"stride": (1, 1), "padding": "same", "dilation": (1, 1)}
    middle = compose.apply(graph, activation, graph.add(ops.Conv(**settings), x, graph.add_constant(weight)))
    taps = constant(graph, np.random.default_rng(0), len(weight), 1, 3, 3)
    return middle, graph.add(ops.Conv(**settings, groups=len(weight)), middle, taps)


@pytest.mark.parametrize("seed", range(40))
def test_any_windows_widths_and_epilogues(seed):
    rng = np.random.default_rng(seed)
    channels = rng.choice([2, 16, 19, 48, 80, 150]).item()
    x = normal(rng, rng.integers(1, 3), rng.integers(1, 9), *rng.choice([1, 2, 7, 20], 2))
    if seed % 2:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)

    def build(graph, x):
        return random_layer(rng, graph, random_layer(rng, graph, x, channels, 1), channels, channels)

    assert [type(node.op) for node in check(build, x)] == [DepthwisePair]


@pytest.mark.parametrize("activation", ["relu6", "silu"])
def test_a_large_image_is_cut_into_bands(activation):
    rng = np.random.default_rng(0)
    weight = normal(rng, 24, 4, 1, 1)
    (node,) = check(lambda graph, x: block(graph, x, weight, activation)[1], normal(rng, 1, 4, 37, 300))
    assert isinstance(node.op, DepthwisePair)


def test_nan_reaches_its_own_windows_and_threads_change_no_bit():
    rng = np.random.default_rng(0)
    x = normal(rng, 2, 4, 60, 60)
    x[1, 2, 9, 9] = np.nan
    model = Model(graph_of(lambda graph, x: block(graph, x, normal(rng, 32, 4, 1, 1))[1], x))
    results = []
    for threads in (1, 3):
        sparsenn.set_num_threads(threads)
        results += model.run([x])
    np.testing.assert_array_equal(*results)
    assert np.isnan(results[0]).sum() == np.isnan(results[0][1, :, 8:11, 8:11]).sum() == 32 * 9


def test_layers_stay_apart_if_zeros_gain_more_or_the_middle_is_read():
    rng = np.random.default_rng(0)
    dense = normal(rng, 32, 8, 1, 1)
    cases = [
        (lambda graph, x: block(graph, x, dense), 8),
        (lambda graph, x: block(graph, x, dense * (dense > 1.5))[1], 8),
        (lambda graph, x: block(graph, x, normal(rng, 32, 32, 1, 1))[1], 32),
    ]
    for build, inputs in cases:
        assert [type(node.op) for node in check(build, normal(rng, 1, inputs, 6, 6))] == [ops.Conv, ops.Conv]
