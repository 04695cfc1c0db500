"""The gradient of a bias."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.drivers.channels import sum_channels

from ..._planning.costs import Model
from ..._planning.dispatch import Route
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.listed import Listed
from ..._storage.operands import DType, compute_type
from ..._storage.sparse import Array, Shape
from ..drivers.channels import planes_of, summing, sums_bytes
from ..drivers.routes import densifying_work, scaled

_SUMS = Model("product/channel_sums", overhead=5e-6, cells=8e-11, entries=4e-9)


def bias_route(dy: Form, shape: Shape, axis: int, dtype: DType) -> Route:
    """Return the route that sums `dy`, as an array of `shape`, over all but one axis. Its run takes the operands."""
    _, channels, inner = planes = planes_of(shape, axis)
    compute = compute_type(dtype)

    def prepare(seconds: float) -> Callable[[Sequence[Any]], Array]:
        sums_of = summing(sum_channels, planes, 1, seconds)

        def run(operands: Sequence[Any]) -> Array:
            stored = operands[dy.position]
            totals: Array
            if dy.is_sparse:
                if stored.by_columns is None and inner == 1 and stored.csr.columns == channels:
                    owners = stored.csr.indices
                else:
                    owners = Listed.of(stored, stored.dtype).positions(dy.shape[-1]) // max(inner, 1) % max(channels, 1)
                totals = np.bincount(owners, stored.values, channels)
            else:
                totals = sums_of((to_dense(stored, compute),))[0]
            with np.errstate(all="ignore"):
                return totals.astype(dtype)

        return run

    if dy.is_sparse:
        return Route("dense", _SUMS, {"overhead": 1, "entries": dy.entries}, 32 * dy.entries + 16 * channels, prepare)
    work = {"overhead": 1, "cells": scaled(compute, dy.size), **densifying_work(dy, compute)}
    return Route("dense", _SUMS, work, dy.dense_copy_bytes(compute) + sums_bytes(planes, 1), prepare)
