"""Ready-made calls to every op around one array, for `sparsenn bench` and for calibration."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from .._public import OPS
from .._storage.operands import DType
from .._storage.sparse import Array, Shape
from .calls import parameters_of

Arguments = dict[str, Any]


@cache
def _noise() -> Array:
    return np.random.default_rng(0).standard_normal(100_003)


def normal(shape: Shape, dtype: Any, start: int = 0) -> Array:
    """Standard normal values. They repeat, which is far quicker than drawing millions."""
    return np.resize(_noise()[start : start + math.prod(shape)].astype(dtype), shape)


def random_csr(rows: int, columns: int, density: float, dtype: Any, seed: int = 0) -> Any:
    size, expected = rows * columns, rows * columns * density
    gaps = np.random.default_rng(seed).geometric(density or 1, int(expected + 5 * math.sqrt(expected)))
    positions = np.cumsum(np.minimum(gaps, size + 1)) - 1
    positions = positions[: np.searchsorted(positions, size)]
    index = np.int32 if max(columns, len(positions)) < 2**31 else np.int64
    indptr = np.searchsorted(positions, np.arange(rows + 1) * columns).astype(index)
    return scipy.sparse.csr_array(
        (normal(positions.shape, dtype, seed), (positions % columns).astype(index), indptr), (rows, columns)
    )


def gradient_like(y: Any, dtype: Any, keeps_zeros: bool) -> Any:
    """An upstream gradient: on the pattern of a sparse `y`, and of a dense one if it `keeps_zeros`."""
    if scipy.sparse.issparse(y):
        dy = y.astype(dtype)
        dy.data = normal(dy.data.shape, dtype, 1)
        return dy
    return normal(y.shape, dtype, 1) * (y != 0) if keeps_zeros else normal(y.shape, dtype, 1)


class Workload(NamedTuple):
    """`arguments(x, shape, dtype)` is a forward call around `x`, the array whose density matters."""

    shape: Shape
    axes: str  # what the shape's numbers mean; "..." allows any number of them
    matrix_shape: Callable[[Shape], tuple[int, int]]  # of x
    arguments: Callable[[Any, Shape | None, DType], Arguments]


def _as_rows(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def _plain(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    return {"x": x}


def _dropout(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    return {"x": x, "p": 0.2, "seed": 0}


def _sparse_softmax(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    return {"x": x if scipy.sparse.issparse(x) else scipy.sparse.csr_array(x.reshape(_as_rows(x.shape)).astype(dtype))}


def _pool(axes: int, x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    return {"x": x, "kernel_size": 2, "input_shape": shape or (x.shape if x.ndim == axes == 2 else None)}


def _attention(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    if x.ndim != 2:
        raise ValueError(f"attention takes the array as its (L, S) mask, so it must be 2-D, got shape {x.shape}")
    *batch, _, width = shape or (1, 0, 64)
    query, key, value = (
        normal((*batch, length, width), dtype, start) for start, length in enumerate((*x.shape, x.shape[1]))
    )
    return {"query": query, "key": key, "value": value, "attn_mask": x.astype(bool)}


def _linear(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    return {"x": x, "weight": normal((x.shape[-1], shape[-1] if shape else 256), dtype).T}


def _pooling(axes: int, shape: Shape, names: str) -> Workload:
    return Workload(shape, f"N,C,{names}", lambda shape: (shape[0], math.prod(shape[1:])), partial(_pool, axes))


WORKLOADS = {
    "relu": Workload((1024, 2048), "...", _as_rows, _plain),
    "dropout": Workload((1024, 2048), "...", _as_rows, _dropout),
    "softmax": Workload((1024, 2048), "...", _as_rows, _plain),
    "sparse_softmax": Workload((1024, 2048), "...", _as_rows, _sparse_softmax),
    "max_pool1d": _pooling(1, (32, 64, 1024), "L"),
    "max_pool2d": _pooling(2, (16, 32, 56, 56), "H,W"),
    "max_pool3d": _pooling(3, (8, 8, 32, 32, 32), "D,H,W"),
    "scaled_dot_product_attention": Workload(
        (1, 2, 1024, 64), "N,heads,L,E", lambda shape: (shape[2], shape[2]), _attention
    ),
    "linear": Workload((512, 2048, 256), "N,in,out", lambda shape: (shape[0], shape[1]), _linear),
}


def generated(name: str, shape: Shape, density: float, dtype: DType, is_dense: bool) -> Arguments:
    workload = WORKLOADS[name]
    x = random_csr(*workload.matrix_shape(shape), density, dtype)
    return workload.arguments(x.toarray() if is_dense else x, shape, dtype)


def backward_call(name: str, forward: Arguments, dtype: DType) -> tuple[Callable[..., Any], Arguments]:
    """The backward op, and its arguments after this forward call."""
    op, backward = OPS[name], OPS[f"{name.removeprefix('sparse_')}_backward"]
    accepted = parameters_of(backward)
    y, lse = op(**forward, return_lse=True) if "lse" in accepted else (op(**forward), None)
    known = forward | {
        "dy": gradient_like(y, dtype, "x" in accepted and "weight" not in accepted),
        "y": y,
        "output": y,
        "lse": lse,
    }
    return backward, {key: value for key, value in known.items() if key in accepted}
