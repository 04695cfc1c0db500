"""Where a value will lie when a program runs. Planning works on these offsets and strides, and touches no memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from sparsenn_kernels.runtime.replay import StandIn

from .types import Array, DType

Sizes = tuple[int, ...]

# A model's layers repeat a few layouts, so planning remembers the arithmetic on them.
_remembered = lru_cache(maxsize=256)


@dataclass(eq=False, slots=True)
class Buffer:
    """A block of memory: an input, a result, a constant, or a part of the arena."""

    nbytes: int
    first_step: int
    last_step: int
    constant: Array | None = None  # which lies where it is
    replaces: "Buffer | None" = None  # whose place it may take, if its own step is the last to read that one


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Sizes:
    """Return strides without gaps, for the axes in this order in memory, the outermost first."""
    return _dense_strides(tuple(shape), None if order is None else tuple(order))


@_remembered
def _dense_strides(shape: Sizes, order: Sizes | None) -> Sizes:
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def channels_last(rank: int) -> Sizes:
    """Return the order in memory of `(batch, channels, *spatial)` with the channels innermost."""
    return (0, *range(2, rank), 1)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Return the number of elements from the first to the last, gaps included."""
    if 0 in shape:
        return 0
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)])


@_remembered
def _memory_order(shape: Sizes, strides: Sizes) -> Sizes:
    return tuple(sorted(range(len(shape)), key=lambda axis: (shape[axis] > 1, -strides[axis])))


@_remembered
def _reshaped_strides(shape: Sizes, strides: Sizes, new_shape: Sizes) -> Sizes | None:
    """Return the strides that show the same elements in a new shape, or None if none do."""
    axes = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]
    new_strides = []
    unused = 1  # how much is left of the axes that have been taken from the end of `axes`
    stride = 1
    for size in reversed(new_shape):
        while unused % size:
            next_size, next_stride = axes.pop()
            if unused == 1:
                stride = next_stride
            elif next_stride != stride * unused:
                return None
            unused *= next_size
        new_strides.append(stride)
        stride *= size
        unused //= size
    return tuple(new_strides[::-1])


@dataclass(eq=False, slots=True)
class View(StandIn):
    """An array in a buffer. A recorded launch takes it in place of a NumPy array."""

    buffer: Buffer
    dtype: DType
    shape: Sizes
    strides: Sizes  # in elements, and never negative
    offset: int = 0  # in bytes

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def extent(self) -> int:
        return span(self.shape, self.strides) * self.dtype.itemsize

    @property
    def order(self) -> Sizes:
        """Its axes as they lie in memory, the outermost first."""
        return _memory_order(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        """Whether its elements lie side by side, in some order of the axes."""
        return self.has_strides(dense_strides(self.shape, self.order))

    @property
    def fills_its_buffer(self) -> bool:
        return self.offset == 0 and self.nbytes == self.buffer.nbytes and self.is_dense

    def has_strides(self, strides: Sequence[Any]) -> bool:
        """Compare its strides with these, but for the axes of size 1, whose strides mean nothing."""
        return self.strides == strides or all(
            size == 1 or own == other for size, own, other in zip(self.shape, self.strides, strides, strict=True)
        )

    def restrided(self, shape: Sequence[int], strides: Sequence[int]) -> "View":
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset)

    def retyped(self, dtype: DType) -> "View":
        """Return the same bits as another type of the same size."""
        return View(self.buffer, dtype, self.shape, self.strides, self.offset)

    def transposed(self, order: Sequence[int]) -> "View":
        return self.restrided([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def sliced(self, axis: int, start: int, length: int, step: int = 1) -> "View":
        shape = list(self.shape)
        strides = list(self.strides)
        offset = self.offset + start * strides[axis] * self.dtype.itemsize
        shape[axis] = length
        if length > 1:
            strides[axis] *= step
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), offset)

    def expanded(self, shape: Sequence[int]) -> "View":
        """Return it broadcast to a shape, with a stride of 0 along each axis that it doesn't have."""
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.restrided(shape, [0] * (len(shape) - self.rank) + strides)

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """Return the same elements in another shape, or None if that needs a copy."""
        strides = _reshaped_strides(self.shape, self.strides, tuple(shape))
        return None if strides is None else self.restrided(shape, strides)


class SharedAxis(NamedTuple):
    size: int
    strides: Sizes  # of each view


def merged_axes(views: Sequence[View]) -> list[SharedAxis]:
    """Return the fewest axes, but at least two, that walk views of one shape. The first view's innermost leads."""
    axes: list[SharedAxis] = []
    for axis in reversed(views[0].order):
        size = views[0].shape[axis]
        strides = tuple([view.strides[axis] for view in views])
        if axes and strides == tuple([stride * axes[-1].size for stride in axes[-1].strides]):
            axes[-1] = SharedAxis(axes[-1].size * size, axes[-1].strides)
        elif size != 1:
            axes.append(SharedAxis(size, strides))
    return axes + [SharedAxis(1, (1,) * len(views))] * (2 - len(axes))
