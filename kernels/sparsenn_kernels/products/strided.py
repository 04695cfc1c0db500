"""Matrices of any strides, and copies between them."""

from typing import Any, NamedTuple

from ..lang.jit import helper, inlined
from ..lang.memory import lanes_of, load, load_first, load_strided, splat, store, store_first
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import minimum
from ..runs import copy
from ..tiles import load_transposed, transposed


class Strided(NamedTuple):
    data: Any
    row_stride: int  # in elements
    column_stride: int


@inlined
def from_cell(matrix: Strided, row: int, column: int) -> Strided:
    corner = matrix.data + (row * matrix.row_stride + column * matrix.column_stride)
    return Strided(corner, matrix.row_stride, matrix.column_stride)


@inlined
def flipped(matrix: Strided) -> Strided:
    return Strided(matrix.data, matrix.column_stride, matrix.row_stride)


@primitive
def _transpose_square(target: Pointer, target_stride: int, source: Pointer, source_stride: int) -> None:
    for index, values in enumerate(load_transposed(source, source_stride)):
        store(target + index * target_stride, values)


@primitive
def _transpose_corner(
    target: Pointer, target_stride: int, source: Pointer, source_stride: int, rows: Any, columns: Any
) -> None:
    """Transpose part of a square. Spare rows repeat the last, and spare columns are stored first, in its place."""
    lanes = range(lanes_of(source))
    square = transposed([load_first(source + minimum(rows - 1, index) * source_stride, columns) for index in lanes])
    for index in reversed(lanes):
        store_first(target + minimum(columns - 1, index) * target_stride, square[index], rows)


@inlined
def _transpose(target: Pointer, target_stride: int, source: Pointer, stride: int, rows: int, columns: int) -> None:
    """Transpose in squares. The last along an axis overlaps the one before it, if there is one."""
    lanes = lanes_of(source)
    height = minimum(rows, lanes)
    width = minimum(columns, lanes)
    for top in range(0, rows, lanes):
        row = minimum(top, rows - height)
        for left in range(0, columns, lanes):
            column = minimum(left, columns - width)
            to = target + (column * target_stride + row)
            at = source + (row * stride + column)
            if height == lanes and width == lanes:
                _transpose_square(to, target_stride, at, stride)
            else:
                _transpose_corner(to, target_stride, at, stride, height, width)


@inlined
def copy_run(target: Pointer, source: Pointer, count: int) -> None:
    """Copy between arrays that don't overlap. The last vector may overlap the one before it."""
    lanes = lanes_of(source)
    if count < lanes:
        copy(target, source, count)
        return
    for at in range(0, count - lanes, lanes):
        store(target + at, load(source + at))
    store(target + (count - lanes), load(source + (count - lanes)))


@inlined
def _gather_run(target: Pointer, source: Pointer, stride: int, count: int) -> None:
    lanes = lanes_of(source)
    for start in range(0, count, lanes):
        at = minimum(start, count - lanes)
        store(target + at, load_strided(splat(source, 0), source + at * stride, stride, lanes))


@helper
def copy_matrix(target: Strided, source: Strided, rows: int, columns: int) -> None:
    """Copy a matrix between any two layouts, in vectors wherever both have a contiguous axis."""
    if rows <= 0 or columns <= 0:
        return
    if columns == 1 or (rows > 1 and source.row_stride == 1 and source.column_stride != 1):
        target = flipped(target)
        source = flipped(source)
        rows, columns = columns, rows
    if source.column_stride == 1 and target.column_stride == 1:
        if source.row_stride == columns and target.row_stride == columns:
            columns *= rows
            rows = 1
        for row in range(rows):
            copy_run(target.data + row * target.row_stride, source.data + row * source.row_stride, columns)
    elif source.column_stride == 1 and target.row_stride == 1 and 4 * minimum(rows, columns) > lanes_of(source.data):
        _transpose(target.data, target.column_stride, source.data, source.row_stride, rows, columns)
    elif target.column_stride == 1 and columns >= lanes_of(source.data):
        for row in range(rows):
            _gather_run(
                target.data + row * target.row_stride,
                source.data + row * source.row_stride,
                source.column_stride,
                columns,
            )
    else:
        if rows > columns:
            target = flipped(target)
            source = flipped(source)
            rows, columns = columns, rows
        for row in range(rows):
            to = target.data + row * target.row_stride
            at = source.data + row * source.row_stride
            for _ in range(columns):
                to[0] = at[0]
                to = to + target.column_stride
                at = at + source.column_stride
