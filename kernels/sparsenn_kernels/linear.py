"""Products of a CSR matrix `a`, (m, k), with a (k, n) matrix `b`, into a dense result.

The result is cut into cells of whole rows by `step` columns. Cell c * m + r is row r of strip c.
"""

from typing import Any, NamedTuple

from .csr import Csr
from .lang.jit import helper, inlined
from .lang.memory import cast, lanes_of, load, prefetch, scratch, store
from .lang.values import Pointer, Vector
from .lang.vector import lane_count, maximum, minimum, multiply_add, quotient
from .picked_rows import add_weighted_rows, dot_rows, weighted_sum
from .runs import copy, fill
from .runtime.launch import range_kernel
from .tiles import pack, transpose

_ROWS = 16  # finished together, so that a transposed result is written in whole cache lines
_WIDEST_PANEL = 128


class Strided(NamedTuple):
    """A dense matrix. One of the strides is 1, or for a bias, 0."""

    data: Any
    row_stride: int
    column_stride: int


class Operands(NamedTuple):
    a: Csr
    b: Strided
    bias: Strided
    out: Strided
    columns: int
    step: int


class _Patch(NamedTuple):
    first_row: int
    last_row: int
    column: int
    width: int


@inlined
def _patch(operands: Operands, strip: int, first: int, last: int) -> _Patch:
    """The part of a strip that lies in cells [first, last)."""
    rows, column = operands.a.rows, strip * operands.step
    width = minimum(operands.columns - column, operands.step)
    return _Patch(maximum(first - strip * rows, 0), minimum(last - strip * rows, rows), column, width)


@inlined
def _sparse_dot(a: Csr, row: int, vector: Pointer, stride: int) -> Any:
    entry, stop = a.indptr[row], a.indptr[row + 1]
    first = second = third = fourth = cast(vector, 0)  # four sums hide the latency of one
    while entry + 4 <= stop:
        first = multiply_add(a.data[entry], vector[stride * a.indices[entry]], first)
        second = multiply_add(a.data[entry + 1], vector[stride * a.indices[entry + 1]], second)
        third = multiply_add(a.data[entry + 2], vector[stride * a.indices[entry + 2]], third)
        fourth = multiply_add(a.data[entry + 3], vector[stride * a.indices[entry + 3]], fourth)
        entry += 4
    for rest in range(entry, stop):
        first = multiply_add(a.data[rest], vector[stride * a.indices[rest]], first)
    return (first + second) + (third + fourth)


@range_kernel
def product_by_rows(operands: Operands, first: int, last: int) -> None:
    """Reads the rows of `b` where they lie. They, and those of `out`, are contiguous."""
    a, b, bias, out, _, _ = operands
    for strip in range(quotient(first, a.rows), quotient(last - 1, a.rows) + 1):
        first_row, last_row, column, width = _patch(operands, strip, first, last)
        for row in range(first_row, last_row):
            start, line = a.indptr[row], out.data + (row * out.row_stride + column)
            if bias.column_stride:
                copy(line, bias.data + column, width)
            else:
                fill(line, width, bias.data[row * bias.row_stride])
            table, count = (b.data + column, b.row_stride), a.indptr[row + 1] - start
            add_weighted_rows(line, a.data + start, table, a.indices + start, count, width)


@range_kernel
def product_by_columns(operands: Operands, first: int, last: int) -> None:
    """Gathers from one column of `b` at a time: for few entries, or very few columns. The step is 1."""
    a, b, bias, out, _, _ = operands
    for column in range(quotient(first, a.rows), quotient(last - 1, a.rows) + 1):
        first_row, last_row, _, _ = _patch(operands, column, first, last)
        vector = b.data + column * b.column_stride
        for row in range(first_row, last_row):
            total = _sparse_dot(a, row, vector, 1) if b.row_stride == 1 else _sparse_dot(a, row, vector, b.row_stride)
            total += bias.data[row * bias.row_stride + column * bias.column_stride]
            out.data[row * out.row_stride + column * out.column_stride] = total


@inlined
def _multiply_panel(a: Csr, panel: Pointer, start: Vector, bias: Strided, tile: Pointer, row: int, rows: int) -> None:
    for index in range(rows):
        entry, count = a.indptr[row + index], a.indptr[row + index + 1] - a.indptr[row + index]
        total = start + bias.data[(row + index) * bias.row_stride] if bias.row_stride else start
        total = weighted_sum(total, a.data + entry, panel, lane_count(start), a.indices + entry, count, False)
        store(tile + index * lane_count(start), total)


@inlined
def _prefetch_patch(corner: Pointer, out: Strided, rows: int, width: int) -> None:
    """Its lines lie far apart, where no hardware prefetcher looks."""
    lines, length = (rows, width) if out.column_stride == 1 else (width, rows)
    for line in range(lines):
        for at in range(0, length + 15, 16):
            prefetch(corner + (line * maximum(out.row_stride, out.column_stride) + at))


@helper
def _pack_panel(panel: Pointer, size: int, b: Strided, depth: int, column: int, width: int) -> None:
    if width < size:
        fill(panel, depth * size, 0)
    if b.column_stride == 1:
        pack((panel, size), (b.data + column, b.row_stride), depth, width, 1.0)
    else:
        transpose((panel, size), (b.data + column * b.column_stride, b.column_stride), width, depth, 1.0, False)


@range_kernel
def product_by_panels(operands: Operands, panel: Pointer, bands: int, first: int, last: int) -> None:
    """Copies a strip of `b`, 2, 4 or 8 registers wide, into a panel that stays in cache.

    Each item copies its panel anew, so items are not single cells: each strip is cut into `bands` of rows.
    """
    a, b, bias, out, columns, size = operands
    tile, starts = scratch(panel, 2048), scratch(panel, _WIDEST_PANEL)
    for item in range(first, last):
        strip = quotient(item, bands)
        band, column = item - strip * bands, strip * size
        width, last_row = minimum(columns - column, size), quotient(a.rows * (band + 1), bands)
        if item == first or band == 0:
            _pack_panel(panel, size, b, a.columns, column, width)
        fill(starts, size, cast(panel, 0) if bias.row_stride else bias.data[0])  # with no stride, it is one number
        if bias.column_stride:
            copy(starts, bias.data + column, width)
        for row in range(quotient(a.rows * band, bands), last_row, _ROWS):
            rows = minimum(last_row - row, _ROWS)
            corner = out.data + (row * out.row_stride + column * out.column_stride)
            _prefetch_patch(corner, out, rows, width)
            if size == lanes_of(panel, 8):
                _multiply_panel(a, panel, load(starts, 8), bias, tile, row, rows)
            elif size == lanes_of(panel, 4):
                _multiply_panel(a, panel, load(starts, 4), bias, tile, row, rows)
            else:
                _multiply_panel(a, panel, load(starts, 2), bias, tile, row, rows)
            if out.column_stride == 1:
                for index in range(rows):
                    copy(corner + index * out.row_stride, tile + index * size, width)
            else:
                transpose((corner, out.column_stride), (tile, size), rows, width, 1.0, False)


@range_kernel
def product_of_csrs(a: Csr, b: Csr, bias: Strided, out: Strided, first_row: int, last_row: int) -> None:
    for row in range(first_row, last_row):
        line, starts = out.data + row * out.row_stride, bias.data + row * bias.row_stride
        for column in range(b.columns):
            line[column * out.column_stride] = starts[column * bias.column_stride]
        for entry in range(a.indptr[row], a.indptr[row + 1]):
            inner, value = a.indices[entry], a.data[entry]
            for other in range(b.indptr[inner], b.indptr[inner + 1]):
                line[b.indices[other] * out.column_stride] += value * b.data[other]


# The sampled products set out[i, j] = left[i] @ right[j], only for the entries of `out`.


@range_kernel
def sample_dense_dense(left: Pointer, right: Pointer, depth: int, out: Csr, first_row: int, last_row: int) -> None:
    for row in range(first_row, last_row):
        start, count = out.indptr[row], out.indptr[row + 1] - out.indptr[row]
        dot_rows(out.data + start, left + row * depth, (right, depth), out.indices + start, count, depth)


@range_kernel
def sample_csr_dense(left: Csr, right: Strided, out: Csr, first_row: int, last_row: int) -> None:
    for row in range(first_row, last_row):
        for entry in range(out.indptr[row], out.indptr[row + 1]):
            vector = right.data + right.row_stride * out.indices[entry]
            out.data[entry] = _sparse_dot(left, row, vector, right.column_stride)


@range_kernel
def sample_dense_csr(left: Strided, right: Csr, out: Csr, first_row: int, last_row: int) -> None:
    for row in range(first_row, last_row):
        vector = left.data + row * left.row_stride
        for entry in range(out.indptr[row], out.indptr[row + 1]):
            out.data[entry] = _sparse_dot(right, out.indices[entry], vector, left.column_stride)


@range_kernel
def sample_csr_csr(left: Csr, right: Csr, zeros: Pointer, out: Csr, first_row: int, last_row: int) -> None:
    """`zeros` has room for one row of `left`, and is left as it came."""
    for row in range(first_row, last_row):
        for entry in range(left.indptr[row], left.indptr[row + 1]):
            zeros[left.indices[entry]] = left.data[entry]
        for entry in range(out.indptr[row], out.indptr[row + 1]):
            out.data[entry] = _sparse_dot(right, out.indices[entry], zeros, 1)
        for entry in range(left.indptr[row], left.indptr[row + 1]):
            zeros[left.indices[entry]] = 0


@range_kernel
def transpose_dense(source: Pointer, out: Pointer, rows: int, columns: int, first: int, last: int) -> None:
    """Rows [first, last) of the transpose of a contiguous matrix."""
    for column in range(first, last, _ROWS):
        transpose(
            (out + column * rows, rows), (source + column, columns), rows, minimum(last - column, _ROWS), 1.0, False
        )
