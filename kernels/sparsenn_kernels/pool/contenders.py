"""Vectors of cells that compete for windows.

Contenders are a tuple: `(values,)` when only the maximum matters, and `(values, cells)` when the winner's
place does too. Buffers are the matching tuple of pointers, or `Sums` if the cells are to be added up instead. So
one loop compiles to any of the three kinds of kernel.
"""

import math
import operator
from functools import reduce
from typing import Any, NamedTuple

from ..lang.memory import cast, highest, load_like, load_strided, lowest, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector
from ..lang.vector import count_up, even_lanes, halves, lane_count, maximum, select, sum_of
from .geometry import beats

Contenders = tuple[Any, ...]
Buffers = tuple[Pointer, ...]


class Sums(NamedTuple):
    """Buffers that ask for each window's sum, in their own type."""

    values: Any


@primitive
def neutral(buffers: Buffers) -> Any:
    """What padding stands for."""
    return cast(buffers[0], 0) if isinstance(buffers, Sums) else lowest(buffers[0])


@primitive
def contenders(buffers: Buffers, values: Vector, first_cell: int) -> Contenders:
    """Neighbouring cells, from `first_cell` on."""
    places = [count_up(cells.dtype, lane_count(values)) + first_cell for cells in buffers[1:]]
    return (cast(buffers[0], values), *places)


@primitive
def padding(buffers: Buffers) -> Contenders:
    """Contenders that lose to any cell, even on a tie."""
    values = splat(buffers[0], neutral(buffers))
    return (values, *(as_vector(highest(cells), cells.dtype, values.lanes) for cells in buffers[1:]))


def _choose(wins: Vector, challenger: Contenders, holder: Contenders) -> Contenders:
    return tuple(select(wins, new, old) for new, old in zip(challenger, holder, strict=True))


def _greatest(field: list[Vector]) -> Vector:
    """The maximum of each lane, or NaN. `maximum` keeps the first vector's NaN; one comparison checks two others."""
    best: Vector = reduce(lambda holder, challenger: maximum(challenger, holder), field)
    if len(field) == 1 or best.dtype.kind != "f":
        return best
    pairs = [reduce(operator.or_, [one != one for one in field[at : at + 2]]) for at in range(1, len(field), 2)]
    best_or_nan: Vector = select(reduce(operator.or_, pairs), math.nan, best)
    return best_or_nan


def combined(buffers: Buffers, field: list[Vector]) -> Vector:
    """The sum or the maximum of each lane."""
    return reduce(operator.add, field) if isinstance(buffers, Sums) else _greatest(field)


@primitive
def against_later(buffers: Buffers, holder: Contenders, challenger: Contenders) -> Contenders:
    """The winners, given that each challenger comes after its holder in row-major order."""
    if len(holder) == 1:
        return (combined(buffers, [holder[0], challenger[0]]),)
    return _choose(beats(challenger[0], holder[0]), challenger, holder)


@primitive
def against_any(buffers: Buffers, holder: Contenders, challenger: Contenders) -> Contenders:
    if len(holder) == 1:
        return against_later(buffers, holder, challenger)
    wins = select(challenger[1] < holder[1], ~beats(holder[0], challenger[0]), beats(challenger[0], holder[0]))
    return _choose(wins, challenger, holder)


@primitive
def overall_winner(buffers: Buffers, field: Contenders) -> Any:
    """The winning lane's value, or its cell if cells are tracked."""
    while lane_count(field[0]) > 1:
        field = against_any(buffers, *zip(*map(halves, field), strict=True))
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
