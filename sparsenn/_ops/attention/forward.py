"""Runs attention forward, and converts its row statistics to and from `lse`."""

from collections.abc import Callable

import numpy as np

from sparsenn_kernels.attention.few import attention_few_forward
from sparsenn_kernels.attention.forward import FORWARD_MATRICES, attention_dense_forward
from sparsenn_kernels.attention.problem import BLOCK, Problem, Softmaxed
from sparsenn_kernels.attention.rows import attention_csr_forward, row_workspace
from sparsenn_kernels.attention.tile import tile_workspace

from ..._runtime.threads import Launch, kernel_threads, per_thread
from ..._storage.operands import DType
from ..._storage.sparse import Array
from .call import Call
from .problems import Kernel, Sweeps

_KERNELS = {"tiles": attention_dense_forward, "few": attention_few_forward, "rows": attention_csr_forward}


def workspace_cells(call: Call, kernel: Kernel, matrices: int = FORWARD_MATRICES) -> int:
    """For one thread."""
    widths = call.layout.width, call.layout.value_width
    return row_workspace(*widths) if kernel == "rows" else tile_workspace(*widths, matrices)


def attender(call: Call, kernel: Kernel, seconds: float) -> Callable[[Problem, Array], Softmaxed]:
    """The function that fills an output."""
    rows, compute, cells = call.rows, call.compute, workspace_cells(call, kernel)
    sweeps = Sweeps(call, kernel, 1 if kernel == "rows" else BLOCK)
    items = rows if kernel == "rows" else call.layout.heads * call.blocks_per_head
    launch = Launch(_KERNELS[kernel], items, seconds / sweeps.count)

    def attend(problem: Problem, output: Array) -> Softmaxed:
        results, threads = Softmaxed(output, np.empty(rows, compute), np.empty(rows, compute)), kernel_threads(seconds)
        work = per_thread(cells, compute, threads)
        for part in sweeps.of(problem) if sweeps.count > 1 else (problem,):
            launch((part, results, work), threads)
        return results

    return attend


def to_lse(results: Softmaxed) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        lse: Array = np.log(results.totals, dtype=np.float64)
        lse += results.shifts
    return lse.reshape(results.output.shape[:-1])


def from_lse(lse: Array, dtype: DType, is_trusted: Callable[[float], bool]) -> tuple[Array, Array] | None:
    """Shifts and totals; or None if they must be computed again, judging by the greatest magnitude."""
    has_keys = lse != -np.inf
    shifts = np.where(has_keys, lse, 0.0)
    if not is_trusted(np.abs(shifts).max(initial=0.0)):
        return None
    rounded = shifts.astype(dtype)
    totals = (shifts - rounded + 1) * has_keys  # exp of what rounding took, which is too little to need a square
    return rounded, totals.astype(dtype, copy=False)
