"""Batch norm's running arrays and its accuracy. `test_ops` has its values and gradients."""

import numpy as np
import pytest

import sparsenn
from reference import layers as reference
from sparsenn import batch_norm, batch_norm_backward
from support import assert_close, assert_same, kernels_run

pytestmark = pytest.mark.kernels


def test_eval_train_eval():
    x, running = np.float32([[0], [2]]), (np.zeros(1), np.ones(1, np.float16))
    results = [batch_norm(x, *running, training=training) for training in (False, True, False)]
    assert {y.dtype for y in results} == {x.dtype}
    np.testing.assert_allclose(np.hstack(results).T, [[0, 2], [-1, 1], [-0.0953, 1.8116]], atol=5e-4)


def test_far_from_zero():
    mean, variance = np.zeros((2, 1), np.float32)
    y = batch_norm(np.tile(np.float32([999, 1001]), 5000)[:, None], mean, variance, training=True, momentum=1)
    np.testing.assert_allclose([*y[:2, 0], *mean, *variance], [-0.999995, 0.999995, 1000, 1.0001], rtol=2e-7)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2_000_000, 2), (3, 2, 700_001), (100_000, 2, 7)])
@pytest.mark.parametrize(("centre", "spread", "first"), [(1e5, 1, 1e5), (0, 1, 1e4), (1e30, 1e28, 0)])
def test_millions_of_values(shape, centre, spread, first, rng):
    x, dy = (rng.standard_normal(shape) * spread + centre).astype(np.float32), rng.standard_normal(shape, np.float32)
    x.flat[0], wide = first, x.astype(np.float64)
    wide.flat[0], weight = x.flat[0], np.full(2, spread, np.float32)
    with kernels_run() as names:
        y, gradients = batch_norm(x, None, None, training=True), batch_norm_backward(dy, x, None, None, weight, True)
    assert names >= {f"batch_norm_{name}" for name in ("moments", "forward", "moments_with_dy", "backward")}
    np.testing.assert_allclose(y, reference.batch_norm(wide, None, None, training=True), rtol=1e-5, atol=1e-6)
    expected = reference.batch_norm_backward(dy.astype(np.float64), wide, None, None, weight, training=True)
    for found, wanted in zip(gradients, expected, strict=True):
        assert_close(found, wanted)


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": np.ones((1, 2, 1))}, ValueError, "more than one value for each channel"),
        ({"x": np.ones(2)}, ValueError, "the shape of a batch"),
        ({"weight": np.ones(3)}, ValueError, "weight must have the shape"),
        ({"out": np.ones((3, 2), np.float32)}, ValueError, "out must have the result's dtype"),
        ({"running_var": None}, TypeError, "running_var must be an array"),
        ({"running_var": [1.0, 1.0]}, TypeError, "must be a NumPy array of floats, got list"),
        ({"running_var": np.ones(2, int)}, TypeError, "must be a NumPy array of floats"),
        ({"running_var": read_only(np.ones(2))}, ValueError, "must be writable"),
        (dict.fromkeys(["running_mean", "running_var"], np.ones(2).view(np.memmap)), ValueError, "can't share memory"),
        ({"x": np.broadcast_to(1.0, (10**12, 2))}, MemoryError, "memory limit"),
    ],
)
def test_a_call_that_fails_updates_nothing(changes, error, message):
    running = {"running_mean": np.zeros(2), "running_var": np.ones(2)}
    with pytest.raises(error, match=message):
        batch_norm(**{"x": np.ones((3, 2)), **running, "training": True} | changes)
    assert_same(tuple(running.values()), (np.zeros(2), np.ones(2)))


def test_only_the_forward_call_updates(tmp_path):
    x, mean, variance = np.array([[0.0], [2.0]]), np.memmap(tmp_path / "mean", float, "w+", shape=1), np.ones(1)
    sparsenn.compare(batch_norm, x, mean, variance, training=True)
    batch_norm(x[:0], mean, variance, training=True)
    sparsenn.vjp(batch_norm, x, mean, variance, training=True)[1](x)
    assert_close(np.append(mean, variance), np.array([0.1, 1.1]))
