"""The typed graph. No op writes to a value, so nodes can be merged, moved and dropped freely."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from .assumptions import Assumptions
from .sizes import Bindings, Expression, Shape, evaluate, symbols_of
from .types import FLOAT32, KERNEL_TYPES, Array, DType, TensorType
from .weights import Weight

Role = int | str  # an operand's position, or its name
AxisMap = dict[int, int]


@dataclass(frozen=True)
class Op:
    """The record of one op: all that the passes, the planner and the tests know about it.

    Its fields are its settings. The three methods that take operands get them as `Graph.add` did: some by position,
    and the optional ones by name. For `reference` and `launch`, any sizes among its fields are integers.
    """

    is_view: ClassVar[bool] = False  # it only changes how its operand is indexed
    packs_weights: ClassVar[bool] = False  # `launch` gets each positional operand after the first as a `Weight`
    takes_empty_operands: ClassVar[bool] = False  # otherwise those go to `reference`
    rescales: ClassVar[bool] = False  # it is a product or a norm, so its result's features have scales of their own

    def result_type(self, *args: Any, **kwargs: Any) -> TensorType:
        """The shape rule: `(assume, *operand_types)`. It must state all that the kernel relies on."""
        raise NotImplementedError

    def reference(self, *args: Any, **kwargs: Any) -> Array:
        """Compute the result from `(*operand_arrays)` with NumPy, in the operands' own type."""
        raise NotImplementedError

    def launch(self, *args: Any, **kwargs: Any) -> Any:
        """Launch the kernels: `(builder, result_shape, *operand_views)`. Return the result's view."""
        raise NotImplementedError

    def has_kernel(self, node: "Node") -> bool:
        """Return whether `launch` takes this node. If not, `reference` runs it."""
        return all(value.dtype == FLOAT32 for value in (node, *node.inputs))

    def independent_axes(self, node: "Node", role: Role) -> AxisMap:
        """Map an operand's axes to the result's, for the axes whose positions the op treats separately.

        Padded tokens can be skipped only along these.
        """
        return {}

    def may_give_zeros(self, node: "Node", operands_may: list[bool]) -> bool:
        """Return whether many of the result's values may be 0, given which positional operands' may."""
        return any(operands_may)

    @cached_property
    def _spelling(self) -> str:
        return repr(self)

    @property
    def key(self) -> tuple[Self, str]:
        """Equal only for ops that do the same. Unlike `==`, it tells a setting of 0.0 from one of -0.0."""
        return self, self._spelling

    @cached_property
    def symbols(self) -> frozenset[str]:
        return symbols_of(tuple(getattr(self, field.name) for field in dataclasses.fields(self)))

    def with_sizes(self, bindings: Bindings) -> Self:
        """Return the op with integers in place of the expressions in its fields."""
        if not self.symbols:
            return self
        fields = {field.name: _evaluated(getattr(self, field.name), bindings) for field in dataclasses.fields(self)}
        return type(self)(**fields)


def _evaluated(value: Any, bindings: Bindings) -> Any:
    if isinstance(value, Expression):
        return evaluate(value, bindings)
    if type(value) is tuple:
        return tuple([_evaluated(item, bindings) for item in value])
    return value


@dataclass(frozen=True)
class Input(Op):
    name: str
    is_raw: bool = True  # whether it may hold the model's own features, which no product or norm has rescaled

    def may_give_zeros(self, node: "Node", operands_may: list[bool]) -> bool:
        return True


@dataclass(frozen=True)
class Constant(Op):
    name: str  # in `Graph.weights`


@dataclass(frozen=True)
class Output(Op):
    """A result of the graph, as a new array."""

    takes_empty_operands: ClassVar[bool] = True

    position: int
    strides: Shape | None = None  # in elements; by default it is contiguous
    is_read_on: bool = False  # the model goes on to compute with it, so its padded tokens must be right too

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        return x

    def reference(self, x: Array) -> Array:
        return x

    def has_kernel(self, node: "Node") -> bool:
        base = node.operands[0].base
        return node.dtype in KERNEL_TYPES and bool(base.inputs) and base.op.has_kernel(base)

    def launch(self, builder: Any, shape: tuple[int, ...], x: Any) -> Any:
        return builder.laid_out(x, self.strides)


class Source(NamedTuple):
    """What a node stands for in the user's model, for `trace` and `profile`."""

    calls: tuple[str, ...] = ()
    layers: tuple[str, ...] = ()

    def followed_by(self, other: "Source") -> "Source":
        if other is self:  # two parts of one call, such as a product and its bias
            return self
        return Source(self.calls + other.calls, self.layers + other.layers)


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One op applied to earlier nodes. It also stands for the value that results."""

    op: Op
    operands: tuple["Node", ...]
    named: Mapping[str, "Node"]
    type: TensorType
    source: Source

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def inputs(self) -> tuple["Node", ...]:
        return (*self.operands, *self.named.values())

    @property
    def by_role(self) -> list[tuple[Role, "Node"]]:
        return [*enumerate(self.operands), *self.named.items()]

    @property
    def is_view(self) -> bool:
        """Whether a program can index its operand so, and needs no launch for it."""
        return self.op.is_view and self.op.has_kernel(self)

    @property
    def base(self) -> "Node":
        """The value that it is a view of, or itself."""
        return self.operands[0].base if self.is_view else self

    def __repr__(self) -> str:
        return f"<{self.op} -> {self.type}>"


class Graph:
    """Nodes in an order in which they can run. Adding the same op of the same operands twice gives one node."""

    def __init__(self) -> None:
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self.nodes: list[Node] = []
        self.weights: dict[str, Weight] = {}
        self.assumptions = Assumptions()
        self.source = Source()  # a front end sets this, and the nodes that it then adds take it
        self._known: dict[Any, Node] = {}

    def insert(self, node: Node) -> Node:
        """Append a node that is already typed, or return its twin."""
        key = (node.op.key, node.operands, frozenset(node.named.items()), node.type)
        known = self._known.get(key)
        if known is None:
            known = self._known[key] = node
            self.nodes.append(node)
        return known

    def add(self, op: Op, *operands: Node, **named: Node | None) -> Node:
        """Apply an op. A named operand that is None is left out."""
        given = {name: node for name, node in named.items() if node is not None}
        types = {name: node.type for name, node in given.items()}
        result = op.result_type(self.assumptions, *[node.type for node in operands], **types)
        return self.insert(Node(op, operands, given, result, self.source))

    def respell(self, node: Node, shape: Shape) -> Node:
        """Return the node with other expressions for its sizes, which are assumed to be equal to its own."""
        if node.shape == shape or not node.inputs:
            return node
        self.assumptions.equal_shapes(node.shape, shape, "two ways to find a size")
        return self.insert(dataclasses.replace(node, type=TensorType(node.dtype, shape)))

    def add_input(self, name: str, dtype: DType, shape: Shape, *, is_raw: bool = True) -> Node:
        node = self.insert(Node(Input(name, is_raw), (), {}, TensorType(dtype, shape), Source()))
        self.inputs.append(node)
        return node

    def add_weight(self, name: str, dtype: DType, shape: Shape) -> Node:
        """Add a constant whose values are put in `weights` under this name, now or later."""
        return self.insert(Node(Constant(name), (), {}, TensorType(dtype, shape), Source()))

    def add_constant(self, values: Weight | Array) -> Node:
        """Add a constant. Graphs that are given the same `Weight` share its packed form."""
        weight = values if isinstance(values, Weight) else Weight(values)
        if weight.size == 1 and weight.dtype.kind in "biuf":  # equal numbers are one node
            name = f"{weight.dtype}{list(weight.shape)} {weight.values().item()!r}"
        else:
            name = f"#{weight.number}"
        self.weights.setdefault(name, weight)
        return self.add_weight(name, weight.dtype, weight.shape)

    def add_scalar(self, value: float, dtype: DType = FLOAT32) -> Node:
        with np.errstate(over="ignore"):
            return self.add_constant(np.array(value, dtype))

    def add_output(self, node: Node, *, strides: Shape | None = None, is_read_on: bool = False) -> None:
        self.outputs.append(self.add(Output(len(self.outputs), strides, is_read_on), node))

    def weight_of(self, node: Node) -> Weight | None:
        return self.weights[node.op.name] if isinstance(node.op, Constant) else None

    def number_of(self, node: Node) -> float | None:
        """Return a constant's value, if it is a single real number or a view of one."""
        weight = self.weight_of(node.base)
        if weight is None or weight.size != 1 or weight.dtype.kind not in "biuf":
            return None
        number: float = weight.values().item()
        return number

    def emptied(self) -> "Graph":
        """Return a graph with the same inputs, weights and assumptions, for a pass to fill."""
        graph = Graph()
        graph.inputs = [graph.insert(node) for node in self.inputs]
        graph.weights = dict(self.weights)
        graph.assumptions = self.assumptions.copy()
        return graph

    def with_weights(self, weights: Mapping[str, Weight]) -> "Graph":
        """Return the same nodes with more weights in their table."""
        graph = copy.copy(self)
        graph.weights = {**self.weights, **weights}
        return graph

    def use_counts(self) -> Counter[Node]:
        """Count how many nodes read each one."""
        return Counter(operand for node in self.nodes for operand in set(node.inputs))

    def __str__(self) -> str:
        names = {node: f"%{number}" for number, node in enumerate(self.nodes)}
        lines = []
        for node in self.nodes:
            operands = [names[operand] for operand in node.operands]
            operands += [f"{name}={names[operand]}" for name, operand in node.named.items()]
            lines.append(f"{names[node]}: {node.type} = {node.op} {', '.join(operands)}".rstrip())
        return "\n".join(lines)
