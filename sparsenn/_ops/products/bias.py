"""The gradient of a bias."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.products.channel_sums import sum_channels

from ..._planning.costs import Model
from ..._planning.dispatch import Route
from ..._runtime.threads import Launch
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.listed import Listed
from ..._storage.operands import DType, compute_type
from ..._storage.sparse import Array, Shape
from ..drivers.routes import densifying_work, scaled
from .panels import WANTED_JOBS

_SUMS = Model("product/channel_sums", overhead=5e-6, cells=8e-11, entries=4e-9)
_SMALLEST_PART = 1 << 16


def bias_route(dy: Form, shape: Shape, axis: int, dtype: DType) -> Route:
    """Sums `dy`, taken as an array of `shape`, over all but one axis. It is prepared as a function of the operands."""
    outer, channels, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    compute, parts = compute_type(dtype), max(min(dy.size // _SMALLEST_PART, outer // 2, WANTED_JOBS), 1)

    def prepare(seconds: float) -> Callable[[Sequence[Any]], Array]:
        launch = Launch(sum_channels, parts, seconds)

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
                launch(
                    (to_dense(stored, compute), totals := np.empty((parts, channels)), outer, channels, inner, parts)
                )
            with np.errstate(all="ignore"):
                return (totals.reshape(channels) if totals.size == channels else totals.sum(axis=0)).astype(dtype)

        return run

    if dy.is_sparse:
        return Route("dense", _SUMS, {"overhead": 1, "entries": dy.entries}, 32 * dy.entries + 16 * channels, prepare)
    work = {"overhead": 1, "cells": scaled(compute, dy.size), **densifying_work(dy, compute)}
    return Route("dense", _SUMS, work, dy.dense_copy_bytes(compute) + 8 * (parts + 2) * channels, prepare)
