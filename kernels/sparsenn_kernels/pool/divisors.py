"""What an average pool divides each window's sum by."""

from typing import Any, NamedTuple

import numpy as np

from ..lang.jit import helper, inlined
from ..lang.memory import lanes_of, splat
from ..lang.staging import primitive
from ..lang.values import INT64, Pointer, as_vector
from ..lang.vector import count_up, maximum, minimum
from ..runs import load_upto, store_upto
from ..windows import Slide
from .geometry import Geometry, Place, next_line, place_of, site_and_channel


class Counted(NamedTuple):
    """Along one axis, the taps at coordinates [low, high) count towards a divisor."""

    low: int
    high: int


class Divisors(NamedTuple):
    uniform: float  # 0 unless every window has the same
    depth: Counted
    height: Counted
    width: Counted


def _taps_counted(slide: Slide, counted: Counted, window: Any) -> Any:
    start = window * slide.stride - slide.before
    taps = minimum(start + slide.kernel, counted.high) - maximum(start, counted.low)
    return as_vector(taps, np.dtype(np.float64), None)  # since their product may not fit an integer


@primitive
def _taps_at(geometry: Geometry, divisors: Divisors, d: int, h: int, w: Any) -> Any:
    layers = _taps_counted(geometry.depth, divisors.depth, d)
    lines = _taps_counted(geometry.height, divisors.height, h)
    return _taps_counted(geometry.width, divisors.width, w) * (layers * lines)


@inlined
def divisor_at(geometry: Geometry, divisors: Divisors, d: int, h: int, w: int) -> float:
    return divisors.uniform or _taps_at(geometry, divisors, d, h, w)


@helper
def divisor_of_window(geometry: Geometry, divisors: Divisors, window: int) -> float:
    """For a window numbered across planes."""
    _, d, h, w = place_of(geometry, site_and_channel(geometry, window)[0])
    return divisor_at(geometry, divisors, d, h, w)


@primitive
def _taps_along(like: Pointer, geometry: Geometry, divisors: Divisors, d: int, h: int, w: int) -> Any:
    return splat(like, _taps_at(geometry, divisors, d, h, count_up(INT64, lanes_of(like)) + w))


@inlined
def divisors_along(like: Pointer, geometry: Geometry, divisors: Divisors, d: int, h: int, w: int) -> Any:
    """A vector of them, from window `w` of a line on."""
    return splat(like, divisors.uniform) if divisors.uniform else _taps_along(like, geometry, divisors, d, h, w)


@inlined
def divide_sums(y: Pointer, geometry: Geometry, divisors: Divisors, first: int, last: int) -> None:
    """Turns the sums of windows [first, last) into averages. Channels come first."""
    place: Place = place_of(geometry, first)
    while first < last:
        _, d, h, w = place
        count = last - first if divisors.uniform else minimum(geometry.width.windows - w, last - first)
        for at in range(0, count, lanes_of(y)):
            averages = load_upto(y + (first + at), count - at) / divisors_along(y, geometry, divisors, d, h, w + at)
            store_upto(y + (first + at), averages, count - at)
        first, place = first + count, next_line(geometry, place)
