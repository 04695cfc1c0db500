"""Reductions over any axes, running sums, and softmax."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np

from sparsenn_kernels.drivers.along import AlongKernels, Grid
from sparsenn_kernels.model.cumsum import cumsum_axis
from sparsenn_kernels.model.reduce import reducing
from sparsenn_kernels.softmax.rows import softmax_dense_forward

from ..._ops.drivers.along import LONGEST_ROW
from ..._ops.products.panels import ceil_divide, lanes_for
from ..._runtime.threads import run_kernel
from ..assumptions import Assumptions
from ..builder import Builder, NeedsReference, moving_seconds
from ..graph import AxisMap, Node, Op, Role
from ..types import FLOAT32, Array, TensorType
from ..views import Sizes, View
from .common import around, axes_except, require_axis

_NUMPY = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "variance": np.var}


@dataclass(frozen=True)
class Reduce(Op):
    """The axes stay, with size 1. A variance is the population's."""

    kind: Literal["sum", "mean", "max", "min", "variance"]
    axes: tuple[int, ...]

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        for axis in self.axes:
            require_axis(axis, x)
        return TensorType(x.dtype, tuple([1 if axis in self.axes else size for axis, size in enumerate(x.shape)]))

    def reference(self, x: Array) -> Array:
        return np.asarray(_NUMPY[self.kind](x, self.axes, keepdims=True), x.dtype)  # type: ignore[operator]

    def launch(self, builder: Builder, shape: Sizes, x: View) -> View:
        count = x.size // math.prod(shape)
        if self.kind == "variance":
            x = builder.in_order(x, self._with_axes_together(x.order))
            mean = _reduce_run(builder, "sum", x, self.axes, factor=1 / count)
            return _reduce_run(builder, "squares", x, self.axes, factor=1 / count, centre=mean)

        # Axes that are adjacent in memory are reduced at once, the innermost run first.
        x = builder.in_order(x, x.order)
        runs = [list(run) for is_reduced, run in groupby(x.order, lambda axis: axis in self.axes) if is_reduced]
        for run in reversed(runs):
            length = math.prod([x.shape[axis] for axis in run])
            if length > 1 and self.kind == "mean":
                x = _reduce_run(builder, "sum", x, run, factor=1 / length)
            elif length > 1:
                x = _reduce_run(builder, self.kind, x, run)
        return x

    def _with_axes_together(self, order: Sizes) -> list[int]:
        """Move the reduced axes to where the innermost of them lies."""
        last = max([order.index(axis) for axis in self.axes])
        outer = [axis for axis in order[:last] if axis not in self.axes]
        return [*outer, *[axis for axis in order if axis in self.axes], *order[last + 1 :]]

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(node.rank, self.axes)


def _reduce_run(
    builder: Builder, kind: str, x: View, axes: Sequence[int], *, factor: float = 1.0, centre: View | None = None
) -> View:
    """Reduce a dense view along axes that are adjacent in memory."""
    y = builder.new_in_order([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.order)
    outer, length, inner = around(x, axes)
    arguments = (y, x, centre or y, length, inner, factor)
    run_kernel(reducing(kind), arguments, outer * ceil_divide(inner, lanes_for(FLOAT32)), moving_seconds(x) / 2)
    return y


@dataclass(frozen=True)
class CumSum(Op):
    """Each position's sum includes its own value."""

    axis: int

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        require_axis(self.axis, x)
        return x

    def reference(self, x: Array) -> Array:
        return np.cumsum(x, self.axis, x.dtype)

    def launch(self, builder: Builder, shape: Sizes, x: View) -> View:
        y = builder.new_in_order(shape, x.order)
        x = builder.in_order(x, x.order)
        outer, length, inner = around(x, [self.axis])
        vectors = outer * ceil_divide(inner, lanes_for(FLOAT32))
        run_kernel(cumsum_axis, (y, x, length, inner), vectors, moving_seconds(x))
        return y

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(node.rank, [self.axis])

    def may_give_zeros(self, node: Node, operands_may: list[bool]) -> bool:
        return False


def launch_on_rows(kernels: AlongKernels, y: View, x: View, *others: View | float) -> None:
    """Launch one of the library's ops along the last axis of contiguous views."""
    length = x.shape[-1]
    if length > LONGEST_ROW:
        raise NeedsReference
    rows = x.size // length
    grid = Grid(top=0, outer=rows, length=length, inner=1, group=1, streams=False)
    run_kernel(kernels.rows, ((y, x, *others), grid), rows, moving_seconds(x))


@dataclass(frozen=True)
class Softmax(Op):
    axis: int

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        require_axis(self.axis, x)
        return x

    def reference(self, x: Array) -> Array:
        return softmax(x, self.axis)

    def launch(self, builder: Builder, shape: Sizes, x: View) -> View:
        order = [*[axis for axis in x.order if axis != self.axis], self.axis]
        x = builder.in_order(x, order)
        y = builder.new_in_order(shape, order)
        length = shape[self.axis]
        streams = False
        run_kernel(softmax_dense_forward, (x, y, length, streams), x.size // length, 2 * moving_seconds(x))
        return y

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(node.rank, [self.axis])

    def may_give_zeros(self, node: Node, operands_may: list[bool]) -> bool:
        return False


def softmax(x: Array, axis: int) -> Array:
    """As the library's softmax, it gives zeros for a row that is all `-inf`."""
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    weights = np.exp(x - np.where(peak == -np.inf, 0, peak))
    normalised: Array = weights / np.maximum(weights.sum(axis, keepdims=True), 1)
    return normalised
