"""Products of 16-bit integers: rounding the input's rows, and scaling the integer sums back to floats.

Each row of the input and of the weight is scaled to fit int16, with a Euclidean length of at most `MAX_LENGTH`. By
Cauchy-Schwarz no sum of products, nor any part of one, can then pass 2**31.

Two neighbouring integers share a cell of four bytes, and a row's last cell is its float32 scale. So the engine moves
these cells just as it does floats, and only its microkernel reads them differently (`register_tile.plus_pairs`).
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from ..lang.jit import inlined
from ..lang.math import sqrt
from ..lang.memory import cast, lanes_of, load, load_first, load_strided, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector
from ..lang.vector import first_lanes, max_of, maximum, minimum, multiply_add, reinterpret, select, sum_of
from ..routines import routine
from ..runtime.launch import range_kernel
from .register_tile import Integers

MAX_VALUE = 32767
MAX_LENGTH = 46000  # before rounding, which adds at most sqrt(inputs) / 2
MAX_ROUNDED_LENGTH = 46340  # the square root of 2**31
MAX_INPUTS = 400_000  # so many fit between those two
SCALE_UNIT = 2.0**15  # a stored scale is the value of this integer, so it overflows no sooner than its row would

_ROUNDER = 1.5 * 2.0**23  # adding it rounds a float32 to an integer, and leaves that in the lowest bits
_SMALLEST_STEP = 2.0**-100  # for a row of zeros
Float32s = Annotated[Any, np.float32]


class Rounding(NamedTuple):
    """How the rows lie."""

    inputs: int
    row_step: int  # these two are the source's
    input_step: int
    pitch: int  # the cells of a rounded row: its pairs and its scale, padded to whole cache lines


@inlined
def _load_inputs(row: Pointer, sizes: Rounding, at: int) -> Vector:
    """Load two registers of a row, with zeros past its end."""
    count = sizes.inputs - at
    if sizes.input_step != 1:
        values = load_strided(splat(row, 0, 2), row + at * sizes.input_step, sizes.input_step, count)
        masked: Vector = select(first_lanes(values, minimum(count, lanes_of(row, 2))), values, 0)
        return masked
    return load(row + at, 2) if count >= lanes_of(row, 2) else load_first(row + at, count, 0, 2)


@inlined
def _peak_and_length(row: Pointer, sizes: Rounding, factor: Any) -> tuple[Any, Any]:
    """Return the largest magnitude and the Euclidean length of `row * factor`."""
    peaks = splat(row, 0, 2)
    squares = splat(row, 0, 2)
    for at in range(0, sizes.inputs, lanes_of(row, 2)):
        values = _load_inputs(row, sizes, at) * factor
        peaks = maximum(abs(values), peaks)
        squares = multiply_add(values, values, squares)
    return max_of(peaks), sqrt(sum_of(squares))


@primitive
def _store_rounded(cells: Pointer, at: int, values: Vector, multiplier: Any) -> None:
    """Store `values * multiplier` as int16s from the row's input `at`. Unlike a cast, this is defined for NaN."""
    integers = reinterpret(multiply_add(values, multiplier, _ROUNDER), "i")
    store(Pointer(cells.ir, np.dtype(np.int16)) + at, integers)


@range_kernel
def round_rows(source: Pointer, rounded: Any, sizes: Rounding, first: int, last: int) -> None:
    """Round rows [first, last) of a float32 matrix. One whose length isn't finite gets NaN as its scale."""
    for index in range(first, last):
        row = source + index * sizes.row_step
        factor = cast(row, 1)
        peak, length = _peak_and_length(row, sizes, factor)
        if not 2.0**-40 < peak < 2.0**40:  # the squares may have left float32's range
            factor = cast(row, 2.0**90 if peak < 1 else 2.0**-84)
            peak, length = _peak_and_length(row, sizes, factor)

        step = maximum(peak / cast(row, MAX_VALUE), length / cast(row, MAX_LENGTH))  # what the integer 1 stands for
        step = maximum(cast(row, _SMALLEST_STEP), step)
        multiplier = cast(row, 1) / step
        scale = step * cast(row, SCALE_UNIT) / factor
        scale += scale - scale  # `inf` becomes NaN, which no activation can turn into a number

        cells = rounded + index * sizes.pitch
        for at in range(0, sizes.inputs, lanes_of(row, 2)):
            _store_rounded(cells, at, _load_inputs(row, sizes, at) * factor, multiplier)
        cells[(sizes.inputs + 1) >> 1] = scale


@primitive
def _load_integers(sums: Pointer) -> Vector:
    return as_vector(reinterpret(load(sums), "i"), sums.dtype, None)


@routine
def scale_sums(
    sums: Float32s, pitch: int, rows: int, columns: int, row_scales: Float32s, starts: Integers, column_scales: Float32s
) -> None:
    """Turn a register tile's int32 sums into floats, in place. Row `i` has its scale at `row_scales[starts[i]]`."""
    for row in range(rows):
        row_scale = row_scales[starts[row]]
        for column in range(0, columns, lanes_of(sums)):
            at = sums + (row * pitch + column)
            # In this order, only a result that is out of range overflows or underflows.
            store(at, _load_integers(at) * SCALE_UNIT**-2 * row_scale * load(column_scales + column))
