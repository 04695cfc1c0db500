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


class Effects:
    def __init__(self, graph: fx.Graph, calls: dict[fx.Node, NodeCalls]) -> None:
        self.views: set[fx.Node] = set()  # whose value may share an operand's memory
        self.writes: set[fx.Node] = set()
        self.unseen_writes: set[fx.Node] = set()  # which might as well make a new tensor
        self.writes_to_weights = False
        self._positions = {node: position for position, node in enumerate(graph.nodes)}
        self._owners: dict[fx.Node, set[fx.Node]] = {}  # the nodes that made the memory that a value may lie in
        self._sharers: dict[fx.Node, list[fx.Node]] = defaultdict(list)  # the inverse
        self._private: set[fx.Node] = set()  # owners whose memory only this graph's nodes can reach
        self._changed: set[fx.Node] = set()  # owners whose memory is written to
        for node in graph.nodes:
            if node in calls:
                self._owners[node] = self._follow(node, calls[node])
            elif is_size_arithmetic(node):
                self._owners[node] = set()
            else:
                self._owners[node] = self._follow_unknown(node)
            for owner in self._owners[node]:
                self._sharers[owner].append(node)

    def is_ever_written(self, node: fx.Node) -> bool:
        return not self._changed.isdisjoint(self._owners[node])

    def _follow_unknown(self, node: fx.Node) -> set[fx.Node]:
        """It may write to its operands, return them or keep them."""
        reached = set().union(*[self._owners[operand] for operand in node.all_input_nodes])
        if node.op != "output":
            self._private -= reached
            self._changed |= reached
        return reached | {node}

    def _follow(self, node: fx.Node, found: NodeCalls) -> set[fx.Node]:
        owners: dict[int, set[fx.Node]] = defaultdict(set)  # by the identity of a fake tensor
        for operand in node.all_input_nodes:
            for tensor in tensors_in(example(operand)):
                owners[id(tensor)] |= self._owners[operand]
        written: set[fx.Node] = set()
        for call in found.calls:
            for tensor in call.written:
                written |= owners[id(tensor)]
            for result in tensors_in(call.result):
                shared = [x for x in call.operands if _storage(x) == _storage(result)]
                if call.may_return_a_view:
                    shared += tensors_in(call.first)
                owners[id(result)] |= set().union(*[owners[id(x)] for x in shared])
        results = tensors_in(found.result)
        if any(id(result) not in owners for result in results):
            return self._follow_unknown(node)

        if written:
            self.writes.add(node)
            if self._is_unseen(node, found, written):
                self.unseen_writes.add(node)
                self._private.add(node)
                return {node}
            self._changed |= written
            self.writes_to_weights |= any(isinstance(example(owner), FrozenWeight) for owner in written)
        shared_owners = set().union(*[owners[id(result)] for result in results])
        if shared_owners:
            self.views.add(node)
        elif all(call.op.namespace == "aten" for call in found.calls):
            self._private.add(node)
        return shared_owners or {node}

    def _is_unseen(self, node: fx.Node, found: NodeCalls, written: set[fx.Node]) -> bool:
        target = node.args[0] if node.args else None
        if len(found.calls) != 1 or not isinstance(target, fx.Node) or found.result is not example(target):
            return False
        if not written <= self._private:
            return False
        # The call returns its target, so whoever reads that later may as well read the call's result.
        position = self._positions[node]
        target.replace_all_uses_with(node, lambda user: self._positions[user] > position)
        readers = [user for owner in written for sharer in self._sharers[owner] for user in sharer.users]
        return all(self._positions[reader] <= position or is_size_arithmetic(reader) for reader in readers)
