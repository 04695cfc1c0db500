"""Finds what models spell out in many small calls: GELU, RMS norms, and attention.

A pattern is `(name, *arguments)`. A string among the arguments names a value, which must be the same wherever it is.
"""

import math
from collections.abc import Iterator
from typing import Any

from torch import fx

from . import matching
from .nodes import example, name_of, shape_of
from .sizes import Sizes

Found = dict[str, Any]
_SPELLINGS = {"iadd": "add", "imul": "mul", "itruediv": "truediv", "div": "truediv", "bmm": "matmul"}


def _gelu_by_tanh(inner: Any) -> list[Any]:
    gate = ("add", 1.0, ("tanh", inner))
    return [("mul", ("mul", 0.5, "x"), gate), ("mul", 0.5, ("mul", "x", gate)), ("mul", "x", ("mul", 0.5, gate))]


_ROOT, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_ACTIVATIONS = {
    "gelu_tanh": [
        *_gelu_by_tanh(("mul", _ROOT, ("add", "x", ("mul", _CUBIC, ("pow", "x", 3.0))))),
        *_gelu_by_tanh(("mul", ("mul", "x", _ROOT), ("add", 1.0, ("mul", ("mul", _CUBIC, "x"), "x")))),
    ],
    "gelu": [("mul", ("mul", "x", 0.5), ("add", 1.0, ("erf", ("truediv", "x", math.sqrt(2)))))],
    "silu": [("mul", "x", ("sigmoid", "x"))],
}
_RMS = ("mul", "x", ("rsqrt", ("add", ("mean", ("pow", "x", 2.0), "axis", True), "eps")))
_WEIGHED = ("matmul", ("softmax", "scores", "axis"), "value")


def _arguments(node: fx.Node) -> list[Any] | None:
    keywords = {name: value for name, value in node.kwargs.items() if value is not None and name != "_stacklevel"}
    if name_of(node) == "softmax" and node.args and keywords.get("dtype") is getattr(example(node.args[0]), "dtype", 0):
        del keywords["dtype"]
    in_order = [keywords.pop(name) for name in ("dim", "keepdim") if name in keywords]
    return None if keywords else [*node.args, *in_order]


def _matches(pattern: Any, value: Any, found: Found, epoch: int) -> Iterator[Found]:
    if isinstance(pattern, str):
        if found.get(pattern, value) is value:
            yield found | {pattern: value}
    elif not isinstance(pattern, tuple):
        if isinstance(value, int | float) and math.isclose(value, pattern, rel_tol=1e-9):
            yield found
    elif (name := name_of(value)) and _SPELLINGS.get(name, name) == pattern[0]:
        arguments = _arguments(value)
        if (
            value.meta["epoch"] != epoch
            or value.meta["is_barrier"]
            or not arguments
            or len(arguments) != len(pattern) - 1
        ):
            return
        for order in [arguments, arguments[::-1]] if pattern[0] in ("add", "mul") else [arguments]:
            partial = [found]
            for part, argument in zip(pattern[1:], order, strict=True):
                partial = [more for so_far in partial for more in _matches(part, argument, so_far, epoch)]
            yield from partial


def _is_last_axis(axis: Any, node: Any) -> bool:
    return any(axis in (last, [last], (last,)) for last in (-1, len(shape_of(node)) - 1))


def _attention(node: fx.Node, found: Found) -> Found | None:
    """Takes the scores apart from the outside: up to two additions, scalings, and the product of queries and keys."""
    scores, scale, masks, epoch = found["scores"], 1.0, list[Any](), node.meta["epoch"]
    if len(node.args[0].users) > 1 or not _is_last_axis(found["axis"], scores):  # type: ignore[union-attr]
        return None
    while len(scores.users) == 1:
        if product := next(_matches(("matmul", "query", "key"), scores, {}, epoch), None):
            return product | {"value": found["value"], "scale": scale, "addends": masks[::-1]}
        parts = {
            name: next(_matches((name, "rest", "by"), scores, {}, epoch), None) for name in ("add", "mul", "truediv")
        }
        name, part = next(((name, part) for name, part in parts.items() if part), (None, None))
        if part is None or not isinstance(part["rest"], fx.Node) or shape_of(part["rest"]) != shape_of(scores):
            return None
        if name == "add" and isinstance(part["by"], fx.Node) and scale == 1 and len(masks) < 2:
            masks.append(part["by"])
        elif name != "add" and isinstance(part["by"], int | float) and part["by"]:
            scale *= part["by"] if name == "mul" else 1 / part["by"]
        else:
            return None
        scores = part["rest"]
    return None


def _replace(node: fx.Node, sizes: Sizes) -> None:
    def first(*patterns: Any) -> Found | None:
        return next((found for each in patterns for found in _matches(each, node, {}, node.meta["epoch"])), None)

    for activation, patterns in _ACTIVATIONS.items():
        if found := first(*patterns):
            matching.take(node, sizes, activation, matching.activation, (found["x"], activation), {})
    if (found := first(("mul", "weight", _RMS), _RMS)) and _is_last_axis(found["axis"], found["x"]):
        arguments = (found["x"], example(found["x"]).shape[-1:], found.get("weight"), found["eps"])
        if isinstance(found["eps"], float):
            matching.take(node, sizes, "rms_norm", matching.rms_norm, arguments, {})
    if (found := first(_WEIGHED)) and (parts := _attention(node, found)):
        matching.take(node, sizes, "attention", matching.spelled_attention, (), parts)


def replace(graph: fx.Graph, sizes: Sizes) -> None:
    """From the end, so that a formula is found before any part of it."""
    for node in reversed(list(graph.nodes)):
        if name_of(node) in ("mul", "matmul", "bmm") and not node._erased:
            _replace(node, sizes)
