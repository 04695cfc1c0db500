"""The calibration profile: the one file that users store."""

import json
import os
import platform
import statistics
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import platformdirs

from sparsenn_kernels.lang import target

from .._runtime.machine import usable_cpus

Rates = dict[str, dict[str, float]]  # model -> kind of work -> seconds per unit

FORMAT_VERSION = 2
SHARED = "shared"  # the model of the steps that many routes take


def profile_path() -> Path:
    folder = os.environ.get("SPARSENN_CONFIG_DIR") or platformdirs.user_config_dir("sparsenn", appauthor=False)
    return Path(folder, "profile.json")


def this_machine() -> dict[str, Any]:
    """Return what a profile must match. The host name is left out: containers get a new one at every start."""
    return {
        "architecture": platform.machine(),
        "cpu": target.cpu()[1],
        "vector_bytes": target.vector_bytes(),
        "cpus": os.cpu_count() or usable_cpus(),
    }


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e6


def _from_version_1(rates: Rates, shared_kinds: Collection[str]) -> Rates:
    """Upgrade rates that priced a shared step once for each route. The median of those becomes the shared rate."""
    measured = {kind: [kinds[kind] for kinds in rates.values() if kind in kinds] for kind in shared_kinds}
    return rates | {SHARED: {kind: statistics.median(values) for kind, values in measured.items() if values}}


def read_profile(path: Path, shared_kinds: Collection[str]) -> tuple[Any, Rates]:
    """Return a profile's machine and rates, or raise a ValueError that says what is wrong."""
    profile = json.loads(path.read_bytes())  # from bytes, it detects UTF-16 and byte-order marks
    if not isinstance(profile, dict) or type(version := profile.get("version")) is not int:
        raise ValueError("it has no version number")
    if not 1 <= version <= FORMAT_VERSION:
        raise ValueError(f"its format is version {version}, and this release reads 1 to {FORMAT_VERSION}")
    rates = profile.get("rates")
    if not isinstance(rates, dict) or not rates:
        raise ValueError("it has no rates")
    for model, kinds in rates.items():
        if not isinstance(kinds, dict) or not all(map(_is_rate, kinds.values())) or not any(kinds.values()):
            raise ValueError(f"the rates of {model!r} aren't numbers of seconds")
    return profile.get("machine"), _from_version_1(rates, shared_kinds) if version == 1 else rates


def write_profile(path: Path, rates: Rates, threads: int) -> None:
    """Write a profile atomically: readers see the old file or the new one, never part of either."""
    profile = {"version": FORMAT_VERSION, "machine": this_machine(), "threads": threads, "rates": rates}
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder, path.name)
        with partial.open("w", encoding="utf-8") as file:
            file.write(json.dumps(profile, indent=1, sort_keys=True) + "\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
