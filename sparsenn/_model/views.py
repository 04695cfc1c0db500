"""Where a value will lie when a program runs. Planning works on these offsets and strides, and touches no memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sparsenn_kernels.runtime.replay import StandIn

from .types import Array, DType

Sizes = tuple[int, ...]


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
        return tuple(sorted(range(self.rank), key=lambda axis: (self.shape[axis] > 1, -self.strides[axis])))

    @property
    def is_dense(self) -> bool:
        """Whether its elements lie side by side, in some order of the axes."""
        return self.has_strides(dense_strides(self.shape, self.order))

    @property
    def fills_its_buffer(self) -> bool:
        return self.offset == 0 and self.nbytes == self.buffer.nbytes and self.is_dense

    def has_strides(self, strides: Sequence[Any]) -> bool:
        """Compare its strides with these, but for the axes of size 1, whose strides mean nothing."""
        return all(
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
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        strides = []
        unused = 1  # how much is left of the axes that have been taken from the end of `axes`
        stride = 1
        for size in reversed(shape):
            while unused % size:
                next_size, next_stride = axes.pop()
                if unused == 1:
                    stride = next_stride
                elif next_stride != stride * unused:
                    return None
                unused *= next_size
            strides.append(stride)
            stride *= size
            unused //= size
        return self.restrided(shape, strides[::-1])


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
