"""Launches the kernels of an op with a value for each channel."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from sparsenn_kernels.drivers.channels import Lines, Planes, Totals
from sparsenn_kernels.runtime.launch import RangeKernel

from ..._runtime.threads import Launch
from ..._storage.operands import DType
from ..._storage.sparse import Array, Shape
from .blocks import can_stream, is_worth_streaming

_PART_CELLS, _FEWEST_PART_ROWS, _MOST_PARTS = 1 << 15, 16, 256
_SHORTEST_PLANE, _LINE_CELLS, _WIDEST_VECTOR = 32, 512, 16


def planes_of(shape: Shape, axis: int) -> Planes:
    return Planes(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def _parts(planes: Planes) -> int:
    """They decide the rounding, and so follow from the shape alone."""
    most = planes.outer // _FEWEST_PART_ROWS if planes.inner == 1 else planes.outer
    return max(min(math.prod(planes) // _PART_CELLS, most, _MOST_PARTS), 1)


def sums_bytes(planes: Planes, terms: int) -> int:
    return 8 * (_parts(planes) + 2) * terms * (planes.channels + _WIDEST_VECTOR)


def summing(kernel: RangeKernel, planes: Planes, terms: int, seconds: float) -> Callable[..., Array]:
    """A function of `(arrays, *values)` that gives float64 sums, `(terms, channels)`."""
    parts, pitch = _parts(planes), -(-planes.channels // _WIDEST_VECTOR) * _WIDEST_VECTOR
    launch = Launch(kernel, parts if planes.inner == 1 else parts * planes.channels, seconds)

    def run(arrays: tuple[Array, ...], *values: Array) -> Array:
        sums, padded = np.zeros((parts, terms, pitch)), [np.zeros(pitch) for _ in values]
        for room, value in zip(padded, values, strict=True):
            room[: planes.channels] = value
        launch((arrays, tuple(padded), planes, Totals(sums, parts, pitch)))
        with np.errstate(all="ignore"):
            return (sums[0] if parts == 1 else np.add.reduce(sums))[:, : planes.channels]  # type: ignore[no-any-return]

    return run


def _repeats(planes: Planes) -> int:
    """The samples that make a line, or 0 if one plane is long enough."""
    if planes.inner >= _SHORTEST_PLANE:
        return 0
    return max(min(_LINE_CELLS // max(planes.channels * planes.inner, 1), planes.outer), 1)


def map_bytes(planes: Planes, values: int) -> int:
    return 16 * values * planes.channels * max(_repeats(planes) * planes.inner, 1)


def mapping(kernel: RangeKernel, planes: Planes, dtype: DType, seconds: float) -> Callable[..., None]:
    """A function of `(y, arrays, values)`, which are float64."""
    size, repeats = math.prod(planes), _repeats(planes)
    length = repeats * planes.channels * planes.inner if repeats else planes.inner
    lines, is_large = (
        Lines(size, length, 0 if repeats else planes.channels, False),
        is_worth_streaming(size * dtype.itemsize),
    )
    launch = Launch(kernel, -(-size // max(length, 1)), seconds)

    def run(y: Array, arrays: tuple[Array, ...], values: Sequence[Array]) -> None:
        spread = np.empty((len(values), repeats or 1, planes.channels, planes.inner if repeats else 1), dtype)
        with np.errstate(all="ignore"):
            spread[...] = np.array(values)[:, None, :, None]
        launch((y, arrays, tuple(spread), lines._replace(streams=True) if is_large and can_stream(y) else lines))

    return run
