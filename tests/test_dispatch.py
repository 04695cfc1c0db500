"""The dispatcher's choices, and `trace`."""

import asyncio
import threading

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn import _costs
from sparsenn._dispatch import Route, choose, chosen_routes
from sparsenn._storage.operands import sampled_density
from support import random_array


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
        assert sampled_density(view) == pytest.approx(1 / period, abs=0.05)


def test_the_dispatcher_needs_only_routes(monkeypatch):
    monkeypatch.setattr(_costs, "_in_use", {})
    _costs.use({"new/dense": {"cells": 1.0}, "new/sparse": {"entries": 4.0}}, "a test")

    def chosen(density, dense_bytes=0, sparse_bytes=0):
        dense = Route("dense", "new/dense", list, lambda _: {"cells": 1}, lambda _: dense_bytes)
        sparse = Route("sparse", "new/sparse", list, lambda d: {"entries": d}, lambda _: sparse_bytes, lambda: density)
        return choose("auto", [dense, sparse], ()).path

    assert [chosen(0.2), chosen(0.3)] == ["sparse", "dense"]
    assert [chosen(0.2, sparse_bytes=2**70), chosen(0.3, dense_bytes=2**70)] == ["dense", "sparse"]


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


def test_only_clear_unmeasured_choices_serve_other_densities(monkeypatch):
    monkeypatch.setattr(_costs, "_in_use", {})
    _costs.use({"new/dense": {"cells": 1.0}, "new/sparse": {"entries": 4.0}}, "a test")

    def chosen(likeness, density, sparse_bytes=0):
        dense = Route("dense", "new/dense", list, lambda _: {"cells": 1}, lambda _: 0)
        sparse = Route("sparse", "new/sparse", list, lambda d: {"entries": d}, lambda _: sparse_bytes, density)
        return choose("auto", [dense, sparse], (), likeness=likeness).path

    assert [chosen("clear", 0.1), chosen("clear", 1.0), chosen("clear", 0.1, 2**70)] == ["sparse", "sparse", "dense"]
    assert [chosen("close", 0.24), chosen("close", 0.26)] == ["sparse", "dense"]
    assert [chosen("measured", lambda: 0.1), chosen("measured", lambda: 1.0)] == ["sparse", "dense"]
    _costs.use({"new/dense": {"cells": 1.0}, "new/sparse": {"entries": 40.0}}, "new rates")
    assert chosen("clear", 0.1) == "dense"


def test_remembered_choices_are_the_priced_ones(monkeypatch, rng):
    monkeypatch.setattr(_costs, "_in_use", {})
    _costs.use({"new/dense": {"cells": 1.0}, "new/sparse": {"entries": 4.0}}, "a test")
    priced, samples = [], []

    def sparse_route(name, density):
        def work(share):
            priced.append(name)
            return {"entries": share}

        def measure():
            samples.append(name)
            return density

        return Route("sparse", "new/sparse", lambda: name, work, lambda _: 0, measure)

    dense, seen = Route("dense", "new/dense", lambda: "dense", lambda _: {"cells": 1}, lambda _: 0), set()
    for left, right in zip(rng.choice([0.1, 0.24, 0.26], 60), rng.choice([0.05, 0.2, 0.9], 60), strict=True):
        priced.clear()
        samples.clear()
        routes = [dense, sparse_route("left", left), sparse_route("right", right)]
        cheapest = min((1, "dense"), (4 * left, "left"), (4 * right, "right"))[1]
        assert choose("auto", routes, (), likeness="alike").run() == cheapest
        assert sorted(samples) == ["left", "right"]
        assert bool(priced) == ((left, right) not in seen)
        seen.add((left, right))


def test_attention_remembers_a_choice_only_for_the_same_work(rng):
    q, band = np.ones((2, 1024, 64), np.float32), np.abs(np.subtract.outer(*[np.arange(1024)] * 2)) < 64
    masks = [band, rng.permuted(band, axis=1), np.eye(1024, dtype=bool), np.ones_like(band)]
    for mask in 2 * [*masks, *map(sp.csr_array, masks)]:
        token = chosen_routes.set(routes := [])
        sparsenn.scaled_dot_product_attention(q, q, q, mask)
        chosen_routes.reset(token)
        assert routes[0].path == decide(sparsenn.scaled_dot_product_attention, q, q, q, mask).path
