"""Max-pool forward and backward in any dimension: the checks, and the routes."""

from functools import partial
from typing import Any

import numpy as np

from sparsenn_kernels.pool.geometry import Geometry

from ..._arguments import flag
from ..._planning.costs import Model
from ..._planning.dispatch import Choice, Request, Route, Run
from ..._storage.convert import read_positions
from ..._storage.forms import Form
from ..._storage.halves import is_float
from ..._storage.operands import DType, float_type, is_ready, native, require_shape
from ..._storage.result import Result
from ..._storage.sparse import Array, Operand, Sparse
from ..drivers.blocks import Compute, in_blocks
from ..drivers.routes import dense_route, densifying_work, scaled, sparse_route
from . import dense, indices, sparse, sparse_work
from .bands import in_smaller_planes
from .dense import Search
from .geometry import Pooling, PoolOptions
from .indices import INDEX_TYPE
from .methods import Traversal, best_first, buffer_bytes, dense_models, prepared, traversals
from .transposed import transposing_routes

_DENSE = dense_models("max_pool", 1, overhead=2e-6, cells=1e-10, windows=5e-11, indices=1.8e-9)
_DENSE_BACKWARD = dense_models("max_pool_backward", 2.5, overhead=3e-6, cells=2.2e-10, windows=4e-10)
_INDEXED_BACKWARD = Model("max_pool_backward/indexed", overhead=8e-6, cells=1.8e-10, windows=1.5e-9)


def _dense(search: Search, has_indices: bool, pooling: Pooling, x: Form, result: Result, seconds: float) -> Run:
    windows = pooling.geometry.windows

    def bind(planes: int, seconds: float) -> Compute:
        find = prepared(search.traversal, partial(search.over, range(planes * windows), planes, seconds, has_indices))
        if has_indices:
            return lambda first, y, x, indices: find(x, y, indices.reshape(-1)[first * windows :])
        return lambda first, y, x: find(x, y)

    return in_blocks(bind, pooling.planes, [x], result, seconds)


def _maxima(dtype: DType, traversal: Traversal, geometry: Geometry, planes: int, seconds: float) -> Run:
    return Search(traversal, geometry, dtype).over(range(planes * geometry.windows), planes, seconds, False)


def _with_indices(run: Run, result: Result) -> Run:
    def run_both(out: Array | None, x: Operand) -> tuple[Any, Array]:
        indices = np.empty(result.shape, INDEX_TYPE)
        return run(out, x, indices), indices

    return run_both


def draft(axes: int, request: Request, x: Form, *options: Any) -> Choice:
    pooling, has_indices = PoolOptions(axes, *options[:-1]).over(x.shape), flag("return_indices", options[-1])
    result = request.result(pooling.result_shape, native(x.dtype), [x], sparse=x.is_sparse)
    geometry, planes, dtype = pooling.geometry, pooling.planes, result.compute
    indexing, index_bytes = {"indices": result.size * has_indices}, INDEX_TYPE.itemsize * result.size * has_indices

    def by_cells(search: Search) -> Route:
        written = search.traversal.writing(result)
        prepare = partial(_dense, search, has_indices, pooling, x, written)
        work = search.traversal.work_for(planes) | indexing | {"windows": result.size}
        workspace = buffer_bytes(search.traversal, dtype) + index_bytes + sparse.retyping_bytes(x, dtype)
        entries = x.entries * sparse_work.mean_overlap(pooling)
        return dense_route(_DENSE[search.traversal.name], prepare, planes, [x], written, entries, work, workspace)

    make = partial(_maxima, dtype)
    transposing = [] if has_indices else transposing_routes(_DENSE["interleaved"], make, pooling, x, result)
    searches = [Search(each, geometry, dtype) for each in traversals(geometry, dtype.itemsize)]
    pieces = pooling if has_indices else in_smaller_planes(pooling)

    def by_entries(seconds: float) -> Run:
        follow = partial(sparse.max_forward, pooling=pieces, result=result, seconds=seconds)
        return lambda out, x, indices=None: result.from_csr(follow(x, indices), out)

    work = sparse_work.pairing_work(pieces, x.entries) | indexing | {"indexed": x.entries * has_indices}
    workspace = sparse.workspace_bytes(pieces, x.entries * geometry.overlap) + sparse.retyping_bytes(x, dtype)
    choice = request.produce(
        result,
        *best_first([*transposing, *map(by_cells, searches)]),
        sparse_route(sparse_work.MAX, by_entries, x, result, work, workspace + index_bytes, geometry.overlap, False),
        advice="leave out return_indices, which are dense, since backward can find them itself" * has_indices,
    )
    return choice._replace(prepare=lambda: _with_indices(choice.prepare(), result)) if has_indices else choice


def _compared_type(x: Form, dtype: DType) -> DType:
    """`dtype` if that holds `x` exactly. Wider integers are compared as they are, as in the forward op."""
    return dtype if is_float(x.dtype) or x.dtype.itemsize < dtype.itemsize else native(x.dtype)


def _planes_of(x: Operand, dtype: DType, start: int, stop: int) -> Array:
    if not isinstance(x, Sparse) and is_ready(x, dtype):
        return x.reshape(-1)[start:stop]
    return read_positions(x.csr if isinstance(x, Sparse) else x, start, stop, np.empty(stop - start, dtype))


def _dense_backward(search: Search | None, pooling: Pooling, inputs: list[Form], result: Result, seconds: float) -> Run:
    """Unless `x` is among the `inputs`, which all take the result's type, it or the indices are read here."""
    geometry = pooling.geometry
    step, dtype = (geometry.windows, INDEX_TYPE) if search is None else (geometry.cells, search.dtype)

    def bind(planes: int, seconds: float) -> Compute:
        prepare = partial(dense.backward, geometry, search, result.compute, planes, seconds)
        run = prepared(None if search is None else search.traversal, prepare)
        if len(inputs) == 2:
            return lambda first, dx, dy, x, _: run(dy, x, dx)
        return lambda first, dx, dy, source, _: run(
            dy, _planes_of(source, dtype, first * step, (first + planes) * step), dx
        )

    return in_blocks(bind, pooling.planes, inputs, result, seconds)


def _dense_backward_route(search: Search | None, pooling: Pooling, dy: Form, source: Form, result: Result) -> Route:
    dtype, planes = result.compute, pooling.planes
    result = result.with_halves() if dense.takes_halves(pooling.geometry, search, dtype) else result
    read_as = INDEX_TYPE if search is None else search.dtype
    work: dict[str, float] = {"windows": dy.size, **(search.traversal.work_for(planes) if search else {})}
    workspace = dense.backward_bytes(pooling.geometry, search, dtype, planes) + sparse.retyping_bytes(dy, dtype)
    if read_as == dtype:
        inputs, workspace = [dy, source], workspace + sparse.retyping_bytes(source, dtype)
    else:
        inputs, workspace = [dy], workspace + source.dense_copy_bytes(read_as)
        work |= densifying_work(source, read_as) | {"cells": scaled(dtype, result.size)}
    model = _INDEXED_BACKWARD if search is None else _DENSE_BACKWARD[search.traversal.name]
    prepare = partial(_dense_backward, search, pooling, inputs, result)
    return dense_route(model, prepare, planes, inputs, result, dy.entries, work, workspace)


def _sparse_backward_route(searched: DType | None, pooling: Pooling, dy: Form, source: Form, result: Result) -> Route:
    def prepare(seconds: float) -> Run:
        follow = partial(sparse.max_backward, searched=searched, pooling=pooling, result=result, seconds=seconds)
        return lambda out, dy, source, _: result.from_csr(follow(dy, source), out)

    work, read_as = sparse_work.summing_work(pooling, dy.entries), INDEX_TYPE if searched is None else searched
    if searched is not None:
        work |= sparse_work.search_work(pooling, source, dy.entries)
    if source.is_sparse:
        pairs, copies = source.entries * pooling.geometry.overlap, sparse.retyping_bytes(source, read_as)
    else:
        pairs, copies = 0, source.dense_copy_bytes(read_as) + INDEX_TYPE.itemsize * dy.entries
    workspace = sparse.workspace_bytes(pooling, pairs + dy.entries) + copies + sparse.retyping_bytes(dy, result.compute)
    return sparse_route(sparse_work.MAX_BACKWARD, prepare, dy, result, work, workspace)


def _checking_indices(run: Run, pooling: Pooling) -> Run:
    return lambda out, dy, x, given: run(out, dy, indices.checked(given, pooling), None)


def draft_backward(axes: int, request: Request, dy: Form, x: Form, given: Form | None, *options: Any) -> Choice:
    pooling = PoolOptions(axes, *options).over(x.shape)
    require_shape("dy", dy, pooling.result_shape, "the pooled result")
    result = request.result(x.shape, float_type(dy, x), [dy, x], sparse=dy.is_sparse)
    if given is None:
        dtype, geometry = _compared_type(x, result.compute), pooling.geometry
        searches = [Search(each, geometry, dtype) for each in traversals(geometry, dtype.itemsize)]
        by_cells = best_first([_dense_backward_route(search, pooling, dy, x, result) for search in searches])
        return request.produce(
            result, *by_cells, _sparse_backward_route(dtype, in_smaller_planes(pooling), dy, x, result)
        )
    indices.check_form(given, pooling)
    routes = [route(None, pooling, dy, given, result) for route in (_dense_backward_route, _sparse_backward_route)]
    choice = request.produce(result, *routes)
    return choice._replace(prepare=lambda: _checking_indices(choice.prepare(), pooling)) if result.size else choice
