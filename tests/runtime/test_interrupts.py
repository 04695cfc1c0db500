"""Python sees Ctrl-C only between launches, so these count the work that each launch is handed."""

import signal
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn import scaled_dot_product_attention as attention
from sparsenn import scaled_dot_product_attention_backward as attention_backward
from sparsenn._planning.dispatch import ForcedRoute
from sparsenn._runtime import threads
from sparsenn_kernels.attention.problem import BLOCK
from sparsenn_kernels.csr import Stretch
from sparsenn_kernels.runtime.kernel import Kernel
from support import assert_canonical, assert_close, assert_same, kernels_run, random_array

MOST_PAIRS = 1 << 29  # of a query and a key, for one thread: a few tenths of a second


@contextmanager
def launches(before):
    """Calls `before(name, arguments, first, last)` for each launch, which then runs only if that returns true."""
    original = threads.Launch.__call__

    def call(launch, *rest):
        def enter(arguments, first, last, *sharing):
            if before(launch.kernel.name, arguments, first, last):
                launch.kernel.enter_new(arguments, first, last, *sharing)

        original(threads.Launch(SimpleNamespace(enter=enter), launch._count, launch._seconds), *rest)

    with mock.patch.object(threads.Launch, "__call__", call):
        yield


@pytest.mark.parametrize("is_backward", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(300_000, 300_000), (64, 10**12), (1, 10**12)])
def test_ctrl_c_stops_a_long_call_and_leaves_the_library_usable(queries, keys, is_backward, path):
    """The call would take from minutes to days. Backward writes a gradient for each key, so it has fewer."""
    keys = min(keys, 300_000) if is_backward else keys
    q, k = (np.broadcast_to(np.ones(32, np.float32), (length, 32)) for length in (queries, keys))
    pairs = []

    def count(name, arguments, first, last):
        if name.startswith("attention"):
            problem = arguments[0][0]
            rows = 1 if name == "attention_csr_forward" else min(BLOCK, queries)
            units = arguments[3].stop_unit - arguments[3].first_unit if is_backward else 1
            pairs.append((last - first) * units * rows * (problem.stop_key - problem.first_key))
            if len(pairs) == 20 or sum(pairs) >= queries * keys:
                signal.raise_signal(signal.SIGINT)

    sparsenn.set_num_threads(2)
    saved = {"output": q, "lse": np.full(queries, 20.0)} if is_backward else {}
    op, arguments = (attention_backward, (q, q, k, k)) if is_backward else (attention, (q, k, k))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with launches(count), pytest.raises(KeyboardInterrupt):
            op(*arguments, **saved, path=path)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert 0 < max(pairs) <= 2 * MOST_PAIRS
    assert len(pairs) <= 20
    assert_close(attention(q[:1], k[:5000], k[:5000], path=path), q[:1])


def test_an_interrupt_stops_the_helpers_tasks():
    def task(index):
        started.append(index)
        raise KeyboardInterrupt

    started = []
    sparsenn.set_num_threads(3)
    with pytest.raises(KeyboardInterrupt):
        threads.run_tasks(task, 1000, 100.0)
    assert len(started) <= 3


def long_row(rng, entries, dtype=np.float32):
    """Between short rows and empty ones."""
    x = np.zeros((5, entries + 1000), dtype)
    x[1, :7], x[2, 500:-500], x[3, -9:] = (rng.standard_normal(count) for count in (7, entries, 9))
    return x


@pytest.mark.parametrize(
    "call",
    [
        sparsenn.relu,
        lambda x, path: sparsenn.dropout(x, seed=3, path=path),
        lambda x, path: sparsenn.relu_backward(sparsenn.dropout(x, 0.1, seed=3), x, path=path),
        lambda x, path: sparsenn.gelu(100 * x, path=path),
    ],
)
def test_one_huge_row_is_mapped_in_stretches(call, monkeypatch, rng):
    x, sizes, original = sp.csr_array(long_row(rng, 100_000)), [], Kernel.__call__
    expected = call(x, path="dense")

    def counting(kernel, *arguments):
        sizes.extend(each.last - each.first for each in arguments if isinstance(each, Stretch))
        return original(kernel, *arguments)

    monkeypatch.setattr(threads, "_LONGEST_PIECE_SECONDS", 1e-6)
    monkeypatch.setattr(Kernel, "__call__", counting)
    y = call(x, path="sparse")
    assert 0 < max(sizes) < 10_000
    assert_same(y, expected)
    assert y.nnz == expected.nnz


@pytest.mark.parametrize("special", [0.5, 200.0, np.nan])
def test_softmax_cuts_one_huge_row_into_segments(special, rng):
    full = long_row(rng, 300_000, np.float64)
    full[2, 777] = special
    x, weights = sp.csr_array(full), np.exp(full)
    with kernels_run() as names:
        y, kept = sparsenn.softmax(x, path="sparse"), sparsenn.sparse_softmax(x, path="sparse")
        dx = sparsenn.softmax_backward(x, kept, path="sparse")
    assert names >= {"softmax_forward_segments", "softmax_backward_segments"}
    np.testing.assert_allclose(y, weights / weights.sum(axis=1, keepdims=True), rtol=1e-12)
    for row in (1, 2, 3):
        scores = x[[row]].data
        expected = np.exp(scores) / np.exp(scores).sum()
        np.testing.assert_allclose(kept[[row]].data, expected, rtol=1e-12)
        assert_close(dx[[row]].data, expected * (scores - expected @ scores))


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 1, 9001), {"kernel_size": 3, "stride": 2, "padding": 1}),
        ((2, 1, 4001), {"kernel_size": 2, "stride": 5, "ceil_mode": True}),
        ((1, 301, 15, 2), {"kernel_size": 4, "stride": 1, "padding": 3, "channels_last": True}),
    ],
)
def test_one_huge_sparse_plane_is_pooled_in_bands(kind, shape, options, monkeypatch, rng):
    name, options, sizes = f"{kind}_pool{len(shape) - 2}d", options | {"input_shape": shape}, []
    forward, backward = getattr(sparsenn, name), getattr(sparsenn, f"{name}_backward")
    x = sp.csr_array(random_array(rng, shape, 0.7).reshape(shape[0], -1))
    y = forward(x, **options, path="dense")

    def count(name, arguments, first, last):
        if "_csr_" in name:
            sizes.append(len(arguments[0].data))
        return True

    monkeypatch.setattr("sparsenn._ops.pool.bands._MOST_UNBROKEN_PAIRS", 300)
    with launches(count):
        found = forward(x, **options, path="sparse")
        gradients = [backward(y, stored, **options, path="sparse") for stored in (x, x.toarray())]
    assert 0 < max(sizes) <= 700
    assert_canonical(found)
    assert_close(found, y)
    for dx in gradients:
        assert_canonical(dx)
        assert_close(dx, backward(y, x, **options, path="dense"))


def test_heavy_rows_that_lie_together_are_not_one_launch(monkeypatch, rng):
    x, weight, sizes = np.zeros((4000, 100)), rng.standard_normal((100, 600)), []
    x[1000:1040] = rng.standard_normal((40, 100))

    def count(name, arguments, first, last):
        if name == "product_by_rows":
            sizes.append(np.count_nonzero(x[np.arange(first, last) % len(x)]))
        return True

    sparsenn.set_num_threads(1)
    monkeypatch.setattr(threads, "LONGEST_LAUNCH_SECONDS", 2e-5)
    with launches(count):
        y = sparsenn.linear(sp.csr_array(x), weight.T, path=ForcedRoute("product/entry_rows"))
    assert 0 < max(sizes) <= 1000
    assert_close(y, x @ weight)
