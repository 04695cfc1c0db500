"""The plain NumPy or SciPy way of doing an op, to time beside ours. An op need not have one.

Each takes the arguments of the op's samples, and returns NotImplemented for those that it has no way for.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import scipy.special

WAYS: dict[str, Callable[..., Any]] = {}


def _way(function: Callable[..., Any]) -> Callable[..., Any]:
    WAYS[function.__name__] = function
    return function


def _dense_way(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def if_dense(**arguments: Any) -> Any:
        return NotImplemented if any(map(scipy.sparse.issparse, arguments.values())) else function(**arguments)

    WAYS[function.__name__] = if_dense
    return function


@_way
def relu(x: Any) -> Any:
    return x.maximum(0) if scipy.sparse.issparse(x) else np.maximum(x, 0)


@_way
def relu_backward(dy: Any, x: Any) -> Any:
    return dy.multiply(x > 0) if scipy.sparse.issparse(dy) else dy * (x > 0)


@_way
def dropout(x: Any, p: float, seed: int) -> Any:
    values = x.data if scipy.sparse.issparse(x) else x
    kept = values * (np.random.default_rng(seed).random(values.shape, np.float32) >= p) / (1 - p)
    return type(x)((kept, x.indices, x.indptr), x.shape) if scipy.sparse.issparse(x) else kept


@_way
def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return x @ weight.T if bias is None else x @ weight.T + bias


@_way
def linear_backward(dy: Any, x: Any, weight: Any, need_dx: bool = True) -> Any:
    if scipy.sparse.issparse(weight):  # its gradient would be dense
        return NotImplemented
    rows = dy.reshape(-1, dy.shape[-1])
    return dy @ weight if need_dx else None, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0)


@_dense_way
def softmax(x: Any) -> Any:
    return scipy.special.softmax(x, -1)


@_dense_way
def softmax_backward(dy: Any, y: Any) -> Any:
    return y * (dy - (dy * y).sum(-1, keepdims=True))


@_dense_way
def log_softmax(x: Any) -> Any:
    return scipy.special.log_softmax(x, -1)


@_dense_way
def gelu(x: Any) -> Any:
    return x * scipy.special.ndtr(x)


@_dense_way
def silu(x: Any) -> Any:
    return x * scipy.special.expit(x)


@_dense_way
def layer_norm(x: Any, normalized_shape: Any, weight: Any = 1, bias: Any = 0) -> Any:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight + bias


@_dense_way
def scaled_dot_product_attention(query: Any, key: Any, value: Any, attn_mask: Any) -> Any:
    scores = query @ key.swapaxes(-1, -2) / math.sqrt(query.shape[-1])
    return scipy.special.softmax(np.where(attn_mask, scores, np.finfo(scores.dtype).min), -1) @ value


@_dense_way
def max_pool2d(x: Any, kernel_size: int, input_shape: Any) -> Any:
    tensor = x.reshape(input_shape or x.shape)
    height, width = (size - size % kernel_size for size in tensor.shape[-2:])
    taps = [tensor[..., i:height:kernel_size, j:width:kernel_size] for i, j in np.ndindex(kernel_size, kernel_size)]
    return np.maximum.reduce(taps)
