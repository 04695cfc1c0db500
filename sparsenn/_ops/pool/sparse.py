"""The sparse paths of the pools."""

from functools import lru_cache
from typing import Any

import numpy as np

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.pool import parts as sharing
from sparsenn_kernels.pool import sparse as max_kernels
from sparsenn_kernels.pool import sparse_average as average_kernels
from sparsenn_kernels.pool.divisors import Divisors
from sparsenn_kernels.pool.geometry import Geometry
from sparsenn_kernels.pool.indices import Indexed, Searched, locate_winners, tabulate_first_sites
from sparsenn_kernels.pool.pairs import INDEX_ARRAYS, VALUE_ARRAYS, Lookup, NoLookup, tabulate_windows
from sparsenn_kernels.pool.parts import Source
from sparsenn_kernels.ranking import rank_workspace
from sparsenn_kernels.runtime.launch import RangeKernel

from ..._runtime.memory import require_memory
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import kernel_threads, per_thread, run_kernel
from ..._storage.convert import csr_bytes, to_csr, to_dense
from ..._storage.forms import Form
from ..._storage.operands import FLOAT64, DType
from ..._storage.result import Result
from ..._storage.sparse import Array, Operand, Sparse, index_type, layout_of, with_values
from .bands import in_sparse_bands
from .geometry import Pooling, most_cells

_LARGEST_TABLE = 1 << 18  # elements
_LARGEST_TABULATED_TENSOR = 1 << 46  # the reciprocal is exact while position * cells is below 2**64
_PAIRS_PER_PART, _MOST_PARTS = 1 << 12, 1 << 10
_JOINING_SHARE = 1 / 20  # of a call's time


def has_table(pooling: Pooling) -> bool:
    cells, overlap = pooling.geometry.cells, pooling.geometry.overlap
    return cells > 2 and cells * overlap <= _LARGEST_TABLE and cells * pooling.planes <= _LARGEST_TABULATED_TENSOR


@lru_cache(maxsize=8)
def _lookup(geometry: Geometry) -> Lookup:
    table = np.full((geometry.cells, geometry.overlap), -1, np.int32)
    tabulate_windows(geometry, table)
    return Lookup(table, -(-(2**64) // geometry.cells), geometry.overlap == 1 and bool(table.min() >= 0))


def _integers(pooling: Pooling, pairs: int, planes: int) -> int:
    span = planes * max(pooling.geometry.cells, pooling.geometry.windows)
    return INDEX_ARRAYS * (pairs + 1) + rank_workspace(pairs, span)


def _thread_bytes(pooling: Pooling, pairs: int, planes: int) -> int:
    return 8 * (_integers(pooling, pairs, planes) + (VALUE_ARRAYS + 1) * pairs)


def _part_count(pooling: Pooling, pairs: float) -> int:
    return max(min(int(pairs / _PAIRS_PER_PART), _MOST_PARTS, pooling.planes), 1)


def workspace_bytes(pooling: Pooling, pairs: int) -> float:
    """If the entries are spread evenly. `_run` checks the real need."""
    parts = _part_count(pooling, pairs)
    return _thread_bytes(pooling, pairs // parts, pooling.planes // parts) * min(get_num_threads(), parts)


def retyping_bytes(x: Form, dtype: DType) -> int:
    """The copy of a sparse operand's values in another type, which either path makes."""
    return x.entries * dtype.itemsize if x.is_sparse and x.dtype != dtype else 0


def _source(csr: Csr, plane_size: int, growth: int) -> Source:
    return Source(with_values(csr, csr.indptr), plane_size, growth)  # so that one compilation serves every type


def _run(
    kernel: RangeKernel,
    lead: Csr,
    sources: tuple[Source, Source],
    lookup: Lookup | NoLookup,
    types: tuple[DType, ...],
    extras: tuple[Any, ...],
    pooling: Pooling,
    result: Result,
    seconds: float,
) -> Csr:
    """`types` are those of the workspace's values, and of its sums if the kernel takes any."""
    dtype, out_size, (rows, columns) = result.compute, result.size // pooling.planes, layout_of(result.shape)
    pairs = [len(source.csr.indices) * source.growth for source in sources]
    count = _part_count(pooling, sum(pairs))
    parts, threads = np.empty((count + 1, sharing.PART_COLUMNS), np.int64), min(kernel_threads(seconds), count)
    if count == 1:  # a small call, which then needs two kernels fewer
        parts[:] = sharing.one_part(pooling.planes)
        size, most_pairs, most_planes = min(pairs[0], result.size), sum(pairs), pooling.planes
    else:
        size, most_pairs, most_planes = sharing.plan_parts(*sources, out_size, pooling.planes, parts, count)
    results = result.nbytes(size) + (0 if result.is_sparse else 2 * csr_bytes(rows, size, dtype))
    nbytes = results + _thread_bytes(pooling, most_pairs, most_planes) * threads
    require_memory(f"pooling to a result of shape {result.shape}", nbytes)

    indptr, index = np.zeros(rows + 1, np.int64), index_type(columns)
    room = Csr(indptr, np.empty(size, index), np.empty(size, dtype), rows, columns)
    job = sharing.Job(pooling.geometry, lookup, parts, room, most_pairs + 1)
    integers = per_thread(_integers(pooling, most_pairs, most_planes), np.int64, threads)
    values = per_thread(VALUE_ARRAYS * job.capacity, types[0], threads)
    sums = [per_thread(job.capacity, wide, threads) for wide in types[1:]]
    run_kernel(kernel, (lead, job, integers, values, *sums, *extras), count, seconds, threads)

    size = sum(parts[:count, sharing.COUNT].tolist())
    if count == 1:
        return Csr(indptr, room.indices[:size].copy(), room.data[:size].copy(), rows, columns)
    whole = Csr(indptr, np.empty(size, index), np.empty(size, dtype), rows, columns)
    run_kernel(sharing.join_parts, (room, parts, out_size, whole), count, seconds * _JOINING_SHARE)
    return whole


def _lookup_for(pooling: Pooling) -> Lookup | NoLookup:
    return _lookup(pooling.geometry) if has_table(pooling) else NoLookup()


def _alone(source: Source) -> tuple[Source, Source]:
    return source, Source(source.csr, source.plane_size, 0)


def _forward(
    kernel: RangeKernel,
    x: Operand,
    sums: tuple[DType, ...],
    extras: Any,
    pooling: Pooling,
    result: Result,
    seconds: float,
) -> Csr:
    whole, geometry, types = to_csr(x, result.compute), pooling.geometry, (result.compute, *sums)

    def follow(csr: Csr, _: None, seconds: float) -> Csr:
        sources = _alone(_source(csr, geometry.cells, geometry.overlap))
        return _run(kernel, csr, sources, _lookup_for(pooling), types, extras, pooling, result, seconds)

    if kernel is max_kernels.max_pool_csr_indexed_forward:  # a band would write over its neighbours' indices
        return follow(whole, None, seconds)
    return in_sparse_bands(follow, whole, None, pooling, geometry.overlap, seconds)


def max_forward(x: Operand, indices: Array | None, pooling: Pooling, result: Result, seconds: float) -> Csr:
    if indices is None:
        return _forward(max_kernels.max_pool_csr_forward, x, (), (), pooling, result, seconds)
    by_plane = indices.reshape(pooling.planes, -1)  # where nothing is stored, the first zero wins
    tabulate_first_sites(pooling.geometry, by_plane[0])
    by_plane[1:] = by_plane[0]
    return _forward(max_kernels.max_pool_csr_indexed_forward, x, (), (indices,), pooling, result, seconds)


def max_backward(
    dy: Operand, source: Operand, searched: DType | None, pooling: Pooling, result: Result, seconds: float
) -> Csr:
    """Follows the entries of `dy`. `source` is `x`, compared as `searched`, or else checked indices."""
    geometry, kernel, whole = pooling.geometry, max_kernels.max_pool_csr_backward, to_csr(dy, result.compute)

    def among_entries(x: Csr, csr: Csr, seconds: float) -> Csr:
        sources = _source(csr, geometry.windows, 1), _source(x, geometry.cells, geometry.overlap)
        return _run(kernel, csr, sources, _lookup_for(pooling), (x.data.dtype, FLOAT64), (x,), pooling, result, seconds)

    def located_first(_: None, csr: Csr, seconds: float) -> Csr:
        """A dense `x` is read only in the windows of the entries."""
        lead, positions = _source(csr, geometry.windows, 1), np.empty(len(csr.data), np.int64)
        run_kernel(locate_winners, (lead.csr, winners, geometry, positions), len(positions), seconds)
        types, located = (result.compute, FLOAT64), max_kernels.Located(positions)
        return _run(kernel, csr, _alone(lead), NoLookup(), types, (located,), pooling, result, seconds)

    if searched is not None and isinstance(source, Sparse):
        return in_sparse_bands(among_entries, to_csr(source, searched), whole, pooling, geometry.overlap, seconds)
    winners = Indexed(source) if searched is None else Searched(to_dense(source, searched))
    return in_sparse_bands(located_first, None, whole, pooling, 1, seconds)


def average_forward(x: Operand, divisors: Divisors, pooling: Pooling, result: Result, seconds: float) -> Csr:
    return _forward(average_kernels.avg_pool_csr_forward, x, (FLOAT64,), (divisors,), pooling, result, seconds)


def average_backward(dy: Operand, divisors: Divisors, pooling: Pooling, result: Result, seconds: float) -> Csr:
    kernel, cells = average_kernels.avg_pool_csr_backward, most_cells(pooling.geometry)

    def follow(_: None, csr: Csr, seconds: float) -> Csr:
        sources = _alone(_source(csr, pooling.geometry.windows, cells))
        return _run(kernel, csr, sources, NoLookup(), (FLOAT64, FLOAT64), (divisors, cells), pooling, result, seconds)

    return in_sparse_bands(follow, None, to_csr(dy, result.compute), pooling, cells, seconds)
