"""Softmax along contiguous rows, dense or CSR. Unlike the row driver's, it keeps each exponential to use again."""

from typing import Any

from ..csr import Csr
from ..drivers.row import Row
from ..exp import exp
from ..lang.jit import helper, inlined
from ..lang.memory import (
    cast,
    finish_streams,
    lanes_of,
    load,
    load_first,
    lowest,
    prefetch,
    scratch,
    splat,
    store,
    store_first,
)
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import max_of, maximum, minimum, sum_of
from ..runs import fill, store_upto, stream_copy
from ..runtime.launch import range_kernel
from .along import backward_formula
from .formulas import normalized, reciprocal_or_zero, shift_for

LONGEST_HELD = 2048  # a row that is streamed out is first made on the stack
_RUN = 4096  # a long row is summed in runs of this many, which are added in float64
# Each step on a short row waits for the one before. So short rows go in batches, a step at a time.
_SHORT, _BATCH, _BATCH_CELLS = 128, 16, 2048


@inlined
def _prefetch_run(start: Pointer, count: int) -> None:
    for index in range(0, count, lanes_of(start, 2)):
        prefetch(start + index)


@inlined
def _forward_row(x: Pointer, y: Pointer, count: int, zeros: int) -> Any:
    """Softmax of `count` values and `zeros` unstored zeros. Returns the weight of each such zero."""
    lanes, wide = lanes_of(x), lanes_of(x, 4)
    whole, bulk = count & -lanes, count & -wide
    tail = load_first(x + whole, count - whole, lowest(x))
    peaks, wide_peaks = maximum(tail, splat(x, 0 if zeros else lowest(x))), splat(x, lowest(x), 4)
    for index in range(0, bulk, wide):
        wide_peaks = maximum(load(x + index, 4), wide_peaks)
    for index in range(bulk, whole, lanes):
        peaks = maximum(load(x + index), peaks)
    shift = shift_for(maximum(max_of(wide_peaks), max_of(peaks)))

    sums = tail = exp(tail - shift)
    for index in range(bulk, whole, lanes):
        weights = exp(load(x + index) - shift)
        store(y + index, weights)
        sums += weights
    background = exp(cast(x, 0) - shift) if zeros else cast(x, 0)
    wide_total = background * float(zeros) + sum_of(sums)
    for start in range(0, bulk, _RUN):
        wide_sums = splat(x, 0, 4)
        for index in range(start, minimum(start + _RUN, bulk), wide):
            _prefetch_run(x + (index + count), wide)  # the next row arrives while this one is busy
            _prefetch_run(y + (index + minimum(count, _RUN)), wide)
            wide_weights = exp(load(x + index, 4) - shift)
            store(y + index, wide_weights)
            wide_sums += wide_weights
        wide_total += sum_of(wide_sums)

    total = cast(x, wide_total)
    inverse = reciprocal_or_zero(total)
    for index in range(0, bulk, wide):
        store(y + index, normalized(y, load(y + index, 4), total, inverse))
    for index in range(bulk, whole, lanes):
        store(y + index, normalized(y, load(y + index), total, inverse))
    if whole < count:
        store_first(y + whole, normalized(y, tail, total, inverse), count - whole)
    return normalized(y, background, total, inverse)


@primitive
def _backward_row(dy: Pointer, y: Pointer, dx: Pointer, start: Any, count: Any) -> None:
    backward_formula(Row(dx, start, 0, count, count), dx, dy, y)


@helper
def _forward_batch(x: Pointer, y: Pointer, rows: int, length: int) -> None:
    lanes = lanes_of(x)
    last, tile, stats = (length - 1) & -lanes, scratch(x, _BATCH_CELLS), scratch(x, _BATCH)
    pitch = last + lanes
    for row in range(rows):
        peaks = load_first(x + (row * length + last), length - last, lowest(x))
        store(tile + (row * pitch + last), peaks)
        for at in range(0, last, lanes):
            peaks = maximum(load(x + (row * length + at)), peaks)
        stats[row] = shift_for(max_of(peaks))
    for row in range(rows):
        line, shift = tile + row * pitch, stats[row]
        for at in range(0, last, lanes):
            store(line + at, load(x + (row * length + at)) - shift)
        store(line + last, load(line + last) - shift)
    wide = lanes_of(x, 4)
    fill(tile + rows * pitch, -(rows * pitch) & (wide - 1), 0)
    for at in range(0, rows * pitch, wide):
        if at < rows * length:
            _prefetch_run(x + (rows * length + at), wide)  # the next batch arrives while this one is busy
            _prefetch_run(y + at, wide)
        store(tile + at, exp(load(tile + at, 4)))
    for row in range(rows):
        sums = load(tile + row * pitch)
        for at in range(lanes, pitch, lanes):
            sums += load(tile + (row * pitch + at))
        stats[row] = sum_of(sums)
    for row in range(rows):  # a row's last vector spills into the next rows, which are written after it
        total, inverse = stats[row], reciprocal_or_zero(stats[row])
        line, target = tile + row * pitch, y + row * length
        for at in range(0, last, lanes):
            store(target + at, normalized(y, load(line + at), total, inverse))
        store_upto(target + last, normalized(y, load(line + last), total, inverse), (rows - row) * length - last)


@range_kernel
def softmax_dense_forward(x: Pointer, y: Pointer, length: int, streams: bool, first: int, last: int) -> None:
    """Only rows of up to `LONGEST_HELD` may be streamed."""
    if length <= _SHORT:
        for row in range(first, last, _BATCH):
            _forward_batch(x + row * length, y + row * length, minimum(last - row, _BATCH), length)
        return
    held = scratch(x, LONGEST_HELD)
    for row in range(first, last):
        line = y + row * length
        _forward_row(x + row * length, held if streams else line, length, 0)
        if streams:
            stream_copy(line, held, length)
    if streams:
        finish_streams()


@range_kernel
def softmax_csr_forward(
    indptr: Pointer, x: Pointer, y: Pointer, backgrounds: Pointer, length: int, first: int, last: int
) -> None:
    """Weights for the entries, and for each row the weight of an unstored zero.

    Rows are `length` long, or end with their entries if `length` is 0.
    """
    for row in range(first, last):
        start, count = indptr[row], indptr[row + 1] - indptr[row]
        if count or length:
            backgrounds[row] = _forward_row(x + start, y + start, count, maximum(length - count, 0))


@range_kernel
def softmax_csr_backward(indptr: Pointer, dy: Pointer, y: Pointer, dx: Pointer, first: int, last: int) -> None:
    for row in range(first, last):
        start, count = indptr[row], indptr[row + 1] - indptr[row]
        if count:
            _backward_row(dy, y, dx, start, count)


@range_kernel
def softmax_csr_spread(x: Csr, y: Pointer, weights: Pointer, top: int, first: int, last: int) -> None:
    """Softmax of whole rows into dense ones. Row 0 of `y` is row `top`, and `weights` has room for any row's."""
    for row in range(top + first, top + last):
        line, start, count = y + (row - top) * x.columns, x.indptr[row], x.indptr[row + 1] - x.indptr[row]
        fill(line, x.columns, _forward_row(x.data + start, weights, count, x.columns - count))
        for entry in range(count):
            line[x.indices[start + entry]] = weights[entry]
