"""Matrix products and attention."""

import re
from typing import NamedTuple

from ..._model import compose
from ..._model.graph import Node
from ..._model.ops import Attention, MatMul, Reduce
from ..._model.sizes import Size, product
from ..._model.types import BOOL, FLOAT32
from .._nodes import FileNode
from .call import Call, Untranslatable, has_more_outputs, translates


@translates("MatMul")
def _matmul(call: Call) -> Node:
    return compose.matmul(call.graph, *call.given)


@translates("Gemm")
def _gemm(call: Call) -> Node:
    if call.x.dtype != FLOAT32:
        raise Untranslatable
    a = call.operand(0)
    b = call.operand(1)
    if b.rank != 2 or (a.rank != 2 and call.node.opset < 29):
        raise ValueError(f"it multiplies matrices, got the ranks {a.rank} and {b.rank}")
    if call.attribute("transA") and a.rank > 1:
        a = compose.swap_axes(call.graph, a, -1, -2)
    if call.attribute("transB"):
        b = call.transpose(b, (1, 0))

    def scaled(x: Node, factor: float) -> Node:
        return x if factor == 1 else call.apply("multiply", x, factor)

    y = scaled(compose.matmul(call.graph, a, b), call.attribute("alpha", 1.0))
    addend = call.optional(2)
    if addend is None or call.attribute("beta") == 0:
        return y
    call.guards.stretches_to(addend.shape, y.shape, "the sizes of its addend and its product")
    return call.apply("add", y, scaled(addend, call.attribute("beta", 1.0)))


class _Term(NamedTuple):
    """An operand of Einsum, with a label for each axis."""

    x: Node
    labels: list[str]

    def sizes(self, labels: list[str]) -> list[Size]:
        return [self.x.shape[self.labels.index(label)] for label in labels]


def _labels(spelling: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from its end, as broadcasting aligns them."""
    before, ellipsis, after = spelling.partition("...")
    ellipsis_labels = range(rank - len(before) - len(after) if ellipsis else 0, 0, -1)
    labels = [*before, *map(str, ellipsis_labels), *after]
    if len(labels) != rank:
        raise ValueError(f"the term {spelling!r} doesn't fit a tensor of rank {rank}")
    return labels


def _arranged(call: Call, term: _Term, labels: list[str]) -> Node:
    """Sum over the axes that aren't among these labels, and put the others in their order."""
    summed = tuple([axis for axis, label in enumerate(term.labels) if label not in labels])
    x = call.add(Reduce("sum", summed), term.x) if summed else term.x
    x = call.transpose(x, [*map(term.labels.index, labels), *summed])
    return call.reshape(x, term.sizes(labels))


def _contracted(call: Call, left: _Term, right: _Term, kept: set[str]) -> _Term:
    """Multiply two terms as stacks of matrices, and sum over the labels that aren't kept."""
    stack = [label for label in left.labels if label in right.labels and label in kept]
    contracted = [label for label in left.labels if label in right.labels and label not in kept]
    rows = [label for label in left.labels if label not in right.labels and label in kept]
    columns = [label for label in right.labels if label not in left.labels and label in kept]
    if not all(map(call.guards.is_equal, left.sizes(contracted), right.sizes(contracted))):
        raise Untranslatable

    def matrices(term: _Term, first: list[str], second: list[str]) -> Node:
        shape = (*term.sizes(stack), product(term.sizes(first)), product(term.sizes(second)))
        return call.reshape(_arranged(call, term, stack + first + second), shape)

    y = call.add(MatMul(), matrices(left, rows, contracted), matrices(right, contracted, columns))
    return _Term(call.reshape(y, (*y.shape[:-2], *left.sizes(rows), *right.sizes(columns))), stack + rows + columns)


def _takes_a_diagonal(node: FileNode) -> bool:
    """Return whether a term has a letter twice."""
    return re.search(r"([a-zA-Z])[^,>]*\1", node.attributes["equation"]) is not None


@translates("Einsum", unless=_takes_a_diagonal)
def _einsum(call: Call) -> Node:
    operands, arrow, result = call.attribute("equation").replace(" ", "").partition("->")
    terms = [_Term(x, _labels(each, x.rank)) for x, each in zip(call.given, operands.split(","), strict=True)]
    all_labels = [label for term in terms for label in term.labels]
    if not arrow:
        result = "..." + "".join(
            sorted(label for label in all_labels if label.isalpha() and all_labels.count(label) == 1)
        )
    ellipsis_labels = {label for label in all_labels if label.isdigit() and "..." in result}
    output_labels = _labels(result, len(result.replace("...", "")) + len(ellipsis_labels))
    if not set(output_labels) <= set(all_labels):
        raise ValueError(f"its result {result!r} has a label that no operand has")

    so_far = terms[0]
    for position in range(1, len(terms)):
        kept = {*output_labels, *[label for term in terms[position + 1 :] for label in term.labels]}
        so_far = _contracted(call, so_far, terms[position], kept)
    return _arranged(call, so_far, output_labels)


def _has_attention_extras(node: FileNode) -> bool:
    """Return whether it has a cache, lengths, a window or a cap."""
    has_window = any(node.attributes.get(f"{side}_window_size", -1) != -1 for side in ("left", "right"))
    has_cache_or_lengths = any(node.inputs[4:])
    return has_more_outputs(node) or has_cache_or_lengths or has_window or bool(node.attributes.get("softcap"))


@translates("Attention", unless=_has_attention_extras)
def _attention(call: Call) -> Node:
    def with_heads(x: Node, attribute: str) -> Node:
        """Turn (batch, tokens, heads * width) into (batch, heads, tokens, width)."""
        if x.rank != 3:
            return x
        heads = call.attribute(attribute, 0)
        return call.transpose(call.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))

    query = with_heads(call.x, "q_num_heads")
    key, value = (with_heads(call.operand(position), "kv_num_heads") for position in (1, 2))
    mask = call.optional(3)
    masks = {}
    if mask is not None:
        if mask.rank == 0 or not call.guards.is_equal(mask.shape[-1], key.shape[-2]) or mask.dtype.kind == "i":
            raise Untranslatable
        masks["allowed" if mask.dtype == BOOL else "bias"] = mask
    scale = call.attribute("scale") or call.guards.specialise(query.shape[-1]) ** -0.5
    y = call.add(Attention(scale, is_causal=bool(call.attribute("is_causal"))), query, key, value, **masks)
    if call.x.rank == 3:
        samples, heads, queries, width = y.shape
        return call.reshape(call.transpose(y, (0, 2, 1, 3)), (samples, queries, heads * width))
    return y
