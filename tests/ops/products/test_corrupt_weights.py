"""Under `path="auto"`, skipping the zeros of a dense input never hides NaN or `inf` in a weight."""

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn._ops.products.corrupt import all_finite
from support import random_array


def mostly_zeros(rng, shape):
    """5% nonzero, and zero throughout the first channel, which is the only one to meet the corrupt weight."""
    x = random_array(rng, shape, 0.05, np.float32)
    x[..., 0] = 0
    return x


def corrupt(shape, value=np.nan):
    weight = np.ones(shape, np.float32)
    weight.flat[0] = value
    return weight


def check(call, weight_shape, value):
    """`call(weight, path)` skips while the weight is finite, and otherwise gives what the dense path does."""
    weight = corrupt(weight_shape, value)
    with sparsenn.trace() as decisions:
        call(corrupt(weight_shape, 1), "auto")
        y = call(weight, "auto")
    assert [decision.path for decision in decisions] == ["sparse", "dense"]
    assert np.isnan(y).any()
    np.testing.assert_array_equal(np.isnan(y), np.isnan(call(weight, "dense")))
    return y


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("store", [np.asarray, np.asfortranarray, np.float16])
def test_linear(value, store, rng):
    x = mostly_zeros(rng, (256, 512))
    y = check(lambda weight, path: sparsenn.linear(x, store(weight), path=path), (512, 512), value)
    assert np.isnan(y).sum() == 256


@pytest.mark.parametrize("shape", [(64, 1000, 300), (600, 256, 256), (600, 1000, 256)])
def test_every_way_of_packing_checks_the_last_weight(shape, rng):
    rows, inputs, outputs = shape
    x = random_array(rng, (rows, inputs), 0.25, np.float32)
    x[:, -1] = 0
    check(lambda weight, path: sparsenn.linear(x, weight[::-1, ::-1].copy(), path=path), (outputs, inputs), np.inf)


def test_the_gradient_of_linear(rng):
    dy, x = mostly_zeros(rng, (256, 512)), np.ones((256, 512), np.float32)
    check(lambda w, path: sparsenn.linear_backward(dy, x, w, need_dweight=False, path=path)[0], (512, 512), np.nan)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("op", [sparsenn.conv2d, sparsenn.conv_transpose2d])
def test_convolutions_their_gradients_and_their_frozen_layers(op, kernel, rng):
    x, shape = mostly_zeros(rng, (2, 20, 20, 128)), (128, 128, kernel, kernel)
    options = {"padding": kernel // 2, "channels_last": True}
    backward = getattr(sparsenn, f"{op.__name__}_backward")
    check(lambda weight, path: op(x, weight, **options, path=path), shape, np.nan)
    check(lambda weight, path: backward(x, x, weight, **options, need_dweight=False, path=path)[0], shape, np.nan)
    check(lambda weight, path: sparsenn.freeze(op, weight, **options)(x, path=path), shape, np.nan)


def test_a_point_cloud_convolution(rng):
    neighbors = sparsenn.neighbor_map(np.argwhere(np.ones((1, 30, 30))), 3, submanifold=True)
    x = mostly_zeros(rng, (900, 128))
    check(
        lambda weight, path: sparsenn.sparse_conv(x, weight, neighbors=neighbors, path=path), (128, 128, 3, 3), np.nan
    )


def test_the_sparse_path_and_sparse_storage_still_skip(rng):
    x, weight = mostly_zeros(rng, (256, 512)), corrupt((512, 512))
    layer = sparsenn.freeze(sparsenn.linear, weight)
    assert np.isnan(layer(x)).sum() == 256
    assert np.isfinite(layer(x, path="sparse")).all()
    assert np.isfinite(sparsenn.linear(x, weight, path="sparse")).all()
    assert np.isfinite(sparsenn.linear(sp.csr_array(x), weight)).all()


@pytest.mark.kernels
@pytest.mark.parametrize("size", [1, 15, 64, 65, 1000, 300_001])
def test_the_scan_finds_one_bad_value_anywhere(size, dtype):
    x = np.full(size, np.finfo(dtype).max, dtype)
    assert all_finite(x)
    for at in {0, size // 2, size - 1}:
        x[at] = -np.inf
        assert not all_finite(x)
        assert not all_finite(x[::-1])
        x[at] = 0


@pytest.mark.parametrize("rows", [1, 64, 2000])
def test_a_frozen_layer_on_full_data_is_traced_as_dense(rows):
    layer = sparsenn.freeze(sparsenn.linear, np.ones((128, 256), np.float32), activation="relu")
    with sparsenn.trace() as decisions:
        layer(np.ones((rows, 256), np.float32))
    assert [decision.path for decision in decisions] == ["dense"]
