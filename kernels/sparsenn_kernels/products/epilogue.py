"""The last step of a product, `activation(sums * scale + bias + residual)`, taken while the sums are in cache.

It is a routine for each activation, so a kernel is compiled once for all of them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from ..activations import FORMULAS
from ..lang.jit import helper, inlined
from ..lang.memory import int_scratch, lanes_of, load, load_first, scratch, splat, store, store_first
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import minimum, multiply_add
from ..routines import Routine, call, routine
from ..runtime.launch import range_kernel
from .ahead import Integers
from .panels import Floats
from .strided import Strided, copy_matrix, flipped, from_cell

_PIECE_ROWS, _PIECE_COLUMNS = 16, 128


class Epilogue(NamedTuple):
    """An array that it doesn't have may be any of the same type."""

    routine: int  # the address of the `finishing` routine
    scale: Floats  # these two have a value for each channel
    bias: Floats
    residual: Floats  # laid out as the result is
    has_scale: int
    has_bias: int
    has_residual: int


class Patch(NamedTuple):
    """Rows of sums, and where they go. The cells of a row are contiguous in both."""

    sums: Floats
    pitch: int
    target: Floats
    residual: Floats
    places: Integers  # where each row starts in those two
    rows: int
    columns: int
    channel: int  # the first
    is_channel_a_row: int


@inlined
def _load(source: Pointer, count: int, is_whole: bool) -> Any:
    return load(source) if is_whole else load_first(source, count)


@inlined
def _per_channel(values: Pointer, patch: Patch, row: int, at: int, is_whole: bool) -> Any:
    if patch.is_channel_a_row:
        return splat(values, values[patch.channel + row])
    return _load(values + (patch.channel + at), patch.columns - at, is_whole)


@inlined
def _before_activation(epilogue: Epilogue, patch: Patch, row: int, place: int, at: int, is_whole: bool) -> Any:
    value = _load(patch.sums + (row * patch.pitch + at), patch.columns - at, is_whole)
    if epilogue.has_scale:  # which comes with a bias
        scale = _per_channel(epilogue.scale, patch, row, at, is_whole)
        value = multiply_add(value, scale, _per_channel(epilogue.bias, patch, row, at, is_whole))
    elif epilogue.has_bias:
        value += _per_channel(epilogue.bias, patch, row, at, is_whole)
    if epilogue.has_residual:
        value += _load(patch.residual + (place + at), patch.columns - at, is_whole)
    return value


@cache
def finishing(activation: str | None) -> Routine:
    activate: Callable[[Any], Any] = primitive(lambda x: FORMULAS[activation](x) if activation else x)

    def finish_patch(epilogue: Epilogue, patch: Patch) -> None:
        lanes = lanes_of(patch.sums)
        whole = patch.columns & -lanes
        for row in range(patch.rows):
            place = patch.places[row]
            for at in range(0, whole, lanes):
                store(patch.target + (place + at), activate(_before_activation(epilogue, patch, row, place, at, True)))
            if whole < patch.columns:
                last = activate(_before_activation(epilogue, patch, row, place, whole, False))
                store_first(patch.target + (place + whole), last, patch.columns - whole)

    return routine(finish_patch)


@inlined
def finish(epilogue: Epilogue, patch: Patch) -> None:
    call(epilogue.routine, epilogue, patch)


@helper
def finish_matrix(
    epilogue: Epilogue, target: Strided, residual: Pointer, sums: Strided, rows: int, columns: int, channel: int
) -> None:
    """For matrices of any strides, whose columns are channels. `residual` has the strides of `target`.

    Vectors lie along the target's contiguous axis. What doesn't lie so goes through the stack, a piece at a time.
    """
    is_flipped = target.row_stride == 1 and (target.column_stride != 1 or columns == 1)
    if is_flipped:
        target, sums, rows, columns = flipped(target), flipped(sums), columns, rows
    added, is_direct = Strided(residual, target.row_stride, target.column_stride), target.column_stride == 1
    turned = Strided(scratch(residual, 2048), _PIECE_COLUMNS, 1)
    held, places = Strided(scratch(residual, 2048), _PIECE_COLUMNS, 1), int_scratch(_PIECE_ROWS)
    for row in range(_PIECE_ROWS):
        places[row] = row * (target.row_stride if is_direct else _PIECE_COLUMNS)

    for row in range(0, rows, _PIECE_ROWS):
        for column in range(0, columns, _PIECE_COLUMNS):
            height, width = minimum(rows - row, _PIECE_ROWS), minimum(columns - column, _PIECE_COLUMNS)
            piece = from_cell(sums, row, column)
            if piece.column_stride != 1:
                copy_matrix(turned, piece, height, width)
                piece = turned
            to, plus = from_cell(target, row, column), from_cell(added, row, column)
            if not is_direct:
                copy_matrix(held, plus, height if epilogue.has_residual else 0, width)
                to, plus = held, held
            first = channel + (row if is_flipped else column)
            patch = Patch(piece.data, piece.row_stride, to.data, plus.data, places, height, width, first, is_flipped)
            finish(epilogue, patch)
            if not is_direct:
                copy_matrix(from_cell(target, row, column), held, height, width)


@range_kernel
def finish_cells(
    sums: Pointer, epilogue: Epilogue, target: Pointer, channels: int, inner: int, first: int, last: int
) -> None:
    """The epilogue alone, on contiguous `(outer, channels, inner)`. The range is of rows along the last real axis."""
    place, length = int_scratch(1), channels if inner == 1 else inner
    for row in range(first, last):
        place[0], channel = row * length, 0 if inner == 1 else row % channels
        finish(epilogue, Patch(sums + place[0], 0, target, epilogue.residual, place, 1, length, channel, inner > 1))
