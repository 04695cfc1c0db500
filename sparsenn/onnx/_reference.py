"""Runs a node that has no step of ours in `onnx.reference`, or in our own NumPy where that is wrong."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import onnx

from .._model.types import Array
from .._runtime.memory import require_memory
from ._in_numpy import numpy_function
from ._nodes import FileNode
from ._reading import ONNX_ERRORS, unknown_operator
from ._tensors import numpy_type

# At older opsets, `onnx.reference` gets Softmax, Unsqueeze and batch norm wrong, and lacks DequantizeLinear.
_OLDEST_TRUSTED_OPSET = 21
_LARGEST_SHAPE_OPERAND = 64  # elements, of an operand whose values may decide a result's shape
_POOLS = ("MaxPool", "AveragePool", "LpPool")  # whose padding it misplaces


def _opset_ids(opsets: Mapping[str, int]) -> list[onnx.OperatorSetIdProto]:
    return [onnx.helper.make_opsetid(domain, version) for domain, version in opsets.items()]


def _one_node_model(node: FileNode) -> onnx.ModelProto:
    types = node.scope.types
    inputs = [onnx.ValueInfoProto(name=name, type=types.get(name)) for name in node.reads]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.outputs if name]
    graph = onnx.helper.make_graph([node.proto], "node", inputs, outputs)
    model = onnx.helper.make_model(graph, opset_imports=_opset_ids(node.scope.opsets))
    if node.proto.domain == "" and node.opset < _OLDEST_TRUSTED_OPSET:
        return onnx.version_converter.convert_version(model, _OLDEST_TRUSTED_OPSET)
    return model


def _evaluator(node: FileNode) -> Any:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models don't need it
    from onnx.reference.op_run import RuntimeImplementationError

    if node.operator in _POOLS:
        raise ValueError(f"{node} can't be run: it must pool at most three axes, of one of NumPy's own types")
    is_cubic_sampling = node.operator == "GridSample" and node.attributes.get("mode") in ("cubic", "bicubic")
    if is_cubic_sampling and node.attributes.get("padding_mode") == "border":
        raise ValueError(f"{node} can't be run: onnx.reference gets cubic sampling with border padding wrong")
    try:
        return ReferenceEvaluator(_one_node_model(node))
    except (NotImplementedError, RuntimeImplementationError):
        raise unknown_operator(node.proto) from None
    except Exception as error:  # it raises every kind for a bad attribute
        raise ValueError(f"{node} can't be run: {error}") from None


def _as_output(result: Any) -> Any:
    """Return a NumPy scalar as an array, and strings as objects, as ONNX Runtime does."""
    if not isinstance(result, np.generic | np.ndarray):
        return result
    return np.asarray(result, object if result.dtype.kind == "U" else None)


def _has_shape(result: Array, inferred: onnx.TypeProto.Tensor) -> bool:
    """Return whether a result has the inferred shape, as far as that is known."""
    if not inferred.HasField("shape"):
        return True
    axes = inferred.shape.dim
    return len(axes) == result.ndim and all(
        axis.dim_value == size for axis, size in zip(axes, result.shape, strict=True) if axis.HasField("dim_value")
    )


class Reference:
    """One node, as a function from the values that it reads to its outputs, both by name."""

    def __init__(self, node: FileNode) -> None:
        self._node = node
        self._outputs = [name for name in node.outputs if name]
        self._function = numpy_function(node)
        self._evaluator = _evaluator(node) if self._function is None else None
        self._schema = onnx.defs.get_schema(node.proto.op_type, node.opset, node.proto.domain)
        self.path: Literal["numpy", "reference"] = "reference" if self._function is None else "numpy"

    def _inferred_types(self, operands: Mapping[str, Any]) -> dict[str, onnx.TypeProto.Tensor]:
        """Return the results' types and shapes, as far as they are known. This also checks the operands' shapes."""
        types = {}
        data = {}
        for name, array in operands.items():
            element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
            types[name] = onnx.helper.make_tensor_type_proto(element_type, array.shape)
            if array.size <= _LARGEST_SHAPE_OPERAND and array.dtype.kind in "if":
                data[name] = onnx.numpy_helper.from_array(array, name)
        opsets = _opset_ids(self._node.scope.opsets)
        inferred = onnx.shape_inference.infer_node_outputs(self._schema, self._node.proto, types, data, None, opsets)
        return {name: each.tensor_type for name, each in inferred.items()}

    def _check(self, operands: Mapping[str, Any]) -> dict[str, onnx.TypeProto.Tensor]:
        """Raise for bad operands, or results past the memory limit. Return what is known of the results' types."""
        if not all(isinstance(operand, np.ndarray) for operand in operands.values()):
            return {}
        try:
            inferred = self._inferred_types(operands)
        except ONNX_ERRORS as error:
            raise ValueError(f"{self._node} can't take its inputs: {error}") from None
        nbytes = sum(
            math.prod(axis.dim_value for axis in result.shape.dim) * numpy_type(result.elem_type).itemsize
            for result in inferred.values()
            if result.elem_type
        )
        require_memory(str(self._node), nbytes)
        return inferred

    def _evaluate(self, operands: Mapping[str, Any]) -> dict[str, Any]:
        node = self._node
        if self._function is None:
            assert self._evaluator is not None
            return dict(zip(self._outputs, self._evaluator.run(self._outputs, operands), strict=True))
        results = self._function(node, *map(operands.get, node.inputs))
        return {name: result for name, result in zip(node.outputs, results, strict=False) if name}

    def __call__(self, values: Mapping[str, Any]) -> dict[str, Any]:
        operands = {name: values[name] for name in self._node.reads}
        inferred = self._check(operands)
        try:
            with np.errstate(all="ignore"):
                results = self._evaluate(operands)
        except MemoryError:
            raise
        except Exception as error:  # it raises every kind for a bad operand
            raise ValueError(f"{self._node} can't take its inputs: {error}") from None
        results = {name: _as_output(each) for name, each in results.items()}
        for name, result in results.items():
            if isinstance(result, np.ndarray) and name in inferred and not _has_shape(result, inferred[name]):
                raise ValueError(
                    f"{self._node} can't be run on these inputs: its result has the shape {result.shape}, "
                    "which isn't the one that ONNX specifies"
                )
        return results
