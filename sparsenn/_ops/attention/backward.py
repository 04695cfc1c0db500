"""Runs attention backward.

All the queries that use one key and value add to the same gradients, so one task does them in order. Where
that leaves too few tasks, each is cut into parts with gradients of their own. The cuts depend only on the
problem, never on the thread count, so neither does the result.
"""

import math

import numpy as np

from sparsenn_kernels.attention.backward import attention_dense_backward, backward_workspace
from sparsenn_kernels.attention.problem import Gradients, Softmaxed
from sparsenn_kernels.attention.rows import attention_csr_backward

from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import for_ranges, serially
from ..._storage.convert import copy_into
from ..._storage.operands import DType
from ..._storage.sparse import Array, Operand, Shape
from .call import Call
from .heads import as_heads, copy_bytes, head_numbers

_BACKWARD_PER_FORWARD = 2.5
_WANTED_TASKS = 16
_SECONDS_PER_EXTRA_CELL = 1e-9  # to allocate, clear and add


def _parts(call: Call, path: str) -> int:
    """Enough for `_WANTED_TASKS`, as far as the extra gradients add little to the time."""
    layout, groups = call.layout, len(call.layout.groups[1]) - 1
    if not 0 < groups < _WANTED_TASKS:
        return 1
    extra_seconds = 10e-6 + layout.keys * (layout.width + layout.value_width) * _SECONDS_PER_EXTRA_CELL
    affordable = _BACKWARD_PER_FORWARD * call.seconds(path) / groups / extra_seconds
    wanted = max(min(-(-_WANTED_TASKS // groups), affordable / (8 if groups < 8 else 30)), 1)
    return 1 << int(min(wanted, call.blocks_per_head * layout.heads // groups or 1)).bit_length() - 1


def total_bytes(call: Call, path: str, dy: Operand) -> float:
    layout, groups = call.layout, len(call.layout.groups[1]) - 1
    cells = call.rows * (layout.width + layout.value_width)
    cells += groups * _parts(call, path) * layout.keys * (layout.width + layout.value_width)
    cells += backward_workspace(layout.width, layout.value_width) * get_num_threads() * (path == "dense")
    is_final = (
        call.dtype == call.compute and layout.batches[0] == layout.batch and layout.batches[1] == layout.batches[2]
    )
    cells += 0 if is_final else sum([x.size for x in call.inputs])
    return cells * call.compute.itemsize + copy_bytes(dy, call.compute)


def _gathered(matrices: Array, owners: Array, shape: Shape, dtype: DType) -> Array:
    """The gradient of an input of `shape`, given matrices that each belong to one of its heads."""
    count = math.prod(shape[:-2])
    if len(owners) != count or (owners != np.arange(count)).any():
        summed = np.zeros((count, *shape[-2:]), matrices.dtype)
        for owner, matrix in zip(owners.tolist(), matrices, strict=True):
            summed[owner] += matrix
        matrices = summed
    if matrices.dtype != dtype:
        copy_into(narrowed := np.empty(shape, dtype), matrices.reshape(shape))
        return narrowed
    return matrices.reshape(shape)


def differentiate(call: Call, path: str, dy: Operand, results: Softmaxed) -> tuple[Array, Array, Array]:
    layout, problem, dtype = call.layout, call.problem_for(path), call.compute
    (order, starts), parts = layout.groups, _parts(call, path)
    groups, bounds = len(starts) - 1, starts.tolist()
    upstream = as_heads(dy, layout.batch, dtype)
    dq = np.empty((layout.heads, layout.queries, layout.width), dtype)
    dk, dv = (
        [np.empty((groups, layout.keys, width), dtype) for _ in range(parts)]
        for width in (layout.width, layout.value_width)
    )
    units_per_head = call.blocks_per_head if path == "dense" else layout.queries
    seconds = _BACKWARD_PER_FORWARD * call.seconds(path)

    def run_part(group: int, part: int, work: Array) -> None:
        members, gradients = (
            order[bounds[group] : bounds[group + 1]],
            Gradients(upstream, dq, dk[part][group], dv[part][group]),
        )
        gradients.dk.fill(0)
        gradients.dv.fill(0)
        first, last = (len(members) * units_per_head * edge // parts for edge in (part, part + 1))

        def run_units(start: int, stop: int) -> None:
            if path == "dense":
                attention_dense_backward(problem, results, gradients, members, work, first + start, first + stop)
            else:
                attention_csr_backward(problem, results, gradients, members, first + start, first + stop)

        with serially():
            for_ranges(run_units, last - first, seconds / groups / parts)

    def run_tasks(first: int, last: int) -> None:
        work = np.empty(backward_workspace(layout.width, layout.value_width) if path == "dense" else 0, dtype)
        for task in range(first, last):  # under the causal rule the last parts are the longest, so they go first
            run_part(task % groups, parts - 1 - task // groups, work)

    def add_parts(first: int, last: int) -> None:
        for total, *others in (dk, dv):
            for other in others:
                with np.errstate(all="ignore"):
                    total[first:last] += other[first:last]

    for_ranges(run_tasks, groups * parts, seconds)
    if parts > 1:
        for_ranges(add_parts, groups, (parts - 1) * (dk[0].size + dv[0].size) * 0.3e-9)
    leaders = order[starts[:-1]]
    query, key, value = (head_numbers(layout.batch, batch) for batch in layout.batches)
    q, k, v = call.inputs
    with np.errstate(all="ignore"):
        return (
            _gathered(dq, query, q.shape, call.dtype),
            _gathered(dk[0], key[leaders], k.shape, call.dtype),
            _gathered(dv[0], value[leaders], v.shape, call.dtype),
        )
