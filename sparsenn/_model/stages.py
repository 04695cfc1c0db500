"""Makes one step of a schedule ready for a set of sizes, and runs it: as a program, or as a call of NumPy."""

import math
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sparsenn_kernels.lang.memory import CACHE_LINE

from .._planning.trace import is_tracing, untraced
from .._runtime.memory import require_memory
from .._runtime.threads import recording
from .builder import Builder, NeedsReference, ProductNote
from .graph import Graph, Node, Output
from .ops import Opaque
from .ops.gathers import OUT_OF_RANGE
from .program import Place
from .report import density_of, report_call, report_launches
from .schedule import Stage
from .sizes import Bindings, Expression, Size, evaluate
from .tensors import Allocate, TensorRef, address_of, allocate_array
from .types import Array
from .views import Buffer, Sizes, View, dense_strides
from .workspace import Workspace

Values = dict[Node, TensorRef]


class Run(NamedTuple):
    """What the steps of one call share."""

    values: Values
    workspace: Workspace
    allocate: Allocate  # for the graph's outputs
    max_threads: int


class _KnownSizes(dict[Size, int]):
    """Evaluates each expression once."""

    def __init__(self, bindings: Bindings) -> None:
        self._bindings = bindings

    def __missing__(self, size: Size) -> int:
        self[size] = value = evaluate(size, self._bindings)
        return value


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

    def run(self, run: Run) -> None:
        node = self._node
        if self._constant is not None:
            run.values[node] = self._constant
            return
        start = time.perf_counter()
        if not node.op.is_view:
            require_memory("a value within the model", math.prod(self._shape) * node.dtype.itemsize)
        operands = [run.values[operand].array() for operand in node.operands]
        named = {name: run.values[operand].array() for name, operand in node.named.items()}
        with np.errstate(all="ignore"):
            result = np.asarray(self._op.reference(*operands, **named))
        self._check(result)
        run.values[node] = self._stored(result, run.allocate)
        if is_tracing():
            self._report(time.perf_counter() - start)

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


class NumpyStage:
    """A program's ops, run by their references."""

    def __init__(self, graph: Graph, stage: Stage, sizes: Bindings) -> None:
        self._calls = [NumpyCall(graph, node, sizes) for node in stage.nodes]
        self.nbytes = sum([call.nbytes for call in self._calls])

    def run(self, run: Run) -> None:
        for call in self._calls:
            call.run(run)


class _Note(NamedTuple):
    node: Node | None
    product: ProductNote | None


class ProgramStage:
    """Each op's `launch` runs once, on views, and its launches are recorded. Raises `NeedsReference`."""

    def __init__(self, graph: Graph, stage: Stage, sizes: Bindings, inputs: Sequence[TensorRef]) -> None:
        self._stage = stage
        self._builder = builder = Builder()
        self._notes: list[_Note] = []  # for each of the program's steps
        views = {node: builder.new(x.shape, x.strides, x.dtype) for node, x in zip(stage.inputs, inputs, strict=True)}
        external = [builder.status.buffer, *[view.buffer for view in views.values()]]
        known = _KnownSizes(sizes)
        with untraced(), recording(builder.recorder.add):
            for node in stage.nodes:
                if node.inputs:
                    shape = tuple([known[size] for size in node.shape])
                    views[node] = self._launch(graph, node, shape, sizes, views)
                    self._end_step(None if node.is_view or isinstance(node.op, Output) else node)
            results = []
            for node in stage.results:
                results.append(self._in_own_buffer(node, views[node], external))
                external.append(results[-1].buffer)
            self._end_step(None)
        del self._builder
        self._program, places = builder.recorder.finish(external)
        self._results = [(view.dtype, view.shape, view.strides) for view in results]
        self._places = {
            note.product.x: places.get(note.product.x.buffer) for note in self._notes if note.product is not None
        }
        self._needed_bytes = self._program.arena_bytes + sum([view.nbytes for view in results])
        self.nbytes = 2 * self._program.table.nbytes  # with the notes and the kernels' small tables

    def _launch(self, graph: Graph, node: Node, shape: Sizes, sizes: Bindings, views: dict[Node, View]) -> View:
        builder = self._builder
        op = node.op.with_sizes(sizes)
        if 0 in shape and not isinstance(op, Output):
            return builder.new(shape, dtype=node.dtype)

        def view_of(operand: Node) -> View:
            if operand not in views:
                weight = graph.weight_of(operand)
                assert weight is not None
                views[operand] = builder.constant(weight.values(keep=True))
            if not op.takes_empty_operands and 0 in views[operand].shape:
                raise NeedsReference
            return views[operand]

        x, *others = node.operands
        named = {name: view_of(operand) for name, operand in node.named.items()}
        result: View = op.launch(
            builder, shape, view_of(x), *map(graph.weight_of if op.packs_weights else view_of, others), **named
        )
        return result

    def _end_step(self, node: Node | None) -> None:
        if self._builder.recorder.end_step():
            self._notes.append(_Note(node, self._builder.product_note))
        self._builder.product_note = None

    def _in_own_buffer(self, node: Node, x: View, taken: list[Buffer]) -> View:
        """A buffer that holds just this result becomes the result. Any other is copied."""
        if x.fills_its_buffer and x.buffer not in taken and x.buffer.constant is None:
            return x
        strides = x.strides if isinstance(node.op, Output) else dense_strides(x.shape, x.order)
        return self._builder.copy(self._builder.new(x.shape, strides, x.dtype), x)

    def run(self, run: Run) -> None:
        stage = self._stage
        require_memory("this call of the model", self._needed_bytes)
        addresses = [run.values[node].address for node in stage.inputs]
        for node, layout in zip(stage.results, self._results, strict=True):
            allocate = run.allocate if type(node.op) is Output else allocate_array
            run.values[node] = result = allocate(*layout)
            addresses.append(result.address)

        self._replay(addresses, run.workspace, run.max_threads)

    def is_whole(self, graph: Graph) -> bool:
        """Return whether it takes just the graph's inputs, and gives just its outputs, which are contiguous."""
        are_contiguous = all(strides == dense_strides(shape) for _, shape, strides in self._results)
        return are_contiguous and self._stage.inputs == graph.inputs and self._stage.results == graph.outputs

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
            bases = [0, arena.address + CACHE_LINE, arena.address, *addresses]
            if is_tracing():
                self._run_step_by_step(bases, max_threads)
            else:
                self._program.run(bases, max_threads)
            if arena.status.value:
                raise IndexError(OUT_OF_RANGE)
        finally:
            workspace.return_arena(arena)

    def _run_step_by_step(self, bases: list[int], max_threads: int) -> None:
        for (node, product), edges in zip(self._notes, pairwise(self._program.steps), strict=True):
            density = None if product is None else _density(product.x, self._places[product.x], bases)
            start = time.perf_counter()
            self._program.run(bases, max_threads, edges)
            report_launches(node, product, density, time.perf_counter() - start)


def _density(x: View, place: Place | None, bases: list[int]) -> float | None:
    if place is None:  # it is a constant
        return None
    return density_of(TensorRef(bases[place.base] + place.offset + x.offset, x.dtype, x.shape, x.strides, None).array())
