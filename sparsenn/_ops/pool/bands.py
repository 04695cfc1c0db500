"""How a plane is cut across its outermost axis, so that threads can share it."""

import math
from collections.abc import Callable

import numpy as np

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.pool.geometry import Geometry
from sparsenn_kernels.pool.interleaved_backward import Bands
from sparsenn_kernels.windows import Slide

from ..._runtime.threads import run_tasks
from ..._storage.sparse import between
from .geometry import Pooling, geometry_of

_FEWEST_CELLS, _LARGEST_WHOLE_PLANE = 1 << 12, 1 << 15
_MOST_WINDOWS_PER_PIECE = 256
_MOST_UNBROKEN_PAIRS = 1 << 22  # of an entry and a window: Ctrl-C is seen only between launches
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
    """For the sparse path, which gives a plane to one thread. Where no window crosses a cut, each piece is a plane too.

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


def in_sparse_bands(
    follow: Callable[..., Csr],
    x: Csr | None,
    dy: Csr | None,
    pooling: Pooling,
    growth: int,
    seconds: float,
) -> Csr:
    """`follow(x, dy, seconds)`, which is backward if there is a `dy`, and makes `growth` pairs of each entry.

    If a plane holds very many, each band of windows is pooled from just the entries near it, and keeps its own results.
    """
    geometry, leads = pooling.geometry, [each for each in (x, dy) if each is not None]
    lead = max(leads, key=lambda each: len(each.data))
    if len(lead.data) * growth <= _MOST_UNBROKEN_PAIRS:
        return follow(x, dy, seconds)
    entries = np.arange(0, len(lead.data), max(_MOST_UNBROKEN_PAIRS // growth, 1))
    positions = (lead.indptr.searchsorted(entries, "right") - 1) * lead.columns + lead.indices[entries]
    planes, places = np.divmod(positions, geometry.cells if lead is x else geometry.windows)
    if np.diff(planes).all():
        return follow(x, dy, seconds)

    # Along the outermost axis, windows and cells are numbered across the planes.
    outer = _from_outermost(geometry)[0]
    extent = (outer.kernel - 1) * outer.dilation + 1
    reach = -(-extent // outer.stride)  # in windows. No band is thinner, so few entries are pooled twice
    line_cells, line_windows = geometry.cells // outer.size, geometry.windows // outer.windows
    windows = places // line_cells // outer.stride if lead is x else places // line_windows
    starts = planes * outer.windows + windows.clip(max=outer.windows - 1) // reach * reach
    cuts = sorted({0, *starts.tolist(), pooling.planes * outer.windows})

    def position_of(window: int, tap: int = 0) -> int:
        plane, along = divmod(window, outer.windows)
        return plane * geometry.cells + min(max(along * outer.stride - outer.before + tap, 0), outer.size) * line_cells

    def pool_band(number: int) -> Csr:
        first, last = cuts[number : number + 2]
        earliest = first if dy is None else max(first - reach, 0)
        near_x = None if x is None else between(x, position_of(earliest), position_of(last, extent))
        near_dy = None if dy is None else between(dy, earliest * line_windows, last * line_windows)
        found = follow(near_x, near_dy, seconds / len(cuts))
        if dy is None:
            return between(found, first * line_windows, last * line_windows)
        return between(found, position_of(first), position_of(last))

    indptrs, indices, data, rows, columns = zip(*run_tasks(pool_band, len(cuts) - 1, seconds), strict=True)
    return Csr(sum(indptrs), np.concatenate(indices), np.concatenate(data), rows[0], columns[0])


def bands_of(geometry: Geometry) -> Bands:
    """For the gradient of a dense pool with channels last."""
    outer, *inner = _from_outermost(geometry)
    input_sites, output_sites = math.prod([one.size for one in inner]), math.prod([one.windows for one in inner])
    extent = (outer.kernel - 1) * outer.dilation + 1
    wanted = max(extent if extent <= outer.stride else _EXTENTS * extent, _FEWEST_CELLS * outer.size // geometry.cells)
    thickness = min(-(-wanted // outer.stride) * outer.stride, outer.size)
    count = -(-outer.size // thickness)
    return Bands(outer, thickness, count, input_sites, output_sites, all(map(_tiles, geometry[:3])))
