"""The rates that turn a route's work into seconds: the shipped ones, or this machine's profile."""

import json
import os
import platform
import tempfile
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from sparsenn_kernels.lang import target

from ._runtime.machine import usable_cpus

Work = dict[str, float]  # how much of each kind of work a route does
Rates = dict[str, dict[str, float]]  # model -> kind of work -> seconds per unit

FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("default_costs.json")
_UNFITTED_RATE = 1e-9  # lets a new kind of work run before it has been calibrated


class Costs(NamedTuple):
    rates: Rates
    source: str
    choices: dict[Hashable, tuple[int, bool]]  # what the dispatcher remembers choosing at these rates


_in_use: dict[str, Costs] = {}


def profile_path() -> Path:
    folder = os.environ.get("SPARSENN_CONFIG_DIR") or platformdirs.user_config_dir("sparsenn", appauthor=False)
    return Path(folder, "profile.json")


def this_machine() -> dict[str, Any]:
    """What a profile must match. Not the host name: containers get a new one at every start."""
    return {
        "architecture": platform.machine(),
        "cpu": target.cpu()[1],
        "vector_bytes": target.vector_bytes(),
        "cpus": os.cpu_count() or usable_cpus(),
    }


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e6


def _parse(content: bytes) -> tuple[Any, Rates]:
    """The machine and the rates. Raises ValueError, saying what is wrong."""
    profile = json.loads(content)  # from bytes, it detects UTF-16 and byte-order marks
    if not isinstance(profile, dict) or type(profile.get("version")) is not int:
        raise ValueError("it has no version number")
    if profile["version"] != FORMAT_VERSION:
        raise ValueError(f"its format is version {profile['version']}, and this release reads {FORMAT_VERSION}")
    rates = profile.get("rates")
    if not isinstance(rates, dict) or not rates:
        raise ValueError("it has no rates")
    for model, kinds in rates.items():
        if not isinstance(kinds, dict) or not all(map(_is_rate, kinds.values())) or not any(kinds.values()):
            raise ValueError(f"the rates of {model!r} aren't numbers of seconds")
    return profile.get("machine"), rates


def shipped_rates() -> Rates:
    return _parse(SHIPPED.read_bytes())[1]


def _over_shipped(rates: Rates) -> Rates:
    """A profile from an earlier release lacks the newer ops and kinds of work. Those keep the shipped rates."""
    shipped = shipped_rates()
    return {model: shipped.get(model, {}) | rates.get(model, {}) for model in shipped | rates}


def _load() -> tuple[Costs, str]:
    """The costs to use, and a complaint if there is a profile that can't be."""
    defaults = Costs(_over_shipped({}), "the shipped defaults", {})
    return defaults, ""


def costs_in_use() -> Costs:
    if not _in_use:
        costs, complaint = _load()
        # Threads may race to load, and only the winner warns. A lock could be held across a fork.
        if _in_use.setdefault("costs", costs) is costs and complaint:
            warnings.warn(f"sparsenn uses its default costs; {complaint}. Run `sparsenn calibrate`.", stacklevel=2)
    return _in_use["costs"]


def use(rates: Rates, source: str) -> None:
    _in_use["costs"] = Costs(_over_shipped(rates), source, {})


def estimate_seconds(model: str, work: Work) -> float:
    """About how long one thread would take."""
    rates = costs_in_use().rates.get(model, {})
    seconds = 0.0
    for kind, amount in work.items():
        seconds += amount * rates.get(kind, _UNFITTED_RATE)
    return seconds


def write_profile(path: Path, rates: Rates, threads: int) -> None:
    """Readers see the old file or the new one, never part of either."""
    profile = {"version": FORMAT_VERSION, "machine": this_machine(), "threads": threads, "rates": rates}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        with partial.open("w", encoding="utf-8") as file:
            file.write(json.dumps(profile, indent=1, sort_keys=True) + "\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
