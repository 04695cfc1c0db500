"""The checks and the one route of cross-entropy."""

from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels import cross_entropy as kernels
from sparsenn_kernels.cross_entropy import Classes, Smoothing
from sparsenn_kernels.drivers.along import AlongKernels

from ..._arguments import integer, real
from ..._planning.costs import Model
from ..._planning.dispatch import Choice, Request, Run
from ..._storage.convert import copy_into, dense_or_full, to_dense
from ..._storage.forms import Form
from ..._storage.operands import DType, compute_type, float_type, native, require_shape
from ..._storage.result import Result
from ..._storage.sparse import INT64_MAX, Array, Operand, Shape
from ..drivers.along import Axis, along_route

_FORWARD = Model("cross_entropy/dense", overhead=1e-5, cells=2.5e-10, lanes=2e-8, inner_cells=4e-10)
_BACKWARD = Model("cross_entropy_backward/dense", overhead=1e-5, cells=5e-10, lanes=2.5e-8, inner_cells=6e-10)
_INT64, _UINT64 = np.dtype(np.int64), np.dtype(np.uint64)


def without_classes(shape: Shape) -> Shape:
    """The shape of the losses of scores `(N, C, ...)` or `(C,)`."""
    return shape[:1] + shape[2:] if len(shape) > 1 else ()


class _Loss(NamedTuple):
    """A checked call."""

    axis: Axis
    lanes: Shape  # of the losses before they are reduced
    dtype: DType
    is_soft: bool  # whether `target` is probabilities
    ignored: int
    reduction: str
    smoothing: Smoothing

    @property
    def shape(self) -> Shape:
        return self.lanes if self.reduction == "none" else ()

    @property
    def rows(self) -> int:
        return self.axis.outer * self.axis.inner

    def kernels(self) -> tuple[AlongKernels, AlongKernels]:
        if self.is_soft:
            return kernels.SOFT_FORWARD, kernels.SOFT_BACKWARD
        return kernels.class_kernels(self.smoothing.spread != 0)

    def workspace(self, target: Form) -> int:
        """The weights, and the classes as int64."""
        weights = self.axis.length * compute_type(self.dtype).itemsize
        return weights + (0 if self.is_soft else 2 * target.dense_copy_bytes(_INT64))

    def settings(self, target: Operand, weight: Operand | None) -> tuple[tuple[Any, ...], float]:
        """The kernel's last arguments, and what the sum of the losses is divided by."""
        weights = dense_or_full(weight, self.axis.length, 1, compute_type(self.dtype))
        if self.is_soft:
            return (weights, self.smoothing), self.rows if self.reduction == "mean" else 1
        classes = Classes(_as_int64(target), self.ignored)
        bad_row, total_weight = kernels.survey_classes(classes, weights, self.rows, self.axis.length)
        if bad_row >= 0:
            raise ValueError(
                f"target must hold classes from 0 to {self.axis.length - 1}, or ignore_index ({self.ignored}), "
                f"got {to_dense(target, native(target.dtype)).reshape(-1)[bad_row]}"
            )
        return (classes, weights, self.smoothing), total_weight if self.reduction == "mean" else 1


def _as_int64(target: Operand) -> Array:
    if target.dtype.kind == "u" and target.dtype.itemsize == 8:  # a huge class must not wrap to `ignore_index`
        return np.asarray(np.minimum(to_dense(target, _UINT64), np.uint64(INT64_MAX))).view(_INT64)
    return to_dense(target, _INT64)


def _checked(
    dy: Form | None, x: Form, target: Form, weight: Form | None, ignore_index: Any, reduction: Any, smoothing: Any
) -> _Loss:
    if not x.ndim:
        raise ValueError("x must have the shape (C,) or (N, C, ...), with a score for each of C classes, got ()")
    axis, lanes, is_soft = Axis.of(x.shape, min(x.ndim - 1, 1)), without_classes(x.shape), target.shape == x.shape
    if not is_soft and target.shape != lanes:
        raise ValueError(f"target must be classes of shape {lanes} or probabilities of {x.shape}, got {target.shape}")
    if not is_soft and target.dtype.kind not in "iu" and target.size:
        raise TypeError(f"target must hold integer classes, got {target.dtype}; convert it with .astype(int)")
    if weight is not None:
        require_shape("weight", weight, (axis.length,), "the classes")
    ignored = integer("ignore_index", ignore_index, -INT64_MAX - 1, INT64_MAX - 1)
    if is_soft and ignored >= 0:
        raise ValueError(f"ignore_index can't go with probabilities as target, got {ignored}; use weight instead")
    if not isinstance(reduction, str) or reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    spread = real("label_smoothing", smoothing)
    if not 0 <= spread <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {smoothing}")
    dtype = float_type(dy, x, weight, target if is_soft else None)
    return _Loss(axis, lanes, dtype, is_soft, ignored, reduction, Smoothing(1 - spread, spread / max(axis.length, 1)))


def forward(request: Request, x: Form, target: Form, weight: Form | None, *options: Any) -> Choice:
    loss = _checked(None, x, target, weight, *options)
    result = request.result(loss.shape, loss.dtype, [x, target, weight])
    by_lane = Result.of(loss.lanes, result.compute)

    def around(run: Run) -> Run:
        def compute(out: Array | None, x: Operand, target: Operand, weight: Operand | None) -> Any:
            settings, divisor = loss.settings(target, weight)
            losses = run(None, x, target, *settings) if loss.is_soft else run(None, x, *settings)
            if loss.reduction != "none":
                with np.errstate(all="ignore"):  # the mean of no losses is NaN
                    losses = np.add.reduce(losses, None, np.float64) / divisor
            copy_into(result_buffer := result.buffer(out), np.asarray(losses))
            return result.from_buffer(result_buffer, out)

        return compute

    inputs, workspace = [x, target] if loss.is_soft else [x], loss.workspace(target) + result.buffered_nbytes
    route = along_route(_FORWARD, loss.kernels()[0], loss.axis, inputs, by_lane, around, workspace)
    return request.choose(result.shape, route)


def backward(request: Request, dy: Form, x: Form, target: Form, weight: Form | None, *options: Any) -> Choice:
    # A reduced loss's `dy` is a mere number, so that the natural 1.0 doesn't make a float32 gradient float64.
    loss = _checked(dy if dy.ndim else None, x, target, weight, *options)
    require_shape("dy", dy, loss.shape, "the loss")
    result = request.result(x.shape, loss.dtype, [dy, x, target, weight])

    def around(run: Run) -> Run:
        def compute(out: Array | None, dy: Any, x: Operand, target: Operand, weight: Operand | None) -> Any:
            settings, divisor = loss.settings(target, weight)
            if loss.reduction == "none":
                slopes = to_dense(dy, result.compute)
            else:
                with np.errstate(all="ignore"):
                    slopes = np.full(loss.rows, dy.astype(np.float64) / divisor, result.compute)
            return run(out, x, target, slopes, *settings) if loss.is_soft else run(out, x, slopes, *settings)

        return compute

    inputs = [x, target] if loss.is_soft else [x]
    workspace = loss.workspace(target) + loss.rows * result.compute.itemsize
    return request.choose(
        x.shape, along_route(_BACKWARD, loss.kernels()[1], loss.axis, inputs, result, around, workspace)
    )
