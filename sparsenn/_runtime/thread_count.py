"""How many threads a call may use."""

import os
import threading
import warnings
from functools import cache
from typing import NamedTuple

from .._arguments import integer
from . import settings
from .machine import usable_cpus

_threads: int | None = None


class Team(NamedTuple):
    """Another library's OpenMP threads. They spin between its ops, so ours would have no core to run on."""

    size: int
    parallel: int = 0  # the address of GOMP_parallel, or 0 to take only the size
    thread_number: int = 0  # the address of omp_get_thread_num, from the same library


class _Borrowed(threading.local):
    team: Team | None = None


_borrowed = _Borrowed()


def borrow(team: Team | None) -> Team | None:
    """Run this thread's kernels on `team`, or with None on our helpers. Return the team that it had before."""
    before = _borrowed.team
    _borrowed.team = team
    return before


def borrowed() -> Team | None:
    return _borrowed.team


@cache
def _setting(name: str) -> int:
    """Return the thread count in an environment variable, or 0."""
    setting = os.environ.get(name, "").split(",")[0].strip()  # OpenMP allows a list, outermost first
    if setting.isdecimal() and int(setting) > 0:
        return int(setting)
    if setting:
        warnings.warn(f"sparsenn ignores {name}={setting!r}, which isn't a positive integer", stacklevel=2)
    return 0


@cache
def _default() -> int:
    return _setting("OMP_NUM_THREADS") or usable_cpus()


def get_num_threads() -> int:
    """Return the most threads that one call uses.

    The default is `SPARSENN_NUM_THREADS`, else `OMP_NUM_THREADS`, else the CPUs this process may use.

    >>> import sparsenn
    >>> sparsenn.get_num_threads() >= 1
    True
    """
    team = _borrowed.team
    return _threads or _setting("SPARSENN_NUM_THREADS") or (team.size if team else _default())


def set_num_threads(n: int) -> None:
    """Set the most threads that one call uses, for the whole process. Results don't depend on it.

    A large dense `linear` may be left to NumPy's BLAS, which has its own setting.

    >>> import sparsenn
    >>> before = sparsenn.get_num_threads()
    >>> sparsenn.set_num_threads(1)
    >>> sparsenn.get_num_threads()
    1
    >>> sparsenn.set_num_threads(before)
    """
    global _threads
    _threads = integer("set_num_threads: n", n, 1)
    settings.changed()
