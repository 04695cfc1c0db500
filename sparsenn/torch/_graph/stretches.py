"""Replaces each run of steps by one call.

A call of PyTorch's ends a stretch if it needs one of its values, or is a barrier. Any other goes first. What leaves a
stretch is always a new tensor with PyTorch's strides: a view that PyTorch's calls need is taken again of that.
"""

import operator
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import fx

from .._frozen.weights import FrozenWeight
from . import steps, tokens
from .binding import Inputs
from .nodes import RESHAPES, VIEWS, example, is_step, layers_of, name_of, obstacle, shape_of
from .running import Stretch
from .sizes import Sizes


def _is_integer(node: fx.Node) -> bool:
    return bool(node.meta.get("is_size")) or type(example(node)) in (int, torch.SymInt)


def _is_view_of(node: fx.Node, members: dict[fx.Node, None], sizes: Sizes) -> bool:
    if name_of(node) not in VIEWS or node.meta.get("is_barrier") or not node.args or node.args[0] not in members:
        return False
    if node.meta.get("reads_padded"):  # and so needs its tokens back in their places
        return False
    if name_of(node) == "getitem":  # any other index, such as a list or a truth value, makes a copy
        indices = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        if not all(type(index) in (int, slice, NoneType, EllipsisType, fx.Node) for index in indices):
            return False
    has_parts = isinstance(example(node), tuple | list)
    is_plain = has_parts or (not obstacle(node) and sizes.are_known(example(node).shape))
    return is_plain and all(_is_integer(other) for other in node.all_input_nodes if other is not node.args[0])


def _is_models_own(node: fx.Node) -> bool:
    is_static = node.op == "placeholder" and all(type(size) is int for size in shape_of(node))
    return is_static and (isinstance(example(node), torch.nn.Parameter) or "_buffers_" in node.name)


def _inputs(used: list[fx.Node]) -> Inputs[fx.Node]:
    inputs = Inputs[fx.Node]([], [], [], [])
    for node in used:
        if _is_integer(node):
            inputs.integers.append(node)
        elif node.op == "placeholder" and type(example(node)) is FrozenWeight:
            inputs.weights.append(node)
        elif _is_models_own(node):
            inputs.fixed.append(node)
        else:
            inputs.varying.append(node)
    return inputs


class _Copier:
    """Builds a stretch's own graph, whose first input is the binding."""

    def __init__(self, members: dict[fx.Node, None], sizes: Sizes) -> None:
        self.graph, self.copies = fx.Graph(), dict[fx.Node, fx.Node]()
        self._members, self._sizes, self._binding = members, sizes, self.graph.placeholder("binding")

    def copy_of(self, node: fx.Node) -> fx.Node:
        if node not in self.copies:
            with self.graph.inserting_after(self._binding):
                self.copies[node] = self.graph.placeholder(f"input_{len(self.copies)}")
        return self.copies[node]

    def _step(self, step: Any, origin: fx.Node, fused: list[str], **arguments: Any) -> fx.Node:
        copied = fx.map_arg(arguments, lambda node: node if node.graph is self.graph else self.copy_of(node))
        call = self.graph.call_function(step, (self._binding,), copied)
        call.meta = {"fused": fused, "layers": layers_of(origin) if step is origin.target else []}
        return call

    def _is_packed(self, node: Any) -> bool:
        return node in self._members and "tokens" in node.meta

    def add(self, node: fx.Node) -> None:
        if is_step(node):
            arguments, kept = dict(node.kwargs), node.meta.get("tokens")
            if kept and node.target is not steps.columns:
                for name in [
                    name for name in tokens.OPERANDS if name in arguments and not self._is_packed(arguments[name])
                ]:
                    axes = (0, 3) if name == "key" and arguments.get("is_key_flipped") else tokens.OPERANDS[name]
                    arguments[name] = self._step(tokens.pack, node, ["pack"], x=arguments[name], axes=axes, tokens=kept)
                arguments["tokens"] = kept
            self.copies[node] = self._step(node.target, node, node.meta["fused"], **arguments)
        elif name_of(node) in RESHAPES:
            shape = self._sizes.nodes(example(node).shape)
            self.copies[node] = self._step(steps.reshape, node, ["reshape"], x=node.args[0], shape=shape)
        else:
            self.copies[node] = self.graph.create_node(
                node.op, node.target, *fx.map_arg((node.args, node.kwargs), self.copy_of)
            )
            self.copies[node].meta = {"fused": [], "layers": []}

    def result(self, node: fx.Node) -> tuple[fx.Node, Any]:
        value, strides = self.copies[node], fx.map_arg(self._sizes.nodes(example(node).stride()), self.copy_of)
        if self._is_packed(node):
            value = self._step(
                tokens.unpack, node, ["unpack"], x=value, axes=node.meta["token_axes"], tokens=node.meta["tokens"]
            )
        return value, strides


def _replace(members: dict[fx.Node, None], before: fx.Node, sizes: Sizes) -> None:
    graph, inside, outside = before.graph, set[fx.Node](), set[fx.Node]()
    for node in reversed(members):
        if any(user not in members or (user in outside and not is_step(user)) for user in node.users):
            outside.add(node)
        if is_step(node) or any(user in inside for user in node.users):
            inside.add(node)
    results, copier = [node for node in members if node in outside and is_step(node)], _Copier(members, sizes)
    for node in members:
        if node in inside:
            copier.add(node)
    own, copies = copier.graph, copier.copies
    own.output([copier.result(node) for node in results])

    inputs = _inputs([node for node in copies if node not in members])
    expected = [(shape_of(node), example(node).dtype) for node in inputs.fixed]
    stretch = Stretch(own, Inputs(*[[copies[node] for node in kind] for kind in inputs]), expected)
    with graph.inserting_before(before):
        call = graph.call_function(stretch.run, tuple(node for kind in inputs for node in kind))
        call.meta["is_stretch"] = True
        after = {node: graph.call_function(operator.getitem, (call, at)) for at, node in enumerate(results)}
        for node in (node for node in members if node in outside and not is_step(node)):
            after[node] = graph.node_copy(node, lambda used: after.get(used, used))
    for node, replacement in after.items():
        replacement.meta = {"example_value": example(node), "is_barrier": False}
        node.replace_all_uses_with(replacement)
    for node in reversed(members):
        graph.erase_node(node)


def gather(graph: fx.Graph, sizes: Sizes) -> None:
    members: dict[fx.Node, None] = {}  # in order
    for node in list(graph.nodes):
        if is_step(node) or _is_view_of(node, members, sizes):
            members[node] = None
        elif members and (node.meta.get("is_barrier") or any(used in members for used in node.all_input_nodes)):
            _replace(members, node, sizes)
            members = {}
