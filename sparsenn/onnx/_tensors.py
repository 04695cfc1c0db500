"""Reads a file's tensors as arrays, with their sizes checked and their external data kept to the model's folder."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from .._model.types import Array
from .._model.weights import Weight
from .._runtime.memory import get_memory_limit, out_of_memory

_PLAIN_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": np.object_}


def numpy_type(element_type: int) -> np.dtype[Any]:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise ValueError(f"{element_type} is not one of ONNX's element types") from None


def require_model_memory(subject: str, nbytes: float) -> None:
    if nbytes > get_memory_limit():
        raise out_of_memory(subject, nbytes, "check that the file isn't damaged")


def _attribute_tensors(nodes: Any) -> Iterator[onnx.TensorProto]:
    """Yield the tensors within these nodes, at any depth."""
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
            for graph in (attribute.g, *attribute.graphs):
                yield from graph.initializer
                yield from _attribute_tensors(graph.node)


class TensorReader:
    """`model_path` is where external data is looked for. It is None for a model that was given as bytes."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._total_bytes = 0

    def _reserve(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        if min(shape, default=0) < 0:
            raise ValueError(f"the tensor {name!r} has a negative size in its shape {shape}")
        self._total_bytes += math.prod(shape) * dtype.itemsize
        require_model_memory(f"the model, up to its tensor {name!r} of shape {shape},", self._total_bytes)

    def _external_path(self, name: str, location: str) -> Path:
        if self._model_path is None:
            raise ValueError(f"the tensor {name!r} is stored in {location!r}; pass the model's path, not its bytes")
        path = (self._model_path.parent / location).resolve()
        # In a Hugging Face cache, the model and its data are both links into one other folder.
        folders = (self._model_path.parent.resolve(), self._model_path.resolve().parent)
        if Path(location).is_absolute() or not any(path.is_relative_to(folder) for folder in folders):
            raise ValueError(f"the tensor {name!r} is stored in {location!r}, which is outside the model's folder")
        if not path.is_file():
            raise ValueError(f"the tensor {name!r} is stored in {location!r}, which is missing from the model's folder")
        return path

    def _external_bytes(self, tensor: onnx.TensorProto) -> bytes:
        place = ExternalDataInfo(tensor)
        path = self._external_path(tensor.name, place.location)
        offset = place.offset or 0
        most_bytes = math.prod(tensor.dims) * numpy_type(tensor.data_type).itemsize  # 4-bit types take less
        length = place.length or most_bytes
        if length > most_bytes:
            raise ValueError(f"the tensor {tensor.name!r} has {length} bytes, which don't fit its shape {tensor.dims}")
        if offset + (place.length or 0) > path.stat().st_size:
            raise ValueError(f"the tensor {tensor.name!r} lies past the end of {place.location!r}, which is truncated")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)

    def _embedded(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        self._reserve(tensor.name, tuple(tensor.dims), numpy_type(tensor.data_type))
        if not uses_external_data(tensor):
            return tensor
        data = self._external_bytes(tensor)
        return onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data)

    def embed_external_data(self, nodes: Any) -> None:
        """Load the external tensors of these nodes' attributes and subgraphs into them."""
        for tensor in _attribute_tensors(nodes):
            if uses_external_data(tensor):
                tensor.CopyFrom(self._embedded(tensor))

    def dense(self, tensor: onnx.TensorProto) -> Array:
        tensor = self._embedded(tensor)
        try:
            array = onnx.numpy_helper.to_array(tensor)
        except ValueError as error:
            raise ValueError(
                f"the data of the tensor {tensor.name!r} doesn't fit its shape {tuple(tensor.dims)}: {error}"
            ) from None
        return np.asarray(array.view(np.uint8) != 0) if array.dtype == np.bool_ else array  # any byte but 0 is True

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        name = tensor.values.name
        values = self.dense(tensor.values)
        indices = self.dense(tensor.indices)  # (entries,) into the flat tensor, or (entries, rank)
        self._reserve(name, tuple(tensor.dims), values.dtype)
        array = np.zeros(tuple(tensor.dims), values.dtype)
        try:
            bounds = array.shape if indices.ndim == 2 else (array.size,)
            positions = np.ravel_multi_index(tuple(np.atleast_2d(indices.T)), bounds)
            array.reshape(-1)[positions] = values.reshape(positions.shape)
        except (ValueError, TypeError):
            raise ValueError(f"the entries of the sparse tensor {name!r} don't fit its shape {array.shape}") from None
        return array

    def constant(self, node: onnx.NodeProto) -> Array:
        """Return a Constant node's value."""
        if len(node.attribute) == 1 and len(node.output) == 1:
            (attribute,) = node.attribute
            if attribute.name == "value":
                attribute.t.name = node.output[0]
                return self.dense(attribute.t)
            if attribute.name == "sparse_value":
                return self.sparse(attribute.sparse_tensor)
            dtype = _PLAIN_CONSTANT_TYPES.get(attribute.name.removeprefix("value_").removesuffix("s"))
            value = onnx.helper.get_attribute_value(attribute)
            if dtype is np.object_:
                return np.char.decode(np.array(value, np.bytes_), "utf-8").astype(dtype)
            if dtype is not None:
                return np.array(value, dtype)
        raise ValueError(f"the Constant node {node.name!r} must have one value and one output")

    def take_constants(self, graph: onnx.GraphProto) -> dict[str, Weight]:
        """Remove a graph's initializers and Constant nodes, and return their values by name."""
        named = [(tensor.name, self.dense(tensor)) for tensor in graph.initializer]
        named += [(tensor.values.name, self.sparse(tensor)) for tensor in graph.sparse_initializer]
        del graph.initializer[:]
        del graph.sparse_initializer[:]
        for position in reversed(range(len(graph.node))):
            node = graph.node[position]
            if node.op_type == "Constant" and node.domain in ("", "ai.onnx"):
                value = self.constant(node)
                named.append((node.output[0], value))
                del graph.node[position]
        constants: dict[str, Weight] = {}
        for name, array in named:
            if name in constants:
                raise ValueError(f"two tensors are named {name!r}")
            array.flags.writeable = False
            constants[name] = Weight(array)
        return constants
