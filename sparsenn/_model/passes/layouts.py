"""Moves away the transposes that a channels-last model has around each convolution, so that its layers can fuse."""

from ..compose import reshape, transpose
from ..graph import Graph, Node
from ..ops import BatchNorm, Conv, Elementwise, Pad, Transpose
from .rewriting import Rewriter, rewrite


def move_transposes(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Conv) for node in graph.nodes):
        return graph
    return rewrite(graph, lambda rewriter, node: _before_transposing(rewriter, node) or _padded_last(rewriter, node))


def _follows_a_convolution(node: Node) -> bool:
    while isinstance(node.op, Elementwise | BatchNorm):
        node = next((x for x in node.operands if x.shape == node.shape), node.operands[0])
    return isinstance(node.op, Conv)


def _broadcast_and_transposed(graph: Graph, x: Node, order: list[int]) -> Node:
    if x.rank == 0:
        return x
    return transpose(graph, reshape(graph, x, (1,) * (len(order) - x.rank) + x.shape), order)


def _before_transposing(rewriter: Rewriter, node: Node) -> Node | None:
    """Apply a function to a convolution's result as it is, and transpose afterwards."""
    if not isinstance(node.op, Elementwise):
        return None
    graph = rewriter.graph
    for x in node.operands:
        if isinstance(x.op, Transpose) and x.shape == node.shape and _follows_a_convolution(x.operands[0]):
            inverse = [x.op.order.index(axis) for axis in range(node.rank)]
            operands = [_broadcast_and_transposed(graph, each, inverse) for each in node.operands]
            return transpose(graph, graph.add(node.op, *operands), x.op.order)
    return None


def _padded_last(rewriter: Rewriter, node: Node) -> Node | None:
    """Pad a convolution's input after it is transposed, where the convolution can take over the padding."""
    if not isinstance(node.op, Conv):
        return None
    graph = rewriter.graph
    x, weight = node.operands
    if not isinstance(x.op, Transpose):
        return None
    (padded,) = x.operands
    if not isinstance(padded.op, Pad):
        return None
    pad = Pad(tuple([padded.op.widths[axis] for axis in x.op.order]), padded.op.value)
    graph.source = padded.source
    x = graph.add(pad, transpose(graph, padded.operands[0], x.op.order))
    graph.source = node.source
    return graph.add(node.op, x, weight, **node.named)
