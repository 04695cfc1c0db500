"""Attention and the linear layer."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from .._planning.dispatch import Path
from . import _context
from ._routing import apply, given


def _read_causal_bias(bias: CausalBias, tensors: dict[str, Any], options: dict[str, Any]) -> None:
    """Turn one of PyTorch's two causal mask objects into our options, or into a mask. Its own values mean nothing."""
    if options["is_causal"]:
        raise ValueError("scaled_dot_product_attention: attn_mask is a CausalBias, so is_causal must be False")
    queries = bias.seq_len_q
    keys = bias.seq_len_kv
    offset = keys - queries if bias.variant == CausalVariant.LOWER_RIGHT else 0
    is_offset_free = isinstance(options["query_offset"], int) and options["query_offset"] == 0
    if is_offset_free and offset == 0:
        options["is_causal"] = True
    elif (
        is_offset_free
        and options["window"] is None
        and (queries, keys) == (tensors["query"].shape[-2], tensors["key"].shape[-2])
        and _context.obstacle(list(tensors.values())) is None
    ):
        options |= {"is_causal": True, "query_offset": offset}
    else:
        tensors["attn_mask"] = torch.ones(queries, keys, dtype=torch.bool, device="cpu").tril(offset)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: tuple[int | None, int | None] | None = None,
    query_offset: int | Tensor = 0,
    seed: int | None = None,
    softcap: float | None = None,
    edge_bias: Tensor | None = None,
    path: Path = "auto",
) -> Tensor:
    """As `sparsenn.scaled_dot_product_attention`. It stays fused under dropout, and takes a sparse mask."""
    tensors = {"query": query, "key": key, "value": value}
    options: dict[str, Any] = {
        "dropout_p": dropout_p,
        "is_causal": is_causal,
        "scale": scale,
        "enable_gqa": enable_gqa,
        "window": window,
        "query_offset": query_offset,
        "seed": seed,
        "softcap": softcap,
        "path": path,
    }
    if attn_mask is not None:
        if isinstance(attn_mask, CausalBias):
            _read_causal_bias(attn_mask, tensors, options)
        else:
            tensors["attn_mask"] = attn_mask
    if edge_bias is not None:
        tensors["edge_bias"] = edge_bias
    if type(query_offset) is not int and isinstance(query_offset, Tensor):
        tensors["query_offset"] = options.pop("query_offset")
    result: Tensor = apply("scaled_dot_product_attention", tensors, options, p=dropout_p)
    return result


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, dx_on_pattern: bool = False, path: Path = "auto"
) -> Tensor:
    """As `sparsenn.linear`. A sparse weight gets a sparse gradient on its own pattern, and with `dx_on_pattern` so
    does a sparse input."""
    if isinstance(weight, Tensor) and weight.dim() == 1:
        y = linear(input, weight.unsqueeze(0), dx_on_pattern=dx_on_pattern, path=path).squeeze(-1)
        return y if bias is None else _add_bias(y, bias)
    if isinstance(bias, Tensor) and bias.dim() > 1:
        return _add_bias(linear(input, weight, dx_on_pattern=dx_on_pattern, path=path), bias)
    backward_options = None
    if dx_on_pattern:
        if isinstance(input, Tensor) and input.layout == torch.strided:
            raise ValueError("linear: dx_on_pattern=True needs a sparse input, got a dense one; leave it out")
        backward_options = {"dx_on_pattern": dx_on_pattern}
    tensors = given({"x": input, "weight": weight}, bias=bias)
    result: Tensor = apply("linear", tensors, {"path": path}, backward_options=backward_options)
    return result


def _add_bias(y: Tensor, bias: Tensor) -> Tensor:
    sizes = zip(reversed(bias.shape), reversed(y.shape), strict=False)
    if bias.dim() > y.dim() or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(f"linear: bias must broadcast to the result's shape {tuple(y.shape)}, got {tuple(bias.shape)}")
    return y + bias
