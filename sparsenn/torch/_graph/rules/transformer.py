"""The rules of attention, and of the calls into which PyTorch fuses its own transformer layers."""

import math
from functools import partial
from typing import Any

from ...._model import compose
from ...._model.graph import Node, Source
from ...._model.ops import Attention, Slice
from ...._model.types import BOOL
from .layers import layer_norm, linear
from .site import Rule, Site, number, require

_PROJECTIONS = ("qkv_weight", "qkv_bias", "proj_weight", "proj_bias")
_PADS_KEYS = 1  # a fused call's `mask_type`, for a mask of (samples, keys)


def _attention(
    site: Site,
    query: Node,
    key: Node,
    value: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    require(number(dropout_p) == 0, "it has dropout")
    require(attn_mask is None or not is_causal, "it has both a mask and is_causal")
    require(query.rank == key.rank == value.rank == 4, "it isn't on a batch of heads")
    require(query.shape[0] == key.shape[0] and key.shape[:2] == value.shape[:2], "it broadcasts its operands")
    require(enable_gqa or key.shape[1] in (1, query.shape[1]), "it broadcasts its operands")
    require(query.shape[2] != 1, "it has one query, for which PyTorch's needs no plan for each length")
    scale = 1 / math.sqrt(number(query.shape[3])) if scale is None else number(scale)
    is_boolean = attn_mask is not None and attn_mask.dtype == BOOL
    masks = {"allowed": attn_mask} if is_boolean else {"bias": site.floats(attn_mask)}
    return site.graph.add(Attention(scale, is_causal), *map(site.floats, (query, key, value)), **masks)


def _named(site: Site, name: str) -> Site:
    """Name the next ops in `trace`."""
    site.graph.source = Source((name,), site.graph.source.layers)
    return site


def _self_attention(
    site: Site, x: Node, heads: int, projections: list[Node], mask: Node | None, mask_type: Any
) -> Node:
    """Spell out fused self-attention. In its mask, any nonzero excludes."""
    graph = site.graph
    samples, length, width = x.shape
    if mask is not None:
        mask = compose.apply(_named(site, "eq").graph, "equal", site.floats(mask), 0)
        mask = compose.reshape(graph, mask, (samples, 1, 1, length)) if mask_type == _PADS_KEYS else mask
    qkv_weight, qkv_bias, out_weight, out_bias = projections
    joint = linear(_named(site, "linear"), x, qkv_weight, qkv_bias)
    by_token = compose.reshape(graph, joint, (samples, length, 3 * heads, width // heads))
    all_heads = compose.swap_axes(graph, by_token, 1, 2)  # (samples, 3 * heads, length, head width)
    query, key, value = (graph.add(Slice(1, start, heads), all_heads) for start in (0, heads, 2 * heads))
    attended = _attention(_named(site, "scaled_dot_product_attention"), query, key, value, mask)
    rows = compose.reshape(graph, compose.swap_axes(graph, attended, 1, 2), x.shape)
    return linear(_named(site, "linear"), rows, out_weight, out_bias)


def _multi_head_attention(
    site: Site,
    query: Node,
    key: Node,
    value: Node,
    embed_dim: int,
    num_head: int,
    mask: Node | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
    **projections: Node,
) -> Node:
    require(query is key is value and not need_weights, "it isn't self-attention, or returns its weights")
    return _self_attention(site, query, num_head, [projections[name] for name in _PROJECTIONS], mask, mask_type)


def _encoder_layer(
    site: Site,
    x: Node,
    embed_dim: int,
    num_heads: int,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    mask: Node | None = None,
    mask_type: int | None = None,
    **weights: Node,
) -> Node:
    def attend(x: Node) -> Node:
        projections = [weights[name] for name in _PROJECTIONS]
        return _self_attention(site, x, num_heads, projections, mask, mask_type)

    def feed_forward(x: Node) -> Node:
        wide = linear(_named(site, "linear"), x, weights["ffn_weight_1"], weights["ffn_bias_1"])
        activation = "gelu" if use_gelu else "relu"
        wide = compose.apply(_named(site, activation).graph, activation, wide)
        return linear(_named(site, "linear"), wide, weights["ffn_weight_2"], weights["ffn_bias_2"])

    def normalised(place: int, x: Node) -> Node:
        vectors = weights[f"norm_weight_{place}"], weights[f"norm_bias_{place}"]
        return layer_norm(_named(site, "layer_norm"), x, [embed_dim], *vectors, eps)

    x = site.floats(x)
    for place, block in enumerate([attend, feed_forward], 1):
        norm = partial(normalised, place)
        update = block(norm(x) if norm_first else x)
        x = compose.apply(_named(site, "add").graph, "add", update, x)
        x = x if norm_first else norm(x)
    return x


RULES: dict[str, Rule] = {
    "scaled_dot_product_attention": _attention,
    "_native_multi_head_attention": _multi_head_attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
}
