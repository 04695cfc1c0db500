"""Dense matrix tiles: transposes."""

from typing import Any

from .lang.jit import helper
from .lang.memory import cast, lanes_of, load, splat, store
from .lang.staging import primitive
from .lang.values import Pointer, Vector
from .lang.vector import lane_count, minimum, multiply_add, shuffle

Tile = tuple[Vector, ...]  # one vector per row


@primitive
def zero_tile(like: Pointer, rows: int, registers: int) -> Tile:
    return (splat(like, 0, registers),) * rows


def transposed(rows: list[Vector]) -> Tile:
    """A square of one register per row. Each stage swaps the off-diagonal blocks of one size."""
    lanes = lane_count(rows[0])
    for size in (1 << bit for bit in range(lanes.bit_length() - 1)):
        upper = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        for top in (index for index in range(lanes) if not index & size):
            first, second = rows[top], rows[top + size]
            rows[top] = shuffle(first, second, upper)
            rows[top + size] = shuffle(first, second, [lane + size for lane in upper])
    return tuple(rows)


@primitive
def load_transposed(source: Pointer, stride: int) -> Tile:
    return transposed([load(source + index * stride) for index in range(lanes_of(source))])


@primitive
def _store_square(target: Pointer, stride: int, square: Tile, scale: Any, accumulate: bool) -> None:
    for index, values in enumerate(square):
        row = target + index * stride
        store(row, multiply_add(values, scale, load(row)) if accumulate else values * scale)


@helper
def transpose(
    target: tuple[Pointer, int], source: tuple[Pointer, int], rows: int, columns: int, scale: float, accumulate: bool
) -> None:
    """target = scale * source.T, or target += that, for a (rows, columns) source."""
    (out, out_stride), (data, stride) = target, source
    lanes, factor = lanes_of(data), cast(data, scale)
    # Unless it accumulates, the last square along an axis can overlap the one before.
    whole_rows = rows - rows % lanes if accumulate or rows < lanes else rows
    whole_columns = columns - columns % lanes if accumulate or columns < lanes else columns
    for top in range(0, whole_rows, lanes):
        for left in range(0, whole_columns, lanes):
            row, column = minimum(top, rows - lanes), minimum(left, columns - lanes)
            square = load_transposed(data + (row * stride + column), stride)
            if accumulate:
                _store_square(out + (column * out_stride + row), out_stride, square, factor, True)
            else:
                _store_square(out + (column * out_stride + row), out_stride, square, factor, False)
    for row in range(whole_rows if whole_columns == columns else 0, rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            value, at = factor * data[row * stride + column], column * out_stride + row
            out[at] = out[at] + value if accumulate else value
