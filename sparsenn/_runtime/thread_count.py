"""How many threads a call may use."""

import os
import warnings
from functools import cache

from .._arguments import integer
from . import settings
from .machine import usable_cpus

_threads: int | None = None


@cache
def _default() -> int:
    for name in ("SPARSENN_NUM_THREADS", "OMP_NUM_THREADS"):
        setting = os.environ.get(name, "").split(",")[0].strip()  # OpenMP allows a list, outermost first
        if setting.isdecimal() and int(setting) > 0:
            return int(setting)
        if setting:
            warnings.warn(f"sparsenn ignores {name}={setting!r}, which isn't a positive integer", stacklevel=2)
    return usable_cpus()


def get_num_threads() -> int:
    """The most threads that one call uses.

    The default is `SPARSENN_NUM_THREADS`, else `OMP_NUM_THREADS`, else the CPUs this process may use.

    >>> import sparsenn
    >>> sparsenn.get_num_threads() >= 1
    True
    """
    return _threads or _default()


def set_num_threads(n: int) -> None:
    """Set the most threads that one call uses, for the whole process. Results don't depend on it.

    The dense path of `linear` is NumPy's BLAS, which has its own setting.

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
