"""From a pooling call's arguments to one checked geometry, shared by forward and backward in any dimension."""

import math
from typing import Any, NamedTuple

from sparsenn_kernels.pool.geometry import Geometry
from sparsenn_kernels.windows import Slide

from ..._storage.sparse import Shape
from ..windows import in_three_axes, is_sequence, steppings, tensor_of


class Pooling(NamedTuple):
    geometry: Geometry
    planes: int
    tensor_shape: Shape
    result_shape: Shape


def _fewest_cells(slide: Slide) -> int:
    if slide.dilation > 1 and slide.before:
        return 1
    last_start = (slide.windows - 1) * slide.stride - slide.before
    at_end = (slide.size - 1 - max(last_start, 0)) // slide.dilation + 1
    return max(min(slide.kernel - slide.before, at_end), 1)


def _overlap(slide: Slide) -> int:
    return min(slide.kernel, slide.windows, (slide.kernel - 1) * slide.dilation // slide.stride + 1)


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
        has_stride = self.stride is not None and not (is_sequence(self.stride) and len(self.stride) == 0)
        stride = self.stride if has_stride else self.kernel_size
        steps = steppings(self.axes, self.kernel_size, stride, self.padding, self.dilation, self.ceil_mode)
        tensor = tensor_of(shape, self.input_shape, self.axes, False, is_per_channel=True)
        slides = [step.over(size) for step, size in zip(steps, tensor.spatial, strict=True)]
        pooled = tensor.resized([slide.windows for slide in slides])
        tensor.require_addressable()
        pooled.require_addressable()
        geometry = Geometry(
            *in_three_axes(slides),
            cells=math.prod(tensor.spatial),
            windows=math.prod(pooled.spatial),
            overlap=math.prod(map(_overlap, slides)),
            fewest_cells=math.prod(map(_fewest_cells, slides)),
        )
        return Pooling(geometry, math.prod(tensor.batch) * tensor.channels, tensor.shape, pooled.array_shape)
