"""Chooses the linear layers that multiply 16-bit integers. The choice follows from the graph and its weights alone."""

import dataclasses
from collections import defaultdict

from ..graph import Graph, Input, Node
from ..ops import Gather, GatherElements, Linear
from .rewriting import Rewriter, rewrite


def round_products(graph: Graph) -> Graph:
    raw = _raw_values(graph)
    layers = [node for node in graph.nodes if isinstance(node.op, Linear) and node.op.has_kernel(node)]
    reasons: dict[Node, str] = defaultdict(str)  # by weight: one that two layers share is held once
    for layer in layers:
        x, weight = layer.operands
        values = graph.weight_of(weight)
        assert values is not None
        if values.is_pruned:
            reasons[weight] = "it is pruned"
        elif x in raw:
            reasons[weight] = "it reads the model's own input"

    def marked(rewriter: Rewriter, node: Node) -> Node | None:
        if not isinstance(node.op, Linear) or not node.op.has_kernel(node):
            return None
        reason = reasons[node.operands[1]]
        op = dataclasses.replace(node.op, precision="float32" if reason else "int16", why_not_rounded=reason)
        return rewriter.graph.insert(dataclasses.replace(node, op=op))

    return rewrite(graph, marked)


def _raw_values(graph: Graph) -> set[Node]:
    """Return the values that follow from the model's input with no product or norm between.

    Such features may differ widely in scale, and one scale for a whole row would round the small ones to nothing.
    """
    raw = {node for node in graph.inputs if isinstance(node.op, Input) and node.op.is_raw}
    for node in graph.nodes:
        sources = node.operands[:1] if isinstance(node.op, Gather | GatherElements) else node.inputs  # not the indices
        if not node.op.rescales and not raw.isdisjoint(sources):
            raw.add(node)
    return raw
