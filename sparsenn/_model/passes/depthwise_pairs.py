"""Joins a depthwise convolution to the dense one before it, as in the blocks of MobileNet and EfficientNet."""

import dataclasses

from ..graph import Graph, Node
from ..ops import Conv
from ..ops.depthwise_pair import SECOND, DepthwisePair
from .rewriting import Rewriter, rewrite

_DEEPEST = 384  # (taps, inputs) of the first. A strip of its weights must stay in the first-level cache
_FEWEST_SKIPPED_INPUTS = 16


def pair_depthwise(graph: Graph) -> Graph:
    if not any(isinstance(node.op, Conv) and node.op.groups > 1 for node in graph.nodes):
        return graph
    return rewrite(graph, _paired)


def _plain_convolution(node: Node) -> Conv | None:
    """Return a node's op, if it convolves images by a constant and adds no residual."""
    op = node.op
    if type(op) is not Conv or op.is_transposed or node.rank != 4 or "residual" in node.named:
        return None
    return op if op.has_kernel(node) else None


def _paired(rewriter: Rewriter, node: Node) -> Node | None:
    depthwise = _plain_convolution(node)
    if depthwise is None or depthwise.groups == 1:
        return None
    middle, taps = node.operands
    dense = _plain_convolution(middle)
    if dense is None or dense.groups != 1 or not rewriter.has_one_use(middle):
        return None
    weight = rewriter.graph.weight_of(middle.operands[1])
    assert weight is not None
    if taps.shape[:2] != (depthwise.groups, 1) or weight.size > _DEEPEST * weight.shape[0]:
        return None
    if weight.is_pruned or (dense.skips_zeros and weight.shape[1] >= _FEWEST_SKIPPED_INPUTS):  # zeros gain more
        return None
    rewriter.graph.source = middle.source.followed_by(node.source)
    second = {SECOND + name: operand for name, operand in {"weight": taps, **node.named}.items()}
    settings = {field.name: getattr(dense, field.name) for field in dataclasses.fields(dense)}
    pair = DepthwisePair(**settings, depthwise=depthwise)
    return rewriter.graph.add(pair, *middle.operands, **middle.named, **second)
