"""Fits rates to timed work."""

from typing import NamedTuple

import numpy as np

from .._costs import Rates, Work
from .._storage.sparse import Array

_TIME_WEIGHT, _PRIOR_WEIGHT = 0.25, 0.03


class Timed(NamedTuple):
    model: str
    work: Work
    seconds: float


def fit_rates(pairs: list[tuple[Timed, Timed]], prior: Rates) -> Rates:
    """Each pair is the two paths of one call, timed in turns.

    What decides a call is their ratio, which noise disturbs far less than either time. So the fit is mainly
    to log ratios, most of all near 1. A weak pull toward `prior` settles what the timings leave open.
    """
    from scipy.optimize import least_squares  # slow to import

    sides = [side for pair in pairs for side in pair]
    kinds = sorted({(side.model, kind) for side in sides for kind, amount in side.work.items() if amount > 0})
    amounts = np.array(
        [[side.work.get(kind, 0) * (side.model == model) for model, kind in kinds] for side in sides], float
    )
    seconds = np.array([side.seconds for side in sides])
    # With no prior, start each kind at a third of the most that it could cost.
    ceilings = 1 / (amounts / seconds[:, None]).max(axis=0)
    start = np.log(
        [prior.get(model, {}).get(kind) or ceiling / 3 for (model, kind), ceiling in zip(kinds, ceilings, strict=True)]
    )
    closeness = 1 / (1 + np.log(seconds[::2] / seconds[1::2]) ** 2)

    def residuals(log_rates: Array) -> Array:
        errors = np.log(amounts @ np.exp(log_rates) / seconds)
        return np.concatenate(
            [closeness * (errors[::2] - errors[1::2]), _TIME_WEIGHT * errors, _PRIOR_WEIGHT * (log_rates - start)]
        )

    def jacobian(log_rates: Array) -> Array:
        shares = amounts * np.exp(log_rates)
        shares /= shares.sum(axis=1, keepdims=True)
        return np.vstack(
            [
                closeness[:, None] * (shares[::2] - shares[1::2]),
                _TIME_WEIGHT * shares,
                _PRIOR_WEIGHT * np.eye(len(kinds)),
            ]
        )

    fitted = least_squares(residuals, start, jacobian, loss="soft_l1", f_scale=0.15, max_nfev=40).x
    rates: Rates = {}
    for (model, kind), rate in zip(kinds, np.exp(fitted), strict=True):
        rates.setdefault(model, {})[kind] = float(f"{rate:.3g}")
    return rates
