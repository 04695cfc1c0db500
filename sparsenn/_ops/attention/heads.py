"""Broadcasting and grouped heads, as tables with one entry per head. No array is expanded for either."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, TypeVar

import numpy as np

from sparsenn_kernels.attention.moves import pack_rows

from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.halves import for_kernel, is_float
from ..._storage.operands import DType
from ..._storage.sparse import Array, Shape

Kept = TypeVar("Kept")
BYTE = np.dtype(np.uint8)
_MOST_KEPT_HEADS = 1024
record = tuple.__new__  # makes a named tuple from its fields, in half the time of its own constructor


def _offsets(batch: Shape, own: Shape, strides: Shape) -> Array:
    table = np.zeros(1, np.int64)
    for axis in range(-len(batch), 0):
        if batch[axis] == 1:
            continue
        if -axis > len(own) or own[axis] == 1 or not batch[axis]:
            table = table.repeat(batch[axis])
        else:  # with fewer heads than the batch has, neighbours share one
            steps = np.arange(own[axis]) * strides[axis]
            table = (table[:, None] + steps).repeat(batch[axis] // own[axis])
    table.flags.writeable = False
    return table


_cached_offsets = lru_cache(maxsize=128)(_offsets)


def offsets(batch: Shape, own: Shape, strides: Shape) -> Array:
    """Return, for each head of `batch`, the offset of its matrix in an array of batch shape `own`."""
    return (_cached_offsets if math.prod(batch) <= _MOST_KEPT_HEADS else _offsets)(batch, own, strides)


def contiguous_strides(shape: Shape, itemsize: int = 1) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def head_numbers(batch: Shape, own: Shape) -> Array:
    return offsets(batch, own, contiguous_strides(own))


def kept_if_small(heads: int, make_tables: Callable[[], Kept]) -> Callable[[], Kept]:
    """Cache the tables if they are small enough for a plan to hold. Large ones are made for each call."""
    return cache(make_tables) if heads <= _MOST_KEPT_HEADS else make_tables


def distinct_shape(shape: Shape, strides: Shape) -> Shape:
    """Return the shape with each axis that only repeats cut to length 1."""
    return tuple([min(size, 1) if stride == 0 else size for size, stride in zip(shape, strides, strict=True)])


def corner(array: Array, shape: Shape) -> Array:
    return array if shape == array.shape else array[tuple(map(slice, shape))]


def has_contiguous_rows(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Return whether kernels can step through a dense array, whatever its other strides and its alignment."""
    return (shape[-1] <= 1 or strides[-1] == itemsize) and math.gcd(*strides) % itemsize == 0


class Matrices:
    """How kernels get at query, key, value or dy. With `converts`, they convert other floats a tile at a time."""

    def __init__(self, x: Form, compute: DType, converts: bool) -> None:
        is_loadable = x.dtype == compute or (converts and x.dtype.isnative and is_float(x.dtype))
        self._is_copied = (
            x.is_sparse or not is_loadable or not has_contiguous_rows(x.shape, x.strides, x.dtype.itemsize)
        )
        self._compute = compute
        self._shape = x.shape
        self._strides = x.strides
        self._dtype = x.dtype
        if self._is_copied:
            if not x.is_sparse:
                self._shape = (*distinct_shape(x.shape, x.strides)[:-1], x.shape[-1])
            strides = contiguous_strides(self._shape, compute.itemsize)
            self._strides = tuple(stride * (size > 1) for stride, size in zip(strides, self._shape, strict=True))
            self._dtype = compute
        self.is_converted_in_tiles = self._dtype != compute
        self.copy_bytes = math.prod(self._shape) * compute.itemsize if self._is_copied else 0

    @property
    def is_ready(self) -> bool:
        return not self._is_copied and not self.is_converted_in_tiles

    def readable(self, x: Any) -> Array:
        if self._is_copied:
            return to_dense(corner(x, self._shape) if isinstance(x, np.ndarray) else x, self._dtype)
        array: Array = x
        return array

    def fields(self, batch: Shape, is_packed: bool) -> tuple[Any, ...]:
        """Return the fields of `Heads` that follow the data."""
        stored = for_kernel(np.empty(0, self._dtype)).dtype
        pack = pack_rows.address(compute=self._compute, stored=stored) if is_packed else 0
        return offsets(batch, self._shape[:-2], self._strides[:-2]), self._strides[-2], pack, stored.itemsize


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
        except RuntimeError:
            raise ValueError(f"at most 32 leading axes can broadcast, {shapes}; merge some with reshape") from None
