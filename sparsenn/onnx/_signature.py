"""A model's inputs, outputs and metadata as ONNX Runtime shows them, and the check of a feed against them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from ._tensors import numpy_type

DeclaredSize = int | str | None  # fixed, named, or neither


@dataclass(frozen=True)
class NodeArg:
    """An input or output. Its `shape` is empty for a scalar, and also where the file gives no rank."""

    name: str
    type: str
    shape: list[DeclaredSize]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def read_metadata(model: onnx.ModelProto) -> ModelMetadata:
    return ModelMetadata(
        producer_name=model.producer_name,
        graph_name=model.graph.name,
        graph_description=model.graph.doc_string,
        domain=model.domain,
        description=model.doc_string,
        version=model.model_version if model.HasField("model_version") else 2**63 - 1,  # ONNX Runtime's "none"
        custom_metadata_map={entry.key: entry.value for entry in model.metadata_props},
    )


def _element_name(element_type: int) -> str:
    return str(onnx.TensorProto.DataType.Name(element_type)).lower()


def _type_name(declared: onnx.TypeProto) -> str:
    match declared.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element_name(declared.tensor_type.elem_type)})"
        case "sequence_type":
            return f"seq({_type_name(declared.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_type_name(declared.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element_name(declared.map_type.key_type)},{_type_name(declared.map_type.value_type)})"
        case other:
            raise ValueError(f"an input or output has the type {other}; only tensors and their containers work")


def _declared_size(axis: onnx.TensorShapeProto.Dimension) -> DeclaredSize:
    if axis.HasField("dim_value") and axis.dim_value >= 0:  # Paddle writes -1 for a free size
        return int(axis.dim_value)
    return axis.dim_param or None


class Declared:
    """What the file says of one input or output."""

    def __init__(self, name: str, declared: onnx.TypeProto) -> None:
        self.name = name
        self.type_name = _type_name(declared)
        self.kind = declared.WhichOneof("value")
        self.dtype: np.dtype[Any] | None = None  # of a tensor
        self.shape: tuple[DeclaredSize, ...] | None = None  # of a tensor whose rank is known
        self._element: Declared | None = None  # of a sequence or an optional
        if self.kind == "tensor_type":
            self.dtype = numpy_type(declared.tensor_type.elem_type)
            if declared.tensor_type.HasField("shape"):
                self.shape = tuple(map(_declared_size, declared.tensor_type.shape.dim))
        elif self.kind in ("sequence_type", "optional_type"):
            self._element = Declared(name, getattr(declared, self.kind).elem_type)
        if self.kind == "sequence_type" and self._element is not None:
            self._element.shape = None  # exporters declare the first element's
        self._fixed_axes = [(axis, size) for axis, size in enumerate(self.shape or ()) if isinstance(size, int)]

    def node_arg(self) -> NodeArg:
        return NodeArg(self.name, self.type_name, list(self.shape or ()))

    def checked(self, given: Any) -> Any:
        """Return a fed value as the model takes it, or raise if it has the wrong type, rank or size."""
        if self.dtype is not None:
            array = given if type(given) is np.ndarray and given.dtype == self.dtype else self._converted(given)
            self._check_shape(array.shape)
            return array
        if self._element is None:
            if not isinstance(given, dict):
                raise self._type_error(type(given).__name__)
            return given
        if self.kind == "optional_type":
            return None if given is None else self._element.checked(given)
        if not isinstance(given, list | tuple):
            raise self._type_error(type(given).__name__)
        return [self._element.checked(each) for each in given]

    def _type_error(self, received: str) -> TypeError:
        advice = f"; pass a NumPy array of {self.dtype}" if self.dtype is not None else ""
        return TypeError(f"run: the input {self.name!r} must be a {self.type_name}, got {received}{advice}")

    def _converted(self, given: Any) -> Any:
        """An array must have the declared type. A list or a Python number takes it, if no value is lost."""
        assert self.dtype is not None
        is_array = isinstance(given, np.ndarray | np.generic)
        if np.ma.isMaskedArray(given) or not (is_array or isinstance(given, list | tuple | int | float | str)):
            raise self._type_error(type(given).__name__)
        try:
            array = np.asarray(given)
        except ValueError:
            raise ValueError(f"run: the input {self.name!r} has rows of unequal lengths; pad them") from None
        if array.dtype == self.dtype or (self.dtype.kind == "O" and array.dtype.kind == "U"):
            return array.astype(self.dtype, copy=False)
        if is_array or array.dtype.kind not in "biuf" or self.dtype.kind == "O":
            raise self._type_error(f"values of {array.dtype}")
        with np.errstate(all="ignore"):
            converted = array.astype(self.dtype)
        if self.dtype.kind in "biu" and not np.array_equal(converted, array):
            raise self._type_error("a list with values that don't fit that type")
        return converted

    def _check_shape(self, shape: tuple[int, ...]) -> None:
        if self.shape is None:
            return
        if len(shape) != len(self.shape):
            raise ValueError(
                f"run: the input {self.name!r} must have rank {len(self.shape)}, as in {list(self.shape)}, "
                f"got the shape {shape}"
            )
        for axis, size in self._fixed_axes:
            if shape[axis] != size:
                raise ValueError(
                    f"run: the input {self.name!r} must have size {size} on axis {axis}, as in {list(self.shape)}, "
                    f"got the shape {shape}"
                )
