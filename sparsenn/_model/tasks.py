"""Makes one task of a schedule ready for a set of sizes, and runs it: as a program, or as a call of NumPy."""

import math
import time
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from .._planning.trace import is_tracing, untraced
from .._runtime.memory import require_memory
from .._runtime.threads import recording
from .builder import Builder, NeedsReference, ProductNote
from .graph import Graph, Node, Op, Output
from .ops import Opaque
from .ops.gathers import OUT_OF_RANGE
from .program import Place, Program, base_addresses
from .repeats import Repeats
from .report import density_of, report_call, report_launches
from .schedule import ProgramNodes
from .sizes import Bindings, Expression, evaluate
from .tensors import Allocate, TensorRef, address_of, allocate_array
from .types import Array
from .views import Buffer, Sizes, View, dense_strides
from .workspace import Workspace

Values = dict[Node, TensorRef]


class CallState(NamedTuple):
    """What the tasks of one call share."""

    values: Values
    workspace: Workspace
    allocate: Allocate  # for the graph's outputs
    max_threads: int


class NumpyCall:
    """One op, run by its reference."""

    nbytes = 256

    def __init__(self, graph: Graph, node: Node, sizes: Bindings) -> None:
        self._node = node
        weight = graph.weight_of(node)
        self._constant = None if weight is None else TensorRef.of(weight.values(keep=True))
        self.new_symbols = {
            size.name: axis
            for axis, size in enumerate(node.shape)
            if isinstance(size, Expression) and size.name and size.name not in sizes
        }
        known = {**sizes, **dict.fromkeys(self.new_symbols, 0)}
        self._op = node.op.with_sizes(known)
        self._shape = tuple([evaluate(size, known) for size in node.shape])

    def run(self, state: CallState) -> None:
        node = self._node
        if self._constant is not None:
            state.values[node] = self._constant
            return
        start = time.perf_counter()
        if not node.op.is_view:
            require_memory("a value within the model", math.prod(self._shape) * node.dtype.itemsize)
        operands = [state.values[operand].array() for operand in node.operands]
        named = {name: state.values[operand].array() for name, operand in node.named.items()}
        with np.errstate(all="ignore"):
            result = np.asarray(self._op.reference(*operands, **named))
        self._check(result)
        state.values[node] = self._stored(result, state.allocate)
        if is_tracing():
            self._report(time.perf_counter() - start)

    def found_sizes(self, values: Values) -> dict[str, int]:
        """Return the values of its `new_symbols`, once it has run."""
        return {name: values[self._node].shape[axis] for name, axis in self.new_symbols.items()}

    def _check(self, result: Array) -> None:
        """Programs will trust the result's type."""
        shape = list(self._shape)
        if result.ndim == len(shape):
            for axis in self.new_symbols.values():
                shape[axis] = result.shape[axis]
        if result.shape != tuple(shape) or result.dtype != self._node.dtype:
            name = " + ".join(self._node.source.calls) or self._op
            raise ValueError(f"{name} must give {self._node.dtype}{shape}, got {result.dtype}{list(result.shape)}")

    def _stored(self, result: Array, allocate: Allocate) -> TensorRef:
        if isinstance(self._op, Output):
            strides: Sizes = self._op.strides or dense_strides(result.shape)  # type: ignore[assignment]
            output = allocate(result.dtype, result.shape, strides)
            output.array()[...] = result
            return output
        # A program is planned for the layout of what it reads, so that must follow from the sizes alone.
        return TensorRef.of(result if self._node.is_view else np.asarray(result, order="C"))

    def _report(self, seconds: float) -> None:
        op = self._op
        if isinstance(op, Opaque):
            if op.path is not None:
                report_call(self._node, op.path, op.reason, seconds)
        elif not op.is_view and not isinstance(op, Output):
            report_call(self._node, "numpy", "no kernel takes its type or its sizes", seconds)


class NumpyProgram:
    """A program's ops, run by their references."""

    def __init__(self, graph: Graph, nodes: ProgramNodes, sizes: Bindings) -> None:
        self._calls = [NumpyCall(graph, node, sizes) for node in nodes.nodes]
        self.nbytes = sum([call.nbytes for call in self._calls])

    def run(self, state: CallState) -> None:
        for call in self._calls:
            call.run(state)


class _Note(NamedTuple):
    """What `trace` is told of a step. One that only copies has no node."""

    node: Node | None
    product: ProductNote | None


class _Recording:
    """Calls each op's `launch` once, on views, so that its launches are recorded."""

    def __init__(self, graph: Graph, sizes: Bindings, inputs: Values) -> None:
        self._graph = graph
        self._evaluated = cache(lambda size: evaluate(size, sizes))  # the layers repeat a few sizes
        self._with_sizes = cache(lambda op, spelling: op.with_sizes(sizes))  # by `Op.key`
        self._builder = Builder()
        self._repeats = Repeats(self._builder)
        self._views = {node: self._builder.new(x.shape, x.strides, x.dtype) for node, x in inputs.items()}
        self._external = [view.buffer for view in self._views.values()]  # the inputs, and then the results
        self.notes: list[_Note] = []  # for each of the program's steps
        self.results: list[View] = []

    def record(self, nodes: ProgramNodes) -> tuple[Program, dict[Buffer, Place]]:
        builder = self._builder
        with untraced(), recording(builder.recorder.add):
            for node in nodes.nodes:
                if node.operands:
                    self._views[node] = self._launch(node)
                    self._end_step(node)
            for node in nodes.results:
                self.results.append(self._in_own_buffer(node))
                self._external.append(self.results[-1].buffer)
            self._end_step(None)
        return builder.recorder.finish(builder.status.buffer, self._external)

    def _operand_view(self, op: Op, operand: Node) -> View:
        view = self._views.get(operand)
        if view is None:
            weight = self._graph.weight_of(operand)
            assert weight is not None
            view = self._views[operand] = self._builder.constant(weight.values(keep=True))
        if 0 in view.shape and not op.takes_empty_operands:
            raise NeedsReference
        return view

    def _launch(self, node: Node) -> View:
        shape = tuple(map(self._evaluated, node.shape))
        op = self._with_sizes(*node.op.key) if node.op.symbols else node.op
        if 0 in shape and not isinstance(op, Output):
            return self._builder.new(shape, dtype=node.dtype)

        named = {name: self._operand_view(op, operand) for name, operand in node.named.items()}
        first, *others = node.operands
        operands: list[Any] = [self._operand_view(op, first)]
        for operand in others:
            operands.append(self._graph.weight_of(operand) if op.packs_weights else self._operand_view(op, operand))
        return self._repeats.launch(op, shape, operands, named)

    def _end_step(self, node: Node | None) -> None:
        if self._builder.recorder.end_step():
            is_copy = node is None or node.is_view or isinstance(node.op, Output)
            self.notes.append(_Note(None if is_copy else node, self._builder.product_note))
        self._builder.product_note = None

    def _in_own_buffer(self, node: Node) -> View:
        """Return a result in a buffer that holds nothing else, as a copy if need be."""
        x = self._views[node]
        if x.fills_its_buffer and x.buffer not in self._external and x.buffer.constant is None:
            return x
        strides = x.strides if isinstance(node.op, Output) else dense_strides(x.shape, x.order)
        return self._builder.copy(self._builder.new(x.shape, strides, x.dtype), x)


class RecordedProgram:
    """A program for one set of sizes and of inputs' layouts. Making one may raise `NeedsReference`."""

    def __init__(self, graph: Graph, nodes: ProgramNodes, sizes: Bindings, values: Values) -> None:
        recorded = _Recording(graph, sizes, {node: values[node] for node in nodes.inputs})
        self._nodes = nodes
        self._program, places = recorded.record(nodes)
        self._notes = recorded.notes
        self._results = [(view.dtype, view.shape, view.strides) for view in recorded.results]
        self._places = {note.product.x: places[note.product.x.buffer] for note in self._notes if note.product}
        self._needed_bytes = self._program.arena_bytes + sum([view.nbytes for view in recorded.results])
        self.nbytes = 2 * self._program.table.nbytes  # with the notes and the kernels' small tables

    def run(self, state: CallState) -> None:
        require_memory("this call of the model", self._needed_bytes)
        addresses = [state.values[node].address for node in self._nodes.inputs]
        for node, layout in zip(self._nodes.results, self._results, strict=True):
            allocate = state.allocate if type(node.op) is Output else allocate_array
            state.values[node] = result = allocate(*layout)
            addresses.append(result.address)

        self._replay(addresses, state.workspace, state.max_threads)

    def is_whole(self, graph: Graph) -> bool:
        """Return whether it takes just the graph's inputs, and gives just its outputs, which are contiguous."""
        are_contiguous = all(strides == dense_strides(shape) for _, shape, strides in self._results)
        return are_contiguous and self._nodes.inputs == graph.inputs and self._nodes.results == graph.outputs

    def run_on_arrays(self, addresses: list[int], workspace: Workspace, max_threads: int) -> list[Array]:
        """Run a program that `is_whole` on the inputs at these addresses, and return its results."""
        require_memory("this call of the model", self._needed_bytes)
        results = [np.empty(shape, dtype) for dtype, shape, _ in self._results]
        self._replay([*addresses, *map(address_of, results)], workspace, max_threads)
        return results

    def _replay(self, addresses: list[int], workspace: Workspace, max_threads: int) -> None:
        arena = workspace.take_arena(self._program.arena_bytes)
        try:
            arena.status.value = 0
            bases = base_addresses(arena, addresses)
            if is_tracing():
                self._run_step_by_step(bases, max_threads)
            else:
                self._program.run(bases, max_threads)
            if arena.status.value:
                raise IndexError(OUT_OF_RANGE)
        finally:
            workspace.return_arena(arena)

    def _run_step_by_step(self, bases: list[int], max_threads: int) -> None:
        for (node, product), launch_range in zip(self._notes, pairwise(self._program.steps), strict=True):
            density = None if product is None else _density(product.x, self._places[product.x], bases)
            start = time.perf_counter()
            self._program.run(bases, max_threads, launch_range)
            report_launches(node, product, density, time.perf_counter() - start)


PreparedTask = NumpyCall | NumpyProgram | RecordedProgram


def _density(x: View, place: Place, bases: list[int]) -> float:
    return density_of(TensorRef(bases[place.slot] + place.offset + x.offset, x.dtype, x.shape, x.strides, None).array())
