"""Runs a translated part of a captured graph on PyTorch's tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._model import types
from ..._model.graph import Graph
from ..._model.model import Model
from ..._model.tensors import TensorRef
from ..._model.views import Sizes
from .._frozen.session import current
from .._frozen.weights import ADVICE, FrozenWeight

HALVES = (torch.float16, torch.bfloat16)
DTYPES: dict[torch.dtype, types.DType] = {
    torch.float32: types.FLOAT32,
    torch.float16: types.FLOAT16,
    torch.bfloat16: types.BFLOAT16,
    torch.bool: types.BOOL,
    torch.int32: types.INT32,
    torch.int64: types.INT64,
}
_TORCH_DTYPES = {own: theirs for theirs, own in DTYPES.items()}
_held = attrgetter("_held")


class _OutOfRange(IndexError, RuntimeError):
    """PyTorch raises the one for an embedding, and the other for `gather`."""


def _reference_to(x: Tensor) -> TensorRef:
    if isinstance(x, FrozenWeight) or x._is_zerotensor():  # which have no memory of their own
        x = x.clone()
    return TensorRef(x.data_ptr(), DTYPES[x.dtype], x.shape, x.stride(), x)


def _allocate(dtype: types.DType, shape: Sizes, strides: Sizes) -> TensorRef:
    tensor = torch.empty_strided(shape, strides, dtype=_TORCH_DTYPES[dtype], device="cpu")
    return TensorRef(tensor.data_ptr(), dtype, shape, strides, tensor)


class _Parameters(NamedTuple):
    """A model's small tensors. Programs read them where they lie, so a write to one takes effect."""

    identity: list[Any]  # their addresses, shapes and strides, any of which a new `.data` may change
    references: list[TensorRef]
    layouts: str  # a string, whose hash is computed only once


@dataclass
class _Bound:
    """A segment with one model's weights."""

    model: Model
    parameters: _Parameters | None = None


class Segment:
    """A graph of the runtime, callable on tensors. Its weights are arguments, so it keeps no model alive."""

    def __init__(
        self,
        graph: Graph,
        *,
        symbols: list[str],
        weights: list[str],
        padding_threshold: float | None,
    ) -> None:
        self._graph = graph
        self._symbols = symbols
        self._weights = weights
        self._padding_threshold = padding_threshold

    def run(
        self, sizes: Sizes, weights: Sequence[Tensor], varying: Sequence[Tensor], small_parameters: Sequence[Tensor]
    ) -> list[Tensor]:
        """Return the outputs. `sizes` are the values of the symbols."""
        key = (self, *map(_held, weights))
        bound = current.session.models.get(key) or self._bind(key)
        parameters = self._parameters(bound, small_parameters)
        inputs = [_reference_to(x) for x in varying]
        layouts = (sizes, parameters.layouts, *[(x.shape, x.strides) for x in inputs])
        bindings = dict(zip(self._symbols, sizes, strict=True))
        try:
            outputs = bound.model.call(layouts, inputs + parameters.references, bindings, _allocate)
        except IndexError as error:
            raise _OutOfRange(*error.args) from None
        return [output.owner for output in outputs]

    def _bind(self, key: tuple[Any, ...]) -> _Bound:
        session = current.session
        weights = {name: held.weight for name, held in zip(self._weights, key[1:], strict=True)}
        graph = self._graph.with_weights(weights)
        model = Model(
            graph, workspace=session.workspace, padding_threshold=self._padding_threshold, precision=session.precision
        )
        bound: _Bound = session.models.setdefault(key, _Bound(model))
        return bound

    def _parameters(self, bound: _Bound, tensors: Sequence[Tensor]) -> _Parameters:
        """Return references to the small tensors, which are made anew only if one has moved."""
        identity = [*map(Tensor.data_ptr, tensors), *map(Tensor.size, tensors), *map(Tensor.stride, tensors)]
        known = bound.parameters
        if known is None or known.identity != identity:
            expected = [node.type for node in self._graph.inputs[len(self._graph.inputs) - len(tensors) :]]
            if [(DTYPES.get(x.dtype), x.shape) for x in tensors] != expected:  # Dynamo doesn't see a change of `.data`
                raise ValueError(f"a frozen model's parameter has another shape or type than it had; {ADVICE}")
            references = [_reference_to(x.detach()) for x in tensors]
            bound.parameters = known = _Parameters(identity, references, repr([x.strides for x in references]))
        return known
