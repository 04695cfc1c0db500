"""The small steps between a frozen model's products."""

from typing import Any, NamedTuple

from .lang.math import sqrt
from .lang.values import Pointer
from .lang.vector import minimum, quotient
from .products.strided import Strided, copy_matrix, from_cell
from .runtime.launch import range_kernel
from .sampling import estimated_nonzeros

ROWS_AT_ONCE = 16


class Norm(NamedTuple):
    """`(sum + bias - mean) / sqrt(variance + eps) * scale + shift`, with a value of each for each channel."""

    bias: Any
    mean: Any
    variance: Any
    scale: Any
    shift: Any
    eps: float


@range_kernel
def fold_norm(norm: Norm, scale: Pointer, bias: Pointer, first: int, last: int) -> None:
    """As an epilogue's scale and bias. It runs on every call, so a write to one of the arrays takes effect."""
    for channel in range(first, last):
        factor = norm.scale[channel] / sqrt(norm.variance[channel] + norm.eps)
        scale[channel], bias[channel] = factor, (norm.bias[channel] - norm.mean[channel]) * factor + norm.shift[channel]


@range_kernel
def judge_zeros(x: Pointer, size: int, most_nonzeros: int, is_sparse: Pointer, first: int, last: int) -> None:
    is_sparse[0] = estimated_nonzeros(x, size) <= most_nonzeros


@range_kernel
def copy_strided(
    target: Strided, source: Strided, rows: int, columns: int, outer: Pointer, axes: int, first: int, last: int
) -> None:
    """`outer` has the size and the two steps of each further axis. The range is of (those axes, bands of rows)."""
    bands = quotient(rows + ROWS_AT_ONCE - 1, ROWS_AT_ONCE)
    for number in range(first, last):
        rest = quotient(number, bands)
        row = (number - rest * bands) * ROWS_AT_ONCE
        to, origin = from_cell(target, row, 0).data, from_cell(source, row, 0).data
        for axis in range(0, 3 * axes, 3):
            index, rest = rest - quotient(rest, outer[axis]) * outer[axis], quotient(rest, outer[axis])
            to, origin = to + index * outer[axis + 1], origin + index * outer[axis + 2]
        copy_matrix(
            Strided(to, target.row_stride, target.column_stride),
            Strided(origin, source.row_stride, source.column_stride),
            minimum(rows - row, ROWS_AT_ONCE),
            columns,
        )
