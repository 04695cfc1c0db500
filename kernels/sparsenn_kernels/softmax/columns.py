"""Softmax over the middle axis of (slabs, length, inner), with the inner axis across the lanes.

A slab is cut into strips of columns. If it is narrow, several of its rows side by side make one row of a
strip, so that the lanes are full, and the columns that belong together are combined afterwards.
"""

import math
from typing import Any, NamedTuple

from ..drivers.row import Row, Shared
from ..exp import exp
from ..lang.jit import helper, inlined
from ..lang.memory import finish_streams, lanes_of, load, load_first, lowest, prefetch, scratch, store, store_first
from ..lang.staging import primitive
from ..lang.target import vector_bytes
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, multiply_add, quotient, select
from ..runs import fill
from ..runtime.launch import range_kernel
from .formulas import gradient, normalized, reciprocal_or_zero, shift_for, taking_part

_WIDEST = 1024
_RUN = 128  # rows are summed in runs of this many, so that a long axis loses no accuracy


class Strips(NamedTuple):
    length: int
    inner: int
    width: int  # of a strip
    per_slab: int


def choose_strips(length: int, inner: int, itemsize: int) -> Strips:
    lanes = 2 * vector_bytes() // itemsize
    if inner % lanes and inner * lanes <= _WIDEST and length >= 2 * lanes:
        return Strips(length, inner, inner * lanes // math.gcd(inner, lanes), 1)
    width = min(inner, _WIDEST if length <= 64 else _WIDEST // 2)
    return Strips(length, inner, width, -(-inner // width))


class _Strip(NamedTuple):
    start: int
    cells: int  # from `start` to the end of its slab
    stride: int
    width: int
    period: int  # columns this far apart belong together


@inlined
def _numbered_strip(strips: Strips, number: int) -> _Strip:
    slab, cells = quotient(number, strips.per_slab), strips.length * strips.inner
    if strips.width > strips.inner:
        return _Strip(slab * cells, cells, strips.width, strips.width, strips.inner)
    column = (number - slab * strips.per_slab) * strips.width
    width = minimum(strips.inner - column, strips.width)
    return _Strip(slab * cells + column, cells - column, strips.inner, width, width)


@inlined
def _get(source: Pointer, count: int, rest: Any) -> Any:
    return load(source, 2) if count >= lanes_of(source, 2) else load_first(source, count, rest, 2)


@inlined
def _put(target: Pointer, value: Any, count: int) -> None:
    if count >= lanes_of(target, 2):
        store(target, value)
    else:
        store_first(target, value, count)


@inlined
def _clear(values: Pointer, strip: _Strip, value: Any) -> None:
    fill(values, (strip.width + lanes_of(values, 2) - 1) & -lanes_of(values, 2), value)


@helper
def _combine_columns(values: Pointer, strip: _Strip, by_maximum: bool) -> None:
    for column in range(strip.width - 1, strip.period - 1, -1):
        other = values[column - strip.period]
        values[column - strip.period] = maximum(values[column], other) if by_maximum else values[column] + other
    for column in range(strip.period, strip.width):
        values[column] = values[column - strip.period]


@helper
def _end_run(totals: Pointer, sums: Pointer, strip: _Strip) -> None:
    """What a total rounds away starts the next run, as in Kahan's summation."""
    for column in range(0, strip.width, lanes_of(sums, 2)):
        before, run = load(totals + column, 2), load(sums + column, 2)
        after = before + run
        lost = run - (after - before)
        store(totals + column, after)
        store(sums + column, select(abs(lost) < math.inf, lost, 0))


@helper
def _forward_strip(x: Pointer, y: Pointer, strip: _Strip) -> None:
    lanes, stride = lanes_of(x, 2), strip.stride
    shifts, sums, totals = scratch(x, _WIDEST), scratch(x, _WIDEST), scratch(x, _WIDEST)
    _clear(shifts, strip, lowest(x))
    _clear(sums, strip, 0.0)
    _clear(totals, strip, 0.0)
    for row in range(0, strip.cells, stride):
        width = minimum(strip.cells - row, strip.width)
        for at in range(0, width, lanes):
            prefetch(x + (row + at + stride))
            store(shifts + at, maximum(_get(x + (row + at), width - at, lowest(x)), load(shifts + at, 2)))
    _combine_columns(shifts, strip, True)
    for at in range(0, strip.width, lanes):
        store(shifts + at, shift_for(load(shifts + at, 2)))
    for run in range(0, strip.cells, _RUN * stride):
        for row in range(run, minimum(run + _RUN * stride, strip.cells), stride):
            width = minimum(strip.cells - row, strip.width)
            for at in range(0, width, lanes):
                prefetch(x + (row + at + stride))
                prefetch(y + (row + at + stride))
                weights = exp(_get(x + (row + at), width - at, lowest(x)) - load(shifts + at, 2))
                _put(y + (row + at), weights, width - at)
                store(sums + at, load(sums + at, 2) + weights)
        _end_run(totals, sums, strip)
    _combine_columns(totals, strip, False)
    inverses = sums
    for at in range(0, strip.width, lanes):
        store(inverses + at, reciprocal_or_zero(load(totals + at, 2)))
    for row in range(0, strip.cells, stride):
        width = minimum(strip.cells - row, strip.width)
        for at in range(0, width, lanes):
            prefetch(y + (row + at + stride))
            weights = _get(y + (row + at), width - at, 0.0)
            _put(y + (row + at), normalized(y, weights, load(totals + at, 2), load(inverses + at, 2)), width - at)


@primitive
def _write_gradients(dy: Pointer, y: Pointer, dx: Pointer, dots: Pointer, strip: Any, row: Any, streams: Any) -> None:
    """Rows a power of two apart evict each other, so the next one is fetched again."""
    line = Row(dx, row, 0, minimum(strip.cells - row, strip.width), strip.stride, streams)
    line.write(dx, gradient, dy, y, Shared(dots), prefetches=True)


@helper
def _backward_strip(dy: Pointer, y: Pointer, dx: Pointer, strip: _Strip, streams: bool) -> None:
    lanes, stride = lanes_of(y, 2), strip.stride
    sums, dots = scratch(y, _WIDEST), scratch(y, _WIDEST)
    _clear(sums, strip, 0.0)
    _clear(dots, strip, 0.0)
    for run in range(0, strip.cells, _RUN * stride):
        for row in range(run, minimum(run + _RUN * stride, strip.cells), stride):
            width = minimum(strip.cells - row, strip.width)
            for at in range(0, width, lanes):
                prefetch(y + (row + at + stride))
                prefetch(dy + (row + at + stride))
                weights, slopes = _get(y + (row + at), width - at, 0.0), _get(dy + (row + at), width - at, 0.0)
                store(sums + at, multiply_add(weights, taking_part(slopes, weights), load(sums + at, 2)))
        _end_run(dots, sums, strip)
    _combine_columns(dots, strip, False)
    for row in range(0, strip.cells, stride):
        if not streams:
            for at in range(0, strip.width, lanes):
                prefetch(dx + (row + at + stride))
        _write_gradients(dy, y, dx, dots, strip, row, streams)


@range_kernel
def softmax_inner_forward(x: Pointer, y: Pointer, strips: Strips, first: int, last: int) -> None:
    """Strips are numbered across slabs."""
    for number in range(first, last):
        strip = _numbered_strip(strips, number)
        _forward_strip(x + strip.start, y + strip.start, strip)


@range_kernel
def softmax_inner_backward(
    dy: Pointer, y: Pointer, dx: Pointer, strips: Strips, streams: bool, first: int, last: int
) -> None:
    for number in range(first, last):
        strip = _numbered_strip(strips, number)
        _backward_strip(dy + strip.start, y + strip.start, dx + strip.start, strip, streams)
    if streams:
        finish_streams()
