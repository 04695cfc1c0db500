"""Cross-entropy from scores: a loss for each row, and its gradient. Neither keeps the log-probabilities.

Both are in terms of each class's share q of the row's loss: the loss is `sum(q * -log(p))`, and the gradient is
`p * sum(q) - q`.
"""

from functools import cache
from typing import Any, NamedTuple

from .drivers.along import AlongKernels, along_kernels
from .drivers.row import POSITION, SUM, Row, Shared
from .exp import exp
from .lang.math import decay
from .lang.values import Pointer
from .lang.vector import multiply_add, select
from .runtime.kernel import kernel
from .softmax.along import log_or_zero, shift_and_total, shift_of
from .softmax.formulas import normalized, reciprocal_or_zero


class Smoothing(NamedTuple):
    kept: float  # the target's part
    spread: float  # every class's part


class Classes(NamedTuple):
    target: Any  # int64, one for each row. Each is a class, or `ignored`
    ignored: int


@kernel
def survey_classes(classes: Classes, weight: Pointer, count: int, length: int) -> tuple[int, float]:
    """The first row whose class is out of range, or -1; and the total weight of the rows that count."""
    total = 0.0
    for row in range(count):
        target = classes.target[row]
        if target != classes.ignored:
            if target < 0 or target >= length:
                return row, total
            total += weight[target]
    return -1, total


def _class_of(row: Row, classes: Classes, weight: Pointer, smoothing: Smoothing) -> tuple[Any, Any, Any]:
    """Whether the row counts, its class (0 if it doesn't), and that class's share before any is spread."""
    target = row.get(classes.target)
    counts = target != classes.ignored
    target = select(counts, target, 0)
    return counts, target, row.pick(Shared(weight), target) * row.rounded(smoothing.kept)


@cache
def class_kernels(is_smoothed: bool) -> tuple[AlongKernels, AlongKernels]:
    """Forward and backward. Without smoothing a score of -inf in another class must take no part."""

    def forward(row: Row, losses: Pointer, x: Pointer, classes: Classes, weight: Pointer, smoothing: Smoothing) -> None:
        counts, target, share = _class_of(row, classes, weight, smoothing)
        shift, total = shift_and_total(row, x)
        log_total = log_or_zero(total)
        loss = (log_total - (row.pick(x, target) - shift)) * share
        if is_smoothed:
            (spread,) = row.reduce([SUM], lambda x, weight: (log_total - (x - shift)) * weight, x, Shared(weight))
            loss = loss + row.rounded(spread * smoothing.spread)
        row.put(losses, select(counts, loss, 0))

    def backward(
        row: Row, dx: Pointer, x: Pointer, dy: Pointer, classes: Classes, weight: Pointer, smoothing: Smoothing
    ) -> None:
        counts, target, share = _class_of(row, classes, weight, smoothing)
        shift, total = shift_and_total(row, x)
        shares, slope, counts = share, row.get(dy), counts & (total != 0)
        if is_smoothed:
            shares = share + row.rounded(row.reduce([SUM], lambda weight: weight, Shared(weight))[0] * smoothing.spread)
        inverse = reciprocal_or_zero(total)

        def gradient(x: Any, position: Any, weight: Any) -> Any:
            own = select(position == target, share, 0)
            own = multiply_add(weight, row.rounded(smoothing.spread), own) if is_smoothed else own
            return select(counts, (normalized(x, decay(x - shift), total, inverse) * shares - own) * slope, 0)

        row.write(dx, gradient, x, POSITION, Shared(weight))

    name = "smoothed_cross_entropy" if is_smoothed else "cross_entropy"
    return (
        along_kernels(f"{name}_forward", forward, reductions=2 + is_smoothed),
        along_kernels(f"{name}_backward", backward, reductions=2 + is_smoothed),
    )


def _share(target: Any, weight: Any, smoothing: Smoothing) -> Any:
    return (target * smoothing.kept + smoothing.spread) * weight


def _soft_forward(
    row: Row, losses: Pointer, x: Pointer, target: Pointer, weight: Pointer, smoothing: Smoothing
) -> None:
    shift = shift_of(row, x)

    def terms(x: Any, target: Any, weight: Any) -> tuple[Any, ...]:
        share = _share(target, weight, smoothing)
        return exp(x - shift), share, share * (x - shift)

    total, shares, scores = row.reduce([SUM] * 3, terms, x, target, Shared(weight), prefetches=True)
    row.put(losses, row.rounded(shares * log_or_zero(total) - scores))


def _soft_backward(
    row: Row, dx: Pointer, x: Pointer, target: Pointer, dy: Pointer, weight: Pointer, smoothing: Smoothing
) -> None:
    shift, slope = shift_of(row, x), row.get(dy)

    def terms(x: Any, target: Any, weight: Any) -> tuple[Any, ...]:
        return exp(x - shift), _share(target, weight, smoothing)

    total, shares = map(row.rounded, row.reduce([SUM] * 2, terms, x, target, Shared(weight), prefetches=True))
    inverse = reciprocal_or_zero(total)

    def gradient(x: Any, target: Any, weight: Any) -> Any:
        probability = normalized(x, decay(x - shift), total, inverse)
        return select(total == 0, 0, (probability * shares - _share(target, weight, smoothing)) * slope)

    row.write(dx, gradient, x, target, Shared(weight))


SOFT_FORWARD = along_kernels("soft_cross_entropy_forward", _soft_forward, reductions=2)
SOFT_BACKWARD = along_kernels("soft_cross_entropy_backward", _soft_backward, reductions=2)
