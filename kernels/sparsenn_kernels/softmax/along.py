"""Softmax and log-softmax as formulas for the row driver."""

import math
from typing import Any

from ..drivers.along import along_kernels
from ..drivers.row import PEAK, SUM, Row
from ..exp import exp
from ..lang.math import decay, log
from ..lang.values import Pointer
from ..lang.vector import minimum, select
from .formulas import gradient, normalized, reciprocal_or_zero, shift_for, taking_part


def shift_of(row: Row, x: Pointer) -> Any:
    return shift_for(row.reduce([PEAK], lambda x: x, x)[0])


def shift_and_total(row: Row, x: Pointer) -> tuple[Any, Any]:
    """The sum of `exp(x - shift)`, which is 0 for a row of only -inf."""
    shift = shift_of(row, x)
    return shift, row.rounded(row.reduce([SUM], lambda x: exp(x - shift), x, prefetches=True)[0])


def log_or_zero(total: Any) -> Any:
    return select(total == 0, 0, log(total))


def _forward(row: Row, y: Pointer, x: Pointer) -> None:
    shift, total = shift_and_total(row, x)
    inverse = reciprocal_or_zero(total)
    row.write(y, lambda x: normalized(x, exp(x - shift), total, inverse), x)


def backward_formula(row: Row, dx: Pointer, dy: Pointer, y: Pointer) -> None:
    dot = row.rounded(row.reduce([SUM], lambda dy, y: y * taking_part(dy, y), dy, y)[0])
    row.write(dx, lambda dy, y: gradient(dy, y, dot), dy, y, prefetches=True)


def _log_forward(row: Row, y: Pointer, x: Pointer) -> None:
    shift, total = shift_and_total(row, x)
    log_total = log_or_zero(total)
    row.write(y, lambda x: (x - shift) - log_total, x)  # adding those two first would round at the size of `shift`


def _log_backward(row: Row, dx: Pointer, dy: Pointer, y: Pointer) -> None:
    total, has_weight = row.reduce([SUM, PEAK], lambda dy, y: (dy, select(y == -math.inf, y, 1)), dy, y)

    def slope(dy: Any, y: Any) -> Any:
        weight = decay(minimum(80.0, y))  # `y` should be at most 0; this keeps any other in `decay`'s range
        return select(has_weight > 0, dy - weight * row.rounded(total), 0)

    row.write(dx, slope, dy, y, prefetches=True)


FORWARD = along_kernels("softmax_forward", _forward, reductions=2)
BACKWARD = along_kernels("softmax_backward", backward_formula, reductions=1)
LOG_FORWARD = along_kernels("log_softmax_forward", _log_forward, reductions=2)
LOG_BACKWARD = along_kernels("log_softmax_backward", _log_backward, reductions=1)
