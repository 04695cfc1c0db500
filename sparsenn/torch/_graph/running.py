"""Runs a stretch's program, and tells `trace` what a graph did."""

import ctypes
import time
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from ..._planning.trace import Decision, is_tracing, record
from ..._runtime.thread_count import get_num_threads
from ..._storage.sampling import estimate_nonzeros
from .._frozen.session import current
from .._frozen.weights import ADVICE
from .binding import Bound, Inputs, Place, bind, span
from .nodes import VIEWS, example, layers_of, name_of


class Timed(NamedTuple):
    """What a listener gets beside a decision."""

    layers: list[str]  # the modules whose calls it stands for
    fused: list[str]
    weight_density: float | None
    seconds: float


def _density(place: Place, bases: list[int]) -> float:
    cells = (ctypes.c_float * span(place.shape, place.strides)).from_address(bases[place.base - 1] + place.offset)
    x = np.ndarray(place.shape, np.float32, memoryview(cells), 0, [4 * stride for stride in place.strides])
    return estimate_nonzeros(x) / x.size


def _run_step_by_step(bound: Bound, bases: list[int]) -> None:
    for note, edges in zip(bound.notes, pairwise(bound.program.steps), strict=True):
        density, start = note.source and _density(note.source, bases), time.perf_counter()
        bound.program.run(bases, edges)
        timed = Timed(note.layers, note.fused, note.weight_density, time.perf_counter() - start)
        op = next(name for name in note.fused if name != "pad")
        record(Decision(op, note.path, density, "frozen: " + " + ".join(note.fused)), timed)


class Stretch:
    """It holds no weight and no program: Dynamo may keep it for ever. Those are the running model's."""

    def __init__(self, graph: fx.Graph, inputs: Inputs[fx.Node], expected: list[tuple[Any, torch.dtype]]) -> None:
        self._graph, self._inputs, self._expected = graph, inputs, expected
        self._edges = list(accumulate(map(len, inputs), initial=0))

    def _bind(self, values: Sequence[Any]) -> Bound:
        given = Inputs(*[list(values[start:stop]) for start, stop in pairwise(self._edges)])
        if [(x.shape, x.dtype) for x in given.fixed] != self._expected:  # Dynamo doesn't see a change of `.data`
            raise ValueError(f"a frozen model's parameter has another shape or type than it had; {ADVICE}")
        return bind(self._graph, self._inputs, given)

    def run(self, *values: Any) -> list[Tensor]:
        _, weights, varying, fixed, _ = self._edges
        inputs = [x.clone() if x._is_zerotensor() else x for x in values[varying:fixed]]  # which has no storage
        values = (*values[:varying], *inputs, *values[fixed:])
        session, layouts = current.session, [(x.shape, x.stride()) for x in inputs]
        addresses = tuple(map(Tensor.data_ptr, values[fixed:]))
        key = (self, get_num_threads(), *values[:weights], *map(id, values[weights:varying]), *layouts, addresses)
        if (bound := session.programs.get(key)) is None:
            bound = session.keep(key, lambda: self._bind(values))
        results = [torch.empty_strided(*layout, dtype=torch.float32, device="cpu") for layout in bound.results]
        arena = session.take_arena(bound.program.arena_bytes)
        try:
            bases = [arena.address, *map(Tensor.data_ptr, inputs), *addresses, *map(Tensor.data_ptr, results)]
            if is_tracing():
                _run_step_by_step(bound, bases)
            else:
                bound.program.run(bases)
        finally:
            session.arenas.append(arena)
        return results


class _Tracing(fx.Interpreter):
    module: fx.GraphModule

    def run_node(self, node: fx.Node) -> Any:
        start, value = time.perf_counter(), super().run_node(node)
        name = name_of(node) or getattr(node.target, "__name__", str(node.target))
        if node.op.startswith("call") and name not in VIEWS and isinstance(example(node), Tensor | tuple):
            reason = node.meta.get("reason") or self.module.meta.get("reason") or "sparsenn has no step for it"
            record(
                Decision(name, "torch", None, reason), Timed(layers_of(node), [name], None, time.perf_counter() - start)
            )
        return value


def run_traced(module: fx.GraphModule, values: Sequence[Any]) -> Any:
    if module.meta["interruption"]:
        record(Decision("forward", "torch", None, f"the graph breaks off: {module.meta['interruption']}"))
    if module.meta["unskipped"]:
        record(Decision("skip_padding", "dense", None, f"nothing is skipped: {module.meta['unskipped']}"))
    interpreter = _Tracing(module)
    interpreter.extra_traceback = False
    return interpreter.run(*values)
