"""Translates as many of a file's nodes as it can into one stage.

A stage ends before a node that has no translation, or whose shape or branch depends on data that the stage computes.
To the next stage that data is an input, on whose values it may be specialised.
"""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from .._model import compose
from .._model.array_model import ArrayModel
from .._model.graph import Graph, Input, Node, Source
from .._model.ops.gathers import OUT_OF_RANGE
from .._model.passes.rewriting import ancestors
from .._model.sizes import Expression, product
from .._model.types import FLOAT16, FLOAT32
from ._guards import Findings, Guards
from ._known import MOST_KNOWN_ITEMS, ShapeValues
from ._nodes import Body, FileNode
from ._operators import TRANSLATORS, has_translation, is_number_type
from ._operators.call import Call, NeedsValue, Untranslatable
from ._rounding import raw_values
from ._stage import Settings, Stage

_MOST_AXES = 24  # NumPy has 64, and some translations double them


def axis_symbol(name: str, axis: int) -> str:
    return f"{name}.shape[{axis}]"


class _Attempt:
    """One try at a translation, with what the earlier ones found."""

    def __init__(self, example: Mapping[str, Any], findings: Findings, raw: Collection[str]) -> None:
        self._raw = raw
        self._example = example
        self._findings = findings
        self._guards = Guards(findings)
        self._graph = Graph()
        self._graph.assumptions = self._guards
        self._known = ShapeValues(self._graph, self._guards)
        self._values: dict[str, Node] = {}
        self._inputs: list[str] = []
        self._value_symbols: dict[str, list[str | int]] = {}
        self._expected_bytes: dict[str, bytes] = {}

    def _add_input(self, name: str) -> Node:
        """Add an input, and return what stands for it.

        If the stage is specialised on its values, that is a symbol for each integer, or else a constant.
        """
        array = self._example[name]
        if not isinstance(array, np.ndarray) or not is_number_type(array.dtype):
            raise Untranslatable
        self._inputs.append(name)
        if name not in self._findings.specialised_inputs:
            shape = [self._findings.symbol_for(axis_symbol(name, axis), size) for axis, size in enumerate(array.shape)]
            return self._graph.add_input(name, array.dtype, tuple(shape), is_raw=name in self._raw)

        self._graph.add_input(name, array.dtype, array.shape)  # so that each call's type and shape are checked
        if array.dtype.kind != "i":
            self._expected_bytes[name] = array.tobytes()
            return self._graph.add_constant(array.copy())
        items = array.ravel().tolist()
        sizes = [self._findings.symbol_for(f"{name}.flat[{at}]", item) for at, item in enumerate(items)]
        self._value_symbols[name] = [str(size.name) if isinstance(size, Expression) else size for size in sizes]
        return self._known.add_sizes(sizes, array.dtype, array.shape)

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
        if not can_translate(node):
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

    def _specialise_on_inputs_of(self, needed: Node) -> None:
        """Specialise the next attempt on the values of the inputs that `needed` depends on.

        They must be small, and either `needed` is itself an input, or they are all integer scalars or vectors.
        """
        inputs = {node.op.name: node for node in ancestors(self._graph, [needed]) if isinstance(node.op, Input)}
        if needed.inputs and not all(node.dtype.kind == "i" and node.rank <= 1 for node in inputs.values()):
            return
        if all(self._guards.is_at_most(product(node.shape), MOST_KNOWN_ITEMS) for node in inputs.values()):
            self._findings.specialised_inputs.update(inputs)

    def add_nodes(self, body: Body, start: int) -> int:
        """Translate the nodes from `start` on, and return the position of the first that isn't."""
        for position in range(start, len(body.nodes)):
            try:
                self._add_node(body, body.nodes[position])
            except NeedsValue as need:
                self._specialise_on_inputs_of(need.node)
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
        return Stage(nodes.stop, model, self._inputs, outputs, self._value_symbols, self._expected_bytes)


def can_translate(node: FileNode) -> bool:
    return node.operator == "If" or has_translation(node)


def translate_stage(
    body: Body, start: int, example: Mapping[str, Any], findings: Findings, final: Collection[str], settings: Settings
) -> Stage:
    """Return the stage that starts at a position, and takes the `example` values. It may hold no node.

    `final` are the outputs that only the user reads.
    """
    raw = raw_values(body) if settings.precision == "int16" else ()
    # Try again until an attempt learns nothing, since merged symbols simplify the shapes of earlier nodes too.
    while True:
        found_before = findings.count
        attempt = _Attempt(example, findings, raw)
        stop = attempt.add_nodes(body, start)
        if findings.count == found_before:
            break
    try:
        return attempt.finish(body, range(start, stop), final, settings)
    except IndexError as error:  # from folding a gather of constants
        if error.args != (OUT_OF_RANGE,):
            raise
        gathers = [node for node in body.nodes[start:stop] if node.operator.startswith("Gather")]
        suspects = [str(node) for node in gathers if node.inputs[1] in body.constants]
        raise ValueError(f"a constant index is out of range, in {' or '.join(suspects) or 'a gather'}") from None
