"""What the tools and adapters know of attention."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._planning.spec import Arguments, Extra, Gradient, OpSpec, Samples, Trial, declare
from ..._planning.splits import Heads
from ..._storage.operands import FLOAT32, FLOAT64, DType
from ..._storage.sparse import Shape
from ..sampling import Dice, both_directions, generated, normal, random_csr
from . import scaled_dot_product_attention, scaled_dot_product_attention_backward


def _shape(arguments: Arguments) -> Shape:
    """Return the result's shape from sizes that may be symbolic. Those that don't fit are the op's to refuse."""
    query, key, value = (tuple(arguments[name].shape) for name in ("query", "key", "value"))
    batch = []
    for axis in range(-max(len(query), len(key), len(value)), -2):
        sizes = [shape[axis] for shape in (query, key, value) if len(shape) >= -axis]
        is_grouped = axis == -3 and arguments["enable_gqa"] and len(query) > 2
        batch.append(sizes[0] if is_grouped else next((size for size in sizes if size != 1), 1))
    return (*batch, *query[-2:-1], *value[-1:])


def _arguments(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    if x.ndim != 2:
        raise ValueError(f"attention takes the array as its (L, S) mask, so it must be 2-D, got shape {x.shape}")
    *batch, _, width = shape or (1, 0, 64)
    query, key, value = (
        normal((*batch, length, width), dtype, start) for start, length in enumerate((*x.shape, x.shape[1]))
    )
    return {"query": query, "key": key, "value": value, "attn_mask": x.astype(bool)}


def _decoding(dice: Dice) -> Arguments:
    keys = dice.size(64, 8000)
    width = dice.pick(32, 64, 128)
    heads = min(max(dice.size(1e5, 4e6) // (keys * width), 1), 32)
    query, key, value = (normal((heads, rows, width), FLOAT32, rows) for rows in (dice.size(1, 8), keys, keys))
    mask = random_csr(query.shape[1], keys, dice.density(), FLOAT32).toarray() != 0 if dice.chance(0.5) else None
    return {"query": query, "key": key, "value": value, "attn_mask": mask}


def _masked(spec: OpSpec, dice: Dice) -> Arguments:
    length = dice.size(16, 2200)
    width = dice.pick(8, 16, 32, 64, 64, 64, 128)
    heads = min(max(dice.size(1e7, 3e8) // (length**2 * (width + 16)), 1), 32)
    arguments = generated(spec, (1, heads, length, width), dice.density(length**2), FLOAT32, dice.chance(0.4))
    if dice.chance(0.2):
        arguments |= {"attn_mask": None, "window": (dice.size(1, 100), dice.pick(0, 8))}
    elif isinstance(mask := arguments["attn_mask"], np.ndarray) and dice.chance(0.3):
        arguments["attn_mask"] = np.where(mask, normal(mask.shape, FLOAT32), -np.inf)
    if dice.chance(0.2):
        arguments |= {"dropout_p": 0.1, "seed": 0}
    if dice.chance(0.1):
        arguments["softcap"] = 30.0
    return arguments


def _trials(spec: OpSpec, dice: Dice) -> Iterator[Trial]:
    yield from both_directions(spec, _decoding(dice) if dice.chance(0.2) else _masked(spec, dice), dice)


declare(
    forward=scaled_dot_product_attention,
    backward=scaled_dot_product_attention_backward,
    arrays=("query", "key", "value", "attn_mask", "edge_bias", "query_offset"),
    gradients=(
        Gradient("query"),
        Gradient("key"),
        Gradient("value"),
        Gradient("attn_mask", "need_dbias"),  # the fourth result is that of whichever is the bias
        Gradient("edge_bias", "need_dbias"),
    ),
    split=Heads(),
    shape=_shape,
    samples=Samples((1, 2, 1024, 64), "N,heads,L,E", lambda shape: (shape[2], shape[2]), _arguments, _trials),
    output_as="output",
    extra=Extra("return_lse", "lse", FLOAT64, lambda shape: shape[:-1], is_kept=True),
)
