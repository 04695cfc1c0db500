"""The elementwise functions' NumPy references. The kernel's table, with the same names, is in `model/formula.py`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..types import BFLOAT16, FLOAT16, FLOAT32, Array, DType

COMPARISONS = frozenset(["equal", "not_equal", "less", "less_equal"])


def converted(x: Array, dtype: DType) -> Array:
    """Return `x.astype(dtype)`, where either type may be bfloat16."""
    if x.dtype == dtype:
        return x
    if x.dtype == BFLOAT16:
        widened = np.asarray(x["bfloat16"].astype(np.uint32) << np.uint32(16)).view(FLOAT32)
        return widened.astype(dtype, copy=False)
    if dtype == BFLOAT16:
        bits = np.asarray(x, FLOAT32).view(np.uint32).astype(np.uint64)
        to_even = (bits + (bits >> 16 & 1) + 0x7FFF) >> 16
        return np.where(np.isnan(x), 0x7FC0, to_even).astype(np.uint16).view(BFLOAT16)
    return x.astype(dtype)


def _erf(x: Array) -> Any:
    import scipy.special  # slow to import, and rarely needed

    return scipy.special.erf(x).astype(x.dtype)


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _hardsigmoid(x: Array) -> Any:
    return np.clip(x + 3, 0, 6) / 6


REFERENCES: dict[str, Callable[..., Any]] = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda x: x * _hardsigmoid(x),
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "multiply_add": lambda a, b, c: a * b + c,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "negative": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "tanh": np.tanh,
    "erf": _erf,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "where": np.where,
    "round_to_float16": lambda x: x.astype(FLOAT16).astype(x.dtype),
    "round_to_bfloat16": lambda x: converted(converted(x, BFLOAT16), x.dtype),
}
