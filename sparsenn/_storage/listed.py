"""A matrix as a list of its entries. Unlike CSR, it takes no memory for its rows, and is transposed for nothing."""

from typing import NamedTuple

import numpy as np

from sparsenn_kernels.csr import Csr

from .operands import DType
from .sparse import Array, Sparse, csr_of_sorted, entry_rows


class Listed(NamedTuple):
    """No position is listed twice. The order is any, and the numbers are int64."""

    rows: Array
    columns: Array
    values: Array

    @classmethod
    def of_csr(cls, csr: Csr) -> "Listed":
        """In the order of its entries."""
        return cls(entry_rows(csr), csr.indices.astype(np.int64), csr.data)

    @classmethod
    def of(cls, x: Sparse, dtype: DType) -> "Listed":
        """The last axis is the columns."""
        listed = cls.of_csr(x.csr) if x.by_columns is None else cls.of_csr(x.by_columns).T
        listed = listed._replace(values=listed.values.astype(dtype, copy=False))
        return listed if x.ndim == 2 else listed.refolded(x.size, x.shape[-1])

    @property
    def T(self) -> "Listed":
        return Listed(self.columns, self.rows, self.values)

    def positions(self, width: int) -> Array:
        positions: Array = self.rows * width + self.columns
        return positions

    def refolded(self, width: int, new_width: int) -> "Listed":
        """The same row-major positions, in rows of another width."""
        return self if width == new_width else Listed(*np.divmod(self.positions(width), new_width), self.values)

    def where(self, chosen: Array) -> "Listed":
        return Listed(self.rows[chosen], self.columns[chosen], self.values[chosen])

    def to_csr(self, rows: int, columns: int) -> Csr:
        """The matrix has fewer than 2**63 positions."""
        ordered = self.where(np.argsort(self.positions(columns), kind="stable"))
        return csr_of_sorted(*ordered, (rows, columns))
