"""The rules of elementwise functions, comparisons and conversions."""

import math
from functools import partial
from typing import Any

import numpy as np
import torch

from ...._model import compose
from ...._model.graph import Node
from ...._model.ops import Opaque, Slice
from ...._model.sizes import Expression
from ...._model.types import BOOL, FLOAT32, Array
from ..aten import AtenCall
from .site import Declined, Rule, Site, axis_of, number, require

Operand = Node | float


def _require_plain_broadcasting(site: Site, operands: tuple[Operand, ...]) -> None:
    """Decline to broadcast a symbolic size that happens to be 1. The runtime broadcasts only a literal 1."""
    for operand in operands:
        for own, result in zip(reversed(getattr(operand, "shape", ())), reversed(site.shape), strict=False):
            may_stretch = isinstance(own, Expression) and own != result and site.hint(own) == 1
            require(not may_stretch, "it may broadcast a size that is computed")


def _function(name: str, site: Site, *operands: Operand) -> Node:
    require(site.dtype == FLOAT32, "it isn't on floats")
    _require_plain_broadcasting(site, operands)
    return compose.apply(site.graph, name, *map(site.floats, operands))


def _unary(name: str, site: Site, x: Node) -> Node:
    return _function(name, site, x)


def _binary(name: str, site: Site, x: Node, other: Operand, alpha: float = 1, rounding_mode: None = None) -> Node:
    require(rounding_mode is None, "it rounds")
    if alpha != 1:
        other = _function("multiply", site, other, alpha) if isinstance(other, Node) else number(other) * number(alpha)
    return _function(name, site, x, other)


def _subtracted_from(site: Site, x: Node, other: Operand) -> Node:
    return _function("subtract", site, other, x)


def _power(site: Site, x: Node, exponent: float) -> Node:
    require(isinstance(x, Node) and site.dtype == FLOAT32, "it isn't a power of floats")
    power = compose.power(site.graph, site.floats(x), number(exponent))
    if power is None:
        raise Declined("its exponent is unusual")
    return power


def _gelu(site: Site, x: Node, approximate: str = "none") -> Node:
    return _function("gelu" if approximate == "none" else "gelu_tanh", site, x)


def _clamp(site: Site, x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if (min, max) == (0, 6):
        return _function("relu6", site, x)
    x = x if min is None else _function("maximum", site, x, min)
    return x if max is None else _function("minimum", site, x, max)


def _hardtanh(site: Site, x: Node, min_val: float = -1, max_val: float = 1) -> Node:
    return _clamp(site, x, min_val, max_val)


def _leaky_relu(site: Site, x: Node, negative_slope: float = 0.01) -> Node:
    return compose.leaky_relu(site.graph, site.floats(x), number(negative_slope))


def _prelu(site: Site, x: Node, weight: Node) -> Node:
    column = () if weight.shape in ((), (1,)) else (*weight.shape, *[1] * (x.rank - 2))
    return compose.leaky_relu(site.graph, site.floats(x), compose.reshape(site.graph, site.floats(weight), column))


def _elu(site: Site, x: Node, alpha: float = 1) -> Node:
    below = _function("multiply", site, _function("subtract", site, _function("exp", site, x), 1), alpha)
    return _where(site, compose.apply(site.graph, "less", 0, site.floats(x)), x, below)


def _softplus(site: Site, x: Node) -> Node:
    return compose.softplus(site.graph, site.floats(x))


def _mish(site: Site, x: Node) -> Node:
    return _function("multiply", site, x, _function("tanh", site, _softplus(site, x)))


def _glu(site: Site, x: Node, dim: int = -1) -> Node:
    axis = axis_of(x, dim)
    half = site.shape[axis]
    values = site.graph.add(Slice(axis, 0, half), x)
    gates = site.graph.add(Slice(axis, half, half), x)
    return _function("multiply", site, values, _function("sigmoid", site, gates))


def _addcmul(site: Site, x: Node, tensor1: Node, tensor2: Node, value: float = 1) -> Node:
    return _binary("add", site, x, _function("multiply", site, tensor1, tensor2), alpha=value)


def _where(site: Site, condition: Node, self: Operand, other: Operand) -> Node:
    require(site.dtype == FLOAT32 and condition.dtype == BOOL, "it isn't on floats")
    _require_plain_broadcasting(site, (condition, self, other))
    largest = torch.finfo(site.call.result.dtype).max
    numbers = [number(x) for x in (self, other) if not isinstance(x, Node)]
    require(not any(largest < abs(x) < math.inf for x in numbers), "its number overflows its type")
    choices = [site.floats(x) if isinstance(x, Node) else site.graph.add_scalar(number(x)) for x in (self, other)]
    return compose.apply(site.graph, "where", condition, *choices)


def _masked_fill(site: Site, x: Node, mask: Node, value: Operand) -> Node:
    return _where(site, mask, value, x)


def _comparison(name: str, site: Site, x: Node, other: Operand, *, is_swapped: bool = False) -> Node:
    """Compare float32 values. PyTorch rounds a number to a 16-bit tensor's type first, so those are left to it."""
    operands = site.call.operands
    are_exact = all(each.dtype in (torch.float32, torch.bool) for each in operands)
    require(are_exact and site.dtype == BOOL, "it doesn't compare float32")
    _require_plain_broadcasting(site, (x, other))
    pair = (other, x) if is_swapped else (x, other)
    return compose.apply(site.graph, name, *map(site.floats, pair))


def _logical(name: str, site: Site, x: Node, other: Node) -> Node:
    """Combine truth values. They are 0 and 1 to the kernel, so "and" is their minimum."""
    require(all(isinstance(each, Node) and each.dtype == BOOL for each in (x, other)), "it isn't on truth values")
    _require_plain_broadcasting(site, (x, other))
    return compose.cast(site.graph, compose.apply(site.graph, name, site.floats(x), site.floats(other)), BOOL)


def _not(site: Site, x: Node) -> Node:
    require(x.dtype == BOOL, "it isn't on truth values")
    return compose.apply(site.graph, "equal", site.floats(x), 0)


def _converted(site: Site, x: Node, **options: Any) -> Node:
    """Convert or copy. The result's own type and strides say all that the options do."""
    if site.call.result.dtype == site.call.first.dtype:
        return x
    require(site.dtype in (FLOAT32, BOOL), "it isn't on floats")
    return compose.cast(site.graph, site.floats(x), site.dtype)


def _dropout(site: Site, x: Node, p: float, train: bool) -> Node:
    require(not train, "it drops at random")
    return x


def is_pointwise(call: AtenCall) -> bool:
    """Return whether a call is a function of each position's float32 values, with only numbers beside them."""
    tags = call.op.tags
    is_plain = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags and not call.written
    return is_plain and all(x.dtype == torch.float32 for x in (*call.operands, call.result))


def on_kept_tokens(site: Site, first: Any, **others: Any) -> Node:
    """Add a pointwise call that PyTorch makes between two programs, on the tokens that aren't padding."""
    arguments = dict(zip(site.call.arguments, [first, *others.values()], strict=True))
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Node)}
    settings = {name: value for name, value in arguments.items() if name not in tensors}
    require(all(isinstance(value, int | float | str | None) for value in settings.values()), "a setting is computed")
    _require_plain_broadcasting(site, tuple(tensors.values()))
    function = partial(_call_on_arrays, site.call.op, list(tensors), settings)
    return site.graph.add(Opaque(function, FLOAT32, site.shape, path="torch", is_elementwise=True), *tensors.values())


def _call_on_arrays(op: Any, names: list[str], settings: dict[str, Any], *arrays: Array) -> Array:
    tensors = [torch.from_numpy(np.require(array, requirements="W")) for array in arrays]
    result: Array = op(**dict(zip(names, tensors, strict=True)), **settings).numpy()
    return result


_SAME_NAMES = ("relu", "relu6", "silu", "sigmoid", "hardsigmoid", "hardswish", "tanh", "erf", "exp", "log", "log1p")
RULES: dict[str, Rule] = {
    **{name: partial(_unary, name) for name in (*_SAME_NAMES, "sqrt", "rsqrt", "abs")},
    "neg": partial(_unary, "negative"),
    "add": partial(_binary, "add"),
    "sub": partial(_binary, "subtract"),
    "mul": partial(_binary, "multiply"),
    "div": partial(_binary, "divide"),
    "true_divide": partial(_binary, "divide"),
    "maximum": partial(_binary, "maximum"),
    "minimum": partial(_binary, "minimum"),
    "rsub": _subtracted_from,
    "addcmul": _addcmul,
    "pow": _power,
    "square": partial(_power, exponent=2),
    "reciprocal": partial(_power, exponent=-1),
    "gelu": _gelu,
    **dict.fromkeys(["clamp", "clip", "clamp_min", "clamp_max"], _clamp),
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "prelu": _prelu,
    "elu": _elu,
    "softplus": _softplus,
    "mish": _mish,
    "glu": _glu,
    "where": _where,
    "masked_fill": _masked_fill,
    "eq": partial(_comparison, "equal"),
    "ne": partial(_comparison, "not_equal"),
    "lt": partial(_comparison, "less"),
    "le": partial(_comparison, "less_equal"),
    "gt": partial(_comparison, "less", is_swapped=True),
    "ge": partial(_comparison, "less_equal", is_swapped=True),
    **dict.fromkeys(["and", "bitwise_and", "logical_and"], partial(_logical, "minimum")),
    **dict.fromkeys(["or", "bitwise_or", "logical_or"], partial(_logical, "maximum")),
    **dict.fromkeys(["bitwise_not", "logical_not"], _not),
    **dict.fromkeys(["to", "_to_copy", "type_as", "contiguous", "clone", "detach", "alias"], _converted),
    **dict.fromkeys(["dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"], _dropout),
}
