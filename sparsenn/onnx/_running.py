"""Runs a graph of the file: as stages, with the nodes that no stage takes between them."""

import copy
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from .._model.assumptions import SizeError
from .._model.report import Timed
from .._model.workspace import planning
from .._planning.trace import Decision, is_tracing, record
from ._control import run_control_flow
from ._guards import Findings
from ._nodes import CONTROL_FLOW, Body, FileNode
from ._reference import Reference
from ._stage import Settings, Stage
from ._translation import can_translate, translate_stage

_MOST_VARIANTS = 32  # of the stage at one position, each for other guards


class Runner:
    """Runs one graph of the file, and translates its stages on first use. Threads may share it.

    `final` are the outputs that only the user reads.
    """

    def __init__(self, body: Body, settings: Settings, final: Collection[str] = ()) -> None:
        self._body = body
        self._settings = settings
        self._final = final
        self._stages: dict[int, list[Stage]] = {}  # by their first node's position, the oldest first
        self._whole: Stage | None = None  # the fast path: one stage that covers the graph
        self._inner = {inner: Runner(inner, settings) for node in body.nodes for inner in node.bodies.values()}
        self._untranslated = {node for node in body.nodes if not can_translate(node)}
        self._references = {
            node: Reference(node)
            for node in body.nodes
            if node in self._untranslated and node.operator not in CONTROL_FLOW
        }
        self._last_reads = {name: position for position, node in enumerate(body.nodes) for name in node.reads}
        self._last_reads |= dict.fromkeys(body.outputs, len(body.nodes))

    def reference_nodes(self) -> Iterator[FileNode]:
        """Yield the nodes that are left to `onnx.reference`."""
        yield from (node for node, reference in self._references.items() if reference.path == "reference")
        for inner in self._inner.values():
            yield from inner.reference_nodes()

    def translate(self, position: int, example: Mapping[str, Any], findings: Findings) -> Stage:
        """Add a variant of the stage at a position, and pack its weights."""
        with planning.lock:
            stage = translate_stage(self._body, position, example, findings, self._final, self._settings)
            variants = self._stages.get(position, [])
            if len(variants) == _MOST_VARIANTS:  # the oldest goes, but for the first, which is the most general
                variants = [variants[0], *variants[2:]]
            self._stages[position] = [*variants, stage]  # a new list, which tells other threads of the change
            is_whole = (position, stage.stop) == (0, len(self._body.nodes)) and stage.outputs == [*self._body.outputs]
            if is_whole and self._whole is None:
                self._whole = stage
        return stage

    def _run_stage(self, position: int, values: dict[str, Any]) -> Stage:
        """Run the first variant whose guards the values pass, or else a new one."""
        variants = self._stages.get(position)
        for stage in variants or ():
            try:
                stage.run(values)
            except SizeError:
                continue
            return stage
        with planning.lock:
            is_current = self._stages.get(position) is variants  # or another thread has added one
            new = self.translate(position, values, Findings()) if is_current else None
        if new is None:
            return self._run_stage(position, values)
        new.run(values)
        return new

    def _run_body(self, body: Body, values: Mapping[str, Any]) -> list[Any]:
        return self._inner[body].run(dict(values))

    def _run_alone(self, node: FileNode, values: Mapping[str, Any]) -> dict[str, Any]:
        constants = self._body.constants
        operands = {name: values[name] for name in node.reads if name in values}
        needed = node.inputs if node.bodies else node.reads  # a body has its own table of constants
        operands |= {name: constants[name].values(keep=True) for name in needed if name in constants}
        if node.operator in CONTROL_FLOW:
            return run_control_flow(node, operands, self._run_body)

        reference = self._references.get(node) or self._references.setdefault(node, Reference(node))
        start = time.perf_counter()
        results = reference(operands)
        if is_tracing():
            timed = Timed([node.name], [node.operator], None, time.perf_counter() - start)
            record(Decision(node.proto.op_type, reference.path, None, "sparsenn has no step for it"), timed)
        return results

    def _own_copy(self, name: str, values: Mapping[str, Any]) -> Any:
        weight = self._body.constants.get(name)
        value = values[name] if weight is None else weight.values(keep=True)
        return np.array(value, order="C") if isinstance(value, np.ndarray) else copy.deepcopy(value)

    def run(self, values: dict[str, Any]) -> list[Any]:
        """Return the outputs, which share no memory with anything. `values` has the inputs, and is written to."""
        stage = self._whole
        if stage is not None:
            try:
                return stage.results(values)
            except SizeError:
                pass
        nodes = self._body.nodes
        new_arrays: set[str] = set()
        position = 0
        while position < len(nodes):
            node = nodes[position]
            stage = None if node in self._untranslated else self._run_stage(position, values)
            if stage is not None and stage.stop > position:
                new_arrays.update(stage.outputs)
                position = stage.stop
            else:
                values.update(self._run_alone(node, values))
                position += 1
            if position < len(nodes):
                values = {name: value for name, value in values.items() if self._last_reads.get(name, -1) >= position}
        outputs = []
        for name in self._body.outputs:
            outputs.append(values[name] if name in new_arrays else self._own_copy(name, values))
            new_arrays.discard(name)  # if it is listed again, that one is a copy
        return outputs
