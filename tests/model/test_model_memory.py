"""What a model allocates, keeps and gives back, and how it meets threads and forks."""

import os
import signal
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import sparsenn
from graph_support import assert_right, constant, graph_of, normal
from sparsenn._model import compose, ops, workspace
from sparsenn._model.assumptions import SizeError
from sparsenn._model.model import Model
from support import python

MIB = 1 << 20


def widening(rng):
    """Its hidden layer takes 4 KiB a row."""

    def build(graph, x):
        hidden = compose.apply(graph, "relu", graph.add(ops.Linear(), x, constant(graph, rng, 1024, 16)))
        return graph.add(ops.Linear(), hidden, constant(graph, rng, 16, 1024))

    return graph_of(build, normal(rng, 1, 16), symbolic=("rows",))


@pytest.fixture
def traced_memory():
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


def test_a_large_calls_memory_is_given_back(rng, traced_memory):
    for rows in (1, 8192):  # compiling keeps memory too
        Model(widening(rng)).run([normal(rng, rows, 16)])
    model = Model(widening(rng))
    model.run([normal(rng, 1, 16)])
    before = traced_memory()[0]
    model.run([normal(rng, 8192, 16)])
    assert traced_memory()[0] > before + 32 * MIB
    for _ in range(300):
        model.run([normal(rng, 1, 16)])
    assert traced_memory()[0] < before + 2 * MIB


def test_a_call_past_the_memory_limit_allocates_nothing(rng, traced_memory):
    graph = widening(rng)
    model, small, large = Model(graph), normal(rng, 2, 16), normal(rng, 16384, 16)
    model.run([small])
    sparsenn.set_memory_limit(50 * MIB)
    tracemalloc.reset_peak()
    with pytest.raises(MemoryError, match="memory limit of 50"):
        model.run([large])
    now, peak = traced_memory()
    assert peak < now + 8 * MIB
    assert_right(graph, model, [small])


def test_only_so_many_plans_are_kept(rng, monkeypatch):
    monkeypatch.setattr(workspace, "_MOST_PLAN_BYTES", 50_000)
    shared = workspace.Workspace()
    model = Model(widening(rng), workspace=shared)
    for rows in range(1, 60):
        model.run([normal(rng, rows, 16)])
    assert 1 < len(shared.plans) < 30


def test_wrong_inputs_are_refused(rng):
    model = Model(widening(rng))
    with pytest.raises(SizeError, match=r"got \(2, 15\)"):
        model.run([normal(rng, 2, 15)])
    with pytest.raises(TypeError, match="must be float32"):
        model.run([np.ones((2, 16))])


def test_threads_get_their_own_results(rng):
    graph = widening(rng)
    model = Model(graph)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: assert_right(graph, model, [x]), [normal(rng, 1 + n % 7, 16) for n in range(60)]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_can_plan_though_its_parent_was_planning(rng):
    graph = widening(rng)
    model, is_planning, is_forked = Model(graph), threading.Event(), threading.Event()
    model.run([normal(rng, 2, 16)])

    def plan():
        with workspace.planning.lock:
            is_planning.set()
            is_forked.wait()

    threading.Thread(target=plan).start()
    is_planning.wait()
    child = os.fork()
    if child == 0:
        signal.alarm(60)
        os._exit(model.run([normal(rng, 3, 16)])[0].shape[0])
    is_forked.set()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_planning_takes_no_address_space():
    python("""
        import resource
        import numpy as np
        from sparsenn._model import graph, model, ops, sizes
        layers = graph.Graph()
        x = layers.add_input("x", np.dtype(np.float32), (sizes.symbol("rows"), 16))
        for _ in range(40):
            x = layers.add(ops.Linear(), x, layers.add_constant(np.full((16, 16), 1 / 16, np.float32)))
        layers.add_output(x)
        run = model.Model(layers).run
        run([np.ones((50_000, 16), np.float32)])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
        assert (run([np.ones((800_000, 16), np.float32)])[0] == 1).all()
    """)
