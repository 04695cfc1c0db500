"""Finds the raw values: those that follow from the model's input with no product or norm between.

`precision="int16"` keeps float32 for a layer that reads one. The runtime follows them within a segment. This follows
them through PyTorch's own calls, up to the segments' inputs.
"""

import re

from torch import fx

from .aten import NodeCalls, example, is_parameter, is_size_arithmetic, tensors_in
from .effects import Effects

_PRODUCTS_AND_NORMS = re.compile(
    r"linear|matmul|(add|b|baddb)?mm|conv\w+|\w+_attention|(layer|rms|batch|group|instance)_norm"
)
_GATHERS = ("embedding", "index", "index_select", "gather")


def raw_nodes(graph: fx.Graph, calls: dict[fx.Node, NodeCalls], effects: Effects) -> set[fx.Node]:
    raw: set[fx.Node] = set()
    for node in graph.nodes:
        last_call = calls[node].calls[-1].name if node in calls and calls[node].calls else ""
        if node.op == "placeholder":
            is_raw = bool(tensors_in(example(node))) and not is_parameter(node)
        elif is_size_arithmetic(node) or _PRODUCTS_AND_NORMS.fullmatch(last_call):
            is_raw = False
        elif last_call in _GATHERS and _is_float(node):  # whose indices are no features
            is_raw = any(each in raw and _is_float(each) for each in node.all_input_nodes)
        else:
            is_raw = not raw.isdisjoint(node.all_input_nodes)
        if is_raw:
            raw.update([node, *effects.changed_by(node)])
    return raw


def _is_float(node: fx.Node) -> bool:
    return any(x.is_floating_point() for x in tensors_in(example(node)))
