"""Evaluates a graph's size arithmetic while it is built, on small arrays whose items are expressions.

So Shape, Gather, Concat and their like become the sizes of a Reshape, and never run.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._model.graph import Constant, Graph, Input, Node
from .._model.ops import Cast, Concat, Elementwise, Gather, Opaque, Reduce
from .._model.sizes import Expression, Size, symbols_of
from .._model.types import Array, DType
from ._guards import Guards

MOST_KNOWN_ITEMS = 16  # enough for the padding of eight axes


def truncated_divide(dividend: Array, divisor: Array) -> Any:
    """Divide integers as ONNX does, towards zero."""
    if not divisor.all():
        raise ValueError("an integer is divided by zero")
    return (dividend - np.fmod(dividend, divisor)) // divisor


def product_along(x: Array, *axes: int) -> Any:
    return np.prod(x, axes, x.dtype, keepdims=True)


def is_small(node: Node) -> bool:
    items = 1
    for size in node.shape:
        if not isinstance(size, int):
            return False
        items *= size
    return items <= MOST_KNOWN_ITEMS


def _has_symbols(array: Array) -> bool:
    return array.dtype == object


class ShapeValues:
    """The values of a graph's small nodes, where they follow from constants and sizes alone."""

    def __init__(self, graph: Graph, guards: Guards) -> None:
        self._graph = graph
        self._guards = guards
        self._values: dict[Node, Array | None] = {}
        # By an `Elementwise` op's name, or by the function that an `Opaque` op calls.
        self._functions: dict[object, Callable[..., Any]] = {
            "add": operator.add,
            "subtract": operator.sub,
            "multiply": operator.mul,
            "negative": operator.neg,
            "abs": lambda size: guards.maximum(size, -size),
            "maximum": guards.maximum,
            "minimum": guards.minimum,
            "equal": guards.is_equal,
            "less": guards.is_less,
            "less_equal": guards.is_at_most,
            "where": lambda condition, if_true, if_false: if_true if condition else if_false,
            truncated_divide: self._truncated_divide,
            np.mod: operator.mod,
        }

    def _truncated_divide(self, dividend: Size, divisor: Size) -> Size:
        have_same_sign = self._guards.is_less(dividend, 0) == self._guards.is_less(divisor, 0)
        return dividend // divisor if have_same_sign else -(-dividend // divisor)

    def add_sizes(self, sizes: Sequence[Size], dtype: DType, shape: tuple[int, ...]) -> Node:
        """Add an array of these sizes to the graph."""
        if not symbols_of(tuple(sizes)):
            return self._graph.add_constant(np.array(sizes, dtype).reshape(shape))

        def sizes_as_array(*values: int) -> Array:
            return np.array(values, dtype).reshape(shape)

        node = self._graph.add(Opaque(sizes_as_array, dtype, shape, sizes=tuple(sizes), path=None))
        self._values[node] = np.array(sizes, object).reshape(shape)
        return node

    def folded(self, node: Node) -> Node:
        """Return a node with the same value that depends on no other, or else the node itself."""
        value = self.value_of(node) if node.inputs and is_small(node) else None
        if value is None:
            return node
        if _has_symbols(value):
            return self.add_sizes(value.ravel().tolist(), node.dtype, value.shape)
        return self._graph.add_constant(value)

    def value_of(self, node: Node) -> Array | None:
        """Return an array of the node's type, or of objects if it holds an expression; or None if it is data."""
        if node not in self._values:
            value = self._evaluate(node) if is_small(node) else None
            if value is not None and not any(isinstance(item, Expression) for item in value.flat):
                value = value.astype(node.dtype)
            self._values[node] = value
        return self._values[node]

    def _evaluate(self, node: Node) -> Array | None:
        """Compute a small node from its operands' values, or return None if one of those is data."""
        op = node.op
        if isinstance(op, Constant):
            return self._graph.weights[op.name].values()
        if isinstance(op, Input) or op.symbols or node.named:  # size arithmetic has no symbolic or named settings
            return None
        operands = []
        for operand in node.operands:
            value = self.value_of(operand)
            if value is None:
                return None
            operands.append(value)
        if not any(map(_has_symbols, operands)):
            with np.errstate(all="ignore"):
                return np.asarray(op.reference(*operands))
        return self._evaluate_symbols(node, operands) if node.dtype.kind in "ib" else None

    def _evaluate_symbols(self, node: Node, operands: list[Array]) -> Array | None:
        """Compute a node from operands that hold expressions, or return None if its result isn't one."""
        op = node.op
        if isinstance(op, Gather) and _has_symbols(operands[1]):
            return None
        if isinstance(op, Cast):  # a narrower type might not hold a size
            return operands[0] if node.dtype.kind == "i" and node.dtype.itemsize >= 4 else None
        if op.is_view or isinstance(op, Concat | Gather) or (isinstance(op, Opaque) and op.function is product_along):
            return np.asarray(op.reference(*operands), object)
        if isinstance(op, Reduce) and op.kind == "sum":
            return op.reference(*operands)
        function = self._functions.get(op.function) if isinstance(op, Elementwise | Opaque) else None
        if function is None:
            return None
        return np.asarray(np.frompyfunc(function, len(operands), 1)(*[x.astype(object) for x in operands]), object)
