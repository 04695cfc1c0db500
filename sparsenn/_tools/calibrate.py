"""Measures this machine, and refits the dispatcher's costs."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from .. import _costs
from .._arguments import flag
from .._dispatch import Route, chosen_routes, trace, untraced
from .._runtime.thread_count import get_num_threads
from .fitting import Timed, fit_rates
from .timing import time_in_turns
from .trials import Trial, rounds_of_trials

BUDGET_SECONDS = 50.0
_TRIAL_SECONDS = 0.01


def _route_of(call: Callable[[], object]) -> Route:
    routes: list[Route] = []
    token = chosen_routes.set(routes)
    try:
        with trace():  # a traced call takes no shortcut past the dispatcher
            call()
    finally:
        chosen_routes.reset(token)
    return routes[0]


def _time(trial: Trial) -> tuple[tuple[Timed, Timed], float]:
    """Both paths' work and time, and how much of the first runs went on compiling."""
    op, arguments = trial
    calls = {path: partial(op, **arguments, path=path) for path in ("dense", "sparse")}
    start = time.perf_counter()
    routes = {path: _route_of(call) for path, call in calls.items()}
    first_runs, seconds = time.perf_counter() - start, time_in_turns(calls, _TRIAL_SECONDS)
    dense, sparse = (
        Timed(
            route.model,
            route.work((route.density() if callable(route.density) else route.density) or 0.0),
            seconds[path],
        )
        for path, route in routes.items()
    )
    return (dense, sparse), max(first_runs - 2 * sum(seconds.values()), 0)


def measure(budget_seconds: float, report: Callable[[float], None]) -> list[tuple[Timed, Timed]]:
    """Whole rounds of trials until the budget is spent. `report` is told what share of it has been."""
    pairs, start = [], time.perf_counter()
    with untraced():
        for trials in rounds_of_trials():
            with suppress(MemoryError):  # under a tight limit, fit what can be run
                for trial in trials:
                    pair, compiling = _time(trial)
                    pairs.append(pair)
                    start += compiling
            spent = (time.perf_counter() - start) / budget_seconds
            report(min(spent, 1))
            if spent >= 1:
                break
    if not pairs:
        raise MemoryError("calibrate: no trial fits the memory limit; raise it with sparsenn.set_memory_limit")
    return pairs


def refit(save: bool, report: Callable[[float], None]) -> Path | None:
    rates = fit_rates(measure(BUDGET_SECONDS, report), _costs.shipped_rates())
    _costs.use(rates, "a calibration in this process")
    if not save:
        return None
    _costs.write_profile(path := _costs.profile_path(), rates, get_num_threads())
    return path


def calibrate(save: bool = True) -> Path | None:
    """Measure this machine and refit the dispatcher's costs. It takes about a minute, once compiled.

    This process uses the new costs at once. With `save`, they also go in the user's configuration folder
    for later processes, and the file's path is returned.

    >>> import sparsenn
    >>> sparsenn.calibrate(save=False)  # doctest: +SKIP
    """
    return refit(flag("calibrate: save", save), lambda share: None)
