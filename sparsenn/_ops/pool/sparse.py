"""The sparse path of max-pool."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.pool import sparse as kernels
from sparsenn_kernels.pool.geometry import Geometry, tabulate_first_cells, tabulate_windows
from sparsenn_kernels.pool.pairs import INDEX_ARRAYS, VALUE_ARRAYS, Lookup
from sparsenn_kernels.ranking import rank_workspace
from sparsenn_kernels.runtime.launch import RangeKernel

from ..._costs import Work
from ..._runtime.memory import require_memory
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import kernel_threads, per_thread, run_kernel
from ..._storage.convert import to_csr, to_dense
from ..._storage.results import Result
from ..._storage.sparse import Array, Operand, Sparse, index_type, layout_of
from .geometry import Pooling

_LARGEST_TABLE = 1 << 18  # elements
_LARGEST_TABULATED_TENSOR = 1 << 46  # the reciprocal is exact while position * cells is below 2**64
_PAIRS_PER_PART, _MOST_PARTS = 1 << 12, 1 << 10
_SECONDS_PER_PAIR = 5e-9
_NO_LOOKUP, _NO_INDICES = Lookup(np.empty(0, np.int32), 0, False), np.empty(0, np.int64)


def _has_table(pooling: Pooling) -> bool:
    cells, overlap = pooling.geometry.cells, pooling.geometry.overlap
    return cells > 2 and cells * overlap <= _LARGEST_TABLE and cells * pooling.planes <= _LARGEST_TABULATED_TENSOR


@lru_cache(maxsize=8)
def _lookup(geometry: Geometry) -> Lookup:
    table = np.full((geometry.cells, geometry.overlap), -1, np.int32)
    tabulate_windows(geometry, table)
    return Lookup(table, -(-(2**64) // geometry.cells), geometry.overlap == 1 and bool(table.min() >= 0))


def mean_overlap(geometry: Geometry) -> float:
    """About how many windows hold a cell."""
    taps = geometry.depth.kernel * geometry.height.kernel * geometry.width.kernel
    return min(taps * geometry.windows / geometry.cells, geometry.overlap)


def _serial_factor(pooling: Pooling) -> float:
    """Work is counted as if spread over all threads, but one plane is never split."""
    return max(get_num_threads() / max(pooling.planes, 1), 1)


def pairing_work(pooling: Pooling, entries: float) -> Work:
    geometry = pooling.geometry
    entries, windows = entries * _serial_factor(pooling), pooling.planes * geometry.windows * _serial_factor(pooling)
    pairs = entries * mean_overlap(geometry)
    listing = {"table_reads": entries * geometry.overlap} if _has_table(pooling) else {"divided": entries}
    touched = windows * -math.expm1(-pairs / (windows or 1))
    return {"pairs": pairs, "touched": touched, "ranked_words": min(windows / 64, 8 * pairs), **listing}


def backward_work(pooling: Pooling, x: Operand, has_indices: bool, entries: float) -> Work:
    geometry, factor = pooling.geometry, _serial_factor(pooling)
    work = {"gradients": entries * factor, "summed_words": min(x.size / 64, 8 * entries) * factor}
    if has_indices:
        return work
    if not isinstance(x, Sparse):
        taps = geometry.depth.kernel * geometry.height.kernel * geometry.width.kernel
        lines = min(entries * taps / geometry.width.kernel, x.size * x.dtype.itemsize / 64)
        return work | {"searched": entries * factor, "searched_cells": entries * taps * factor, "searched_lines": lines}
    pairing = pairing_work(pooling, x.entries)
    return work | pairing | {"second_inputs": 1, "untouched": max(entries * factor - pairing["touched"], 0)}


def _integers(pooling: Pooling, pairs: int, planes: int) -> int:
    span = planes * max(pooling.geometry.cells, pooling.geometry.windows)
    return INDEX_ARRAYS * (pairs + 1) + rank_workspace(pairs, span)


def _part_count(pooling: Pooling, pairs: float) -> int:
    return max(min(int(pairs / _PAIRS_PER_PART), _MOST_PARTS, pooling.planes), 1)


def workspace_bytes(pooling: Pooling, pairs: float) -> float:
    """If the entries are spread evenly. `_run` checks the real need."""
    parts = _part_count(pooling, pairs)
    elements = _integers(pooling, int(pairs / parts), pooling.planes // parts) + VALUE_ARRAYS * pairs / parts
    return 8 * elements * min(get_num_threads(), parts)


def _run(kernel: RangeKernel, lead: Csr, stored_x: Csr | None, pooling: Pooling, result: Result, *extras: Any) -> Any:
    geometry, dtype, is_backward = pooling.geometry, result.compute, kernel is kernels.max_pool_csr_backward
    growth, other = 1 if is_backward else geometry.overlap, stored_x or lead._replace(rows=0)
    pairs = len(lead.data) * (growth + is_backward) + (len(stored_x.data) * geometry.overlap if stored_x else 0)
    count, seconds = _part_count(pooling, pairs), pairs * _SECONDS_PER_PAIR
    parts, threads = np.empty((count + 1, kernels.PART_COLUMNS), np.int64), min(kernel_threads(seconds), count)
    size, most_pairs, most_planes = kernels.plan_parts(
        lead, growth, other, geometry, pooling.planes, parts, count, is_backward
    )
    integers = _integers(pooling, most_pairs, most_planes)
    require_memory(f"pooling to a result of shape {result.shape}", 8 * integers * threads)

    rows, columns = layout_of(result.shape)
    indptr, index = np.zeros(rows + 1, np.int64), index_type(columns)
    room = Csr(indptr, np.empty(size, index), np.empty(size, dtype), rows, columns)
    job = kernels.Job(geometry, _lookup(geometry) if _has_table(pooling) else _NO_LOOKUP, parts, room, most_pairs + 1)
    work = per_thread(integers, np.int64, threads), per_thread(VALUE_ARRAYS * job.capacity, dtype, threads)
    run_kernel(kernel, (lead, job, *work, *extras), count, seconds, threads)

    size = kernels.count_results(parts, count)
    whole = Csr(indptr, np.empty(size, index), np.empty(size, dtype), rows, columns)
    run_kernel(kernels.join_parts, (room, parts, result.size // pooling.planes, whole), count, 0.5e-9 * (size + rows))
    return result.from_csr(whole)


def forward(x: Operand, pooling: Pooling, result: Result, indices: Array | None) -> Any:
    if indices is not None:  # where nothing is stored, the first zero wins
        by_plane = indices.reshape(pooling.planes, -1)
        tabulate_first_cells(pooling.geometry, by_plane[0])
        by_plane[1:] = by_plane[0]
    extras = (_NO_INDICES, False) if indices is None else (indices, True)
    return _run(kernels.max_pool_csr_forward, to_csr(x, result.compute), None, pooling, result, *extras)


def backward(dy: Operand, x: Operand, pooling: Pooling, result: Result, indices: Array | None) -> Any:
    """Follows the entries of `dy`. A dense `x` is read only in their windows."""
    dtype = result.compute
    stored = to_csr(x, dtype) if indices is None and isinstance(x, Sparse) else None
    source = stored or (kernels.DenseInput(to_dense(x, dtype)) if indices is None else kernels.GivenIndices(indices))
    return _run(kernels.max_pool_csr_backward, to_csr(dy, dtype), stored, pooling, result, source)
