"""What a plan may know of an operand: everything but its values."""

from typing import NamedTuple

import numpy as np

from .operands import DType
from .sparse import Operand, Shape, Sparse, coarse, csr_bytes


class Form(NamedTuple):
    position: int  # among the call's operands
    shape: Shape
    size: int
    dtype: DType
    strides: Shape  # in bytes; none if it is sparse
    is_contiguous: bool  # dense, and in C order
    is_sparse: bool
    is_matrix: bool  # one of SciPy's matrix classes
    rows: int  # of the CSR matrix that holds it, or would
    entries: int  # stored or nonzero, rounded up by `coarse`. Unless `is_counted`, it is the size
    is_counted: bool
    container: type | None = None  # the class that a result comes back in; see `Sparse`
    is_transposed: bool = False  # a CSC matrix, which has `by_columns` and would need converting for `csr`
    is_converted: bool = False

    @classmethod
    def of(cls, x: Operand, position: int = 0) -> "Form":
        if isinstance(x, Sparse):
            entries, storage = min(coarse(x.entries), x.size), (x.container, x.by_columns is not None, x.is_converted)
            return cls(
                position, x.shape, x.size, x.dtype, (), False, True, x.is_matrix, x.rows, entries, True, *storage
            )
        rows = x.size // x.shape[-1] if x.size and x.ndim else 1
        return cls(
            position, x.shape, x.size, x.dtype, x.strides, x.flags.c_contiguous, False, False, rows, x.size, False
        )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_frame(self) -> bool:
        """A sparse pandas frame. It is read by its entries, but for the type of a result it counts as dense."""
        return self.container is np.ndarray

    @property
    def density(self) -> float:
        return self.entries / max(self.size, 1)

    def with_entries(self, entries: int) -> "Form":
        return self._replace(entries=min(entries, self.size), is_counted=True)

    def is_ready(self, dtype: DType) -> bool:
        """Whether a dense kernel can read it as it is."""
        return self.is_contiguous and self.dtype == dtype

    def dense_copy_bytes(self, dtype: DType) -> int:
        return 0 if self.is_ready(dtype) else self.size * dtype.itemsize

    def csr_copy_bytes(self, dtype: DType) -> float:
        """What the call holds, beyond the caller's own arrays, to have a sparse operand as CSR in `dtype`."""
        if not self.is_sparse:
            return 0
        copies = (self.is_converted + self.is_transposed) * csr_bytes(self.rows, self.entries, self.dtype)
        return copies + (self.dtype != dtype) * self.entries * dtype.itemsize
