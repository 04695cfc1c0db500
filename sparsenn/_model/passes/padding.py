"""Skips padded tokens, where `token_axes.Proof` allows it.

A packed value is one sample that holds the kept tokens of all, one after another. So the ops run on it unchanged.
Other operands that vary by token, such as rotary positions, are gathered into the same order.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .. import tokens
from ..compose import reshape, transpose
from ..graph import Graph, Node, Output, Role, Source
from ..ops import Attention, Expand, Gather, Opaque, Reshape, Slice
from ..ops.common import replaced
from ..sizes import Shape, Size, symbol
from ..types import INT64, Array
from .rewriting import with_operands, without_unused
from .token_axes import Proof, TokenAxes, Unproven, operand_axes

__all__ = ["Unproven", "skip_padding"]

_KEPT = symbol("kept tokens")


def skip_padding(graph: Graph, threshold: float) -> Graph:
    """Return a graph that doesn't compute the padded tokens. Raises `Unproven`.

    A token is padding if every query's mask excludes it, or gives it a score of at most `threshold`.
    """
    proof = Proof(graph)
    result = graph.emptied()
    new = {node: result.insert(node) for node in proof.before_masks}  # the masks are needed first, unchanged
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


class _MaskOperands(NamedTuple):
    """The operands of one attention that may exclude a key."""

    allowed: tuple[Node, ...]
    addends: tuple[Node, ...]


def _mask_operands(attention: Node, threshold: float) -> _MaskOperands:
    """Sort the masks of `where(allowed, bias, fill) + addend` by how they exclude."""
    assert isinstance(attention.op, Attention)

    def given(*names: str) -> tuple[Node, ...]:
        return tuple([attention.named[name] for name in names if name in attention.named])

    if "allowed" in attention.named and attention.op.fill > threshold:
        # Then `allowed` excludes nothing, and where it is False, the fill replaces a bias that would have.
        return _MaskOperands(allowed=(), addends=given("addend"))
    return _MaskOperands(allowed=given("allowed"), addends=given("bias", "addend"))


def _add_kept_tokens(graph: Graph, proof: Proof, threshold: float) -> Node:
    """Add the NumPy call that finds, from the masks' values, the flat numbers of the tokens to compute."""
    masks = list(dict.fromkeys([_mask_operands(layer, threshold) for layer in proof.layers]))
    operands = list(dict.fromkeys([node for mask in masks for node in (*mask.allowed, *mask.addends)]))
    # The call refers to the masks by their places among its operands, since later passes replace the nodes.
    places = [_MaskPlaces(*[tuple(map(operands.index, nodes)) for nodes in mask]) for mask in masks]
    sizes = [proof.samples, proof.length]
    for node in proof.picks:
        assert isinstance(node.op, Slice)
        sizes += [node.op.start, node.op.length, node.op.step]
    find = partial(_kept_tokens, places, len(operands), threshold)
    return graph.add(Opaque(find, INT64, (_KEPT,), tuple(sizes), path=None), *operands)


class _MaskPlaces(NamedTuple):
    allowed: tuple[int, ...]
    addends: tuple[int, ...]


def _kept_tokens(places: list[_MaskPlaces], operand_count: int, threshold: float, *arguments: Any) -> Array:
    """Call `tokens.kept_tokens`. `arguments` are the operands' arrays, and then the sizes."""
    arrays = arguments[:operand_count]
    samples, length, *slices = arguments[operand_count:]
    masks = [tokens.Mask([arrays[at] for at in mask.allowed], [arrays[at] for at in mask.addends]) for mask in places]
    needed = []
    for at in range(0, len(slices), 3):
        start, count, step = slices[at : at + 3]
        needed.append(range(start, start + count * step, step))
    return tokens.kept_tokens(samples, length, masks, needed, threshold)


def _packed_shape(shape: Shape, axes: TokenAxes) -> Shape:
    return replaced(replaced(shape, axes[0], 1), axes[-1], _KEPT)


class _Packer:
    """Adds the packed version of each node, and the gathers into and out of the packed order."""

    def __init__(self, graph: Graph, proof: Proof, origins: Node) -> None:
        self._graph = graph
        self._proof = proof
        total = proof.samples * proof.length
        # (kept,): each kept token's flat number in the padded batch, and its position within its sample
        self._origins = origins
        self._positions = self._table(tokens.positions_of, _KEPT, proof.length)
        # (samples + 1,): the cumulative lengths of the packed samples
        self._starts = self._table(tokens.starts_of, proof.samples + 1, proof.samples, proof.length)
        # (total,): each token's place among the kept ones, or -1
        self._places = self._table(tokens.places_of, total, total)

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
            case [int(merged)]:  # samples and tokens share one axis
                return graph.add(Gather(merged), x, self._origins)
            case [None, int(token_axis)]:  # it varies by position only, as rotary tables do
                return graph.add(Gather(token_axis), x, self._positions)
            case [int(sample_axis), int(token_axis)]:  # it varies by both
                return self._gather_tokens(x, (sample_axis, token_axis), self._origins, (1, _KEPT))
            case [int(), None]:  # it varies by sample only
                shape = (1,) * (node.rank - x.rank) + x.shape
                by_token = graph.add(Expand(replaced(shape, axes[1], self._proof.length)), x)
                return self._gather_tokens(by_token, axes, self._origins, (1, _KEPT))
        return x

    def unpacked(self, x: Node, axes: TokenAxes, shape: Shape) -> Node:
        """Return a packed value with its tokens back in their places. One that was skipped gets zeros."""
        self._graph.source = Source(("unpack",))
        return self._gather_tokens(x, axes, self._places, tuple([shape[axis] for axis in axes]))

    def _gather_tokens(self, x: Node, axes: TokenAxes, rows: Node, sizes: Shape) -> Node:
        """Merge the sample and token axes, gather `rows` along them, and split them again into `sizes`."""
        graph = self._graph
        order = [*axes, *[axis for axis in range(x.rank) if axis not in axes]]
        x = transpose(graph, x, order)
        others = x.shape[len(axes) :]
        flat = reshape(graph, x, (x.shape[0] * x.shape[1], *others)) if len(axes) == 2 else x
        picked = reshape(graph, graph.add(Gather(0, negative="zeros"), flat, rows), (*sizes, *others))
        return transpose(graph, picked, [order.index(axis) for axis in range(x.rank)])
