"""The layers at the edges of their number range and of their arguments."""

import sys

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from reference import layers as reference
from sparsenn import cross_entropy, cross_entropy_backward, layer_norm, layer_norm_backward, rms_norm
from support import assert_close, assert_same, dense, python, traced


def test_known_answers():
    np.testing.assert_allclose(layer_norm(np.float32([30000, 30001, 30002]), 3), [-1.22474, 0, 1.22474], atol=1e-5)
    arguments, options = ([[0.0, 1], [5, 0]], [1, -100], [1.0, 3]), {"label_smoothing": 0.2}
    loss = cross_entropy(*arguments, **options)
    assert (type(loss), loss.shape, loss.round(5)) == (np.ndarray, (), 0.32571)
    assert cross_entropy_backward(1.0, *arguments, **options).round(5).tolist() == [[0.21768, -0.21768], [0, 0]]


@pytest.mark.kernels
@pytest.mark.parametrize(("mean", "spread"), [(3e4, 1), (1e7, 3), (0, 1e30), (1e38, 1e37), (-1e25, 1e20), (0, 1e-20)])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_norms_of_large_means_and_huge_inputs(name, mean, spread, rng):
    x, dy = (mean + spread * rng.standard_normal((4, 777))).astype(np.float32), rng.standard_normal((4, 777), "f")
    y, backward = sparsenn.vjp(getattr(sparsenn, name), x, 777, eps=1e-5)
    wide_y = getattr(reference, name)(x.astype(float), 777, eps=1e-5)
    gradients = getattr(reference, f"{name}_backward")(dy.astype(float), x.astype(float), 777, eps=1e-5)
    for actual, expected in zip((y, *backward(dy)), (wide_y, *gradients), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6 * np.abs(expected).max() + 1e-44)


@pytest.mark.kernels
def test_a_constant_row_is_exactly_zero_at_any_size(dtype):
    x = np.repeat(np.array([0, 0.1, 12345.678, 1e30, np.finfo(dtype).max], dtype)[:, None], 333, axis=1)
    assert not layer_norm(x, 333).any()


def test_the_weight_gradients_of_a_million_rows_do_not_drift():
    x = np.broadcast_to(np.float32([1, -1] * 4), (10**6, 8))
    _, dweight, dbias = layer_norm_backward(np.full(x.shape, 1e-6, np.float32), x, 8, eps=0.0)
    np.testing.assert_allclose([dweight, dbias], [x[0], np.ones(8)], rtol=1e-6)


def test_long_rows_do_not_drift():
    x = np.full(3_000_000, 0.1, np.float32)
    np.testing.assert_allclose(sparsenn.log_softmax(x), -np.log(x.size), rtol=2e-7)
    np.testing.assert_allclose(rms_norm(x, x.size, eps=0.0), 1, rtol=1e-6)
    assert np.abs(sparsenn.softmax_backward(x, sparsenn.softmax(x))).max() < 1e-6 * 0.1 / x.size


@pytest.mark.kernels
@pytest.mark.parametrize(("name", "options"), [("gelu", {}), ("gelu", {"approximate": "tanh"}), ("silu", {})])
def test_activations_keep_their_relative_accuracy_in_the_tail(name, options, dtype):
    op, unit = getattr(sparsenn, name), np.finfo(dtype).eps
    x = np.linspace(-9, 9, 20_001).astype(dtype)
    expected = getattr(reference, name)(x.astype(float), **options)
    # Rounding the exponent costs as many units as the exponent is large.
    assert np.all(np.abs(op(x, **options) - expected) <= unit * np.abs(expected) * (6 + 2 * x**2 * (name == "gelu")))
    huge = np.array([-1, 1], dtype) * np.finfo(dtype).max
    y, backward = sparsenn.vjp(op, huge, **options)
    assert (y.tolist(), backward(np.ones_like(y)).tolist()) == ([0, huge[1]], [0, 1])
    assert np.isnan(op(dtype("nan"), **options))


@pytest.mark.parametrize(
    ("value", "weight", "eps"), [(np.nan, 1, None), (np.inf, 1, None), (1, np.inf, None), (1, 1, 0.0)]
)
def test_sparse_rms_norm_makes_nan_where_the_dense_one_does(value, weight, eps, path):
    x, weights = np.array([[value, 0, 2.0], [0, 0, 0]]), np.array([1, weight, 1.0])
    expected = rms_norm(x, 3, weights, eps, path="dense")
    assert np.isnan(expected).any()
    assert_same(rms_norm(sp.csr_array(x), 3, weights, eps, path=path), expected)


def test_ops_that_keep_zeros_follow_the_entries_of_a_huge_tensor():
    x = sp.coo_array(([3.0, -4.0], ([5, 5], [7, 7], [1, 99_999])), shape=(100_000,) * 3)
    assert_close(rms_norm(x, 100_000, eps=1e-300).data, x.data / 5 * 100_000**0.5)
    assert_close(sparsenn.gelu(x).data, reference.gelu(x.data))
    assert_close(sparsenn.silu_backward(x, x).data, reference.silu_backward(x.data, x.data))


@pytest.mark.kernels
@pytest.mark.parametrize("shape", [(3, 3, 1), (3, 77, 1), (3, 5, 9)])
def test_rows_of_minus_infinity_and_nan(shape):
    x = np.zeros(shape, np.float32)
    x[0], x[1, 0], x[2, 0] = -np.inf, np.nan, -np.inf
    y, backward = sparsenn.vjp(sparsenn.log_softmax, x, 1)
    dx = backward(np.ones_like(y))
    assert np.all(y[0] == -np.inf)
    assert not dx[0].any()
    assert np.isnan([y[1], dx[1]]).all()
    losses, backward = sparsenn.vjp(cross_entropy, x, np.ones((3, shape[2]), int), reduction="none")
    assert_close(losses[:, 0], [np.inf, np.nan, np.log(shape[1] - 1)])
    dx = backward(np.ones_like(losses))
    assert not dx[0].any()
    assert np.isfinite(dx[2]).all()


def test_cross_entropy_of_one_sample_and_of_none_that_count():
    assert_close(cross_entropy([0.0, 0.0], 1), np.array(np.log(2)))
    assert np.isnan(cross_entropy([[0.0, np.nan]], [-100]))
    assert not cross_entropy_backward(1.0, [[0.0, np.nan]], [-100]).any()
    assert cross_entropy_backward(1.0, np.float32([[0, 1]]), np.uint8([1])).dtype == np.float32


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ([0, 3], {}, "classes from 0 to 2.*got 3"),
        ([-1, 0], {}, "classes from 0 to 2.*got -1"),
        (np.uint64([0, 2**64 - 100]), {}, f"classes from 0 to 2.*got {2**64 - 100}"),
        ([0.0, 1.0], {}, "integer classes"),
        ([0], {}, r"classes of shape \(2,\)"),
        (np.ones((2, 3)), {"ignore_index": 1}, "can't go with probabilities"),
        ([0, 1], {"weight": [1, 1]}, "weight must have the shape"),
        ([0, 1], {"label_smoothing": 1.5}, "from 0 to 1"),
    ],
)
def test_bad_targets_raise(target, options, message):
    for op, dy in ((cross_entropy, ()), (cross_entropy_backward, (1.0,))):
        with pytest.raises((ValueError, TypeError), match=message):
            op(*dy, np.ones((2, 3)), target, **options)


@pytest.mark.parametrize("store", [np.asarray, np.asfortranarray, sp.csr_array])
def test_cross_entropy_holds_no_copy_of_the_scores(store):
    scores = np.eye(1024, 8192, dtype=np.float32)
    x, target, out = store(scores), np.arange(1024), np.empty_like(scores)
    sparsenn.set_num_threads(2)
    for call in (lambda: cross_entropy(x, target), lambda: cross_entropy_backward(1.0, x, target, out=out)):
        call()  # compiles
        _, peak = traced(call)
        assert peak < scores.nbytes / 8
    assert_close(dense(out)[:3], reference.cross_entropy_backward(3 / 1024, scores[:3].astype(float), target[:3]))


@pytest.mark.skipif(sys.platform == "win32", reason="it sends itself SIGINT")
def test_ctrl_c_stops_a_call_on_a_huge_broadcast_array():
    """Each would take minutes. Counting CPU seconds keeps a busy machine from failing the test."""
    output = python("""
        import os, signal, threading, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def interrupt():
            global sent
            sent = time.process_time()
            os.kill(os.getpid(), signal.SIGINT)
        zeros = lambda rows: np.broadcast_to(np.float32(0), (rows, 2_000_000))
        for call in [
            lambda rows: sparsenn.relu(zeros(rows), out_format="csr", path="dense"),
            lambda rows: sparsenn.relu(zeros(rows), out_format="csr", path="sparse"),
            lambda rows: sparsenn.cross_entropy(zeros(rows), np.zeros(rows, int)),
        ]:
            call(2)
            threading.Timer(0.2, interrupt).start()
            try:
                call(10**6)
            except KeyboardInterrupt:
                print(time.process_time() - sent < 1)
    """)
    assert output.split() == ["True"] * 3
