"""The kernels of an op that works along one axis, made from one formula for a row.

The formula is `formula(row, *arguments)`. It makes its passes through `row`, all reductions before any write, and so
serves contiguous rows, rows along an inner axis, and rows so long that threads share them. Its first argument is
the result, whose type it computes in.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..lang.floats import computed_type
from ..lang.loops import fold, repeat, when
from ..lang.memory import finish_streams
from ..lang.staging import primitive
from ..lang.values import Pointer, as_vector
from ..lang.vector import minimum, quotient
from ..runtime.launch import RangeKernel, range_kernel
from .row import FLOAT64, Formula, Place, Reduction, Row, combined, steps_over
from .strip import Bundle, Strip, strip_width

SLOTS = 8  # the most values that a formula's reductions have among them
LAST_PHASE = -1
_SEGMENT_AHEAD = 512


class Grid(NamedTuple):
    """A block of (outer, length, inner), with the rows along the middle."""

    top: int  # the block's place along the outer axis of the whole array
    outer: int
    length: int
    inner: int
    group: int  # this many consecutive rows are one item, so a formula can add them up in order
    streams: bool


class Segments(NamedTuple):
    """Long rows are cut up, and each reduction is a launch of its own."""

    partials: Any  # float64 (outer, per_row, SLOTS): what each segment adds to each reduction
    per_row: int
    size: int
    phase: int  # the number of the reduction to make, or LAST_PHASE to write


class AlongKernels(NamedTuple):
    rows: RangeKernel  # (arguments, grid); an item is a group
    strips: RangeKernel  # (arguments, grid); an item is a strip of one slab
    bundles: RangeKernel  # (arguments, grid); an item is as many rows as a strip holds
    segments: RangeKernel  # (arguments, grid, segments); an item is a segment of a group
    reductions: int


class _Segment(Row):
    def __init__(self, like: Pointer, grid: Grid, row: Any, segments: Segments, segment: Any) -> None:
        begin = segment * segments.size
        count = minimum(grid.length - begin, segments.size)
        super().__init__(like, row * grid.length, begin, count, _SEGMENT_AHEAD, grid.streams)
        self.place = Place(row, grid.top + row)
        self.length, self.reductions, self._slot = grid.length, 0, 0
        self._segments, self._segment = segments, segment
        self._partials = segments.partials + row * segments.per_row * SLOTS

    def reduce(self, kinds: Sequence[Reduction], terms: Formula, *operands: Any, prefetches: bool = False) -> Any:
        partials, phase = self._partials + self._slot, self._segments.phase
        with when(phase == self.reductions):
            for slot, value in enumerate(super().reduce(kinds, terms, *operands, prefetches=True)):
                partials[self._segment * SLOTS + slot] = value

        def add_segment(segment: Any, totals: Sequence[Any]) -> list[Any]:
            return combined(kinds, [partials[segment * SLOTS + slot] for slot in range(len(kinds))], totals)

        # Until its phase is over, a reduction's result is its identity, which no pass that runs will use.
        is_known: Any = (phase > self.reductions) | (phase == LAST_PHASE)
        identities = [as_vector(kind.identity, FLOAT64, None) for kind in kinds]
        totals = fold(self._segments.per_row * is_known, identities, add_segment)
        self.reductions, self._slot = self.reductions + 1, self._slot + len(kinds)
        assert self._slot <= SLOTS
        return [total if kind.is_wide else self.rounded(total) for kind, total in zip(kinds, totals, strict=True)]

    def put(self, by_row: Pointer, value: Any) -> None:
        with when((self._segments.phase == LAST_PHASE) & (self._segment == 0)):
            super().put(by_row, value)

    def write(self, targets: Any, formula: Formula, *operands: Any, prefetches: bool = False) -> None:
        with when(self._segments.phase == LAST_PHASE):
            super().write(targets, formula, *operands, prefetches=True)


def named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = name
    return function


def along_kernels(name: str, formula: Callable[..., None], reductions: int) -> AlongKernels:
    """`reductions` is how many times the formula calls `reduce`."""

    @primitive
    def do_rows(arguments: Any, grid: Grid, first: Any, last: Any) -> None:
        def do_row(step: Any) -> None:
            number = first * grid.group + step
            row = Row(arguments[0], number * grid.length, 0, grid.length, grid.length, grid.streams)
            row.place = Place(number, grid.top + number)
            formula(row, *arguments)

        repeat(minimum(last * grid.group, grid.outer) - first * grid.group, do_row)

    @primitive
    def do_strips(arguments: Any, grid: Grid, first: Any, last: Any) -> None:
        widest = strip_width(computed_type(arguments[0].dtype))
        per_slab = steps_over(grid.inner, widest)

        def do_strip(_: Any, place: Sequence[Any]) -> list[Any]:
            slab, column = place
            start, number = slab * grid.length * grid.inner + column, slab * grid.inner + column
            width = minimum(grid.inner - column, widest)
            formula(
                Strip(
                    arguments[0], start, grid.length, grid.inner, width, Place(number, grid.top * grid.inner + number)
                ),
                *arguments,
            )
            has_more = column + widest < grid.inner
            return [slab + ~has_more, (column + widest) * has_more]

        first_slab = quotient(first, per_slab)
        fold(last - first, [first_slab, (first - first_slab * per_slab) * widest], do_strip)

    @primitive
    def do_bundle(arguments: Any, grid: Grid, item: Any) -> None:
        widest = strip_width(computed_type(arguments[0].dtype))
        width = minimum(grid.outer * grid.inner - item * widest, widest)
        place = Place(item * widest, grid.top * grid.inner + item * widest)
        formula(Bundle(arguments[0], grid.length, grid.inner, width, place), *arguments)

    @primitive
    def do_segment(arguments: Any, grid: Grid, segments: Segments, item: Any) -> None:
        group = quotient(item, segments.per_row)

        def do_row(step: Any) -> None:
            row = _Segment(arguments[0], grid, group * grid.group + step, segments, item - group * segments.per_row)
            formula(row, *arguments)
            assert row.reductions == reductions

        repeat(minimum(grid.outer - group * grid.group, grid.group), do_row)

    def by_rows(arguments: Any, grid: Grid, first: int, last: int) -> None:
        do_rows(arguments, grid, first, last)
        if grid.streams:
            finish_streams()

    def by_strips(arguments: Any, grid: Grid, first: int, last: int) -> None:
        do_strips(arguments, grid, first, last)

    def by_bundles(arguments: Any, grid: Grid, first: int, last: int) -> None:
        for item in range(first, last):
            do_bundle(arguments, grid, item)

    def by_segments(arguments: Any, grid: Grid, segments: Segments, first: int, last: int) -> None:
        for item in range(first, last):
            do_segment(arguments, grid, segments, item)
        if grid.streams:
            finish_streams()

    return AlongKernels(
        range_kernel(named(f"{name}_rows", by_rows)),
        range_kernel(named(f"{name}_strips", by_strips)),
        range_kernel(named(f"{name}_bundles", by_bundles)),
        range_kernel(named(f"{name}_segments", by_segments)),
        reductions,
    )
