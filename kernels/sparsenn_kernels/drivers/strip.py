"""`Row`'s passes for rows that lie along an inner axis: each lane of a vector follows a row of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from ..lang.floats import computed_type, load_first_like, narrowed, widened
from ..lang.loops import fold, repeat, when
from ..lang.memory import CACHE_LINE, load_like, prefetch, store, store_first
from ..lang.numba_types import llvm_type
from ..lang.values import I32, INT64, Pointer, Vector, as_vector, emit
from ..lang.vector import minimum, quotient, select
from .row import FLOAT64, POSITION, RUN_STEPS, Formula, Place, Reduction, Row, Shared, as_tuple, combined, steps_over

_STRIPS_AHEAD = 2


def strip_width(dtype: np.dtype[Any]) -> int:
    """For elements computed in `dtype`."""
    return CACHE_LINE // dtype.itemsize


def _lane(vector: Vector, lane: int) -> Vector:
    return Vector(emit.builder.extract_element(vector.ir, I32(lane)), vector.dtype, None)


def _gathered(source: Pointer, offsets: Sequence[Any]) -> Vector:
    """By plain loads, since a gather instruction is slower on many CPUs."""
    vector = llvm_type(source.dtype, len(offsets))(ir.Undefined)
    for lane, offset in enumerate(offsets):
        vector = emit.builder.insert_element(vector, source[offset].ir, I32(lane))
    return Vector(vector, source.dtype, len(offsets))


class Strip(Row):
    """`width` rows side by side, the first of which starts at element `start`. A value per row is a vector."""

    def __init__(self, like: Pointer, start: Any, length: Any, stride: Any, width: Any, place: Place) -> None:
        self.dtype, self.place, self.length = computed_type(like.dtype), place, length
        self._start, self._stride, self._width, self._lanes = start, stride, width, strip_width(self.dtype)

    def _load(self, source: Pointer) -> Any:
        like, is_full = as_vector(0, source.dtype, self._lanes), self._width >= self._lanes
        # A fold over a condition is a branch that yields values.
        loaded = fold(is_full, [like], lambda _, unused: [load_like(like, source)])
        return fold(~is_full, loaded, lambda _, unused: [load_first_like(like, source, self._width)])[0]

    def _store(self, target: Pointer, value: Vector) -> None:
        with when(self._width >= self._lanes):
            store(target, value)
        with when(self._width < self._lanes):
            store_first(target, value, self._width)

    def _offset(self, lane: int) -> Any:
        """From the strip's start to this lane's row. Lanes past the width repeat the last row."""
        return minimum(self._width - 1, lane)

    def _load_across(self, source: Pointer, prefetches: bool) -> Any:
        if prefetches:
            prefetch(source + _STRIPS_AHEAD * self._lanes)
        return self._load(source)

    def _store_across(self, target: Pointer, value: Vector) -> None:
        prefetch(target + _STRIPS_AHEAD * self._lanes)
        self._store(target, value)

    def get(self, by_row: Pointer) -> Any:
        return self._load(by_row + self.place.in_call)

    def put(self, by_row: Pointer, value: Any) -> None:
        self._store(by_row + self.place.in_block, value)

    def pick(self, operand: Pointer | Shared, position: Any) -> Any:
        offsets = [_lane(position, lane) for lane in range(self._lanes)]
        if not isinstance(operand, Shared):
            offsets = [at * self._stride + self._offset(lane) for lane, at in enumerate(offsets)]
        return widened(_gathered(self._first(operand), offsets))

    def _across(self, operands: Sequence[Any], at: Any, prefetches: bool) -> list[Any]:
        values = []
        for operand in operands:
            if operand is POSITION:
                values.append(as_vector(at, INT64, self._lanes))
            elif isinstance(operand, Shared):
                values.append(as_vector(widened(operand.data[at]), self.dtype, self._lanes))
            else:
                values.append(widened(self._load_across(self._first(operand) + at * self._stride, prefetches)))
        return values

    def reduce(self, kinds: Sequence[Reduction], terms: Formula, *operands: Any, prefetches: bool = False) -> Any:
        def add_run(run: Any, totals: Sequence[Any]) -> list[Any]:
            def add_step(step: Any, partial: Sequence[Any]) -> list[Any]:
                values = terms(*self._across(operands, run * RUN_STEPS + step, prefetches))
                return combined(kinds, as_tuple(values), partial)

            identities = [as_vector(kind.identity, self.dtype, self._lanes) for kind in kinds]
            partial = fold(minimum(self.length - run * RUN_STEPS, RUN_STEPS), identities, add_step)
            return combined(kinds, partial, totals)

        totals = [as_vector(kind.identity, FLOAT64 if kind.is_wide else self.dtype, self._lanes) for kind in kinds]
        return fold(steps_over(self.length, RUN_STEPS), totals, add_run)

    def write(self, targets: Any, formula: Formula, *operands: Any, prefetches: bool = False) -> None:
        def write_step(at: Any) -> None:
            values = as_tuple(formula(*self._across(operands, at, prefetches)))
            for target, value in zip(as_tuple(targets), values, strict=True):
                self._store_across(self._first(target) + at * self._stride, narrowed(target, value))

        repeat(self.length, write_step)


class Bundle(Strip):
    """Consecutive rows from as many slabs as it takes to fill the lanes, for slabs too narrow to do so alone."""

    def __init__(self, like: Pointer, length: Any, inner: Any, width: Any, place: Place) -> None:
        super().__init__(like, 0, length, inner, width, place)
        slab = quotient(place.in_block, inner)
        column = place.in_block - slab * inner
        self._offsets = [slab * length * inner + column]
        for lane in range(1, self._lanes):
            wraps = column == inner - 1
            step = select(lane < width, select(wraps, (length - 1) * inner + 1, 1), 0)
            self._offsets.append(self._offsets[-1] + step)
            column = select(wraps, 0, column + 1)

    def _offset(self, lane: int) -> Any:
        return self._offsets[lane]

    def _load_across(self, source: Pointer, prefetches: bool) -> Any:
        return _gathered(source, self._offsets)

    def _store_across(self, target: Pointer, value: Vector) -> None:
        for lane in reversed(range(self._lanes)):  # so that the last row's own lane overwrites those that repeat it
            target[self._offsets[lane]] = _lane(value, lane)
