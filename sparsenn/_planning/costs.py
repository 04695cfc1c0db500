"""The one cost model: the rates that turn a route's work into seconds."""

import copy
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from sparsenn_kernels.lang import target

from .._runtime import settings
from .profile import SHARED, Rates, profile_path, read_profile, this_machine

Kind = TypeVar("Kind")
Work = dict[str, float]  # how much of each kind of work a route does
OwnedWork = dict[tuple[str, str], float]  # the same, by the model that prices each kind

FITTED_THREADS = 2  # the shipped rates are the wall time of so many
SHIPPED = Path(__file__).with_name("rates")  # a profile for each vector width, named by its bytes
_rough: Rates = {}


class Model:
    """The kinds of work that are particular to one kernel, with rough seconds for a unit of each.

    Those are where a fit starts, and what is used until one is made. Profiles store rates by these names, so
    a kind whose meaning changes needs a new one.
    """

    def __init__(self, name: str, **rough: float) -> None:
        self.name = self._owner = name
        _rough[name] = rough

    def named(self, name: str) -> "Model":
        """Return a model for another route that does the same kinds of work, at the same rates."""
        twin = copy.copy(self)
        twin.name = name
        return twin

    def owned(self, work: Work) -> OwnedWork:
        """Key each kind of work by the model that prices it: this one, or else the shared one."""
        own = _rough[self._owner]
        return {(self._owner if kind in own else SHARED, kind): amount for kind, amount in work.items()}


# Cells count 4 bytes each, so that one rate serves every type.
Model(
    SHARED,
    scanned=1.5e-10,  # dense cells searched for their nonzeros
    found=1.1e-9,  # nonzeros stored from them
    busy_runs=1.0e-8,  # runs of 64 cells that hold any, each of which costs a mispredicted branch
    expanded=2.3e-10,  # cells of an input that is made dense
    filled=2.5e-10,  # cells of a dense result that is made from entries
    scattered=8e-10,  # entries written into dense cells
    gathered=9e-10,  # entries read from dense cells
    gathered_lines=3e-9,  # cache lines that those touch
    merged=3e-9,  # entries of two patterns walked side by side
    transposed=4.4e-9,  # entries of a CSR matrix that is transposed
    transposed_rows=5e-9,
    copied=3e-10,  # dense cells put in another order
    moved=5e-11,  # dense cells that a kernel copies in runs
    moved_runs=1.5e-9,
    turned=1.3e-10,  # the same, transposed in vectors
    picked=3.5e-10,  # the same, one at a time
    marked=2e-11,  # cached cells whose nonzeros become bits
    staged_lines=1.5e-8,  # lines of a convolution's padded tiles
    stagings=2e-5,  # calls that convert an input or a result in blocks
    assemblies=2e-5,  # CSR matrices put together from parts
    alignments=1.5e-5,  # readings of one operand at another's entries
)


class Costs(NamedTuple):
    rates: Rates  # fitted ones, which take the place of the rough ones
    source: str


_in_use: dict[str, Costs] = {}


def _merged(under: Rates, over: Rates) -> Rates:
    """Return the rates of `under`, with those that `over` has in their place."""
    return {model: under.get(model, {}) | over.get(model, {}) for model in under | over}


def rough_rates() -> Rates:
    return _merged(_rough, {})


def shipped_rates() -> Rates:
    """Return the rates that were fitted on the CPU whose vectors are most like this one's."""
    paths = sorted(SHIPPED.glob("*.json"), key=lambda path: abs(int(path.stem) - target.vector_bytes()))
    return read_profile(paths[0], ())[1] if paths else {}


def _load() -> tuple[Costs, str]:
    """Return the costs to use, and a complaint if there is a profile that can't be."""
    defaults = Costs(shipped_rates(), "the shipped defaults")
    try:
        path = profile_path()
    except (RuntimeError, KeyError):  # no home folder
        return defaults, ""
    if not os.path.exists(path):
        return defaults, ""
    try:
        machine, rates = read_profile(path, _rough[SHARED])
        if machine != this_machine():
            raise ValueError(f"it was made on another machine ({machine})")
    except (OSError, ValueError, RecursionError) as error:
        complaint = f"the profile {path} is ignored: {error}"
        return Costs(defaults.rates, f"{defaults.source} ({complaint})"), complaint
    return Costs(_merged(defaults.rates, rates), f"the profile {path}"), ""


def costs_in_use() -> Costs:
    if not _in_use:
        costs, complaint = _load()
        # Threads may race to load, and only the winner warns. A lock could be held across a fork.
        if _in_use.setdefault("costs", costs) is costs and complaint:
            warnings.warn(f"sparsenn uses its default costs; {complaint}. Run `sparsenn calibrate`.", stacklevel=2)
    return _in_use["costs"]


def rates_in_use() -> Rates:
    return _merged(_rough, costs_in_use().rates)


def use(rates: Rates, source: str) -> None:
    """Price with these rates from now on. `source` tells `sparsenn info` where they came from."""
    _in_use["costs"] = Costs(_merged(shipped_rates(), rates), source)
    settings.changed()


def forget() -> None:
    """Drop the rates in use, so that the next plan reads the profile again."""
    _in_use.clear()
    settings.changed()


def price(work: OwnedWork) -> float:
    """Return the estimated seconds. An unknown kind of work is a KeyError, which any test of the route then meets."""
    fitted = costs_in_use().rates
    seconds = 0.0
    for (model, kind), amount in work.items():
        rough = _rough[model][kind]
        seconds += amount * (fitted[model].get(kind, rough) if model in fitted else rough)
    return seconds


def shareable_seconds(work: OwnedWork) -> float:
    """Return one thread's time for all but the call's overhead, which no other thread can help with."""
    return FITTED_THREADS * price({key: amount for key, amount in work.items() if key[1] != "overhead"})


def price_steps(work: Work) -> float:
    """Return the estimated seconds of work that is all of the shared kinds, such as copies."""
    return price({(SHARED, kind): amount for kind, amount in work.items()})


def add_work(*parts: Mapping[Kind, float]) -> dict[Kind, float]:
    total: dict[Kind, float] = {}
    for part in parts:
        for kind, amount in part.items():
            total[kind] = total.get(kind, 0) + amount
    return total
