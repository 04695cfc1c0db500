"""The dense path of max-pool."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.lang.jit import Fixed
from sparsenn_kernels.lang.target import vector_bytes
from sparsenn_kernels.pool import dense as kernels
from sparsenn_kernels.pool import stencil
from sparsenn_kernels.pool.geometry import Geometry, tabulate_line_starts
from sparsenn_kernels.pool.separable import Blocking, choose_blocking
from sparsenn_kernels.runtime.launch import PerThread

from ..._costs import Work
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import kernel_threads, per_thread, run_kernel
from ..._storage.blocks import run_in_blocks, should_stream
from ..._storage.operands import DType
from ..._storage.results import Result
from ..._storage.sparse import INT32_MAX, Array, Operand
from .geometry import Pooling

_LARGEST_TABLE = 1 << 16
_STREAMED_PLANE_CELLS = range(512, 1 << 16)  # its two ends can't be streamed, and a copy must stay in cache


def _as_runs(geometry: Geometry) -> kernels.Runs | None:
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
        return kernels.Runs(axis.kernel * inner, axis.stride * inner)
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


class _Search(NamedTuple):
    """How one geometry's windows are searched, and the work for one plane."""

    method: kernels.Runs | Blocking | None  # None for a stencil
    work: Work
    seconds: float


@lru_cache(maxsize=256)
def _search(geometry: Geometry, itemsize: int) -> _Search:
    depth, height, width, *_ = geometry
    lanes, runs = vector_bytes() // itemsize, _as_runs(geometry)
    if runs and runs.length >= lanes:
        vectors = geometry.windows * runs.length / lanes
        return _Search(
            runs, {"runs": geometry.windows, "run_vectors": vectors}, 4e-9 * geometry.windows + 1e-9 * vectors
        )
    lines, rows, across = depth.windows * height.windows, depth.kernel * height.kernel, -(-width.windows // lanes)
    if _suits_stencil(geometry):
        taps = lines * across * rows * width.kernel
        return _Search(None, {"stencil_lines": lines, "stencil_taps": taps}, 4e-9 * lines + 0.7e-9 * taps)
    steps = lines * (rows * -(-width.size // lanes) + across * width.kernel * (1 if width.stride <= 2 else lanes / 2))
    return _Search(choose_blocking(geometry, itemsize), {"lines": lines, "steps": steps}, 12e-9 * lines + 1e-9 * steps)


@lru_cache(maxsize=16)
def _stencil_fields(geometry: Geometry) -> tuple[Fixed, Fixed, Fixed, Array]:
    depth, height, width, *_ = geometry
    table = np.empty((depth.windows * height.windows, depth.kernel * height.kernel), np.int64)
    tabulate_line_starts(geometry, table)
    return Fixed(table.shape[1]), Fixed(width.kernel), Fixed(width.stride), table


def work(pooling: Pooling, dtype: DType) -> Work:
    per_plane = _search(pooling.geometry, dtype.itemsize).work | {"windows": pooling.geometry.windows}
    return {kind: amount * pooling.planes for kind, amount in per_plane.items()}


def _buffer_size(search: _Search) -> int:
    return search.method.workspace if isinstance(search.method, Blocking) else 0


def workspace(geometry: Geometry, dtype: DType) -> int:
    return _buffer_size(_search(geometry, dtype.itemsize)) * (dtype.itemsize + 8) * get_num_threads()


def _cell_type(geometry: Geometry, dtype: DType) -> type:
    """Cells as wide as the values share their comparison masks."""
    return np.int32 if dtype.itemsize < 8 and geometry.cells < INT32_MAX // 2 else np.int64


def _arguments(x: Array, geometry: Geometry, threads: int, *types: Any) -> tuple[Geometry, Any, tuple[PerThread, ...]]:
    search = _search(geometry, x.itemsize)
    buffers = tuple([per_thread(_buffer_size(search), dtype, threads) for dtype in types])
    return geometry, search.method or stencil.Stencil(*_stencil_fields(geometry), x.size), buffers


def find_winners(x: Array, out: Array, geometry: Geometry, as_cells: bool = False) -> None:
    """The maxima of contiguous planes, or the cells that hold them."""
    planes = x.size // geometry.cells
    seconds = planes * _search(geometry, x.itemsize).seconds * (1 + as_cells)
    threads, types = kernel_threads(seconds), (x.dtype, _cell_type(geometry, x.dtype)) if as_cells else (x.dtype,)
    arguments = (x, out, *_arguments(x, geometry, threads, *types))
    run_kernel(kernels.max_pool_dense_forward, arguments, planes * geometry.windows, seconds, threads)


def forward(x: Operand, pooling: Pooling, result: Result, indices: Array | None) -> Any:
    geometry = pooling.geometry

    def compute(first: int, last: int, block: Array, y: Array) -> None:
        find_winners(block, y, geometry)
        if indices is not None:
            find_winners(block, indices.reshape(-1)[first * geometry.windows :], geometry, as_cells=True)

    seconds = pooling.planes * _search(geometry, result.compute.itemsize).seconds
    return run_in_blocks(compute, pooling.planes, [x], result, seconds)


def _backward_seconds(geometry: Geometry, dtype: DType) -> float:
    """For one plane."""
    return 2 * _search(geometry, dtype.itemsize).seconds + 0.7e-9 * geometry.windows


def find_and_add(dy: Array, x: Array, dx: Array, geometry: Geometry) -> None:
    """The gradient of contiguous planes."""
    planes, dtype = x.size // geometry.cells, x.dtype
    seconds, cell_type = planes * _backward_seconds(geometry, dtype), _cell_type(geometry, dtype)
    threads, streams = kernel_threads(seconds), geometry.cells in _STREAMED_PLANE_CELLS and should_stream(dx)
    winners = per_thread(kernels.WINNERS_AT_ONCE, cell_type, threads)
    staged = per_thread(geometry.cells * streams, dtype, threads)
    arguments = (dy, x, dx, *_arguments(x, geometry, threads, dtype, cell_type), winners, staged, streams)
    run_kernel(kernels.max_pool_dense_backward, arguments, planes, seconds, threads)


def backward(dy: Operand, x: Operand, pooling: Pooling, result: Result, indices: Array | None) -> Any:
    geometry, planes = pooling.geometry, pooling.planes
    plane_seconds = _backward_seconds(geometry, result.compute)

    def search(first: int, last: int, dy_block: Array, x_block: Array, dx: Array) -> None:
        find_and_add(dy_block, x_block, dx, geometry)

    if indices is None:
        return run_in_blocks(search, planes, [dy, x], result, planes * plane_seconds)
    flat = indices.reshape(-1)

    def add(first: int, last: int, dy_block: Array, dx: Array) -> None:
        arguments = (dy_block, flat[first * geometry.windows :], dx, geometry)
        run_kernel(kernels.max_pool_indexed_backward, arguments, last - first, (last - first) * plane_seconds)

    return run_in_blocks(add, planes, [dy], result, planes * plane_seconds)
