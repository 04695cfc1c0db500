"""The gate: every array argument of every op passes through `operand`, once."""

import math
from collections.abc import Callable, Hashable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import scipy.sparse

from .sparse import Array, Operand, Sparse
from .structure import read_sparse

DType = np.dtype[Any]
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_ACCEPTED = frozenset("?bBhHiIlLqQnNefd")
_SAMPLE = 1024
_COUNTED_EXACTLY = 16 * _SAMPLE


def _check_dtype(name: str, dtype: DType) -> None:
    if dtype.char not in _ACCEPTED:
        raise TypeError(
            f"{name} must hold float16, float32, float64, integers or booleans, got {dtype}; "
            "convert it with .astype(np.float32)"
        )


def operand(name: str, value: Any) -> Operand:
    """A plain array of any layout, or a checked sparse one. Nothing is converted to another type yet."""
    if type(value) is not np.ndarray:
        if scipy.sparse.issparse(value):
            _check_dtype(name, value.dtype)
            return read_sparse(name, value)
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(0)")
        if value is None:
            raise TypeError(f"{name} must be an array, got None")
        try:
            value = np.asarray(value)
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"{name} can't be read as an array: {error}") from None
    _check_dtype(name, value.dtype)
    array: Array = value
    return array


def require_shape(name: str, value: Operand, shape: tuple[int, ...], whose: str) -> None:
    if value.shape != shape:
        raise ValueError(f"{name} must have the shape of {whose}, {shape}, got {value.shape}")


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def float_type(*operands: Operand | None) -> DType:
    """The widest float type among the operands, or float32 if there is none."""
    size = max([x.dtype.itemsize for x in operands if x is not None and x.dtype.kind == "f"], default=4)
    return FLOAT32 if size == 4 else FLOAT64 if size == 8 else np.dtype(np.float16)


def compute_type(dtype: DType) -> DType:
    return FLOAT32 if dtype.char == "e" else dtype


def is_ready(x: Operand, dtype: DType) -> bool:
    """Whether a dense kernel can read `x` as it is."""
    return not isinstance(x, Sparse) and x.dtype == dtype and x.flags.c_contiguous


@cache
def _sample_fractions() -> Array:
    """One point in each of equal strata, jittered by a fixed hash so that no stride can hide from them."""
    strata = np.arange(_SAMPLE, dtype=np.uint64)
    bits = (strata + np.uint64(1)) ** np.uint64(3) * np.uint64(0x9E3779B97F4A7C15)
    return (strata + (bits >> np.uint64(40)) / 2.0**24) / _SAMPLE


@lru_cache(maxsize=64)
def _sample_positions(size: int) -> Array:
    return (_sample_fractions() * size).astype(np.intp)


def sampled_density(x: Array) -> float:
    if x.size > _COUNTED_EXACTLY:
        positions = _sample_positions(x.size)
        x = x.reshape(-1).take(positions) if x.flags.c_contiguous else x.flat[positions]
    return int(np.count_nonzero(x != 0)) / max(x.size, 1)


def density_of(x: Operand) -> float | Callable[[], float]:
    """For a route: the share of stored entries, or a way to estimate the share of nonzeros."""
    return x.entries / max(x.size, 1) if isinstance(x, Sparse) else lambda: sampled_density(x)


def likeness_of(x: Operand | None) -> Hashable:
    """Equal for operands that cost the same to work on, to within 4%."""
    if isinstance(x, Sparse):
        return x.shape, x.dtype, int(16 * math.log2(x.entries + 1))
    return None if x is None else (x.shape, x.dtype, x.strides)
