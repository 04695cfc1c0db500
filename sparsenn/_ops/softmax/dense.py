"""The axis of a softmax, and the dense path along it."""

import math
from typing import Any, NamedTuple

from sparsenn_kernels.softmax import columns, rows

from ..._arguments import integer
from ..._costs import Work
from ..._runtime.threads import run_kernel
from ..._storage.blocks import run_in_blocks, should_stream
from ..._storage.results import Result
from ..._storage.sparse import Array, Operand, Shape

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


def dense_rows(length: int, *arrays: Array) -> None:
    """Softmax of one input into the last array, or the backward of two."""
    count = arrays[0].size // length
    seconds = count * (length * SECONDS_PER_CELL + SECONDS_PER_ROW)
    if len(arrays) == 2:
        run_kernel(rows.softmax_dense_forward, (*arrays, length), count, seconds)
    else:
        streams = length >= _SHORTEST_STREAMED_ROW and should_stream(arrays[2], arrays[0])
        run_kernel(rows.softmax_dense_backward, (*arrays, length, streams), count, seconds)


def run_dense(inputs: list[Operand], axis: Axis, result: Result, **options: Any) -> Any:
    def compute(first: int, last: int, *blocks: Array) -> None:
        if axis.inner == 1:
            dense_rows(axis.length, *blocks)
            return
        kernel = columns.softmax_inner_forward if len(inputs) == 1 else columns.softmax_inner_backward
        strips = columns.choose_strips(axis.length, axis.inner, result.compute.itemsize)
        run_kernel(kernel, (*blocks, strips), (last - first) * strips.per_slab, 2 * blocks[0].size * SECONDS_PER_CELL)

    return run_in_blocks(compute, axis.outer, inputs, result, result.size * SECONDS_PER_CELL, **options)
