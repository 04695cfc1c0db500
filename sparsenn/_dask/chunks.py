"""Dask arrays' chunks: their sizes, and how they are stored."""

import math
import sys
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import Any

import dask
import dask.array
import numpy as np
import scipy.sparse
from dask.utils import cached_cumsum, parse_bytes

from .._storage.operands import is_lazy, operand
from .._storage.sparse import Shape, Sparse, to_scipy

Chunks = tuple[tuple[int, ...], ...]
Lazy = Any  # a Dask array


def is_scipy(x: Any) -> bool:
    """Whether an array, or a Dask array's chunks, are SciPy's. Dask can only slice and join those as matrices."""
    return bool(scipy.sparse.issparse(getattr(x, "_meta", x)))


def _is_pydata(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("sparse"), "SparseArray", ()))


def is_sparse(x: Any) -> bool:
    return is_scipy(x) or _is_pydata(getattr(x, "_meta", x))


def stored_like(x: Any, values: Any) -> Any:
    """Dense `values` in the type and storage of `x`, or of its chunks."""
    like, values = getattr(x, "_meta", x), np.asarray(values, x.dtype)
    if _is_pydata(like):
        return type(like).from_numpy(values)
    if not is_scipy(like):
        return values
    if values.ndim > 2:
        return scipy.sparse.coo_array(values)
    return (scipy.sparse.csr_array if isinstance(like, scipy.sparse.sparray) else scipy.sparse.csr_matrix)(values)


def meta_like(x: Any, rank: int) -> Any:
    return stored_like(x, np.zeros((0,) * rank))


def to_dense(block: Any) -> Any:
    return block.toarray() if is_scipy(block) else block.todense() if _is_pydata(block) else block


def _checked_csr(block: Any) -> Any:
    x = operand("a chunk", block)
    return to_scipy(x.csr, x.shape, not isinstance(block, scipy.sparse.sparray)) if isinstance(x, Sparse) else block


def as_lazy(name: str, value: Any) -> Lazy:
    """An array in memory becomes one chunk. SciPy's chunks become CSR, which Dask can slice."""
    if is_scipy(value) and len(value.shape) != 2:
        raise ValueError(f"{name} must be 2-D to be sparse beside Dask arrays, got shape {value.shape}")
    if not is_lazy(value):
        x = operand(name, value)
        if not _is_pydata(value):
            value = to_scipy(x.csr, x.shape, x.is_matrix) if isinstance(x, Sparse) else x
        return dask.array.from_array(value, -1, name=False, asarray=False, meta=meta_like(value, value.ndim))
    if any(math.isnan(size) for size in value.shape):
        raise ValueError(f"{name} has unknown chunk sizes; call {name}.compute_chunk_sizes() first")
    if isinstance(value._meta, np.ma.MaskedArray):
        operand(name, value._meta)  # raises
    return value.map_blocks(_checked_csr, dtype=value.dtype, meta=meta_like(value, 2)) if is_scipy(value) else value


def most_divided(arrays: Collection[Lazy], axes: int | None = None) -> Lazy:
    """The array with most blocks along the leading `axes`. The others are cut to match it."""
    return max(arrays, key=lambda x: math.prod(x.numblocks[:axes]))


def regular(size: int, step: int) -> tuple[int, ...]:
    return (step,) * (size // step) + ((size % step,) if size % step or not size else ())


def first_thick_axis(x: Lazy, axes: int) -> int:
    """The first on which a block has several items. A block is one run of positions if all after it are whole."""
    return next((axis for axis, sizes in enumerate(x.chunks[:axes]) if max(sizes) > 1), axes)


def chunks_keeping_whole(x: Lazy, whole: Collection[int]) -> Chunks:
    """Joins the chunks along some axes, and splits the others if a block would grow past both its old size
    and Dask's configured one."""
    chunks = [
        (x.shape[axis],) if axis in whole else tuple(filter(None, sizes)) or (0,) for axis, sizes in enumerate(x.chunks)
    ]
    budget = max(math.prod(map(max, x.chunks)), parse_bytes(dask.config.get("array.chunk-size")) // x.dtype.itemsize)
    for axis in range(x.ndim):
        block = math.prod(map(max, chunks))
        if block > budget and axis not in whole and not is_sparse(x):
            chunks[axis] = regular(x.shape[axis], max(max(chunks[axis]) * budget // block, 1))
    return tuple(chunks)


def fitted(chunks: Chunks, shape: Shape, whole: Collection[int]) -> Chunks:
    """The same cuts in an array whose `whole` axes have other lengths."""
    return tuple((size,) if axis in whole else chunks[axis] for axis, size in enumerate(shape))


def rescaled(sizes: Sequence[int], old_unit: int, new_unit: int) -> tuple[int, ...]:
    """Chunks of whole units, cut near where these are, and measured in the new unit."""
    edges = np.unique(np.cumsum([0, *sizes]) // old_unit).tolist() if old_unit else []
    return tuple([(stop - start) * new_unit for start, stop in pairwise(edges)]) or (0,)


def first_position(chunks: Chunks, index: Shape) -> int:
    """The row-major position at which a block starts."""
    position = 0
    for sizes, at in zip(chunks, index, strict=False):
        starts = cached_cumsum(sizes, initial_zero=True)
        position = position * starts[-1] + starts[at]
    return position
