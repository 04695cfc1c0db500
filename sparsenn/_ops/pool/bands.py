"""How a plane is cut across its outermost axis, so that threads can share it."""

import math

from sparsenn_kernels.pool.geometry import Geometry
from sparsenn_kernels.pool.interleaved_backward import Bands
from sparsenn_kernels.windows import Slide

from .geometry import Pooling, geometry_of

_FEWEST_CELLS, _LARGEST_WHOLE_PLANE = 1 << 12, 1 << 15
_MOST_WINDOWS_PER_PIECE = 256
_EXTENTS = 3  # windows that cross a cut are searched twice, so a band is a few windows thick


def _tiles(slide: Slide) -> bool:
    is_gapless = slide.dilation == 1 and (slide.windows == 1 or slide.stride == slide.kernel)
    return is_gapless and slide.windows * slide.kernel - slide.before >= slide.size


def _from_outermost(geometry: Geometry) -> list[Slide]:
    slides = list(geometry[:3])
    while len(slides) > 1 and slides[0].size == slides[0].windows == 1:
        del slides[0]
    return slides


def in_smaller_planes(pooling: Pooling) -> Pooling:
    """For the sparse path, which never splits a plane. Where no window crosses a cut, each piece is a plane too.

    Windows and cells keep their positions in the whole tensor, but sites, and so indices, change.
    """
    geometry, (outer, *inner) = pooling.geometry, _from_outermost(pooling.geometry)
    is_cut_cleanly = outer.before == 0 and (outer.kernel - 1) * outer.dilation < outer.stride
    if geometry.cells <= _LARGEST_WHOLE_PLANE or not is_cut_cleanly or outer.windows * outer.stride != outer.size:
        return pooling
    most = min(_FEWEST_CELLS * outer.windows // geometry.cells, _MOST_WINDOWS_PER_PIECE)
    windows = next((count for count in range(most, 1, -1) if outer.windows % count == 0), 1)
    piece = geometry_of([outer._replace(size=windows * outer.stride, windows=windows), *inner], geometry.channels)
    return pooling._replace(geometry=piece, planes=pooling.planes * outer.windows // windows)


def bands_of(geometry: Geometry) -> Bands:
    """For the gradient of a dense pool with channels last."""
    outer, *inner = _from_outermost(geometry)
    input_sites, output_sites = math.prod([one.size for one in inner]), math.prod([one.windows for one in inner])
    extent = (outer.kernel - 1) * outer.dilation + 1
    wanted = max(extent if extent <= outer.stride else _EXTENTS * extent, _FEWEST_CELLS * outer.size // geometry.cells)
    thickness = min(-(-wanted // outer.stride) * outer.stride, outer.size)
    count = -(-outer.size // thickness)
    return Bands(outer, thickness, count, input_sites, output_sites, all(map(_tiles, geometry[:3])))
