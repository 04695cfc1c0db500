"""A matrix operand that can be transposed for free, and read as dense or as CSR."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.linear import Strided, transpose_dense

from ..._costs import Work
from ..._runtime.threads import run_kernel
from ..._storage.convert import csr_bytes, dense_copy_bytes, to_csr, to_dense, transposed
from ..._storage.operands import DType, density_of, is_ready, likeness_of
from ..._storage.sparse import Array, Operand, Sparse
from ..routes import most_entries, scaled, scan_work


class Matrix(NamedTuple):
    """`stored` with its leading axes flattened into rows, and then transposed if `is_flipped`."""

    stored: Operand
    is_flipped: bool
    rows: int
    columns: int

    @classmethod
    def of(cls, x: Operand) -> "Matrix":
        if (
            isinstance(x, np.ndarray)
            and x.ndim == 2
            and abs(x.strides[0]) < abs(x.strides[1])
            and not x.flags.c_contiguous
        ):
            return cls(x.T, True, *x.shape)  # Fortran order is the transpose of C order
        return cls(x, False, math.prod(x.shape[:-1]), x.shape[-1])

    @property
    def T(self) -> "Matrix":
        return Matrix(self.stored, not self.is_flipped, self.columns, self.rows)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.stored, Sparse)

    @property
    def size(self) -> int:
        return self.rows * self.columns

    @property
    def entries(self) -> int:
        return most_entries(self.stored)

    @property
    def density(self) -> float | Callable[[], float]:
        return density_of(self.stored)

    @property
    def likeness(self) -> Hashable:
        return likeness_of(self.stored), self.is_flipped

    @property
    def _stored_shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.is_flipped else (self.rows, self.columns)

    def dense(self, dtype: DType) -> Array:
        """Contiguous in the order that it is stored in, so that nothing is transposed."""
        array = to_dense(self.stored, dtype).reshape(self._stored_shape)
        return array.T if self.is_flipped else array

    def dense_bytes(self, dtype: DType) -> int:
        return dense_copy_bytes(self.stored, dtype)

    def dense_work(self, dtype: DType) -> Work:
        if is_ready(self.stored, dtype):
            return {}
        stored = {"sparse_inputs": 1, "scattered": self.entries} if self.is_sparse else {}
        return {"expanded": scaled(dtype, self.size), **stored}

    def contiguous_rows(self, dtype: DType) -> Array:
        array = self.dense(dtype)
        if array.flags.c_contiguous:
            return array
        out = np.empty(array.shape, dtype)
        run_kernel(transpose_dense, (array, out, self.columns, self.rows), self.rows, self.size * 0.5e-9)
        return out

    def csr(self, dtype: DType) -> Csr:
        csr = to_csr(self.stored, dtype, self._stored_shape)
        return transposed(csr) if self.is_flipped else csr

    def csr_bytes(self, entries: float, dtype: DType) -> float:
        copies = self.is_flipped + 2 * (not self.is_sparse)
        return csr_bytes(self.rows + self._stored_shape[0], entries * copies, dtype)

    def csr_work(self, entries: float, dtype: DType) -> Work:
        work = {"sparse_inputs": 1.0} if self.is_sparse else scan_work(dtype, self.size, entries)
        return work | ({"transposed": entries, "transposed_rows": self.rows} if self.is_flipped else {})


def strided(array: Array) -> Strided:
    """Of a 2-D array that is contiguous in either order."""
    rows, columns = array.shape
    return Strided(array, columns, 1) if array.flags.c_contiguous else Strided(array, 1, rows)


def add_work(*parts: Work) -> Work:
    total: Work = {}
    for part in parts:
        for kind, amount in part.items():
            total[kind] = total.get(kind, 0) + amount
    return total
