"""`auto` against the better forced path, across ops, sizes, storages and densities."""

from functools import partial

import numpy as np
import pytest

from harness import on_threads, wait_until_idle
from sparsenn._ops.sampling import backward_arguments, generated
from sparsenn._planning.spec import SPECS
from sparsenn._tools.compare import compare_within

DENSITIES = (0.0001, 0.001, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0)
ROWS = [(64, 512), (512, 1000), (3000, 2000)]
SHAPES = {
    "relu": ROWS,
    "dropout": ROWS,
    "softmax": ROWS,
    "sparse_softmax": ROWS,
    "max_pool1d": [(8, 8, 500), (16, 64, 3000)],
    "max_pool2d": [(8, 6, 28, 28), (16, 16, 48, 48), (32, 64, 56, 56)],
    "max_pool3d": [(2, 4, 16, 16, 16), (8, 12, 32, 32, 32)],
    "scaled_dot_product_attention": [(1, 2, 128, 32), (2, 4, 512, 64), (1, 2, 2048, 64)],
    "linear": [(32, 300, 100), (256, 1000, 300), (1024, 2048, 512)],
}
CASES = [
    (name, storage) for name in SHAPES for storage in ("CSR", "dense") if (name, storage) != ("sparse_softmax", "dense")
]


def slowdowns(name, storage):
    spec, dtype, found = SPECS[name], np.dtype(np.float32), []
    for shape in SHAPES[name]:
        for density in DENSITIES:
            forward = generated(spec, shape, density, dtype, storage == "dense")
            for op, arguments in ((spec.forward, forward), (spec.backward, backward_arguments(spec, forward, dtype))):
                seconds = compare_within(0.1, op, arguments).seconds
                ratio = seconds["auto"] / min(seconds["dense"], seconds["sparse"])
                found.append((ratio, f"{'forward' if op is spec.forward else 'backward'}, {shape}, {100 * density:g}%"))
    return found


@pytest.mark.parametrize(("name", "storage"), CASES)
def test_auto(benchmark, results, name, storage):
    wait_until_idle()
    with on_threads(2):
        results.add_dispatch(name, storage, benchmark.pedantic(partial(slowdowns, name, storage)))
