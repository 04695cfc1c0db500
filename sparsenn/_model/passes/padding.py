"""Skips padded tokens, where `token_axes.Proof` allows it.

A packed value is one sample that holds the kept tokens of all, one after another. So the ops run on it unchanged.
Other operands that vary by token, such as rotary positions, are gathered into the same order.
"""

import dataclasses
from collections.abc import Callable
from functools import partial

from .. import tokens
from ..compose import reshape, transpose
from ..graph import Graph, Node, Output, Role, Source
from ..ops import Attention, Expand, Gather, Opaque, Reshape
from ..ops.common import replaced
from ..sizes import Shape, Size, symbol
from ..types import INT64, Array
from .rewriting import with_operands, without_unused
from .token_axes import Proof, TokenAxes, Unproven, operand_axes

__all__ = ["Unproven", "skip_padding"]

_KEPT = symbol("kept tokens")


def skip_padding(graph: Graph, threshold: float) -> Graph:
    """A token is padding if every query's mask excludes it, or gives it a score of at most `threshold`."""
    proof = Proof(graph)
    result = graph.emptied()
    new = {node: result.insert(node) for node in proof.before_masks}
    packer = _Packer(result, proof, _add_kept_tokens(result, proof, threshold))
    for node in graph.nodes:
        if node in proof.axes:
            new[node] = packer.packed_node(node, new)
        elif isinstance(node.op, Output) or node in proof.picks:
            (x,) = node.operands
            whole = packer.unpacked(new[x], proof.axes[x], x.shape) if x in proof.axes else new[x]
            new[node] = result.insert(with_operands(node, {x: whole}))
        else:
            new[node] = result.insert(with_operands(node, new))
    result.outputs = [new[output] for output in graph.outputs]
    return without_unused(result)


def _add_kept_tokens(graph: Graph, proof: Proof, threshold: float) -> Node:
    masks: dict[tuple[tuple[Node, ...], tuple[Node, ...]], None] = {}
    for layer in proof.layers:
        assert isinstance(layer.op, Attention)
        allowed = (layer.named["allowed"],) if "allowed" in layer.named and layer.op.fill <= threshold else ()
        added = ("addend",) if "allowed" in layer.named and not allowed else ("bias", "addend")
        masks[allowed, tuple([layer.named[name] for name in added if name in layer.named])] = None
    operands = list(dict.fromkeys([node for mask in masks for part in mask for node in part]))
    layout = [[[operands.index(node) for node in part] for part in mask] for mask in masks]
    picks = [size for node in proof.picks for size in dataclasses.astuple(node.op)[1:]]  # start, length and step
    find = partial(_kept_tokens, layout, len(operands), threshold)
    return graph.add(Opaque(find, INT64, (_KEPT,), (proof.samples, proof.length, *picks), path=None), *operands)


def _kept_tokens(layout: list[list[list[int]]], count: int, threshold: float, *arguments: Array | int) -> Array:
    """`arguments` are `count` arrays, which `layout` sorts into masks, and then the sizes."""
    arrays: list[Array] = list(arguments[:count])  # type: ignore[arg-type]
    samples, length, *picks = map(int, arguments[count:])
    masks = [tokens.Mask(*[[arrays[at] for at in part] for part in mask]) for mask in layout]
    needed = [range(start, start + size * step, step) for start, size, step in zip(*[iter(picks)] * 3, strict=True)]
    return tokens.kept_tokens(samples, length, masks, needed, threshold)


def _packed_shape(shape: Shape, axes: TokenAxes) -> Shape:
    return replaced(replaced(shape, axes[0], 1), axes[-1], _KEPT)


class _Packer:
    def __init__(self, graph: Graph, proof: Proof, origins: Node) -> None:
        self._graph = graph
        self._proof = proof
        self._total = proof.samples * proof.length
        self._origins = origins
        self._positions = self._table(tokens.positions_of, _KEPT, proof.length)
        self._starts = self._table(tokens.starts_of, proof.samples + 1, proof.samples, proof.length)
        self._places = self._table(tokens.places_of, self._total, self._total)

    def _table(self, function: Callable[..., Array], length: Size, *sizes: Size) -> Node:
        return self._graph.add(Opaque(function, INT64, (length,), sizes, path=None), self._origins)

    def packed_node(self, node: Node, new: dict[Node, Node]) -> Node:
        graph = self._graph
        shape = _packed_shape(node.shape, self._proof.axes[node])
        op = node.op
        if isinstance(op, Attention):
            graph.source = node.source
            op = dataclasses.replace(op, padded_length=self._proof.length)
            operands = [new[x] for x in node.operands]
            return graph.add(op, *operands, **node.named, starts=self._starts, positions=self._positions)
        if isinstance(op, Reshape | Expand | Opaque):
            op = dataclasses.replace(op, shape=shape)
        by_role = {role: self._operand(node, role, x, new[x]) for role, x in node.by_role}
        graph.source = node.source
        operands = [by_role[position] for position in range(len(node.operands))]
        return graph.respell(graph.add(op, *operands, **{name: by_role[name] for name in node.named}), shape)

    def _operand(self, node: Node, role: Role, old: Node, x: Node) -> Node:
        """Return a packed node's operand, itself packed if it varies by token."""
        if old in self._proof.axes:
            return x
        graph = self._graph
        graph.source = Source(("pack",))
        axes = self._proof.axes[node]
        match operand_axes(node, axes, role, old):
            case [int(merged)]:
                return graph.add(Gather(merged), x, self._origins)
            case [None, int(token_axis)]:
                return graph.add(Gather(token_axis), x, self._positions)
            case [int(sample_axis), int(token_axis)]:
                return self._regrouped(x, (sample_axis, token_axis), self._origins, (1, _KEPT))
            case [int(), None]:
                shape = (1,) * (node.rank - x.rank) + x.shape
                by_token = graph.add(Expand(replaced(shape, axes[1], self._proof.length)), x)
                return self._regrouped(by_token, axes, self._origins, (1, _KEPT))
        return x

    def unpacked(self, x: Node, axes: TokenAxes, shape: Shape) -> Node:
        """Return a packed value with its tokens back in their places. One that was skipped gets zeros."""
        self._graph.source = Source(("unpack",))
        return self._regrouped(x, axes, self._places, tuple([shape[axis] for axis in axes]))

    def _regrouped(self, x: Node, axes: TokenAxes, rows: Node, sizes: Shape) -> Node:
        """Gather these rows along the token axes taken as one, which then get these sizes."""
        graph = self._graph
        order = [*axes, *[axis for axis in range(x.rank) if axis not in axes]]
        x = transpose(graph, x, order)
        others = x.shape[len(axes) :]
        flat = reshape(graph, x, (x.shape[0] * x.shape[1], *others)) if len(axes) == 2 else x
        picked = reshape(graph, graph.add(Gather(0, negative="zeros"), flat, rows), (*sizes, *others))
        return transpose(graph, picked, [order.index(axis) for axis in range(x.rank)])
