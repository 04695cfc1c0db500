"""Fits rates to timed work."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from .._planning.costs import OwnedWork
from .._planning.profile import Rates
from .._storage.sparse import Array

_TIME_WEIGHT, _PRIOR_WEIGHT = 0.25, 0.03


class Timed(NamedTuple):
    work: OwnedWork
    seconds: float


def _contrasts(races: list[list[Timed]]) -> Array:
    """(losers, runs): takes a loser's log error less its race's winner's, weighed by how close the two were."""
    runs = [run for race in races for run in race]
    contrasts, first = scipy.sparse.lil_array((len(runs), len(runs))), 0
    for race in races:
        winner = first + int(np.argmin([run.seconds for run in race]))
        for loser in set(range(first, first + len(race))) - {winner}:
            closeness = 1 / (1 + np.log(runs[loser].seconds / runs[winner].seconds) ** 2)
            contrasts[loser, loser], contrasts[loser, winner] = closeness, -closeness
        first += len(race)
    matrix: Array = contrasts.tocsr()
    return matrix


def fit_rates(races: list[list[Timed]], prior: Rates) -> Rates:
    """Each race is the routes of one call, timed in turns.

    What decides a call is their ratios, which noise disturbs far less than any one time. So the fit is mainly
    to log ratios, most of all near 1. A weak pull toward `prior` settles what the timings leave open.
    """
    from scipy.optimize import least_squares  # slow to import

    runs = [run for race in races for run in race]
    kinds = sorted({kind for run in runs for kind, amount in run.work.items() if amount > 0})
    amounts = np.array([[run.work.get(kind, 0) for kind in kinds] for run in runs], float)  # (runs, kinds)
    seconds, contrasts = np.array([run.seconds for run in runs]), _contrasts(races)
    start = np.log([prior[model][kind] for model, kind in kinds])

    def residuals(log_rates: Array) -> Array:
        errors = np.log(amounts @ np.exp(log_rates) / seconds)
        return np.concatenate([contrasts @ errors, _TIME_WEIGHT * errors, _PRIOR_WEIGHT * (log_rates - start)])

    def jacobian(log_rates: Array) -> Array:
        shares = amounts * np.exp(log_rates)
        shares /= shares.sum(axis=1, keepdims=True)
        return np.vstack([contrasts @ shares, _TIME_WEIGHT * shares, _PRIOR_WEIGHT * np.eye(len(kinds))])

    fitted = least_squares(residuals, start, jacobian, loss="soft_l1", f_scale=0.15, max_nfev=40).x
    rates: Rates = {}
    for (model, kind), rate in zip(kinds, np.exp(fitted), strict=True):
        rates.setdefault(model, {})[kind] = float(f"{rate:.3g}")
    return rates
