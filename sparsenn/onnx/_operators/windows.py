"""Convolutions and pools."""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..._model.graph import Node
from ..._model.ops import Conv, Pool
from ..._model.ops.windows import Padding, windows_of
from ..._model.types import FLOAT32, INT64, Array
from ..._ops.windows import steppings
from .call import Call, Untranslatable, has_more_outputs, translates

_LONGEST = 1 << 24  # of a window, a stride or padding


class _Window(NamedTuple):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def extents(self) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, self.dilation, strict=True)]


def _per_axis(call: Call, name: str, count: int, lowest: int) -> tuple[int, ...]:
    """Return an attribute that has `count` integers. They are `lowest` by default."""
    values = tuple(call.attribute(name) or [lowest] * count)
    if len(values) != count or not all(lowest <= value <= _LONGEST for value in values):
        raise ValueError(f"its {name} must be {count} integers from {lowest} to {_LONGEST}, got {list(values)}")
    return values


def _window(call: Call, weight: Node | None = None) -> _Window:
    axes = call.x.rank - 2
    if axes > 3 or (weight is not None and call.x.dtype != FLOAT32):
        raise Untranslatable
    if axes < 1:
        raise ValueError(f"its input must have a batch, channels and more axes, got rank {call.x.rank}")
    kernel = _per_axis(call, "kernel_shape", axes, 1)
    if weight is not None:
        call.guards.equal(weight.rank, call.x.rank, "the ranks of its weight and its input")
        declared = kernel
        kernel = tuple([call.guards.specialise(size) for size in weight.shape[2:]])
        if 0 in kernel or (call.attribute("kernel_shape") and declared != kernel):
            raise ValueError(f"its kernel_shape must be its weight's, {list(kernel)}, and not empty")
    return _Window(kernel, _per_axis(call, "strides", axes, 1), _per_axis(call, "dilations", axes, 1))


def _auto_pad(call: Call) -> str:
    mode: str = call.attribute("auto_pad") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"its auto_pad must be NOTSET, VALID, SAME_UPPER or SAME_LOWER, got {mode!r}")
    return mode


def _explicit_padding(call: Call, axes: int) -> tuple[tuple[int, int], ...]:
    pads = _per_axis(call, "pads", 2 * axes, 0) if _auto_pad(call) == "NOTSET" else (0,) * 2 * axes
    return tuple(zip(pads[:axes], pads[axes:], strict=True))


def _halved(call: Call, totals: list[int]) -> tuple[tuple[int, int], ...]:
    """Split each axis's padding. The odd cell goes at the end for SAME_UPPER, and otherwise at the start."""
    order = 1 if _auto_pad(call) == "SAME_UPPER" else -1
    return tuple([(total // 2, total - total // 2)[::order] for total in totals])  # type: ignore[misc]


def _padding(call: Call, window: _Window) -> Padding:
    if not _auto_pad(call).startswith("SAME"):
        return _explicit_padding(call, len(window.kernel))
    if _auto_pad(call) == "SAME_UPPER" and max(window.stride) > 1:
        return "same"
    totals = []
    for size, stride, extent in zip(call.x.shape[2:], window.stride, window.extents, strict=True):
        from_last_window = call.guards.guard_value((size - 1) % stride) + 1
        totals.append(max(extent - from_last_window, 0))
    return _halved(call, totals)


@translates("Conv")
def _convolution(call: Call) -> Node:
    weight = call.operand(1)
    window = _window(call, weight)
    op = Conv(
        stride=window.stride,
        padding=_padding(call, window),
        dilation=window.dilation,
        groups=call.attribute("group", 1),
    )
    return call.add(op, call.x, weight, bias=call.optional(2))


@translates("ConvTranspose")
def _transposed_convolution(call: Call) -> Node:
    weight = call.operand(1)
    window = _window(call, weight)
    axes = len(window.kernel)
    extras = _per_axis(call, "output_padding", axes, 0)
    padding = _explicit_padding(call, axes)
    if call.attribute("output_shape") or _auto_pad(call).startswith("SAME"):
        sizes = call.x.shape[2:]
        stretched = [size * stride for size, stride in zip(sizes, window.stride, strict=True)]
        wanted = call.attribute("output_shape", stretched)[-axes:]
        totals = [
            call.guards.guard_value(whole - stride + extent + extra - length)
            for whole, stride, extent, extra, length in zip(
                stretched, window.stride, window.extents, extras, wanted, strict=True
            )
        ]
        extras = tuple([extra + max(-total, 0) for extra, total in zip(extras, totals, strict=True)])
        padding = _halved(call, [max(total, 0) for total in totals])
    if any(extra >= max(steps) for extra, *steps in zip(extras, window.stride, window.dilation, strict=True)):
        raise ValueError(f"its output_padding must be less than its strides or its dilations, got {list(extras)}")
    op = Conv(
        stride=window.stride,
        padding=padding,
        dilation=window.dilation,
        groups=call.attribute("group", 1),
        output_padding=extras,
    )
    return call.add(op, call.x, weight, bias=call.optional(2))


def _pooling(call: Call) -> Pool:
    window = _window(call)
    return Pool(
        "max" if call.node.operator == "MaxPool" else "average",
        window.kernel,
        window.stride,
        _padding(call, window),
        dilation=window.dilation,
        ceil_mode=bool(call.attribute("ceil_mode")) and _auto_pad(call) == "NOTSET",
        count_include_pad=bool(call.attribute("count_include_pad")),
        divisor=1 if call.node.operator == "LpPool" else None,
    )


def _indices_of_maxima(pool: Pool, x: Array, maxima: Array, *, is_column_major: bool) -> Array:
    """Return where in the flattened `x` each window's first maximum is."""
    batch, channels, *spatial = x.shape
    if is_column_major:  # within each plane
        cells = np.arange(x.size).reshape(batch, channels, *spatial[::-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
    else:
        cells = np.arange(x.size).reshape(x.shape)
    axes = steppings(len(spatial), pool.kernel, pool.stride, pool.padding, pool.dilation, pool.ceil_mode)
    value_windows = windows_of(x, axes, fill=0)
    cell_windows = windows_of(cells, axes, fill=-1)
    indices = np.full(maxima.shape, -1, INT64)
    for tap in np.ndindex(pool.kernel):
        values = value_windows[..., *tap]
        is_maximum = (values == maxima) | np.isnan(values)
        np.copyto(indices, cell_windows[..., *tap], where=is_maximum & (indices < 0))  # padding leaves it at -1
    return indices


@translates("MaxPool", "AveragePool", takes_any_number=True)
def _pool(call: Call) -> list[Node]:
    op = _pooling(call)
    y = call.add(op, call.x)
    if not has_more_outputs(call.node):
        return [y]
    find = partial(_indices_of_maxima, op, is_column_major=bool(call.attribute("storage_order")))
    return [y, call.in_numpy(find, call.x, y, dtype=INT64, shape=y.shape)]


@translates("LpPool", takes_any_number=True)
def _norm_pool(call: Call) -> Node:
    order = call.attribute("p", 2)
    inverse = 1 / order
    powers = call.in_numpy(lambda x: np.abs(x) ** order, call.x)
    return call.in_numpy(lambda sums: sums**inverse, call.add(_pooling(call), powers))
