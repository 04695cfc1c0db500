"""Operators that read by indices, and those that build masks and positions."""

from typing import Any

import numpy as np

from ..._model.graph import Node
from ..._model.ops import Gather, GatherElements, Slice
from ..._model.ops.gathers import OUT_OF_RANGE
from ..._model.types import INT64, Array
from .call import Call, normalised_axis, translates


@translates("Gather", takes_any_number=True)
def _gather(call: Call) -> Node:
    return call.add(Gather(normalised_axis(call.attribute("axis", 0), call.x.rank)), *call.given)


@translates("GatherElements", takes_any_number=True)
def _gather_elements(call: Call) -> Node:
    x, indices = call.given
    gathered_axis = normalised_axis(call.attribute("axis", 0), x.rank)
    call.guards.equal(x.rank, indices.rank, "the ranks of its data and its indices")
    for axis, size in enumerate(indices.shape):
        if axis != gathered_axis and not call.guards.is_equal(size, x.shape[axis]):
            x = call.add(Slice(axis, 0, size), x)
    return call.add(GatherElements(gathered_axis), x, indices)


@translates("GatherND", takes_any_number=True, unless=lambda node: node.attributes.get("batch_dims"))
def _gather_by_tuples(call: Call) -> Node:
    x, indices = call.given
    depth = call.guards.specialise(indices.shape[normalised_axis(-1, indices.rank)])
    if not 1 <= depth <= x.rank:
        raise ValueError(f"its indices must have from 1 to {x.rank} coordinates, got {depth}")

    def gather_by_tuples(source: Array, tuples: Array) -> Any:
        try:
            return source[tuple(np.moveaxis(tuples, -1, 0))]
        except IndexError:
            raise IndexError(OUT_OF_RANGE) from None

    return call.in_numpy(gather_by_tuples, x, indices, shape=(*indices.shape[:-1], *x.shape[depth:]))


@translates("Trilu", takes_any_number=True)
def _triangle(call: Call) -> Node:
    normalised_axis(-2, call.x.rank)
    rows, columns = call.x.shape[-2:]
    diagonal = call.guards.minimum(call.guards.maximum(call.scalar(1, 0), -rows), columns)
    function = np.triu if call.attribute("upper", 1) else np.tril
    return call.in_numpy(function, call.x, shape=call.x.shape, sizes=[diagonal])


@translates("CumSum", unless=lambda node: node.attributes.get("exclusive") or node.attributes.get("reverse"))
def _cumulative_sum(call: Call) -> Node:
    axis = normalised_axis(call.guards.specialise(call.scalar(1, None)), call.x.rank)
    return call.in_numpy(lambda x: np.cumsum(x, axis, x.dtype), call.x, shape=call.x.shape)


@translates("ArgMax", "ArgMin", unless=lambda node: node.attributes.get("select_last_index"))
def _extreme_position(call: Call) -> Node:
    axis = normalised_axis(call.attribute("axis", 0), call.x.rank)
    keeps_axis = bool(call.attribute("keepdims", 1))
    shape = (*call.x.shape[:axis], *[1] * keeps_axis, *call.x.shape[axis + 1 :])
    find = np.argmax if call.node.operator == "ArgMax" else np.argmin
    return call.in_numpy(lambda x: find(x, axis, keepdims=keeps_axis), call.x, dtype=INT64, shape=shape)
