"""Proves which values may leave out a batch's padded tokens.

From the projections of each masked self-attention on, it follows every value that would then be wrong at those
tokens, and the axes that number its samples and its tokens. Each use of such a value must keep the tokens apart, or
mask them as keys, or pick positions that are then always computed. One use of any other kind, and nothing is skipped.
"""

from ..graph import Graph, Node, Output, Role
from ..ops import Attention, Linear, Opaque, Reshape, Slice
from ..ops.attention import MASKS
from ..ops.elementwise import Pointwise
from ..sizes import product
from .rewriting import ancestors

TokenAxes = tuple[int, ...]  # the samples' axis and the tokens'; or one axis, along which the two are merged
_OF_HEADS = (0, 2)  # in (samples, heads, tokens, width)


class Unproven(Exception):
    """Says why no padding can be skipped."""


def masks_of(attention: Node) -> list[Node]:
    return [attention.named[name] for name in MASKS if name in attention.named]


def _projections(operand: Node) -> set[Node]:
    """Return the nearest linear layers that an attention's operand comes from."""
    found = set()
    seen = {operand}
    pending = [operand]
    while pending:
        node = pending.pop()
        if isinstance(node.op, Linear):
            found.add(node)
            earlier = {node.named["residual"]} if "residual" in node.named else set()
        else:
            earlier = set() if isinstance(node.op, Attention) else set(node.operands)
        pending += earlier - seen
        seen |= earlier
    return found


def _shared_projections(attention: Node) -> set[Node]:
    """Return the layers that make its query, its key and its value from one input. Only self-attention has any."""
    layers = [_projections(operand) for operand in attention.operands]
    shared = set.intersection(*[{layer.operands[0] for layer in each} for each in layers])
    return {layer for each in layers for layer in each if layer.operands[0] in shared}


class Proof:
    """Finds the values that can be packed, and their token axes. Raises `Unproven`."""

    def __init__(self, graph: Graph) -> None:
        projections = {node: _shared_projections(node) for node in graph.nodes if self._is_candidate(node)}
        layers = [node for node, found in projections.items() if found]
        if not layers:
            raise Unproven("no masked attention reads its query, its key and its value from one input")
        self.samples = layers[0].shape[0]
        self.length = layers[0].shape[2]
        # The attentions that will skip padding, and their projections, where packing starts.
        self.layers = [node for node in layers if (node.shape[0], node.shape[2]) == (self.samples, self.length)]
        self.seeds = {seed for node in self.layers for seed in projections[node]}
        self.picks: list[Node] = []  # slices along the tokens, whose positions must be computed
        self.axes: dict[Node, TokenAxes] = {}
        self.before_masks = ancestors(graph, [mask for node in self.layers for mask in masks_of(node)])
        if self.seeds & set(self.before_masks):
            raise Unproven("a layer's mask depends on the tokens themselves")
        for node in graph.nodes:
            if node in self.seeds or any(operand in self.axes for operand in node.inputs):
                self._follow(node)

    @staticmethod
    def _is_candidate(node: Node) -> bool:
        if not isinstance(node.op, Attention) or node.op.is_causal or not masks_of(node):
            return False
        query, key, _ = node.operands
        return query.shape[2] == key.shape[2]

    def _follow(self, node: Node) -> None:
        if isinstance(node.op, Output) and not node.op.is_read_on:
            return
        if isinstance(node.op, Slice):
            source_axes = self.axes[node.operands[0]]
            if len(source_axes) == 2 and source_axes[1] == node.op.axis:  # it picks tokens, as a pooler does
                self.picks.append(node)
                return
        axes = self._result_axes(node)
        if axes is None:
            name = "a later call" if isinstance(node.op, Output) else next(iter(node.source.calls), node.op)
            raise Unproven(f"a padded token may reach another's output through {name}")
        self.axes[node] = axes

    def _result_axes(self, node: Node) -> TokenAxes | None:
        if isinstance(node.op, Attention):
            is_masked = node in self.layers and all(self.axes.get(x) == _OF_HEADS for x in node.operands)
            return _OF_HEADS if is_masked else None
        packed = [(role, operand) for role, operand in node.by_role if operand in self.axes]
        if packed:
            candidates = {self._carried_axes(node, role, operand) for role, operand in packed}
        else:  # a seed
            candidates = {self._row_axes(node)}
        if len(candidates) > 1:  # its operands disagree
            return None
        (axes,) = candidates
        if axes is None:
            return None
        others = [(role, operand) for role, operand in node.by_role if operand not in self.axes]
        return axes if all(self._can_pack(node, axes, role, operand) for role, operand in others) else None

    def _row_axes(self, linear: Node) -> TokenAxes | None:
        """Return the token axes of a projection. If samples and length are equal, attention checks this guess."""
        options: dict[tuple[object, ...], TokenAxes] = {
            (self.length, self.samples): (1, 0),
            (self.samples, self.length): (0, 1),
            (self.samples * self.length,): (0,),
        }
        return options.get(linear.shape[:-1])

    def _carried_axes(self, node: Node, role: Role, operand: Node) -> TokenAxes | None:
        """Return the axes of the result that a packed operand's token axes become."""
        own = self.axes[operand]
        mapping = node.op.independent_axes(node, role)
        if all(axis in mapping and operand.shape[axis] == node.shape[mapping[axis]] for axis in own):
            return tuple([mapping[axis] for axis in own])
        are_adjacent = len(own) == 1 or own[1] == own[0] + 1
        if not isinstance(node.op, Reshape) or not are_adjacent:
            return None
        for axis, size in enumerate(node.shape):  # the two axes may be merged, or split again
            if product(node.shape[:axis]) == product(operand.shape[: own[0]]):
                if node.shape[axis : axis + 2] == (self.samples, self.length):
                    return axis, axis + 1
                if size == self.samples * self.length:
                    return (axis,)
        return None

    def _can_pack(self, node: Node, axes: TokenAxes, role: Role, operand: Node) -> bool:
        """Return whether an operand can be put in packed order. One that varies by sample only must be broadcast."""
        own = operand_axes(node, axes, role, operand)
        is_by_sample_only = len(own) == 2 and own[0] is not None and own[1] is None
        return not is_by_sample_only or isinstance(node.op, Pointwise | Opaque)


def operand_axes(node: Node, axes: TokenAxes, role: Role, operand: Node) -> list[int | None]:
    """Return an operand's axis for each of a node's token axes, or None where it doesn't vary along that one."""
    mapping = node.op.independent_axes(node, role)
    varying = {result: own for own, result in mapping.items() if operand.shape[own] != 1}
    return [varying.get(axis) for axis in axes]
