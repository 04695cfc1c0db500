"""What the kernels are compiled for."""

import os
from functools import cache

from numba import config

from . import numba_private

CHECK_BOUNDS = bool(config.BOUNDSCHECK)  # NUMBA_BOUNDSCHECK=1


@cache
def cpu() -> tuple[str, str, str]:
    """The triple, CPU name and feature list that Numba targets."""
    with numba_private.compiler_lock:
        return numba_private.target()


@cache
def vector_bytes() -> int:
    """The size of one vector register."""
    forced = os.environ.get("SPARSENN_TEST_VECTOR_BYTES")
    if forced in ("16", "32", "64"):
        return int(forced)
    features = cpu()[2].split(",")
    if "+avx512f" in features:
        return 64
    return 32 if "+avx" in features else 16
