"""Translates PyTorch's symbolic sizes into the runtime's.

Only integer arithmetic is translated. SymPy regroups floats, so `int(n - n * 0.8)` would not stay what the model
computes. A size of that kind is an opaque symbol, which is read off a real tensor that has it.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
from torch import fx

from ..._model import sizes
from ..._model.assumptions import Assumptions, SizeError
from ..._model.graph import Graph
from ..._model.sizes import Shape, Size
from .aten import example, tensors_in

_FUNCTIONS: dict[str, Any] = {
    "Add": lambda left, right: left + right,
    "Mul": lambda left, right: left * right,
    "FloorDiv": lambda left, right: left // right,
    "CleanDiv": lambda left, right: left // right,
    "Mod": lambda left, right: left % right,
    "PythonMod": lambda left, right: left % right,
    "Min": sizes.minimum,
    "Max": sizes.maximum,
}


def hint(value: Any) -> Any:
    """Return a symbolic number's value in the call that is being captured, and anything else as it is."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    if value.node.hint is None:
        raise ValueError("it depends on the data")
    return value.node.hint


class Origin(NamedTuple):
    """Where a symbol's value can be read: an input of the graph, or an axis of one."""

    node: fx.Node
    axis: int | None


class _NotIntegral(Exception):
    pass


def symbols_in(graph: Graph) -> frozenset[str]:
    return frozenset().union(*[sizes.symbols_of(node.shape) | node.op.symbols for node in graph.nodes])


def unbound_symbols(graph: Graph) -> frozenset[str]:
    """Return the symbols that aren't an axis of some input, so that a call must be given their values."""
    axes = {size.name for node in graph.inputs for size in node.shape if isinstance(size, sizes.Expression)}
    return symbols_in(graph).difference(axes)


class SizeTranslator:
    """Translates the sizes of one captured graph, and knows where each symbol's value can be read."""

    def __init__(self, graph: fx.Graph) -> None:
        self.origins: dict[str, Origin] = {}
        self.hints: dict[str, int] = {}  # of those symbols, and of the opaque ones
        self._translated: dict[Any, Size] = {}
        for node in graph.find_nodes(op="placeholder"):
            for tensor in tensors_in(example(node))[:1]:
                for axis, size in enumerate([] if tensor.is_nested else tensor.shape):
                    self._add_origin(size, Origin(node, axis))
        for node in graph.find_nodes(op="placeholder"):
            self._add_origin(example(node), Origin(node, None))

    def _add_origin(self, size: Any, origin: Origin) -> None:
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol and size.node.hint is not None:
            self.origins[str(size.node.expr)] = origin
            self.hints[str(size.node.expr)] = size.node.hint

    def _of_expression(self, expression: Any) -> Size:
        kind = type(expression).__name__
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol and str(expression) in self.origins:
            return sizes.symbol(str(expression))
        if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
            return sizes.product([self._of_expression(expression.args[0])] * int(expression.args[1]))
        if kind in _FUNCTIONS:
            return reduce(_FUNCTIONS[kind], map(self._of_expression, expression.args))
        if not expression.is_integer:
            raise _NotIntegral
        return sizes.symbol(f"({expression})")

    def of(self, size: Any) -> Size:
        if not isinstance(size, torch.SymInt):
            return int(size)
        expression = size.node.expr
        if expression not in self._translated:
            try:
                self._translated[expression] = self._of_expression(expression)
            except _NotIntegral:
                self._translated[expression] = sizes.symbol(f"({expression})")
        translated = self._translated[expression]
        if isinstance(translated, sizes.Expression) and translated.name and size.node.hint is not None:
            self.hints[translated.name] = size.node.hint
        return translated

    def shape(self, sizes: Any) -> Shape:
        return tuple(map(self.of, sizes))

    def opaque_symbols(self, value: Any) -> frozenset[str]:
        return sizes.symbols_of(value).difference(self.origins)


class SizeCheck:
    """Checks a call against what the segments assume of its sizes, before any of the graph runs.

    Dynamo doesn't guard all of that: a width of padding may turn negative, for one, which PyTorch takes as cropping.
    """

    def __init__(self, graph: fx.Graph, origins: dict[str, Origin], assumptions: Assumptions) -> None:
        positions = {node: position for position, node in enumerate(graph.find_nodes(op="placeholder"))}
        self._names = list(origins)
        self._places = [(positions[node], axis) for node, axis in origins.values()]
        self._assumptions = assumptions
        self._check = lru_cache(maxsize=1024)(self._failure_at)

    def failure(self, inputs: Sequence[Any]) -> str | None:
        """Return the assumption that a call's inputs break, if any."""
        return self._check(*[inputs[at] if axis is None else inputs[at].size(axis) for at, axis in self._places])

    def _failure_at(self, *values: int) -> str | None:
        try:
            self._assumptions.check(dict(zip(self._names, values, strict=True)))
        except SizeError as error:
            return f"for sparsenn's steps, {error}"
        return None
