"""The axis of a softmax, and the dense path along it."""

import math
from typing import Any, NamedTuple

from sparsenn_kernels.softmax import columns, rows

from ..._arguments import integer
from ..._planning.costs import Work
from ..._planning.dispatch import Run
from ..._runtime.threads import Launch
from ..._storage.forms import Form
from ..._storage.result import Result
from ..._storage.sparse import Shape
from ..drivers.blocks import Compute, can_stream, in_blocks, is_worth_streaming

SECONDS_PER_CELL, SECONDS_PER_ROW = 0.4e-9, 10e-9
_SHORTEST_STREAMED_ROW = 512  # a row's two ends can't be streamed


class Axis(NamedTuple):
    """An array seen as (outer, length, inner), with softmax over the middle. A lane is one such run."""

    outer: int
    length: int
    inner: int

    @classmethod
    def of(cls, shape: Shape, axis: Any) -> "Axis":
        shape = shape or (1,)
        axis = integer("axis", axis, -len(shape), len(shape) - 1) % len(shape)
        return cls(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    def dense_work(self) -> Work:
        return {"lanes": self.outer} if self.inner == 1 else {"inner_cells": self.outer * self.length * self.inner}


def by_cells(inputs: list[Form], axis: Axis, result: Result, seconds: float, **options: Any) -> Run:
    """Softmax of one input, or the backward of two."""
    length, itemsize, is_forward = axis.length, result.compute.itemsize, len(inputs) == 1

    def bind(count: int, seconds: float) -> Compute:
        if axis.inner != 1:
            strips = columns.choose_strips(length, axis.inner, itemsize)
            kernel = columns.softmax_inner_forward if is_forward else columns.softmax_inner_backward
            launch = Launch(kernel, count * strips.per_slab, seconds)
            return lambda first, out, *blocks: launch((*blocks, out, strips))
        if is_forward:
            launch = Launch(rows.softmax_dense_forward, count, seconds)
            return lambda first, y, x: launch((x, y, length))
        launch = Launch(rows.softmax_dense_backward, count, seconds)
        is_large = length >= _SHORTEST_STREAMED_ROW and is_worth_streaming(count * length * itemsize)
        return lambda first, dx, dy, y: launch((dy, y, dx, length, is_large and can_stream(dx, dy)))

    return in_blocks(bind, axis.outer, inputs, result, seconds, **options)
