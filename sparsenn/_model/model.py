"""A graph that is ready to run, at any of the sizes that it allows."""

import sys
from collections.abc import Hashable, Sequence

from .._ops.frozen.weights import Precision
from .._planning.trace import Decision, is_tracing, record
from .._runtime.thread_count import get_num_threads
from .assumptions import SizeError
from .builder import NeedsReference
from .graph import Graph, Node
from .ops import Product
from .passes import optimise
from .schedule import ProgramNodes, schedule
from .sizes import Bindings, Expression, evaluate
from .tasks import CallState, NumpyCall, NumpyProgram, PreparedTask, RecordedProgram
from .tensors import Allocate, TensorRef, allocate_array, layouts_key
from .types import Array
from .weights import Weight
from .workspace import Plan, Workspace, planning


class Model:
    """Optimises a graph and packs its weights. Threads may share it.

    With a `padding_threshold`, it skips the tokens that attention masks exclude, or give at most that score.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        workspace: Workspace | None = None,
        padding_threshold: float | None = None,
        skips_zeros: bool = True,
        precision: Precision = "float32",
        max_threads: int | None = None,
    ) -> None:
        self._workspace = workspace or Workspace()
        self._max_threads = max_threads or sys.maxsize
        with planning.lock:
            self.graph, self._why_padding_is_computed = optimise(
                graph, padding_threshold=padding_threshold, skips_zeros=skips_zeros, precision=precision
            )
            self._pack_weights()
        self._tasks = schedule(self.graph)

    def _pack_weights(self) -> None:
        """Pack the products' weights. One that is also read in another way, as a tied table is, stays plain too."""
        products = []
        for node in self.graph.nodes:
            read_plain = node.inputs
            if isinstance(node.op, Product) and node.op.has_kernel(node):
                products.append((node.operands[1:], node.op.packing))
                read_plain = (node.operands[0], *node.named.values())
            for weight in self._weights_among(read_plain):
                weight.values(keep=True)
        for operands, packing in products:
            Weight.pack(self._weights_among(operands), packing)

    def _weights_among(self, nodes: Sequence[Node]) -> list[Weight]:
        return [weight for weight in map(self.graph.weight_of, nodes) if weight is not None]

    def run(self, inputs: Sequence[Array], sizes: Bindings | None = None) -> list[Array]:
        """Return the outputs, as new arrays. `sizes` binds the symbols that aren't an axis of some input."""
        given = [TensorRef.of(array) for array in inputs]
        sizes = sizes or {}
        return [output.array() for output in self.call(layouts_key(given, sizes), given, sizes, allocate_array)]

    def call(
        self, layouts: Hashable, inputs: Sequence[TensorRef], sizes: Bindings, allocate: Allocate
    ) -> list[TensorRef]:
        """Run on any library's memory. Calls with equal `layouts` must have equal types, shapes, strides and sizes."""
        workspace = self._workspace
        plan_key = self._plan_key(layouts)
        plan = workspace.plans.get(plan_key) or workspace.keep(plan_key, self._new_plan(inputs, sizes))
        if self._why_padding_is_computed and is_tracing():
            record(Decision("skip_padding", "dense", None, f"nothing is skipped: {self._why_padding_is_computed}"))

        values = dict(zip(self.graph.inputs, inputs, strict=True))
        state = CallState(values, workspace, allocate, self._max_threads)
        for number, (_, released) in enumerate(self._tasks):
            task = plan.prepared.get(number) or self._prepare(plan, number, state)
            task.run(state)
            if type(task) is NumpyCall and task.new_symbols:
                plan_key, plan = self._refined_plan(plan_key, plan, task.found_sizes(values))
            for node in released:
                del values[node]
        return [values[output] for output in self.graph.outputs]

    def _plan_key(self, layouts: Hashable) -> Hashable:
        return self, get_num_threads(), layouts

    def _refined_plan(self, key: Hashable, plan: Plan, found: dict[str, int]) -> tuple[Hashable, Plan]:
        """Return the key and the plan for the rest of a call, given sizes that depend on its data.

        One such size is the number of tokens that aren't padding.
        """
        workspace = self._workspace
        key = (key, *found.values())
        return key, workspace.plans.get(key) or workspace.keep(key, self._checked_plan(plan.sizes | found))

    def _new_plan(self, inputs: Sequence[TensorRef], given: Bindings) -> Plan:
        sizes = dict(given)
        pairs = list(zip(self.graph.inputs, inputs, strict=True))
        for node, x in pairs:
            for size, value in zip(node.shape, x.shape, strict=False):
                if isinstance(size, Expression) and size.name:
                    sizes.setdefault(size.name, value)
        for node, x in pairs:
            if x.dtype != node.dtype:
                raise TypeError(f"{node.op} must be {node.dtype}, got {x.dtype}")
            if len(x.shape) != node.rank or x.shape != tuple([evaluate(size, sizes) for size in node.shape]):
                raise SizeError(f"{node.op} must have shape {node.shape}, where {sizes}, got {x.shape}")
        return self._checked_plan(sizes)

    def _checked_plan(self, sizes: dict[str, int]) -> Plan:
        self.graph.assumptions.check(sizes)
        return Plan(sizes)

    def _prepare(self, plan: Plan, number: int, state: CallState) -> PreparedTask:
        work = self._tasks[number].work
        prepared: PreparedTask
        with planning.lock:
            if isinstance(work, ProgramNodes):
                try:
                    prepared = RecordedProgram(self.graph, work, plan.sizes, state.values)
                except NeedsReference:
                    prepared = NumpyProgram(self.graph, work, plan.sizes)
            else:
                prepared = NumpyCall(self.graph, work, plan.sizes)
            plan.prepared[number] = prepared
            plan.nbytes += prepared.nbytes
        return prepared
