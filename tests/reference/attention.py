"""Attention."""

import math

import numpy as np

from .elementwise import dropout
from .softmax import softmax, softmax_gradient


def _attention(
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    window=None,
    query_offset=0,
    seed=None,
    softcap=None,
    edge_bias=None,
):
    if enable_gqa:
        key, value = (np.repeat(x, query.shape[-3] // x.shape[-3], axis=-3) for x in (key, value))
    batch = np.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    query, key, value = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (query, key, value))
    scale = 1 / math.sqrt(query.shape[-1] or 1) if scale is None else scale
    scores = query @ key.swapaxes(-1, -2) * scale
    cap_slopes = 1.0
    if softcap is not None:
        scores, cap_slopes = softcap * np.tanh(scores / softcap), 1 - np.tanh(scores / softcap) ** 2
    if edge_bias is not None:
        edges, attn_mask = attn_mask.nonzero(), np.full((*edge_bias.shape[:-1], *attn_mask.shape), -np.inf)
        attn_mask[(..., *edges)] = edge_bias
    ahead = np.arange(key.shape[-2]) - np.arange(query.shape[-2])[:, None] - np.asarray(query_offset)[..., None, None]
    allowed = np.ones(scores.shape, bool)
    left, right = window or (None, None)
    if is_causal:
        allowed &= ahead <= 0
    if left is not None:
        allowed &= ahead >= -left
    if right is not None:
        allowed &= ahead <= right
    if attn_mask is not None:
        attn_mask = attn_mask.toarray() if hasattr(attn_mask, "toarray") else np.asarray(attn_mask)
        allowed &= attn_mask if attn_mask.dtype == bool else attn_mask != -np.inf
        scores = scores if attn_mask.dtype == bool else scores + attn_mask
    scores = np.where(allowed, scores, -np.inf)
    factors = dropout(np.ones(scores.shape), dropout_p, seed=seed)
    return query, key, value, scale, scores, factors, cap_slopes


def attention(query, key, value, **options):
    _, _, value, _, scores, factors, _ = _attention(query, key, value, **options)
    return softmax(scores) * factors @ value


def attention_lse(query, key, value, **options):
    return np.logaddexp.reduce(_attention(query, key, value, **options)[4], axis=-1, initial=-np.inf)


def _summed_to(gradient, shape):
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    for axis, size in enumerate(shape):
        if gradient.shape[axis] != size:
            gradient = gradient.reshape(*shape[:axis], size, -1, *gradient.shape[axis + 1 :]).sum(axis + 1)
    return gradient


def attention_backward(dy, query, key, value, need_dbias=False, **options):
    q, k, v, scale, scores, factors, cap_slopes = _attention(query, key, value, **options)
    weights = softmax(scores)
    dbias = softmax_gradient(dy @ v.swapaxes(-1, -2) * factors, weights)
    dscores = dbias * cap_slopes * scale
    gradients, inputs = (
        [dscores @ k, dscores.swapaxes(-1, -2) @ q, (weights * factors).swapaxes(-1, -2) @ dy],
        [query, key, value],
    )
    if need_dbias and options.get("edge_bias") is not None:
        gradients, inputs = [*gradients, dbias[(..., *options["attn_mask"].nonzero())]], [*inputs, options["edge_bias"]]
    elif need_dbias:
        gradients, inputs = [*gradients, dbias], [*inputs, options["attn_mask"]]
    return tuple(_summed_to(gradient, x.shape) for gradient, x in zip(gradients, inputs, strict=True))
