"""Folds constants, drops ops that do nothing, and gives one spelling to what has several."""

import dataclasses

import numpy as np

from ..compose import apply, reshape, swap_axes, transpose
from ..graph import Constant, Graph, Node, Output
from ..ops import (
    Cast,
    Concat,
    Elementwise,
    Expand,
    Gather,
    Linear,
    MatMul,
    Opaque,
    Pad,
    Product,
    Reshape,
    Slice,
    Transpose,
)
from ..sizes import evaluate, product, symbols_of
from ..types import FLOAT32, Array
from .rewriting import Rewriter, function_of, rewrite

_LARGEST_GROWN_CONSTANT = 1 << 16  # elements, for a fold whose result is larger than its operands


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, _simplified)


def _simplified(rewriter: Rewriter, node: Node) -> Node | None:
    if not node.inputs:
        return None
    for rule in (_without_effect, _folded, _merged_views, _as_linear, _with_constant_weight, _respelled_function):
        replacement = rule(rewriter, node)
        if replacement is not None and replacement is not node:
            return replacement
    return None


def _without_effect(rewriter: Rewriter, node: Node) -> Node | None:
    x = node.operands[0]
    match node.op:
        case Reshape() | Expand() | Pad() | Cast() if x.type == node.type:
            return x
        case Slice(start=0, step=1) if x.type == node.type:
            return x
        case Concat(axis):
            parts = [part for part in node.operands if part.shape[axis] != 0] or [x]
            return parts[0] if len(parts) == 1 else rewriter.graph.add(node.op, *parts)
    for function, neutral in (("add", 0), ("subtract", 0), ("multiply", 1), ("divide", 1)):
        found = rewriter.number_beside(node, function)
        if found and found[1] == neutral:
            return found[0]
    return None


def _is_constant(node: Node) -> bool:
    """Return whether it is a constant, or a view of one that is the same in every call."""
    if node.op.is_view:
        return not node.op.symbols and _is_constant(node.operands[0])
    return isinstance(node.op, Constant)


def _computed(graph: Graph, node: Node) -> Array:
    weight = graph.weight_of(node)
    if weight is not None:
        return weight.values()
    operands = [_computed(graph, operand) for operand in node.operands]
    named = {name: _computed(graph, operand) for name, operand in node.named.items()}
    with np.errstate(all="ignore"):
        return node.op.reference(*operands, **named)


def _static_size(node: Node) -> int:
    return evaluate(product(node.shape), {})


def _folded(rewriter: Rewriter, node: Node) -> Node | None:
    """A view stays one, so that a weight isn't held twice."""
    if node.op.is_view or isinstance(node.op, Output | Opaque) or not all(map(_is_constant, node.inputs)):
        return None
    if node.op.symbols or symbols_of(node.shape):
        return None
    held = sum([_static_size(operand.base) for operand in node.inputs])
    if _static_size(node) > max(held, _LARGEST_GROWN_CONSTANT) and not isinstance(node.op, MatMul):
        return None
    return rewriter.graph.add_constant(np.array(_computed(rewriter.graph, node), node.dtype, order="C"))


def _swaps_last_axes(node: Node) -> bool:
    rank = node.rank
    return isinstance(node.op, Transpose) and node.op.order == (*range(rank - 2), rank - 1, rank - 2)


def _merged_views(rewriter: Rewriter, node: Node) -> Node | None:
    graph = rewriter.graph
    x = node.operands[0]
    match node.op:
        case Transpose(order):
            return transpose(graph, x, order)
        case Reshape(shape) if _swaps_last_axes(x) and shape[-2:] == x.shape[-2:]:
            # Regrouping a stack of matrices comes before transposing them, where it may cancel an earlier one.
            matrices = reshape(graph, x.operands[0], (*shape[:-2], shape[-1], shape[-2]))
            return swap_axes(graph, matrices, -1, -2)
        case Reshape(shape) if isinstance(x.op, Linear) and shape[-1:] == x.shape[-1:]:
            # A linear layer's rows may be seen in any shape. This brings it next to what its epilogue can take.
            if "residual" in x.named or not rewriter.has_one_use(x):
                return None
            rows, *weights = x.operands
            graph.source = x.source
            return graph.add(x.op, reshape(graph, rows, (*shape[:-1], rows.shape[-1])), *weights, **x.named)
        case Reshape(shape):
            return reshape(graph, x, shape)
        case Expand(shape) if isinstance(x.op, Expand):
            return graph.add(Expand(shape), x.operands[0])
        case Gather(axis, negative) if node.operands[1].rank == 0:
            index = graph.number_of(node.operands[1])
            if index is None or (index < 0 and negative != "wraps"):
                return None
            start = int(index) if index >= 0 else x.shape[axis] + int(index)
            return reshape(graph, graph.add(Slice(axis, start, 1), x), node.shape)
        case Elementwise() | Cast():
            return _before_expanding(graph, node)
    return None


def _before_expanding(graph: Graph, node: Node) -> Node | None:
    """Apply a function before its operands are expanded, so that a mask stays as small as it is."""
    operands = [x.operands[0] if isinstance(x.op, Expand) else x for x in node.operands]
    if operands == list(node.operands):
        return None
    small = graph.add(node.op, *operands)
    return small if small.shape == node.shape else graph.add(Expand(node.shape), small)


def _as_linear(rewriter: Rewriter, node: Node) -> Node | None:
    if not isinstance(node.op, MatMul) or node.dtype != FLOAT32:
        return None
    x, weight = node.operands
    if not _is_constant(weight) or weight.rank > x.rank or any(size != 1 for size in weight.shape[:-2]):
        return None
    return rewriter.graph.add(Linear(is_flipped=True), x, reshape(rewriter.graph, weight, weight.shape[-2:]))


def _with_constant_weight(rewriter: Rewriter, node: Node) -> Node | None:
    """Give a product whose weight is a view of a constant a constant of its own."""
    if not isinstance(node.op, Product) or len(node.operands) != 2:
        return None
    graph = rewriter.graph
    x, weight = node.operands
    if not weight.op.is_view or not _is_constant(weight):
        return None
    if isinstance(node.op, Linear) and _swaps_last_axes(weight):
        flipped = dataclasses.replace(node.op, is_flipped=not node.op.is_flipped)
        return graph.add(flipped, x, weight.operands[0], **node.named)
    return graph.add(node.op, x, graph.add_constant(_computed(graph, weight)), **node.named)


def _respelled_function(rewriter: Rewriter, node: Node) -> Node | None:
    graph = rewriter.graph
    if function_of(node) == "divide" and function_of(node.operands[1]) == "sqrt":
        inverse = apply(graph, "rsqrt", node.operands[1].operands[0])
        return apply(graph, "multiply", node.operands[0], inverse)
    match rewriter.number_beside(node, "maximum"):
        case (x, 0):
            return apply(graph, "relu", x)
    match rewriter.number_beside(node, "minimum"):
        case (x, 6) if function_of(x) == "relu":
            return apply(graph, "relu6", x.operands[0])
    return None
