"""Copies a strided array of floats into a contiguous one, converting its type on the way."""

from typing import Any, NamedTuple

from .drivers.row import Row
from .lang.jit import inlined
from .lang.memory import prefetch, scratch
from .lang.staging import primitive
from .lang.values import Pointer
from .lang.vector import minimum, quotient
from .runtime.launch import range_kernel
from .tiles import transpose

SQUARE = 48  # the side of a tile that is transposed; in float64 it fills half of a first-level cache
_SQUARE_CELLS = SQUARE * SQUARE
_ROWS_AHEAD = 8


class Tiling(NamedTuple):
    """The source as planes of rows, whose own elements are adjacent. An item is a tile. Strides count elements."""

    planes: Any  # int64 (axes, 3), innermost first: the size, source stride and target stride of each other axis
    axes: int
    rows: int
    columns: int
    source_stride: int  # between rows
    target_stride: int  # between rows, or if the plane is transposed between columns
    height: int  # of a tile
    width: int


@inlined
def _tile(tiling: Tiling, item: int) -> tuple[int, int, int, int, int, int]:
    """Where the tile starts in the source and its plane in the target, its top and left, and its rows and columns."""
    across = quotient(tiling.columns + tiling.width - 1, tiling.width)
    down = quotient(tiling.rows + tiling.height - 1, tiling.height)
    band = quotient(item, across)
    plane = quotient(band, down)
    top, left = (band - plane * down) * tiling.height, (item - band * across) * tiling.width
    source, target = top * tiling.source_stride + left, 0
    for axis in range(tiling.axes):
        outer = quotient(plane, tiling.planes[3 * axis])
        index = plane - outer * tiling.planes[3 * axis]
        source += index * tiling.planes[3 * axis + 1]
        target += index * tiling.planes[3 * axis + 2]
        plane = outer
    rows, columns = minimum(tiling.rows - top, tiling.height), minimum(tiling.columns - left, tiling.width)
    return source, target, top, left, rows, columns


@primitive
def _convert_run(target: Pointer, source: Pointer, count: Any, ahead: Any) -> None:
    Row(target, 0, 0, count, ahead).write(target, lambda x: x, source, prefetches=True)


@range_kernel
def copy_rows(target: Pointer, source: Pointer, tiling: Tiling, first: int, last: int) -> None:
    ahead = 512 if tiling.height == 1 else tiling.source_stride
    for item in range(first, last):
        start, plane, top, left, rows, columns = _tile(tiling, item)
        for row in range(rows):
            line = target + (plane + (top + row) * tiling.target_stride + left)
            _convert_run(line, source + (start + row * tiling.source_stride), columns, ahead)


@range_kernel
def copy_transposed(target: Pointer, source: Pointer, tiling: Tiling, first: int, last: int) -> None:
    """`target` is float32 or float64. A tile is gathered first, since rows far apart evict each other from cache."""
    square, stride = scratch(target, _SQUARE_CELLS), tiling.source_stride
    for item in range(first, last):
        start, plane, top, left, rows, columns = _tile(tiling, item)
        for row in range(rows):
            line = source + (start + row * stride)
            prefetch(line + (_ROWS_AHEAD * stride + columns - 1))
            _convert_run(square + row * SQUARE, line, columns, _ROWS_AHEAD * stride)
        corner = target + (plane + left * tiling.target_stride + top)
        transpose((corner, tiling.target_stride), (square, SQUARE), rows, columns, 1.0, False)
