"""The kernels of an op with a value for each channel, made from its formulas.

Its arrays are contiguous, `(outer, channels, inner)`. A formula takes a vector of each, and then one of each of the
per-channel `values`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..lang.loops import fold, repeat, when
from ..lang.memory import finish_streams, lanes_of, load, load_first, load_like, prefetch, store
from ..lang.staging import primitive
from ..lang.values import Pointer, as_vector
from ..lang.vector import first_lanes, minimum, quotient, select, sum_of
from ..runtime.launch import RangeKernel, range_kernel
from .along import named
from .elementwise import AHEAD_BYTES
from .row import FLOAT64, Formula, Row, Shared, as_tuple, steps_over

_ROWS_AT_ONCE = 16
Pointers = tuple[Pointer, ...]


class Planes(NamedTuple):
    outer: int
    channels: int
    inner: int


class Totals(NamedTuple):
    sums: Any  # float64 zeros, (parts, terms, pitch)
    parts: int  # of the outer axis
    pitch: int  # the channels, rounded up to whole vectors. So are the `values`, which are float64


def channel_sums(name: str, formula: Formula, terms: int) -> RangeKernel:
    """The kernel `(arrays, values, planes, totals)` that sums each of so many terms, computed in float64.

    The range is of parts, and unless the channels come last, of (part, channel).
    """

    def terms_of(arrays: Pointers, at: Any, count: Any, values: Sequence[Any], ahead: Any) -> tuple[Any, ...]:
        for array in arrays:
            prefetch(array + (at + ahead))
        cells = [load(array + at) if count is None else load_first(array + at, count) for array in arrays]
        return as_tuple(formula(*[as_vector(each, FLOAT64, None) for each in cells], *values))

    def plus(sums: Sequence[Any], more: Sequence[Any]) -> list[Any]:
        return [total + term for total, term in zip(sums, more, strict=True)]

    def zero(arrays: Pointers) -> Any:
        return as_vector(0, FLOAT64, lanes_of(arrays[0]))

    @primitive
    def add_rows(
        arrays: Pointers, values: Pointers, width: Any, row: Any, rows: Any, sums: Pointer, pitch: Any
    ) -> None:
        def add_column(number: Any) -> None:
            column = number * lanes_of(arrays[0])
            own = [load_like(zero(arrays), each + column) for each in values]
            places = [sums + (term * pitch + column) for term in range(terms)]

            def add_row(index: Any, totals: Sequence[Any]) -> list[Any]:
                at = (row + index) * width + column
                return plus(totals, terms_of(arrays, at, width - column, own, _ROWS_AT_ONCE * width))

            for place, total in zip(places, fold(rows, [zero(arrays)] * terms, add_row), strict=True):
                store(place, load_like(total, place) + total)

        repeat(steps_over(width, lanes_of(arrays[0])), add_column)

    @primitive
    def add_planes(
        arrays: Pointers, values: Pointers, planes: Planes, channel: Any, row: Any, rows: Any, sums: Pointer, pitch: Any
    ) -> None:
        lanes, own = lanes_of(arrays[0]), [zero(arrays) + each[channel] for each in values]
        steps = quotient(planes.inner, lanes)
        rest, ahead = planes.inner - steps * lanes, AHEAD_BYTES // arrays[0].dtype.itemsize

        def add_plane(index: Any, totals: Sequence[Any]) -> Sequence[Any]:
            start = ((row + index) * planes.channels + channel) * planes.inner

            def add_step(step: Any, totals: Sequence[Any]) -> list[Any]:
                return plus(totals, terms_of(arrays, start + step * lanes, None, own, ahead))

            def add_rest(step: Any, totals: Sequence[Any]) -> list[Any]:
                last, is_inside = terms_of(arrays, start + steps * lanes, rest, own, 0), first_lanes(zero(arrays), rest)
                return plus(totals, [select(is_inside, term, 0) for term in last])

            return fold(rest > 0, fold(steps, totals, add_step), add_rest)

        for term, total in enumerate(fold(rows, [zero(arrays)] * terms, add_plane)):
            sums[term * pitch + channel] = sum_of(total)

    def sum_channels(arrays: Pointers, values: Pointers, planes: Planes, totals: Totals, first: int, last: int) -> None:
        for job in range(first, last):
            part = job if planes.inner == 1 else quotient(job, planes.channels)
            start, stop = quotient(planes.outer * part, totals.parts), quotient(planes.outer * (part + 1), totals.parts)
            sums = totals.sums + part * terms * totals.pitch
            if planes.inner == 1:
                for row in range(start, stop, _ROWS_AT_ONCE):
                    add_rows(
                        arrays, values, planes.channels, row, minimum(stop - row, _ROWS_AT_ONCE), sums, totals.pitch
                    )
            else:
                add_planes(
                    arrays, values, planes, job - part * planes.channels, start, stop - start, sums, totals.pitch
                )

    return range_kernel(named(name, sum_channels))


class Lines(NamedTuple):
    size: int  # of an array
    length: int
    channels: int  # a line is a plane of one of so many. With 0, `values` are given for each cell of a line
    streams: bool


def channel_map(name: str, formula: Formula) -> RangeKernel:
    """The kernel `(y, arrays, values, lines)` that sets `y = formula(*arrays, *values)`. The range is of lines."""

    @primitive
    def write(y: Pointer, arrays: Pointers, values: Pointers, lines: Lines, line: Any) -> None:
        start = line * lines.length
        row = Row(
            y, start, 0, minimum(lines.size - start, lines.length), AHEAD_BYTES // y.dtype.itemsize, lines.streams
        )
        with when(lines.channels == 0):
            row.write(y, formula, *arrays, *map(Shared, values), prefetches=True)
        with when(lines.channels > 0):
            own = [each[line - quotient(line, lines.channels) * lines.channels] for each in values]
            row.write(y, lambda *cells: formula(*cells, *own), *arrays, prefetches=True)

    def map_channels(y: Pointer, arrays: Pointers, values: Pointers, lines: Lines, first: int, last: int) -> None:
        for line in range(first, last):
            write(y, arrays, values, lines, line)
        if lines.streams:
            finish_streams()

    return range_kernel(named(name, map_channels))


sum_channels = channel_sums("sum_channels", lambda x: x, 1)
