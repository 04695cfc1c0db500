"""Runs attention forward, and converts its row statistics to and from `lse`."""

from collections.abc import Callable

import numpy as np

from sparsenn_kernels.attention.few import attention_few_forward
from sparsenn_kernels.attention.forward import FORWARD_MATRICES, attention_dense_forward
from sparsenn_kernels.attention.problem import BLOCK, Posed, Softmaxed
from sparsenn_kernels.attention.rows import attention_csr_forward, row_workspace
from sparsenn_kernels.attention.tile import tile_workspace
from sparsenn_kernels.lang.memory import CACHE_LINE
from sparsenn_kernels.runtime.launch import PerThread

from ..._runtime.threads import Launch, kernel_threads
from ..._storage.operands import DType
from ..._storage.sparse import Array
from .call import Call
from .heads import record
from .problems import Kernel, Sweeps

_KERNELS = {"tiles": attention_dense_forward, "few": attention_few_forward, "rows": attention_csr_forward}


def workspace_cells(call: Call, kernel: Kernel, matrices: int = FORWARD_MATRICES) -> int:
    """Return the size of one thread's workspace."""
    widths = call.layout.width, call.layout.value_width
    return row_workspace(*widths) if kernel == "rows" else tile_workspace(*widths, matrices)


def attender(call: Call, kernel: Kernel, seconds: float) -> Callable[[Posed, Array], Softmaxed]:
    """Return the function that fills an output."""
    rows = call.rows
    compute = call.compute
    cells = workspace_cells(call, kernel)
    sweeps = Sweeps(call, kernel, 1 if kernel == "rows" else BLOCK)
    items = rows if kernel == "rows" else call.layout.heads * call.blocks_per_head
    launch = Launch(_KERNELS[kernel], items, seconds / sweeps.count)

    is_one_sweep = sweeps.count == 1
    size = -(-cells // CACHE_LINE) * CACHE_LINE

    def attend(posed: Posed, output: Array) -> Softmaxed:
        results = record(Softmaxed, (output, np.empty(2 * rows, compute)))
        threads = kernel_threads(seconds)
        work = record(PerThread, (np.empty(threads * size + CACHE_LINE, compute), size))
        if is_one_sweep:
            launch((posed, results, work), threads)
        else:
            for part in sweeps.of(posed):
                launch((part, results, work), threads)
        return results

    return attend


def to_lse(results: Softmaxed) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        lse: Array = np.log(results.statistics[1::2], dtype=np.float64)
        lse += results.statistics[::2]
    return lse.reshape(results.output.shape[:-1])


def from_lse(lse: Array, dtype: DType, is_trusted: Callable[[float], bool]) -> Array | None:
    """Return the statistics, or None if their greatest magnitude says that they must be computed again."""
    has_keys = lse != -np.inf
    shifts = np.where(has_keys, lse, 0.0)
    if not is_trusted(np.abs(shifts).max(initial=0.0)):
        return None
    statistics = np.empty((*lse.shape, 2), dtype)
    statistics[..., 0] = shifts
    shifts -= statistics[..., 0]
    np.add(shifts, has_keys, out=statistics[..., 1])  # exp of what rounding took, which is too little to need a square
    return statistics
