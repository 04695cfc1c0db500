"""The dense path of softmax."""

from typing import Any

from sparsenn_kernels.softmax import along, columns, rows

from ..._planning.dispatch import Run
from ..._runtime.threads import Launch
from ..._storage.forms import Form
from ..._storage.halves import is_half
from ..._storage.result import Result
from ..drivers.along import Axis, bind_along
from ..drivers.blocks import Compute, can_stream, in_blocks

_SMALL_SLAB = 512  # cells; the kernel for wide strips takes longer than this to set one up


def _is_tuned(axis: Axis, is_forward: bool) -> bool:
    """Whether softmax has a kernel of its own for this shape, which beats the row driver's."""
    if axis.inner != 1:
        return axis.length * axis.inner > _SMALL_SLAB
    return is_forward and not axis.is_cut and not axis.is_narrow


def for_cells(result: Result, axis: Axis) -> Result:
    """The result as `by_cells` takes it. Only the row driver's kernels read half precision."""
    return result.with_halves() if axis.inner == 1 and is_half(result.dtype) else result


def by_cells(inputs: list[Form], axis: Axis, result: Result, seconds: float, **options: Any) -> Run:
    """Softmax of one input, or the backward of two."""
    length, is_forward = axis.length, len(inputs) == 1

    def bind_tuned(count: int, seconds: float) -> Compute:
        if axis.inner == 1:
            launch = Launch(rows.softmax_dense_forward, count, seconds)
            is_large = length <= rows.LONGEST_HELD and axis.is_worth_streaming(count * length * result.dtype.itemsize)
            return lambda first, y, x: launch((x, y, length, is_large and can_stream(y, x)))
        strips = columns.choose_strips(length, axis.inner, result.compute.itemsize)
        kernel = columns.softmax_inner_forward if is_forward else columns.softmax_inner_backward
        launch = Launch(kernel, count * strips.per_slab, seconds)
        return lambda first, out, *blocks: launch((*blocks, out, strips))

    if _is_tuned(axis, is_forward) and not result.takes_halves:
        return in_blocks(bind_tuned, axis.outer, inputs, result, seconds, **options)
    bind = bind_along(along.FORWARD if is_forward else along.BACKWARD, axis, result)
    return in_blocks(bind, axis.outer, inputs, result, seconds, **options)
