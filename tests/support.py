"""Helpers that the tests share."""

import os
import subprocess
import sys
import textwrap
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import scipy.sparse as sp

import sparsenn
from sparsenn._runtime.threads import Launch
from sparsenn_kernels.runtime.kernel import Kernel

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
PATHS = ("dense", "sparse")
ONE_ROUTE = {
    *[
        name + suffix
        for name in ("layer_norm", "batch_norm", "log_softmax", "cross_entropy")
        for suffix in ("", "_backward")
    ],
    "rms_norm_backward",
}
TOLERANCE = {np.dtype(np.float16): 2e-3, np.dtype(np.float32): 2e-5, np.dtype(np.float64): 1e-12}


def dense(x):
    return x.toarray() if sp.issparse(x) else np.asarray(x)


def sparse(x):
    return sp.csr_array(x) if np.ndim(x) <= 2 else sp.coo_array(x)


def parts(result):
    return result if isinstance(result, tuple) else (result,)


def random_array(rng, shape, density=1.0, dtype=np.float64):
    return np.asarray(np.where(rng.random(shape) < density, rng.standard_normal(shape), 0), dtype)


def paths_allowed(op, path):
    """What `trace` may report when `path` is asked for."""
    return ("dense",) if op.__name__ in ONE_ROUTE else PATHS if path == "auto" else (path,)


def run(op, *args, path, **kwargs):
    """Calls an op, and checks that the path asked for is the one that ran."""
    with sparsenn.trace() as decisions:
        result = op(*args, path=path, **kwargs)
    assert [decision.op for decision in decisions] == [op.__name__]
    assert decisions[0].path in paths_allowed(op, path)
    return result


@contextmanager
def kernels_run():
    """Collects the name of each kernel that runs in the block."""
    names = set()

    def spying(kind, name_of):
        original = kind.__call__

        def call(self, *args):
            names.add(name_of(self))
            return original(self, *args)

        return mock.patch.object(kind, "__call__", call)

    with spying(Launch, lambda launch: launch.kernel.name), spying(Kernel, lambda kernel: kernel.name):
        yield names


def traced(function, /, *args, **kwargs):
    """The call's result, and the peak of the memory that it took."""
    tracemalloc.start()
    try:
        return function(*args, **kwargs), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_close(actual, expected, dtype=None):
    """To the rounding of `actual`'s type, on the scale of the whole array. NaN must be where it is expected."""
    actual, expected = dense(actual), dense(expected)
    assert actual.shape == expected.shape
    tolerance = TOLERANCE[np.dtype(dtype or actual.dtype)]
    scale = np.abs(expected).max(where=np.isfinite(expected), initial=1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def assert_same(actual, expected):
    for first, second in zip(parts(actual), parts(expected), strict=True):
        np.testing.assert_array_equal(dense(first), dense(second), strict=True)


def assert_canonical(result, stores_zeros=False):
    assert type(result) in ((sp.csr_array, sp.csr_matrix) if result.ndim <= 2 else (sp.coo_array,))
    if result.ndim <= 2:
        result.check_format(full_check=True)
    positions = np.ravel_multi_index(result.tocoo().coords, result.shape) if result.nnz else []
    assert np.all(np.diff(positions) > 0)
    assert len(result.data) == result.nnz
    assert stores_zeros or np.all(result.data != 0)


def python(code, *, env=None, timeout=300, check=True, **options):
    """Runs code in a new process, with `np`, `sp` and `sparsenn` imported, and returns what it printed."""
    script = "import numpy as np, scipy.sparse as sp, sparsenn\n" + textwrap.dedent(code)
    environment = {name: value for name, value in (os.environ | (env or {})).items() if value is not None}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=timeout, **options
    )
    assert not check or (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()
