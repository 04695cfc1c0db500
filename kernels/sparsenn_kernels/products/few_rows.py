"""`a @ b + bias` for so few rows that packing `b` would cost more than using it. It is read where it lies."""

from typing import NamedTuple

from ..lang.memory import int_scratch, scratch
from ..lang.values import Pointer
from ..lang.vector import minimum
from ..picked_rows import add_weighted_rows, dot_rows
from ..runtime.launch import range_kernel

DOT_COLUMNS = 16
_LISTED = 256


class FewRows(NamedTuple):
    """The sizes of the product. The rows of `a` and of the result are contiguous."""

    rows: int
    depth: int
    columns: int
    a_stride: int
    b_stride: int  # along its axis that isn't contiguous
    bias_stride: int
    skips: bool
    step: int  # the result's columns in an item of the range. For dots, `DOT_COLUMNS`


@range_kernel
def few_rows_by_sums(
    a: Pointer, b: Pointer, bias: Pointer, out: Pointer, sizes: FewRows, first: int, last: int
) -> None:
    """Compute each row as a weighted sum of the rows of `b`, which are contiguous. The range is of strips."""
    picks = int_scratch(_LISTED)
    values = scratch(a, _LISTED)
    column = first * sizes.step
    stop = minimum(last * sizes.step, sizes.columns)
    for row in range(sizes.rows):
        for at in range(column, stop):
            out[row * sizes.columns + at] = bias[at * sizes.bias_stride]
    for start in range(0, sizes.depth, _LISTED):
        for row in range(sizes.rows):
            count = 0
            for inner in range(start, minimum(start + _LISTED, sizes.depth)):
                value = a[row * sizes.a_stride + inner]
                picks[count] = inner
                values[count] = value
                count += (value != 0) | (not sizes.skips)
            line = out + (row * sizes.columns + column)
            add_weighted_rows(line, values, (b + column, sizes.b_stride), picks, count, stop - column)


@range_kernel
def few_rows_by_dots(
    a: Pointer, b: Pointer, bias: Pointer, out: Pointer, sizes: FewRows, first: int, last: int
) -> None:
    """Compute dots with the columns of `b`, which are contiguous. A few stay in cache while every row meets them."""
    picks = int_scratch(DOT_COLUMNS)
    for column in range(first * DOT_COLUMNS, minimum(last * DOT_COLUMNS, sizes.columns), DOT_COLUMNS):
        count = minimum(sizes.columns - column, DOT_COLUMNS)
        for index in range(count):
            picks[index] = column + index
        for row in range(sizes.rows):
            line = out + (row * sizes.columns + column)
            dot_rows(line, a + row * sizes.a_stride, (b, sizes.b_stride), picks, count, sizes.depth)
            for index in range(count):
                line[index] += bias[(column + index) * sizes.bias_stride]
