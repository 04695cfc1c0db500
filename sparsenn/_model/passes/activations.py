"""Finds activations that a model spells out in small ops, such as GELU, however it groups them.

An expression of one value is multiplied out into a polynomial, whose factors are that value and functions of other
such polynomials. It is an activation if its polynomial is the activation's own.
"""

import math
from collections import defaultdict
from typing import Any

from ..compose import apply
from ..graph import Graph, Node
from .rewriting import Rewriter, function_of, rewrite

_Polynomial = dict[tuple[Any, ...], float]  # from sorted factors to their coefficient
_X: _Polynomial = {("x",): 1.0}
_GATES = frozenset(["erf", "tanh", "sigmoid", "relu6", "hardsigmoid", "minimum"])  # each activation has one
_MOST_NODES = 12


def _number(value: float) -> _Polynomial:
    return {(): value}


def _sum(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    return {factors: left.get(factors, 0) + right.get(factors, 0) for factors in left.keys() | right.keys()}


def _product(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    result: _Polynomial = defaultdict(float)
    for left_factors, left_coefficient in left.items():
        for right_factors, right_coefficient in right.items():
            result[tuple(sorted(left_factors + right_factors, key=repr))] += left_coefficient * right_coefficient
    return dict(result)


def _scaled(polynomial: _Polynomial, factor: float) -> _Polynomial:
    return _product(polynomial, _number(factor))


def _key(polynomial: _Polynomial) -> tuple[Any, ...]:
    """Coefficients are compared to six digits, since a model holds them in float32."""
    return tuple(sorted([(repr(factors), f"{coefficient:.5e}") for factors, coefficient in polynomial.items()]))


def _of(function: str, argument: _Polynomial) -> _Polynomial:
    if function == "hardsigmoid":
        return _scaled(_of("relu6", _sum(argument, _number(3))), 1 / 6)
    return {((function, _key(argument)),): 1.0}


def _gelu(gate: _Polynomial) -> _Polynomial:
    return _product(_scaled(_X, 0.5), _sum(_number(1), gate))


_CUBIC = _sum(_X, _scaled(_product(_X, _product(_X, _X)), 0.044715))
_ACTIVATIONS = {
    _key(_gelu(_of("erf", _scaled(_X, math.sqrt(0.5))))): "gelu",
    _key(_gelu(_of("tanh", _scaled(_CUBIC, math.sqrt(2 / math.pi))))): "gelu_tanh",
    _key(_product(_X, _of("sigmoid", _X))): "silu",
    _key(_of("hardsigmoid", _X)): "hardsigmoid",
    _key(_product(_X, _of("hardsigmoid", _X))): "hardswish",
}


class _NotOfOneValue(Exception):
    pass


def _multiplied_out(rewriter: Rewriter, node: Node, x: Node, depth: int = 0) -> _Polynomial:
    if node is x:
        return _X
    number = rewriter.graph.number_of(node)
    if number is not None:
        return _number(number)
    function = function_of(node)
    if function is None or depth > _MOST_NODES:
        raise _NotOfOneValue

    def of(operand: Node) -> _Polynomial:
        return _multiplied_out(rewriter, operand, x, depth + 1)

    if function == "add":
        return _sum(*map(of, node.operands))
    if function == "multiply":
        left, right = map(of, node.operands)
        if len(left) * len(right) > _MOST_NODES:
            raise _NotOfOneValue
        return _product(left, right)
    match rewriter.number_beside(node, "divide"):
        case (dividend, divisor) if divisor:
            return _scaled(of(dividend), 1 / divisor)
    match rewriter.number_beside(node, "minimum"):
        case (clamped, top) if top > 0 and function_of(clamped) == "relu":
            return _scaled(_of("relu6", _scaled(of(clamped.operands[0]), 6 / top)), top / 6)
    if len(node.operands) == 1:
        return _of(function, of(node.operands[0]))
    raise _NotOfOneValue


def _nearest_ancestors(rewriter: Rewriter, node: Node) -> list[Node]:
    found = [node]
    for known in found:
        if function_of(known) and len(found) <= _MOST_NODES:
            found += [
                x for x in dict.fromkeys(known.operands) if x not in found and rewriter.graph.number_of(x) is None
            ]
    return found


def _as_activation(rewriter: Rewriter, node: Node) -> Node | None:
    if function_of(node) not in ("multiply", "divide", "add", "minimum"):
        return None
    nearby = _nearest_ancestors(rewriter, node)
    if not any(function_of(each) in _GATES for each in nearby):
        return None
    for x in nearby[1:]:
        try:
            activation = _ACTIVATIONS.get(_key(_multiplied_out(rewriter, node, x)))
        except _NotOfOneValue:
            continue
        if activation and x.shape == node.shape:
            rewriter.call_it(activation)
            return apply(rewriter.graph, activation, x)
    return None


def find_activations(graph: Graph) -> Graph:
    return rewrite(graph, _as_activation)
