"""What a rule has to work with."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ...._model import compose
from ...._model.graph import Graph, Input, Node, Op
from ...._model.ops import Opaque
from ...._model.sizes import Shape, Size, evaluate
from ...._model.types import FLOAT32, DType
from ..aten import AtenCall
from ..sizes import SizeTranslator

Rule = Callable[..., Node | list[Node]]


class Declined(Exception):
    """Says why a call stays PyTorch's."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


class Site(NamedTuple):
    """One ATen call that is being translated."""

    graph: Graph
    call: AtenCall
    shapes: list[Shape]  # of its results
    dtype: DType  # in which the runtime holds them: float32, also for 16-bit floats
    sizes: SizeTranslator

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    def floats(self, x: Any) -> Any:
        """Return a node in float32. A number or None stays as it is."""
        if isinstance(x, Node):
            return compose.cast(self.graph, x, FLOAT32)
        return None if x is None else number(x)

    def add(self, op: Op, *operands: Node, **named: Node | None) -> Node:
        """Add an op that computes in float32."""
        require(self.dtype == FLOAT32, "it isn't on floats")
        return self.graph.add(op, *map(self.floats, operands), **{name: self.floats(x) for name, x in named.items()})

    def hint(self, size: Size) -> int:
        """Return a size's value in the call that is being captured."""
        require(self.sizes.opaque_symbols(size) <= self.sizes.hints.keys(), "its sizes depend on the data")
        return evaluate(size, self.sizes.hints)


def number(value: Any) -> float:
    require(isinstance(value, int | float), "one of its settings is computed")
    return float(value)


def integers(value: Any, count: int = 1) -> tuple[int, ...]:
    """Return a setting that has an integer for each of `count` axes, or one for all."""
    items = tuple(value) if isinstance(value, tuple | list) else (value,)
    require(all(type(item) is int for item in items), "one of its settings is computed")
    return items * count if len(items) == 1 else items


def axis_of(x: Node, dim: Any) -> int:
    require(x.rank > 0, "it is on a single number")
    return integers(dim)[0] % x.rank


def is_constant(x: Node) -> bool:
    """Return whether a value follows from the frozen weights alone."""
    seen = {x}
    pending = [x]
    while pending:
        node = pending.pop()
        if isinstance(node.op, Input | Opaque) or node.op.symbols:
            return False
        pending += set(node.inputs) - seen
        seen.update(node.inputs)
    return True
