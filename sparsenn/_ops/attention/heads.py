"""Broadcasting and grouped heads, as tables with one entry per head. No array is expanded for either."""

import math
from functools import lru_cache

import numpy as np

from sparsenn_kernels.attention.problem import Heads

from ..._lazy import lazy
from ..._storage.convert import to_dense
from ..._storage.operands import DType
from ..._storage.sparse import Array, Operand, Shape, Sparse

_MOST_CACHED_HEADS = 4096


def _offsets(batch: Shape, own: Shape, strides: Shape) -> Array:
    """For each head of `batch`, the offset of the matrix that it uses in an array of batch shape `own`."""
    table = np.zeros(batch, np.int64)
    for axis in range(-len(own), 0):
        if own[axis] > 1 and batch[axis]:  # fewer heads than the batch's means that neighbours share one
            steps = np.arange(batch[axis]) // (batch[axis] // own[axis]) * strides[axis]
            table += steps.reshape(-1, *[1] * (-1 - axis))
    table.flags.writeable = False
    return table.reshape(-1)


_cached_offsets = lru_cache(maxsize=128)(_offsets)


def offsets(batch: Shape, own: Shape, strides: Shape) -> Array:
    return (_cached_offsets if math.prod(batch) <= _MOST_CACHED_HEADS else _offsets)(batch, own, strides)


def head_numbers(batch: Shape, own: Shape) -> Array:
    return offsets(batch, own, tuple(math.prod(own[axis + 1 :]) for axis in range(len(own))))


def unbroadcast(array: Array) -> Array:
    """The array with each axis that only repeats cut to length 1."""
    return (
        array[tuple([slice(0, 1) if stride == 0 else slice(None) for stride in array.strides])]
        if 0 in array.strides
        else array
    )


def is_readable(x: Operand, dtype: DType) -> bool:
    return (
        not isinstance(x, Sparse)
        and x.dtype == dtype
        and x.flags.aligned
        and (x.shape[-1] <= 1 or x.strides[-1] == x.itemsize)
    )


def _distinct(x: Array) -> Array:
    return x[tuple([slice(0, 1) if stride == 0 else slice(None) for stride in x.strides[:-1]])]


def copy_bytes(x: Operand, dtype: DType) -> int:
    if is_readable(x, dtype):
        return 0
    return (x if isinstance(x, Sparse) else _distinct(x)).size * dtype.itemsize


def as_heads(x: Operand, batch: Shape, dtype: DType) -> Heads:
    """Any strides are read in place, as long as each row is contiguous."""
    array = x if isinstance(x, np.ndarray) and is_readable(x, dtype) else None
    if array is None:
        array = np.broadcast_to(to_dense(x if isinstance(x, Sparse) else _distinct(x), dtype), x.shape)
    strides = tuple([stride // dtype.itemsize for stride in array.strides])
    return Heads(array, offsets(batch, array.shape[:-2], strides[:-2]), strides[-2])


class Layout:
    """The shapes of one call."""

    def __init__(self, query: Shape, key: Shape, value: Shape, grouped: bool) -> None:
        shapes = f"got query {query}, key {key} and value {value}"
        if min(len(query), len(key), len(value)) < 2 or query[-1] != key[-1] or key[-2] != value[-2]:
            raise ValueError(
                f"query, key and value must have shapes (..., L, E), (..., S, E) and (..., S, Ev), {shapes}"
            )
        self.queries, self.width = query[-2:]
        self.keys, self.value_width = value[-2:]
        self.batches = batches = (query[:-2], key[:-2], value[:-2])
        if batches[0] == batches[1] == batches[2]:
            self.batch = batches[0]
        else:
            self.batch = self._broadcast(grouped, shapes)
        self.heads = math.prod(self.batch)
        self.output_shape = (*self.batch, self.queries, self.value_width)

    def _broadcast(self, grouped: bool, shapes: str) -> Shape:
        query, *others = self.batches
        if grouped and query:
            if any(batch and batch[-1] != query[-1] and (batch[-1] == 0 or query[-1] % batch[-1]) for batch in others):
                raise ValueError(f"with enable_gqa, the key's and value's heads must divide the query's, {shapes}")
            others = [(*batch[:-1], 1) if batch else () for batch in others]
        try:
            return np.broadcast_shapes(query, *others)
        except ValueError:
            hint = "" if grouped else "; for fewer key and value heads than query heads, pass enable_gqa=True"
            raise ValueError(f"the leading axes of query, key and value must broadcast, {shapes}{hint}") from None

    @lazy
    def groups(self) -> tuple[Array, Array]:
        """The heads in an order that brings together those sharing a key and a value, and where groups start."""
        _, key, value = self.batches
        if math.prod(key) == self.heads or math.prod(value) == self.heads:
            return np.arange(self.heads), np.arange(self.heads + 1)
        pairs = head_numbers(self.batch, key) * math.prod(value) + head_numbers(self.batch, value)
        order = np.argsort(pairs, kind="stable")
        return order, np.append(np.unique(pairs[order], return_index=True)[1], self.heads)
