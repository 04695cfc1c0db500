"""A checked sparse operand, and the way back to SciPy."""

import math
import sys
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from sparsenn_kernels import csr as kernels
from sparsenn_kernels.csr import Csr

from .._runtime.memory import require_memory
from .._runtime.threads import run_kernel

Array = NDArray[Any]
Shape = tuple[int, ...]
INT32_MAX, INT64_MAX = 2**31 - 1, 2**63 - 1
_BAND_COLUMNS, _BAND_ENTRIES = 4096, 12  # a band of a transpose fits the cache, and repays searching each row for it
_TRANSPOSE_SECONDS = 2e-9  # per entry and pass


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

    A CSC matrix is held as `by_columns`, the CSR of its transpose, and is converted only if `csr` is asked for.
    The arrays may be the caller's own, which `buffers` lists. Nothing writes to them.
    """

    __slots__ = (
        "_csr",
        "buffers",
        "by_columns",
        "container",
        "dtype",
        "entries",
        "is_converted",
        "key",
        "ndim",
        "rows",
        "shape",
        "size",
    )

    def __init__(
        self,
        csr: Csr,
        shape: Shape,
        container: type | None = None,
        buffers: tuple[Any, ...] = (),
        is_transposed: bool = False,
        is_converted: bool = False,
    ) -> None:
        """`container` is the class that a result comes back in, if that is not one of SciPy's array classes."""
        self._csr = None if is_transposed else csr
        self.by_columns = csr if is_transposed else None
        self.shape, self.container, self.buffers = shape, container, buffers
        self.dtype: np.dtype[Any] = csr.data.dtype
        self.ndim, self.size, self.entries = len(shape), csr.rows * csr.columns, len(csr.data)
        self.rows = csr.columns if is_transposed else csr.rows
        self.is_converted = is_converted  # whether its arrays are a copy that the call made
        # Equal for arrays of one form.
        self.key = shape, self.dtype, csr.indices.dtype, container, is_transposed, is_converted, coarse(self.entries)

    @property
    def csr(self) -> Csr:
        if self._csr is None:
            assert self.by_columns is not None
            require_csr_memory("a CSR copy of a CSC matrix", self.rows, self.entries, self.dtype)
            self._csr = transposed(self.by_columns)
        return self._csr

    @property
    def values(self) -> Array:
        """The entries' values, in the order that they are held in."""
        values: Array = (self.by_columns or self.csr).data
        return values

    @property
    def is_matrix(self) -> bool:
        return self.container is not None and self.container is scipy.sparse.csr_matrix


Operand = Array | Sparse


def csr_bytes(rows: float, entries: float, dtype: np.dtype[Any]) -> float:
    return 8 * rows + entries * (4 + dtype.itemsize)


def require_csr_memory(subject: str, rows: int, entries: int, dtype: np.dtype[Any]) -> None:
    require_memory(subject, csr_bytes(rows, entries, dtype))


def transposed(csr: Csr) -> Csr:
    entries = len(csr.data)
    indptr = np.zeros(csr.columns + 2, np.int64)
    out = Csr(indptr, np.empty(entries, index_type(csr.rows)), np.empty_like(csr.data), csr.columns, csr.rows)
    bands = max(min(-(-csr.columns // _BAND_COLUMNS), entries // (_BAND_ENTRIES * csr.rows + 1)), 1)
    width, seconds = -(-csr.columns // bands), entries * _TRANSPOSE_SECONDS
    run_kernel(kernels.count_columns, (csr, indptr[2:], width), bands, seconds)
    np.cumsum(indptr, out=indptr)
    run_kernel(kernels.transpose_csr, (csr, out, width), bands, seconds)
    return out._replace(indptr=indptr[:-1])


def empty_csr(rows: int, columns: int, dtype: np.dtype[Any]) -> Csr:
    return Csr(np.zeros(rows + 1, np.int64), np.empty(0, index_type(columns)), np.empty(0, dtype), rows, columns)


def with_values(pattern: Csr, values: Array) -> Csr:
    return Csr(pattern.indptr, pattern.indices, values, pattern.rows, pattern.columns)


def on_copied_pattern(pattern: Csr, values: Array) -> Csr:
    """For a result, which may share no memory with the input whose pattern it keeps."""
    return Csr(pattern.indptr.copy(), pattern.indices.copy(), values, pattern.rows, pattern.columns)


def entry_rows(csr: Csr) -> Array:
    rows: Array
    if csr.rows > 16 * len(csr.data):  # then nothing as long as the rows is made
        rows = csr.indptr.searchsorted(np.arange(len(csr.data), dtype=csr.indptr.dtype), "right") - 1
    else:
        rows = np.repeat(np.arange(csr.rows), np.diff(csr.indptr))
    return rows


def csr_of_sorted(rows: Array, columns: Array, values: Array, layout: tuple[int, int]) -> Csr:
    """From each entry's row and column, in row-major order."""
    indptr = np.bincount(rows + 1, minlength=layout[0] + 1).astype(np.int64, copy=False)
    return Csr(indptr.cumsum(out=indptr), columns.astype(index_type(layout[1])), values, *layout)


def positions_of(csr: Csr) -> Array:
    """Each entry's row-major position. The matrix has fewer than 2**63."""
    positions: Array = csr.indices.astype(np.int64) if csr.rows == 1 else entry_rows(csr) * csr.columns + csr.indices
    return positions


def between(csr: Csr, start: int, stop: int) -> Csr:
    """The same matrix with only the entries at row-major positions [start, stop)."""

    def entry_at(position: int) -> int:
        row, column = divmod(min(position, csr.rows * csr.columns), csr.columns)
        first, last = csr.indptr[row], csr.indptr[min(row + 1, csr.rows)]
        return int(first + csr.indices[first:last].searchsorted(csr.indices.dtype.type(column)))

    first, last = entry_at(start), entry_at(stop)
    return Csr(csr.indptr.clip(first, last) - first, csr.indices[first:last], csr.data[first:last], *csr[3:])


def refold(csr: Csr, rows: int, columns: int) -> Csr:
    """The same entries at the same row-major positions, in a matrix of another shape."""
    if (csr.rows, csr.columns) == (rows, columns):
        return csr
    row, column = np.divmod(positions_of(csr), max(columns, 1))
    return csr_of_sorted(row, column, csr.data, (rows, columns))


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


def to_container(csr: Csr, shape: Shape, container: Any) -> Any:
    """`to_scipy`, for any sparse class that an operand can have."""
    if container is None or container is scipy.sparse.csr_matrix:
        return to_scipy(csr, shape, container is not None)
    pydata = sys.modules["sparse"]
    if len(shape) == 2 and container is pydata.GCXS:
        matrix = to_scipy(csr, shape, False)
        return container((matrix.data, matrix.indices, matrix.indptr), shape=shape, compressed_axes=(0,))
    listed = to_scipy(csr, shape, False).tocoo()
    coo = pydata.COO(np.array(listed.coords, np.intp), listed.data, shape, has_duplicates=False, sorted=True)
    return coo if container is pydata.COO else container(coo)
