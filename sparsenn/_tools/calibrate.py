"""Measures this machine, and refits the dispatcher's costs."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from .._arguments import flag
from .._ops.sampling import Dice
from .._planning import costs
from .._planning.dispatch import ForcedRoute
from .._planning.profile import profile_path, write_profile
from .._planning.spec import SPECS, Trial
from .._planning.trace import untraced
from .._runtime.thread_count import get_num_threads
from .estimates import quote
from .fitting import Timed, fit_rates
from .timing import time_in_turns

BUDGET_SECONDS = 50.0
_TRIAL_SECONDS = 0.01
_HOPELESS = 5  # a route that is estimated to take this many times the best one's time isn't tried


def _time(trial: Trial) -> tuple[list[Timed], float]:
    """Each promising route's work and time, and how much of the first runs went on compiling."""
    op, arguments = trial
    start = time.perf_counter()
    first = quote(op, **arguments)
    ranked = sorted(first.methods, key=first.methods.__getitem__)
    promising = ranked[:2] + [name for name in ranked[2:] if first.methods[name] < _HOPELESS * first.seconds]
    calls = {name: partial(op, **arguments, path=ForcedRoute(name)) for name in promising}
    works = {name: quote(op, **arguments, path=ForcedRoute(name)).work for name in promising}
    for call in calls.values():
        call()
    first_runs, seconds = time.perf_counter() - start, time_in_turns(calls, _TRIAL_SECONDS)
    return [Timed(works[name], seconds[name]) for name in calls], max(first_runs - 3 * sum(seconds.values()), 0)


def measure(budget_seconds: float, report: Callable[[float], None]) -> list[list[Timed]]:
    """Rounds of trials, the same in every run, until the budget is spent. `report` is told what share has been."""
    races, start = [], time.perf_counter()
    with untraced():
        for dice in map(Dice, count()):
            for spec in SPECS.values():
                with suppress(MemoryError):  # under a tight limit, fit what can be run
                    for trial in spec.samples.trials(spec, dice):
                        race, compiling = _time(trial)
                        races.append(race)
                        start += compiling
            spent = (time.perf_counter() - start) / budget_seconds
            report(min(spent, 1))
            if spent >= 1:
                break
    if not races:
        raise MemoryError("calibrate: no trial fits the memory limit; raise it with sparsenn.set_memory_limit")
    return races


def refit(save: bool, report: Callable[[float], None]) -> Path | None:
    costs.use({}, "the shipped defaults")  # so that a bad profile can't steer the trials, or the fit
    rates = fit_rates(measure(BUDGET_SECONDS, report), costs.rates_in_use())
    costs.use(rates, "a calibration in this process")
    if not save:
        return None
    write_profile(path := profile_path(), rates, get_num_threads())
    return path


def calibrate(save: bool = True) -> Path | None:
    """Measure this machine and refit the dispatcher's costs. It takes about a minute, once compiled.

    This process uses the new costs at once. With `save`, they also go in the user's configuration folder
    for later processes, and the file's path is returned.

    >>> import sparsenn
    >>> sparsenn.calibrate(save=False)  # doctest: +SKIP
    """
    return refit(flag("calibrate: save", save), lambda share: None)
