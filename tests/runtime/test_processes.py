"""Threads, forks, workers, exit and Ctrl-C."""

import gc
import os
import subprocess
import sys
import textwrap
import threading
import weakref

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn._runtime import threads
from support import assert_same, python, random_array
from table import every_op

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")
WORK = """
sparsenn.set_num_threads(3)
x = np.linspace(-1, 1, 2**20, dtype=np.float32)
def work(x):
    return all(np.array_equal(sparsenn.relu(view), np.maximum(view, 0)) for view in (x, x[::-1]))
"""


def with_work(code, **options):
    return python(WORK + textwrap.dedent(code), **options)


def enlarged(op):
    """The op's example, with enough work to share."""
    shapes, options = op.example
    if "query" in shapes:
        return {"query": (900, 24), "key": (800, 24), "value": (800, 24)}, options
    if "edges" in options:  # with hubs at both ends
        edges = sparsenn.edge_map(np.minimum(np.random.default_rng(0).zipf(1.5, (2, 9000)), 600) - 1, 600)
        return {name: {"weight": (9000,), "scores": (9000, 4)}.get(name, (600, 40)) for name in shapes}, {
            "edges": edges
        }
    rows, columns = 600, 40 * shapes["x"][1]
    if "input_shape" in options:
        tensor = (rows, *options["input_shape"][1:-1], 40 * options["input_shape"][-1])
        return shapes | {"x": (rows, columns)}, options | {"input_shape": tensor}
    if "normalized_shape" in options:
        return dict.fromkeys(shapes, (columns,)) | {"x": (rows, columns)}, options | {"normalized_shape": columns}
    if "neighbors" in options:
        neighbors = sparsenn.neighbor_map(np.argwhere(np.tri(150)[None]), 3, submanifold=True)
        return {"x": (len(neighbors.coordinates), 64), "weight": (64, 64, 3, 3)}, {"neighbors": neighbors}
    large = {"weight": (300, columns), "bias": (300,)}
    return {name: large.get(name, (rows, columns)) for name in shapes}, options


@pytest.mark.slow
@every_op
@pytest.mark.parametrize("store", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("path", ["dense", "sparse", "auto"])
def test_results_are_identical_for_any_thread_count(op, store, path, rng):
    shapes, options = enlarged(op)
    store = sp.csr_array if op.needs_sparse else store
    inputs = {name: random_array(rng, shape, 0.1, np.float32) for name, shape in shapes.items()}
    inputs = {name: store(x) if x.ndim <= 2 else x for name, x in inputs.items()}
    results = []
    for count in (1, 2, 7):
        sparsenn.set_num_threads(count)
        y, backward = sparsenn.vjp(op.forward, **inputs, **options, path=path)
        results.append((y, backward(y)))
    for y, gradients in results[1:]:
        assert_same(y, results[0][0])
        assert_same(gradients, results[0][1])


@pytest.mark.slow
def test_eight_threads_from_a_cold_start(tmp_path):
    code = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        barrier = threading.Barrier(8)
        def hammer(number):
            barrier.wait()
            own = (x * number).astype([np.float32, np.float64][number % 2])
            return all(work(own) for _ in range(30))
        print(all(ThreadPoolExecutor(8).map(hammer, range(8))))
    """
    assert with_work(code, env={"NUMBA_CACHE_DIR": str(tmp_path)}) == "True"


@on_posix
def test_a_fork_after_first_use_gets_its_own_threads_and_seeds():
    code = """
        import multiprocessing, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, about forking with threads
        def child(_):
            return work(x), threading.active_count(), sparsenn.dropout(x[:64]).tobytes()
        work(x)
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            oks, threads, masks = zip(*pool.map(child, range(4), 1))
        print(all(oks), set(threads), len(set(masks)), work(x))
    """
    assert with_work(code) == "True {3} 4 True"


@pytest.mark.slow
@on_posix
def test_a_fork_while_another_thread_compiles(tmp_path):
    code = """
        import os, threading, warnings
        from sparsenn_kernels.runtime.kernel import compile_listeners
        warnings.simplefilter("ignore", DeprecationWarning)
        compiling = threading.Event()
        compile_listeners.append(lambda name: compiling.set())
        threading.Thread(target=sparsenn.softmax, args=(x,)).start()
        compiling.wait()
        if os.fork() == 0:
            os._exit(not work(x))
        print(os.wait()[1])
    """
    assert with_work(code, env={"NUMBA_CACHE_DIR": str(tmp_path)}, timeout=120) == "0"


@pytest.mark.slow
def test_spawn_and_joblib_workers_with_read_only_arrays():
    pytest.importorskip("joblib")
    code = """
        import joblib, multiprocessing
        x.flags.writeable = False
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            results = pool.map(sparsenn.relu, [x, x])
        csr = sp.csr_array(x)  # joblib hands large buffers over as read-only memory maps
        calls = [joblib.delayed(sparsenn.relu)(value, out_format="dense") for value in (x, csr)]
        results += joblib.Parallel(2, max_nbytes=1000)(calls)
        print([np.array_equal(y, np.maximum(x, 0)) for y in results])
    """
    assert with_work(code) == str([True] * 4)


@pytest.mark.parametrize("before", ["", "work(x)"])
def test_a_call_from_atexit(before):
    assert with_work(f"import atexit\natexit.register(lambda: print(work(x)))\n{before}") == "True"


def test_importing_and_using_change_no_global_setting():
    code = """
        import multiprocessing, os, signal, sys, threading, warnings
        import numba, numpy as np, scipy.sparse
        from numba.np.ufunc import parallel
        def state():
            config = {name: repr(value) for name, value in vars(numba.config).items() if name.isupper()}
            return [config, dict(os.environ), np.geterr(), multiprocessing.get_start_method(True),
                    parallel._is_initialized, signal.getsignal(signal.SIGINT), sys.getswitchinterval(),
                    np.random.get_state()[2]]
        before, filters = state(), list(warnings.filters)
        import sparsenn
        assert threading.active_count() == 1 and warnings.filters == filters
        sparsenn.dropout(np.ones(10**6))
        assert state() == before
    """
    assert subprocess.run([sys.executable, "-c", textwrap.dedent(code)], check=False).returncode == 0


@pytest.mark.parametrize(
    ("ours", "openmp", "expected"), [("5", "3", 5), (None, "3,2", 3), ("many", "3", 3), (None, None, None)]
)
def test_the_default_thread_count(ours, openmp, expected):
    found = python(
        "print(sparsenn.get_num_threads())", env={"SPARSENN_NUM_THREADS": ours, "OMP_NUM_THREADS": openmp}, check=False
    )
    assert int(found) == expected or (expected is None and 1 <= int(found) <= os.cpu_count())


def test_a_tasks_error_reaches_the_caller():
    def task(index):
        if index == 5:
            raise KeyError(index)
        return index

    sparsenn.set_num_threads(3)
    with pytest.raises(KeyError):
        threads.run_tasks(task, 9, 1.0)
    assert threads.run_tasks(task, 5, 1.0) == [0, 1, 2, 3, 4]


def test_without_threads_the_caller_does_everything(monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threads, "_helpers", threads._Helpers())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    sparsenn.set_num_threads(4)
    assert sparsenn.relu(np.ones(10**6)).all()
    assert sparsenn.relu(np.ones(10**6)[::-1]).all()


def test_idle_helpers_keep_no_array_alive():
    sparsenn.set_num_threads(3)
    for x in (np.ones(10**6), np.ones(10**6)[::-1]):
        result = weakref.ref(sparsenn.relu(x))
        if not getattr(sys, "_is_gil_enabled", lambda: True)():
            gc.collect()  # until then, another thread's last reference may wait in a queue
        assert result() is None
