"""The dense path of max-pool. Each function prepares the work on so many contiguous planes, and returns it."""

from typing import NamedTuple

import numpy as np

from sparsenn_kernels.pool import dense as kernels
from sparsenn_kernels.pool.geometry import Geometry
from sparsenn_kernels.pool.indices import Indexed, Searched, add_at_indices
from sparsenn_kernels.pool.interleaved import max_pool_interleaved_forward
from sparsenn_kernels.pool.interleaved_backward import pool_interleaved_backward

from ..._runtime.threads import Launch, kernel_threads, per_thread
from ..._storage.convert import copy_into
from ..._storage.operands import DType
from ..._storage.sparse import INT32_MAX, Array
from ..drivers.blocks import can_stream, is_worth_streaming
from .bands import bands_of
from .methods import Run, Traversal, buffer_bytes, buffers_for, channel_lanes, like, method_argument, sum_type

_STREAMED_PLANE_CELLS = range(512, 1 << 16)  # its two ends can't be streamed, and a copy must stay in cache
_MOST_UNBROKEN_WORK = 2e7  # vector operations: Ctrl-C is seen only between launches
_STEP_WINDOWS = 1 << 17


class Search(NamedTuple):
    """How the winners are found in `x`."""

    traversal: Traversal
    geometry: Geometry
    dtype: DType  # in which values are compared

    @property
    def site_type(self) -> type:
        """Sites as wide as the values share their comparison masks."""
        return np.int32 if self.dtype.itemsize < 8 and self.geometry.cells < INT32_MAX // 2 else np.int64

    def over(self, windows: range, planes: int, seconds: float, has_indices: bool) -> Run:
        """`run(x, y)` or `run(x, y, indices)` writes the winners of `windows`, whole sites, from the start of each."""
        traversal, geometry, dtype = self
        method = method_argument(traversal, geometry, dtype.itemsize, planes)
        types = (dtype, self.site_type) if has_indices else (dtype,)
        skipped, sites = windows.start // geometry.channels, len(windows) // geometry.channels
        kernel = kernels.max_pool_dense_indexed_forward if has_indices else kernels.max_pool_dense_forward
        kernel = max_pool_interleaved_forward if traversal.name == "interleaved" else kernel
        launch, kinds = Launch(kernel, sites, seconds), tuple(map(like, types))
        if not traversal.buffer_size:
            return lambda x, *outs: launch((x, outs, geometry, method, kinds, skipped))

        def run(x: Array, *outs: Array) -> None:
            threads = kernel_threads(seconds)
            launch((x, outs, geometry, method, buffers_for(traversal.buffer_size, types, threads), skipped), threads)

        return run


def _goes_by_bands(geometry: Geometry, search: Search | None) -> bool:
    return geometry.channels > 1 if search is None else search.traversal.name == "interleaved"


def _needs_steps(geometry: Geometry, search: Search | None, dtype: DType) -> bool:
    """Whether a plane's sums are too long for their type, or too slow for one launch."""
    if sum_type(dtype, geometry.overlap) != dtype:
        return True
    pieces = bands_of(geometry).per_plane if _goes_by_bands(geometry, search) else 1
    return search is not None and sum(search.traversal.work.values()) / pieces > _MOST_UNBROKEN_WORK


def takes_halves(geometry: Geometry, search: Search | None, dtype: DType) -> bool:
    """Whether backward reads and writes half precision in place. Overlapping windows must add up in float32."""
    return _goes_by_bands(geometry, search) and geometry.overlap == 1 and not _needs_steps(geometry, search, dtype)


def _in_steps(geometry: Geometry, search: Search | None, dtype: DType, planes: int, seconds: float) -> Run:
    """The threads search a step of windows together, and then one adds their gradients in order."""
    wide, step = sum_type(dtype, geometry.overlap), -(-_STEP_WINDOWS // geometry.channels) * geometry.channels
    group = max(_STEP_WINDOWS // max(geometry.cells, geometry.windows), 1)

    def add_up(dy: Array, source: Array, sums: Array) -> None:
        sums.fill(0)
        for first in range(0, dy.size, step):
            windows = range(first, min(first + step, dy.size))
            indices = source[first:] if search is None else np.empty(len(windows), np.int64)
            if search is not None:
                share = len(windows) / (planes * geometry.windows)
                search.over(windows, len(dy), seconds * share, True)(
                    source, np.empty(len(windows), search.dtype), indices
                )
            add_at_indices(dy, indices, sums, geometry, windows.start, windows.stop)

    def run(*arrays: Array) -> None:
        for first in range(0, planes, group):
            dy, source, dx = (array.reshape(planes, -1)[first : first + group] for array in arrays)
            add_up(dy, source.reshape(-1), sums := dx if wide == dtype else np.empty(dx.shape, wide))
            if sums is not dx:
                copy_into(dx, sums)

    return run


def _by_bands(geometry: Geometry, search: Search | None, dtype: DType, planes: int, seconds: float) -> Run:
    bands, lanes = bands_of(geometry), channel_lanes(geometry, dtype.itemsize)
    launch = Launch(pool_interleaved_backward, planes * bands.per_plane, seconds)
    if search is None:
        return lambda dy, indices, dx: launch((dy, Indexed(indices), dx, geometry, bands, lanes))
    kinds = like(search.dtype), like(search.site_type)
    return lambda dy, x, dx: launch((dy, Searched(x, kinds), dx, geometry, bands, lanes))


def _by_planes(geometry: Geometry, search: Search | None, dtype: DType, planes: int, seconds: float) -> Run:
    if search is None:
        indexed = Launch(kernels.max_pool_indexed_backward, planes, seconds)
        return lambda dy, indices, dx: indexed((dy, indices, dx, geometry))
    launch, size = Launch(kernels.max_pool_dense_backward, planes, seconds), search.traversal.buffer_size
    method = method_argument(search.traversal, geometry, search.dtype.itemsize, planes)
    types = (search.dtype, search.site_type)
    kinds, unstaged = tuple(map(like, types)), like(dtype)
    is_large = geometry.cells in _STREAMED_PLANE_CELLS and is_worth_streaming(planes * geometry.cells * dtype.itemsize)

    def run(dy: Array, x: Array, dx: Array) -> None:
        threads, streams = kernel_threads(seconds), is_large and can_stream(dx)
        buffers = buffers_for(size, types, threads) if size else kinds
        staged = per_thread(geometry.cells, dtype, threads) if streams else unstaged
        launch((dy, x, dx, geometry, method, buffers, staged, streams), threads)

    return run


def backward(geometry: Geometry, search: Search | None, dtype: DType, planes: int, seconds: float) -> Run:
    """`run(dy, x, dx)`, or with no `search`, `run(dy, indices, dx)`."""
    if _needs_steps(geometry, search, dtype):
        return _in_steps(geometry, search, dtype, planes, seconds)
    return (_by_bands if _goes_by_bands(geometry, search) else _by_planes)(geometry, search, dtype, planes, seconds)


def backward_bytes(geometry: Geometry, search: Search | None, dtype: DType, planes: int) -> int:
    nbytes = 0 if search is None else buffer_bytes(search.traversal, search.dtype)
    if not _needs_steps(geometry, search, dtype):
        return nbytes
    sums = min(max(geometry.cells, _STEP_WINDOWS), planes * geometry.cells)
    indices = min(_STEP_WINDOWS + geometry.channels, planes * geometry.windows)
    return nbytes + 8 * (2 * indices + sums * (sum_type(dtype, geometry.overlap) != dtype))
