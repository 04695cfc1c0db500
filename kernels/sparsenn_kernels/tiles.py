"""Dense matrix tiles: products that accumulate in registers, and transposes."""

from typing import Any

from .lang.jit import helper, inlined
from .lang.memory import cast, lanes_of, load, load_first, load_like, prefetch, splat, store, store_first
from .lang.staging import primitive
from .lang.values import Pointer, Vector
from .lang.vector import lane_count, minimum, multiply_add, shuffle

Tile = tuple[Vector, ...]  # one vector per row


@primitive
def zero_tile(like: Pointer, rows: int, registers: int) -> Tile:
    return (splat(like, 0, registers),) * rows


@primitive
def add_outer_product(tile: Tile, column: Pointer, stride: int, row: Vector) -> Tile:
    return tuple(multiply_add(column[index * stride], row, sums) for index, sums in enumerate(tile))


@primitive
def store_tile(target: Pointer, stride: int, tile: Tile, accumulate: bool) -> None:
    for index, sums in enumerate(tile):
        row = target + index * stride
        store(row, sums + load_like(sums, row) if accumulate else sums)


@primitive
def _add_first_columns(target: Pointer, stride: int, tile: Tile, count: int) -> None:
    for index, sums in enumerate(tile):
        row = target + index * stride
        store_first(row, sums + load_first(row, count, 0, 2), count)


@inlined
def _multiply_rows(zeros: Tile, c: Any, a: Any, b: Any, row: int, depth: int, width: int, accumulate: bool) -> None:
    (c_data, c_stride), (a_data, a_stride, a_step), (b_data, b_stride) = c, a, b
    panel = lanes_of(b_data, 2)
    for column in range(0, width, panel):
        tile, left, right = zeros, a_data + row * a_stride, b_data + column
        for _ in range(depth):
            tile = add_outer_product(tile, left, a_stride, load(right, 2))
            left, right = left + a_step, right + b_stride
        target = c_data + (row * c_stride + column)
        if not accumulate:
            store_tile(target, c_stride, tile, False)
        elif column + panel <= width:
            store_tile(target, c_stride, tile, True)
        else:
            _add_first_columns(target, c_stride, tile, width - column)


@helper
def _multiply_narrow(
    c: tuple[Pointer, int], a: tuple[Pointer, int, int], b: tuple[Pointer, int], rows: int, depth: int, accumulate: bool
) -> int:
    """`multiply` for one register of columns, eight rows at a time. Returns how many rows that covers.

    Each element of `a` is used only once, so memory sets the pace: as much again is prefetched behind it.
    """
    (c_data, c_stride), (a_data, a_stride, a_step), (b_data, b_stride) = c, a, b
    ahead = a_data + rows * depth
    for row in range(0, rows - 7, 8):
        tile, left, right = zero_tile(c_data, 8, 1), a_data + row * a_stride, b_data
        for _ in range(depth):
            prefetch(ahead)
            tile = add_outer_product(tile, left, a_stride, load(right))
            left, right, ahead = left + a_step, right + b_stride, ahead + 8
        if accumulate:
            store_tile(c_data + row * c_stride, c_stride, tile, True)
        else:
            store_tile(c_data + row * c_stride, c_stride, tile, False)
    return rows & -8


@helper
def multiply(
    c: tuple[Pointer, int],
    a: tuple[Pointer, int, int],
    b: tuple[Pointer, int],
    rows: int,
    depth: int,
    width: int,
    accumulate: bool,
) -> None:
    """c = a @ b, or c += a @ b, for (rows, depth) @ (depth, width). A matrix is (pointer, strides...).

    `a` may have any layout. The rows of `b`, and of `c` unless it accumulates, are padded to two registers.
    Six rows of two registers, with their operands, fill 16 registers.
    """
    row = _multiply_narrow(c, a, b, rows, depth, accumulate) if width == lanes_of(c[0]) else 0
    while rows - row >= 6 and rows - row != 8:  # 4 + 4 keeps the multipliers busier than 6 + 2
        _multiply_rows(zero_tile(c[0], 6, 2), c, a, b, row, depth, width, accumulate)
        row += 6
    while rows - row >= 4:
        _multiply_rows(zero_tile(c[0], 4, 2), c, a, b, row, depth, width, accumulate)
        row += 4
    if rows - row >= 2:
        _multiply_rows(zero_tile(c[0], 2, 2), c, a, b, row, depth, width, accumulate)
        row += 2
    if row < rows:
        _multiply_rows(zero_tile(c[0], 1, 2), c, a, b, row, depth, width, accumulate)


@primitive
def _load_transposed(source: Pointer, stride: int) -> Tile:
    """A square of one register per row. Each stage swaps the off-diagonal blocks of one size."""
    rows = [load(source + index * stride) for index in range(lanes_of(source))]
    lanes = lane_count(rows[0])
    for size in (1 << bit for bit in range(lanes.bit_length() - 1)):
        upper = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
        for top in (index for index in range(lanes) if not index & size):
            first, second = rows[top], rows[top + size]
            rows[top] = shuffle(first, second, upper)
            rows[top + size] = shuffle(first, second, [lane + size for lane in upper])
    return tuple(rows)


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
            square = _load_transposed(data + (row * stride + column), stride)
            if accumulate:
                _store_square(out + (column * out_stride + row), out_stride, square, factor, True)
            else:
                _store_square(out + (column * out_stride + row), out_stride, square, factor, False)
    for row in range(whole_rows if whole_columns == columns else 0, rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            value, at = factor * data[row * stride + column], column * out_stride + row
            out[at] = out[at] + value if accumulate else value


@helper
def pack(target: tuple[Pointer, int], source: tuple[Pointer, int], rows: int, columns: int, scale: float) -> None:
    """target = scale * source, with each row padded with zeros to two registers."""
    (out, out_stride), (data, stride) = target, source
    panel = lanes_of(data, 2)
    whole = columns - columns % panel
    for row in range(rows):
        for column in range(0, whole, panel):
            prefetch(data + ((row + 16) * stride + column))
            store(out + (row * out_stride + column), load(data + (row * stride + column), 2) * scale)
        if whole < columns:
            tail = load_first(data + (row * stride + whole), columns - whole, 0, 2)
            store(out + (row * out_stride + whole), tail * scale)
