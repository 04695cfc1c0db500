"""The operators that `onnx.reference` gets wrong for some inputs, in NumPy.

Each function takes a node and its inputs, with None for one that is omitted, and returns the outputs.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from .._model.types import Array
from .._runtime.memory import require_memory
from ._nodes import FileNode
from ._operators.call import normalised_axes, normalised_axis
from ._recurrent import KINDS, recurrent_layer
from ._tensors import numpy_type

_QUANTISED_RANGES: dict[int, tuple[int, int]] = {
    TensorProto.UINT2: (0, 3),
    TensorProto.INT2: (-2, 1),
    TensorProto.UINT4: (0, 15),
    TensorProto.INT4: (-8, 7),
    TensorProto.UINT8: (0, 255),
    TensorProto.INT8: (-128, 127),
    TensorProto.UINT16: (0, 65535),
    TensorProto.INT16: (-32768, 32767),
}


def _saturated(node: FileNode, x: Array) -> Array:
    """Convert whole numbers to the node's quantised type. They are clipped first, since a cast would wrap."""
    element_type = node.element_type(node.outputs[0])
    clipped = np.asarray(np.clip(x, *_QUANTISED_RANGES[element_type]))
    return clipped.astype(np.int32).astype(numpy_type(element_type))


def _spread(node: FileNode, parameter: Array, x: Array) -> Array:
    """Return a scale or a zero point, which is for the tensor, an axis or blocks, so that it broadcasts to `x`."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = normalised_axis(node.attributes.get("axis", 1), x.ndim)
    block_size = node.attributes.get("block_size")
    if block_size:
        return np.broadcast_to(parameter.take(np.arange(x.shape[axis]) // block_size, axis), x.shape)
    return parameter.reshape([size if at == axis else 1 for at, size in enumerate(x.shape)])


def _quantise(node: FileNode, x: Array, scale: Array, zero_point: Array | None = None) -> list[Array]:
    precision = node.attributes.get("precision")
    if precision:
        x = x.astype(numpy_type(precision))
        scale = scale.astype(x.dtype)
    rounded = np.rint(x / _spread(node, scale, x)).astype(np.float32)
    if zero_point is not None:
        rounded = rounded + _spread(node, zero_point, x).astype(np.float32)
    return [_saturated(node, rounded)]


def _by_row(parameter: Array) -> Array:
    """Return a left matrix's scale or zero point so that it broadcasts: a vector has an item for each row."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 else parameter


def _integer_product(
    node: FileNode, a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> list[Array]:
    """Multiply in float64, which is exact for these and, unlike integers, has BLAS."""
    left = a.astype(np.float64) - (0 if a_zero is None else _by_row(a_zero))
    right = b.astype(np.float64) - (0 if b_zero is None else b_zero)
    return [np.asarray(left @ right).astype(np.int64).astype(np.int32)]


def _quantised_product(node: FileNode, *operands: Array) -> list[Array]:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    (product,) = _integer_product(node, a, b, a_zero, b_zero)
    scale = _by_row(a_scale) * b_scale / _by_row(y_scale)
    return [_saturated(node, np.rint(product.astype(np.float32) * scale) + _by_row(y_zero))]


def _slice(
    node: FileNode, x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> list[Array]:
    sliced_axes = normalised_axes(range(len(starts)) if axes is None else axes.tolist(), x.ndim)
    strides = [1] * len(starts) if steps is None else steps.tolist()
    slices = [slice(None)] * x.ndim
    for axis, start, end, step in zip(sliced_axes, starts.tolist(), ends.tolist(), strides, strict=True):
        # A start before the first item means that item, even backwards, where Python's slice would be empty.
        slices[axis] = slice(max(start, -x.shape[axis]), end, step)
    return [x[tuple(slices)]]


def _one_hot(node: FileNode, indices: Array, depth: Array, values: Array) -> list[Array]:
    """The indices and the depth may be floats, which are truncated."""
    count = int(depth.item())
    require_memory(str(node), (indices.size + 8) * count * values.itemsize)
    picks = indices.astype(np.int64)[..., None]
    is_on = np.where(picks < 0, picks + count, picks) == np.arange(count)
    off, on = values
    y = np.where(is_on, on, off).astype(values.dtype, copy=False)
    return [np.moveaxis(y, -1, node.attributes.get("axis", -1))]


def _sequence_insert(
    node: FileNode, sequence: list[Array], tensor: Array, position: Array | None = None
) -> list[list[Array]]:
    at = len(sequence) if position is None else position.item()
    if abs(at) > len(sequence):
        raise ValueError(f"the position {at} is out of range for a sequence of {len(sequence)}")
    return [[*sequence[:at], tensor, *sequence[at:]]]


_FUNCTIONS: dict[str, Callable[..., list[Any]]] = {
    **dict.fromkeys(KINDS, recurrent_layer),
    "MatMulInteger": _integer_product,
    "OneHot": _one_hot,
    "QLinearMatMul": _quantised_product,
    "QuantizeLinear": _quantise,
    "SequenceInsert": _sequence_insert,
    "Slice": _slice,
}


def numpy_function(node: FileNode) -> Callable[..., list[Any]] | None:
    """Return our function for a node, if there is one."""
    is_quantising = node.operator in ("QuantizeLinear", "QLinearMatMul")
    if is_quantising and node.element_type(node.outputs[0]) not in _QUANTISED_RANGES:  # it gives small floats
        return None
    return _FUNCTIONS.get(node.operator)
