"""Products of a CSR matrix `a`, (m, k), with a (k, n) matrix `b`, into a dense result.

The result is cut into cells of whole rows by `step` columns. Cell c * m + r is row r of strip c.
"""

from typing import Any, NamedTuple

from ..csr import Csr
from ..lang.jit import inlined
from ..lang.memory import cast, lanes_of, load, prefetch, scratch, store
from ..lang.values import Pointer, Vector
from ..lang.vector import lane_count, maximum, minimum, multiply_add, quotient
from ..picked_rows import NO_ROWS, RUN, add_weighted_rows, weighted_sum
from ..ranking import rank
from ..runs import copy, fill
from ..runtime.kernel import kernel
from ..runtime.launch import range_kernel
from .strided import Strided, copy_matrix, from_cell

_ROWS = 16  # finished together, so that a transposed result is written in whole cache lines
_WIDEST_PANEL = 128


class Layout(NamedTuple):
    """The strides of the dense matrices, along rows and then columns."""

    b_rows: int
    b_columns: int
    bias_rows: int
    bias_columns: int
    out_rows: int
    out_columns: int
    columns: int
    step: int


@inlined
def _matrices(arrays: tuple[Pointer, Pointer, Pointer], layout: Layout) -> tuple[Strided, Strided, Strided]:
    """Return `b`, the bias and the result."""
    return (
        Strided(arrays[0], layout.b_rows, layout.b_columns),
        Strided(arrays[1], layout.bias_rows, layout.bias_columns),
        Strided(arrays[2], layout.out_rows, layout.out_columns),
    )


class _Patch(NamedTuple):
    first_row: int
    last_row: int
    column: int
    width: int


@inlined
def _patch(rows: int, layout: Layout, strip: int, first: int, last: int) -> _Patch:
    """Return the part of a strip that lies in cells [first, last)."""
    column = strip * layout.step
    width = minimum(layout.columns - column, layout.step)
    return _Patch(maximum(first - strip * rows, 0), minimum(last - strip * rows, rows), column, width)


@inlined
def sparse_dot(a: Csr, row: int, vector: Pointer, stride: int) -> float:
    entry = a.indptr[row]
    end = a.indptr[row + 1]
    total = 0.0
    while entry < end:  # a long row is summed in runs, which are added in float64
        stop = minimum(entry + RUN, end)
        first = second = third = fourth = cast(vector, 0)  # four sums hide the latency of one
        while entry + 4 <= stop:
            first = multiply_add(a.data[entry], vector[stride * a.indices[entry]], first)
            second = multiply_add(a.data[entry + 1], vector[stride * a.indices[entry + 1]], second)
            third = multiply_add(a.data[entry + 2], vector[stride * a.indices[entry + 2]], third)
            fourth = multiply_add(a.data[entry + 3], vector[stride * a.indices[entry + 3]], fourth)
            entry += 4
        for rest in range(entry, stop):
            first = multiply_add(a.data[rest], vector[stride * a.indices[rest]], first)
        entry = stop
        total = total + ((first + second) + (third + fourth))
    return total


@range_kernel
def product_by_rows(a: Csr, arrays: Any, layout: Layout, first: int, last: int) -> None:
    """Multiply cells [first, last), reading the rows of `b` in place. They, and those of `out`, are contiguous."""
    b, bias, out = _matrices(arrays, layout)
    for strip in range(quotient(first, a.rows), quotient(last - 1, a.rows) + 1):
        first_row, last_row, column, width = _patch(a.rows, layout, strip, first, last)
        for row in range(first_row, last_row):
            start = a.indptr[row]
            line = out.data + (row * out.row_stride + column)
            if bias.column_stride:
                copy(line, bias.data + column, width)
            else:
                fill(line, width, bias.data[row * bias.row_stride])
            table = (b.data + column, b.row_stride)
            count = a.indptr[row + 1] - start
            add_weighted_rows(line, a.data + start, table, a.indices + start, count, width)


@range_kernel
def product_by_columns(a: Csr, arrays: Any, layout: Layout, first: int, last: int) -> None:
    """Multiply by one column of `b` at a time, which suits few entries or very few columns. The step is 1."""
    b, bias, out = _matrices(arrays, layout)
    for column in range(quotient(first, a.rows), quotient(last - 1, a.rows) + 1):
        first_row, last_row, _, _ = _patch(a.rows, layout, column, first, last)
        vector = b.data + column * b.column_stride
        for row in range(first_row, last_row):
            total = sparse_dot(a, row, vector, 1) if b.row_stride == 1 else sparse_dot(a, row, vector, b.row_stride)
            total += bias.data[row * bias.row_stride + column * bias.column_stride]
            out.data[row * out.row_stride + column * out.column_stride] = total


@inlined
def _multiply_panel(a: Csr, panel: Pointer, start: Vector, bias: Strided, tile: Pointer, row: int, rows: int) -> None:
    for index in range(rows):
        entry = a.indptr[row + index]
        count = a.indptr[row + index + 1] - a.indptr[row + index]
        total = start + bias.data[(row + index) * bias.row_stride] if bias.row_stride else start
        total = weighted_sum(total, a.data + entry, panel, lane_count(start), a.indices + entry, count, NO_ROWS)
        store(tile + index * lane_count(start), total)


@inlined
def _prefetch_patch(corner: Pointer, out: Strided, rows: int, width: int) -> None:
    """Prefetch a patch of the result. Its lines lie far apart, where no hardware prefetcher looks."""
    lines, length = (rows, width) if out.column_stride == 1 else (width, rows)
    for line in range(lines):
        for at in range(0, length + 15, 16):
            prefetch(corner + (line * maximum(out.row_stride, out.column_stride) + at))


@range_kernel
def product_by_panels(a: Csr, arrays: Any, layout: Layout, bands: int, panel: Pointer, first: int, last: int) -> None:
    """Multiply by strips of `b`, 2, 4 or 8 registers wide, each copied to a panel that stays in cache.

    Each item copies its panel anew, so items are not single cells: each strip is cut into `bands` of rows.
    """
    b, bias, out = _matrices(arrays, layout)
    columns = layout.columns
    size = layout.step
    tile = scratch(panel, 2048)
    starts = scratch(panel, _WIDEST_PANEL)
    for item in range(first, last):
        strip = quotient(item, bands)
        band = item - strip * bands
        column = strip * size
        width = minimum(columns - column, size)
        last_row = quotient(a.rows * (band + 1), bands)
        if item == first or band == 0:
            fill(panel, a.columns * size * (width < size), 0)
            copy_matrix(Strided(panel, size, 1), from_cell(b, 0, column), a.columns, width)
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
            copy_matrix(from_cell(out, row, column), Strided(tile, size, 1), rows, width)


@range_kernel
def product_of_csrs(
    a: Csr, b: Csr, bias: Strided, out: Strided, totals: Pointer, first_row: int, last_row: int
) -> None:
    """Multiply two CSR matrices, a row at a time. `totals` has room for one row, in float64."""
    for row in range(first_row, last_row):
        fill(totals, b.columns, 0)
        for entry in range(a.indptr[row], a.indptr[row + 1]):
            inner = a.indices[entry]
            value = a.data[entry]
            for other in range(b.indptr[inner], b.indptr[inner + 1]):
                totals[b.indices[other]] += value * b.data[other]
        line = out.data + row * out.row_stride
        starts = bias.data + row * bias.row_stride
        for column in range(b.columns):
            line[column * out.column_stride] = totals[column] + starts[column * bias.column_stride]


@range_kernel
def scatter_rows(stored: Csr, b: Strided, totals: Pointer, columns: int, parts: int, first: int, last: int) -> None:
    """Multiply by `a`, given its transpose. Each part of those rows adds to its own float64 totals, (m, n)."""
    for part in range(first, last):
        sums = totals + part * stored.columns * columns
        fill(sums, stored.columns * columns, 0)
        for row in range(quotient(stored.rows * part, parts), quotient(stored.rows * (part + 1), parts)):
            factors = b.data + row * b.row_stride
            if columns == 1:
                factor = factors[0]
                for entry in range(stored.indptr[row], stored.indptr[row + 1]):
                    sums[stored.indices[entry]] += stored.data[entry] * factor
                continue
            for entry in range(stored.indptr[row], stored.indptr[row + 1]):
                line = sums + columns * stored.indices[entry]
                value = stored.data[entry]
                for column in range(columns):
                    line[column] += value * factors[column * b.column_stride]


@range_kernel
def add_up_parts(
    totals: Pointer, parts: int, rows: int, columns: int, bias: Strided, out: Strided, first_row: int, last_row: int
) -> None:
    for row in range(first_row, last_row):
        for column in range(columns):
            total = 0.0 + bias.data[row * bias.row_stride + column * bias.column_stride]
            for part in range(parts):
                total += totals[(part * rows + row) * columns + column]
            out.data[row * out.row_stride + column * out.column_stride] = total


@kernel
def renumber(keys: Pointer, count: int, span: int, distinct: Pointer, work: Pointer) -> int:
    return rank(keys, count, span, distinct, work)
