"""Reduces contiguous `(outer, length, inner)` along its middle axis."""

import math
from functools import cache
from typing import Any

from ..lang.jit import inlined
from ..lang.memory import cast, lanes_of, load, load_first, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import first_lanes, halves, lane_count, minimum, quotient, select
from ..runs import load_upto, store_upto
from ..runtime.launch import RangeKernel, range_kernel

TERMS_PER_RUN = 128  # are combined before they join the total, so that long float32 sums don't drift
_IDENTITIES = {"sum": 0.0, "squares": 0.0, "max": -math.inf, "min": math.inf}


@cache
def reducing(kind: str) -> RangeKernel:
    """Return the kernel for "sum", "max", "min", or "squares": the sum of the squared distances from a centre."""
    identity = _IDENTITIES[kind]

    @primitive
    def term(x: Any, centre: Any) -> Any:
        return (x - centre) * (x - centre) if kind == "squares" else x

    @primitive
    def combine(a: Any, b: Any) -> Any:
        if kind == "max":
            return select((a > b) | (a != a), a, b)
        if kind == "min":
            return select((a < b) | (a != a), a, b)
        return a + b

    @primitive
    def combine_lanes(value: Any) -> Any:
        """Leaves the result in the first lane."""
        while lane_count(value) > 1:
            value = combine(*halves(value))
        return value

    @inlined
    def reduce_row(x: Pointer, length: int, centre: Any) -> Any:
        lanes = lanes_of(x)
        whole = length & -lanes
        tail = term(load_first(x + whole, length - whole), centre)
        total = select(first_lanes(tail, length - whole), tail, identity)
        for start in range(0, whole, TERMS_PER_RUN * lanes):
            partial = splat(x, identity)
            for at in range(start, minimum(start + TERMS_PER_RUN * lanes, whole), lanes):
                partial = combine(partial, term(load(x + at), centre))
            total = combine(total, partial)
        return combine_lanes(total)

    @inlined
    def reduce_columns(x: Pointer, length: int, inner: int, width: int, centre: Any) -> Any:
        total = splat(x, identity)
        for start in range(0, length, TERMS_PER_RUN):
            partial = splat(x, identity)
            for row in range(start, minimum(start + TERMS_PER_RUN, length)):
                partial = combine(partial, term(load_upto(x + row * inner, width), centre))
            total = combine(total, partial)
        return total

    def reduce_axis(
        y: Pointer, x: Pointer, centres: Pointer, length: int, inner: int, factor: float, first: int, last: int
    ) -> None:
        """The range is of (outer, vectors along inner). `centres` is laid out as `y` is."""
        vectors = quotient(inner + lanes_of(x) - 1, lanes_of(x))
        for number in range(first, last):
            slab = quotient(number, vectors)
            column = (number - slab * vectors) * lanes_of(x)
            source = x + (slab * length * inner + column)
            place = slab * inner + column
            if inner == 1:
                store(y + place, reduce_row(source, length, centres[place]) * cast(y, factor))
            else:
                centre = load_upto(centres + place, inner - column)
                total = reduce_columns(source, length, inner, inner - column, centre)
                store_upto(y + place, total * cast(y, factor), inner - column)

    return range_kernel(reduce_axis)
