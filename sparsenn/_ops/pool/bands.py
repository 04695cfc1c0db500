"""How the gradient of a pool with channels last is cut into bands for the threads."""

import math

from sparsenn_kernels.pool.geometry import Geometry
from sparsenn_kernels.pool.interleaved_backward import Bands
from sparsenn_kernels.windows import Slide

_FEWEST_CELLS = 1 << 12
_EXTENTS = 3  # windows that cross a cut are searched twice, so a band is a few windows thick


def _tiles(slide: Slide) -> bool:
    is_gapless = slide.dilation == 1 and (slide.windows == 1 or slide.stride == slide.kernel)
    return is_gapless and slide.windows * slide.kernel - slide.before >= slide.size


def bands_of(geometry: Geometry) -> Bands:
    outer, *inner = geometry[:3]
    while inner and outer.size == outer.windows == 1:
        outer, *inner = inner
    input_sites, output_sites = math.prod([one.size for one in inner]), math.prod([one.windows for one in inner])
    extent = (outer.kernel - 1) * outer.dilation + 1
    wanted = max(extent if extent <= outer.stride else _EXTENTS * extent, _FEWEST_CELLS * outer.size // geometry.cells)
    thickness = min(-(-wanted // outer.stride) * outer.stride, outer.size)
    count = -(-outer.size // thickness)
    return Bands(outer, thickness, count, input_sites, output_sites, all(map(_tiles, geometry[:3])))
