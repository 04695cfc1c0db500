"""The product of two stacks of matrices, neither of which is constant."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import numpy as np

from ..._ops.conv import engine
from ..._ops.conv.geometry import Convolution, Options
from ..._ops.conv.method import PreparedMethod
from ..._ops.conv.packing import microkernel_packing
from ..._planning.costs import shareable_seconds
from ..._runtime import settings
from ..._runtime.thread_count import get_num_threads
from ..assumptions import Assumptions
from ..builder import Builder
from ..graph import AxisMap, Node, Op, Role
from ..types import FLOAT32, Array, TensorType
from ..views import Sizes, View
from .common import broadcast_axes, common_dtype


@dataclass(frozen=True)
class MatMul(Op):
    """`a @ b`, where both have at least two axes, and the others are broadcast.

    It runs as a grouped linear layer with a group for each matrix, whose weight `b` is packed on the fly.
    """

    rescales: ClassVar[bool] = True

    def result_type(self, assume: Assumptions, a: TensorType, b: TensorType) -> TensorType:
        if a.rank < 2 or b.rank < 2:
            raise ValueError(f"a matrix product needs matrices, got {a} and {b}")
        assume.equal(a.shape[-1], b.shape[-2], "the inner sizes of a matrix product")
        stack = assume.broadcast([a.shape[:-2], b.shape[:-2]])
        return TensorType(common_dtype(a, b), (*stack, a.shape[-2], b.shape[-1]))

    def reference(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)

    def launch(self, builder: Builder, shape: Sizes, a: View, b: View) -> View:
        inputs, outputs = b.shape[-2:]
        stack = range(len(shape) - 2)
        a = a.expanded((*shape[:-1], inputs))
        b = b.expanded((*shape[:-2], inputs, outputs))

        # The axes along which `b` repeats count as rows. In memory `a` and the result are (rows, groups, channels).
        group_axes = [axis for axis in stack if b.strides[axis]]
        row_axes = [axis for axis in stack if axis not in group_axes]
        order = [*row_axes, len(shape) - 2, *group_axes, len(shape) - 1]
        groups = math.prod([shape[axis] for axis in group_axes])
        for axis in row_axes:
            b = b.sliced(axis, 0, 1)
        b = builder.reshaped(b, (groups, inputs, outputs))
        a = builder.in_order(a, order)
        y = builder.new_in_order(shape, order)

        run = _prepared(y.size // (groups * outputs), b.shape, b.strides, get_num_threads())
        run(y, a, b, engine.epilogue_of(FLOAT32), engine.UNUSED_FLAG)
        return y

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        operand = node.operands[int(role)]
        summed = operand.rank - (1 if role == 0 else 2)
        return {axis: result for axis, result in broadcast_axes(operand, node).items() if axis != summed}

    def may_give_zeros(self, node: Node, operands_may: list[bool]) -> bool:
        return False


@lru_cache(maxsize=256)
def _prepared(rows: int, b_shape: Sizes, b_strides: Sizes, threads: int) -> PreparedMethod:
    groups, inputs, outputs = b_shape
    options = Options(
        stride=1, padding=0, dilation=1, groups=groups, channels_last=True, input_shape=None, weight_shape=None
    )
    layer = Convolution.of(1, (rows, groups * inputs), (groups * outputs, inputs, 1), options)
    gather = layer.forward((groups * inputs, 1), (groups * outputs, 1), (b_strides[2], b_strides[1], 0))
    gather = gather._replace(channels=gather.channels._replace(group_step=b_strides[0]))
    method = engine.by_lists(gather, microkernel_packing(gather, FLOAT32), FLOAT32, on_the_fly=True)
    return method.prepare(shareable_seconds(method.model.owned(method.work)))


settings.listeners.append(_prepared.cache_clear)
