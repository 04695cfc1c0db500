"""The gradients of dense pooling with channels last.

The range is of bands of `dx`. A thread goes in order through every window that reaches its bands, and writes only
within them. So one sample can be shared out, and overlapping windows add up in one order however it is cut.
"""

from typing import Any, NamedTuple

from ..lang.floats import store_floats, widened
from ..lang.jit import Fixed, by_type, inlined
from ..lang.memory import load_like, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import first_lanes, minimum, quotient, select
from ..runs import fill
from ..runtime.launch import range_kernel
from ..windows import Slide, unravel
from .divisors import Divisors, divisor_at
from .geometry import (
    Box,
    Geometry,
    Place,
    box_of_sites,
    next_place,
    place_of,
    site_steps,
    start_walk,
    walk_on,
    windows_over,
)
from .indices import Indexed, Searched
from .interleaved import load_channels, reduce_box, width_of, zeros

Shares = tuple[Any, ...]  # the gradients of a vector of channels, and for max-pool, the sites that they go to


class Bands(NamedTuple):
    """Each plane is cut across its outermost axis."""

    outer: Slide
    thickness: int
    per_plane: int
    input_sites: int  # per coordinate of that axis
    output_sites: int  # per window of that axis
    is_tiling: bool  # every cell lies in exactly one window


def _shares_searched(
    source: Searched, dy: Vector, geometry: Geometry, place: Place, box: Box, window: int, channel: int, lanes: Fixed
) -> Shares:
    x = source.x + (place[0] * geometry.cells + channel)
    return dy, reduce_box(x, geometry, box, source.kinds, lanes)[1]


def _shares_indexed(
    source: Indexed, dy: Vector, geometry: Geometry, place: Place, box: Box, window: int, channel: int, lanes: Fixed
) -> Shares:
    return dy, load_channels(source.indices + window, lanes)


def _shares_averaged(
    source: Divisors, dy: Vector, geometry: Geometry, place: Place, box: Box, window: int, channel: int, lanes: Fixed
) -> Shares:
    return (dy / divisor_at(geometry, source, place[1], place[2], place[3]),)


_shares = by_type(0, {Searched: _shares_searched, Indexed: _shares_indexed, Divisors: _shares_averaged})


@primitive
def _share_of(shares: Shares, site: int) -> Any:
    return shares[0] if len(shares) == 1 else select(shares[1] == site, shares[0], 0)


@inlined
def _hand_out(shares: Shares, dx: Pointer, geometry: Geometry, box: Box, low: int, high: int, is_tiling: bool) -> None:
    steps = site_steps(geometry)
    walk, end = start_walk(box, steps)
    while walk[0] < minimum(end, high):
        if walk[0] >= low:
            target, share = dx + walk[0] * geometry.channels, _share_of(shares, walk[0])
            store_floats(target, share if is_tiling else share + widened(load_like(share, target)))
        walk = walk_on(walk, box, steps)


@range_kernel
def pool_interleaved_backward(
    dy: Pointer, source: Any, dx: Pointer, geometry: Geometry, bands: Bands, lanes: Fixed, first: int, last: int
) -> None:
    """The type of `source` says which pool it is. `dx` may be half precision only if no windows overlap."""
    channels, outer = geometry.channels, bands.outer
    for plane in range(quotient(first, bands.per_plane), quotient(last - 1, bands.per_plane) + 1):
        top = (first - minimum(plane * bands.per_plane, first)) * bands.thickness
        bottom = minimum(minimum(last - plane * bands.per_plane, bands.per_plane) * bands.thickness, outer.size)
        first_site = (plane * outer.windows + windows_over(outer, top)[0]) * bands.output_sites
        last_site = (plane * outer.windows + windows_over(outer, bottom - 1)[1]) * bands.output_sites
        target, low, high = dx + plane * geometry.cells, top * bands.input_sites, bottom * bands.input_sites
        place, cleared = place_of(geometry, first_site), high if bands.is_tiling else low
        for site in range(first_site, last_site):
            box = box_of_sites(geometry, place[1], place[2], place[3])
            end = minimum(start_walk(box, site_steps(geometry))[1], high)
            if end > cleared:  # just before use, so that it stays in cache
                fill(target + cleared * channels, (end - cleared) * channels, 0)
                cleared = end
            for start in range(0, channels, width_of(lanes)):
                channel = minimum(start, channels - width_of(lanes))
                window = site * channels + channel
                gradients = widened(load_channels(dy + window, lanes))
                if channel < start and not bands.is_tiling:  # the vector before has added these lanes
                    gradients = select(first_lanes(gradients, start - channel), 0, gradients)
                shares = _shares(source, gradients, geometry, place, box, window, channel, lanes)
                _hand_out(shares, target + channel, geometry, box, low, high, bands.is_tiling)
            place = next_place(geometry, place)
        fill(target + cleared * channels, (high - cleared) * channels, 0)


@range_kernel
def avg_pool_interleaved_long_backward(
    dy: Pointer, dx: Pointer, geometry: Geometry, like: Pointer, lanes: Fixed, divisors: Divisors, first: int, last: int
) -> None:
    """Where very many windows overlap, each site of `dx` gathers its shares, and adds them in the type of `like`."""
    depth, height, width, channels = geometry.depth, geometry.height, geometry.width, geometry.channels
    for site in range(first, last):
        layer, line, column = unravel(site, height.size, width.size)
        plane = quotient(layer, depth.size)
        first_d, last_d = windows_over(depth, layer - plane * depth.size)
        (first_h, last_h), (first_w, last_w) = windows_over(height, line), windows_over(width, column)
        for start in range(0, channels, width_of(lanes)):
            channel, total = minimum(start, channels - width_of(lanes)), zeros(like, lanes)
            for d in range(first_d, last_d):
                for h in range(first_h, last_h):
                    row = dy + (
                        plane * geometry.windows + (d * height.windows + h) * width.windows * channels + channel
                    )
                    for w in range(first_w, last_w):
                        total += load_like(total, row + w * channels) / divisor_at(geometry, divisors, d, h, w)
            store(dx + (site * channels + channel), total)
