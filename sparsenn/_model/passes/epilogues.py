"""Moves what follows a product into its epilogue, and the zeros around its input into its padding."""

import dataclasses
from typing import TypeGuard

from sparsenn_kernels.activations import FORMULAS

from ..graph import Graph, Node
from ..ops import BatchNorm, Conv, Pad, Product
from .rewriting import Rewriter, function_of, operand_orders, rewrite

_STAGES = ("bias", "mean", "variance", "scale", "shift", "residual")  # in order, before the activation


def fuse_epilogues(graph: Graph) -> Graph:
    return rewrite(graph, _fused)


def _fused(rewriter: Rewriter, node: Node) -> Node | None:
    if isinstance(node.op, Conv):
        return _with_padding(rewriter, node, node.op)
    if isinstance(node.op, BatchNorm):
        return _with_batch_norm(rewriter, node, node.op)
    if function_of(node) in FORMULAS:
        return _with_activation(rewriter, node)
    return _with_vector(rewriter, node) or _with_residual(rewriter, node)


def _is_product(op: object) -> TypeGuard[Product]:
    return isinstance(op, Product) and op.activation is None


def _can_take(rewriter: Rewriter, product: Node, stage: str) -> bool:
    """Return whether a node is a product with no other reader, whose epilogue hasn't yet reached this stage."""
    is_free = not product.named.keys() & _STAGES[_STAGES.index(stage) :]
    return _is_product(product.op) and is_free and rewriter.has_one_use(product)


def _with_activation(rewriter: Rewriter, node: Node) -> Node | None:
    (x,) = node.operands
    if isinstance(x.op, Product | BatchNorm) and x.op.activation is None and rewriter.has_one_use(x):
        return rewriter.fused(x, node, dataclasses.replace(x.op, activation=function_of(node)))
    return None


def _with_batch_norm(rewriter: Rewriter, node: Node, norm: BatchNorm) -> Node | None:
    (x,) = node.operands
    if not _is_product(x.op) or not _can_take(rewriter, x, "mean") or x.op.channel_axis(x.rank) != 1:
        return None
    return rewriter.fused(x, node, dataclasses.replace(x.op, eps=norm.eps, activation=norm.activation), **node.named)


def _with_vector(rewriter: Rewriter, node: Node) -> Node | None:
    for function, stage in (("add", "bias"), ("multiply", "scale"), ("add", "shift")):
        for x, operand in operand_orders(node, function):
            if _is_product(x.op) and _can_take(rewriter, x, stage) and x.shape == node.shape and operand is not x:
                vector = rewriter.channel_vector(operand, node, x.op.channel_axis(x.rank))
                # With one row, a residual has a vector's shape too. It stays a residual, which needs no folding.
                if vector is not None and (operand.shape != x.shape or not operand.inputs):
                    return rewriter.fused(x, node, x.op, **{stage: vector})
    return None


def _with_residual(rewriter: Rewriter, node: Node) -> Node | None:
    for x, residual in operand_orders(node, "add"):
        if _can_take(rewriter, x, "residual") and x.shape == residual.shape and residual is not x:
            return rewriter.fused(x, node, x.op, residual=residual)
    return None


def _with_padding(rewriter: Rewriter, node: Node, conv: Conv) -> Node | None:
    padded, weight = node.operands
    pad = padded.op
    if not isinstance(pad, Pad) or pad.value != 0 or pad.symbols or pad.widths[:2] != ((0, 0), (0, 0)):
        return None
    if conv.is_transposed or isinstance(conv.padding, str):
        return None
    padding = tuple(
        (own[0] + more[0], own[1] + more[1]) for own, more in zip(conv.padding, pad.widths[2:], strict=True)
    )
    rewriter.graph.source = padded.source.followed_by(node.source)
    wider = dataclasses.replace(conv, padding=padding)  # type: ignore[arg-type]
    return rewriter.graph.add(wider, padded.operands[0], weight, **node.named)
