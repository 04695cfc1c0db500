"""Counts or estimates how many entries of a dense array are nonzero."""

from functools import cache, lru_cache

import numpy as np

from sparsenn_kernels.sampling import sample_nonzeros

from .sparse import Array

_KERNEL_TYPES = (np.dtype(np.float32), np.dtype(np.float64))
_SAMPLE = 1024
_COUNTED_EXACTLY = 4 * _SAMPLE


@cache
def _fractions() -> Array:
    """One point in each of equal strata, jittered by a fixed hash so that no stride can hide from them."""
    strata = np.arange(_SAMPLE, dtype=np.uint64)
    bits = (strata + np.uint64(1)) ** np.uint64(3) * np.uint64(0x9E3779B97F4A7C15)
    return (strata + (bits >> np.uint64(40)) / 2.0**24) / _SAMPLE


@lru_cache(maxsize=256)
def _positions(size: int) -> Array:
    return (_fractions() * size).astype(np.intp)


def elements_at(x: Array, positions: Array) -> Array:
    """`x.flat[positions]`, which fails beyond 32 axes."""
    x = np.atleast_1d(x.squeeze())
    elements: Array = x[np.unravel_index(positions, x.shape)]
    return elements


def without_repeats(x: Array) -> Array:
    """A view in which each broadcast axis has one element."""
    return x[(*[slice(1 if stride == 0 else None) for stride in x.strides], ...)]


def count_nonzeros(x: Array) -> int:
    """Exactly, in time that follows the memory that `x` holds."""
    distinct = without_repeats(x)
    return int(np.count_nonzero(distinct)) * (x.size // max(distinct.size, 1))


def _in_memory_order(x: Array) -> Array:
    """Most arrays are contiguous in some order of their axes."""
    return x if x.flags.forc else x.transpose(sorted(range(x.ndim), key=x.strides.__getitem__, reverse=True))


def is_quick_to_sample(x: Array) -> bool:
    return x.dtype in _KERNEL_TYPES and _in_memory_order(x).flags.forc


def estimate_nonzeros(x: Array) -> int:
    x, size = _in_memory_order(x), x.size
    if x.dtype in _KERNEL_TYPES and x.flags.forc:
        return sample_nonzeros(x, size)
    if size <= _COUNTED_EXACTLY:
        return int(np.count_nonzero(x))
    sample = x.ravel("K").take(_positions(size)) if x.flags.forc else elements_at(x, _positions(size))
    return int(np.count_nonzero(sample)) * size // _SAMPLE
