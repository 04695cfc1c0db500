"""Runs a node that has no step of ours in `onnx.reference`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from .._runtime.memory import require_memory
from ._nodes import FileNode
from ._reading import ONNX_ERRORS, unknown_operator
from ._tensors import numpy_type

# At older opsets, `onnx.reference` gets Softmax, Unsqueeze and batch norm wrong, and lacks DequantizeLinear.
_OLDEST_TRUSTED_OPSET = 21
_LARGEST_SHAPE_OPERAND = 64  # elements, of an operand whose values may decide a result's shape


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


class Reference:
    """One node, as a function from the values that it reads to its outputs, both by name."""

    def __init__(self, node: FileNode) -> None:
        from onnx.reference import ReferenceEvaluator  # slow to import, and most models don't need it
        from onnx.reference.op_run import RuntimeImplementationError

        self._node = node
        self._outputs = [name for name in node.outputs if name]
        try:
            self._schema = onnx.defs.get_schema(node.proto.op_type, node.opset, node.proto.domain)
            self._evaluator = ReferenceEvaluator(_one_node_model(node))
        except (NotImplementedError, RuntimeImplementationError):
            raise unknown_operator(node.proto) from None
        except Exception as error:  # it raises every kind for a bad attribute
            raise ValueError(f"{node} can't be run: {error}") from None

    def _inferred_types(self, operands: Mapping[str, Any]) -> list[onnx.TypeProto]:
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
        return list(inferred.values())

    def _check(self, operands: Mapping[str, Any]) -> None:
        if not all(isinstance(operand, np.ndarray) for operand in operands.values()):
            return
        try:
            results = [each.tensor_type for each in self._inferred_types(operands)]
        except ONNX_ERRORS as error:
            raise ValueError(f"{self._node} can't take its inputs: {error}") from None
        nbytes = sum(
            math.prod(axis.dim_value for axis in result.shape.dim) * numpy_type(result.elem_type).itemsize
            for result in results
            if result.elem_type
        )
        require_memory(str(self._node), nbytes)

    def __call__(self, values: Mapping[str, Any]) -> dict[str, Any]:
        operands = {name: values[name] for name in self._node.reads}
        self._check(operands)
        try:
            with np.errstate(all="ignore"):
                results = self._evaluator.run(self._outputs, operands)
        except MemoryError:
            raise
        except Exception as error:  # it raises every kind for a bad operand
            raise ValueError(f"{self._node} can't take its inputs: {error}") from None
        results = [np.asarray(result) if isinstance(result, np.generic) else result for result in results]
        return dict(zip(self._outputs, results, strict=True))
