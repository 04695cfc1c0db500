"""Computes every symbolic size from the graph's inputs, so that asking for a value's size is no use of that value."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, fx

from .nodes import erase_unused, example, name_of


def _formula(expression: Any, symbols: list[Any]) -> Callable[..., int]:
    @lru_cache(maxsize=256)
    def size(*values: int) -> int:
        return int(expression.subs(dict(zip(symbols, values, strict=True))))

    return lambda *values: size(*values)


class Sizes:
    def __init__(self, graph: fx.Graph) -> None:
        nodes = list(graph.nodes)
        inputs, self._graph = [node for node in nodes if node.op == "placeholder"], graph
        self._start = next(node for node in nodes if node.op != "placeholder").prev
        self._nodes: dict[Any, fx.Node] = {}  # by expression
        self._axes: dict[Any, tuple[fx.Node, int]] = {}  # where a symbol can be read
        for node in inputs:
            if isinstance(value := example(node), torch.SymInt):
                self._nodes[value.node.expr] = node
            elif isinstance(value, Tensor) and not value.is_nested:
                shape: Iterable[Any] = value.shape
                self._axes |= {size.node.expr: (node, axis) for axis, size in enumerate(shape) if type(size) is not int}
        for node in nodes:
            is_size = isinstance(example(node), torch.SymInt) and name_of(node) and self.are_known([example(node)])
            if is_size and node.users:
                for user in list(node.users):
                    size = self.node(example(node))
                    user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: size if x is node else x)  # noqa: B023
            if is_size or (name_of(node) == "size" and not node.users):
                erase_unused(node)

    def drop_unused(self) -> None:
        for node in reversed(self._nodes.values()):
            if node.op != "placeholder" and not node.users:
                self._graph.erase_node(node)

    def are_known(self, sizes: Iterable[Any]) -> bool:
        symbols = [symbol for size in sizes if type(size) is not int for symbol in size.node.expr.free_symbols]
        return all(symbol in self._nodes or symbol in self._axes for symbol in symbols)

    def node(self, size: Any) -> Any:
        """An integer, or the node that computes it."""
        return size if type(size) is int else self._of_expression(size.node.expr)

    def nodes(self, sizes: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(map(self.node, sizes))

    def _of_expression(self, expression: Any) -> Any:
        if not expression.free_symbols:
            return int(expression)
        if expression not in self._nodes:
            symbols = sorted(expression.free_symbols, key=str)
            if expression in self._axes:
                function, arguments = Tensor.size, self._axes[expression]
            else:
                function, arguments = _formula(expression, symbols), tuple(map(self._of_expression, symbols))  # type: ignore[assignment]
            with self._graph.inserting_after(self._start):
                self._nodes[expression] = self._start = self._graph.call_function(function, arguments)
            self._start.meta["is_size"] = True
        return self._nodes[expression]
