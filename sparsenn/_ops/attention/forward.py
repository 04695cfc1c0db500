"""Runs attention forward, and converts its row statistics to and from `lse`."""

import math

import numpy as np

from sparsenn_kernels.attention.few import attention_few_forward
from sparsenn_kernels.attention.forward import attention_dense_forward, forward_workspace
from sparsenn_kernels.attention.problem import BLOCK, Heads, Problem, Softmaxed
from sparsenn_kernels.attention.rows import attention_csr_forward

from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import kernel_threads, per_thread, run_kernel
from ..._storage.operands import DType
from ..._storage.sparse import Array
from .call import Call, is_by_rows

# Beyond this, max + log(sum) has rounded away digits of the sum, and scores round differently by path.
_LARGEST_TRUSTED_LSE = 1024.0
_NARROWEST_FOR_FEW = 32  # the two widths together; it sums along rows, which must fill its vectors
_STREAMED_BYTES = 1 << 21  # of one head's keys and values


def workspace_bytes(call: Call, path: str) -> int:
    cells = forward_workspace(call.layout.width, call.layout.value_width) if path == "dense" else 0
    return cells * call.compute.itemsize * get_num_threads()


def _with_groups_as_queries(call: Call) -> Problem:
    """In decoding, the heads that share a key and a value can be the queries of one head, which reads them once."""
    layout, problem = call.layout, call.problem
    _, key, value = layout.batches
    if layout.queries != 1 or not layout.heads or not key or key[-1:] != value[-1:] or key[-1] == layout.batch[-1]:
        return problem
    group, mask, query = layout.batch[-1] // key[-1], problem.mask, problem.query
    is_open = (mask.band[..., 0] <= 0).all() and (mask.band[..., 1] >= layout.keys).all()
    is_shared = call.mask is None or (isinstance(call.mask, np.ndarray) and math.prod(call.mask.shape[-3:-1]) == 1)
    if not (is_open and is_shared):
        return problem

    def leaders(heads: Heads, stride: int) -> Heads:
        return Heads(heads.data, heads.offsets[::group].copy(), stride)

    band = np.tile(np.array([-group, layout.keys], np.int64), layout.heads // group)
    return problem._replace(
        query=leaders(query, int(query.offsets[1] - query.offsets[0])),
        key=leaders(problem.key, problem.key.stride),
        value=leaders(problem.value, problem.value.stride),
        mask=mask._replace(offsets=mask.offsets[::group].copy(), band=band),
        queries=group,
    )


def _has_few_queries(call: Call, problem: Problem) -> bool:
    """Whether the kernel for few queries is the faster. It prefetches best, so long inputs widen its range."""
    widths = problem.width + problem.value_width
    lists_keys = call.mask is not None and is_by_rows(problem.queries, call.compute)
    if problem.dropout.threshold or lists_keys or widths < _NARROWEST_FOR_FEW:
        return False
    is_packed = (problem.key.stride, problem.value.stride) == (problem.width, problem.value_width)
    head_bytes = problem.keys * widths * call.compute.itemsize
    return 1 <= problem.queries <= 16 if is_packed and head_bytes >= _STREAMED_BYTES else 2 <= problem.queries <= 8


def attend(call: Call, path: str, output: Array, for_backward: bool = False) -> Softmaxed:
    """`for_backward` forgoes the shortcuts for decoding, whose scores round differently from the backward kernel's."""
    layout, problem, dtype = call.layout, call.problem_for(path), call.compute
    results = Softmaxed(output, np.empty(call.rows, dtype), np.empty(call.rows, dtype))
    seconds = call.seconds(path)
    if path == "dense":
        problem, threads = problem if for_backward else _with_groups_as_queries(call), kernel_threads(seconds)
        work = per_thread(forward_workspace(layout.width, layout.value_width), dtype, threads)
        blocks = len(problem.query.offsets) * -(-problem.queries // BLOCK)
        is_few = not for_backward and _has_few_queries(call, problem)
        kernel = attention_few_forward if is_few else attention_dense_forward
        run_kernel(kernel, (problem, results, work), blocks, seconds, threads)
    else:
        run_kernel(attention_csr_forward, (problem, results), call.rows, seconds)
    return results


def to_lse(call: Call, results: Softmaxed) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        lse: Array = np.log(results.totals, dtype=np.float64) + results.shifts
    return lse.reshape(call.layout.output_shape[:-1])


def from_lse(lse: Array, dtype: DType) -> tuple[Array, Array] | None:
    """Shifts and totals, or None if they must be computed again."""
    has_keys = lse != -np.inf
    shifts = np.where(has_keys, lse, 0.0)
    if not np.abs(shifts).max(initial=0.0) <= _LARGEST_TRUSTED_LSE:
        return None
    rounded = shifts.astype(dtype)
    return rounded, (np.exp(shifts - rounded) * has_keys).astype(dtype, copy=False)
