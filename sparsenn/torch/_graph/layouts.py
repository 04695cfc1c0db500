"""Finds the values whose real strides are their fake tensors'.

A frozen model's results have the stock model's strides, and whether `flatten` gives a view or a copy follows from
strides too. Fake tensors mispredict some, for operands that aren't contiguous. There the real op is tried, on zeros.
"""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..._model.views import dense_strides, span
from .aten import AtenCall, NodeCalls, example, tensors_in
from .sizes import hint

# Whatever their operands' strides are.
_ALWAYS_CONTIGUOUS = frozenset(["linear", "addmm", "mm", "bmm", "matmul", "conv1d", "conv_transpose1d", "embedding"])
_ALWAYS_CONTIGUOUS |= {"layer_norm", "softmax", "log_softmax", "contiguous"}
_EXACTLY_FAKED = frozenset(["conv2d", "conv3d"])  # their fakes ask the real backend, and trying them would be slow


class Layout(NamedTuple):
    """A tensor's type, shape and strides, in the call that is being captured."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # with 0 for an axis of size 1, whose stride means nothing

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        shape = tuple(map(hint, tensor.shape))
        strides = [0 if size == 1 else hint(stride) for size, stride in zip(shape, tensor.stride(), strict=True)]
        return cls(tensor.dtype, shape, tuple(strides))

    def _is_dense_in(self, order: list[int]) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        return all(size == 1 or own == dense for size, own, dense in pairs)

    @property
    def is_contiguous(self) -> bool:
        return self._is_dense_in(list(range(len(self.shape))))

    @property
    def has_no_gaps(self) -> bool:
        return self._is_dense_in(sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis]))


def _with_layouts(value: Any) -> Hashable:
    if isinstance(value, tuple | list):
        return tuple(map(_with_layouts, value))
    return Layout.of(value) if isinstance(value, Tensor) else hint(value)


def _with_zeros(described: Any) -> Any:
    if isinstance(described, Layout):
        pairs = zip(described.shape, described.strides, strict=True)
        strides = [1 if size == 1 else stride for size, stride in pairs]
        cells = torch.zeros(span(described.shape, strides), dtype=described.dtype, device="cpu")
        return cells.as_strided(described.shape, strides)
    return list(map(_with_zeros, described)) if isinstance(described, tuple) else described


@lru_cache(maxsize=1024)
def _real_layouts(op: Any, arguments: tuple[tuple[str, Hashable], ...]) -> list[Layout] | None:
    try:
        return [
            Layout.of(result) for result in tensors_in(op(**{name: _with_zeros(value) for name, value in arguments}))
        ]
    except (RuntimeError, IndexError):  # zeros don't suit it
        return None


def _has_known_strides(call: AtenCall, *, operands_are_known: bool) -> bool:
    """Return whether the real call's results will have the strides of the fake ones."""
    if any(tensor.layout != torch.strided for tensor in (*call.operands, *tensors_in(call.result))):
        return False
    results = [Layout.of(result) for result in tensors_in(call.result)]
    if call.name in _ALWAYS_CONTIGUOUS and results[0].is_contiguous:
        return True
    if not operands_are_known:
        return False
    if call.may_return_a_view or call.name in _EXACTLY_FAKED or all(Layout.of(x).is_contiguous for x in call.operands):
        return True
    is_idle_dropout = call.name.endswith("dropout") and not call.arguments.get("train", True)
    if call.result is call.first or is_idle_dropout:  # it returns its operand
        return True
    is_random = torch.Tag.nondeterministic_seeded in call.op.tags
    if call.name == "scaled_dot_product_attention":
        is_random = bool(call.arguments.get("dropout_p"))
    if is_random or call.op.namespace != "aten":  # trying it would have effects
        return False
    return results == _real_layouts(call.op, tuple([(name, _with_layouts(x)) for name, x in call.arguments.items()]))


def nodes_with_known_strides(graph: fx.Graph, calls: dict[fx.Node, NodeCalls]) -> set[fx.Node]:
    """Return the nodes whose strides are known. Dynamo guards those of the inputs."""
    foreseen = {node for node in graph.nodes if node.op in ("placeholder", "get_attr")}
    for node, found in calls.items():
        unknown = {id(x) for used in node.all_input_nodes if used not in foreseen for x in tensors_in(example(used))}
        for call in found.calls:
            try:
                is_known = _has_known_strides(call, operands_are_known=unknown.isdisjoint(map(id, call.operands)))
            except ValueError:  # a size depends on the data
                is_known = False
            if not is_known:
                unknown.update(map(id, tensors_in(call.result)))
        if unknown.isdisjoint(map(id, tensors_in(found.result))):
            foreseen.add(node)
    return foreseen
