"""Pooling at its limits: padding, precision, Ctrl-C and memory."""

import re
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn import avg_pool1d, avg_pool1d_backward, max_pool1d, max_pool1d_backward
from sparsenn._runtime.threads import Launch
from support import assert_close, assert_same, dense, random_array, run, sparse, traced

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("options", "windows"),
    [
        ({"kernel_size": 2**50, "stride": 1, "padding": "same"}, [range(10)] * 10),
        ({"kernel_size": 2**50, "padding": [(2**50 - 4, 2**50 - 6)]}, [range(4), range(4, 10)]),
    ],
)
def test_padding_costs_neither_time_nor_memory(options, windows, channels_last, path, rng):
    sparsenn.set_memory_limit(1 << 20)
    x, dy = random_array(rng, (3, 10), 1, np.float32), random_array(rng, (3, len(windows)), 1, np.float32)
    holds = np.array([np.isin(range(10), cells) for cells in windows])
    shares, winners = holds / holds.sum(axis=1, keepdims=True), np.where(holds, x[:, None], -np.inf).argmax(axis=2)

    def call(op, *arrays, **more):
        turn = np.transpose if channels_last else np.asarray
        return turn(run(op, *map(turn, arrays), **options, **more, channels_last=channels_last, path=path))

    assert_same(call(max_pool1d, x), np.take_along_axis(x, winners, axis=1))
    assert_close(call(max_pool1d_backward, dy, x), np.einsum("cw,cwl->cl", dy, np.eye(10)[winners]))
    assert_close(call(avg_pool1d, x, count_include_pad=False), x @ shares.T)
    assert_close(call(avg_pool1d_backward, dy, x, count_include_pad=False), dy @ shares)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "large", "dy_type"),
    [(np.int32, 2**24, np.float32), (np.int64, 2**53, np.float64), (np.float64, 2**24, np.float32)],
)
def test_backward_compares_what_forward_did(kind, large, dy_type, path, tiny_pieces):
    x, dy = np.tile(np.array([large, large + 1], kind), (30, 2)), np.ones((30, 2), dy_type)
    for store in (np.asarray, np.asfortranarray, sparse):
        assert dense(run(max_pool1d_backward, dy, store(x), 2, path=path)).tolist() == [[0, 1, 0, 1]] * 30
    assert run(max_pool1d_backward, dy.T, x.T, 2, channels_last=True, path=path).T.tolist() == [[0, 1, 0, 1]] * 30


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_gradients_of_many_overlapping_windows_do_not_drift(channels_last, path):
    """Every window holds every cell. In float32, one after another, the sums would be off by 4e-4."""
    windows, turn = 50_000, np.transpose if channels_last else np.asarray
    x, dy = turn(np.float32([[1, 2], [2, 1]])), turn(np.full((2, windows), 0.1, np.float32))
    options = {"kernel_size": windows + 1, "stride": 1, "padding": windows - 1, "channels_last": channels_last}
    indices = max_pool1d(x, **options, return_indices=True)[1]
    for given_indices in (None, indices):
        dx = run(max_pool1d_backward, dy, x, **options, indices=given_indices, path=path)
        np.testing.assert_allclose(dx, (x - 1) * 0.1 * windows, 1e-6)
    np.testing.assert_allclose(
        run(avg_pool1d_backward, dy, x, **options, divisor_override=1, path=path), 0.1 * windows, 1e-6
    )


@pytest.mark.parametrize(
    "options", [{}, {"stride": 25_000, "padding": 25_000, "count_include_pad": False}, {"channels_last": True}]
)
def test_a_long_average_does_not_drift(options, path):
    x = np.full((50_000, 2) if "channels_last" in options else (2, 50_000), 30000.1, np.float32)
    np.testing.assert_allclose(run(avg_pool1d, x, 50_000, **options, path=path), x[0, 0], 1e-6)


def test_a_slow_plane_comes_back_to_python_for_ctrl_c(monkeypatch):
    """The first launch is interrupted, and it was a small share of one signal."""

    def interrupt(launch, arguments, threads=0):
        raise KeyboardInterrupt(launch._count)

    monkeypatch.setattr(Launch, "__call__", interrupt)
    x = np.zeros((1, 2_000_000), np.float32)
    with pytest.raises(KeyboardInterrupt) as caught:
        max_pool1d_backward(x[:, :1_980_001], x, 20_000, 1, path="dense")
    assert 1000 < caught.value.args[0] < x.size / 10  # windows, which a launch cuts further by their estimated time


def refused_bytes(op, *arguments, **options):
    """What a call says that it needs, after checking that it allocated next to nothing."""
    caught, peak = traced(pytest.raises, MemoryError, op, *arguments, **options)
    assert peak < 1 << 19
    return float(re.search(r"needs about ([\d.]+) MiB", str(caught.value))[1]) * 2**20


def test_the_memory_limit_counts_conversions(path):
    x, out = np.zeros((1, 1 << 20), np.int32), np.empty((1, 1 << 20), np.float32)
    dy, indices = x[:, ::2].astype(np.float32), np.arange(0, x.size, 2, np.int32)[None]
    sparsenn.set_memory_limit(1 << 20)
    assert refused_bytes(max_pool1d_backward, dy, x, 2, indices=indices, out=out, path=path) >= 8 * indices.size
    assert refused_bytes(max_pool1d_backward, dy, x[:, ::-1], 2, out=out, path=path) >= x.nbytes


def test_entries_that_crowd_one_plane_are_refused_at_their_true_size():
    x = sp.vstack([sp.csr_array(np.ones((1, 20_000), np.float32)), sp.csr_array((99, 20_000), dtype=np.float32)])
    call = partial(max_pool1d, sp.csr_array(x), 16, 1, path="sparse")
    assert call().nnz == 20_000 - 15
    sparsenn.set_num_threads(1)
    sparsenn.set_memory_limit(8 << 20)
    needed = refused_bytes(call)
    sparsenn.set_memory_limit(int(needed * 1.01))
    _, peak = traced(call)
    assert needed / 2 < peak < needed * 1.05
