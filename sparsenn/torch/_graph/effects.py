"""Finds which values share memory, and which writes could be seen.

The runtime's graph has no writes. A call that works in place, such as `relu_`, can join it only if nothing reads the
old values again, through any view. Every other write is PyTorch's, and nothing is moved across it.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from .._frozen.weights import FrozenWeight
from .aten import NodeCalls, example, is_size_arithmetic, tensors_in


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def _has_weight(bases: set[fx.Node]) -> bool:
    return any(isinstance(example(base), FrozenWeight) for base in bases)


class Effects:
    """The aliases and writes of a captured graph. It also makes later readers of an in-place call read its result."""

    def __init__(self, graph: fx.Graph, calls: dict[fx.Node, NodeCalls]) -> None:
        self.views: set[fx.Node] = set()  # whose value may share an operand's memory
        self.writes: set[fx.Node] = set()
        self.unseen_writes: set[fx.Node] = set()  # which might as well make a new tensor
        self.exposes_weights = False  # whether a view of a weight is written to, or leaves the graph
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._bases: dict[fx.Node, set[fx.Node]] = {}  # the nodes that made the memory that a value may lie in
        self._aliases: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # the inverse
        self._private: set[fx.Node] = set()  # bases whose memory only this graph's nodes can reach
        self._changed: set[fx.Node] = set()  # bases whose memory is written to
        self._written: dict[fx.Node, set[fx.Node]] = {}  # the bases that a node may write to, where that can be seen
        for node in graph.nodes:
            if node in calls:
                self._bases[node] = self._bases_of_known(node, calls[node])
            elif is_size_arithmetic(node):
                self._bases[node] = set()
            else:
                self._bases[node] = self._bases_of_unknown(node)
            for base in self._bases[node]:
                self._aliases[base].append(node)

    def is_ever_written(self, node: fx.Node) -> bool:
        return not self._changed.isdisjoint(self._bases[node])

    def changed_by(self, node: fx.Node) -> list[fx.Node]:
        """Return the values that may be different after this node has run."""
        return [alias for base in self._written.get(node, ()) for alias in self._aliases[base]]

    def _bases_of_unknown(self, node: fx.Node) -> set[fx.Node]:
        """Return the bases of a node whose calls aren't known. It may write to its operands, return or keep them."""
        reached = set().union(*[self._bases[operand] for operand in node.all_input_nodes])
        views = [operand for operand in node.all_input_nodes if operand in self.views]
        self.exposes_weights |= any(_has_weight(self._bases[view]) for view in views)
        if node.op != "output":
            self._written[node] = reached
            self._private -= reached
            self._changed |= reached
        return reached | {node}

    def _bases_of_known(self, node: fx.Node, found: NodeCalls) -> set[fx.Node]:
        """Return the bases of a node whose calls are known, and record its writes."""
        bases: dict[int, set[fx.Node]] = defaultdict(set)  # by the identity of a fake tensor
        for operand in node.all_input_nodes:
            for tensor in tensors_in(example(operand)):
                bases[id(tensor)] |= self._bases[operand]
        written: set[fx.Node] = set()
        for call in found.calls:
            for tensor in call.written:
                written |= bases[id(tensor)]
            for result in tensors_in(call.result):
                shared = [x for x in call.operands if _storage(x) == _storage(result)]
                if call.may_return_a_view:
                    shared += tensors_in(call.first)
                bases[id(result)] |= set().union(*[bases[id(x)] for x in shared])
        results = tensors_in(found.result)
        if any(id(result) not in bases for result in results):
            return self._bases_of_unknown(node)

        if written:
            self.writes.add(node)
            self._changed |= written
            if self._redirect_later_readers(node, found, written) and not self._is_read_later(node, written):
                self.unseen_writes.add(node)
                self._private.add(node)
                return {node}
            self._written[node] = written
            self.exposes_weights |= _has_weight(written)
        shared_bases = set().union(*[bases[id(result)] for result in results])
        if shared_bases:
            self.views.add(node)
        elif all(call.op.namespace == "aten" for call in found.calls):
            self._private.add(node)
        return shared_bases or {node}

    def _redirect_later_readers(self, node: fx.Node, found: NodeCalls, written: set[fx.Node]) -> bool:
        """If a call returns the private tensor that it writes, make later readers read the call. Return if so."""
        target = node.args[0] if node.args else None
        if len(found.calls) != 1 or not isinstance(target, fx.Node) or found.result is not example(target):
            return False
        overlaps = any(written & self._bases[other] for other in node.all_input_nodes if other is not target)
        if overlaps or not written <= self._private:  # PyTorch refuses some overlaps
            return False
        target.replace_all_uses_with(node, lambda user: self._positions[user] > self._positions[node])
        return True

    def _is_read_later(self, node: fx.Node, written: set[fx.Node]) -> bool:
        """Return whether any earlier alias of the written memory is read after this node."""
        readers = [user for base in written for alias in self._aliases[base] for user in alias.users]
        return any(self._positions[each] > self._positions[node] and not is_size_arithmetic(each) for each in readers)
