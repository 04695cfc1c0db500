"""Max and average pools."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from ..._ops.pool import dense_average
from ..._ops.pool.dense import Search
from ..._ops.pool.geometry import PoolOptions, divisors_of, most_cells
from ..._ops.pool.methods import interleaved
from ..._ops.windows import Stepping, steppings
from ..assumptions import Assumptions
from ..builder import Builder, NeedsReference
from ..graph import AxisMap, Node, Op, Role
from ..types import FLOAT32, Array, TensorType
from ..views import Sizes, View, channels_last
from .common import axes_except
from .windows import Padding, require_images, window_counts, windows_of

_SECONDS_PER_TAP = 1e-10


@dataclass(frozen=True)
class Pool(Op):
    """On `(batch, channels, *spatial)`. The settings are those of the library's pools."""

    kind: Literal["max", "average"]
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...] | int = 1  # only a max-pool's
    ceil_mode: bool = False
    count_include_pad: bool = True
    divisor: int | None = None

    @property
    def _steppings(self) -> tuple[Stepping, ...]:
        return steppings(len(self.kernel), self.kernel, self.stride, self.padding, self.dilation, self.ceil_mode)

    def result_type(self, assume: Assumptions, x: TensorType) -> TensorType:
        require_images(x, len(self.kernel))
        return TensorType(x.dtype, (*x.shape[:2], *window_counts(assume, self._steppings, x.shape[2:])))

    def has_kernel(self, node: Node) -> bool:
        is_dilated = any(stepping.dilation > 1 for stepping in self._steppings)
        return node.dtype == FLOAT32 and (self.kind == "max" or not is_dilated)

    def reference(self, x: Array) -> Array:
        taps = tuple(range(-len(self.kernel), 0))
        if self.kind == "max":
            lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
            return np.asarray(windows_of(x, self._steppings, lowest).max(taps))
        ones = np.ones((1, 1, *x.shape[2:]), x.dtype)
        counts = windows_of(ones, self._steppings, int(self.count_include_pad), overhang=0).sum(taps)
        return np.asarray(windows_of(x, self._steppings, 0).sum(taps) / (self.divisor or counts))

    def launch(self, builder: Builder, shape: Sizes, x: View) -> View:
        order = channels_last(x.rank)
        x = builder.in_order(x, order)
        y = builder.new_in_order(shape, order)
        _prepared(self, x.transposed(order).shape)(x, y)
        return y

    def independent_axes(self, node: Node, role: Role) -> AxisMap:
        return axes_except(2, [])


@lru_cache(maxsize=256)
def _prepared(pool: Pool, shape: Sizes) -> Callable[[View, View], None]:
    """Return `run(x, y)`, for an `x` of this shape with its channels last."""
    options = PoolOptions(
        axes=len(pool.kernel),
        kernel_size=pool.kernel,
        stride=pool.stride,
        padding=pool.padding,
        dilation=pool.dilation,
        ceil_mode=pool.ceil_mode,
        channels_last=True,
        input_shape=None,
    )
    try:
        pooling = options.over(shape)
    except ValueError:  # a window lies wholly in the padding
        raise NeedsReference from None
    geometry = pooling.geometry
    traversal = interleaved(geometry, FLOAT32.itemsize)
    windows = pooling.planes * geometry.windows
    seconds = windows * (most_cells(geometry) + 2) * _SECONDS_PER_TAP
    if pool.kind == "max":
        return Search(traversal, geometry, FLOAT32).over(range(windows), pooling.planes, seconds, has_indices=False)
    divisors = divisors_of(pooling, pool.count_include_pad, pool.divisor)
    return dense_average.forward(FLOAT32, divisors, traversal, geometry, pooling.planes, seconds)
