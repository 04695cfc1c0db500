"""Writes the graph that runs: each run of taken nodes becomes one call, and the rest stay as Dynamo wrote them.

A node of PyTorch's ends a segment only if it needs one of its values, or is a barrier. Any other is moved ahead of the
pending segment. What leaves a segment is always a new tensor with PyTorch's strides, and a view that PyTorch needs is
taken again of that. So values alias each other just as they do in the stock model.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from ..._model.assumptions import Assumptions
from ..._model.ops import Attention, Softmax
from ..._model.sizes import Shape, evaluate, symbols_of
from .aten import example, is_parameter, is_size_arithmetic, reads_sizes, tensors_in
from .partition import Partition
from .reporting import EagerCall
from .segment import Segment
from .sizes import unbound_symbols
from .translation import Input, Translation


class Cutter:
    """Walks the captured graph once, and emits the new one as `graph`."""

    def __init__(self, captured: fx.Graph, partition: Partition) -> None:
        self.graph = fx.Graph()
        self.left: dict[fx.Node, EagerCall] = {}  # what `trace` says of the new graph's nodes
        self.has_attention = False
        self.assumptions = Assumptions()  # of all the segments
        self._partition = partition
        self._sizes = partition.context.sizes
        self._emitted: dict[fx.Node, fx.Node] = {}  # from the captured graph's nodes to the new one's
        self._pending: dict[fx.Node, None] = {}  # the next segment's nodes, in order
        self._views: list[fx.Node] = []  # the lazy ones since the last barrier
        self._visited: set[fx.Node] = set()
        for node in captured.find_nodes(op="placeholder"):
            self._emit(node)
        for node in captured.nodes:
            if node in partition.taken:
                self._pending[node] = None
            elif node in partition.lazy and node not in partition.constants and not is_size_arithmetic(node):
                self._views.append(node)
            elif node not in partition.lazy and node.op != "placeholder":
                if partition.is_barrier(node):
                    self._flush()
                self._emit(node)
            self._visited.add(node)

    def _flush(self) -> None:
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
        if node not in self._emitted:
            formula = self._size_formula(node)
            if formula is not None and node.args[0] not in self._emitted:
                self._emitted[node] = self._compute_sizes(formula, is_shape=isinstance(example(node), torch.Size))
            else:
                self._emit(node)
        return self._emitted[node]

    def _emit(self, node: fx.Node) -> None:
        self._emitted[node] = copy = self.graph.node_copy(node, self._value_of)
        is_view = node in self._partition.effects.views and node not in self._partition.effects.writes
        if node.op.startswith("call") and tensors_in(example(node)) and not is_view:
            self.left[copy] = EagerCall.of(node, self._partition.reason_for(node))

    def _size_formula(self, node: fx.Node) -> Shape | None:
        """Return the sizes that a node reads off a tensor, if they can be found without that tensor."""
        if not reads_sizes(node):
            return None
        value = example(node)
        sizes = self._sizes.shape(value if isinstance(value, torch.Size) else [value])
        return None if self._sizes.opaque_symbols(sizes) else sizes

    def _symbol(self, name: str) -> fx.Node:
        node, axis = self._sizes.origins[name]
        value = self._emitted[node]
        return value if axis is None else self.graph.call_method("size", (value, axis))

    def _compute_sizes(self, sizes: Shape, *, is_shape: bool) -> fx.Node:
        names = sorted(symbols_of(sizes))

        def compute_sizes(*values: int) -> Any:
            bindings = dict(zip(names, values, strict=True))
            numbers = [evaluate(size, bindings) for size in sizes]
            return torch.Size(numbers) if is_shape else numbers[0]

        return self.graph.call_function(compute_sizes, tuple(map(self._symbol, names)))

    def _outside_readers(self, node: fx.Node, members: dict[fx.Node, None]) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Yield `(value or view, reader)` for each node outside a segment that reads this value or a view of it."""
        for user in node.users:
            if user in self._partition.lazy and not is_size_arithmetic(user):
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
            is_unmade_view = node in self._partition.lazy and node not in self._emitted
            return node in members or node in self._partition.constants or is_unmade_view

        translation = Translation(self._partition.context, is_inside)
        for node in members:  # in order, which keeps the recursion shallow
            translation.values_of(node)
        for node in returned:
            is_read_on = any(read is node and user.op != "output" for read, user in readers[node])
            translation.add_outputs(node, is_read_on=is_read_on)
        has_attention = any(isinstance(node.op, Attention | Softmax) for node in translation.graph.nodes)
        skips_padding = has_attention and self._partition.context.skips_padding
        self.has_attention |= has_attention
        if skips_padding:  # the proof must see the views that PyTorch will take of the results, too
            for node in returned:
                for view, user in readers[node]:
                    if view is not node:
                        translation.add_outputs(view, is_read_on=user.op != "output", is_returned=False)
        self._call_segment(translation, returned, skips_padding=skips_padding)

    def _call_segment(self, translation: Translation, returned: list[fx.Node], *, skips_padding: bool) -> None:
        graph = translation.graph
        self.assumptions.update(graph.assumptions)
        parameters = [each for each in translation.inputs if is_parameter(each.source)]
        varying = [each for each in translation.inputs if not is_parameter(each.source)]
        graph.inputs = [each.value for each in varying + parameters]
        symbols = sorted(unbound_symbols(graph))
        # A mask marks padding with its own type's lowest value, so the highest of those is the threshold.
        types = [*self._partition.context.halves, torch.float32]
        segment = Segment(
            graph,
            symbols=symbols,
            weights=[node.name for node in translation.weights],
            padding_threshold=max([torch.finfo(dtype).min for dtype in types]) if skips_padding else None,
        )
        arguments = (
            tuple([self._symbol(name) for name in symbols]),
            tuple([self._emitted[node] for node in translation.weights]),
            tuple([self._tensor_of(each) for each in varying]),
            tuple([self._tensor_of(each) for each in parameters]),
        )
        call = self.graph.call_function(segment.run, arguments)

        results = (self.graph.call_function(operator.getitem, (call, number)) for number in range(len(graph.outputs)))
        for node in returned:
            if isinstance(example(node), Tensor):
                self._emitted[node] = next(results)
            else:
                items = [next(results) if isinstance(item, Tensor) else item for item in example(node)]
                self._emitted[node] = self.graph.call_function(tuple, (items,))

    def _tensor_of(self, wanted: Input) -> fx.Node:
        value = self._value_of(wanted.source)
        if isinstance(example(wanted.source), Tensor):
            return value
        tensors = self.graph.call_function(tensors_in, (value,))
        return self.graph.call_function(operator.getitem, (tensors, wanted.number))
