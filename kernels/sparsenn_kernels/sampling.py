"""Counts the nonzeros in a sample of a contiguous array."""

import numpy as np

from .lang.jit import inlined
from .lang.memory import load_like
from .lang.staging import primitive
from .lang.values import Pointer, as_vector
from .lang.vector import count_bits, high_product, quotient, to_bits
from .runs import unequal_bits
from .runtime.kernel import kernel

RUNS, RUN = 256, 16  # neighbours cost nothing more to read
_ROUNDS = 8
_JITTER = 0x1E3779B97F4A7C15


@primitive
def _nonzeros_in_run(run: Pointer) -> int:
    count: int = count_bits(to_bits(load_like(as_vector(0, run.dtype, RUN), run) != 0))
    return count


@primitive
def _jitter(number: int, span: int) -> int:
    """A fixed hash, from 0 up to `span`, so that no stride can hide from the sample."""
    seed = as_vector(number, np.dtype(np.int64), None) + 1
    offset: int = high_product(seed * seed * seed * _JITTER, span)
    return offset


@inlined
def estimated_nonzeros(x: Pointer, size: int) -> int:
    """Exactly if the array is no larger than the sample. Otherwise it reads a run in each of equal strata."""
    count = 0
    if size <= RUNS * RUN:
        for at in range(0, size, 64):
            count += count_bits(unequal_bits(x + at, size - at, 0))
        return count
    for first in range(_ROUNDS):
        for stratum in range(first, RUNS, _ROUNDS):
            start = quotient(size, RUNS) * stratum
            count += _nonzeros_in_run(x + (start + _jitter(stratum, quotient(size, RUNS) - RUN + 1)))
        if first == 0 and count == RUNS * RUN // _ROUNDS:  # most weights are full, and this shows it soon enough
            return size
    estimate: int = quotient(count * size, RUNS * RUN)
    return estimate


@kernel
def sample_nonzeros(x: Pointer, size: int) -> int:
    return estimated_nonzeros(x, size)
