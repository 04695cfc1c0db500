"""Translates as many of a file's nodes as it can into one stage.

A stage ends before a node that has no translation, or whose shape or branch depends on data that the stage computes.
To the next stage that data is an input, which it may read.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from .._model import compose
from .._model.array_model import ArrayModel
from .._model.graph import Graph, Input, Node, Source
from .._model.passes.rewriting import ancestors
from .._model.sizes import Expression, product
from .._model.types import FLOAT16, FLOAT32
from ._guards import Findings, Guards
from ._known import MOST_KNOWN_ITEMS, KnownValues
from ._nodes import Body, FileNode
from ._operators import TRANSLATORS, has_translation, is_number_type
from ._operators.call import Call, NeedsValue, Untranslatable
from ._rounding import rescaled_values
from ._stage import Settings, Stage

_MOST_AXES = 24  # NumPy has 64, and some translations double them


def axis_symbol(name: str, axis: int) -> str:
    return f"{name}.shape[{axis}]"


class _Pass:
    """One try at a translation, with what the earlier ones found."""

    def __init__(self, example: Mapping[str, Any], findings: Findings, rescaled: Collection[str]) -> None:
        self._rescaled = rescaled
        self._example = example
        self._findings = findings
        self._guards = Guards(findings)
        self._graph = Graph()
        self._graph.assumptions = self._guards
        self._known = KnownValues(self._graph, self._guards)
        self._values: dict[str, Node] = {}
        self._inputs: list[str] = []
        self._read_sizes: dict[str, list[str | int]] = {}
        self._read_bytes: dict[str, bytes] = {}

    def _add_input(self, name: str) -> Node:
        array = self._example[name]
        if not isinstance(array, np.ndarray) or not is_number_type(array.dtype):
            raise Untranslatable
        self._inputs.append(name)
        if name not in self._findings.read_inputs:
            shape = [self._findings.size(axis_symbol(name, axis), size) for axis, size in enumerate(array.shape)]
            return self._graph.add_input(name, array.dtype, tuple(shape), is_raw=name not in self._rescaled)

        self._graph.add_input(name, array.dtype, array.shape)
        if array.dtype.kind != "i":
            self._read_bytes[name] = array.tobytes()
            return self._graph.add_constant(array.copy())
        sizes = [self._findings.size(f"{name}[{at}]", item) for at, item in enumerate(array.ravel().tolist())]
        self._read_sizes[name] = [str(size.name) if isinstance(size, Expression) else size for size in sizes]
        return self._known.node_of(sizes, array.dtype, array.shape)

    def _value(self, body: Body, name: str) -> Node:
        """Return a value's node. Half floats are computed in float32, as ONNX Runtime does on a CPU."""
        if name in body.constants:
            if not is_number_type(body.constants[name].dtype):
                raise Untranslatable
            node = self._graph.add_constant(body.constants[name])
        else:
            node = self._values.get(name) or self._values.setdefault(name, self._add_input(name))
        return compose.cast(self._graph, node, FLOAT32) if node.dtype == FLOAT16 else node

    def _branch(self, call: Call) -> list[Node]:
        """Translate the branch of an If that the example takes."""
        branch = call.attribute("then_branch" if call.scalar(0, None) else "else_branch")
        for node in branch.nodes:
            self._add_node(branch, node)
        return [self._value(branch, name) for name in branch.outputs]

    def _add_node(self, body: Body, node: FileNode) -> None:
        if not is_worth_translating(node):
            raise Untranslatable
        self._graph.source = Source((node.operator,), (node.name,))
        operands = [self._value(body, name) if name else None for name in node.inputs]
        call = Call(node, operands, self._graph, self._guards, self._known)
        try:
            results = self._branch(call) if node.operator == "If" else TRANSLATORS[node.operator].translate(call)
            results = results if isinstance(results, list) else [results]
            if any(result.rank > _MOST_AXES for result in results):
                raise Untranslatable
            if any(node.outputs[len(results) :]):
                raise ValueError(f"it has {len(node.outputs)} outputs, and gives {len(results)}")
            self._values.update(zip(node.outputs, map(self._known.folded, results), strict=False))
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise ValueError(f"{node} can't take its inputs: {error}") from None

    def _read_inputs_of(self, needed: Node) -> None:
        """Have the next pass read the inputs that a value follows from, if it is one or if they look like sizes."""
        inputs = {node.op.name: node for node in ancestors(self._graph, [needed]) if isinstance(node.op, Input)}
        if needed.inputs and not all(node.dtype.kind == "i" and node.rank <= 1 for node in inputs.values()):
            return
        if all(self._guards.is_at_most(product(node.shape), MOST_KNOWN_ITEMS) for node in inputs.values()):
            self._findings.read_inputs.update(inputs)

    def add_nodes(self, body: Body, start: int) -> int:
        """Translate the nodes from `start` on, and return the position of the first that isn't."""
        for position in range(start, len(body.nodes)):
            try:
                self._add_node(body, body.nodes[position])
            except NeedsValue as need:
                self._read_inputs_of(need.node)
                return position
            except Untranslatable:
                return position
        return len(body.nodes)

    def finish(self, body: Body, nodes: range, final: Collection[str], settings: Settings) -> Stage:
        read_later = {name for node in body.nodes[nodes.stop :] for name in node.reads}
        outputs = []
        for node in body.nodes[nodes.start : nodes.stop]:
            self._graph.source = Source((node.operator,), (node.name,))
            for name in node.outputs:
                if name in read_later or name in body.outputs:
                    result = self._values[name]
                    if node.element_type(name) == TensorProto.FLOAT16:
                        result = compose.cast(self._graph, result, FLOAT16)
                    self._graph.add_output(result, is_read_on=name in read_later or name not in final)
                    outputs.append(name)
        model = ArrayModel(
            self._graph,
            workspace=settings.workspace,
            padding_threshold=settings.padding_threshold,
            skips_zeros=settings.skips_zeros,
            max_threads=settings.max_threads,
            precision=settings.precision,
        )
        return Stage(nodes.stop, model, self._inputs, outputs, self._read_sizes, self._read_bytes)


def is_worth_translating(node: FileNode) -> bool:
    return node.operator == "If" or has_translation(node)


def translate_stage(
    body: Body, start: int, example: Mapping[str, Any], findings: Findings, final: Collection[str], settings: Settings
) -> Stage:
    """Return the stage that starts at a position, and takes the `example` values. It may hold no node.

    `final` are the outputs that only the user reads.
    """
    rescaled = rescaled_values(body) if settings.precision == "int16" else ()
    while True:
        found_before = len(findings)
        attempt = _Pass(example, findings, rescaled)
        stop = attempt.add_nodes(body, start)
        if len(findings) == found_before:
            return attempt.finish(body, range(start, stop), final, settings)
