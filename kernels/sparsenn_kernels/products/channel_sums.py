"""The gradient of a bias: the sums of a contiguous (outer, channels, inner) array over its first and last axes."""

from typing import Any

from ..lang.jit import inlined
from ..lang.memory import lanes_of, load, load_first, prefetch, scratch, splat, store
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient, sum_of
from ..runs import fill
from ..runtime.launch import range_kernel

_RUN = 64  # additions in the array's own type, after which a sum joins a float64 total
_WIDEST = 1024


@inlined
def _add_rows(totals: Pointer, rows: Pointer, count: int, channels: int) -> None:
    sums, lanes = scratch(rows, _WIDEST), lanes_of(rows)
    for column in range(0, channels, _WIDEST):
        width = minimum(channels - column, _WIDEST)
        whole = width & -lanes
        for start in range(0, count, _RUN):
            fill(sums, (width + lanes - 1) & -lanes, 0)
            for row in range(start, minimum(start + _RUN, count)):
                line = rows + (row * channels + column)
                for at in range(0, whole, lanes):
                    prefetch(line + (at + _WIDEST))
                    store(sums + at, load(sums + at) + load(line + at))
                if whole < width:
                    store(sums + whole, load(sums + whole) + load_first(line + whole, width - whole))
            for at in range(width):
                totals[column + at] += sums[at]


@inlined
def _total(values: Pointer, count: int) -> Any:
    lanes = lanes_of(values, 2)
    total: Any = 0.0
    whole = count & -lanes
    for start in range(0, whole, _RUN * lanes):
        sums = splat(values, 0, 2)
        for at in range(start, minimum(start + _RUN * lanes, whole), lanes):
            sums += load(values + at, 2)
        total += sum_of(sums)
    total += sum_of(load_first(values + whole, count - whole, 0, 2))
    return total


@range_kernel
def sum_channels(
    x: Pointer, totals: Pointer, outer: int, channels: int, inner: int, parts: int, first: int, last: int
) -> None:
    """`totals` is float64, (parts, channels). The range is of those parts of the outer axis."""
    for part in range(first, last):
        start, stop, sums = quotient(outer * part, parts), quotient(outer * (part + 1), parts), totals + part * channels
        fill(sums, channels, 0)
        if inner == 1:
            _add_rows(sums, x + start * channels, stop - start, channels)
            continue
        for row in range(start, stop):
            for channel in range(channels):
                sums[channel] += _total(x + (row * channels + channel) * inner, inner)
