"""Softmax at the edges of its number range."""

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from reference import softmax as reference
from support import assert_close, dense, run

pytestmark = pytest.mark.kernels
LAYOUTS = pytest.mark.parametrize(("length", "inner"), [(3, 1), (77, 1), (300, 1), (5, 40), (70, 3)])


@LAYOUTS
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_a_special_value_affects_only_its_own_lane(length, inner, special, path, dtype, rng):
    x = rng.standard_normal((4, length, inner)).astype(dtype)
    x[1, -1, 0], x[2, :, -1], x[3, 1:, 0], x[3, 0, 0] = special, special, -np.inf, special
    with np.errstate(invalid="ignore"):
        expected = reference.softmax(x.astype(float), 1)
    assert_close(run(sparsenn.softmax, x, 1, path=path), expected)


@LAYOUTS
def test_weights_are_accurate_down_to_zero_and_never_subnormal(length, inner, path, dtype):
    tiny = np.finfo(dtype).smallest_normal
    x = np.zeros((4000, length, inner), dtype)
    x[:, 0] = np.linspace(0, 1.2 * np.log(tiny), 4000)[:, None]
    y, expected = run(sparsenn.softmax, x, 1, path=path)[:, 0], reference.softmax(x.astype(float), 1)[:, 0]
    assert np.all((y == 0) | (y >= tiny))
    assert np.all(y[expected < tiny] == 0)
    normal = expected > 2 * tiny
    np.testing.assert_allclose(y[normal], expected[normal], rtol=4e-6 if dtype == np.float32 else 1e-13)


@pytest.mark.parametrize(("shape", "axis"), [((3_000_000,), 0), ((300_000, 16), 0)])
def test_long_lanes_sum_to_one(shape, axis, path, rng):
    y = run(sparsenn.softmax, rng.random(shape, np.float32), axis, path=path)
    np.testing.assert_allclose(y.sum(axis, dtype=float), 1, rtol=2e-6)


def test_the_widest_range_of_scores(path, dtype):
    top = np.finfo(dtype).max
    assert run(sparsenn.softmax, np.array([top, -top, top], dtype), path=path).tolist() == [0.5, 0, 0.5]


@pytest.mark.parametrize("out_format", [None, "dense"])
def test_a_nan_row_of_sparse_softmax_keeps_to_its_pattern(out_format, path):
    y = run(sparsenn.sparse_softmax, sp.csr_array([[np.nan, 0, 1], [0, 2, 0]]), out_format=out_format, path=path)
    np.testing.assert_array_equal(dense(y), [[np.nan, 0, np.nan], [0, 1, 0]])


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_sparse_softmax_of_a_huge_tensor_follows_its_entries(axis):
    coords = np.array([[5, 5, 9], [7, 7, 7], [1, 99_999, 1]])
    y = sparsenn.sparse_softmax(sp.coo_array((np.ones(3), tuple(coords)), shape=(100_000,) * 3), axis)
    assert y.data.tolist() == [[0.5, 1, 0.5], [1, 1, 1], [0.5, 0.5, 1]][axis]


def test_a_long_inner_axis_of_equal_terms_does_not_drift():
    x = np.full((400_000, 32), -0.1, np.float32)
    x[0] = 0
    np.testing.assert_allclose(sparsenn.softmax(x, 0)[:2, 0], reference.softmax(x[:, 0].astype(float))[:2], rtol=2e-6)
