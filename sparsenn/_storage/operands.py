"""The gate: every array argument of every op passes through `operand`, once."""

import sys
from typing import Any, Protocol

import numpy as np
import scipy.sparse

from .containers import is_pydata, read_container, unreadable
from .halves import is_float, is_half
from .sparse import Array, Operand, Sparse
from .structure import read_plain_csr, read_sparse

DType = np.dtype[Any]
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# By type number, since other libraries' types, such as ml_dtypes's, reuse NumPy's character codes.
_ACCEPTED = frozenset(np.dtype(code).num for code in "?bBhHiIlLqQefd")


class LazyOperandError(Exception):
    """An operand is a Dask array, so the call is the Dask adapter's."""


class Described(Protocol):
    """An operand, or its form."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> DType: ...


def is_lazy(value: Any) -> bool:
    """No one holds a Dask array unless Dask is imported, so we never import it to ask."""
    return isinstance(value, getattr(sys.modules.get("dask.array"), "Array", ()))


def _check_dtype(name: str, dtype: DType) -> None:
    if dtype.num not in _ACCEPTED and not is_half(dtype):
        raise TypeError(
            f"{name} must hold float16, bfloat16, float32, float64, integers or booleans, got {dtype}; "
            "convert it with .astype(np.float32)"
        )


def operand(name: str, value: Any) -> Operand:
    """A plain array of any layout, or a checked sparse one. Nothing is converted to another type yet."""
    if type(value) is not np.ndarray:
        if (matrix := read_plain_csr(value)) is not None:
            return matrix
        if scipy.sparse.issparse(value):
            _check_dtype(name, value.dtype)
            return read_sparse(name, value)
        if is_lazy(value):
            raise LazyOperandError
        if is_pydata(value):
            _check_dtype(name, value.dtype)
        value = read_container(name, value)
        if isinstance(value, Sparse):
            return value
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, whose mask would be ignored; pass {name}.filled(0)")
        if value is None:
            raise TypeError(f"{name} must be an array, got None")
        try:
            value = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise unreadable(name, value, error) from None
    _check_dtype(name, value.dtype)
    array: Array = value
    return array


def require_shape(name: str, value: Described, shape: tuple[int, ...], whose: str) -> None:
    if value.shape != shape:
        raise ValueError(f"{name} must have the shape of {whose}, {shape}, got {value.shape}")


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def float_type(*operands: Described | None) -> DType:
    """The widest float type among the operands. It is float32 if there is none, or for both kinds of half."""
    floats = {native(x.dtype) for x in operands if x is not None and is_float(x.dtype)}
    if FLOAT64 in floats:
        return FLOAT64
    return floats.pop() if len(floats) == 1 and FLOAT32 not in floats else FLOAT32


def compute_type(dtype: DType) -> DType:
    return FLOAT32 if is_half(dtype) else dtype


def is_ready(x: Operand, dtype: DType) -> bool:
    """Whether a dense kernel can read `x` as it is."""
    return not isinstance(x, Sparse) and x.dtype == dtype and x.flags.c_contiguous
