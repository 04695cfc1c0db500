"""How Python's values reach a kernel and come back, and how threads share a call."""

import ctypes
import ctypes.util
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pytest

import sparsenn
from sparsenn._runtime import threads
from sparsenn_kernels.lang.jit import Fixed, helper
from sparsenn_kernels.lang.memory import lanes_of
from sparsenn_kernels.runtime.describing import Describer
from sparsenn_kernels.runtime.kernel import kernel
from sparsenn_kernels.runtime.launch import range_kernel
from support import python


class Inner(NamedTuple):
    data: Any
    index: int


class Outer(NamedTuple):
    inner: Inner
    scale: float
    negates: bool


@kernel
def identity(value):
    return value


@kernel
def read(outer):
    value = outer.inner.data[outer.inner.index] * outer.scale
    return -value if outer.negates else value


@kernel
def lanes(x, registers):
    return lanes_of(x, registers.value)


@helper
def _affine(value, scale=2, shift=0):
    return value * scale + shift


@kernel
def with_defaults(value):
    return _affine(value), _affine(value, shift=1), _affine(value, 3)


@range_kernel
def halve(x, y, first, last):
    for index in range(first, last):
        y[index] = x[index] / 2


@pytest.mark.parametrize(
    "value", [None, (), -1, -(2**63), -1.0, True, np.uint64(2**64 - 1), np.float32(0.1), np.int8(-3), (1, 2.5, False)]
)
def test_numbers_go_in_and_come_back(value):
    expected = value.item() if isinstance(value, np.generic) else value
    assert repr(identity(value)) == repr(expected)


def test_each_call_finds_the_variant_for_its_types():
    for dtype in [np.float32, np.int32, np.float64, np.longlong, np.int64, bool] * 2:
        data = np.array([0, 1], dtype)
        for same in (data, pickle.loads(pickle.dumps(data))):  # an equal dtype, in another object
            assert read(Outer(Inner(same, np.int32(1)), 3, np.True_)) == -3
    x = np.ones(1)
    assert [lanes(x, Fixed(count)) / lanes(x, Fixed(1)) for count in (2, 4, 2)] == [2, 4, 2]


def test_what_a_kernel_cannot_read_is_refused():
    data = np.ones(2)
    assert read(Outer(Inner(data, 0), 1.0, False)) == 1
    for unreadable in (data.astype(data.dtype.newbyteorder()), np.ma.array(data), [1.0]):
        with pytest.raises(TypeError, match="plain arrays"):
            read(Outer(Inner(unreadable, 0), 1.0, False))
    with pytest.raises(TypeError):
        read(Outer(Inner(data, 0), "wide", False))
    with pytest.raises(OverflowError):
        identity(2**63)


def test_helpers_take_keywords_and_defaults():
    assert with_defaults(5) == (10, 11, 15)


def test_calls_that_differ_get_different_descriptions():
    describe, x = Describer().describe, np.ones((2, 2), np.float32)
    arrays = [x, x.T, x[:1], x[0], x[::-1], x.view(np.int32), x.view(x.dtype.newbyteorder()), np.ones(()), None]
    options = [(), (1,), (True,), (1.0,), (-1,), (0.0,), (-0.0,), (None,), ((1,), 2), ((1, 2),), (1, (2,)), (2, 1)]
    calls = list(itertools.product(arrays, arrays, options))
    described = {describe((first,), out, option) for first, out, option in calls}
    assert None not in described
    assert len(described) == len(calls)
    assert describe((x,), None, (300,)) == describe((x.copy(),), None, (int("300"),))
    for unusual in (2**63, "same", [1], x, np.int64(1), (1,) * 100):
        assert describe((x,), None, (unusual,)) is None
    assert describe(([1],), None, ()) is describe([x], None, ()) is describe((x,) * 100, None, ()) is None


def test_a_call_leaks_no_reference():
    data, index = np.ones(1001), 1000
    arguments = Outer(Inner(data, index), 1.0, False)
    read(arguments)
    before = [sys.getrefcount(each) for each in (data, index, arguments)]
    for _ in range(100):
        read(arguments)
    assert [sys.getrefcount(each) for each in (data, index, arguments)] == before


def test_each_task_runs_once_with_many_callers():
    sparsenn.set_num_threads(4)

    def call(_):
        ran = []
        return threads.run_tasks(lambda index: ran.append(index) or index, 3000, 1.0), sorted(ran)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(call, range(12))) == [([*range(3000)], [*range(3000)])] * 12


def test_helpers_follow_the_callers_flush_to_zero_mode():
    torch = pytest.importorskip("torch")
    sparsenn.set_num_threads(3)
    x = np.full(2_000_000, np.finfo(np.float32).smallest_normal)
    y = np.empty_like(x)

    def kept():
        for _ in range(5):  # by when the helpers are awake
            threads.run_kernel(halve, (x, y), x.size, 1e-2)
        in_tasks = threads.run_tasks(lambda _: np.count_nonzero((x / 2).view(np.int32)), 8, 1.0)
        return {np.count_nonzero(y.view(np.int32)), *in_tasks}

    assert kept() == {x.size}
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU has no such mode")
    try:
        assert kept() == {0}
    finally:
        torch.set_flush_denormal(False)
    assert kept() == {x.size}


def test_a_borrowed_team_does_the_work_and_no_helper_starts():
    if not (library := ctypes.util.find_library("gomp")):
        pytest.skip("needs GNU OpenMP")
    code = f"""
        import ctypes, os, threading
        from sparsenn._runtime import threads
        openmp = ctypes.CDLL({library!r})
        addresses = [ctypes.cast(f, ctypes.c_void_p).value for f in (openmp.GOMP_parallel, openmp.omp_get_thread_num)]
        before = len(os.listdir("/proc/self/task"))
        threads.borrow(threads.Team(3, *addresses))
        x = np.random.default_rng(0).standard_normal(10**6)
        print((sparsenn.relu(x) == np.maximum(x, 0)).all(), threading.active_count())
        print(len(os.listdir("/proc/self/task")) - before)
    """
    env = {"OMP_NUM_THREADS": "3", "OPENBLAS_NUM_THREADS": "1", "SPARSENN_NUM_THREADS": None}
    assert python(code, env=env).split() == ["True", "1", "2"]
