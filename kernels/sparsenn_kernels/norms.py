"""Layer and RMS normalisation. The second is the first with a centre of 0 and no bias."""

from typing import Any, NamedTuple

import numpy as np

from .csr import Csr
from .drivers.along import along_kernels
from .drivers.row import FLOAT64, PEAK, SUM, Row, Shared
from .lang.math import sqrt
from .lang.staging import primitive
from .lang.values import Pointer, as_vector
from .lang.vector import maximum, multiply_add, quotient, select
from .runtime.launch import range_kernel

# By item size: a row whose peak is above the first is scaled by the second, so that its squares can't overflow.
_HUGE = {4: (2.0**50, 2.0**-70), 8: (2.0**450, 2.0**-530)}


class _Frame(NamedTuple):
    """Brings a row near 0 and into range, exactly or nearly so. Then its sums neither cancel nor overflow."""

    scale: Any
    shift: Any  # None if the row isn't centred

    def __call__(self, x: Any) -> Any:
        return x * self.scale if self.shift is None else multiply_add(x, self.scale, self.shift)


def _length(row: Row) -> Any:
    return as_vector(row.length, FLOAT64, None)


def _frame(row: Row, x: Pointer, is_centred: bool) -> _Frame:
    if is_centred:
        share = row.rounded(0.5 / _length(row))  # of half the mean, which no rounding takes past the largest float
        peak, half_mean = row.reduce([PEAK, SUM], lambda x: (abs(x), x * share), x)
    else:
        (peak,) = row.reduce([PEAK], abs, x)
    limit, factor = _HUGE[row.dtype.itemsize]
    scale = select(peak > limit, row.rounded(factor), 1)
    return _Frame(scale, row.rounded(half_mean) * (scale * -2) if is_centred else None)


def _inverse_deviation(variance: Any, eps: Any, frame: _Frame) -> Any:
    """In the frame's units, and in float64."""
    scale = as_vector(frame.scale, FLOAT64, None)
    scaled_eps = select(eps > 0, maximum(eps * scale * scale, float(np.finfo(FLOAT64).smallest_normal)), eps)
    return 1 / sqrt(maximum(0, variance) + scaled_eps)


def _layer_forward(row: Row, y: Pointer, x: Pointer, weight: Pointer, bias: Pointer, eps: Any) -> None:
    frame = _frame(row, x, is_centred=True)
    total, squares = row.reduce([SUM, SUM], lambda x: (frame(x), frame(x) * frame(x)), x, prefetches=True)
    mean = total / _length(row)  # what the frame's rough mean left over
    inverse = row.rounded(_inverse_deviation(squares / _length(row) - mean * mean, eps, frame))

    def normalized(x: Any, weight: Any, bias: Any) -> Any:
        return multiply_add((frame(x) - row.rounded(mean)) * inverse, weight, bias)

    row.write(y, normalized, x, Shared(weight), Shared(bias))


def _layer_backward(
    row: Row, dx: Pointer, dy: Pointer, x: Pointer, weight: Pointer, eps: Any, partials: Pointer, group: Any
) -> None:
    """`partials` is (groups, 2, length) zeros, to which each group adds its rows' `dweight` and `dbias`."""
    frame = _frame(row, x, is_centred=True)

    def terms(dy: Any, x: Any, weight: Any) -> tuple[Any, ...]:
        return frame(x), frame(x) * frame(x), dy * weight, dy * weight * frame(x)

    sums = row.reduce([SUM] * 4, terms, dy, x, Shared(weight))
    mean, mean_square, mean_slope, mean_product = (total / _length(row) for total in sums)
    wide_inverse = _inverse_deviation(mean_square - mean * mean, eps, frame)
    inverse, pull = row.rounded(wide_inverse), row.rounded((mean_slope * mean - mean_product) * wide_inverse)

    def gradients(dy: Any, x: Any, weight: Any, dweight: Any, dbias: Any) -> tuple[Any, ...]:
        normalized = (frame(x) - row.rounded(mean)) * inverse
        slope = multiply_add(normalized, pull, dy * weight - row.rounded(mean_slope))
        return slope * (inverse * frame.scale), multiply_add(dy, normalized, dweight), dbias + dy

    own = partials + quotient(row.place.in_call, group) * 2 * row.length
    dweight, dbias = Shared(own), Shared(own + row.length)
    row.write((dx, dweight, dbias), gradients, dy, x, Shared(weight), dweight, dbias, prefetches=True)


def _inverse_rms(row: Row, x: Pointer, eps: Any) -> tuple[_Frame, Any]:
    frame = _frame(row, x, is_centred=False)
    (squares,) = row.reduce([SUM], lambda x: frame(x) * frame(x), x, prefetches=True)
    return frame, row.rounded(_inverse_deviation(squares / _length(row), eps, frame))


def _rms_forward(row: Row, y: Pointer, x: Pointer, weight: Pointer, eps: Any) -> None:
    frame, inverse = _inverse_rms(row, x, eps)
    row.write(y, lambda x, weight: frame(x) * inverse * weight, x, Shared(weight))


def _rms_backward(
    row: Row, dx: Pointer, dy: Pointer, x: Pointer, weight: Pointer, eps: Any, partials: Pointer, group: Any
) -> None:
    """`partials` is (groups, 1, length) zeros, to which each group adds its rows' `dweight`."""
    frame = _frame(row, x, is_centred=False)

    def terms(dy: Any, x: Any, weight: Any) -> tuple[Any, ...]:
        return frame(x) * frame(x), dy * weight * frame(x)

    squares, products = row.reduce([SUM, SUM], terms, dy, x, Shared(weight))
    wide_inverse = _inverse_deviation(squares / _length(row), eps, frame)
    inverse, pull = row.rounded(wide_inverse), row.rounded(-products / _length(row) * wide_inverse)

    def gradients(dy: Any, x: Any, weight: Any, dweight: Any) -> tuple[Any, ...]:
        normalized = frame(x) * inverse
        slope = multiply_add(normalized, pull, dy * weight)
        return slope * (inverse * frame.scale), multiply_add(dy, normalized, dweight)

    dweight = Shared(partials + quotient(row.place.in_call, group) * row.length)
    row.write((dx, dweight), gradients, dy, x, Shared(weight), dweight, prefetches=True)


LAYER_FORWARD = along_kernels("layer_norm_forward", _layer_forward, reductions=2)
LAYER_BACKWARD = along_kernels("layer_norm_backward", _layer_backward, reductions=2)
RMS_FORWARD = along_kernels("rms_norm_forward", _rms_forward, reductions=2)
RMS_BACKWARD = along_kernels("rms_norm_backward", _rms_backward, reductions=2)


@primitive
def _normalize_entries(y: Pointer, x: Pointer, start: Any, count: Any, length: Any, eps: Any) -> None:
    row = Row(y, start, 0, count, count)
    row.length = length  # the unstored zeros count in the mean
    frame, inverse = _inverse_rms(row, x, eps)
    row.write(y, lambda x: frame(x) * inverse, x)


@range_kernel
def rms_norm_csr_forward(y: Pointer, x: Csr, weight: Pointer, step: int, eps: float, first: int, last: int) -> None:
    """`y` gets a value for each entry. The weights are `step` apart, so 0 repeats one."""
    for row in range(first, last):
        start, stop = x.indptr[row], x.indptr[row + 1]
        if start < stop:
            _normalize_entries(y, x.data, start, stop - start, x.columns, eps)
            for entry in range(start, stop):
                y[entry] *= weight[x.indices[entry] * step]
