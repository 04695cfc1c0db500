"""Small parts that the ops' records share."""

import math
from collections.abc import Collection, Sequence
from typing import TypeVar

from ..._ops.drivers.along import Axis
from ..graph import AxisMap, Node
from ..types import DType, TensorType
from ..views import View

Item = TypeVar("Item")


def replaced(items: Sequence[Item], position: int, item: Item) -> tuple[Item, ...]:
    """Return the items with another at one position."""
    return (*items[:position], item, *items[position + 1 :])


def require_axis(axis: int, x: TensorType) -> None:
    if not 0 <= axis < x.rank:
        raise ValueError(f"axis {axis} is out of range for {x}")


def common_dtype(*operands: TensorType | None) -> DType:
    """Return the operands' one element type. A front end casts them to it."""
    dtypes = {operand.dtype for operand in operands if operand is not None}
    if len(dtypes) != 1:
        raise TypeError(f"the operands must have one element type, got {', '.join(map(str, operands))}")
    return dtypes.pop()


def axes_except(rank: int, mixed: Collection[int]) -> AxisMap:
    """Map each axis to itself, but for those whose positions an op mixes."""
    return {axis: axis for axis in range(rank) if axis not in mixed}


def broadcast_axes(operand: Node, result: Node) -> AxisMap:
    """Map an operand's axes to those of a result that it is broadcast to."""
    return {axis: axis + result.rank - operand.rank for axis in range(operand.rank)}


def around(x: View, axes: Sequence[int]) -> Axis:
    """Return a dense view's sizes as (outer, length, inner), with these axes, adjacent in memory, in the middle."""
    length = math.prod([x.shape[axis] for axis in axes])
    inner = min([x.strides[axis] for axis in axes if x.shape[axis] > 1], default=x.strides[axes[0]])
    return Axis(x.size // (length * inner), length, inner)
