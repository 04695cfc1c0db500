"""Average pool forward and backward in any dimension: the checks, and the routes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.pool.divisors import Divisors

from ..._planning.costs import Model
from ..._planning.dispatch import Choice, Request, Route, Run
from ..._storage.forms import Form
from ..._storage.operands import float_type, require_shape
from ..._storage.result import Result
from ..drivers.blocks import Compute, in_blocks
from ..drivers.routes import Prepare, dense_route, scaled, sparse_route
from . import dense_average, sparse, sparse_work
from .bands import in_smaller_planes
from .geometry import Pooling, PoolOptions, divisors_of, most_cells
from .methods import Traversal, best_first, buffer_bytes, dense_models, interleaved, prepared, traversals
from .transposed import transposing_routes

_DENSE = dense_models("avg_pool", 1, overhead=2e-6, cells=1e-10, windows=1e-10)
_BACKWARD = {"overhead": 3e-6, "cells": 1.5e-10}
_SPREADING = Model(
    "avg_pool_backward/spreading",
    **_BACKWARD,
    lines=5e-9,
    folded=1e-10,
    spread=5e-11,
    stretches=1e-9,
    stretch_terms=4e-10,
)
_INTERLEAVED_BACKWARD = Model("avg_pool_backward/interleaved", **_BACKWARD, boxes=3e-9, box_taps=7e-10)


def _read(axes: int, x: Form, options: tuple[Any, ...]) -> tuple[Pooling, Divisors]:
    kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override, *layout = options
    pooling = PoolOptions(axes, kernel_size, stride, padding, 1, ceil_mode, *layout).over(x.shape)
    return pooling, divisors_of(pooling, count_include_pad, divisor_override)


def _by_cells(
    make: Callable[..., Run], traversal: Traversal | None, planes: int, lead: Form, result: Result
) -> Prepare:
    def bind(count: int, seconds: float) -> Compute:
        run = prepared(traversal, partial(make, count, seconds))
        return lambda first, out, block, *unread: run(block, out)

    return partial(in_blocks, bind, planes, [lead], result)


def _by_entries(follow: Callable[..., Csr], divisors: Divisors, pooling: Pooling, result: Result) -> Prepare:
    def prepare(seconds: float) -> Run:
        return lambda out, lead, *unread: result.from_csr(follow(lead, divisors, pooling, result, seconds), out)

    return prepare


def draft(axes: int, request: Request, x: Form, *options: Any) -> Choice:
    pooling, divisors = _read(axes, x, options)
    result = request.result(pooling.result_shape, float_type(x), [x], sparse=x.is_sparse)
    geometry, planes, dtype = pooling.geometry, pooling.planes, result.compute
    copied, entries = sparse.retyping_bytes(x, dtype), x.entries * sparse_work.mean_overlap(pooling)
    make = partial(dense_average.forward, dtype, divisors)

    def dense(traversal: Traversal) -> Route:
        model, written = _DENSE[traversal.name], traversal.writing(result)
        prepare = _by_cells(partial(make, traversal, geometry), traversal, planes, x, written)
        work, workspace = traversal.work_for(planes) | {"windows": result.size}, buffer_bytes(traversal, dtype) + copied
        return dense_route(model, prepare, planes, [x], written, entries, work, workspace)

    pieces = in_smaller_planes(pooling) if divisors.uniform else pooling
    prepare = _by_entries(sparse.average_forward, divisors, pieces, result)
    work = sparse_work.pairing_work(pieces, x.entries)
    transposing = transposing_routes(_DENSE["interleaved"], make, pooling, x, result)
    workspace = sparse.workspace_bytes(pieces, x.entries * geometry.overlap) + copied
    return request.produce(
        result,
        *best_first([*transposing, *map(dense, traversals(geometry, dtype.itemsize))]),
        sparse_route(sparse_work.AVERAGE, prepare, x, result, work, workspace, geometry.overlap, worth_scanning=False),
    )


def draft_backward(axes: int, request: Request, dy: Form, x: Form, *options: Any) -> Choice:
    pooling, divisors = _read(axes, x, options)
    require_shape("dy", dy, pooling.result_shape, "the pooled result")
    result = request.result(x.shape, float_type(dy), [dy, x], sparse=dy.is_sparse)
    geometry, planes, dtype = pooling.geometry, pooling.planes, result.compute
    copied, growth = sparse.retyping_bytes(dy, dtype), most_cells(geometry)
    if geometry.channels == 1:
        model, make = _SPREADING, dense_average.by_spreading
        work = dense_average.spreading_work(geometry, divisors, planes)
        workspace = dense_average.spreading_bytes(geometry, divisors)
    else:
        model, make = _INTERLEAVED_BACKWARD, dense_average.by_channels
        work, workspace = interleaved(geometry, dtype.itemsize).work_for(planes), 0
    # Overlapping windows must add up in float32.
    written = result.with_halves() if geometry.channels > 1 and geometry.overlap == 1 else result
    work["cells"], shares = scaled(dtype, result.size), dy.entries * growth
    by_cells = _by_cells(partial(make, geometry, dtype, divisors), None, planes, dy, written)
    pieces = in_smaller_planes(pooling) if divisors.uniform else pooling
    by_entries = _by_entries(sparse.average_backward, divisors, pieces, result)
    summing, pair_bytes = sparse_work.summing_work(pieces, shares), sparse.workspace_bytes(pieces, shares)
    return request.produce(
        result,
        dense_route(model, by_cells, planes, [dy], written, shares, work, workspace + copied),
        sparse_route(sparse_work.AVERAGE_BACKWARD, by_entries, dy, result, summing, pair_bytes + copied, growth),
    )
