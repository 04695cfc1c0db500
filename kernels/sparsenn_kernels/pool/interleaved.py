"""Dense pooling with channels last: each lane of a vector is a channel, so no shuffle is needed.

`lanes` is at most the number of channels, and a last, partial vector overlaps the one before it. Only real cells
are visited, so with one lane these kernels also serve channels-first windows that are mostly padding. Where
they compute in floats, a 16-bit array holds half precision.
"""

from typing import Any

from ..lang.floats import store_floats, widened
from ..lang.jit import Fixed, inlined
from ..lang.memory import CACHE_LINE, cast, load_like, prefetch, store
from ..lang.staging import primitive
from ..lang.values import Pointer, as_vector
from ..lang.vector import minimum
from ..runtime.launch import range_kernel
from .contenders import Buffers, Contenders, Sums, against_later, neutral
from .divisors import Divisors, divisor_at
from .geometry import Box, Geometry, box_of_sites, next_place, place_of, site_steps, start_walk, walk_on

_PREFETCH_BYTES = 2048


@primitive
def width_of(lanes: Fixed) -> int:
    count: int = lanes.value
    return count


@primitive
def zeros(like: Pointer, lanes: Fixed) -> Any:
    return as_vector(0, like.dtype, lanes.value)


@primitive
def load_channels(source: Pointer, lanes: Fixed) -> Any:
    for line in range(0, lanes.value * source.dtype.itemsize, CACHE_LINE):
        prefetch(source + (line + _PREFETCH_BYTES) // source.dtype.itemsize)
    return load_like(zeros(source, lanes), source)


@primitive
def _at_site(kinds: Buffers, values: Any, site: int, lanes: Fixed) -> Contenders:
    return tuple(as_vector(value, like.dtype, lanes.value) for value, like in zip((values, site), kinds, strict=False))


@primitive
def _read_as(kinds: Buffers, stored: Any) -> Any:
    return widened(stored) if kinds[0].dtype.kind == "f" else stored


@primitive
def _write(outs: Buffers, at: int, winners: Contenders) -> None:
    for out, vector in zip(outs, winners, strict=True):
        (store_floats if vector.dtype.kind == "f" else store)(out + at, vector)


@inlined
def reduce_box(x: Pointer, geometry: Geometry, box: Box, kinds: Buffers, lanes: Fixed) -> Contenders:
    """The winners or the sums of a vector of channels. `kinds` are buffers of which only the types matter."""
    best, steps = _at_site(kinds, neutral(kinds), box[0], lanes), site_steps(geometry)
    walk, end = start_walk(box, steps)
    while walk[0] < end:
        values = _read_as(kinds, load_channels(x + walk[0] * geometry.channels, lanes))
        best = against_later(kinds, best, _at_site(kinds, values, walk[0], lanes))
        walk = walk_on(walk, box, steps)
    return best


@range_kernel
def max_pool_interleaved_forward(
    x: Pointer, outs: Buffers, geometry: Geometry, lanes: Fixed, kinds: Buffers, skipped: int, first: int, last: int
) -> None:
    """`outs` are the maxima and perhaps their indices. They and the range start after `skipped` sites of the result."""
    channels, place = geometry.channels, place_of(geometry, skipped + first)
    for site in range(first, last):
        plane, d, h, w = place
        box = box_of_sites(geometry, d, h, w)
        for start in range(0, channels, width_of(lanes)):
            channel = minimum(start, channels - width_of(lanes))
            winners = reduce_box(x + (plane * geometry.cells + channel), geometry, box, kinds, lanes)
            _write(outs, site * channels + channel, winners)
        place = next_place(geometry, place)


@range_kernel
def avg_pool_interleaved_forward(
    x: Pointer, y: Pointer, geometry: Geometry, like: Pointer, lanes: Fixed, divisors: Divisors, first: int, last: int
) -> None:
    """The range is of the result's sites. The sums have the type of `like`."""
    channels, place = geometry.channels, place_of(geometry, first)
    for site in range(first, last):
        plane, d, h, w = place
        box, divisor = box_of_sites(geometry, d, h, w), cast(like, divisor_at(geometry, divisors, d, h, w))
        for start in range(0, channels, width_of(lanes)):
            channel = minimum(start, channels - width_of(lanes))
            (sums,) = reduce_box(x + (plane * geometry.cells + channel), geometry, box, Sums(like), lanes)
            store_floats(y + (site * channels + channel), sums / divisor)
        place = next_place(geometry, place)
