"""Sampled products, which set `out[i, j] = left[i] @ right[j]` only for the entries of `out`."""

from ..csr import Csr
from ..lang.values import Pointer
from ..picked_rows import Table, dot_rows
from ..runtime.launch import range_kernel
from .entries import sparse_dot
from .strided import Strided


@range_kernel
def sample_dense_dense(left: Table, right: Table, depth: int, out: Csr, first_row: int, last_row: int) -> None:
    for row in range(first_row, last_row):
        start = out.indptr[row]
        count = out.indptr[row + 1] - out.indptr[row]
        dot_rows(out.data + start, left[0] + row * left[1], right, out.indices + start, count, depth)


@range_kernel
def sample_csr_dense(left: Csr, right: Strided, out: Csr, first_row: int, last_row: int) -> None:
    for row in range(first_row, last_row):
        for entry in range(out.indptr[row], out.indptr[row + 1]):
            vector = right.data + right.row_stride * out.indices[entry]
            out.data[entry] = sparse_dot(left, row, vector, right.column_stride)


@range_kernel
def sample_dense_csr(left: Strided, right: Csr, out: Csr, first_row: int, last_row: int) -> None:
    for row in range(first_row, last_row):
        vector = left.data + row * left.row_stride
        for entry in range(out.indptr[row], out.indptr[row + 1]):
            out.data[entry] = sparse_dot(right, out.indices[entry], vector, left.column_stride)


@range_kernel
def sample_csr_csr(left: Csr, right: Csr, zeros: Pointer, out: Csr, first_row: int, last_row: int) -> None:
    """Sample a product of two CSR matrices. `zeros` has room for one row of `left`, and is left as it came."""
    for row in range(first_row, last_row):
        for entry in range(left.indptr[row], left.indptr[row + 1]):
            zeros[left.indices[entry]] = left.data[entry]
        for entry in range(out.indptr[row], out.indptr[row + 1]):
            out.data[entry] = sparse_dot(right, out.indices[entry], zeros, 1)
        for entry in range(left.indptr[row], left.indptr[row + 1]):
            zeros[left.indices[entry]] = 0
