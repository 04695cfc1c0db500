"""What a first call costs, and how sparse pooling scales."""

import os
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from harness import on_threads, race
from rows.points import voxels

ATTEND = "sparsenn.scaled_dot_product_attention"


def calling(statement):
    return ["-c", f"import numpy, sparsenn; x = numpy.ones((4, 4, 512, 64), 'f4'); {statement}"]


# name: (the most seconds that it should take cold, the interpreter's arguments)
FIRST_CALLS = {
    "importing alone": (None, calling("pass")),
    "a 2×2 pool": (4, calling("sparsenn.max_pool2d(x, 2)")),
    "a 2×3 pool, which has no stencil": (4, calling("sparsenn.max_pool2d(x, (2, 3))")),
    "a 3×3 average pool, channels last": (4, calling("sparsenn.avg_pool2d(x, 3, channels_last=True)")),
    "attention": (6, calling(f"{ATTEND}(x, x, x)")),
    "an attention step": (12, calling(f"sparsenn.vjp({ATTEND}, x, x, x)[1](x)")),
    "a 3×3 convolution": (None, calling("sparsenn.conv2d(x, numpy.ones((32, 4, 3, 3), 'f4'), padding=1)")),
    "`sparsenn bench`": (60, ["-m", "sparsenn", "bench"]),
}


@pytest.mark.parametrize("name", FIRST_CALLS)
def test_first_call(benchmark, results, name, tmp_path):
    target, arguments = FIRST_CALLS[name]

    def run():
        start = time.perf_counter()
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
        subprocess.run([sys.executable, *arguments], env=environment, check=True, capture_output=True)
        return time.perf_counter() - start

    cold = benchmark.pedantic(run)
    results.add("first calls", name, {"cold": cold, "cached": run() if "-c" in arguments else None, "target": target})


def test_pooling_scales_with_the_entries(benchmark, results):
    def stepper(entries):
        coords = np.random.default_rng(0).integers(100_000, size=(2, entries))
        x = sp.csr_array((np.ones(entries, np.float32), coords), shape=(100_000, 100_000))
        y, backward = sparsenn.vjp(sparsenn.max_pool2d, x, 2, input_shape=x.shape)
        assert backward(y).sum() == y.sum()
        return lambda: sparsenn.vjp(sparsenn.max_pool2d, x, 2, input_shape=x.shape)[1](y)

    with on_threads(2):
        seconds = race(benchmark, {f"{entries:,}": stepper(entries) for entries in (10**4, 10**5, 10**6)})
    for entries, each in seconds.items():
        results.add("scaling", entries, {"seconds": each})


def test_point_clouds_scale_with_the_sites(benchmark, results):
    coordinates, _ = voxels(0.01)
    weight = np.ones((32, 32, 3, 3, 3), np.float32)

    def stepper(sites):
        """Copies of the scan side by side, or a part of it, in random order."""
        copies = [np.add(coordinates, [0, 0, 0, 400 * number]) for number in range(sites // len(coordinates) + 1)]
        cloud = np.random.default_rng(0).permutation(np.unique(np.concatenate(copies)[:, ::-1], axis=0)[:sites, ::-1])
        x = np.ones((sites, 32), np.float32)

        def step():
            neighbors = sparsenn.neighbor_map(cloud, 3, submanifold=True)
            y, backward = sparsenn.vjp(sparsenn.sparse_conv, x, weight, neighbors=neighbors)
            return y, backward(y)

        return step

    def peak_bytes(step):
        tracemalloc.start()
        step()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    steps = {f"{sites:,}": stepper(sites) for sites in (10**4, 10**5, 10**6)}
    with on_threads(2):
        for sites, seconds in race(benchmark, steps).items():
            results.add("growth", sites, {"seconds": seconds, "bytes": peak_bytes(steps[sites])})
