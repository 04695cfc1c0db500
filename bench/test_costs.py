"""What a first call costs, and how sparse pooling scales."""

import os
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from harness import on_threads, race

FIRST_CALLS = {
    "import, ReLU and a 2×2 pool": "sparsenn.max_pool2d(sparsenn.relu(x), 2)",
    "import, ReLU and a 2×3 pool, which has no stencil": "sparsenn.max_pool2d(sparsenn.relu(x), (2, 3))",
    "import and an attention step": "sparsenn.vjp(sparsenn.scaled_dot_product_attention, x, x, x)[1](x)",
}


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_first_call(benchmark, results, name, tmp_path):
    code = "import time; start = time.perf_counter(); import numpy, sparsenn; x = numpy.ones((4, 4, 512, 64), 'f4')"
    command = [sys.executable, "-c", f"{code}; {FIRST_CALLS[name]}; print(time.perf_counter() - start)"]

    def run():
        return float(subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}))

    results.add_first_call(name, benchmark.pedantic(run), np.median([run() for _ in range(3)]))


def test_pooling_scales_with_the_entries(benchmark, results):
    def stepper(entries):
        coords = np.random.default_rng(0).integers(100_000, size=(2, entries))
        x = sp.csr_array((np.ones(entries, np.float32), coords), shape=(100_000, 100_000))
        y, backward = sparsenn.vjp(sparsenn.max_pool2d, x, 2, input_shape=x.shape)
        assert backward(y).sum() == y.sum()
        return lambda: sparsenn.vjp(sparsenn.max_pool2d, x, 2, input_shape=x.shape)[1](y)

    with on_threads(2):
        results.add_scaling(race(benchmark, {f"{entries:,}": stepper(entries) for entries in (10**4, 10**5, 10**6)}))
