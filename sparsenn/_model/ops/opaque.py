"""An op that the runtime knows only by its result's type."""

from collections.abc import Callable
from dataclasses import dataclass

from ..assumptions import Assumptions
from ..graph import AxisMap, Node, Op, Role
from ..sizes import Shape
from ..types import Array, DType, TensorType
from .common import broadcast_axes


@dataclass(frozen=True, eq=False)
class Opaque(Op):
    """Calls `function(*operand_arrays, *sizes)` between programs. It must not change the arrays.

    A symbol in `shape` that nothing has bound is bound by the result, for the nodes that depend on this one.
    Two such ops are never merged.
    """

    function: Callable[..., Array]
    dtype: DType
    shape: Shape
    sizes: Shape = ()
    path: str | None = "reference"  # what `trace` says of it, if anything
    reason: str = "sparsenn has no step for it"
    is_elementwise: bool = False  # then `shape` is that of the operands, broadcast together

    __hash__ = object.__hash__
    __eq__ = object.__eq__

    def __repr__(self) -> str:
        return f"Opaque({getattr(self.function, '__name__', self.function)})"

    def result_type(self, assume: Assumptions, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def has_kernel(self, node: Node) -> bool:
        return False

    def reference(self, *operands: Array) -> Array:
        return self.function(*operands, *self.sizes)

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return broadcast_axes(node.operands[int(role)], node) if self.is_elementwise else {}

    def may_give_zeros(self, node: Node, operands_may: list[bool]) -> bool:
        return True
