"""Runs attention backward, and sums the gradients of whatever was shared among heads or copied for tasks."""

import math
from collections.abc import Callable

import numpy as np

from sparsenn_kernels.attention import gradients as kernels
from sparsenn_kernels.attention import modifier, sums
from sparsenn_kernels.attention.backward import BACKWARD_MATRICES, attention_dense_backward
from sparsenn_kernels.attention.gradients import BiasGradient, Gradients
from sparsenn_kernels.attention.problem import BLOCK, Heads, Mask, Posed, Softmaxed
from sparsenn_kernels.attention.rows import attention_csr_backward
from sparsenn_kernels.lang.memory import CACHE_LINE

from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import Launch, kernel_threads, per_thread, run_kernel
from ..._storage.convert import SECONDS_PER_BYTE, to_dense
from ..._storage.forms import Form
from ..._storage.operands import DType, float_type
from ..._storage.sparse import Array, Operand, Shape
from .call import Call
from .forward import workspace_cells
from .heads import BYTE, Matrices, head_numbers, kept_if_small
from .masks import NO_BYTES
from .pairs import Pairs
from .problems import Kernel, Sweeps
from .schedule import BiasShape, Cuts

Differentiate = Callable[[Posed, Softmaxed, Operand], tuple[Array, ...]]
_LONGEST_ROUND_SECONDS = 0.02  # of one task
_CLEARING_SECONDS_PER_BYTE = 1e-9  # of new memory, whose pages the system must first supply


def _on_cache_line(shape: Shape, dtype: DType) -> Array:
    """Return an empty array that starts on a cache line. A row across two lines costs twice as much to add to."""
    size = math.prod(shape)
    room = np.empty(size + CACHE_LINE, dtype)
    start = -room.ctypes.data % CACHE_LINE // dtype.itemsize
    return room[start : start + size].reshape(shape)


def _summed(matrices: Array, batch: Shape, own: Shape, shape: Shape, dtype: DType) -> Array:
    """From (copies, matrices of `batch`, cells), the gradient of an array that has the matrices of `own`."""
    copies, count, cells = matrices.shape
    owners = math.prod(own)
    if copies * count > owners:
        by_owner = np.argsort(head_numbers(batch, own), kind="stable").reshape(owners, 1, -1)
        picks = by_owner + count * np.arange(copies).reshape(-1, 1)
        total = np.empty((owners, cells), matrices.dtype)
        chunks = -(-cells // sums.CHUNK)
        arguments = (total, matrices, picks, picks[0].size, cells)
        run_kernel(sums.sum_matrices, arguments, owners * chunks, 2 * matrices.nbytes * SECONDS_PER_BYTE)
        matrices = total
    return to_dense(matrices.reshape(shape), dtype)


class Backward:
    """One way to find the gradients."""

    def __init__(self, call: Call, kernel: Kernel, pairs: Pairs, dy: Form, need_dbias: bool) -> None:
        self._call = call
        self._kernel = kernel
        self._dy = Matrices(dy, call.compute, converts=kernel != "rows")
        self._results = [(x.shape, call.dtype) for x in call.forms[:3]]
        self._bias = None
        if need_dbias:
            assert call.bias is not None
            self._results.append(
                (call.bias.shape, call.dtype if call.bias.dtype.kind in "biu" else float_type(call.bias))
            )
            # A bias that is the same for all of a query's keys changes no weight, so its gradient is 0.
            is_flat = call.forms.edge_bias is None and call.bias.shape[-1:] in ((), (1,))
            self._bias = None if is_flat or not call.bias.size else BiasShape(call)
        self._cuts = Cuts(call, kernel, pairs, self._bias) if call.rows else None

    @property
    def nbytes(self) -> float:
        call = self._call
        cuts = self._cuts
        layout = self._call.layout
        results = [math.prod(shape) * dtype.itemsize for shape, dtype in self._results]
        if cuts is None:
            return sum(results)
        itemsize = call.compute.itemsize
        key_rows = cuts.slab_copies * cuts.slabs * layout.keys
        raw = [
            call.rows * layout.width * itemsize,
            key_rows * layout.width * itemsize,
            key_rows * layout.value_width * itemsize,
        ]
        if len(results) > 3:
            raw.append(0 if self._bias is None else cuts.bias_copies * self._bias.cells * self._bias.dtype.itemsize)
        # What is neither summed nor narrowed is itself the result. A narrowed sum exists in both types.
        total = sum(held if held == final else held + 3 * final for held, final in zip(raw, results, strict=True))
        aside = raw[1] + raw[2] + key_rows if cuts.has_long_sums else 0
        workspace = workspace_cells(call, self._kernel, BACKWARD_MATRICES) * itemsize * get_num_threads()
        return total + aside + workspace + self._dy.copy_bytes

    def _key_sums(self, cuts: Cuts) -> sums.KeySums:
        layout = self._call.layout
        compute = self._call.compute
        shapes = [(cuts.slab_copies, cuts.slabs, layout.keys * width) for width in (layout.width, layout.value_width)]
        dk, dv = (_on_cache_line(shape, compute) for shape in shapes)
        dk_aside, dv_aside = (np.empty(shape if cuts.has_long_sums else 0, compute) for shape in shapes)
        counts = np.zeros(cuts.slab_copies * cuts.slabs * layout.keys, BYTE) if cuts.has_long_sums else NO_BYTES
        return sums.KeySums(dk, dv, dk_aside, dv_aside, counts, layout.width, layout.value_width)

    def _bias_gradient(self, cuts: Cuts, mask: Mask) -> tuple[Array | None, BiasGradient]:
        call = self._call
        bias = self._bias
        if bias is None:
            return None, BiasGradient(NO_BYTES, head_numbers(call.layout.batch, ()), 0, 0, 0)
        types = {"compute": call.compute, "stored": bias.dtype}
        if self._kernel == "rows":
            add = kernels.add_bias_list.address(**types)
        elif call.has_pattern:
            add = kernels.add_edge_tile.address(**types, index=np.dtype(f"i{mask.itemsize}"))
        else:
            add = kernels.add_bias_rows.address(**types)
        dbias = np.zeros((cuts.bias_copies, 1, bias.cells), bias.dtype)
        offsets = head_numbers(call.layout.batch, bias.batch) * bias.matrix_cells
        return dbias, BiasGradient(dbias.view(BYTE), offsets, bias.row_stride, dbias.itemsize, add)

    def prepare(self, seconds: float) -> Differentiate:
        call = self._call
        cuts = self._cuts
        layout = self._call.layout
        compute = self._call.compute
        if cuts is None:
            return lambda *_: tuple(np.zeros(shape, dtype) for shape, dtype in self._results)
        dy_fields = kept_if_small(layout.heads, lambda: self._dy.fields(layout.batch, self._kernel != "rows"))
        make_schedule = kept_if_small(layout.heads, cuts.schedule)
        routines = (
            sums.store_rows.address(compute=compute),
            modifier.through_cap.address(compute=compute) if call.softcap else 0,
            sums.count_additions.address(compute=compute) if cuts.has_long_sums else 0,
            sums.move_back.address(compute=compute) if cuts.has_long_sums else 0,
        )
        sweeps = Sweeps(call, self._kernel, BLOCK)
        cells = workspace_cells(call, self._kernel, BACKWARD_MATRICES)
        task_seconds = seconds / sweeps.count / cuts.tasks
        rounds = range(0, cuts.units, math.ceil(cuts.units / math.ceil(task_seconds / _LONGEST_ROUND_SECONDS + 1e-9)))
        kernel = attention_csr_backward if self._kernel == "rows" else attention_dense_backward
        round_seconds = seconds / sweeps.count / len(rounds)
        # A long call's first round also clears each task's sums, and Ctrl-C mustn't wait for all of that.
        cleared = cuts.slab_copies * cuts.slabs * layout.keys * call.widths * compute.itemsize * (len(rounds) > 1)
        first_launch = Launch(kernel, cuts.tasks, round_seconds + cleared * _CLEARING_SECONDS_PER_BYTE)
        launch = Launch(kernel, cuts.tasks, round_seconds)

        def differentiate(posed: Posed, results: Softmaxed, dy: Operand) -> tuple[Array, ...]:
            dq = np.empty((1, layout.heads, layout.queries * layout.width), compute)
            key_sums = self._key_sums(cuts)
            dbias, bias_gradient = self._bias_gradient(cuts, posed[0].mask)
            upstream = Heads(self._dy.readable(dy).view(BYTE), *dy_fields())
            gradients = Gradients(upstream, dq, key_sums, bias_gradient, *routines)
            schedule = make_schedule()
            threads = kernel_threads(seconds)
            work = per_thread(cells, compute, threads)
            for part in sweeps.of(posed):
                for first in rounds:
                    units = schedule._replace(first_unit=first, stop_unit=first + rounds.step)
                    (launch if first else first_launch)((part, results, gradients, units, work), threads)

            held = [(dq, layout.batch), (key_sums.dk, cuts.slab_shape), (key_sums.dv, cuts.slab_shape)]
            found = [
                _summed(matrices, batch, own, *result)
                for (matrices, batch), own, result in zip(held, layout.batches, self._results, strict=False)
            ]
            for shape, dtype in self._results[3:]:
                found.append(np.zeros(shape, dtype) if dbias is None else _summed(dbias, (), (), shape, dtype))
            return tuple(found)

        return differentiate
