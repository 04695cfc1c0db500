"""Lazy results equal those in memory, for any chunking."""

import threading
from functools import partial
from importlib.metadata import version

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsenn
from sparsenn._planning.spec import SPECS
from sparsenn._planning.splits import Whole
from sparsenn._runtime import threads
from support import assert_close, assert_same, dense, parts, python, random_array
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
@settings(max_examples=min(settings().max_examples, 20))
@given(data=st.data())
def test_any_chunking_gives_the_same_result(op, data):
    (shapes, options), rng = op.draw(data.draw), np.random.default_rng(0)
    if isinstance(SPECS[op.name].split, Whole):
        pytest.skip("it refuses Dask's arrays")
    if op.needs_sparse:
        shapes, options = {"x": (7, 9)}, {"axis": options["axis"] % 2}
    inputs = {name: random_array(rng, shape, 0.5) for name, shape in shapes.items()}
    extra = {spec.extra.flag: True} if (spec := SPECS[op.name]).extra else {}
    y = dense(
        check(op.forward, inputs, options | (extra if data.draw(st.booleans()) else {}), data.draw, op.needs_sparse)
    )
    saved = {"dy": random_array(rng, y.shape, 0.5)} | {name: inputs.get(name, y) for name in op.saved}
    check(op.backward, saved, options, data.draw, op.needs_sparse)


def test_sparse_weights_and_biases_sum_their_gradients_over_many_blocks(rng):
    x, dy = random_array(rng, (70, 3, 6), 0.5), random_array(rng, (70, 3, 4))
    dy[..., 0] = 0  # these entries of dweight are stored all the same
    weight = sp.csr_array(random_array(rng, (4, 6), 0.6))
    lazy = sparsenn.linear_backward(da.from_array(dy, 2), x, weight, need_dx=False)
    _, dweight, dbias = sparsenn.linear_backward(dy, x, weight)
    assert lazy[0] is None
    assert_same(lazy[1].compute().indices, dweight.indices)
    assert_close(lazy[1].compute(), dweight)
    assert_close(lazy[2].compute(), dbias)


@pytest.mark.parametrize("dropout_p", [0, 0.3])
def test_attentions_biases_and_patterns_per_sample(rng, dropout_p):
    q, edges = rng.standard_normal((4, 3, 9, 2)), sp.csr_array(rng.random((9, 9)) < 0.5)
    for options in [
        {"attn_mask": rng.standard_normal((3, 1, 9)), "need_dbias": True, "softcap": 2.0},
        {"attn_mask": edges, "edge_bias": rng.standard_normal((3, edges.nnz)), "need_dbias": True},
        {"attn_mask": sp.coo_array(rng.random((4, 1, 9, 9)) < 0.5)},
        {"attn_mask": sp.coo_array(rng.random((3, 9, 9)) < 0.5)},
    ]:
        backward = partial(sparsenn.scaled_dot_product_attention_backward, dropout_p=dropout_p, seed=1, **options)
        for lazy, expected in zip(backward(q, da.from_array(q, (3, 2, 5, 2)), q, q), backward(q, q, q, q), strict=True):
            assert lazy.shape == expected.shape
            assert_close(lazy.compute(), expected)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("shape", [(5,), (7, 5), (7, 5, 3)])
def test_a_loss_is_reduced_over_all_blocks(rng, reduction, shape):
    x, losses = rng.standard_normal(shape), (*shape[:1], *shape[2:]) if len(shape) > 1 else ()
    classes = np.where(rng.random(losses) < 0.3, -100, rng.integers(5, size=losses)) if losses else 2
    dy = rng.standard_normal(losses) if reduction == "none" else 1.5
    for target, weight in [(classes, None), (classes, rng.random(5)), (rng.random(shape), rng.random(5))]:
        options = {"weight": weight, "reduction": reduction, "label_smoothing": 0.1}
        for op in (sparsenn.cross_entropy, partial(sparsenn.cross_entropy_backward, dy)):
            assert_close(op(da.from_array(x, 2), target, **options).compute(), op(x, target, **options))


def test_a_norms_gradients_without_a_weight(rng):
    x = rng.standard_normal((5, 3, 4))
    lazy = sparsenn.layer_norm_backward(da.from_array(x[::-1], 2), x, (3, 4))
    for found, expected in zip(lazy, sparsenn.layer_norm_backward(x[::-1], x, (3, 4)), strict=True):
        assert_close(found.compute(), expected)


def test_results_have_the_shape_and_storage_that_were_declared():
    x = da.from_array(np.eye(4), 2)
    undeclared = x.map_blocks(sp.csr_array, meta=x._meta)
    for y in (
        sparsenn.relu(undeclared),
        sparsenn.relu(x, out_format="csr"),
        sparsenn.relu(x[0].rechunk(-1), out_format="csr"),
        sparsenn.relu(x.astype(np.float16), out_format="csr"),
        sparsenn.relu(x[0, 0]),
        sparsenn.softmax(x[:0]),
    ):
        found = y.compute()
        assert (found.shape, found.dtype, sp.issparse(found)) == (y.shape, y.dtype, sp.issparse(y._meta))


def test_array_expressions():
    code = """
        import dask.array as da
        x = np.random.default_rng(0).standard_normal((6, 4, 8))
        def model(x):
            y = sparsenn.max_pool1d(sparsenn.dropout(sparsenn.relu(x), seed=1), 2)
            y = sparsenn.scaled_dot_product_attention(y, y, y)
            return y[1:5, ::2], *sparsenn.linear_backward(y, x, np.ones((4, 8)))
        try:
            for lazy, expected in zip(model(da.from_array(x, 2)), model(x)):
                np.testing.assert_allclose(lazy.compute(), expected)
            print("right")
        except TypeError as error:
            print(error)
    """
    is_recent = tuple(map(int, version("dask").split(".")[:2])) >= (2026, 11)
    outcome = python(code, env={"DASK_ARRAY__QUERY_PLANNING": "True"})
    assert outcome == "right" if is_recent else "array.query-planning" in outcome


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
        (ValueError, "only in 2-D", lambda: sparsenn.relu(x[0], out_format="csr")),
        (ValueError, "shape", lambda: sparsenn.linear(x, np.ones((4, 3)))),
        (ValueError, "no window", lambda: sparsenn.max_pool1d(x, 5)),
        (ValueError, "attn_mask", lambda: sparsenn.scaled_dot_product_attention(x, x, x, np.ones((3, 4), bool))),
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


def test_pydata_chunks_of_any_rank_stay_sparse(rng):
    sparse = pytest.importorskip("sparse")
    x = random_array(rng, (4, 3, 6), 0.4)
    y = sparsenn.max_pool1d(sparsenn.relu(da.from_array(x, 2).map_blocks(sparse.COO)), 2)
    assert type(y._meta) is type(y.compute()) is sparse.COO
    assert_same(y.compute().todense(), sparsenn.max_pool1d(sparsenn.relu(x), 2))


def test_a_lazy_batch_norm_refuses_to_update():
    with pytest.raises(ValueError, match="can't update running_mean"):
        sparsenn.batch_norm(da.ones((4, 2), chunks=2), np.zeros(2), np.ones(2), training=True)


@pytest.mark.parametrize("rows", [0, 6])
def test_a_lazy_batch_norms_gradient_does_not_cancel_in_half_precision(rows):
    x, dy = np.float16([[0, 1, 2, 5, 3, 1], [20000, 20032, 20016, 19984, 20000, 20016]])[:, :rows, None]
    lazy = sparsenn.batch_norm_backward(dy, da.from_array(x, 2), None, None, training=True)
    for result, wanted in zip(lazy[:2], sparsenn.batch_norm_backward(dy, x, None, None, training=True), strict=False):
        assert_close(result.compute(), wanted)
    with pytest.raises(TypeError, match="running_var must be an array"):
        sparsenn.batch_norm_backward(dy, da.from_array(x, 2), np.zeros(1), None, training=True)
