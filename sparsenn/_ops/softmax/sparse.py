"""The sparse path of softmax."""

from typing import Any

import numpy as np

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.runtime.launch import RangeKernel
from sparsenn_kernels.softmax import rows

from ..._planning.costs import Work
from ..._runtime.threads import kernel_threads, per_thread, run_kernel
from ..._storage.convert import SECONDS_PER_BYTE, SECONDS_PER_ENTRY, to_csr, transposed
from ..._storage.forms import Form
from ..._storage.result import Result
from ..._storage.sparse import Array, Operand, Sparse, positions_of, with_values
from ..drivers.along import Axis
from ..drivers.blocks import Compute, in_blocks

SECONDS_PER_CELL, SECONDS_PER_ROW = 0.4e-9, 10e-9


def is_by_rows(x: Form, axis: Axis) -> bool:
    """Whether each lane can be a CSR row. An N-D sparse array may have far more lanes than entries."""
    return axis.inner == 1 and (x.ndim <= 2 or not x.is_sparse)


class Lanes:
    """A matrix's entries, grouped by the lane that they lie in."""

    def __init__(self, x: Operand, dtype: np.dtype[Any], axis: Axis) -> None:
        self.order: Array | None = None  # the entries, lane by lane; None if they already are
        self.numbers: Array | slice = slice(None)  # which lanes `indptr` lists
        if is_by_rows(Form.of(x), axis):
            self.csr = to_csr(x, dtype, (axis.outer, axis.length))
            self.indptr = self.csr.indptr
            return
        self.csr = csr = to_csr(x, dtype)
        if (csr.rows, csr.columns) == (axis.length, axis.inner) and csr.columns <= 8 * len(csr.data):
            by_column = transposed(with_values(csr, np.arange(len(csr.data))))
            self.indptr, self.order = by_column.indptr, by_column.data
            return
        lanes = csr.indices if (csr.rows, csr.columns) == (axis.length, axis.inner) else self._lane_numbers(axis)
        self.order = np.argsort(lanes, kind="stable")
        self.numbers, starts = np.unique(lanes[self.order], return_index=True)
        self.indptr = np.append(starts, len(lanes)).astype(np.int64, copy=False)

    def _lane_numbers(self, axis: Axis) -> Array:
        lines, within = np.divmod(positions_of(self.csr), axis.inner)
        numbers: Array = lines // axis.length * axis.inner + within
        return numbers

    def run(self, kernel: RangeKernel, inputs: list[Array], *extras: Any) -> Array:
        """Calls `kernel(indptr, *inputs, out, *extras, first, last)` by lane. All are one value per entry."""
        grouped = inputs if self.order is None else [values[self.order] for values in inputs]
        out = np.empty_like(inputs[0])
        seconds = len(out) * SECONDS_PER_CELL + len(self.indptr) * SECONDS_PER_ROW
        run_kernel(kernel, (self.indptr, *grouped, out, *extras), len(self.indptr) - 1, seconds)
        if self.order is None:
            return out
        restored = np.empty_like(out)
        restored[self.order] = out
        return restored

    def softmax(self, length: int) -> tuple[Array, Array]:
        """The entries' weights, and the weight of an unstored zero in each listed lane."""
        backgrounds = np.empty(len(self.indptr) - 1, self.csr.data.dtype)
        return self.run(rows.softmax_csr_forward, [self.csr.data], backgrounds, length), backgrounds


def down_columns(by_columns: Csr, dtype: np.dtype[Any]) -> Csr:
    """`sparse_softmax` over axis 0 of a CSC matrix, whose lanes are the rows that it is held in."""
    shape = by_columns.rows, by_columns.columns
    lanes = Lanes(Sparse(by_columns, shape), dtype, Axis(*shape, 1))
    return transposed(with_values(by_columns, lanes.softmax(0)[0]))


def regrouping(x: Form, axis: Axis) -> Work:
    return {} if is_by_rows(x, axis) else {"regrouped": x.entries}


def lane_bytes(x: Form, axis: Axis) -> float:
    return x.entries * (16 if is_by_rows(x, axis) else 64)


def spread(axis: Axis, result: Result, out: Array | None, x: Operand) -> Any:
    """The sparse path of `softmax`: one exponential per entry, and one per lane for all its zeros."""
    lanes = Lanes(x, result.compute, axis)
    csr = lanes.csr
    if lanes.order is None:
        longest = int(np.diff(csr.indptr).max())
        row_seconds = axis.length * result.compute.itemsize * SECONDS_PER_BYTE + SECONDS_PER_ROW
        row_seconds += len(csr.data) / axis.outer * SECONDS_PER_ENTRY

        def bind(count: int, seconds: float) -> Compute:
            threads = min(kernel_threads(seconds), count)
            room = per_thread(longest, result.compute, threads)
            return lambda first, y: run_kernel(rows.softmax_csr_spread, (csr, y, room, first), count, seconds, threads)

        return in_blocks(bind, axis.outer, [], result, axis.outer * row_seconds)(out)
    weights, backgrounds = lanes.softmax(axis.length)
    by_lane = np.full(axis.outer * axis.inner, 1 / axis.length, result.compute)
    by_lane[lanes.numbers] = backgrounds
    y = result.buffer(out)
    y.reshape(axis)[...] = by_lane.reshape(axis.outer, 1, axis.inner)
    y.reshape(-1)[positions_of(csr)] = weights
    return result.from_buffer(y, out)
