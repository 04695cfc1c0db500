"""A checked sparse operand, and the way back to SciPy."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from sparsenn_kernels.csr import Csr

Array = NDArray[Any]
Shape = tuple[int, ...]
INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1


def index_type(largest: int) -> type[np.int32] | type[np.int64]:
    return np.int32 if largest <= INT32_MAX else np.int64


def layout_of(shape: Shape) -> tuple[int, int]:
    """The rows and columns of the CSR matrix that holds a sparse array.

    Any array but a matrix is one row of row-major positions, so that memory follows its entries.
    """
    return (shape[0], shape[1]) if len(shape) == 2 else (1, math.prod(shape))


def coarse(entries: int) -> int:
    """Rounds up to five significant bits, by at most 6%, so that arrays of about as many entries share a plan."""
    dropped = entries.bit_length() - 5
    return entries if dropped <= 0 else -(-entries >> dropped) << dropped


class Sparse:
    """A sparse array of any shape, as a canonical CSR matrix whose `data` has exactly its entries.

    Its arrays may be the caller's own, which `buffers` lists. Nothing writes to them.
    """

    __slots__ = ("buffers", "csr", "dtype", "is_matrix", "ndim", "shape", "size")

    def __init__(self, csr: Csr, shape: Shape, is_matrix: bool = False, buffers: tuple[Any, ...] = ()) -> None:
        self.csr, self.shape, self.is_matrix, self.buffers = csr, shape, is_matrix, buffers
        self.dtype: np.dtype[Any] = csr.data.dtype
        self.ndim, self.size = len(shape), csr.rows * csr.columns

    @property
    def entries(self) -> int:
        return len(self.csr.data)

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for arrays of one form."""
        return self.shape, self.dtype, self.csr.indices.dtype, self.is_matrix, coarse(len(self.csr.data))


Operand = Array | Sparse


def empty_csr(rows: int, columns: int, dtype: np.dtype[Any]) -> Csr:
    return Csr(np.zeros(rows + 1, np.int64), np.empty(0, index_type(columns)), np.empty(0, dtype), rows, columns)


def with_values(pattern: Csr, values: Array) -> Csr:
    return Csr(pattern.indptr, pattern.indices, values, pattern.rows, pattern.columns)


def on_copied_pattern(pattern: Csr, values: Array) -> Csr:
    """For a result, which may share no memory with the input whose pattern it keeps."""
    return Csr(pattern.indptr.copy(), pattern.indices.copy(), values, pattern.rows, pattern.columns)


def entry_rows(csr: Csr) -> Array:
    return np.repeat(np.arange(csr.rows), np.diff(csr.indptr))


def positions_of(csr: Csr) -> Array:
    """Each entry's row-major position. The matrix has fewer than 2**63."""
    positions: Array = csr.indices.astype(np.int64) if csr.rows == 1 else entry_rows(csr) * csr.columns + csr.indices
    return positions


def refold(csr: Csr, rows: int, columns: int) -> Csr:
    """The same entries at the same row-major positions, in a matrix of another shape."""
    if (csr.rows, csr.columns) == (rows, columns):
        return csr
    row, column = np.divmod(positions_of(csr), max(columns, 1))
    indptr = np.searchsorted(row, np.arange(rows + 1)).astype(np.int64, copy=False)
    return Csr(indptr, column.astype(index_type(columns)), csr.data, rows, columns)


@lru_cache(maxsize=256)
def _blank_state(kind: Any, shape: Shape) -> dict[str, Any]:
    blank = kind(shape)
    blank.has_canonical_format = True
    return {name: value for name, value in vars(blank).items() if not isinstance(value, np.ndarray)}


def to_scipy(csr: Csr, shape: Shape, as_matrix: bool) -> Any:
    """Takes over `csr`'s arrays, which must not be an input's."""
    if len(shape) > 2:
        result = scipy.sparse.coo_array((csr.data, np.unravel_index(positions_of(csr), shape)), shape=shape)
        result.has_canonical_format = True
        return result
    csr, index = refold(csr, *layout_of(shape)), index_type(max(len(csr.data), *shape))
    # SciPy's constructor takes as long as a small op. So, as `copy.copy` would, start from a blank's state.
    kind = scipy.sparse.csr_matrix if as_matrix and len(shape) == 2 else scipy.sparse.csr_array
    result = kind.__new__(kind)
    vars(result).update(_blank_state(kind, shape))
    result.data, result.indices, result.indptr = (
        csr.data,
        csr.indices.astype(index, copy=False),
        csr.indptr.astype(index, copy=False),
    )
    return result
