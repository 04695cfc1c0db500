"""Finds the values that no longer hold the model's own features, which `precision="int16"` must not round.

The runtime follows that within a segment. This follows it through PyTorch's calls, for the segments' inputs.
"""

import re

from torch import fx

from .aten import NodeCalls, example, is_parameter, is_size_arithmetic, tensors_in

_PRODUCTS_AND_NORMS = re.compile(r"linear|matmul|(add|b|baddb)?mm|conv\w+|\w+_attention|(layer|rms|batch|group)_norm")


def rescaled_nodes(graph: fx.Graph, calls: dict[fx.Node, NodeCalls]) -> set[fx.Node]:
    raw: set[fx.Node] = set()
    for node in graph.nodes:
        names = [call.name for call in calls[node].calls] if node in calls else []
        if node.op == "placeholder":
            is_raw = bool(tensors_in(example(node))) and not is_parameter(node)
        elif is_size_arithmetic(node) or (names and _PRODUCTS_AND_NORMS.fullmatch(names[-1])):
            is_raw = False
        elif names == ["embedding"]:  # whose indices are no features
            is_raw = any(each in raw and _is_float(each) for each in node.all_input_nodes)
        else:
            is_raw = not raw.isdisjoint(node.all_input_nodes)
        if is_raw:
            raw.add(node)
    return set(graph.nodes) - raw


def _is_float(node: fx.Node) -> bool:
    return any(x.is_floating_point() for x in tensors_in(example(node)))
