"""Symmetric, per-row quantisation to int16, with int32 sums: quantising the input's rows, and dequantising the sums.

Each row of the input and of the weight is divided by its `quantum`, so that it fits int16 with a Euclidean norm of at
most `MAX_NORM`. By Cauchy-Schwarz no sum of products, nor any part of one, can then pass 2**31.

A quantised row is cells of four bytes, `[q0 q1] [q2 q3] ... [scale]`, where `x[i] ≈ q[i] * scale / SCALE_UNIT`. The
engine moves these cells as it does floats, and only its microkernel reads them otherwise (`register_tile.plus_pairs`).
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
MAX_NORM = 46000  # before rounding, which adds at most sqrt(inputs) / 2
MAX_ROUNDED_NORM = 46340  # the square root of 2**31
MAX_INPUTS = 400_000  # sqrt(MAX_INPUTS) / 2 < MAX_ROUNDED_NORM - MAX_NORM
SCALE_UNIT = 2.0**15  # a row stores quantum * SCALE_UNIT, near its largest value, as a tiny quantum would underflow

_ROUNDER = 1.5 * 2.0**23  # adding it rounds a float32 to an integer, and leaves that in the lowest bits
_ZEROS_QUANTUM = 2.0**-100  # for a row of zeros
# A row's squares sum safely in float32 if its peak is within this factor of 1. Other rows are first multiplied by a
# power of two, which brings any peak from 2**-149 to 2**128 between 2**-59 and 2**50.
_SAFE_PEAK = 2.0**40
_TINY_PRESCALE = 2.0**90
_HUGE_PRESCALE = 2.0**-84
Float32s = Annotated[Any, np.float32]


class RowLayout(NamedTuple):
    """How the rows lie in the source, and once quantised."""

    inputs: int
    row_stride: int  # these two are the source's
    input_stride: int
    pitch: int  # the cells of a quantised row: its pairs and its scale, padded to whole cache lines


@inlined
def _load_inputs(row: Pointer, layout: RowLayout, at: int) -> Vector:
    """Load two registers of a row, with zeros past its end."""
    count = layout.inputs - at
    if layout.input_stride != 1:
        values = load_strided(splat(row, 0, 2), row + at * layout.input_stride, layout.input_stride, count)
        masked: Vector = select(first_lanes(values, minimum(count, lanes_of(row, 2))), values, 0)
        return masked
    return load(row + at, 2) if count >= lanes_of(row, 2) else load_first(row + at, count, 0, 2)


@inlined
def _peak_and_norm(row: Pointer, layout: RowLayout, prescale: Any) -> tuple[Any, Any]:
    """Return the largest magnitude and the Euclidean norm of `row * prescale`. Only the norm keeps a NaN."""
    peaks = splat(row, 0, 2)
    squares = splat(row, 0, 2)
    for at in range(0, layout.inputs, lanes_of(row, 2)):
        values = _load_inputs(row, layout, at) * prescale
        peaks = maximum(abs(values), peaks)
        squares = multiply_add(values, values, squares)
    return max_of(peaks), sqrt(sum_of(squares))


@primitive
def _store_rounded(cells: Pointer, at: int, values: Vector, multiplier: Any) -> None:
    """Store `values * multiplier` as int16s from the row's input `at`. Unlike a cast, this is defined for NaN."""
    integers = reinterpret(multiply_add(values, multiplier, _ROUNDER), "i")
    store(Pointer(cells.ir, np.dtype(np.int16)) + at, integers)  # which keeps each lane's low 16 bits


@range_kernel
def quantise_rows(source: Pointer, quantised: Any, layout: RowLayout, first: int, last: int) -> None:
    """Quantise rows [first, last) of a float32 matrix. A scale that isn't finite is stored as NaN."""
    pairs = (layout.inputs + 1) >> 1
    for index in range(first, last):
        row = source + index * layout.row_stride
        prescale = cast(row, 1)
        peak, norm = _peak_and_norm(row, layout, prescale)
        if not 1 / _SAFE_PEAK < peak < _SAFE_PEAK:
            prescale = cast(row, _TINY_PRESCALE if peak < 1 else _HUGE_PRESCALE)
            peak, norm = _peak_and_norm(row, layout, prescale)

        # `maximum` passes on a NaN only from its second argument, so the order matters on both lines.
        quantum = maximum(peak / cast(row, MAX_VALUE), norm / cast(row, MAX_NORM))
        quantum = maximum(cast(row, _ZEROS_QUANTUM), quantum)
        inverse = cast(row, 1) / quantum
        scale = quantum * cast(row, SCALE_UNIT) / prescale
        scale += scale - scale  # adds 0, but turns `inf` to NaN, which no activation can make a number

        cells = quantised + index * layout.pitch
        for at in range(0, layout.inputs, lanes_of(row, 2)):
            _store_rounded(cells, at, _load_inputs(row, layout, at) * prescale, inverse)
        cells[pairs] = scale


@primitive
def _load_integers(sums: Pointer) -> Vector:
    return as_vector(reinterpret(load(sums), "i"), sums.dtype, None)


@routine
def dequantise_sums(
    sums: Float32s, pitch: int, rows: int, columns: int, row_scales: Float32s, starts: Integers, column_scales: Float32s
) -> None:
    """Turn a register tile's int32 sums into floats, in place. Row `i` has its scale at `row_scales[starts[i]]`."""
    for row in range(rows):
        row_scale = row_scales[starts[row]]
        for column in range(0, columns, lanes_of(sums)):
            at = sums + (row * pitch + column)
            fraction = _load_integers(at) * (0.5 * SCALE_UNIT**-2)  # at most 1, so the row's scale can't overflow it
            store(at, fraction * row_scale * (load(column_scales + column) * 2))
