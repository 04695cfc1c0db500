"""Scaled dot-product attention."""

from typing import Any

import numpy as np

from sparsenn_kernels.attention.problem import Softmaxed

from ..._arguments import flag
from ..._dispatch import Path, record
from ..._planning.public import op
from ..._storage.convert import to_dense
from ..._storage.operands import FLOAT64, operand, require_shape
from ..._storage.results import OutFormat, Result
from ..._storage.sparse import Array, Operand
from . import backward, forward
from .call import Call, Options
from .routes import choose_route

Window = tuple[int | None, int | None] | None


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
    return_lse: bool = False,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """`dropout(softmax(query @ key.T * scale + mask)) @ value`, without ever holding the L × S weights.

    Shapes are `(..., L, E)`, `(..., S, E)` and `(..., S, Ev)`. `attn_mask` is dense boolean (True attends),
    dense float (added to the scores) or sparse boolean `(L, S)`. Query `i` stands at key position
    `i + query_offset`: `is_causal` allows keys up to there, and `window=(left, right)` keys that near.
    An excluded key never affects a row, and a row with no key gives zeros. With `return_lse`, also returns
    each row's float64 log-sum-exp, which saves the backward op a pass.

    >>> import numpy as np, sparsenn
    >>> zeros, value = np.zeros((3, 1)), np.array([[1.0], [2.0], [3.0]])
    >>> sparsenn.scaled_dot_product_attention(zeros, zeros, value, is_causal=True).ravel()
    array([1. , 1.5, 2. ])
    """
    call = Call(
        query, key, value, Options(attn_mask, dropout_p, is_causal, scale, enable_gqa, window, query_offset, seed)
    )
    return_lse = flag("return_lse", return_lse)
    result = Result(call.layout.output_shape, call.dtype, [*call.inputs, call.mask], out=out, out_format=out_format)

    def run(chosen: str) -> Any:
        results = forward.attend(call, chosen, result.buffer())
        output = result.from_buffer()
        return (output, forward.to_lse(call, results)) if return_lse else output

    def nbytes(chosen: str) -> float:
        return result.buffered_nbytes + forward.workspace_bytes(call, chosen)

    choice = choose_route(call, "attention", path, run, nbytes, result.shape)
    record("scaled_dot_product_attention", choice)
    return choice.run()


def _saved(name: str, value: Any, shape: tuple[int, ...]) -> Operand | None:
    if value is None:
        return None
    saved = operand(name, value)
    require_shape(name, saved, shape, f"the forward call's {name}")
    if saved.dtype.kind != "f":
        raise TypeError(f"{name} must be the float array that the forward call returned, got {saved.dtype}")
    return saved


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
    output: Any = None,
    lse: Any = None,
    path: Path = "auto",
) -> tuple[Array, Array, Array]:
    """The gradients `(dq, dk, dv)` of `scaled_dot_product_attention`, given the same arguments and seed.

    Unless both the forward call's `output` and its `lse` are given, they are computed again.

    >>> import numpy as np, sparsenn
    >>> dy, x = np.ones((2, 1)), np.zeros((2, 1))
    >>> dq, dk, dv = sparsenn.scaled_dot_product_attention_backward(dy, x, x, x, is_causal=True)
    >>> dv.ravel()
    array([1.5, 0.5])
    """
    upstream = operand("dy", dy)
    call = Call(
        query,
        key,
        value,
        Options(attn_mask, dropout_p, is_causal, scale, enable_gqa, window, query_offset, seed),
        upstream,
    )
    shape = call.layout.output_shape
    require_shape("dy", upstream, shape, "the output")
    saved_output, saved_lse = _saved("output", output, shape), _saved("lse", lse, shape[:-1])

    def run(chosen: str) -> tuple[Array, Array, Array]:
        statistics = None if saved_lse is None else forward.from_lse(to_dense(saved_lse, FLOAT64), call.compute)
        if statistics is None or saved_output is None:
            results = forward.attend(call, chosen, np.empty(shape, call.compute), for_backward=True)
        else:
            results = Softmaxed(to_dense(saved_output, call.compute), *statistics)
        return backward.differentiate(call, chosen, upstream, results)

    def nbytes(chosen: str) -> float:
        return backward.total_bytes(call, chosen, upstream)

    choice = choose_route(call, "attention_backward", path, run, nbytes, call.inputs[0].shape)
    record("scaled_dot_product_attention_backward", choice)
    gradients: tuple[Array, Array, Array] = choice.run()
    return gradients
