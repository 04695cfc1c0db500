"""Reductions, softmax and norms."""

from typing import Literal

from ..._model import compose
from ..._model.graph import Node
from ..._model.ops import BatchNorm, LayerNorm, Reduce, Softmax
from ..._model.sizes import product
from ..._model.types import FLOAT32
from .._known import product_along
from .._nodes import FileNode
from .call import Call, Untranslatable, has_more_outputs, normalised_axes, normalised_axis, translates

_KINDS: dict[str, Literal["sum", "mean", "max", "min"]] = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "GlobalAveragePool": "mean",
    "GlobalMaxPool": "max",
}


def _reduced(call: Call, operator: str, x: Node, axes: tuple[int, ...]) -> Node:
    """Reduce as one of ONNX's operators does, and keep the axes."""
    match operator:
        case "ReduceL1":
            return _reduced(call, "ReduceSum", call.apply("abs", x), axes)
        case "ReduceSumSquare":
            return _reduced(call, "ReduceSum", call.apply("multiply", x, x), axes)
        case "ReduceL2" if x.dtype == FLOAT32:
            return call.apply("sqrt", _reduced(call, "ReduceSumSquare", x, axes))
        case "ReduceProd":
            shape = tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)])
            return call.in_numpy(product_along, x, shape=shape, sizes=axes)
    kind = _KINDS.get(operator)
    if kind is None or (kind != "sum" and any(call.guards.is_equal(x.shape[axis], 0) for axis in axes)):
        raise Untranslatable
    return call.add(Reduce(kind, axes), x) if axes else x


@translates(
    "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare"
)
def _reduce(call: Call) -> Node:
    x = call.x
    given = call.integers(1, "axes") or ([] if call.attribute("noop_with_empty_axes") else range(x.rank))
    axes = tuple(sorted({normalised_axis(axis, x.rank) for axis in given}))
    y = _reduced(call, call.node.operator, x, axes)
    if call.attribute("keepdims", 1):
        return y
    return call.reshape(y, [size for axis, size in enumerate(x.shape) if axis not in axes])


@translates("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Node:
    return _reduced(call, call.node.operator, call.x, tuple(range(2, call.x.rank)))


@translates("LpNormalization", unless=lambda node: node.attributes.get("p", 2) not in (1, 2))
def _normalise_length(call: Call) -> Node:
    axes = tuple(normalised_axes([call.attribute("axis", -1)], call.x.rank))
    length = _reduced(call, f"ReduceL{call.attribute('p', 2)}", call.x, axes)
    return call.apply("where", call.apply("equal", length, 0.0), 0.0, call.apply("divide", call.x, length))


@translates("Softmax", "LogSoftmax")
def _softmax(call: Call) -> Node:
    x = call.x
    if call.node.opset >= 13:
        axis = normalised_axis(call.attribute("axis", -1), x.rank)
    else:  # it spans every axis from that one on
        axis = normalised_axis(call.attribute("axis", 1), x.rank)
        x = call.reshape(x, (*x.shape[:axis], product(x.shape[axis:])))
    if call.guards.is_equal(x.shape[axis], 0):
        return call.x
    y = call.add(Softmax(axis), x) if call.node.operator == "Softmax" else compose.log_softmax(call.graph, x, axis)
    return call.reshape(y, call.x.shape)


def _is_training(node: FileNode) -> bool:
    return has_more_outputs(node) or bool(node.attributes.get("training_mode"))


@translates("BatchNormalization", unless=_is_training)
def _batch_norm(call: Call) -> Node:
    x, scale, shift, mean, variance = call.given
    if x.rank < 2:
        raise Untranslatable
    return call.add(
        BatchNorm(call.attribute("epsilon", 1e-5)), x, mean=mean, variance=variance, scale=scale, shift=shift
    )


@translates("LayerNormalization", "RMSNormalization", unless=has_more_outputs)
def _layer_norm(call: Call) -> Node:
    x = call.x
    axis = normalised_axis(call.attribute("axis", -1), x.rank)
    op = LayerNorm(call.attribute("epsilon", 1e-5), is_centred=call.node.operator == "LayerNormalization")
    scale = call.operand(1)
    shift = call.optional(2)
    vectors = [scale] if shift is None else [scale, shift]
    for vector in vectors:
        call.guards.stretches_to(vector.shape, x.shape, "the sizes of its input and its scale or shift")
    if all(vector.shape == x.shape[axis:] for vector in vectors):
        return compose.layer_norm(call.graph, x, axis, op, scale, shift)
    y = call.apply("multiply", compose.layer_norm(call.graph, x, axis, op, None, None), scale)
    return y if shift is None else call.apply("add", y, shift)


@translates("InstanceNormalization", "GroupNormalization")
def _group_norm(call: Call) -> Node:
    x, scale, shift = call.given
    channels = x.shape[normalised_axis(1, x.rank)]
    if "num_groups" in call.node.attributes and call.node.opset < 21:  # it had a scale for each group
        raise Untranslatable
    groups = call.attribute("num_groups", channels)
    return compose.group_norm(call.graph, x, groups, call.attribute("epsilon", 1e-5), scale, shift)
