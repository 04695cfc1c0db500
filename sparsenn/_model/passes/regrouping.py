"""Regroups arithmetic that TensorFlow's layers multiply out, into the forms in which norms and GELU are found."""

from ..compose import apply
from ..graph import Graph, Node
from .rewriting import Rewriter, function_of, operand_orders, rewrite


def regroup(graph: Graph) -> Graph:
    if not any(map(_is_telling_difference, graph.nodes)):
        return graph
    return rewrite(graph, lambda rewriter, node: _centred_first(rewriter, node) or _without_erfc(rewriter, node))


def _is_telling_difference(node: Node) -> bool:
    """Both forms subtract a product or an error function. Most graphs don't, and are spared the pass."""
    return function_of(node) == "subtract" and function_of(node.operands[1]) in ("multiply", "erf")


def _centred_first(rewriter: Rewriter, node: Node) -> Node | None:
    """`x * f + (shift - mean * f)`, for `f = rsqrt(v) * scale`, is `(x - mean) * rsqrt(v) * scale + shift`."""
    graph = rewriter.graph
    for stretched, moved in operand_orders(node, "add"):
        if function_of(moved) != "subtract":
            continue
        shift, offset = moved.operands
        means = {factor: mean for mean, factor in operand_orders(offset, "multiply")}
        for x, factor in operand_orders(stretched, "multiply"):
            for inverse, scale in operand_orders(factor, "multiply") if factor in means else []:
                if function_of(inverse) == "rsqrt":
                    normalised = apply(graph, "multiply", apply(graph, "subtract", x, means[factor]), inverse)
                    return apply(graph, "add", apply(graph, "multiply", normalised, scale), shift)
    return None


def _without_erfc(rewriter: Rewriter, node: Node) -> Node | None:
    """`a - erf(-x * number)` is `a + erf(x * number)`."""
    if function_of(node) != "subtract" or function_of(node.operands[1]) != "erf":
        return None
    graph = rewriter.graph
    minuend, error = node.operands
    for function in ("multiply", "divide"):
        match rewriter.number_beside(error.operands[0], function):
            case (x, number) if function_of(x) == "negative":
                argument = apply(graph, function, x.operands[0], number)
            case (x, number) if number < 0:
                argument = apply(graph, function, x, -number)
            case _:
                continue
        return apply(graph, "add", minuend, apply(graph, "erf", argument))
    return None
