"""A dense convolution and the depthwise one that follows it, as one step whose middle value stays in cache."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from sparsenn_kernels.model import depthwise_pair as kernels

from ..._ops.conv.geometry import one_window
from ..._ops.conv.packing import packing_of
from ..._ops.products.panels import block_cells, ceil_divide, evenly, lanes_for
from ..._ops.products.workers import Workers
from ..assumptions import Assumptions
from ..builder import Builder, ProductNote
from ..graph import Node
from ..types import FLOAT32, Array, TensorType
from ..views import Sizes, View, channels_last
from ..weights import Weight
from .joins import Pad
from .products import Conv

SECOND = "depthwise_"  # what the names of the second convolution's named operands start with
_FEWEST_BAND_LINES = 8  # with fewer, too many lines would be made twice
_SECONDS_PER_PRODUCT = 5e-11
_CLAMPS = {None: (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


def _split(named: dict[str, Any]) -> tuple[dict[str, Any], Any, dict[str, Any]]:
    """Return the first convolution's named operands, the second's weight, and the second's named operands."""
    first = {name: value for name, value in named.items() if not name.startswith(SECOND)}
    second = {name.removeprefix(SECOND): value for name, value in named.items() if name not in first}
    taps = second.pop("weight")
    return first, taps, second


def _grid(*axes: tuple[int, int]) -> Array:
    """Return the offsets of a grid's points in row-major order. Each axis is a number of points and their distance."""
    offsets = np.zeros((), np.int64)
    for count, step in axes:
        offsets = np.add.outer(offsets, np.arange(count) * step)
    return offsets.ravel()


def _ending(builder: Builder, conv: Conv, y: View, vectors: dict[str, View]) -> kernels.Ending:
    epilogue = conv._epilogue(builder, y, y, vectors)
    return kernels.Ending(epilogue, conv.activation in _CLAMPS, *_CLAMPS.get(conv.activation, (0.0, 0.0)))


def _strip() -> int:
    return kernels.STRIP_REGISTERS * lanes_for(FLOAT32)


@dataclass(frozen=True, kw_only=True)
class DepthwisePair(Conv):
    """A dense convolution of images, and then `depthwise`. Each has its epilogue, but for a residual.

    The second's operands are all named: `depthwise_weight`, and perhaps `depthwise_bias` and so on.
    """

    depthwise: Conv

    def result_type(self, assume: Assumptions, x: TensorType, *weights: TensorType, **named: TensorType) -> TensorType:
        first, taps, second = _split(named)
        return self.depthwise.result_type(assume, super().result_type(assume, x, *weights, **first), taps, **second)

    def reference(self, x: Array, *weights: Array, **named: Any) -> Array:
        first, taps, second = _split(named)
        return self.depthwise.reference(super().reference(x, *weights, **first), taps, **second)

    def may_give_zeros(self, node: Node, operands_may: list[bool]) -> bool:
        return self.depthwise.may_give_zeros(node, operands_may)

    def launch(self, builder: Builder, shape: Sizes, x: View, weight: Weight, **named: View) -> View:
        first, taps, second = _split(named)
        y = builder.new_in_order(shape, channels_last(4))
        dense = self._dense_part(builder, x, weight, y, first)
        down, across = self.depthwise._steppings(taps.shape[2:])
        left, right = across.pads(dense.columns)
        staged_columns = left + dense.columns + right

        # A band's source, its staged strip and that strip's results share the second-level cache.
        cells_per_pixel = x.shape[1] * math.prod(self.stride) + 2 * _strip()
        fitting_lines = 5 * block_cells(FLOAT32) // (4 * staged_columns * cells_per_pixel)
        lines = evenly(shape[2], max((fitting_lines - down.extent) // down.stride + 1, _FEWEST_BAND_LINES), 1)
        bands = kernels.Bands(
            number=ceil_divide(shape[2], lines),
            lines=lines,
            staged_lines=(lines - 1) * down.stride + down.extent,
            staged_columns=staged_columns,
            channels=shape[1],
            strips=ceil_divide(shape[1], _strip()),
        )
        height, width = taps.shape[2:]
        depthwise = kernels.Depthwise(
            target=y,
            offsets=_grid((height, down.dilation * staged_columns), (width, across.dilation)) * _strip(),
            taps=height * width,
            extent=down.extent,
            line_stride=down.stride,
            column_stride=across.stride,
            top=down.pads(dense.lines)[0],
            left=left,
            lines=shape[2],
            columns=shape[3],
            weights=builder.laid_out(taps),
            ending=_ending(builder, self.depthwise, y, second),
        )

        products = shape[0] * dense.lines * dense.columns * weight.size + y.size * depthwise.taps
        workspaces = kernels.workspaces(bands, dense.packing.depth, depthwise.taps, shape[3], FLOAT32)
        jobs = shape[0] * bands.number * bands.strips
        Workers(kernels.convolve_pair, jobs, products * _SECONDS_PER_PRODUCT, *workspaces)(dense, depthwise, bands)
        density = Weight.pack([weight], self.packing).filters.density
        builder.product_note = ProductNote(x, is_pruned=False, skips_zeros=False, weight_density=density)
        return y

    def _dense_part(self, builder: Builder, x: View, weight: Weight, y: View, named: dict[str, View]) -> kernels.Dense:
        down, across = self._steppings(weight.shape[2:])
        lines = down.windows(x.shape[2])
        columns = across.windows(x.shape[3])
        widths = ((0, 0), (0, 0), down.pads(x.shape[2]), across.pads(x.shape[3]))
        if any(map(any, widths)):
            padded = tuple([size + sum(ends) for size, ends in zip(x.shape, widths, strict=True)])
            x = Pad(widths).launch(builder, padded, x)
        image_step, channel_step, line_step, column_step = x.strides
        _, inputs, height, width = weight.shape
        filters, packed = Weight.pack([weight], self.packing)[:2]
        return kernels.Dense(
            source=x,
            offsets=_grid(
                (height, down.dilation * line_step), (width, across.dilation * column_step), (inputs, channel_step)
            ),
            image_step=image_step,
            line_step=down.stride * line_step,
            column_step=across.stride * column_step,
            lines=lines,
            columns=columns,
            weights=packed,
            packing=packing_of(one_window(filters.shape, 1, filters.steps), FLOAT32),
            ending=_ending(builder, self, y, named),
        )
