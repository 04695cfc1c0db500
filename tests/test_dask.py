"""Lazy results equal those in memory, for any chunking."""

import threading

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsenn
from sparsenn._runtime import threads
from support import assert_close, assert_same, dense, parts, random_array
from table import every_op

da = pytest.importorskip("dask.array")


def chunked(draw, x, is_sparse=False):
    chunks = tuple(draw(st.integers(max(size // 3, 1), size)) for size in x.shape)
    return da.from_array(sp.csr_array(x) if is_sparse else x, chunks, asarray=False)


def check(function, arrays, options, draw, must_be_sparse):
    is_sparse = {name: x.ndim == 2 and (must_be_sparse or draw(st.booleans())) for name, x in arrays.items()}
    stored = {name: sp.csr_array(x) if is_sparse[name] else x for name, x in arrays.items()}
    lazy = {
        name: chunked(draw, x, is_sparse[name]) if number == 0 or draw(st.booleans()) else stored[name]
        for number, (name, x) in enumerate(arrays.items())
    }
    expected = function(**stored, **options)
    for result, wanted in zip(parts(function(**lazy, **options)), parts(expected), strict=True):
        assert (type(result), result.shape, result.dtype) == (da.Array, wanted.shape, wanted.dtype)
        assert sp.issparse(result._meta) == sp.issparse(wanted)
        found = result.compute(scheduler="synchronous")
        assert sp.issparse(found) == sp.issparse(wanted)
        assert_close(found, wanted, np.float64)
    return parts(expected)[0]


@every_op
@settings(max_examples=30)
@given(data=st.data())
def test_any_chunking_gives_the_same_result(op, data):
    (shapes, options), rng = op.draw(data.draw), np.random.default_rng(0)
    if op.needs_sparse:
        shapes, options = {"x": (7, 9)}, {"axis": options["axis"] % 2}
    inputs = {name: random_array(rng, shape, 0.5) for name, shape in shapes.items()}
    extra = {"return_lse": True} if "query" in shapes else {"return_indices": True} if "stride" in options else {}
    y = dense(
        check(op.forward, inputs, options | (extra if data.draw(st.booleans()) else {}), data.draw, op.needs_sparse)
    )
    if op.name != "linear":
        saved = {"dy": random_array(rng, y.shape, 0.5)} | {name: inputs.get(name, y) for name in op.saved}
        check(op.backward, saved, options, data.draw, op.needs_sparse)


def test_vjp_carries_the_seed_and_lse(rng):
    q = rng.standard_normal((4, 2, 9, 3))
    arguments = {"dropout_p": 0.3, "seed": 1, "attn_mask": da.from_array(rng.random((4, 1, 9, 9)) < 0.7, 3)}
    _, backward = sparsenn.vjp(sparsenn.scaled_dot_product_attention, da.from_array(q, (1, 1, 4, 3)), q, q, **arguments)
    arguments["attn_mask"] = arguments["attn_mask"].compute()
    for lazy, expected in zip(
        backward(q), sparsenn.scaled_dot_product_attention_backward(q, q, q, q, **arguments), strict=True
    ):
        assert_close(lazy.compute(), expected)


def test_a_missing_seed_is_drawn_once():
    x = da.ones((40, 40), chunks=10)
    y = sparsenn.dropout(x)
    assert_same(y.compute(), y.compute())
    assert not np.array_equal(y.compute(), sparsenn.dropout(x).compute())
    assert not np.array_equal(y[:10].compute(), y[10:20].compute())


def test_building_the_graph_computes_nothing():
    def fail(block):
        raise AssertionError

    x = da.ones((4, 4), chunks=2).map_blocks(fail, meta=np.empty((0, 0)))
    assert sparsenn.softmax(sparsenn.relu(x)).shape == (4, 4)


def test_errors_come_when_the_graph_is_built():
    x = da.ones((4, 4), chunks=2)
    for error, message, call in [
        (ValueError, "lazy result", lambda: sparsenn.relu(x, out=np.empty((4, 4)))),
        (ValueError, "unknown chunk sizes", lambda: sparsenn.relu(x[x[:, 0] > 0])),
        (ValueError, "probability", lambda: sparsenn.dropout(x, 1.5)),
        (ValueError, "seed", lambda: sparsenn.dropout_backward(x)),
        (ValueError, "shape", lambda: sparsenn.relu_backward(x, x[:2])),
        (TypeError, "complex", lambda: sparsenn.relu(x.astype(complex))),
        (TypeError, "linear_backward: Dask arrays aren't supported", lambda: sparsenn.linear_backward(x, x, x)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_tasks_use_no_helper_threads(monkeypatch):
    monkeypatch.setattr(threads, "_helpers", threads._Helpers())
    sparsenn.set_num_threads(4)
    sparsenn.softmax(da.ones((2000, 1000), chunks=1000)).compute()
    assert threads._helpers.count == 0


def test_an_array_larger_than_the_workers_memory_streams_through():
    distributed = pytest.importorskip("distributed")
    limit = 700 * 2**20
    x = da.random.default_rng(0).standard_normal((512, 64, 128, 128), dtype=np.float32, chunks=(4, -1, -1, -1))
    assert x.nbytes > 2 * limit
    y = sparsenn.max_pool2d(sparsenn.dropout(sparsenn.relu(x), 0.5, seed=1), 2)
    last = sparsenn.max_pool2d(sparsenn.dropout(sparsenn.relu(x[-1:].compute()), 0.5, seed=1, offset=x[:-1].size), 2)
    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "memory_limit": limit,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with (
        distributed.LocalCluster(
            **options, scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False}
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        workers = set(client.nthreads())
        sums = y.sum(axis=(1, 2, 3), dtype=np.float64).compute()
        assert set(client.nthreads()) == workers  # none was restarted for its memory
        names = client.run(lambda: [thread.name for thread in threading.enumerate()])
    assert sums[-1] == pytest.approx(last.sum(dtype=np.float64), rel=1e-12)
    assert np.ptp(sums) < 0.05 * sums[-1]
    assert not any("sparsenn" in threads for threads in names.values())
