"""Arithmetic, comparisons, activations and casts."""

import math
from functools import reduce

import numpy as np

from ..._model import compose
from ..._model.graph import Node
from ..._model.types import BOOL, FLOAT32
from .._known import truncated_divide
from .._tensors import numpy_type
from .call import Call, Untranslatable, has_more_outputs, translates

_FUNCTIONS = {
    "Abs": "abs",
    "Add": "add",
    "Equal": "equal",
    "Exp": "exp",
    "HardSwish": "hardswish",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Log": "log",
    "Mul": "multiply",
    "Neg": "negative",
    "Relu": "relu",
    "Sigmoid": "sigmoid",
    "Sqrt": "sqrt",
    "Sub": "subtract",
    "Tanh": "tanh",
    "Where": "where",
    "Xor": "not_equal",
}
_MIRRORED = {"Greater": "less", "GreaterOrEqual": "less_equal"}
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add", "Mean": "add"}
_IN_NUMPY = {"Ceil": np.ceil, "Cos": np.cos, "Floor": np.floor, "Round": np.rint, "Sign": np.sign, "Sin": np.sin}


@translates(*_FUNCTIONS)
def _function(call: Call) -> Node:
    return call.apply(_FUNCTIONS[call.node.operator], *call.given)


@translates(*_MIRRORED)
def _mirrored_comparison(call: Call) -> Node:
    return call.apply(_MIRRORED[call.node.operator], *reversed(call.given))


@translates(*_VARIADIC)
def _variadic(call: Call) -> Node:
    y = reduce(lambda left, right: call.apply(_VARIADIC[call.node.operator], left, right), call.given)
    return call.apply("divide", y, len(call.given)) if call.node.operator == "Mean" else y


@translates(*_IN_NUMPY)
def _numpy_function(call: Call) -> Node:
    return call.in_numpy(_IN_NUMPY[call.node.operator], call.x)


@translates("Erf")
def _erf(call: Call) -> Node:
    if call.x.dtype != FLOAT32:
        raise Untranslatable
    return call.apply("erf", call.x)


@translates("Div")
def _divide(call: Call) -> Node:
    if call.x.dtype == FLOAT32:
        return call.apply("divide", *call.given)
    return call.in_numpy(truncated_divide, *call.given)


@translates("Mod")
def _remainder(call: Call) -> Node:
    return call.in_numpy(np.fmod if call.attribute("fmod") else np.mod, *call.given)


@translates("Reciprocal")
def _reciprocal(call: Call) -> Node:
    return call.apply("divide", 1.0, call.x)


@translates("Pow")
def _power(call: Call) -> Node:
    x, exponent = call.given
    number = call.graph.number_of(exponent)
    if number is not None and x.dtype == FLOAT32 and exponent.rank <= x.rank and set(exponent.shape) <= {1}:
        y = compose.power(call.graph, x, number)
        if y is not None:
            return y
    return call.in_numpy(lambda base, power: np.power(base, power, dtype=float).astype(base.dtype), x, exponent)


@translates("And")
def _and(call: Call) -> Node:
    return call.apply("where", *call.given, False)


@translates("Or")
def _or(call: Call) -> Node:
    return call.apply("where", call.x, True, call.operand(1))


@translates("Not")
def _not(call: Call) -> Node:
    return call.apply("equal", call.x, False)


@translates("IsNaN")
def _is_nan(call: Call) -> Node:
    return call.apply("not_equal", call.x, call.x)


@translates("IsInf")
def _is_infinite(call: Call) -> Node:
    y = call.in_numpy(np.isinf, call.x, dtype=BOOL)
    if not call.attribute("detect_negative", 1):
        y = call.apply("where", call.apply("less", call.x, 0), False, y)
    if not call.attribute("detect_positive", 1):
        y = call.apply("where", call.apply("less", 0, call.x), False, y)
    return y


@translates("Clip")
def _clip(call: Call) -> Node:
    y = call.x
    for position, function in ((1, "maximum"), (2, "minimum")):
        bound = call.optional(position)
        if bound is not None:
            y = call.apply(function, y, call.reshape(bound, ()))
    return y


@translates("Gelu")
def _gelu(call: Call) -> Node:
    return call.apply("gelu_tanh" if call.attribute("approximate") == "tanh" else "gelu", call.x)


@translates("Swish")
def _swish(call: Call) -> Node:
    gate = call.apply("sigmoid", call.apply("multiply", call.x, call.attribute("alpha", 1.0)))
    return call.apply("multiply", call.x, gate)


@translates("HardSigmoid")
def _hard_sigmoid(call: Call) -> Node:
    slope = call.attribute("alpha", 0.2)
    offset = call.attribute("beta", 0.5)
    if math.isclose(slope, 1 / 6, rel_tol=1e-6) and offset == 0.5:
        return call.apply("hardsigmoid", call.x)
    line = call.apply("add", call.apply("multiply", call.x, slope), offset)
    return call.apply("minimum", call.apply("relu", line), 1.0)


@translates("LeakyRelu")
def _leaky_relu(call: Call) -> Node:
    return compose.leaky_relu(call.graph, call.x, call.attribute("alpha", 0.01))


@translates("PRelu")
def _parametric_relu(call: Call) -> Node:
    return compose.leaky_relu(call.graph, *call.given)


@translates("Elu")
def _elu(call: Call) -> Node:
    # exp(x) - 1 would cancel near 0, and 2 t / (1 - t) for t = tanh(x / 2) doesn't.
    half = call.apply("tanh", call.apply("multiply", call.x, 0.5))
    scaled = call.apply("multiply", half, 2 * call.attribute("alpha", 1.0))
    negative = call.apply("divide", scaled, call.apply("subtract", 1.0, half))
    return call.apply("where", call.apply("less", call.x, 0.0), negative, call.x)


@translates("Softplus")
def _softplus(call: Call) -> Node:
    return compose.softplus(call.graph, call.x)


@translates("Mish")
def _mish(call: Call) -> Node:
    return call.apply("multiply", call.x, call.apply("tanh", compose.softplus(call.graph, call.x)))


@translates("Cast", "CastLike", takes_any_number=True)
def _cast(call: Call) -> Node:
    return compose.cast(call.graph, call.x, numpy_type(call.node.element_type(call.node.outputs[0])))


@translates("Identity", takes_any_number=True)
def _identity(call: Call) -> Node:
    return call.x


@translates("Dropout", unless=has_more_outputs)
def _dropout(call: Call) -> Node:
    is_training = call.scalar(2, False)
    if is_training:
        raise Untranslatable
    return call.x
