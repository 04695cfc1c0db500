"""The views: ops that only change how a value is indexed."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..assumptions import Assumptions
from ..builder import Builder
from ..graph import AxisMap, Node, Op, Role
from ..sizes import Shape, Size, maximum, minimum, product
from ..types import KERNEL_TYPES, Array, TensorType
from ..views import Sizes, View
from .common import axes_except, broadcast_axes, replaced, require_axis


@dataclass(frozen=True)
class _ViewOp(Op):
    is_view: ClassVar[bool] = True
    takes_empty_operands: ClassVar[bool] = True

    def has_kernel(self, node: Node) -> bool:
        return node.dtype in KERNEL_TYPES


@dataclass(frozen=True)
class Reshape(_ViewOp):
    """The same elements in another shape, in which every size is given."""

    shape: Shape

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        for size in self.shape:
            assume.at_least(size, 0, "a size to reshape to")
        assume.equal(product(x.shape), product(self.shape), "the numbers of elements before and after reshaping")
        return TensorType(x.dtype, self.shape)

    def reference(self, x: Array) -> Array:
        return x.reshape(self.shape)  # type: ignore[arg-type]

    def launch(self, builder: Builder, shape: Sizes, x: View) -> View:
        return builder.reshaped(x, shape)

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        """An axis stays if it keeps its size, and the number of elements before it."""
        x = node.operands[0]
        results = [(product(node.shape[:axis]), size) for axis, size in enumerate(node.shape)]
        axes: AxisMap = {}
        for axis, size in enumerate(x.shape):
            own = (product(x.shape[:axis]), size)
            matches = [at for at, other in enumerate(results) if other == own and at not in axes.values()]
            if matches:
                axes[axis] = matches[0]
        return axes


@dataclass(frozen=True)
class Transpose(_ViewOp):
    """Axis `i` of the result is axis `order[i]` of the operand."""

    order: tuple[int, ...]

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        if sorted(self.order) != list(range(x.rank)):
            raise ValueError(f"{self.order} isn't an order of the axes of {x}")
        return TensorType(x.dtype, tuple([x.shape[axis] for axis in self.order]))

    def reference(self, x: Array) -> Array:
        return x.transpose(self.order)

    def launch(self, builder: Builder, shape: Sizes, x: View) -> View:
        return x.transposed(self.order)

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return {source: axis for axis, source in enumerate(self.order)}


@dataclass(frozen=True)
class Slice(_ViewOp):
    """`length` positions along one axis, from `start` on. They must all be in range."""

    axis: int
    start: Size
    length: Size
    step: int = 1

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        require_axis(self.axis, x)
        if self.step == 0:
            raise ValueError("a slice's step must not be 0")
        assume.at_least(self.length, 0, "a slice's length")
        last = self.start + (self.length - 1) * self.step
        has_positions = minimum(self.length, 1)  # an empty slice may lie anywhere
        assume.at_least(has_positions * minimum(self.start, last), 0, "a slice's first position")
        assume.at_most(has_positions * (maximum(self.start, last) + 1), x.shape[self.axis], "the end of a slice")
        return TensorType(x.dtype, replaced(x.shape, self.axis, self.length))

    def has_kernel(self, node: Node) -> bool:
        return self.step > 0 and super().has_kernel(node)

    def reference(self, x: Array) -> Array:
        before = (slice(None),) * self.axis
        return x[*before, self.start :: self.step][*before, : self.length]

    def launch(self, builder: Builder, shape: Sizes, x: View) -> View:
        assert isinstance(self.start, int)
        return x.sliced(self.axis, self.start, shape[self.axis], self.step)

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(node.rank, [self.axis])


@dataclass(frozen=True)
class Expand(_ViewOp):
    """The operand, broadcast to a shape."""

    shape: Shape

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        for size in self.shape:
            assume.at_least(size, 0, "a size to expand to")
        assume.stretches_to(x.shape, self.shape, "a size and the one that it is expanded to")
        return TensorType(x.dtype, self.shape)

    def reference(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)  # type: ignore[arg-type]

    def launch(self, builder: Builder, shape: Sizes, x: View) -> View:
        return x.expanded(shape)

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return broadcast_axes(node.operands[0], node)
