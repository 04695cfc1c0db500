"""Launches the kernels of an op that works along one axis."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.drivers.along import LAST_PHASE, SLOTS, AlongKernels, Grid, Segments
from sparsenn_kernels.drivers.strip import strip_width

from ..._arguments import integer
from ..._planning.costs import Model, Work
from ..._planning.dispatch import Route, Run
from ..._runtime.threads import Launch
from ..._storage.forms import Form
from ..._storage.result import Result
from ..._storage.sparse import Array, Shape
from .blocks import Bind, Compute, can_stream, in_blocks, is_worth_streaming
from .routes import dense_route

LONGEST_ROW = 1 << 18  # a longer one is cut into segments, which threads share and Ctrl-C can come between
SHORTEST_STREAMED_ROW = 512  # a row's two ends can't be streamed
_NARROW = 4
_MOST_SEGMENTS = 1024  # each segment adds up all their partial sums


class Axis(NamedTuple):
    """An array seen as (outer, length, inner), with the op along the middle. A lane is one such run."""

    outer: int
    length: int
    inner: int

    @classmethod
    def of(cls, shape: Shape, axis: Any) -> "Axis":
        shape = shape or (1,)
        axis = integer("axis", axis, -len(shape), len(shape) - 1) % len(shape)
        return cls(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    @property
    def is_cut(self) -> bool:
        return self.inner == 1 and self.length > LONGEST_ROW

    @property
    def is_narrow(self) -> bool:
        """Whether neither a row nor a slab's width would fill much of a vector."""
        return (self.length if self.inner == 1 else self.inner) <= _NARROW

    def is_worth_streaming(self, result: Result, count: int) -> bool:
        """For a block of `count` slabs."""
        run = self.length if self.inner == 1 else self.inner
        nbytes = result.size // self.outer * count * result.dtype.itemsize
        return run >= SHORTEST_STREAMED_ROW and is_worth_streaming(nbytes, result.has_out)

    def dense_work(self) -> Work:
        return {"lanes": self.outer} if self.inner == 1 else {"inner_cells": self.outer * self.length * self.inner}


def _launcher(
    kernels: AlongKernels, grid: Grid, result: Result, seconds: float
) -> Callable[[tuple[tuple[Any, ...], Grid]], None]:
    groups, width = -(-grid.outer // grid.group), strip_width(result.compute)
    if Axis(grid.outer, grid.length, grid.inner).is_narrow and grid.group == 1:
        return Launch(kernels.bundles, -(-grid.outer * grid.inner // width), seconds)
    if grid.inner != 1:
        return Launch(kernels.strips, grid.outer * -(-grid.inner // width), seconds)
    if grid.length <= LONGEST_ROW:
        return Launch(kernels.rows, groups, seconds)
    size = max(LONGEST_ROW // 4, -(-grid.length // _MOST_SEGMENTS))
    count = -(-grid.length // size)
    launch = Launch(kernels.segments, groups * count, seconds / (kernels.reductions + 1))

    def in_phases(arguments: tuple[tuple[Any, ...], Grid]) -> None:
        partials = np.empty((grid.outer, count, SLOTS))
        for phase in (*range(kernels.reductions), LAST_PHASE):
            launch((*arguments, Segments(partials, count, size, phase)))

    return in_phases


def bind_along(kernels: AlongKernels, axis: Axis, result: Result, group: int = 1) -> Bind:
    """For `in_blocks`. The formula takes a block of the result, then those of the inputs, then the call's values."""

    def bind(count: int, seconds: float) -> Compute:
        plain = Grid(0, count, axis.length, axis.inner, group, False)
        launch = _launcher(kernels, plain, result, seconds)
        is_large = axis.inner == 1 and axis.is_worth_streaming(result, count)

        def compute(first: int, *arguments: Array) -> None:
            streams = is_large and can_stream(*arguments[:2])
            launch((arguments, plain._replace(top=first, streams=streams) if first or streams else plain))

        return compute

    return bind


def along_route(
    model: Model,
    kernels: AlongKernels,
    axis: Axis,
    inputs: list[Form],
    result: Result,
    around: Callable[[Run], Run] = lambda run: run,
    workspace: float = 0,
    group: int = 1,
    result_entries: float = math.inf,
) -> Route:
    """The model has "overhead", "cells", "lanes" and "inner_cells".

    `around` makes the op's run from that of the kernels, which takes `out`, `inputs` and the formula's other arguments.
    """
    result = result.with_halves()

    def prepare(seconds: float) -> Run:
        if not inputs[0].size:
            return around(lambda out, *unused: result.zeros(out))
        bind = bind_along(kernels, axis, result, group)
        return around(in_blocks(bind, axis.outer, inputs, result, seconds, group=group))

    return dense_route(model, prepare, axis.outer, inputs, result, result_entries, axis.dense_work(), workspace, group)
