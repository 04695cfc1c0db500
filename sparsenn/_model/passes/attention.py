"""Finds attention that a model spells out, and takes apart the masks of any attention."""

import dataclasses
from functools import partial, reduce
from typing import NamedTuple

from ..compose import apply, reshape, swap_axes
from ..graph import Graph, Node
from ..ops import Attention, Expand, MatMul, Reshape, Softmax
from ..sizes import Shape, product
from ..types import BOOL, FLOAT32
from .rewriting import Rewriter, function_of, operand_orders, rewrite

_ABSORBING = -1e30  # adding a score to at most this leaves it as it is, so replacing a score by it is adding it


def find_attention(graph: Graph) -> Graph:
    return rewrite(graph, _rule)


def _rule(rewriter: Rewriter, node: Node) -> Node | None:
    if isinstance(node.op, MatMul) and node.dtype == FLOAT32 and node.rank in (3, 4):
        return _as_attention(rewriter, node)
    if isinstance(node.op, Attention):
        return _with_boolean_mask(rewriter, node) or _with_shared_heads(rewriter, node)
    return None


class _Scores(NamedTuple):
    """`query @ key_columns * scale + sum(addends)`."""

    query: Node
    key_columns: Node
    scale: float
    addends: list[Node]


def _unscaled(rewriter: Rewriter, node: Node) -> tuple[Node, float]:
    """Split off the numbers by which a value was last multiplied or divided."""
    match rewriter.number_beside(node, "multiply"), rewriter.number_beside(node, "divide"):
        case (x, factor), _:
            pass
        case _, (x, divisor) if divisor:
            factor = 1 / divisor
        case _:
            return node, 1.0
    x, earlier = _unscaled(rewriter, x)
    return x, earlier * factor


def _scores(rewriter: Rewriter, node: Node, *, may_add: int = 2) -> _Scores | None:
    """Take scores apart from the outside: masks, a scale, and the product of queries and keys."""
    if not rewriter.has_one_use(node):
        return None
    unscaled, scale = _unscaled(rewriter, node)
    if isinstance(unscaled.op, MatMul) and rewriter.has_one_use(unscaled):
        query, query_scale = _unscaled(rewriter, unscaled.operands[0])
        key_columns, key_scale = _unscaled(rewriter, unscaled.operands[1])
        return _Scores(query, key_columns, scale * query_scale * key_scale, [])
    if not may_add:
        return None
    if function_of(node) == "where":
        return _filled_scores(rewriter, node, may_add)
    for rest, addend in operand_orders(node, "add"):
        scores = _scores(rewriter, rest, may_add=may_add - 1) if rest.shape == node.shape else None
        if scores is not None:
            return scores._replace(addends=[*scores.addends, addend])
    return None


def _filled_scores(rewriter: Rewriter, node: Node, may_add: int) -> _Scores | None:
    """Match `where(condition, scores, fill)`, either way round. The fill absorbs the product and replaces masks."""
    graph = rewriter.graph
    condition, *choices = node.operands
    for kept, rest in enumerate(choices):
        is_filled = (graph.number_of(choices[1 - kept]) or 0) <= _ABSORBING and rest.shape == node.shape
        scores = _scores(rewriter, rest, may_add=may_add) if is_filled else None
        if scores is not None:
            masks: list[Node | float] = list(choices)
            masks[kept] = reduce(partial(apply, graph, "add"), scores.addends) if scores.addends else 0.0
            return scores._replace(addends=[apply(graph, "where", condition, *masks)])
    return None


def _without_nan_guard(rewriter: Rewriter, weights: Node) -> Node:
    """Exporters spell "a query with no key gets 0" as `where(isnan(weights), 0, weights)`."""
    if function_of(weights) == "where":
        condition, if_true, x = weights.operands
        if (x, x) in operand_orders(condition, "not_equal") and rewriter.graph.number_of(if_true) == 0:
            return x
    return weights


def _as_attention(rewriter: Rewriter, node: Node) -> Node | None:
    graph = rewriter.graph
    guarded, value = node.operands
    weights = _without_nan_guard(rewriter, guarded)
    if weights.op != Softmax(weights.rank - 1) or not rewriter.has_one_use(guarded):
        return None
    scores = _scores(rewriter, weights.operands[0])
    if scores is None:
        return None
    stack = node.shape[:-2]
    key_stack = scores.key_columns.shape[:-2]
    has_one_key_head = node.rank == 4 and key_stack == (stack[0], 1)
    if (
        scores.query.shape[:-2] != stack
        or value.shape[:-2] != key_stack
        or not (key_stack == stack or has_one_key_head)
    ):
        return None

    def with_heads(x: Node) -> Node:
        """A stack of matrices is samples with one head each."""
        return reshape(graph, x, (x.shape[0], 1, *x.shape[1:])) if node.rank == 3 and x.rank == 3 else x

    key = swap_axes(graph, scores.key_columns, -1, -2)
    masks = dict(zip(("bias", "addend"), map(with_heads, scores.addends), strict=False))
    rewriter.call_it("attention")
    attended = graph.add(Attention(scores.scale), *map(with_heads, (scores.query, key, value)), **masks)
    return reshape(graph, attended, node.shape)


def _with_boolean_mask(rewriter: Rewriter, node: Node) -> Node | None:
    """A bias with a mask's value chosen into it has every sample's scores. Its two parts are far smaller."""
    assert isinstance(node.op, Attention)
    chosen = node.named.get("bias")
    if chosen is not None and isinstance(chosen.op, Expand):
        chosen = chosen.operands[0]
    if chosen is None or "allowed" in node.named or function_of(chosen) != "where":
        return None
    allowed, bias, filler = chosen.operands
    fill = rewriter.graph.number_of(filler)
    if fill is None or allowed.dtype != BOOL or (rewriter.graph.number_of(bias) or 0) < fill:
        return None
    masks = {**node.named, "allowed": allowed, "bias": None if rewriter.graph.number_of(bias) == 0 else bias}
    return rewriter.graph.add(dataclasses.replace(node.op, fill=fill), *node.operands, **masks)


def _unrepeated(node: Node) -> tuple[Node, Shape] | None:
    """Match heads that were each repeated. Return them as (samples, heads, 1, tokens, width), and their 4-D shape."""
    if not isinstance(node.op, Reshape) or not isinstance(node.operands[0].op, Expand):
        return None
    repeated = node.operands[0]
    heads = repeated.operands[0]
    if heads.rank != 5 or heads.shape != (*repeated.shape[:2], 1, *repeated.shape[3:]):
        return None
    if node.shape != (repeated.shape[0], product(repeated.shape[1:3]), *repeated.shape[3:]):
        return None
    return heads, (*heads.shape[:2], *heads.shape[3:])


def _with_shared_heads(rewriter: Rewriter, node: Node) -> Node | None:
    """The kernel shares keys and values among heads, so they needn't be copied for each."""
    query, *repeated = node.operands
    key, value = map(_unrepeated, repeated)
    if key is None or value is None or key[1][:3] != value[1][:3]:
        return None
    graph = rewriter.graph
    return graph.add(node.op, query, reshape(graph, *key), reshape(graph, *value), **node.named)
