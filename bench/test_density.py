"""The speed-up over the fastest peer as the input fills up."""

from functools import partial

import pytest

import workloads
from harness import measure, row

OPS = {"conv2d": workloads.convolution, "linear": partial(workloads.linear, shape=(1024, 3072, 768))}
STORAGES = {"a dense array": "dense", "CSR": "csr x"}


@pytest.mark.parametrize("density", [0.01, 0.03, 0.1, 0.2, 0.5, 1.0])
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("op", OPS)
def test_sweep(benchmark, results, op, storage, density):
    point = row(f"{op}, {storage}, {density:.0%}", None, OPS[op], STORAGES[storage], density)
    record = benchmark.pedantic(measure, (point,))
    results.add("density", point.name, {"op": op, "storage": storage, "density": density, **record})
