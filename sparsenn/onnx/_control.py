"""If, Loop and Scan, whose graphs run as the main one does; and optionals, which are their element or None."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .._model.types import Array
from .._runtime.memory import require_memory
from ._nodes import Body, FileNode
from ._tensors import numpy_type

Values = Mapping[str, Any]
RunBody = Callable[[Body, Values], list[Any]]  # from its inputs and the outer values, by name, to its outputs


def _scalar(node: FileNode, value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.size != 1:
        raise ValueError(f"{node} needs one element as a condition or a count, got the shape {np.shape(value)}")
    return value.item()


def _iterate(node: FileNode, values: Values, operands: Sequence[Any], run_body: RunBody) -> list[Any]:
    body = node.attributes["body"]
    if len(operands) != len(body.inputs):
        raise ValueError(f"{node} has {len(operands)} values for the {len(body.inputs)} inputs of its body")
    return run_body(body, {**values, **dict(zip(body.inputs, operands, strict=True))})


class _Stack:
    """One output of a body, from every iteration."""

    def __init__(self, node: FileNode, name: str) -> None:
        self._node = node
        self._name = name
        self._slices: list[Array] = []

    def append(self, value: Array) -> None:
        if self._slices and value.shape != self._slices[0].shape:
            raise ValueError(f"{self._node} stacks values of the shapes {self._slices[0].shape} and {value.shape}")
        require_memory(str(self._node), 2 * value.nbytes * (len(self._slices) + 1))
        self._slices.append(value)

    def stacked(self) -> Array:
        if self._slices:
            return np.stack(self._slices)
        declared = self._node.attributes["body"].types[self._name].tensor_type
        return np.empty((0, *[axis.dim_value for axis in declared.shape.dim]), numpy_type(declared.elem_type))


def _run_if(node: FileNode, values: Values, run_body: RunBody) -> list[Any]:
    branch = "then_branch" if _scalar(node, values[node.inputs[0]]) else "else_branch"
    return run_body(node.attributes[branch], values)


def _run_loop(node: FileNode, values: Values, run_body: RunBody) -> list[Any]:
    count_name, condition_name, *state_names = node.inputs
    state = [values[name] for name in state_names]
    condition = values[condition_name] if condition_name else np.array(True)
    stacks = [_Stack(node, name) for name in node.attributes["body"].outputs[1 + len(state) :]]
    for iteration in range(_scalar(node, values[count_name])) if count_name else itertools.count():
        # Without a `cond` input the body's condition still ends the loop, as in ONNX Runtime and `onnx.reference`.
        if not _scalar(node, condition):
            break
        condition, *results = _iterate(node, values, [np.array(iteration, np.int64), condition, *state], run_body)
        state = results[: len(state)]
        for stack, result in zip(stacks, results[len(state) :], strict=True):
            stack.append(result)
    return [*state, *[stack.stacked() for stack in stacks]]


def _scan_orders(node: FileNode, side: str, count: int) -> list[tuple[int, int]]:
    """Return the axis and the step, 1 or -1, of each scanned input or output."""
    axes = node.attributes.get(f"scan_{side}_axes", [0] * count)
    directions = node.attributes.get(f"scan_{side}_directions", [0] * count)
    if not len(axes) == len(directions) == count:
        raise ValueError(f"{node} must have an axis and a direction for each of its {count} scanned {side}s")
    return [(axis, -1 if is_reversed else 1) for axis, is_reversed in zip(axes, directions, strict=True)]


def _run_scan(node: FileNode, values: Values, run_body: RunBody) -> list[Any]:
    state_count = len(node.inputs) - node.attributes["num_scan_inputs"]
    state = [values[name] for name in node.inputs[:state_count]]
    scanned = [values[name] for name in node.inputs[state_count:]]
    orders = _scan_orders(node, "input", len(scanned))
    scanned = [np.moveaxis(array, axis, 0)[::step] for array, (axis, step) in zip(scanned, orders, strict=True)]
    if len({len(array) for array in scanned}) != 1:
        raise ValueError(f"{node} must scan inputs of one length, got {[len(array) for array in scanned]}")
    stacks = [_Stack(node, name) for name in node.attributes["body"].outputs[state_count:]]
    for iteration in range(len(scanned[0])):
        results = _iterate(node, values, [*state, *[array[iteration, ...] for array in scanned]], run_body)
        state = results[:state_count]
        for stack, result in zip(stacks, results[state_count:], strict=True):
            stack.append(result)
    orders = _scan_orders(node, "output", len(stacks))
    stacked = [
        np.moveaxis(stack.stacked()[::step], 0, axis) for stack, (axis, step) in zip(stacks, orders, strict=True)
    ]
    return [*state, *stacked]


def _run_optional(node: FileNode, values: Values, run_body: RunBody) -> list[Any]:
    element = values[node.reads[0]] if node.reads else None
    if node.operator == "OptionalHasElement":
        return [np.array(element is not None)]
    if node.operator == "OptionalGetElement" and element is None:
        raise ValueError(f"{node} is given an empty optional")
    return [element]


def run_control_flow(node: FileNode, values: Values, run_body: RunBody) -> dict[str, Any]:
    """Run one of these nodes, and return its outputs by name."""
    run = {"If": _run_if, "Loop": _run_loop, "Scan": _run_scan}.get(node.operator, _run_optional)
    results = run(node, values, run_body)
    if len(results) != len(node.outputs):
        raise ValueError(f"{node} has {len(node.outputs)} outputs, but its graph gives {len(results)}")
    return {name: result for name, result in zip(node.outputs, results, strict=True) if name}
