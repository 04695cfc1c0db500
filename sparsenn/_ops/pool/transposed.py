"""A forward route for a channels-first view of channels-last memory, which is how PyTorch holds such tensors.

It pools the memory as it lies, and then transposes the result, which is usually the smaller.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparsenn_kernels.pool.geometry import Geometry

from ..._planning.costs import Model
from ..._planning.dispatch import Route, Run
from ..._storage.convert import expand_into
from ..._storage.forms import Form
from ..._storage.halves import for_kernel
from ..._storage.result import Result
from ..._storage.sparse import Array
from ..drivers.routes import scaled
from .geometry import Pooling, geometry_of
from .methods import Traversal, interleaved

Make = Callable[[Traversal, Geometry, int, float], Callable[..., None]]  # (..., planes, seconds) -> run(x, y)


def _lies_channels_last(x: Form, channel_axis: int) -> bool:
    axes, stride = [*range(channel_axis), *range(channel_axis + 1, x.ndim), channel_axis], x.dtype.itemsize
    for axis in reversed(axes):
        if x.shape[axis] > 1 and x.strides[axis] != stride:
            return False
        stride *= x.shape[axis]
    return True


def transposing_routes(model: Model, make: Make, pooling: Pooling, x: Form, result: Result) -> list[Route]:
    """The one route, or none if it doesn't apply."""
    tensor, channel_axis = pooling.tensor, len(pooling.tensor.batch)
    has_channels_first = x.ndim > tensor.axes and tensor.split is None and not tensor.channels_last
    if not has_channels_first or x.is_sparse or x.is_contiguous or not _lies_channels_last(x, channel_axis):
        return []
    if result.is_sparse or not result.size or not result.with_halves().reads(x._replace(is_contiguous=True)):
        return []
    geometry, planes = geometry_of(list(pooling.geometry[:3]), tensor.channels), pooling.planes // tensor.channels
    traversal = interleaved(geometry, result.compute.itemsize)
    shape = (*tensor.batch, *result.shape[channel_axis + 1 :], tensor.channels)

    def prepare(seconds: float) -> Run:
        pool = make(traversal, geometry, planes, seconds)

        def run(out: Array | None, x: Array) -> Any:
            pool(for_kernel(x), for_kernel(y := np.empty(shape, result.dtype)))
            return expand_into(result.allocate(out), np.moveaxis(y, -1, channel_axis))

        return run

    work = traversal.work_for(planes) | {"overhead": 1, "stagings": 1, "windows": result.size}
    work |= {"cells": scaled(x.dtype, x.size), "copied": scaled(result.dtype, result.size)}
    return [Route("dense", model, work, result.nbytes(0) + result.size * result.dtype.itemsize, prepare)]
