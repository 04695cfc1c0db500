"""A file's graphs and nodes as plain Python objects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx

from .._model.weights import Weight
from ._tensors import TensorReader

CONTROL_FLOW = ("If", "Loop", "Scan", "Optional", "OptionalHasElement", "OptionalGetElement")


class Scope(NamedTuple):
    """What a node needs to know of the model around it."""

    opsets: Mapping[str, int]  # by domain
    types: Mapping[str, onnx.TypeProto]  # of the values that it can see, where they could be inferred


@dataclass(frozen=True, eq=False)
class FileNode:
    proto: onnx.NodeProto
    scope: Scope
    operator: str  # with its domain in front, unless that is ONNX's own
    inputs: tuple[str, ...]  # an omitted one is "", as is an omitted output
    outputs: tuple[str, ...]
    attributes: dict[str, Any]  # strings are decoded, and the graphs of control flow are `Body`s
    reads: tuple[str, ...]  # the inputs, and the outer values that its graphs use

    @property
    def opset(self) -> int:
        return self.scope.opsets[self.proto.domain]

    @property
    def name(self) -> str:
        return str(self.proto.name or next(iter(self.outputs), ""))

    @property
    def bodies(self) -> dict[str, "Body"]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Body)}

    def element_type(self, name: str) -> int:
        """Return the ONNX type of an input's or an output's elements, or 0 if it isn't known to be a tensor."""
        declared = self.scope.types.get(name)
        return 0 if declared is None else int(declared.tensor_type.elem_type)

    def __str__(self) -> str:
        return f"the {self.proto.op_type} node {self.name!r}"


@dataclass(frozen=True, eq=False)
class Body:
    """The main graph, or one within a node."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[FileNode, ...]
    constants: dict[str, Weight]
    types: Mapping[str, onnx.TypeProto]


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Any) -> Iterator[onnx.NodeProto]:
    """Yield these nodes, and those of their graphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def names_read(node: onnx.NodeProto) -> list[str]:
    """Return a node's inputs, and the outer values that its graphs use."""
    names = list(node.input)
    for graph in subgraphs(node):
        defined = {each.name for each in (*graph.input, *graph.initializer)}
        defined.update(tensor.values.name for tensor in graph.sparse_initializer)
        defined.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in names_read(inner)] + [each.name for each in graph.output]
        names += [name for name in used if name not in defined]
    return [name for name in dict.fromkeys(names) if name]


def _read_node(proto: onnx.NodeProto, scope: Scope, reader: TensorReader) -> FileNode:
    operator = f"{proto.domain}.{proto.op_type}" if proto.domain else proto.op_type
    reads = tuple(names_read(proto))
    attributes = {}
    for attribute in proto.attribute:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        elif isinstance(value, onnx.TensorProto):
            value = reader.dense(value)
        elif isinstance(value, onnx.GraphProto) and operator in CONTROL_FLOW:
            value = read_body(value, scope, reader)
        attributes[attribute.name] = value
    return FileNode(proto, scope, operator, tuple(proto.input), tuple(proto.output), attributes, reads)


def read_body(graph: onnx.GraphProto, outer: Scope, reader: TensorReader) -> Body:
    """Take the constants out of a checked graph, and describe it."""
    types = {**outer.types, **{each.name: each.type for each in (*graph.input, *graph.value_info, *graph.output)}}
    types |= {tensor.name: onnx.helper.make_tensor_type_proto(tensor.data_type, None) for tensor in graph.initializer}
    constants = reader.take_constants(graph)
    scope = Scope(outer.opsets, types)
    return Body(
        inputs=tuple(each.name for each in graph.input if each.name not in constants),
        outputs=tuple(each.name for each in graph.output),
        nodes=tuple(_read_node(node, scope, reader) for node in graph.node),
        constants=constants,
        types=types,
    )
