"""The dense path of softmax."""

from typing import Any

from sparsenn_kernels.softmax import along, columns, rows, short_rows

from ..._planning.dispatch import Run
from ..._runtime.threads import Launch
from ..._storage.forms import Form
from ..._storage.halves import is_half
from ..._storage.result import Result
from ..drivers.along import Axis, bind_along
from ..drivers.blocks import Bind, Compute, can_stream, in_blocks

_SMALL_SLAB = 512  # cells; the kernel for wide strips takes longer than this to set one up


def _is_tuned(axis: Axis, is_forward: bool) -> bool:
    """Whether softmax has a kernel of its own for this shape, which beats the row driver's."""
    if axis.inner != 1:
        return axis.length * axis.inner > _SMALL_SLAB
    return not axis.is_narrow and not axis.is_cut and (is_forward or axis.length <= short_rows.LONGEST)


def for_cells(result: Result, axis: Axis) -> Result:
    """The result as `by_cells` takes it. Only the row driver's kernels read half precision."""
    return result.with_halves() if axis.inner == 1 and is_half(result.dtype) else result


def by_cells(inputs: list[Form], axis: Axis, result: Result, seconds: float, **options: Any) -> Run:
    """Softmax of one input, or the backward of two."""
    length, is_forward = axis.length, len(inputs) == 1

    def bind_rows(count: int, seconds: float) -> Compute:
        if not is_forward:
            launch = Launch(short_rows.softmax_short_backward, count, seconds)
            return lambda first, dx, dy, y: launch((dx, dy, y, length))
        launch = Launch(rows.softmax_dense_forward, count, seconds)
        is_large = length <= rows.LONGEST_HELD and axis.is_worth_streaming(result, count)
        return lambda first, y, x: launch((x, y, length, is_large and can_stream(y, x)))

    def bind_columns(count: int, seconds: float) -> Compute:
        strips = columns.choose_strips(length, axis.inner, result.compute.itemsize)
        kernel = columns.softmax_inner_forward if is_forward else columns.softmax_inner_backward
        launch, is_large = Launch(kernel, count * strips.per_slab, seconds), axis.is_worth_streaming(result, count)
        if is_forward:
            return lambda first, y, x: launch((x, y, strips))
        return lambda first, dx, dy, y: launch((dy, y, dx, strips, is_large and can_stream(dx, dy)))

    if _is_tuned(axis, is_forward) and not result.takes_halves:
        bind: Bind = bind_rows if axis.inner == 1 else bind_columns
    else:
        bind = bind_along(along.FORWARD if is_forward else along.BACKWARD, axis, result)
    return in_blocks(bind, axis.outer, inputs, result, seconds, **options)
