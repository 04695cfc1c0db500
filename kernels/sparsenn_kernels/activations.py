"""GELU and SiLU. Each is x times a gate that rises from 0 to 1, and so has the slope `gate + x * gate'`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from .drivers.elementwise import dense_map
from .lang.math import decay, erfc_reach, scaled_erfc
from .lang.vector import maximum, minimum, multiply_add, select
from .runtime.launch import RangeKernel

_LINEAR = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the sigmoid of 2 u
_CUBIC = 0.044715 * _LINEAR
_SATURATED = 30.0  # the tanh gate is exactly 0 or 1 from here on, and the cube can't overflow


class Activation(NamedTuple):
    forward: RangeKernel
    backward: RangeKernel


def _normal_gate(x: Any) -> tuple[Any, Any]:
    """The normal distribution, and its density. Through erfc, the lower tail keeps its relative accuracy."""
    bell = decay(x * (x * -0.5))
    tail = (bell * 0.5) * scaled_erfc(minimum(erfc_reach(x), abs(x) * math.sqrt(0.5)))
    return select(x < 0, tail, 1 - tail), bell * (1 / math.sqrt(2 * math.pi))


def _sigmoid_gate(x: Any) -> tuple[Any, Any]:
    small = decay(-abs(x))
    upper = 1 / (small + 1)
    lower = small * upper
    return select(x < 0, lower, upper), lower * upper


def _tanh_gate(x: Any) -> tuple[Any, Any]:
    x = minimum(_SATURATED, maximum(-_SATURATED, x))
    square = x * x
    gate, slope = _sigmoid_gate(x * multiply_add(square, _CUBIC, _LINEAR))
    return gate, slope * multiply_add(square, 3 * _CUBIC, _LINEAR)


def _gated(name: str, gate: Callable[[Any], tuple[Any, Any]]) -> Activation:
    def forward(x: Any) -> Any:
        return x * gate(x)[0]

    def backward(dy: Any, x: Any) -> Any:
        value, slope = gate(x)
        return select(dy == 0, 0, dy * multiply_add(x, slope, value))  # as an unstored `dy` gives, whatever `x` is

    return Activation(dense_map(f"{name}_forward", forward), dense_map(f"{name}_backward", backward))


def _clamped(x: Any, most: float) -> Any:
    return minimum(most, maximum(0, x))


# What a product's epilogue can end with. NaN passes through each.
FORMULAS: dict[str, Callable[[Any], Any]] = {
    "relu": lambda x: maximum(0, x),
    "relu6": lambda x: _clamped(x, 6),
    "gelu": lambda x: x * _normal_gate(x)[0],
    "gelu_tanh": lambda x: x * _tanh_gate(x)[0],
    "silu": lambda x: x * _sigmoid_gate(x)[0],
    "sigmoid": lambda x: _sigmoid_gate(x)[0],
    "hardsigmoid": lambda x: _clamped(x + 3, 6) * (1 / 6),
    "hardswish": lambda x: x * _clamped(x + 3, 6) * (1 / 6),
}
GELU, GELU_TANH, SILU = _gated("gelu", _normal_gate), _gated("gelu_tanh", _tanh_gate), _gated("silu", _sigmoid_gate)
