"""What a translator is given: one node of the file, with its operands in the graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ..._model import compose
from ..._model.graph import Graph, Node, Op
from ..._model.ops import Opaque
from ..._model.sizes import Shape, Size
from ..._model.types import Array, DType
from .._guards import Guards
from .._known import ShapeValues
from .._nodes import FileNode

Default = TypeVar("Default")


class Untranslatable(Exception):
    """This use of an operator is left to `onnx.reference`."""


class NeedsValue(Exception):
    """A shape or a branch depends on this node's values."""

    def __init__(self, node: Node) -> None:
        self.node = node


@dataclass(frozen=True)
class Call:
    node: FileNode
    operands: Sequence[Node | None]  # None for one that is omitted
    graph: Graph
    guards: Guards
    known: ShapeValues

    @property
    def x(self) -> Node:
        return self.operand(0)

    @property
    def given(self) -> list[Node]:
        return [self.operand(position) for position in range(len(self.operands))]

    def optional(self, position: int) -> Node | None:
        return self.operands[position] if position < len(self.operands) else None

    def operand(self, position: int) -> Node:
        operand = self.optional(position)
        if operand is None:
            raise ValueError(f"its input {position} is missing")
        return operand

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes.get(name, default)

    def _known(self, operand: Node) -> Array:
        weight = self.graph.weight_of(operand)
        value = self.known.value_of(operand) if weight is None else weight.values()
        if value is None:
            raise NeedsValue(operand)
        return value

    def items(self, position: int, attribute: str = "") -> list[Any] | None:
        """Return an operand's items, which are sizes if it holds integers. Older opsets had it as an `attribute`."""
        operand = self.optional(position)
        items: list[Any] | None = (
            self.attribute(attribute) if operand is None else self._known(operand).ravel().tolist()
        )
        return items

    def sizes(self, position: int) -> list[Size]:
        """Return a required operand's items, which stay symbolic."""
        self.operand(position)  # raises if it is missing
        return self.items(position) or []

    def integers(self, position: int, attribute: str = "") -> list[int] | None:
        """Return an operand's items as plain numbers. The stage is specialised to any symbols in them."""
        sizes = self.items(position, attribute)
        return None if sizes is None else [self.guards.specialise(size) for size in sizes]

    def scalar(self, position: int, default: Default) -> Any:
        """Return an operand's one item, or the default if the operand is omitted."""
        items = self.items(position)
        if items is not None and len(items) != 1:
            raise ValueError(f"its input {position} must have one element, got {len(items)}")
        return default if items is None else items[0]

    def add(self, op: Op, *operands: Node, **named: Node | None) -> Node:
        return self.graph.add(op, *operands, **named)

    def apply(self, function: str, *operands: Node | float) -> Node:
        return compose.apply(self.graph, function, *operands)

    def reshape(self, x: Node, shape: Sequence[Size]) -> Node:
        return compose.reshape(self.graph, x, shape)

    def transpose(self, x: Node, order: Sequence[int]) -> Node:
        return compose.transpose(self.graph, x, order)

    def in_numpy(
        self,
        function: Callable[..., Any],
        *operands: Node,
        dtype: DType | None = None,
        shape: Shape | None = None,
        sizes: Sequence[Size] = (),
    ) -> Node:
        """Add `function(*operands, *sizes)`. Without a `shape`, it is elementwise."""
        op = Opaque(
            function,
            operands[0].dtype if dtype is None else dtype,
            self.guards.broadcast([x.shape for x in operands]) if shape is None else shape,
            sizes=tuple(sizes),
            path="numpy",
            reason="it is one call of NumPy",
            is_elementwise=shape is None,
        )
        return self.graph.add(op, *operands)


def normalised_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"the axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalised_axes(axes: Sequence[int], rank: int) -> list[int]:
    normalised = [normalised_axis(axis, rank) for axis in axes]
    if len(set(normalised)) < len(normalised):
        raise ValueError(f"the axes {list(axes)} repeat one")
    return normalised


Translate = Callable[[Call], Node | list[Node]]


class Translator(NamedTuple):
    translate: Translate
    unless: Callable[[FileNode], object]  # whether a node's attributes or outputs leave it to `onnx.reference`
    takes_any_number: bool  # or else only the types that steps compute in


TRANSLATORS: dict[str, Translator] = {}


def translates(
    *operators: str, unless: Callable[[FileNode], object] = lambda node: False, takes_any_number: bool = False
) -> Callable[[Translate], Translate]:
    """Register a function as these operators' translator."""

    def register(translate: Translate) -> Translate:
        TRANSLATORS.update(dict.fromkeys(operators, Translator(translate, unless, takes_any_number)))
        return translate

    return register


def has_more_outputs(node: FileNode) -> bool:
    return any(node.outputs[1:])
