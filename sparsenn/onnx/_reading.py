"""Reads and checks a model. Its weights are set aside first, since the onnx package copies a model at every step."""

import graphlib
import os
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from .._model.weights import Weight
from ._nodes import Body, Scope, all_nodes, names_read, read_body, subgraphs
from ._signature import Declared, ModelMetadata, read_metadata
from ._tensors import TensorReader, require_model_memory

OLDEST_OPSET = 11  # older files are converted to it

# What the onnx package's compiled parts raise for a bad model.
ONNX_ERRORS = (
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
    onnx.version_converter.ConvertError,
    onnx.defs.SchemaError,
    RuntimeError,
    IndexError,
)


class ModelFile(NamedTuple):
    body: Body
    inputs: list[Declared]
    overridable: list[Declared]  # inputs that have an initializer as their default
    outputs: list[Declared]
    metadata: ModelMetadata


def _parse(source: Path | bytes) -> onnx.ModelProto:
    if isinstance(source, Path):
        require_model_memory(f"the file {str(source)!r}", source.stat().st_size)
        source = source.read_bytes()
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(source)
    except DecodeError:
        raise ValueError("it isn't an ONNX model, or it is truncated or damaged") from None
    if not (model.HasField("graph") and model.ir_version and (model.opset_import or model.ir_version < 3)):
        raise ValueError("it lacks a graph, a version or an opset, so it isn't an ONNX model or it is truncated")
    return model


def _opsets(model: onnx.ModelProto) -> dict[str, int]:
    return {entry.domain: entry.version for entry in model.opset_import}


def _normalise_operators(model: onnx.ModelProto) -> None:
    """Raise for an operator that has neither a specification nor a function. Spell ONNX's own domain as ""."""
    nodes = list(all_nodes([node for part in (model.graph, *model.functions) for node in part.node]))
    for each in (*model.opset_import, *nodes):
        if each.domain == "ai.onnx":
            each.domain = ""
    opset = _opsets(model).get("", 0)
    if opset > onnx.defs.onnx_opset_version():
        raise ValueError(f"its opset, {opset}, is newer than onnx {onnx.__version__} knows; upgrade the onnx package")
    functions = {(function.domain, function.name) for function in model.functions}
    for node in nodes:
        if (node.domain, node.op_type) not in functions and not onnx.defs.has(node.op_type, node.domain):
            raise unknown_operator(node)


def unknown_operator(node: onnx.NodeProto) -> ValueError:
    return ValueError(
        f"nothing implements the operator {node.op_type!r} of the domain {node.domain or 'ai.onnx'!r}, "
        f"at the node {node.name or next(iter(node.output), '')!r}; export the model with standard operators"
    )


def _sort_nodes(graph: onnx.GraphProto) -> None:
    """Put the nodes in an order that they can run in. ONNX asks for one, but tools that edit graphs forget it."""
    producers = {name: position for position, node in enumerate(graph.node) for name in node.output}
    needs = {
        position: [producers[name] for name in names_read(node) if name in producers]
        for position, node in enumerate(graph.node)
    }
    if all(needed < position for position in needs for needed in needs[position]):
        return
    try:
        nodes = [graph.node[position] for position in graphlib.TopologicalSorter(needs).static_order()]
    except graphlib.CycleError:
        raise ValueError("its graph has a cycle") from None
    del graph.node[:]
    graph.node.extend(nodes)


def _declare_constants(graph: onnx.GraphProto, constants: dict[str, Weight]) -> None:
    """Make the constants that were taken out into inputs, so that the graph is whole again."""
    declared = {each.name: each for each in graph.input}
    for name, weight in constants.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(weight.dtype)
        if name not in declared:
            graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, weight.shape))
        elif declared[name].type.tensor_type.elem_type != element_type:
            raise ValueError(f"the input {name!r} and its initializer, which is {weight.dtype}, differ in type")


def _check(model: onnx.ModelProto) -> None:
    """Run the checker, but allow inputs and outputs of unknown rank, and a graph with no name."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    copy.graph.name = "main"
    for each in (*copy.graph.input, *copy.graph.output):
        if each.type.HasField("tensor_type"):
            each.type.tensor_type.shape.SetInParent()
    onnx.checker.check_model(copy)


def _forget_shapes(graph: onnx.GraphProto) -> None:
    """Files often declare wrong shapes for their inner values. Ours follow from the feed."""
    del graph.value_info[:]
    for each in (*graph.input, *graph.output):
        if each.type.HasField("tensor_type"):
            each.type.tensor_type.ClearField("shape")
    for node in graph.node:
        for inner in subgraphs(node):
            _forget_shapes(inner)


def _loop_outputs(graph: onnx.GraphProto) -> Iterator[onnx.TypeProto.Tensor]:
    """Yield the types of the outputs of every Loop's and Scan's body."""
    for node in all_nodes(graph.node):
        if node.op_type in ("Loop", "Scan"):
            yield from (each.type.tensor_type for body in subgraphs(node) for each in body.output)


def _with_inferred_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """Infer every value's type. Loops' outputs keep their declared shapes, which is all that an empty loop has."""
    declared = [deepcopy(each.shape) for each in _loop_outputs(model.graph)]
    _forget_shapes(model.graph)
    model = onnx.shape_inference.infer_shapes(model, check_type=True)
    for each, shape in zip(_loop_outputs(model.graph), declared, strict=True):
        if shape.dim:
            each.shape.CopyFrom(shape)
    return model


def _normalised(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model with its functions inlined, at a supported opset, and with every value's type checked."""
    if model.functions:
        model = onnx.inliner.inline_local_functions(model, convert_version=True)
    opset = _opsets(model).get("", OLDEST_OPSET)
    has_scan = any(node.op_type == "Scan" for node in all_nodes(model.graph.node))
    if opset < 9 and has_scan:  # it would lose its batch axis
        raise ValueError(f"its opset, {opset}, has a Scan that can't be converted; export it at a newer one")
    if opset < OLDEST_OPSET:
        try:
            model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
        except ONNX_ERRORS as error:
            raise ValueError(f"its opset, {opset}, can't be converted; export it at a newer one: {error}") from None
    return _with_inferred_types(model)


def _read(source: Path | bytes, reader: TensorReader) -> ModelFile:
    model = _parse(source)
    _normalise_operators(model)
    constants = reader.take_constants(model.graph)
    for part in (model.graph, *model.functions):
        reader.embed_external_data(part.node)
    model = onnx.ModelProto.FromString(model.SerializeToString())  # only this frees the weights' first copy
    if model.ir_version < 3:
        model.ir_version = 3
        model.opset_import.add(version=1)

    declared = [Declared(each.name, each.type) for each in model.graph.input]
    inputs = [each for each in declared if each.name not in constants]
    overridable = [each for each in declared if each.name in constants and model.ir_version >= 4]
    outputs = [Declared(each.name, each.type) for each in model.graph.output]
    metadata = read_metadata(model)

    _sort_nodes(model.graph)
    _declare_constants(model.graph, constants)
    _check(model)
    model = _normalised(model)
    body = read_body(model.graph, Scope(_opsets(model), {}), reader)
    body = replace(body, inputs=tuple(each.name for each in inputs), constants=constants | body.constants)
    return ModelFile(body, inputs, overridable, outputs, metadata)


def read_model(path_or_bytes: object, external_folder: str | None = None) -> ModelFile:
    """Read a model. `external_folder` holds the external data of one that is given as bytes."""
    source: Path | bytes
    if isinstance(path_or_bytes, str | os.PathLike):
        source = Path(path_or_bytes)
        reader = TensorReader(source)
        subject = repr(str(source))
    elif isinstance(path_or_bytes, bytes | bytearray | memoryview):
        source = bytes(path_or_bytes)
        reader = TensorReader(Path(external_folder, "model.onnx") if external_folder else None)
        subject = "these bytes"
    else:
        received = type(path_or_bytes).__name__
        raise TypeError(f"InferenceSession: path_or_bytes must be a path or a serialised model, got a {received}")
    try:
        return _read(source, reader)
    except (ValueError, TypeError, *ONNX_ERRORS) as error:
        raise ValueError(f"InferenceSession: can't load {subject}: {error}") from None
