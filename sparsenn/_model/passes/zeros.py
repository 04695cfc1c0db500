"""Marks the products whose input may have many zeros. The others needn't look for any."""

import dataclasses

from ..graph import Graph, Node
from ..ops import Product
from .rewriting import Rewriter, rewrite


def mark_zeros(graph: Graph) -> Graph:
    may_have_zeros: dict[Node, bool] = {}

    def marked(rewriter: Rewriter, node: Node) -> Node | None:
        operands_may = [may_have_zeros[operand] for operand in node.operands]
        may_have_zeros[node] = node.op.may_give_zeros(node, operands_may)
        if isinstance(node.op, Product) and operands_may[0] and not node.op.skips_zeros:
            skipping = dataclasses.replace(node.op, skips_zeros=True)
            return rewriter.graph.insert(dataclasses.replace(node, op=skipping))
        return None

    return rewrite(graph, marked)
