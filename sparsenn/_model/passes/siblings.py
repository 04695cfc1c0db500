"""Joins linear layers of one input, such as a query's, a key's and a value's, into one product."""

from collections import defaultdict
from functools import reduce
from typing import Any

import numpy as np

from ..graph import Graph, Node, Source
from ..ops import Cast, Concat, Linear, Slice
from ..sizes import Size, evaluate
from ..types import FLOAT32
from .rewriting import with_operands, without_unused


def join_siblings(graph: Graph) -> Graph:
    families = _families(graph)
    result = graph.emptied()
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        if node in families and node not in new:
            new |= _joined(result, new[node.operands[0]], families[node])
        elif node not in families:
            new[node] = result.insert(with_operands(node, new))
    result.outputs = [new[output] for output in graph.outputs]
    return without_unused(result)


def _is_parameter(node: Node) -> bool:
    """Return whether it depends on no other layer, and so is there when the first sibling runs."""
    return not node.inputs or ((node.is_view or isinstance(node.op, Cast)) and _is_parameter(node.operands[0]))


def _families(graph: Graph) -> dict[Node, list[Node]]:
    """Return the family of each layer that has one. A pruned layer joins only others that are."""
    use_counts = graph.use_counts()
    by_input: dict[Any, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if not isinstance(node.op, Linear) or node.op.activation or not node.op.has_kernel(node):
            continue
        x, weight, *others = node.operands
        has_plain_bias = node.named.keys() <= {"bias"} and all(map(_is_parameter, node.named.values()))
        if has_plain_bias and not others and use_counts[weight] == 1:  # or it would be packed twice
            by_input[x, node.op].append(node)

    families: dict[Any, list[Node]] = defaultdict(list)
    for key, layers in by_input.items():
        for node in layers if len(layers) > 1 else []:
            families[key, graph.weights[node.operands[1].op.name].is_pruned].append(node)  # type: ignore[attr-defined]
    return {node: family for family in families.values() if len(family) > 1 for node in family}


def _inserted(graph: Graph, parameter: Node) -> Node:
    for operand in parameter.inputs:
        _inserted(graph, operand)
    return graph.insert(parameter)


def _joined_bias(graph: Graph, family: list[Node]) -> Node | None:
    if not any(layer.named for layer in family):
        return None
    biases = []
    for layer in family:
        zeros = np.zeros(evaluate(layer.shape[-1], {}), FLOAT32)
        biases.append(_inserted(graph, layer.named["bias"]) if layer.named else graph.add_constant(zeros))
    weights = [weight for weight in map(graph.weight_of, biases) if weight is not None]
    if len(weights) == len(biases):
        return graph.add_constant(np.concatenate([weight.values() for weight in weights]))
    return graph.add(Concat(0), *biases)  # on each call, so that a write to one takes effect


def _joined(graph: Graph, x: Node, family: list[Node]) -> dict[Node, Node]:
    """Add the joint product, and return each layer's columns of it."""
    graph.source = Source()
    bias = _joined_bias(graph, family)
    graph.source = reduce(Source.followed_by, [layer.source for layer in family])
    joint = graph.add(family[0].op, x, *[graph.insert(layer.operands[1]) for layer in family], bias=bias)
    columns = {}
    start: Size = 0
    for layer in family:
        columns[layer] = graph.add(Slice(joint.rank - 1, start, layer.shape[-1]), joint)
        start = start + layer.shape[-1]
    return columns
