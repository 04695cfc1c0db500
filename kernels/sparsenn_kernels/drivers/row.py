"""Passes over one contiguous row, for primitives: reductions, and writing a formula of the elements.

A formula is a plain function of vectors. It is given one for each operand, which is either a pointer to an array
that holds the row, a `Shared` array, or `POSITION`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..lang.floats import computed_type, load_first_like, narrowed, widened
from ..lang.loops import fold, repeat, when
from ..lang.memory import CACHE_LINE, load_like, prefetch, store, store_first, stream, to_alignment
from ..lang.target import vector_bytes
from ..lang.values import BOOL, INT64, Pointer, Vector, as_vector
from ..lang.vector import count_up, first_lanes, halves, lane_count, max_of, maximum, minimum, quotient, select, sum_of

FLOAT64 = np.dtype(np.float64)
RUN_STEPS = 32  # a sum goes into float64 after this many steps, so that a long row loses no accuracy
_SHORTEST_ALIGNED_BYTES = 1024
Formula = Callable[..., Any]


class Shared(NamedTuple):
    """An array with one element for each position along a row, such as a norm's weight."""

    data: Pointer


class Place(NamedTuple):
    """A row's number."""

    in_block: Any
    in_call: Any


class _Position:
    """Stands for each element's position along its row, as int64."""


POSITION = _Position()


class Reduction(NamedTuple):
    identity: float
    combine: Callable[[Any, Any], Any]
    across: Callable[[Any], Any]  # the lanes of one vector
    is_wide: bool  # whether its result is float64


SUM = Reduction(0.0, lambda value, total: value + total, sum_of, True)
PEAK = Reduction(-math.inf, maximum, max_of, False)  # it passes over NaN


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


def combined(kinds: Sequence[Reduction], values: Sequence[Any], totals: Sequence[Any]) -> list[Any]:
    return [
        kind.combine(as_vector(value, total.dtype, None), total)
        for kind, value, total in zip(kinds, values, totals, strict=True)
    ]


def steps_over(count: Any, step: int) -> Any:
    return quotient(count + (step - 1), step)


class Row:
    """Positions [begin, begin + count) of the row that starts at element `start` of each array.

    A pass that `prefetches` asks for the elements `ahead` of those it reads. With `streams`, results are written past
    the cache.
    """

    def __init__(self, like: Pointer, start: Any, begin: Any, count: Any, ahead: Any, streams: Any = False) -> None:
        self.dtype = self._computed_type(like)
        self.length = count
        self.place = Place(0, 0)
        self._start, self._begin, self._count, self._ahead = start, begin, count, ahead
        self._streams = as_vector(streams, BOOL, None)
        self._lanes = vector_bytes() // self.dtype.itemsize

    _computed_type = staticmethod(lambda like: computed_type(like.dtype))
    _widened, _narrowed = staticmethod(widened), staticmethod(narrowed)

    def rounded(self, value: Any) -> Any:
        """A float64 sum, or a setting, in the type that elements are computed in."""
        return as_vector(value, self.dtype, None)

    def get(self, by_row: Pointer) -> Any:
        """From an array with a value for each row of the call."""
        return by_row[self.place.in_call]

    def put(self, by_row: Pointer, value: Any) -> None:
        """Into a block of the result, which has a value for each row."""
        by_row[self.place.in_block] = value

    def pick(self, operand: Pointer | Shared, position: Any) -> Any:
        return self._widened(self._first(operand)[position])

    def _first(self, operand: Pointer | Shared) -> Pointer:
        return operand.data if isinstance(operand, Shared) else operand + self._start

    def _read(self, operand: Any, at: Any, lanes: int, count: Any = None) -> Any:
        if operand is POSITION:
            return count_up(INT64, lanes) + at
        if callable(operand):
            return operand(at, lanes)
        like, source = as_vector(0, self.dtype, lanes), self._first(operand) + at
        return self._widened(load_like(like, source) if count is None else load_first_like(like, source, count))

    def _prefetch(self, operands: Sequence[Any], at: Any, lanes: int) -> None:
        for operand in operands:
            if isinstance(operand, Pointer):
                for offset in range(0, lanes, CACHE_LINE // operand.dtype.itemsize):
                    prefetch(self._first(operand) + (at + self._ahead + offset))

    def reduce(self, kinds: Sequence[Reduction], terms: Formula, *operands: Any, prefetches: bool = False) -> Any:
        """Each of `terms`' results, reduced over the row in an order that follows from its length alone."""
        lanes = self._lanes
        wide = lanes * (2 if vector_bytes() == 64 or len(kinds) > 2 else 4)
        steps = quotient(self._count, wide)
        rest, end = self._begin + steps * wide, self._begin + self._count

        def identities(lanes: int) -> list[Vector]:
            return [as_vector(kind.identity, self.dtype, lanes) for kind in kinds]

        def add_rest(step: Any, totals: Sequence[Any]) -> list[Any]:
            at = rest + step * lanes
            values = as_tuple(terms(*[self._read(operand, at, lanes, end - at) for operand in operands]))
            is_inside = first_lanes(totals[0], end - at)
            inside = [select(is_inside, value, kind.identity) for kind, value in zip(kinds, values, strict=True)]
            return combined(kinds, inside, totals)

        def add_run(run: Any, totals: Sequence[Any]) -> list[Any]:
            def add_step(step: Any, partial: Sequence[Any]) -> list[Any]:
                at = self._begin + (run * RUN_STEPS + step) * wide
                self._prefetch(operands if prefetches else (), at, wide)
                values = as_tuple(terms(*[self._read(operand, at, wide) for operand in operands]))
                return combined(kinds, values, partial)

            partial = fold(minimum(steps - run * RUN_STEPS, RUN_STEPS), identities(wide), add_step)
            while lane_count(partial[0]) > lanes:
                partial = [kind.combine(*halves(value)) for kind, value in zip(kinds, partial, strict=True)]
            return combined(kinds, partial, totals)

        totals = fold(steps_over(end - rest, lanes), identities(lanes), add_rest)
        totals = [as_vector(x, FLOAT64, None) if kind.is_wide else x for kind, x in zip(kinds, totals, strict=True)]
        totals = fold(steps_over(steps, RUN_STEPS), totals, add_run)
        return [kind.across(total) for kind, total in zip(kinds, totals, strict=True)]

    def write(self, targets: Any, formula: Formula, *operands: Any, prefetches: bool = False) -> None:
        """Stores each of `formula`'s results in its target, which may be one of the operands."""
        lanes, wide = self._lanes, 2 * self._lanes
        pointers = [self._first(target) for target in as_tuple(targets)]
        is_aligned = (self._count >= _SHORTEST_ALIGNED_BYTES // self.dtype.itemsize) | self._streams
        head = select(is_aligned, minimum(to_alignment(pointers[0] + self._begin), self._count), 0)
        steps = quotient(self._count - head, wide)
        middle = self._begin + head

        def results(at: Any, lanes: int, count: Any = None) -> list[Any]:
            values = as_tuple(formula(*[self._read(operand, at, lanes, count) for operand in operands]))
            return [self._narrowed(pointer, value) for pointer, value in zip(pointers, values, strict=True)]

        def write_step(step: Any) -> None:
            at = middle + step * wide
            self._prefetch(operands if prefetches else (), at, wide)
            first, *others = results(at, wide)
            with when(self._streams):
                stream(pointers[0] + at, first)
            with when(~self._streams):
                store(pointers[0] + at, first)
            for pointer, value in zip(pointers[1:], others, strict=True):
                store(pointer + at, value)

        # One loop takes both ragged ends, so that the formula is compiled once for them.
        tail, end, head_steps = middle + steps * wide, self._begin + self._count, steps_over(head, lanes)

        def write_ragged(step: Any) -> None:
            is_head = step < head_steps
            at = select(is_head, self._begin + step * lanes, tail + (step - head_steps) * lanes)
            count = select(is_head, middle, end) - at
            for pointer, value in zip(pointers, results(at, lanes, count), strict=True):
                store_first(pointer + at, value, count)

        repeat(steps, write_step)
        repeat(head_steps + steps_over(end - tail, lanes), write_ragged)


class IntegerRow(Row):
    """Its 16-bit integers are just that, and not half-precision floats."""

    _computed_type = staticmethod(lambda like: like.dtype)
    _widened, _narrowed = staticmethod(lambda stored: stored), staticmethod(lambda target, value: value)
