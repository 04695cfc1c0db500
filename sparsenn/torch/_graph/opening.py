"""Spells out the calls into which PyTorch fuses its own transformer layers, so that the passes can see inside."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from .nodes import example, obstacle, substituted


def _attention(x: Any, width: int, heads: int, weights: list[Any], allowed: Any) -> Any:
    joint: Any = functional.linear(x, *weights[:2])
    parts = joint.unflatten(2, (3 * heads, width // heads)).transpose(1, 2)
    query, key, value = (parts[:, start : start + heads] for start in (0, heads, 2 * heads))
    attended = functional.scaled_dot_product_attention(query, key, value, allowed)
    return functional.linear(attended.transpose(1, 2).flatten(2), *weights[2:])


def _encoder_layer(x: Any, width: int, heads: int, *rest: Any) -> Any:
    *projections, uses_gelu, is_norm_first, eps = rest[:7]
    first_norm, second_norm, widening, narrowing = (rest[at : at + 2] for at in (7, 9, 11, 13))

    def attend(x: Any) -> Any:
        return _attention(x, width, heads, projections, rest[15])

    def feed_forward(x: Any) -> Any:
        wide = functional.linear(x, *widening)
        return functional.linear(functional.gelu(wide) if uses_gelu else functional.relu(wide), *narrowing)

    for block, (scale, shift) in [(attend, first_norm), (feed_forward, second_norm)]:
        if is_norm_first:
            x = block(functional.layer_norm(x, (width,), scale, shift, eps)) + x
        else:
            x = functional.layer_norm(block(x) + x, (width,), scale, shift, eps)
    return x


def _self_attention(query: Any, key: Any, value: Any, width: int, heads: int, *rest: Any) -> Any:
    return _attention(query, width, heads, list(rest[:4]), rest[4])


class _WithExamples(fx.proxy.GraphAppendingTracer):
    """Gives each new node its example, as Dynamo would have."""

    def __init__(self, replaced: fx.Node) -> None:
        super().__init__(replaced.graph)
        self._layers = replaced.meta.get("nn_module_stack")

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **keywords: Any) -> fx.Node:
        node = super().create_node(kind, target, args, kwargs, *rest, **keywords)
        function = getattr(Tensor, target) if kind == "call_method" else target
        value = function(*fx.map_arg(args, example), **fx.map_arg(kwargs, example))
        node.meta |= {"example_value": value, "nn_module_stack": self._layers}
        return node


def _spell_out(node: fx.Node, function: Callable[..., Any], mask_at: int, mask_type: Any, known: dict[Any, Any]) -> Any:
    """The fused calls take any nonzero in a mask for True, which excludes. Layers share a mask until a write."""
    tracer = _WithExamples(node)
    arguments: list[Any] = list(substituted(node.args, lambda used: fx.Proxy(used, tracer)))
    with node.graph.inserting_before(node), example(node.args[0]).fake_mode:
        if (mask := node.args[mask_at]) is not None:
            if (mask, mask_type) not in known:
                allowed = arguments[mask_at] == 0
                known[mask, mask_type] = (allowed[:, None, None] if mask_type == 1 else allowed).node  # 1 pads keys
            arguments[mask_at] = fx.Proxy(known[mask, mask_type], tracer)
        return function(*arguments).node


def spell_out(graph: fx.Graph) -> None:
    known: dict[Any, Any] = {}
    for node in list(graph.nodes):
        is_plain = node.op == "call_function" and node.args and not node.kwargs and not obstacle(node.args[0])
        if is_plain and node.target is torch._transformer_encoder_layer_fwd and len(node.args) == 20:
            node.replace_all_uses_with(_spell_out(node, _encoder_layer, 18, node.args[19], known))
            graph.erase_node(node)
        elif is_plain and node.target is torch._native_multi_head_attention and len(node.args) == 13:
            firsts = [user for user in node.users if user.args[1:] == (0,)]
            uses_weights = any(user.users for user in node.users if user not in firsts)
            if len(set(node.args[:3])) == 1 and len(firsts) == 1 and not uses_weights:
                firsts[0].replace_all_uses_with(_spell_out(node, _self_attention, 9, node.args[12], known))
                for unused in (*node.users, node):
                    graph.erase_node(unused)
        else:
            known = {}
