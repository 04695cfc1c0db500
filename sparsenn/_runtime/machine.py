"""What this process may use: CPUs, cache and memory, within any container's limits."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_USUAL_CACHE_BYTES = 32 << 20


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield this process's control groups (version 2, or version 1 under `controller`) and all above them."""
    own = ["/"]
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own.append(group)
    for path in map(Path, own):
        for ancestor in (path, *path.parents):
            for root in (_CGROUP_ROOT, _CGROUP_ROOT / controller):
                yield root / str(ancestor).lstrip("/")


def _read_numbers(*files: Path) -> list[int]:
    """Return the files' positive integers, or nothing if any is missing or unlimited ("max" or -1)."""
    with suppress(OSError, ValueError):
        values = [int(word) for file in files for word in file.read_text().split()]
        return values if all(value > 0 for value in values) else []
    return []


def usable_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        version1 = (folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        quota = _read_numbers(folder / "cpu.max") or _read_numbers(*version1)
        if len(quota) == 2:
            cpus = min(cpus, math.ceil(quota[0] / quota[1]))
    return cpus


@cache
def largest_cache_bytes() -> int:
    with suppress(OSError, ValueError):
        return max(1024 * int(file.read_text().strip().removesuffix("K")) for file in _CACHES.glob("index*/size"))
    return _USUAL_CACHE_BYTES


if sys.platform == "win32":

    def _system_limits() -> list[int]:
        import ctypes

        kibibytes = ctypes.c_ulonglong()
        known = ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
        return [1024 * kibibytes.value if known else sys.maxsize]

else:

    def _system_limits() -> list[int]:
        return [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]


def usable_memory() -> int:
    limits = _system_limits()
    for folder in _cgroup_folders("memory"):
        limits += _read_numbers(folder / "memory.max") + _read_numbers(folder / "memory.limit_in_bytes")
    return min(limits)
