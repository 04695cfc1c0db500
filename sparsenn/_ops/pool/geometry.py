"""From a pooling call's arguments to one checked geometry, shared by forward and backward in any dimension."""

import math
from typing import Any, NamedTuple

from sparsenn_kernels.pool.divisors import Counted, Divisors
from sparsenn_kernels.pool.geometry import Geometry
from sparsenn_kernels.windows import Slide

from ..._arguments import flag, integer
from ..._storage.sparse import INT64_MAX, Shape
from ..windows import Stepping, Unflattened, in_three_axes, is_sequence, steppings, tensor_of


class Pooling(NamedTuple):
    geometry: Geometry
    planes: int
    tensor: Unflattened
    result_shape: Shape
    steps: tuple[Stepping, ...]


def _fewest_cells(slide: Slide) -> int:
    if slide.dilation > 1 and slide.before:
        return 1
    last_start = (slide.windows - 1) * slide.stride - slide.before
    at_end = (slide.size - 1 - max(last_start, 0)) // slide.dilation + 1
    return max(min(slide.kernel - slide.before, at_end), 1)


def most_cells_along(slide: Slide) -> int:
    return min(slide.kernel, -(-slide.size // slide.dilation))


def most_cells(geometry: Geometry) -> int:
    """No window holds more, since padding isn't counted."""
    return math.prod(map(most_cells_along, geometry[:3]))


def _overlap(slide: Slide) -> int:
    return min(slide.kernel, slide.windows, (slide.kernel - 1) * slide.dilation // slide.stride + 1)


def geometry_of(slides: list[Slide], channels: int) -> Geometry:
    return Geometry(
        *in_three_axes(slides),
        channels=channels,
        cells=math.prod([slide.size for slide in slides]) * channels,
        windows=math.prod([slide.windows for slide in slides]) * channels,
        overlap=math.prod(map(_overlap, slides)),
        fewest_cells=math.prod(map(_fewest_cells, slides)),
    )


def divisors_of(pooling: Pooling, count_include_pad: Any, divisor_override: Any) -> Divisors:
    """What `ceil_mode` adds beyond the padding never counts."""
    counts_padding, slides = flag("count_include_pad", count_include_pad), pooling.geometry[:3]
    pads = [(0, 0)] * (3 - len(pooling.steps))
    pads += [step.pads(slide.size) for step, slide in zip(pooling.steps, slides[len(pads) :], strict=True)]
    counted = [
        Counted(-before, slide.size + after) if counts_padding else Counted(0, slide.size)
        for slide, (before, after) in zip(slides, pads, strict=True)
    ]
    if divisor_override is not None:
        if integer("divisor_override", divisor_override, -INT64_MAX, INT64_MAX) == 0:
            raise ValueError("divisor_override must be a nonzero integer, or None for each window's size, got 0")
        return Divisors(float(divisor_override), *counted)
    is_uniform = all(
        low <= -slide.before and (slide.windows - 1) * slide.stride - slide.before + slide.kernel <= high
        for slide, (low, high) in zip(slides, counted, strict=True)
    )
    return Divisors(float(math.prod([slide.kernel for slide in slides])) if is_uniform else 0.0, *counted)


class PoolOptions(NamedTuple):
    """A call's arguments, unchecked."""

    axes: int
    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    ceil_mode: Any
    channels_last: Any
    input_shape: Any

    def _read(self, shape: Shape) -> tuple[tuple[Stepping, ...], Unflattened]:
        has_stride = self.stride is not None and not (is_sequence(self.stride) and len(self.stride) == 0)
        stride = self.stride if has_stride else self.kernel_size
        steps = steppings(self.axes, self.kernel_size, stride, self.padding, self.dilation, self.ceil_mode)
        return steps, tensor_of(shape, self.input_shape, self.axes, self.channels_last, is_per_channel=True)

    def result_shape(self, shape: Shape) -> Shape:
        """The sizes may be symbolic, and then aren't checked."""
        steps, tensor = self._read(shape)
        along = zip(steps, tensor.spatial, strict=True)
        windows = [step.over(size).windows if type(size) is int else step.windows(size) for step, size in along]
        return tensor.resized(windows).array_shape

    def over(self, shape: Shape) -> Pooling:
        steps, tensor = self._read(shape)
        slides = [step.over(size) for step, size in zip(steps, tensor.spatial, strict=True)]
        pooled = tensor.resized([slide.windows for slide in slides])
        tensor.require_addressable()
        pooled.require_addressable()
        channels = max(tensor.channels, 1) if tensor.channels_last else 1  # per plane
        planes = math.prod(tensor.batch) * tensor.channels // channels
        return Pooling(geometry_of(slides, channels), planes, tensor, pooled.array_shape, steps)
