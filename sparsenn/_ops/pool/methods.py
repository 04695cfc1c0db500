"""Which dense code goes through a geometry's windows, and what it costs."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.lang.jit import Fixed
from sparsenn_kernels.lang.target import vector_bytes
from sparsenn_kernels.pool import stencil
from sparsenn_kernels.pool.contiguous import Runs
from sparsenn_kernels.pool.geometry import Geometry
from sparsenn_kernels.pool.separable import choose_blocking
from sparsenn_kernels.windows import Slide

from ..._planning.costs import Model, Work
from ..._planning.dispatch import Route
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import per_thread
from ..._storage.operands import FLOAT64, DType
from ..._storage.result import Result
from ..._storage.sparse import INT32_MAX, Array
from .geometry import most_cells, most_cells_along

Run = Callable[..., None]
_LARGEST_TABLE = 1 << 16
_LARGEST_PLANNED_TABLE = 1 << 13
_MOST_PADDED = 16  # a window this many times as wide as its line is cheaper cell by cell than with vectors of padding
LONGEST_FLOAT32_SUM = 256
_MOST_REGISTERS = 4  # of channels at once
_REGISTERS_PER_WALK = 2  # walking through a window costs about as much as this many registers of channels
_SHORT_CHAIN, _WAITING_STEPS = 32, 3
_MOST_ODD_LANES = 8  # up to this many channels get a vector of exactly their width


# Rough seconds for each method's kinds of work, when it finds maxima or sums.
_RATES = {
    "runs": {"runs": 2e-9, "run_vectors": 3e-10},
    "stencil": {"stencil_lines": 1e-9, "stencil_taps": 3.5e-10},
    "separable": {"lines": 5e-9, "steps": 6e-10},
    "interleaved": {"boxes": 2e-9, "box_taps": 4e-10},
}


class Traversal(NamedTuple):
    """One method, for one geometry and type."""

    name: str
    work: Work  # for one plane
    buffer_size: int = 0
    table_size: int = 0

    def writing(self, result: Result) -> Result:
        """The interleaved kernels convert half precision themselves."""
        return result.with_halves() if self.name == "interleaved" else result

    def work_for(self, planes: int) -> Work:
        return {kind: amount * planes for kind, amount in self.work.items()}


def dense_models(op: str, effort: float, **shared: float) -> dict[str, Model]:
    """By method, for an op that takes `effort` times as long over each window as finding its maximum does."""
    return {
        name: Model(f"{op}/{name}", **shared, **{kind: rate * effort for kind, rate in rates.items()})
        for name, rates in _RATES.items()
    }


def as_runs(geometry: Geometry) -> Runs | None:
    """Windows are runs if they span the inner axes wholly, and slide along the next with no gaps or padding."""
    inner, axes = 1, [geometry.depth, geometry.height, geometry.width]
    while (
        len(axes) > 1
        and axes[-1].windows == 1
        and axes[-1].dilation == 1
        and axes[-1].kernel - axes[-1].before >= axes[-1].size
    ):
        inner *= axes.pop().size
    *outer, axis = axes
    is_unpadded = axis.before == 0 and (axis.windows - 1) * axis.stride + axis.kernel <= axis.size
    if is_unpadded and axis.dilation == 1 and all(other.size == other.windows == 1 for other in outer):
        return Runs(axis.kernel * inner, axis.stride * inner)
    return None


def _suits_stencil(geometry: Geometry) -> bool:
    """Each shape of stencil compiles anew, so only the usual ones get one: small, and square where they pool."""
    depth, height, width, *_ = geometry
    rows = depth.kernel * height.kernel
    return (
        width.dilation == 1
        and 2 <= width.kernel <= stencil.WIDEST
        and width.stride <= min(width.kernel, stencil.LONGEST_STRIDE)
        and {depth.kernel, height.kernel} <= {1, width.kernel}
        and rows * width.kernel <= stencil.MOST_CELLS
        and rows * depth.windows * height.windows <= _LARGEST_TABLE
        and width.size < INT32_MAX // 2
    )


def _is_mostly_padding(width: Slide) -> bool:
    return (width.kernel - 1) * width.dilation > _MOST_PADDED * (width.size + 1)


def channel_lanes(geometry: Geometry, itemsize: int) -> Fixed:
    """How many channels to take at once. A last vector that overlaps the one before is wasted work, or worse."""
    channels, lanes = geometry.channels, vector_bytes() // itemsize
    if channels <= _MOST_ODD_LANES:
        return Fixed(channels)

    def cost(width: int) -> float:
        vectors = -(-channels // width) + (channels % width > 0)
        return vectors * (_REGISTERS_PER_WALK + max(width / lanes, 1))

    widths = [1 << bit for bit in range(2, min(channels, _MOST_REGISTERS * lanes).bit_length())]
    return Fixed(min(widths, key=cost))


def chained(steps: int) -> int:
    """The cost of steps that each wait for the one before. The CPU overlaps only short chains of them."""
    return steps + _WAITING_STEPS * max(steps - _SHORT_CHAIN, 0)


def interleaved(geometry: Geometry, itemsize: int) -> Traversal:
    boxes = geometry.windows / min(channel_lanes(geometry, itemsize).value, vector_bytes() // itemsize)
    return Traversal("interleaved", {"boxes": boxes, "box_taps": boxes * most_cells(geometry)})


def _separable(geometry: Geometry, itemsize: int) -> Traversal:
    (depth, height, width, *_), lanes = geometry, vector_bytes() // itemsize
    folds = most_cells_along(depth) * most_cells_along(height) * -(-width.size // lanes)
    slides = -(-width.windows // lanes) * chained(width.kernel) * (1 if width.stride <= 2 else lanes / 2)
    lines, buffer_size = depth.windows * height.windows, choose_blocking(geometry, itemsize).workspace
    return Traversal("separable", {"lines": lines, "steps": lines * (folds + slides)}, buffer_size)


def traversals(geometry: Geometry, itemsize: int) -> list[Traversal]:
    """Those that apply, the best first. The last needs no workspace."""
    (depth, height, width, *_), lanes, found = geometry, vector_bytes() // itemsize, []
    if geometry.channels == 1:
        if (runs := as_runs(geometry)) and runs.length >= lanes:
            found.append(
                Traversal("runs", {"runs": geometry.windows, "run_vectors": geometry.windows * runs.length / lanes})
            )
        if _suits_stencil(geometry):
            lines, rows = depth.windows * height.windows, depth.kernel * height.kernel
            taps = lines * -(-width.windows // lanes) * rows * width.kernel
            found.append(Traversal("stencil", {"stencil_lines": lines, "stencil_taps": taps}, table_size=lines * rows))
        if not _is_mostly_padding(width):
            found.append(_separable(geometry, itemsize))
    return [*found, interleaved(geometry, itemsize)]


def best_first(routes: list[Route]) -> list[Route]:
    """For the routes of `traversals`: the later ones are kept for when memory is short."""
    return [route._replace(is_last_resort=number > 0) for number, route in enumerate(routes)]


def _real_coordinates(slide: Slide) -> Array:
    """(windows, kernel): where each tap lies, or if that is padding, its nearest real neighbour."""
    taps = np.arange(slide.windows)[:, None] * slide.stride - slide.before + np.arange(slide.kernel) * slide.dilation
    first = taps.min(axis=1, keepdims=True, where=taps >= 0, initial=slide.size)
    last = taps.max(axis=1, keepdims=True, where=taps < slide.size, initial=0)
    coordinates: Array = taps.clip(first, last)
    return coordinates


@lru_cache(maxsize=16)
def _line_starts(geometry: Geometry) -> Array:
    layers, lines = _real_coordinates(geometry.depth), _real_coordinates(geometry.height)
    starts = (layers[:, None, :, None] * geometry.height.size + lines[None, :, None, :]) * geometry.width.size
    return np.ascontiguousarray(starts, np.int64).reshape(len(layers) * len(lines), -1)


def method_argument(traversal: Traversal, geometry: Geometry, itemsize: int, planes: int) -> Any:
    """What a kernel takes as its method."""
    name, width = traversal.name, geometry.width
    if name == "stencil":
        table = _line_starts(geometry)
        shape = Fixed(table.shape[1]), Fixed(width.kernel), Fixed(width.stride)
        return stencil.Stencil(*shape, table, planes * geometry.cells)
    if name == "interleaved":
        return channel_lanes(geometry, itemsize)
    return as_runs(geometry) if name == "runs" else choose_blocking(geometry, itemsize)


def like(dtype: Any) -> Array:
    """An argument that only gives a kernel a type."""
    return np.empty(0, dtype)


def sum_type(dtype: DType, terms: int) -> DType:
    """float32 sums of many terms would drift."""
    return FLOAT64 if terms > LONGEST_FLOAT32_SUM else dtype


def buffers_for(size: int, types: tuple[Any, ...], threads: int) -> tuple[Any, ...]:
    return tuple([per_thread(size, dtype, threads) for dtype in types])


def buffer_bytes(traversal: Traversal, dtype: DType) -> int:
    """With room for sites, or for wider sums."""
    return traversal.buffer_size * (dtype.itemsize + 8) * get_num_threads() + 8 * traversal.table_size


def prepared(traversal: Traversal | None, prepare: Callable[[], Run]) -> Run:
    """`prepare()`, put off until each call if it would tie a large table to a cached plan."""
    if traversal is None or traversal.table_size <= _LARGEST_PLANNED_TABLE:
        return prepare()
    return lambda *arrays: prepare()(*arrays)
