"""The sliding windows that convolutions and pools share, for their shape rules and their references."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._ops.windows import Stepping
from ..assumptions import Assumptions
from ..sizes import Shape
from ..types import Array, TensorType

Padding = tuple[tuple[int, int], ...] | Literal["same"]  # before and after each spatial axis


def require_images(x: TensorType, axes: int) -> None:
    if x.rank != axes + 2 or not 1 <= axes <= 3:
        raise ValueError(f"a window of {axes} axes needs (batch, channels) and one to three more, got {x}")


def window_counts(assume: Assumptions, steppings: Sequence[Stepping], sizes: Shape) -> Shape:
    counts = tuple([stepping.windows(size) for stepping, size in zip(steppings, sizes, strict=True)])  # type: ignore[arg-type]
    for count in counts:
        assume.at_least(count, 1, "the number of windows that fit an axis")
    return counts


def windows_of(x: Array, steppings: Sequence[Stepping], fill: float, *, overhang: float | None = None) -> Array:
    """Return `(batch, channels, *windows, *taps)`. What `ceil_mode` reads past the padding is `overhang`."""
    for axis, stepping in enumerate(steppings, 2):
        count = stepping.windows(x.shape[axis])
        widths = [(0, 0)] * x.ndim
        widths[axis] = stepping.pads(x.shape[axis])
        x = np.pad(x, widths, constant_values=fill)
        widths[axis] = (0, max((count - 1) * stepping.stride + stepping.extent - x.shape[axis], 0))
        x = np.pad(x, widths, constant_values=fill if overhang is None else overhang)
        x = sliding_window_view(x, stepping.extent, axis)[..., :: stepping.dilation]
        x = x[*[slice(None)] * axis, : count * stepping.stride : stepping.stride]
    return x
