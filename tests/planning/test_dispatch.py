"""The dispatcher's choices, and `trace`."""

import asyncio
import gc
import threading
import weakref

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn._planning import costs, plan
from sparsenn._planning.dispatch import ForcedRoute, Route
from sparsenn._planning.trace import listening
from sparsenn._storage.sampling import estimate_nonzeros
from support import assert_same, random_array
from table import every_call


def decide(op, *args, **kwargs):
    with sparsenn.trace() as decisions:
        op(*args, **kwargs)
    (decision,) = decisions
    assert decision.reason
    return decision


@pytest.mark.parametrize(("density", "expected"), [(0.001, "sparse"), (1.0, "dense")])
def test_clear_cases(density, expected, rng):
    x = random_array(rng, (1024, 1024), density, np.float32)
    q, weight = np.ones((4, 1024, 64), np.float32), np.ones((512, 1024), np.float32)
    for decision in [
        decide(sparsenn.max_pool2d, sp.csr_array(x), 3, 1, input_shape=(-1, 1, 32, 32)),
        decide(sparsenn.scaled_dot_product_attention, q, q, q, sp.csr_array(x != 0)),
        decide(sparsenn.scaled_dot_product_attention, q, q, q, x != 0),
        decide(sparsenn.linear, x, weight),
        decide(sparsenn.linear, weight, sp.csr_array(x)),
        decide(sparsenn.linear_backward, x[:, :512].copy(), weight.T @ weight, weight),
    ]:
        assert decision.path == expected
        assert decision.density == pytest.approx(density, abs=0.005)


def test_nothing_is_measured_where_no_density_could_matter():
    x = np.zeros((8, 512, 512), np.float32)
    for decision in [decide(sparsenn.relu, x), decide(sparsenn.dropout, x), decide(sparsenn.max_pool2d, x, 2)]:
        assert (decision.path, decision.density) == ("dense", None)
    assert decide(sparsenn.scaled_dot_product_attention, *[x[0, :, :8]] * 3)[1:3] == ("dense", None)


def test_a_banded_mask_takes_the_dense_path_which_skips_its_tiles():
    q, band = (
        np.ones((2, 4096, 64), np.float32),
        sp.diags_array([1.0] * 513, offsets=range(-256, 257), shape=(4096, 4096)),
    )
    assert decide(sparsenn.scaled_dot_product_attention, q, q, q, band.astype(bool)).path == "dense"


@pytest.mark.parametrize("period", [2, 3, 16, 64, 1000, 1024, 2048, 4096])
def test_the_sample_cannot_lock_onto_a_stride(period):
    x = np.zeros(2**21)
    x[::period] = 1
    for view in (x, x.reshape(1024, -1).T):
        assert estimate_nonzeros(view) / view.size == pytest.approx(1 / period, abs=0.05)


@pytest.fixture
def toy(monkeypatch):
    """An op that returns the name of its route. The sparse one is cheaper below a quarter. `drafts` counts plans."""
    monkeypatch.setattr(costs, "_rough", costs.rough_rates())
    models = costs.Model("toy/dense", cells=1.0), costs.Model("toy/sparse", entries=4.0)

    def draft(request, x, dense_bytes, sparse_bytes, kind):
        call.drafts += 1
        dense = Route("dense", models[0], {"cells": x.size}, dense_bytes, lambda _: lambda *_: "dense")
        sparse = Route("sparse", models[1], {kind: x.entries}, sparse_bytes, lambda _: lambda *_: "sparse", x)
        return request.choose(x.shape, dense, sparse)

    def call(nonzeros, dense_bytes=0, sparse_bytes=0, kind="entries", path="auto", size=100):
        return planner.run((np.arange(size) < nonzeros,), (dense_bytes, sparse_bytes, kind), path, None, None)

    planner, call.drafts = plan.Planner("toy", draft, "x", sampled=["x"]), 0
    return call


def test_the_dispatcher_needs_only_routes(toy):
    assert [toy(20), toy(30)] == ["sparse", "dense"]
    assert [toy(20, sparse_bytes=2**70), toy(30, dense_bytes=2**70)] == ["dense", "sparse"]
    assert toy(20, path=ForcedRoute("toy/dense")) == "dense"
    with pytest.raises(ValueError, match="no route 'another'; it has toy/dense, toy/sparse"):
        toy(20, path=ForcedRoute("another"))


def test_an_unknown_kind_of_work_is_an_error(toy):
    with pytest.raises(KeyError, match="unheard of"):
        toy(20, kind="unheard of")


def test_a_repeated_call_is_not_planned_again_until_a_setting_changes(toy, monkeypatch):
    assert [toy(20), toy(30)] == ["sparse", "dense"]
    drafts = toy.drafts
    with sparsenn.trace():
        assert [toy(30), toy(20)] == ["dense", "sparse"]
    assert toy.drafts == drafts
    monkeypatch.setattr(costs, "_in_use", {})
    costs.use({"toy/sparse": {"entries": 40.0}}, "new rates")
    assert toy(20) == "dense"
    assert toy(1, sparse_bytes=100) == "sparse"
    sparsenn.set_memory_limit(50)
    assert toy(1, sparse_bytes=100) == "dense"


def test_the_cache_is_bounded(toy, monkeypatch):
    monkeypatch.setattr(plan, "MOST_PLANS", 10)
    for size in range(100, 150):
        assert toy(1, size=size) == "sparse"
        assert len(plan.cache.plans) <= 10


@every_call
@pytest.mark.parametrize("store", [np.array, sp.csr_array])
def test_a_plan_holds_no_array_and_changes_no_result(call, store, path):
    arrays = {name: (sp.csr_array if call.needs_sparse else store)(x) for name, x in call.arrays.items()}
    assert_same(call(**arrays, path=path), call(**arrays, path=path))
    buffers = [weakref.ref(x.data if sp.issparse(x) else x) for x in arrays.values()]
    arrays.clear()
    if any(buffer() is not None for buffer in buffers):
        gc.collect()
    assert all(buffer() is None for buffer in buffers)


def test_equal_options_of_another_type_get_their_own_plan():
    x = np.ones((2, 3))
    sparsenn.softmax(x, 1)
    for axis in (1.0, True, np.float64(1), [1], lambda: 1):
        with pytest.raises(TypeError, match="axis must be an integer"):
            sparsenn.softmax(x, axis)


def test_traces_nest_and_end():
    with sparsenn.trace() as outer:
        sparsenn.relu([1.0])
        with sparsenn.trace() as inner:
            sparsenn.softmax(np.ones(3))
    sparsenn.relu([1.0])
    assert ([d.op for d in outer], [d.op for d in inner]) == (["relu", "softmax"], ["softmax"])
    assert isinstance(inner[0], sparsenn.Decision)


def test_a_trace_sees_only_its_own_thread_or_task():
    with sparsenn.trace() as decisions:
        thread = threading.Thread(target=sparsenn.relu, args=([1.0],))
        thread.start()
        thread.join()
    assert decisions == []

    async def traced(op):
        with sparsenn.trace() as decisions:
            await asyncio.sleep(0)
            op([1.0])
            await asyncio.sleep(0)
        return [decision.op for decision in decisions]

    async def both():
        return await asyncio.gather(traced(sparsenn.relu), traced(sparsenn.softmax))

    assert asyncio.run(both()) == [["relu"], ["softmax"]]


def test_a_large_overhead_brings_no_threads_to_a_tiny_call(monkeypatch):
    shared = []
    monkeypatch.setattr("sparsenn._runtime.threads.sharing", lambda *arguments: shared.append(arguments) or ())
    sparsenn.set_num_threads(2)
    costs.use({"relu/dense": {"overhead": 1e-3}}, "a test")
    try:
        sparsenn.relu(np.ones(10_000, np.float32))
        assert not shared
        sparsenn.relu(np.ones(2_000_000, np.float32))
        assert shared
    finally:
        costs.forget()


def test_a_forced_route_need_be_only_one_products():
    dy, x, weight = np.ones((4, 3)), np.ones((4, 5)), sp.csr_array(np.eye(3, 5))
    chosen = []
    with listening(lambda decision, choice: chosen.append(set(choice.methods))):
        sparsenn.linear_backward(dy, x, weight, need_dx=False)
        sparsenn.linear_backward(dy, x, weight, need_dweight=False)
    path = ForcedRoute(min(chosen[0] - chosen[1]))
    np.testing.assert_allclose(sparsenn.linear_backward(dy, x, weight, path=path)[0], dy @ weight)
    with pytest.raises(ValueError, match="this call has no route"):
        sparsenn.linear_backward(dy, x, weight, need_dweight=False, path=path)
