"""The sparse path of softmax."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.drivers.along import AlongKernels
from sparsenn_kernels.runtime.launch import RangeKernel
from sparsenn_kernels.softmax import along, rows

from ..._planning.costs import Work
from ..._runtime.threads import kernel_threads, per_thread, run_kernel
from ..._storage.convert import SECONDS_PER_BYTE, SECONDS_PER_ENTRY, to_csr, transposed
from ..._storage.forms import Form
from ..._storage.result import Result
from ..._storage.sparse import Array, Operand, Sparse, positions_of, with_values
from ..drivers.along import LONGEST_ROW, Axis, bind_along
from ..drivers.blocks import Compute, in_blocks

SECONDS_PER_CELL, SECONDS_PER_ROW = 0.4e-9, 10e-9


def is_by_rows(x: Form, axis: Axis) -> bool:
    """Whether each lane can be a CSR row. An N-D sparse array may have far more lanes than entries."""
    return axis.inner == 1 and (x.ndim <= 2 or not x.is_sparse)


class Segments:
    """Values in groups, over each of which the softmax is taken. Group i has `indptr[i]` up to `indptr[i + 1]`."""

    def __init__(self, indptr: Array, order: Array | None = None) -> None:
        """`order` lists the values group by group, unless they already lie so."""
        self.indptr = indptr
        self.order = order

    def _run(self, inputs: list[Array], for_short: Callable[..., None], for_long: Callable[..., None]) -> Array:
        """Call `for_short(groups, *inputs, out)` on ranges of short groups, and `for_long(group, ...)` on the others.

        A long group gets only its own values.
        """
        indptr = self.indptr
        grouped = inputs if self.order is None else [values[self.order] for values in inputs]
        out = np.empty_like(inputs[0])
        long_groups = np.flatnonzero(np.diff(indptr) > LONGEST_ROW).tolist() if len(out) > LONGEST_ROW else []
        first = 0
        for group in long_groups:
            for_short(range(first, group), *grouped, out)
            for_long(group, *[values[indptr[group] : indptr[group + 1]] for values in (*grouped, out)])
            first = group + 1
        for_short(range(first, len(indptr) - 1), *grouped, out)
        if self.order is None:
            return out
        restored = np.empty_like(out)
        restored[self.order] = out
        return restored

    def _launch(self, kernel: RangeKernel, groups: range, *arguments: Any) -> None:
        indptr = self.indptr[groups.start : groups.stop + 1]
        seconds = int(indptr[-1] - indptr[0]) * SECONDS_PER_CELL + len(indptr) * SECONDS_PER_ROW
        run_kernel(kernel, (indptr, *arguments), len(groups), seconds, indptr=indptr)

    def softmax(self, values: Array, length: int) -> tuple[Array, Array]:
        """Return the values' weights, and each group's weight for the unstored zeros that fill it up to `length`."""
        backgrounds = np.empty(len(self.indptr) - 1, values.dtype)

        def for_short(groups: range, x: Array, y: Array) -> None:
            self._launch(rows.softmax_csr_forward, groups, x, y, backgrounds[groups.start :], length)

        def for_long(group: int, x: Array, y: Array) -> None:
            zeros = max(length - len(x), 0)  # together they weigh as much as one score of log(zeros)
            scores = np.append(x, x.dtype.type(math.log(zeros) if zeros else -math.inf))
            _as_one_long_row(along.FORWARD, scores, scores)
            y[:] = scores[:-1]
            background = scores[-1] / max(zeros, 1)
            backgrounds[group] = 0 if background < np.finfo(x.dtype).tiny else background

        return self._run([values], for_short, for_long), backgrounds

    def gradient(self, dy: Array, y: Array) -> Array:
        """Return the gradient of the values whose softmax is `y`."""
        return self._run(
            [dy, y],
            partial(self._launch, rows.softmax_csr_backward),
            lambda group, dy, y, dx: _as_one_long_row(along.BACKWARD, dx, dy, y),
        )


class Lanes(Segments):
    """A matrix's entries, grouped by the lane that they lie in."""

    def __init__(self, x: Operand, dtype: np.dtype[Any], axis: Axis) -> None:
        self.numbers: Array | slice = slice(None)  # which lanes `indptr` lists
        if is_by_rows(Form.of(x), axis):
            self.csr = to_csr(x, dtype, (axis.outer, axis.length))
            super().__init__(self.csr.indptr)
            return
        self.csr = csr = to_csr(x, dtype)
        are_columns = (csr.rows, csr.columns) == (axis.length, axis.inner)
        if are_columns and csr.columns <= 8 * len(csr.data):
            by_column = transposed(with_values(csr, np.arange(len(csr.data))))
            super().__init__(by_column.indptr, order=by_column.data)
            return
        lanes = csr.indices if are_columns else self._lane_numbers(axis)
        order = np.argsort(lanes, kind="stable")
        self.numbers, starts = np.unique(lanes[order], return_index=True)
        super().__init__(np.append(starts, len(lanes)).astype(np.int64, copy=False), order)

    def _lane_numbers(self, axis: Axis) -> Array:
        lines, within = np.divmod(positions_of(self.csr), axis.inner)
        numbers: Array = lines // axis.length * axis.inner + within
        return numbers


def _as_one_long_row(kernels: AlongKernels, out: Array, *inputs: Array) -> None:
    """One long row, as the dense path does it: threads share it, and Ctrl-C can come between its segments."""
    bind = bind_along(kernels, Axis(1, len(out), 1), Result.of(out.shape, out.dtype))
    bind(1, 3 * len(out) * SECONDS_PER_CELL)(0, out, *inputs)


def down_columns(by_columns: Csr, dtype: np.dtype[Any]) -> Csr:
    """`sparse_softmax` over axis 0 of a CSC matrix, whose lanes are the rows that it is held in."""
    shape = by_columns.rows, by_columns.columns
    lanes = Lanes(Sparse(by_columns, shape), dtype, Axis(*shape, 1))
    return transposed(with_values(by_columns, lanes.softmax(lanes.csr.data, length=0)[0]))


def regrouping(x: Form, axis: Axis) -> Work:
    return {} if is_by_rows(x, axis) else {"regrouped": x.entries}


def lane_bytes(x: Form, axis: Axis) -> float:
    return x.entries * (16 if is_by_rows(x, axis) else 64)


def spread(axis: Axis, result: Result, out: Array | None, x: Operand) -> Any:
    """The sparse path of `softmax`: one exponential per entry, and one per lane for all its zeros."""
    lanes = Lanes(x, result.compute, axis)
    csr = lanes.csr
    if lanes.order is None and (longest := int(np.diff(csr.indptr).max())) <= LONGEST_ROW:
        row_seconds = axis.length * result.compute.itemsize * SECONDS_PER_BYTE + SECONDS_PER_ROW
        row_seconds += len(csr.data) / axis.outer * SECONDS_PER_ENTRY

        def bind(count: int, seconds: float) -> Compute:
            threads = min(kernel_threads(seconds), count)
            room = per_thread(longest, result.compute, threads)
            return lambda first, y: run_kernel(rows.softmax_csr_spread, (csr, y, room, first), count, seconds, threads)

        return in_blocks(bind, axis.outer, [], result, axis.outer * row_seconds)(out)
    weights, backgrounds = lanes.softmax(csr.data, axis.length)
    by_lane = np.full(axis.outer * axis.inner, 1 / axis.length, result.compute)
    by_lane[lanes.numbers] = backgrounds
    y = result.buffer(out)
    y.reshape(axis)[...] = by_lane.reshape(axis.outer, 1, axis.inner)
    y.reshape(-1)[positions_of(csr)] = weights
    return result.from_buffer(y, out)
