"""From a pooling call's arguments to one checked geometry, shared by forward and backward in any dimension."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.pool.geometry import Axis, Geometry

from ..._arguments import flag, integer
from ..._storage.sparse import INT64_MAX, Shape

_UNIT_AXIS = Axis(1, 1, 1, 1, 0, 1)
_AXIS_NAMES = {1: "L", 2: "H, W", 3: "D, H, W"}


class Pooling(NamedTuple):
    geometry: Geometry
    planes: int
    tensor_shape: Shape
    result_shape: Shape


def _is_sequence(value: Any) -> bool:
    return (
        isinstance(value, Sequence | np.ndarray)
        and not isinstance(value, str | bytes)
        and getattr(value, "ndim", 1) > 0
    )


def _per_axis(name: str, value: Any, axes: int) -> list[Any]:
    if not _is_sequence(value):
        return [value] * axes
    if len(value) not in (1, axes):
        pairs = ", such as [(1, 2)] for uneven padding" if name == "padding" and axes == 1 else ""
        raise ValueError(f"{name} must be an integer or have one item for each of {axes} axes{pairs}, got {value!r}")
    return list(value) * (axes // len(value))


def _sizes(name: str, value: Any, axes: int) -> tuple[int, ...]:
    if type(value) is int and value > 0:
        return (value,) * axes
    return tuple([integer(name, size, 1) for size in _per_axis(name, value, axes)])


def _padding(padding: Any, axes: int) -> tuple[tuple[int, int] | None, ...]:
    """(before, after) for each axis, or None for "same"."""
    if isinstance(padding, str):
        if padding not in ("valid", "same"):
            raise ValueError(f"padding must be integers, 'valid' or 'same', got {padding!r}")
        return (None if padding == "same" else (0, 0),) * axes
    if type(padding) is int and padding >= 0:
        return ((padding, padding),) * axes
    pairs = [item if _is_sequence(item) else (item, item) for item in _per_axis("padding", padding, axes)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding must have an integer or a (before, after) pair for each axis, got {padding!r}")
    return tuple([(integer("padding", before, 0), integer("padding", after, 0)) for before, after in pairs])


def _holds_only_padding(axis: Axis) -> bool:
    if (axis.kernel - 1) * axis.dilation < axis.before or (axis.windows - 1) * axis.stride - axis.before >= axis.size:
        return True
    # A window that starts in the padding can step over an input shorter than the dilation. If the first
    # `size + 1` such windows don't, the rest repeat them.
    early = min(axis.windows, -(-axis.before // axis.stride), axis.size + 1) if axis.dilation > axis.size else 0
    return any((window * axis.stride - axis.before) % axis.dilation >= axis.size for window in range(early))


def _axis(size: int, kernel: int, stride: int, padding: tuple[int, int] | None, dilation: int, ceil_mode: bool) -> Axis:
    extent = (kernel - 1) * dilation + 1
    if padding is None:
        total = max((-(-size // stride) - 1) * stride + extent - size, 0)
        padding = (total // 2, total - total // 2)
    before, padded = padding[0], size + sum(padding)
    windows = (padded - extent + (stride - 1 if ceil_mode else 0)) // stride + 1
    if ceil_mode and (windows - 1) * stride >= size + before:
        windows -= 1
    described = f"kernel_size={kernel}, stride={stride}, padding={padding} and dilation={dilation}"
    if size == 0 or windows < 1:
        raise ValueError(
            f"{described} leave no window on an axis of length {size}; use a smaller kernel or more padding"
        )
    # A stride or a dilation that is never applied is reset, so that a huge one costs nothing.
    axis = Axis(size, windows, kernel, stride if windows > 1 else 1, before, dilation if kernel > 1 else 1)
    if _holds_only_padding(axis):
        raise ValueError(
            f"{described} put a window wholly in the padding of an axis of length {size}; use less padding"
        )
    if max(padded, extent) + axis.stride > INT64_MAX:
        raise ValueError(f"{described} make an axis of more than 2**63 positions")
    return axis


def _fewest_cells(axis: Axis) -> int:
    if axis.dilation > 1 and axis.before:
        return 1
    last_start = (axis.windows - 1) * axis.stride - axis.before
    at_end = (axis.size - 1 - max(last_start, 0)) // axis.dilation + 1
    return max(min(axis.kernel - axis.before, at_end), 1)


def _overlap(axis: Axis) -> int:
    return min(axis.kernel, axis.windows, (axis.kernel - 1) * axis.dilation // axis.stride + 1)


def _unflatten(shape: Shape, given: Shape, axes: int) -> tuple[Shape, int | None]:
    """The tensor's shape, and the axis at which a matrix splits it."""
    if not axes <= len(given) <= axes + 2 or min(given[1:], default=0) < 0:
        names = _AXIS_NAMES[axes]
        raise ValueError(
            f"input_shape must be (N, C, {names}), (C, {names}) or ({names}), with -1 only first, got {given}"
        )
    if given[0] == -1:
        rest = math.prod(given[1:])
        given = (math.prod(shape) // rest if rest else shape[0], *given[1:])
    if len(shape) != 2 and given == shape:
        return shape, None
    for split in range(1, len(given)):
        if (math.prod(given[:split]), math.prod(given[split:])) == shape:
            return given, split
    raise ValueError(
        f"input_shape={given} doesn't fit x of shape {shape}; x must be that tensor flattened to 2-D, "
        "with its leading axes as rows and the others as columns"
    )


def _check_rank(shape: Shape, axes: int) -> None:
    names = _AXIS_NAMES[axes]
    if len(shape) == 2 and axes > 1:
        image = (
            "input_shape=x.shape to pool the matrix as one image"
            if axes == 2
            else "input_shape=(D, H, W) for one volume"
        )
        raise ValueError(
            f"x of shape {shape} is a flattened tensor, so its shape is needed: pass input_shape=(N, C, {names}) "
            f"for one sample per row, or {image}"
        )
    if not (1 if axes == 1 else axes + 1) <= len(shape) <= axes + 2:
        raise ValueError(f"x must have shape (N, C, {names}) or (C, {names}), got {shape}")


@lru_cache(maxsize=256)
def _plan(shape: Shape, input_shape: Shape | None, ceil_mode: bool, *settings: tuple[Any, ...]) -> Pooling:
    axes, tensor, split = len(settings[0]), shape, None
    if input_shape is None:
        _check_rank(shape, axes)
    else:
        tensor, split = _unflatten(shape, input_shape, axes)
    pooled = [_axis(size, *setting, ceil_mode) for size, *setting in zip(tensor[-axes:], *settings, strict=True)]  # type: ignore[call-arg]
    result = (*tensor[:-axes], *[axis.windows for axis in pooled])
    if max(math.prod(filter(None, tensor)), math.prod(filter(None, result))) > INT64_MAX:
        raise ValueError(
            f"a tensor of shape {tensor} pooled to {result} has more than 2**63 positions; split the batch"
        )
    depth, height, width = [_UNIT_AXIS] * (3 - axes) + pooled
    geometry = Geometry(
        depth,
        height,
        width,
        cells=math.prod(tensor[-axes:]),
        windows=math.prod(result[-axes:]),
        overlap=math.prod(map(_overlap, pooled)),
        fewest_cells=math.prod(map(_fewest_cells, pooled)),
    )
    flattened = result if split is None else (math.prod(result[:split]), math.prod(result[split:]))
    return Pooling(geometry, math.prod(tensor[:-axes]), tensor, flattened)


class Window(NamedTuple):
    """A call's arguments, unchecked."""

    axes: int
    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    ceil_mode: Any
    input_shape: Any

    def over(self, shape: Shape) -> Pooling:
        axes, input_shape = self.axes, self.input_shape
        kernel = _sizes("kernel_size", self.kernel_size, axes)
        has_stride = self.stride is not None and not (_is_sequence(self.stride) and len(self.stride) == 0)
        stride = _sizes("stride", self.stride, axes) if has_stride else kernel
        if input_shape is not None:
            if not _is_sequence(input_shape):
                raise TypeError(f"input_shape must be a sequence of integers, got {input_shape!r}")
            input_shape = tuple([integer("input_shape", size, -1) for size in input_shape])
        padding, dilation = _padding(self.padding, axes), _sizes("dilation", self.dilation, axes)
        return _plan(shape, input_shape, flag("ceil_mode", self.ceil_mode), kernel, stride, padding, dilation)
