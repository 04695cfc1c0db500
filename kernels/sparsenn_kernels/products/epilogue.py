"""The last step of a product, `activation(sums * scale + bias + residual)`, taken while the sums are in cache.

It is a routine for each activation, so a kernel is compiled once for all of them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from ..activations import FORMULAS
from ..lang.jit import helper, inlined
from ..lang.loops import fold, repeat
from ..lang.memory import int_scratch, lanes_of, load, load_first, scratch, splat, store, store_first
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import minimum, multiply_add, select
from ..routines import Routine, call, routine
from ..runtime.launch import range_kernel
from ..targets import tuning
from .register_tile import Floats, Integers
from .strided import Strided, copy_matrix, flipped, from_cell

_PIECE_ROWS = 16
_PIECE_COLUMNS = 128


class Epilogue(NamedTuple):
    """The arguments of the last step. An array whose flag is off is never read, and may be any of the same type."""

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
    is_channel_a_row: int  # whether channels lie along the rows, as in a channels-first target


def _finish_columns(
    activation: str | None, epilogue: Epilogue, patch: Patch, at: Any, registers: int, count: Any
) -> None:
    """Emit the epilogue for some columns of every row: whole registers from `at`, or with a `count`, so many cells."""

    def read(source: Pointer) -> Any:
        return load(source, registers) if count is None else load_first(source, count)

    def value_if(condition: Any, value: Callable[[], Any], otherwise: Any) -> Any:
        return fold(condition != 0, [otherwise], lambda *unused: [value()])[0]

    scale = splat(patch.sums, 1, registers)
    bias = splat(patch.sums, -0.0, registers)
    by_column = patch.is_channel_a_row == 0
    scale = value_if(
        select(by_column, epilogue.has_scale, 0), lambda: read(epilogue.scale + (patch.channel + at)), scale
    )
    bias = value_if(select(by_column, epilogue.has_bias, 0), lambda: read(epilogue.bias + (patch.channel + at)), bias)

    def finish_row(row: Any) -> None:
        sums = read(patch.sums + (row * patch.pitch + at))
        place = patch.places[row] + at

        def with_rows_own() -> Any:
            scaled = value_if(epilogue.has_scale, lambda: sums * epilogue.scale[patch.channel + row], sums)
            return value_if(epilogue.has_bias, lambda: scaled + epilogue.bias[patch.channel + row], scaled)

        value = multiply_add(value_if(patch.is_channel_a_row, with_rows_own, sums), scale, bias)
        value = value_if(epilogue.has_residual, lambda: value + read(patch.residual + place), value)
        value = FORMULAS[activation](value) if activation else value
        if count is None:
            store(patch.target + place, value)
        else:
            store_first(patch.target + place, value, count)

    repeat(patch.rows, finish_row)


@cache
def finishing(activation: str | None) -> Routine:
    """Return the routine that runs the epilogue with this activation on a `Patch`."""
    wide = tuning().tile_registers

    @primitive
    def finish_columns(epilogue: Epilogue, patch: Patch, at: int, registers: int, *count: int) -> None:
        _finish_columns(activation, epilogue, patch, at, registers, count[0] if count else None)

    def finish_patch(epilogue: Epilogue, patch: Patch) -> None:
        at = 0
        lanes = lanes_of(patch.sums)
        while at + wide * lanes <= patch.columns:
            finish_columns(epilogue, patch, at, wide)
            at += wide * lanes
        while at + lanes <= patch.columns:
            finish_columns(epilogue, patch, at, 1)
            at += lanes
        if at < patch.columns:
            finish_columns(epilogue, patch, at, 1, patch.columns - at)

    return routine(finish_patch)


@inlined
def finish(epilogue: Epilogue, patch: Patch) -> None:
    call(epilogue.routine, epilogue, patch)


@helper
def finish_matrix(
    epilogue: Epilogue, target: Strided, residual: Pointer, sums: Strided, rows: int, columns: int, channel: int
) -> None:
    """Run the epilogue on matrices of any strides, whose columns are channels.

    `residual` has the strides of `target`. Vectors lie along the target's contiguous axis.
    What doesn't lie so goes through the stack, a piece at a time.
    """
    is_flipped = target.row_stride == 1 and (target.column_stride != 1 or columns == 1)
    if is_flipped:
        target = flipped(target)
        sums = flipped(sums)
        rows, columns = columns, rows
    added = Strided(residual, target.row_stride, target.column_stride)
    is_direct = target.column_stride == 1
    turned = Strided(scratch(residual, 2048), _PIECE_COLUMNS, 1)
    held = Strided(scratch(residual, 2048), _PIECE_COLUMNS, 1)
    places = int_scratch(_PIECE_ROWS)
    for row in range(_PIECE_ROWS):
        places[row] = row * (target.row_stride if is_direct else _PIECE_COLUMNS)

    for row in range(0, rows, _PIECE_ROWS):
        for column in range(0, columns, _PIECE_COLUMNS):
            height = minimum(rows - row, _PIECE_ROWS)
            width = minimum(columns - column, _PIECE_COLUMNS)
            piece = from_cell(sums, row, column)
            if piece.column_stride != 1:
                copy_matrix(turned, piece, height, width)
                piece = turned
            to = from_cell(target, row, column)
            plus = from_cell(added, row, column)
            if not is_direct:
                copy_matrix(held, plus, height if epilogue.has_residual else 0, width)
                to = held
                plus = held
            first = channel + (row if is_flipped else column)
            patch = Patch(piece.data, piece.row_stride, to.data, plus.data, places, height, width, first, is_flipped)
            finish(epilogue, patch)
            if not is_direct:
                copy_matrix(from_cell(target, row, column), held, height, width)


@range_kernel
def finish_cells(
    sums: Pointer, epilogue: Epilogue, target: Pointer, channels: int, inner: int, first: int, last: int
) -> None:
    """Run the epilogue alone on contiguous `(outer, channels, inner)`. The range is of rows along the last axis."""
    place = int_scratch(1)
    length = channels if inner == 1 else inner
    for row in range(first, last):
        place[0] = row * length
        channel = 0 if inner == 1 else row % channels
        finish(epilogue, Patch(sums + place[0], 0, target, epilogue.residual, place, 1, length, channel, inner > 1))
