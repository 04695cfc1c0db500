"""`auto` against the better forced path, across ops, sizes, storages and densities.

The paths alternate on one input, for one round if the other path is far slower, and up to 15 if it is close or faster.
The ratio is the median over those rounds.
"""

import statistics
from functools import partial

import numpy as np
import pytest

from harness import Runner, on_threads, paired_ratio, seconds_each, wait_until_idle
from sparsenn._ops.sampling import backward_arguments, random_csr
from sparsenn._planning.spec import SPECS
from sparsenn._tools.estimates import quote
from tables import DISPATCH_TARGET

PATHS, FLOAT32 = ("dense", "sparse"), np.dtype(np.float32)
TURN_SECONDS = 0.001
# The timing of a case ends once it has had so many rounds, if auto's time over that of each other path is at most this.
SETTLED = ((1, 0.4), (3, 0.9), (5, 1.08), (15, np.inf))
DENSITIES = (0.0001, 0.001, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7, 1.0)
ROWS = [(64, 512), (512, 1000), (3000, 2000)]
SHAPES = {
    "relu": ROWS,
    "dropout": ROWS,
    "softmax": ROWS,
    "sparse_softmax": ROWS,
    "gelu": ROWS[:2],
    "silu": ROWS[:2],
    "rms_norm": ROWS[:2],
    "max_pool1d": [(8, 8, 500), (16, 64, 3000)],
    "max_pool2d": [(8, 6, 28, 28), (16, 16, 48, 48), (32, 64, 56, 56)],
    "max_pool3d": [(2, 4, 16, 16, 16), (8, 12, 32, 32, 32)],
    "avg_pool1d": [(8, 8, 500)],
    "avg_pool2d": [(8, 6, 28, 28), (16, 16, 48, 48)],
    "avg_pool3d": [(2, 4, 16, 16, 16)],
    "conv1d": [(4, 64, 512), (8, 128, 1024)],
    "conv2d": [(16, 1, 28, 28), (8, 32, 14, 14), (4, 128, 28, 28)],
    "conv3d": [(2, 16, 10, 10, 10)],
    "scaled_dot_product_attention": [(1, 2, 128, 32), (2, 4, 512, 64), (1, 2, 2048, 64)],
    "linear": [(32, 300, 100), (256, 1000, 300), (1024, 2048, 512)],
}


def extra_choosing(call, other):
    """The extra time that a call takes before its kernels: to check, sample the density and find the plan."""
    turns = [[seconds_each([partial(quote, each.func, **each.keywords)]) for each in (call, other)] for _ in range(9)]
    return max(statistics.median(first - second for first, second in turns), 0)


def slowdown(op, arguments, warmed):
    """The time of auto over that of the better path, or None if both are one. `warmed` has the routes that ran."""
    calls = {path: partial(op, **arguments, path=path) for path in (*PATHS, "auto")}
    works = {path: quote(op, **arguments, path=path).work for path in calls}
    if works["dense"] == works["sparse"]:
        return None
    # Timing one plan against itself would measure only noise. What auto adds to it is timed apart.
    same = next((path for path in PATHS if works[path] == works["auto"]), "auto")
    choosing = 0 if same == "auto" else extra_choosing(calls["auto"], calls[same])
    runners = {path: Runner(calls[path]) for path in dict.fromkeys((*PATHS, same))}
    for path in runners:
        if (route := (op, *works[path])) not in warmed:
            warmed.add(route)
            calls[path]()
    has_blas = any("blas" in str(kind) for path in runners for kind in works[path])

    turns = {path: [] for path in runners}
    for rounds in range(1, SETTLED[-1][0] + 1):
        for path in list(runners)[:: 1 if rounds % 2 else -1]:
            turns[path].append(runners[path].take_turn(TURN_SECONDS))
            if has_blas and path != "sparse":
                wait_until_idle()
        ratios = {path: paired_ratio([each + choosing for each in turns[same]], turns[path]) for path in PATHS}
        against_others = max(ratio for path, ratio in ratios.items() if path != same)
        if any(rounds >= least and against_others <= most for least, most in SETTLED):
            break
    return max(ratios.values())


def slowdowns(spec):
    """The ratio of each case."""
    ratios = {}
    for shape in SHAPES[spec.name]:
        warmed = set()
        for density in DENSITIES:
            stored = random_csr(*spec.samples.matrix_shape(shape), density, FLOAT32)
            for storage in ("CSR",) if spec.name == "sparse_softmax" else ("CSR", "dense"):
                forward = spec.samples.arguments(stored if storage == "CSR" else stored.toarray(), shape, FLOAT32)
                backward = backward_arguments(spec, forward, FLOAT32)
                for direction, arguments in {"forward": forward, "backward": backward}.items():
                    if ratio := slowdown(getattr(spec, direction), arguments, warmed):
                        ratios[f"{storage}, {direction}, {shape}, {100 * density:g}%"] = ratio
    return ratios


@pytest.mark.parametrize("name", SHAPES)
def test_auto(benchmark, results, name):
    wait_until_idle()
    with on_threads(2):
        ratios = benchmark.pedantic(slowdowns, (SPECS[name],))
    misses = {case: ratio for case, ratio in ratios.items() if ratio > DISPATCH_TARGET}
    worst = max(ratios, key=ratios.get)
    record = {"cases": len(ratios), "median": statistics.median(ratios.values()), "misses": misses}
    results.add("the dispatcher", name, record | {"worst": ratios[worst], "worst case": worst})
