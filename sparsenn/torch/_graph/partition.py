"""Decides which nodes of a captured graph the runtime takes, and keeps the reason for each that it doesn't."""

import torch
from torch import Tensor, fx

from ..._model.assumptions import SizeError
from ..._model.graph import Graph
from ..._model.ops import Attention, BatchNorm, LayerNorm, Opaque, Product, Softmax
from ..._model.sizes import symbols_of
from .aten import NodeCalls, example, is_size_arithmetic, name_of, tensors_in
from .effects import Effects
from .layouts import Layout, nodes_with_known_strides
from .rescaling import raw_nodes
from .rules import NO_STEP, Declined, require
from .segment import HALVES
from .sizes import SizeTranslator, symbols_in, unbound_symbols
from .translation import Context, Translation, is_empty_literal, is_weight

_ANCHORS = (Product, Attention, Softmax, LayerNorm, BatchNorm)
_CHECKS = ("_check", "_assert", "_assert_async", "_assert_scalar", "_check_is_size", "_log_api_usage_once")
_ALONE = "alone it would gain nothing"


class Partition:
    """Sorts a captured graph's nodes: each is `taken` by the runtime, or `lazy`, or PyTorch's own.

    A lazy one is a view, a constant or a size. It costs nothing, so whichever side needs it makes it.
    """

    def __init__(
        self,
        graph: fx.Graph,
        calls: dict[fx.Node, NodeCalls],
        effects: Effects,
        sizes: SizeTranslator,
        *,
        skips_padding: bool,
    ) -> None:
        halves = _half_types(graph)
        self.context = Context(calls, sizes, halves, skips_padding, raw_nodes(graph, calls, effects))
        self.effects = effects
        self.taken: set[fx.Node] = set()
        self.lazy = {node for node in graph.nodes if is_size_arithmetic(node)}
        self.constants = {node for node in graph.nodes if is_weight(node)}
        self.reasons: dict[fx.Node, str] = {}
        self._anchors: set[fx.Node] = set()  # the products, attentions and norms, which gain even alone
        self._known_strides = nodes_with_known_strides(graph, calls)
        # A constant is made where PyTorch first needs it, which autocast could change the result of.
        self._has_autocast = any(name_of(node) == "_enter_autocast" for node in graph.nodes)
        self._growing = self._growing_symbols()
        for node in calls:
            if is_empty_literal(node):
                self.lazy.add(node)
                continue
            try:
                self._try(node)
            except Declined as reason:
                self.reasons[node] = str(reason)
        self._leave_what_gains_nothing(graph)

    def is_barrier(self, node: fx.Node) -> bool:
        """Return whether one of PyTorch's nodes may write, or act in another way that nothing may be moved across."""
        found = self.context.calls.get(node)
        if found is None:
            return node.op != "get_attr" and name_of(node) not in _CHECKS
        is_understood = node not in self.reasons or self.reasons[node] == _ALONE
        return node in self.effects.writes or (
            not is_understood and any(each.may_have_undeclared_writes for each in found.calls)
        )

    def reason_for(self, node: fx.Node) -> str:
        return self.reasons.get(node, NO_STEP)

    @property
    def main_reason(self) -> str:
        """The reason that says most about why nothing is taken: that of a call with a weight, if there is one."""
        for node, reason in self.reasons.items():
            if any(map(_is_matrix_parameter, node.all_input_nodes)):
                return reason
        return next(iter(self.reasons.values()), "sparsenn has no step for its calls")

    def _growing_symbols(self) -> frozenset[str]:
        """Return the symbols in the length of a KV cache, to which each call of a generating model adds one token."""
        symbols: frozenset[str] = frozenset()
        joins = [call for found in self.context.calls.values() for call in found.calls if call.name == "cat"]
        for call in joins:  # cat([cache (B, H, T, D), new (B, H, 1, D)], dim=-2)
            rank = call.result.dim()
            is_token_axis = rank >= 4 and call.arguments.get("dim", 0) % rank == rank - 2
            if is_token_axis:
                lengths = [self.context.sizes.of(x.shape[-2]) for x in call.operands if x.dim() == rank]
                if len(lengths) == 2 and lengths[1] == 1:
                    symbols |= symbols_of(lengths[0])
        return symbols

    def _try(self, node: fx.Node) -> None:
        """Translate a node on its own, and mark it as the runtime's. Raises `Declined`."""
        is_write = node in self.effects.writes
        require(not is_write or node in self.effects.unseen_writes, "it writes to a tensor that something else reads")
        translation = Translation(self.context, lambda other: other is node or other in self.constants)
        translation.values_of(node)
        graph = translation.graph
        varies = any(each.op.symbols or isinstance(each.op, Opaque) for each in graph.nodes)
        is_constant = not graph.inputs and not varies
        if node not in self.effects.views:
            self._check_results(node)
            translation.add_outputs(node, is_read_on=False)
        self._check_sizes(graph)
        can_move = node in self.effects.views or not self._has_autocast
        if is_constant and can_move and not self.effects.is_ever_written(node):
            self.constants.add(node)
            self.lazy.add(node)
            return

        computed = [each for each in graph.nodes if each.inputs and each not in graph.outputs]
        has_kernels = all(isinstance(each.op, Product | Opaque) or each.op.has_kernel(each) for each in computed)
        require(has_kernels, "it isn't on floats")
        (self.lazy if node in self.effects.views else self.taken).add(node)
        if any(isinstance(each.op, _ANCHORS) for each in computed):
            self._anchors.add(node)

    def _check_results(self, node: fx.Node) -> None:
        results = tensors_in(example(node))
        require(node in self._known_strides, "its strides can't be foreseen")
        require(all(0 not in Layout.of(x).shape for x in results), "it has an empty tensor")
        storages = {x.untyped_storage()._cdata for x in results}
        require(len(storages) == len(results), "its results share memory")
        require(all(Layout.of(x).has_no_gaps for x in results), "its result has gaps")
        require(isinstance(example(node), Tensor) or type(example(node)) is tuple, "its results have names")

    def _check_sizes(self, graph: Graph) -> None:
        sizes = self.context.sizes
        require(unbound_symbols(graph) <= sizes.origins.keys(), "its sizes depend on the data, or on floats")
        is_fixed = symbols_in(graph).isdisjoint(self._growing)
        require(is_fixed, "its size grows with each token, and PyTorch's needs no new plan")
        try:
            graph.assumptions.check(sizes.hints)
        except SizeError as error:
            raise Declined(str(error)) from error

    def _leave_what_gains_nothing(self, graph: fx.Graph) -> None:
        """Give memory-bound nodes back to PyTorch, unless they follow one of our anchors, or feed only our nodes."""
        after_anchor = set(self._anchors)
        for node in graph.nodes:
            is_ours = node in self.taken or (node in self.lazy and not is_size_arithmetic(node))
            if is_ours and not after_anchor.isdisjoint(node.all_input_nodes):
                after_anchor.add(node)
        kept: set[fx.Node] = set()
        for node in reversed(graph.nodes):
            readers = [user for user in node.users if not is_size_arithmetic(user)]
            is_ours = node in self.lazy or node in self.taken
            if (is_ours and kept.issuperset(readers)) or (node in self.taken and node in after_anchor):
                kept.add(node)
            elif node in self.taken:
                self.taken.remove(node)
                self.reasons[node] = _ALONE


def _half_types(graph: fx.Graph) -> frozenset[torch.dtype]:
    """Return the 16-bit types that the model is of: its parameters', or if it has none, its inputs'."""
    inputs = [x for node in graph.find_nodes(op="placeholder") for x in tensors_in(example(node))]
    parameters = [x for x in inputs if isinstance(x, torch.nn.Parameter)]
    return frozenset(x.dtype for x in parameters or inputs if x.dtype in HALVES)


def _is_matrix_parameter(node: fx.Node) -> bool:
    return isinstance(example(node), torch.nn.Parameter) and example(node).dim() > 1
