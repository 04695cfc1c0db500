"""Scaled dot-product attention."""

from typing import Any

from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._storage.operands import operand
from ..._storage.result import OutFormat
from ..._storage.sparse import Array
from ..seeds import OFF, dropout_settings
from .drafts import draft_backward, draft_forward
from .masks import checked_edges

Window = tuple[int | None, int | None] | None
# An integer offset, like the seed, is no part of a plan's key, so that each step of decoding finds the same plan.
_OPERANDS = ("query", "key", "value", "attn_mask?", "edge_bias?", "query_offset?")
_forward = Planner("scaled_dot_product_attention", draft_forward, *_OPERANDS)
_backward = Planner("scaled_dot_product_attention_backward", draft_backward, "dy", "output?", "lse?", *_OPERANDS)


@op
def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: Window = None,
    query_offset: Any = 0,
    seed: int | None = None,
    softcap: float | None = None,
    edge_bias: Any = None,
    return_lse: bool = False,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """`dropout(softmax(query @ key.T * scale + mask)) @ value`, without ever holding the L × S weights.

    Shapes are `(..., L, E)`, `(..., S, E)` and `(..., S, Ev)`. `attn_mask` is dense boolean (True attends),
    dense float (added to the scores) or sparse boolean `(..., L, S)`; `edge_bias` adds a value for each entry of
    a CSR mask. Before either, `softcap` makes each score `softcap * tanh(score / softcap)`. Query `i` stands at
    key position `i + query_offset`: `is_causal` allows keys up to there, and `window=(left, right)` keys that near.
    An excluded key never affects a row, and a row with no key gives zeros. With `return_lse`, also returns
    each row's float64 log-sum-exp, which saves the backward op a pass.

    >>> import numpy as np, sparsenn
    >>> zeros, value = np.zeros((3, 1)), np.array([[1.0], [2.0], [3.0]])
    >>> sparsenn.scaled_dot_product_attention(zeros, zeros, value, is_causal=True).ravel()
    array([1. , 1.5, 2. ])
    """
    if edge_bias is not None:
        attn_mask, edge_bias = checked_edges(attn_mask, edge_bias)
    offsets = None if type(query_offset) is int else operand("query_offset", query_offset)
    operands = (query, key, value, attn_mask, edge_bias, offsets)
    is_undropped = seed is None and type(dropout_p) is float and not dropout_p
    dropout = OFF if is_undropped else dropout_settings("dropout_p", dropout_p, True, seed, 0, False)
    options: tuple[Any, ...] = ()  # the defaults, which cost a small call nothing to look up
    are_flags_off = is_causal is False and enable_gqa is False and return_lse is False
    if not (is_undropped and are_flags_off and scale is None and window is None and softcap is None):
        options = (return_lse, dropout.threshold > 0, is_causal, scale, enable_gqa, window, softcap)
    return _forward.run(operands, options, path, out, out_format, query_offset, dropout, [])


@op
def scaled_dot_product_attention_backward(
    dy: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: Window = None,
    query_offset: Any = 0,
    seed: int | None = None,
    softcap: float | None = None,
    edge_bias: Any = None,
    need_dbias: bool = False,
    output: Any = None,
    lse: Any = None,
    path: Path = "auto",
) -> tuple[Array, ...]:
    """The gradients `(dq, dk, dv)` of `scaled_dot_product_attention`, given the same arguments and seed.

    With `need_dbias`, a fourth is that of `edge_bias`, or else of a float `attn_mask`, in its own shape.
    Unless both the forward call's `output` and its `lse` are given, they are computed again.

    >>> import numpy as np, sparsenn
    >>> dy, x = np.ones((2, 1)), np.zeros((2, 1))
    >>> dq, dk, dv = sparsenn.scaled_dot_product_attention_backward(dy, x, x, x, is_causal=True)
    >>> dv.ravel()
    array([1.5, 0.5])
    """
    if edge_bias is not None:
        attn_mask, edge_bias = checked_edges(attn_mask, edge_bias)
    offsets = None if type(query_offset) is int else operand("query_offset", query_offset)
    operands = (dy, output, lse, query, key, value, attn_mask, edge_bias, offsets)
    dropout = dropout_settings("dropout_p", dropout_p, True, seed, 0, True)
    options = (need_dbias, dropout.threshold > 0, is_causal, scale, enable_gqa, window, softcap)
    gradients: tuple[Array, ...] = _backward.run(operands, options, path, None, None, query_offset, dropout, [])
    return gradients
