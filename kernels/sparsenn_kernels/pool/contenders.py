"""Vectors of cells that compete for windows.

Contenders are a tuple: `(values,)` when only the maximum matters, and `(values, cells)` when the winner's
place does too. Buffers are the matching tuple of pointers. So one loop compiles to either kind of kernel.
"""

import math
import operator
from functools import reduce
from typing import Any

from ..lang.memory import highest, load_like, load_strided, lowest, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector
from ..lang.vector import count_up, even_lanes, halves, lane_count, maximum, select, sum_of
from .geometry import beats

Contenders = tuple[Any, ...]
Buffers = tuple[Pointer, ...]


@primitive
def contenders(buffers: Buffers, values: Vector, first_cell: int) -> Contenders:
    """Neighbouring cells, from `first_cell` on."""
    return (values, *(count_up(cells.dtype, lane_count(values)) + first_cell for cells in buffers[1:]))


@primitive
def padding(buffers: Buffers) -> Contenders:
    """Contenders that lose to any cell, even on a tie."""
    values = splat(buffers[0], lowest(buffers[0]))
    return (values, *(as_vector(highest(cells), cells.dtype, values.lanes) for cells in buffers[1:]))


def _choose(wins: Vector, challenger: Contenders, holder: Contenders) -> Contenders:
    return tuple(select(wins, new, old) for new, old in zip(challenger, holder, strict=True))


def greatest(field: list[Vector]) -> Vector:
    """The maximum of each lane, or NaN. `maximum` keeps the first vector's NaN; one comparison checks two others."""
    best: Vector = reduce(lambda holder, challenger: maximum(challenger, holder), field)
    if len(field) == 1 or best.dtype.kind != "f":
        return best
    pairs = [reduce(operator.or_, [one != one for one in field[at : at + 2]]) for at in range(1, len(field), 2)]
    best_or_nan: Vector = select(reduce(operator.or_, pairs), math.nan, best)
    return best_or_nan


@primitive
def against_later(holder: Contenders, challenger: Contenders) -> Contenders:
    """The winners, given that each challenger comes after its holder in row-major order."""
    if len(holder) == 1:
        return (greatest([holder[0], challenger[0]]),)
    return _choose(beats(challenger[0], holder[0]), challenger, holder)


@primitive
def against_any(holder: Contenders, challenger: Contenders) -> Contenders:
    if len(holder) == 1:
        return against_later(holder, challenger)
    wins = select(challenger[1] < holder[1], ~beats(holder[0], challenger[0]), beats(challenger[0], holder[0]))
    return _choose(wins, challenger, holder)


@primitive
def overall_winner(field: Contenders) -> Any:
    """The winning lane's value, or its cell if cells are tracked."""
    while lane_count(field[0]) > 1:
        field = against_any(*zip(*map(halves, field), strict=True))
    return sum_of(field[-1])


@primitive
def put(buffers: Buffers, at: int, field: Contenders) -> None:
    for buffer, vector in zip(buffers, field, strict=True):
        store(buffer + at, vector)


@primitive
def take(buffers: Buffers, at: int) -> Contenders:
    return tuple(load_like(splat(buffers[0], 0), buffer + at) for buffer in buffers)


@primitive
def take_alternate(buffers: Buffers, at: int) -> Contenders:
    return tuple(even_lanes(load_like(splat(buffers[0], 0, 2), buffer + at)) for buffer in buffers)


@primitive
def take_strided(buffers: Buffers, at: int, stride: int, count: int) -> Contenders:
    return tuple(load_strided(splat(buffers[0], 0), buffer + at, stride, count) for buffer in buffers)
