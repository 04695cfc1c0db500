"""Translates a graph that Dynamo captured into models of the runtime, with PyTorch's own calls between them.

aten       finds the ATen calls that each node makes, which have one spelling and a schema
effects    reads aliases and writes from those schemas, and finds the writes that nobody can see
layouts    finds the values whose real strides are known
rescaling  finds the values that follow from the input with no product or norm between
partition  decides which nodes the runtime takes, by trying `rules` on each
cutting    gathers those into as few segments as it can, and leaves every other node as Dynamo wrote it
"""

from typing import Any

from torch import fx

from ..._planning.trace import Decision, is_tracing, record
from .._context import graph_break, is_outermost
from .._frozen.session import ENTRY_NAME, current
from .aten import ChangesShapes, find_calls
from .cutting import Cutter
from .effects import Effects
from .partition import Partition
from .reporting import EagerCall, run_traced
from .sizes import SizeCheck, SizeTranslator


class Compiled:
    """A captured graph, ready to run. It holds no weight and no program, since Dynamo may keep it for ever."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._interruption = graph_break(module)
        self._why_padding_is_computed: str | None = None
        skips_padding = current.skips_padding
        if skips_padding and (self._interruption or not is_outermost(ENTRY_NAME)):
            self._why_padding_is_computed = "its graph breaks, so not every use of a token can be seen"
            skips_padding = False

        self.exposes_weights = True  # whether a view of a weight may be written to, or outlive the call
        self.obstacle: str | None = None  # why it has no step of ours, if so
        self._captured = module
        self._cut: fx.GraphModule | None = None  # with segments in place of the nodes that the runtime takes
        has_attention = False
        try:
            calls = find_calls(module.graph)
        except ChangesShapes:
            self.obstacle = "the graph has an `out=` or an in-place call that may change a tensor's shape"
        else:
            effects = Effects(module.graph, calls)
            sizes = SizeTranslator(module.graph)
            partition = Partition(module.graph, calls, effects, sizes, skips_padding=skips_padding)
            cutter = Cutter(module.graph, partition)
            self.exposes_weights = effects.exposes_weights
            self.obstacle = None if partition.taken else partition.main_reason
            self._cut = fx.GraphModule(module, cutter.graph)
            self._left = cutter.left
            self._size_check = SizeCheck(module.graph, sizes.origins, cutter.assumptions)
            has_attention = cutter.has_attention
        if skips_padding and not has_attention:
            self._why_padding_is_computed = "it has no attention that sparsenn runs"

    def __call__(self, *values: Any) -> Any:
        if is_tracing():
            self._report()
        if self._cut is None:
            return self._run_in_pytorch(values, str(self.obstacle))
        if failure := self._size_check.failure(values):
            return self._run_in_pytorch(values, failure)
        return run_traced(self._cut, self._left, values) if is_tracing() else self._cut.forward(*values)

    def _report(self) -> None:
        if self._interruption:
            record(Decision("forward", "torch", None, f"the graph breaks off: {self._interruption}"))
        if self._why_padding_is_computed:
            record(Decision("skip_padding", "dense", None, f"nothing is skipped: {self._why_padding_is_computed}"))

    def _run_in_pytorch(self, values: tuple[Any, ...], reason: str) -> Any:
        if not is_tracing():
            return self._captured.forward(*values)
        calls = [node for node in self._captured.graph.nodes if node.op.startswith("call")]
        return run_traced(self._captured, {node: EagerCall.of(node, reason) for node in calls}, values)


def backend(module: fx.GraphModule, inputs: list[Any]) -> Compiled:
    try:
        return Compiled(module)
    except LookupError as error:  # which Dynamo would pass on as the model's own
        raise RuntimeError(repr(error)) from error
