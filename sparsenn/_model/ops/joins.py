"""Concatenation, and padding with a constant."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..assumptions import Assumptions
from ..builder import Builder
from ..formulas import Number, launch_formula
from ..graph import AxisMap, Node, Op, Role
from ..sizes import Size
from ..types import FLOAT32, KERNEL_TYPES, Array, TensorType
from ..views import Sizes, View
from .common import axes_except, common_dtype, replaced, require_axis


@dataclass(frozen=True)
class Concat(Op):
    takes_empty_operands: ClassVar[bool] = True

    axis: int

    def result_type(self, assume: Assumptions, *parts: TensorType) -> TensorType:
        shape = replaced(parts[0].shape, self.axis, 0)
        length: Size = 0
        for part in parts:
            require_axis(self.axis, part)
            shape = assume.equal_shapes(shape, replaced(part.shape, self.axis, 0), "the sizes of concatenated parts")
            length = length + part.shape[self.axis]
        return TensorType(common_dtype(*parts), replaced(shape, self.axis, length))

    def has_kernel(self, node: Node) -> bool:
        """Indices and masks are joined by NumPy, since the ops that read them mostly run there."""
        return node.dtype in KERNEL_TYPES and node.dtype.kind not in "ib"

    def reference(self, *parts: Array) -> Array:
        return np.concatenate(parts, self.axis)

    def launch(self, builder: Builder, shape: Sizes, *parts: View) -> View:
        largest = max(parts, key=lambda part: part.size)
        y = builder.new_in_order(shape, largest.order, largest.dtype)
        start = 0
        for part in parts:
            builder.copy(y.sliced(self.axis, start, part.shape[self.axis]), part)
            start += part.shape[self.axis]
        return y

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(node.rank, [self.axis])


@dataclass(frozen=True)
class Pad(Op):
    """Adds `value` around the operand."""

    takes_empty_operands: ClassVar[bool] = True

    widths: tuple[tuple[Size, Size], ...]  # before and after each axis
    value: float = 0.0

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        shape = []
        for size, (before, after) in zip(x.shape, self.widths, strict=True):
            assume.at_least(before, 0, "the width of padding")
            assume.at_least(after, 0, "the width of padding")
            shape.append(before + size + after)
        return TensorType(x.dtype, tuple(shape))

    def has_kernel(self, node: Node) -> bool:
        return node.dtype == FLOAT32

    def reference(self, x: Array) -> Array:
        padded: Array = np.pad(x, self.widths, constant_values=self.value) if x.ndim else x  # type: ignore[arg-type]
        return padded

    def launch(self, builder: Builder, shape: Sizes, x: View) -> View:
        y = builder.new_in_order(shape, x.order)
        launch_formula(Number.of(self.value), [], y)
        inside = y
        for axis, (before, _) in enumerate(self.widths):
            assert isinstance(before, int)
            inside = inside.sliced(axis, before, x.shape[axis])
        builder.copy(inside, x)
        return y

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(node.rank, [axis for axis, widths in enumerate(self.widths) if widths != (0, 0)])
