"""Timing on noisy machines."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 200
_SETTLING_RUNS, _SETTLING_SECONDS = 5, 0.015


def _take_turn(call: Callable[[], Any]) -> float:
    """The best of a few runs: the first ones pay for what the previous call did to the caches and the heap."""
    runs: list[float] = []
    while len(runs) < _SETTLING_RUNS and sum(runs) < _SETTLING_SECONDS:
        start = time.perf_counter()
        call()
        runs.append(time.perf_counter() - start)
    return min(runs)


def time_in_turns(calls: Mapping[str, Callable[[], Any]], budget_seconds: float) -> dict[str, float]:
    """Each warm call's median turn. The calls take turns, so that a slow spell falls on all of them."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    order, deadline = list(calls), time.perf_counter() + budget_seconds
    for rounds in range(1, _MOST_ROUNDS + 1):
        for name in order:
            samples[name].append(_take_turn(calls[name]))
        order.reverse()  # so that no call always follows the same one
        overrun = time.perf_counter() - deadline
        if overrun > 0 and (rounds >= _FEWEST_ROUNDS or overrun > 3 * budget_seconds):
            break
    return {name: statistics.median_low(seconds) for name, seconds in samples.items()}


def format_seconds(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{1e3 * seconds:.3g} ms" if seconds >= 0.9995e-3 else f"{1e6 * seconds:.3g} us"
