"""Finds layer norms and RMS norms that a model spells out, with the scale and the shift that follow them."""

from ..graph import Graph, Node, Source
from ..ops import LayerNorm, Reduce
from .rewriting import Rewriter, function_of, operand_orders, rewrite


def find_norms(graph: Graph) -> Graph:
    return rewrite(graph, lambda rewriter, node: _as_norm(rewriter, node) or _with_vector(rewriter, node))


def _reduced_row(node: Node, kind: str) -> Node | None:
    """Return `x`, if the node is this reduction of `x` along its last axis."""
    is_match = isinstance(node.op, Reduce) and node.op.kind == kind and node.op.axes == (node.rank - 1,)
    return node.operands[0] if is_match else None


def _uncentred(node: Node) -> Node | None:
    """Return `x`, if the node is `x - mean(x)`."""
    for x, mean in operand_orders(node, "subtract"):
        if _reduced_row(mean, "mean") is x:
            return x
    return None


def _as_norm(rewriter: Rewriter, node: Node) -> Node | None:
    """Match `x * rsqrt(mean(x * x) + eps)`. It is a layer norm if that `x` is centred."""
    for x, inverse in operand_orders(node, "multiply"):
        found = function_of(inverse) == "rsqrt" and rewriter.number_beside(inverse.operands[0], "add")
        if not found or x.shape != node.shape:
            continue
        moment, eps = found
        uncentred = _uncentred(x)
        squares = _reduced_row(moment, "mean")
        is_mean_square = squares is not None and (x, x) in operand_orders(squares, "multiply")
        if uncentred is not None and (is_mean_square or _reduced_row(moment, "variance") is uncentred):
            rewriter.call_it("layer_norm")
            return rewriter.graph.add(LayerNorm(eps), uncentred)
        if is_mean_square:
            rewriter.call_it("rms_norm")
            return rewriter.graph.add(LayerNorm(eps, is_centred=False), x)
    return None


def _with_vector(rewriter: Rewriter, node: Node) -> Node | None:
    for function, name in (("multiply", "scale"), ("add", "shift")):
        for norm, operand in operand_orders(node, function):
            if not isinstance(norm.op, LayerNorm) or not rewriter.has_one_use(norm) or norm.shape != node.shape:
                continue
            if name in norm.named or "shift" in norm.named or (name == "shift" and not norm.op.is_centred):
                continue
            vector = rewriter.channel_vector(operand, node, node.rank - 1)
            if vector is not None:
                rewriter.graph.source = Source(norm.source.calls, norm.source.layers + node.source.layers)
                return rewriter.graph.add(norm.op, *norm.operands, **norm.named, **{name: vector})
    return None
