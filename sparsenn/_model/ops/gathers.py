"""Ops that pick positions along one axis: by indices that come from data, or by resizing's tables."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from sparsenn_kernels.model import gather as kernels

from ..._runtime.threads import run_kernel
from ..assumptions import Assumptions
from ..builder import Builder, moving_seconds
from ..graph import AxisMap, Node, Op, Role
from ..sizes import Size
from ..types import BFLOAT16, FLOAT16, FLOAT32, INT32, INT64, Array, DType, TensorType
from ..views import Sizes, View
from .common import around, axes_except, replaced, require_axis

Negative = Literal["error", "wraps", "zeros"]  # what a negative index means
_NEGATIVE = {
    "error": kernels.NEGATIVE_IS_AN_ERROR,
    "wraps": kernels.NEGATIVE_WRAPS,
    "zeros": kernels.NEGATIVE_GIVES_ZEROS,
}
_BITS: dict[int, DType] = {2: np.dtype(np.uint16), 4: FLOAT32}  # by item size, for one kernel to move such types
OUT_OF_RANGE = "an index is out of range"


def _require_indices(indices: TensorType) -> None:
    if indices.dtype not in (INT32, INT64):
        raise TypeError(f"indices must be int32 or int64, got {indices}")


def _check_range(indices: Array, length: int, negative: Negative) -> None:
    lowest = {"error": 0, "wraps": -length, "zeros": -math.inf}[negative]
    if indices.size and (indices.min() < lowest or indices.max() >= length):
        raise IndexError(OUT_OF_RANGE)


@dataclass(frozen=True)
class Gather(Op):
    """`numpy.take(x, indices, axis)`, as in an embedding."""

    axis: int
    negative: Negative = "wraps"

    def result_type(self, assume: Assumptions, x: TensorType, indices: TensorType) -> TensorType:
        require_axis(self.axis, x)
        _require_indices(indices)
        return TensorType(x.dtype, (*x.shape[: self.axis], *indices.shape, *x.shape[self.axis + 1 :]))

    def has_kernel(self, node: Node) -> bool:
        return node.dtype in (FLOAT32, FLOAT16, BFLOAT16)

    def reference(self, x: Array, indices: Array) -> Array:
        _check_range(indices, x.shape[self.axis], self.negative)
        if self.negative == "zeros":
            x = np.insert(x, x.shape[self.axis], np.zeros((), x.dtype), self.axis)
            indices = np.maximum(indices, -1)
        return np.asarray(np.take(x, indices, self.axis))

    def launch(self, builder: Builder, shape: Sizes, x: View, indices: View) -> View:
        y = builder.new(shape, dtype=x.dtype)
        x = builder.laid_out(x)
        inner = math.prod(x.shape[self.axis + 1 :])
        picks = kernels.Picks(
            indices=builder.laid_out(indices),
            length=x.shape[self.axis],
            picked=indices.size,
            inner=inner,
            negative=_NEGATIVE[self.negative],
            status=builder.status,
        )
        bits = _BITS[x.dtype.itemsize]
        run_kernel(kernels.gather_rows, (y.retyped(bits), x.retyped(bits), picks), y.size // inner, moving_seconds(y))
        return y

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        x, indices = node.operands
        if role == 1:
            return {axis: self.axis + axis for axis in range(indices.rank)}
        after = range(self.axis + 1, x.rank)
        return axes_except(self.axis, []) | {axis: axis + indices.rank - 1 for axis in after}

    def may_give_zeros(self, node: Node, operands_may: list[bool]) -> bool:
        return operands_may[0]


@dataclass(frozen=True)
class GatherElements(Op):
    """`numpy.take_along_axis(x, indices, axis)`, where the two have equal sizes along every other axis."""

    axis: int
    negative: Literal["error", "wraps"] = "wraps"

    def result_type(self, assume: Assumptions, x: TensorType, indices: TensorType) -> TensorType:
        require_axis(self.axis, x)
        require_axis(self.axis, indices)
        _require_indices(indices)
        expected = replaced(x.shape, self.axis, indices.shape[self.axis])
        return TensorType(
            x.dtype, assume.equal_shapes(indices.shape, expected, "the sizes of indices and their source")
        )

    def has_kernel(self, node: Node) -> bool:
        return node.dtype == FLOAT32

    def reference(self, x: Array, indices: Array) -> Array:
        _check_range(indices, x.shape[self.axis], self.negative)
        return np.take_along_axis(x, indices, self.axis)

    def launch(self, builder: Builder, shape: Sizes, x: View, indices: View) -> View:
        for axis in range(self.axis):  # indices that are broadcast along the leading axes are read in place
            if indices.strides[axis] and shape[axis] > 1:
                break
            indices = indices.sliced(axis, 0, 1)
        y = builder.new(shape)
        picks = kernels.Picks(
            indices=builder.laid_out(indices),
            length=x.shape[self.axis],
            picked=shape[self.axis],
            inner=math.prod(shape[self.axis + 1 :]),
            negative=_NEGATIVE[self.negative],
            status=builder.status,
        )
        arguments = (y, builder.laid_out(x), picks, math.prod(indices.shape[: self.axis]))
        run_kernel(kernels.gather_elements, arguments, math.prod(shape[: self.axis]), 4 * moving_seconds(y))
        return y

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(node.rank, [self.axis] if role == 0 else [])


# From an axis's length before and after, to `(indices, weights)`, both (length after, taps).
TapFinder = Callable[[int, int], tuple[Array, Array]]


def nearest_taps(positions: Array, length: int) -> tuple[Array, Array]:
    """Return the taps that copy these whole positions, clamped to the axis."""
    indices = np.clip(positions, 0, length - 1).astype(np.int64)[:, None]
    return indices, np.ones(indices.shape, FLOAT32)


def linear_taps(positions: Array, length: int) -> tuple[Array, Array]:
    """Return the taps that interpolate linearly at these real positions, clamped to the axis."""
    positions = np.clip(positions, 0, length - 1)
    below = np.floor(positions)
    share = positions - below
    indices = np.stack([below, np.minimum(below + 1, length - 1)], 1).astype(np.int64)
    return indices, np.stack([1 - share, share], 1)


@dataclass(frozen=True)
class Resize(Op):
    """Resamples one axis. Each front end has its own conventions for where a position comes from: `find_taps`."""

    axis: int
    size: Size
    find_taps: TapFinder

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        require_axis(self.axis, x)
        assume.at_least(x.shape[self.axis], 1, "the length of an axis to resize")
        assume.at_least(self.size, 0, "a length to resize to")
        return TensorType(x.dtype, replaced(x.shape, self.axis, self.size))

    def _taps(self, length: int) -> tuple[Array, Array]:
        assert isinstance(self.size, int)
        indices, weights = self.find_taps(length, self.size)
        if indices.shape != weights.shape or indices.shape[:1] != (self.size,):
            raise ValueError(f"resizing to {self.size} got taps of shapes {indices.shape} and {weights.shape}")
        _check_range(indices, length, "error")
        return indices, weights

    def reference(self, x: Array) -> Array:
        indices, weights = self._taps(x.shape[self.axis])
        picked = np.moveaxis(x, self.axis, -1)[..., indices]
        blended = picked[..., 0] if indices.shape[1] == 1 and (weights == 1).all() else (picked * weights).sum(-1)
        return np.moveaxis(blended, -1, self.axis).astype(x.dtype)

    def launch(self, builder: Builder, shape: Sizes, x: View) -> View:
        order = x.order if x.shape[self.axis] > 1 else range(len(shape))
        x = builder.in_order(x, order)
        y = builder.new_in_order(shape, order)
        outer, length, inner = around(x, [self.axis])
        indices, weights = self._taps(length)
        table = kernels.Taps(
            indices=np.ascontiguousarray(indices, np.int64),
            weights=np.ascontiguousarray(weights, FLOAT32),
            taps=indices.shape[1],
            length=length,
            resized=shape[self.axis],
            inner=inner,
        )
        run_kernel(kernels.blend_rows, (y, x, table), outer * shape[self.axis], moving_seconds(y))
        return y

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(node.rank, [self.axis])
