"""Dropout's bits. Frozen: users rely on a seed giving the same mask in every release.

There is one stream of 2**64 draws, each a pure function of its counter. A seed picks where in the stream
position 0 falls. The counter's high half is mixed into a key, which steers a hash of its low half, so the
work per draw fits 32-bit lanes.
"""

from typing import Any, NamedTuple

import numpy as np

from .lang.staging import primitive
from .lang.values import INT64, Vector, as_vector
from .lang.vector import count_up, lane_count, reinterpret

DRAW_BITS = 24
_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)


class Dropout(NamedTuple):
    origin: int  # the counter of position 0, as a signed 64-bit integer
    threshold: int  # a draw below this is dropped; 0 turns dropout off
    scale: float


@primitive
def counter_at(origin: int, row: int, columns: int, column: int) -> Any:
    """origin + row * columns + column, modulo 2**64."""
    return as_vector(origin, INT64, None) + as_vector(row, INT64, None) * columns + column


@primitive
def draws_left(counter: Any) -> Any:
    """How many draws, from this one on, share its key."""
    return (1 << 32) - (counter & 0xFFFFFFFF)


@primitive
def key_of(counter: Any) -> Any:
    """SplitMix64's output function, of the counter's high half."""
    key = ((as_vector(counter, _UINT64, None) >> 32) + 1) * 0x9E3779B97F4A7C15
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    return key ^ (key >> 31)


@primitive
def counter_lanes(like: Vector, counter: int, step: int) -> Vector:
    """The low halves of counter, counter + step, ..., as many as `like` has lanes."""
    return count_up(_UINT32, lane_count(like)) * step + counter


@primitive
def is_kept(counter: Any, key: Any, threshold: int) -> Any:
    # The shifts and multipliers are those of Chris Wellons's triple32. With two rounds instead of three,
    # draws a certain distance apart were measurably correlated.
    bits = as_vector(counter, _UINT32, None) + key
    bits = (bits ^ (bits >> 17)) * 0xED5AD4BB
    bits = ((bits ^ (bits >> 11)) + (key >> 32)) * 0xAC4C1B51
    bits = (bits ^ (bits >> 15)) * 0x31848BAB
    return reinterpret(bits >> (32 - DRAW_BITS), "i") >= threshold
