"""Writes the graph that runs: each run of taken nodes becomes one call, and the rest stay as Dynamo wrote them.

A node of PyTorch's ends a segment only if it needs one of its values, or is a barrier. Any other goes first. What
leaves a segment is always a new tensor with PyTorch's strides, and a view that PyTorch needs is taken again of that.
So values alias each other just as they do in the stock model.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ..._model.ops import Attention, Softmax
from ..._model.sizes import Expression, Shape, evaluate, symbols_of
from .aten import example, is_parameter, is_size_arithmetic, reads_sizes, tensors_in
from .choice import Choice
from .segment import Segment
from .tracing import Left
from .translation import Translation


class Cutter:
    def __init__(self, captured: fx.Graph, choice: Choice) -> None:
        self.graph = fx.Graph()
        self.left: dict[fx.Node, Left] = {}  # what `trace` says of the new graph's nodes
        self.has_attention = False
        self._choice = choice
        self._sizes = choice.context.sizes
        self._written: dict[fx.Node, fx.Node] = {}  # from the captured graph's nodes to the new one's
        self._pending: dict[fx.Node, None] = {}  # the next segment's nodes, in order
        self._views: list[fx.Node] = []  # the lazy ones since the last barrier
        self._visited: set[fx.Node] = set()
        for node in captured.find_nodes(op="placeholder"):
            self._write(node)
        for node in captured.nodes:
            if node in choice.taken:
                self._pending[node] = None
            elif node in choice.lazy and node not in choice.constants and not is_size_arithmetic(node):
                self._views.append(node)
            elif node not in choice.lazy and node.op != "placeholder":
                if choice.is_barrier(node):
                    self._catch_up()
                self._write(node)
            self._visited.add(node)

    def _catch_up(self) -> None:
        """Compute all that comes before a barrier. A lazy `reshape` may be a copy, so that can't wait either."""
        self._end_segment()
        for view in self._views:
            if not self._visited.issuperset(view.users):
                self._value_of(view)
        self._views.clear()

    def _value_of(self, node: fx.Node) -> fx.Node:
        """Return a node of the new graph, after whatever that needs."""
        if node in self._pending:
            self._end_segment()
        if node not in self._written:
            formula = self._size_formula(node)
            if formula is not None and node.args[0] not in self._written:
                self._written[node] = self._compute_sizes(formula, is_shape=isinstance(example(node), torch.Size))
            else:
                self._write(node)
        return self._written[node]

    def _write(self, node: fx.Node) -> None:
        self._written[node] = copy = self.graph.node_copy(node, self._value_of)
        is_view = node in self._choice.effects.views and node not in self._choice.effects.writes
        if node.op.startswith("call") and tensors_in(example(node)) and not is_view:
            self.left[copy] = Left.of(node, self._choice.reason_for(node))

    def _size_formula(self, node: fx.Node) -> Shape | None:
        """Return the sizes that a node reads off a tensor, if they can be found without that tensor."""
        if not reads_sizes(node):
            return None
        value = example(node)
        sizes = self._sizes.shape(value if isinstance(value, torch.Size) else [value])
        return None if self._sizes.opaque_symbols(sizes) else sizes

    def _symbol(self, name: str) -> fx.Node:
        node, axis = self._sizes.origins[name]
        value = self._written[node]
        return value if axis is None else self.graph.call_method("size", (value, axis))

    def _compute_sizes(self, sizes: Shape, *, is_shape: bool) -> fx.Node:
        names = sorted(symbols_of(sizes))

        def compute_sizes(*values: int) -> Any:
            bindings = dict(zip(names, values, strict=True))
            numbers = [evaluate(size, bindings) for size in sizes]
            return torch.Size(numbers) if is_shape else numbers[0]

        return self.graph.call_function(compute_sizes, tuple(map(self._symbol, names)))

    def _outside_readers(self, node: fx.Node, members: dict[fx.Node, None]) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Yield each node outside a segment that needs this value, after the value or view of it that it reads."""
        for user in node.users:
            if user in self._choice.lazy and not is_size_arithmetic(user):
                yield from self._outside_readers(user, members)
            elif user not in members and self._size_formula(user) is None:
                yield node, user

    def _end_segment(self) -> None:
        members = self._pending
        self._pending = {}
        readers = {node: list(self._outside_readers(node, members)) for node in members}
        returned = [node for node in members if readers[node]]
        if not returned:
            return

        def is_inside(node: fx.Node) -> bool:
            is_unmade_view = node in self._choice.lazy and node not in self._written
            return node in members or node in self._choice.constants or is_unmade_view

        translation = Translation(self._choice.context, is_inside)
        for node in members:  # in order, which keeps the recursion shallow
            translation.values_of(node)
        for node in returned:
            is_read_on = any(read is node and user.op != "output" for read, user in readers[node])
            translation.add_outputs(node, is_read_on=is_read_on)
        has_attention = any(isinstance(node.op, Attention | Softmax) for node in translation.graph.nodes)
        skips_padding = has_attention and self._choice.context.skips_padding
        self.has_attention |= has_attention
        if skips_padding:  # the proof must see the views that PyTorch will take of the results, too
            for node in returned:
                for view, user in readers[node]:
                    if view is not node:
                        translation.add_outputs(view, is_read_on=user.op != "output", is_returned=False)
        self._call_segment(translation, returned, skips_padding=skips_padding)

    def _call_segment(self, translation: Translation, returned: list[fx.Node], *, skips_padding: bool) -> None:
        graph = translation.graph
        parameters = [each for each in zip(graph.inputs, translation.inputs, strict=True) if is_parameter(each[1][0])]
        varying = [each for each in zip(graph.inputs, translation.inputs, strict=True) if each not in parameters]
        graph.inputs = [value for value, _ in (*varying, *parameters)]
        tensors = [self._tensor_of(*origin) for _, origin in (*varying, *parameters)]

        used = frozenset().union(*[symbols_of(node.shape) | node.op.symbols for node in graph.nodes])
        readable = {size.name for node in graph.inputs for size in node.shape if isinstance(size, Expression)}
        symbols = sorted(used.difference(readable))
        types = [*self._choice.context.halves, torch.float32]
        segment = Segment(
            graph,
            symbols=symbols,
            weights=[node.name for node in translation.weights],
            parameter_count=len(parameters),
            padding_threshold=max([torch.finfo(dtype).min for dtype in types]) if skips_padding else None,
        )
        weights = [self._written[node] for node in translation.weights]
        call = self.graph.call_function(segment.run, (*map(self._symbol, symbols), *weights, *tensors))

        results = (self.graph.call_function(operator.getitem, (call, number)) for number in range(len(graph.outputs)))
        for node in returned:
            if isinstance(example(node), Tensor):
                self._written[node] = next(results)
            else:
                items = [next(results) if isinstance(item, Tensor) else item for item in example(node)]
                self._written[node] = self.graph.call_function(tuple, (items,))

    def _tensor_of(self, node: fx.Node, number: int) -> fx.Node:
        value = self._value_of(node)
        if isinstance(example(node), Tensor):
            return value
        return self.graph.call_function(operator.getitem, (self.graph.call_function(tensors_in, (value,)), number))
