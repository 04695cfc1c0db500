"""Max-pool forward and backward in any dimension: the checks, and the routes."""

from typing import Any

import numpy as np

from sparsenn_kernels.pool.geometry import find_misplaced_index

from ..._arguments import flag
from ..._dispatch import Path
from ..._runtime.memory import get_memory_limit, require_memory
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import for_ranges
from ..._storage.convert import dense_copy_bytes, to_dense
from ..._storage.operands import float_type, native, operand, require_shape
from ..._storage.results import OutFormat, Result, is_alike, is_usual
from ..._storage.sparse import Array, Operand, Sparse
from ..routes import NOT_WORTH_SCANNING_BYTES, dense_route, most_entries, sparse_route
from . import dense, sparse
from .geometry import Pooling, Window

_INT64 = np.dtype(np.int64)


def _fits(cells: int, x: Array, pooling: Pooling) -> bool:
    """Whether the dense path can make a result of this many cells within the memory limit."""
    return cells * x.itemsize + dense.workspace(pooling.geometry, x.dtype) <= get_memory_limit()


def forward(
    value: Any, window: Window, return_indices: Any, path: Path, out: Array | None, out_format: OutFormat
) -> Any:
    x = operand("x", value)
    pooling = window.over(x.shape)
    if (
        return_indices is False
        and is_usual(value, path, out, out_format)
        and _fits(pooling.planes * pooling.geometry.windows, value, pooling)
    ):
        dense.find_winners(value, y := np.empty(pooling.result_shape, x.dtype), pooling.geometry)
        return y
    return_indices = flag("return_indices", return_indices)
    result = Result(
        pooling.result_shape, native(x.dtype), [x], sparse=isinstance(x, Sparse), out=out, out_format=out_format
    )
    overlap, index_bytes = pooling.geometry.overlap, 8 * result.size * return_indices
    indices = np.empty(result.shape, _INT64) if return_indices and not result.size else None

    def run(path_forward: Any) -> Any:
        nonlocal indices
        indices = np.empty(result.shape, _INT64) if return_indices else None
        return path_forward(x, pooling, result, indices)

    indexing = {"indices": result.size} if return_indices else {}
    y = result.produce(
        f"max_pool{window.axes}d",
        path,
        dense_route(
            "max_pool",
            lambda: run(dense.forward),
            pooling.planes,
            [x],
            result,
            most_entries(x) * sparse.mean_overlap(pooling.geometry),
            lambda: dense.work(pooling, result.compute) | indexing,
            dense.workspace(pooling.geometry, result.compute) + index_bytes,
        ),
        sparse_route(
            "max_pool",
            lambda: run(sparse.forward),
            x,
            result,
            lambda entries: (
                sparse.pairing_work(pooling, entries) | indexing | ({"indexed": entries} if indexing else {})
            ),
            lambda entries: sparse.workspace_bytes(pooling, entries * overlap) + index_bytes,
            growth=overlap,
            worth_scanning=False,
        ),
        advice="leave out return_indices, which are dense, since backward can find them itself"
        if return_indices
        else "",
        options=(pooling, return_indices, get_num_threads()),
        is_exact=True,
    )
    return (y, indices) if return_indices else y


def _checked_indices(given: Operand, pooling: Pooling) -> Array:
    if isinstance(given, Sparse) or given.dtype.kind not in "iu":
        got = "a sparse array" if isinstance(given, Sparse) else given.dtype
        raise TypeError(f"indices must be the dense integer array that return_indices=True gives, got {got}")
    require_shape("indices", given, pooling.result_shape, "the pooled result")
    require_memory(f"a copy of indices of shape {given.shape}", dense_copy_bytes(given, _INT64))
    indices, geometry = to_dense(given, _INT64), pooling.geometry
    seconds = 1e-9 * indices.size * geometry.depth.kernel * geometry.height.kernel
    for position in for_ranges(
        lambda first, last: find_misplaced_index(indices, geometry, first, last), pooling.planes, seconds
    ):
        if position >= 0:
            line = indices.reshape(-1)[position : position + geometry.width.windows]
            raise ValueError(
                f"indices must each be a cell of their own window, flat within a plane of {geometry.cells}, got "
                f"{np.array2string(line, threshold=8)} from position {position}; pass those of the same "
                "forward call, or leave them out"
            )
    return indices


def backward(
    dy_value: Any, x_value: Any, window: Window, given: Any, path: Path, out: Array | None, out_format: OutFormat
) -> Any:
    dy, x = operand("dy", dy_value), operand("x", x_value)
    pooling = window.over(x.shape)
    if (
        given is None
        and is_usual(x_value, path, out, out_format)
        and is_alike(dy_value, x_value, pooling.result_shape)
        and x_value.nbytes <= NOT_WORTH_SCANNING_BYTES
        and _fits(x.size, x_value, pooling)
    ):
        dense.find_and_add(dy_value, x_value, dx := np.empty_like(x_value), pooling.geometry)
        return dx
    require_shape("dy", dy, pooling.result_shape, "the pooled result")
    given = None if given is None else operand("indices", given)
    result = Result(
        x.shape, float_type(dy, x), [dy, x, given], sparse=isinstance(dy, Sparse), out=out, out_format=out_format
    )
    indices = None if given is None else _checked_indices(given, pooling)
    searched = x if indices is None else None
    pairs = searched.entries * pooling.geometry.overlap if isinstance(searched, Sparse) else 0
    copy_bytes = 0 if isinstance(searched, Sparse) else dense_copy_bytes(searched, result.compute)
    return result.produce(
        f"max_pool{window.axes}d_backward",
        path,
        dense_route(
            "max_pool_backward",
            lambda: dense.backward(dy, x, pooling, result, indices),
            pooling.planes,
            [dy] if searched is None else [dy, x],
            result,
            most_entries(dy),
            lambda: {"windows": dy.size} if searched is None else dense.work(pooling, result.compute),
            dense.workspace(pooling.geometry, result.compute),
        ),
        sparse_route(
            "max_pool_backward",
            lambda: sparse.backward(dy, x, pooling, result, indices),
            dy,
            result,
            lambda entries: sparse.backward_work(pooling, x, searched is None, entries),
            lambda entries: sparse.workspace_bytes(pooling, pairs + entries) + copy_bytes,
        ),
        options=(pooling, get_num_threads()),
        is_exact=True,
    )
