"""The geometry that pools and convolutions share: from a call's options and its input's shape to checked windows.

`Stepping.windows` and `Unflattened.resized` don't branch on a size, so they also take symbolic ones.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from sparsenn_kernels.windows import UNIT_SLIDE, Slide

from .._arguments import flag, integer
from .._storage.sparse import INT64_MAX, Shape

Sizes = int | Sequence[int]
Pads = int | Sequence[int | Sequence[int]]
Padding = Pads | Literal["valid", "same"]
_AXIS_NAMES = {1: "L", 2: "H, W", 3: "D, H, W"}


def is_sequence(value: Any) -> bool:
    return (
        isinstance(value, Sequence | np.ndarray)
        and not isinstance(value, str | bytes)
        and getattr(value, "ndim", 1) > 0
    )


def per_axis(name: str, value: Any, axes: int) -> list[Any]:
    if not is_sequence(value):
        return [value] * axes
    if len(value) not in (1, axes):
        pairs = ", such as [(1, 2)] for uneven padding" if name == "padding" and axes == 1 else ""
        raise ValueError(f"{name} must be an integer or have one item for each of {axes} axes{pairs}, got {value!r}")
    return list(value) * (axes // len(value))


def axis_sizes(name: str, value: Any, axes: int) -> tuple[int, ...]:
    """A positive integer for each axis."""
    return tuple([integer(name, size, 1) for size in per_axis(name, value, axes)])


def _paddings(padding: Any, axes: int, allow_causal: bool) -> list[tuple[int, int] | str]:
    if isinstance(padding, str):
        if padding not in ("valid", "same") and not (allow_causal and padding == "causal"):
            words = "'valid', 'same' or 'causal'" if allow_causal else "'valid' or 'same'"
            raise ValueError(f"padding must be integers, {words}, got {padding!r}")
        return [(0, 0) if padding == "valid" else padding] * axes
    pairs = [item if is_sequence(item) else (item, item) for item in per_axis("padding", padding, axes)]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding must have an integer or a (before, after) pair for each axis, got {padding!r}")
    return [(integer("padding", before, 0), integer("padding", after, 0)) for before, after in pairs]


def _holds_only_padding(slide: Slide) -> bool:
    size, windows, kernel, stride, before, dilation = slide
    if (kernel - 1) * dilation < before or (windows - 1) * stride - before >= size:
        return True
    # A window that starts in the padding can step over an input shorter than the dilation. If the first
    # `size + 1` such windows don't, the rest repeat them.
    early = min(windows, -(-before // stride), size + 1) if dilation > size else 0
    return any((window * stride - before) % dilation >= size for window in range(early))


class Stepping(NamedTuple):
    """One axis's checked options, before its size is known."""

    kernel: int
    stride: int
    padding: tuple[int, int] | str  # (before, after), "same" or "causal"
    dilation: int
    ceil_mode: bool

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def windows(self, size: int) -> int:
        """How many windows fit. Unchecked: it may be less than 1."""
        if isinstance(self.padding, str):
            return (size + self.stride - 1) // self.stride
        before, after = self.padding
        last_start = after - self.extent  # relative to the input's end
        if self.ceil_mode:  # one more window may hang over the padding's end, but not start past the input's
            last_start = max(last_start - 1, min(last_start + self.stride - 1, -1))
        return (size + before + last_start) // self.stride + 1

    def pads(self, size: int) -> tuple[int, int]:
        """The padding before and after."""
        if not isinstance(self.padding, str):
            return self.padding
        if self.padding == "causal":
            return self.extent - 1, 0
        total = max((self.windows(size) - 1) * self.stride + self.extent - size, 0)
        return total // 2, total - total // 2

    def over(self, size: int, allow_only_padding: bool = False) -> Slide:
        """Raises if no window fits, or unless allowed, if one holds only padding."""
        kernel, stride, _, dilation, _ = self
        windows, pads = self.windows(size), self.pads(size)
        described = f"kernel_size={kernel}, stride={stride}, padding={pads} and dilation={dilation}"
        if size == 0:
            raise ValueError("there is no window on an axis of length 0; x must not be empty along a spatial axis")
        if windows < 1:
            raise ValueError(
                f"{described} leave no window on an axis of length {size}; use a smaller kernel or more padding"
            )
        # A stride or a dilation that is never applied is reset, so that a huge one costs nothing.
        slide = Slide(size, windows, kernel, stride if windows > 1 else 1, pads[0], dilation if kernel > 1 else 1)
        if not allow_only_padding and _holds_only_padding(slide):
            raise ValueError(
                f"{described} put a window wholly in the padding of an axis of length {size}; use less padding"
            )
        if max(size + sum(pads), self.extent) + slide.stride > INT64_MAX:
            raise ValueError(f"{described} make an axis of more than 2**63 positions")
        return slide

    def spread(self, size: int, extra: int) -> int:
        """The length of a transposed convolution's result. Unchecked: it may be less than 1."""
        return (size - 1) * self.stride + self.extent + extra - sum(self.pads(size))

    def under(self, size: int, extra: int) -> Slide:
        """That of the convolution which takes a transposed one's result back to `size`."""
        kernel, stride, pads, dilation, _ = self
        described = f"kernel_size={kernel}, stride={stride}, padding={pads} and dilation={dilation}"
        if size == 0:
            raise ValueError("x must not be empty along a spatial axis")
        if (length := self.spread(size, extra)) < 1:
            raise ValueError(f"{described} leave nothing of an axis of length {size}; use less padding")
        slide = Slide(
            length, size, kernel, stride if size > 1 else 1, self.pads(size)[0], dilation if kernel > 1 else 1
        )
        if length + sum(self.pads(size)) + slide.stride > INT64_MAX:
            raise ValueError(f"{described} make an axis of more than 2**63 positions")
        return slide


def steppings(
    axes: int,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: Any = False,
    *,
    allow_causal: bool = False,
) -> tuple[Stepping, ...]:
    """Checks a call's options, and returns them by axis."""
    options = zip(
        axis_sizes("kernel_size", kernel_size, axes),
        axis_sizes("stride", stride, axes),
        _paddings(padding, axes, allow_causal),
        axis_sizes("dilation", dilation, axes),
        strict=True,
    )
    return tuple([Stepping(*option, flag("ceil_mode", ceil_mode)) for option in options])


def transposed_steppings(
    axes: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, output_padding: Any
) -> list[tuple[Stepping, int]]:
    """Checks a transposed convolution's options. Each axis's come with its output padding."""
    if isinstance(padding, str):
        raise ValueError(f"padding must be an integer, or an integer or a pair for each axis, got {padding!r}")
    along = steppings(axes, kernel_size, stride, padding, dilation)
    extras = [integer("output_padding", size, 0) for size in per_axis("output_padding", output_padding, axes)]
    if any(extra >= max(step.stride, step.dilation) for step, extra in zip(along, extras, strict=True)):
        raise ValueError(f"output_padding must be less than the stride or the dilation, got {output_padding!r}")
    return list(zip(along, extras, strict=True))


def in_three_axes(slides: Sequence[Slide]) -> tuple[Slide, Slide, Slide]:
    """Depth, height and width."""
    depth, height, width = [UNIT_SLIDE] * (3 - len(slides)) + list(slides)
    return depth, height, width


class Unflattened(NamedTuple):
    """The tensor that an array stands for. It may lack the batch axis, or with channels first, both leading axes."""

    shape: Shape
    axes: int  # spatial
    channels_last: bool
    split: int | None  # a flattened tensor's columns start at this axis

    @property
    def first_spatial(self) -> int:
        return len(self.shape) - self.axes - self.channels_last

    @property
    def spatial(self) -> Shape:
        return self.shape[self.first_spatial :][: self.axes]

    @property
    def batch(self) -> Shape:
        """(N,) or ()."""
        return self.shape[: max(len(self.shape) - self.axes - 1, 0)]

    @property
    def channels(self) -> int:
        if self.channels_last:
            return self.shape[-1]
        return self.shape[self.first_spatial - 1] if self.first_spatial else 1

    @property
    def array_shape(self) -> Shape:
        """The shape of the array that holds the tensor."""
        if self.split is None:
            return self.shape
        return math.prod(self.shape[: self.split]), math.prod(self.shape[self.split :])

    def resized(self, spatial: Sequence[int], channels: int | None = None) -> "Unflattened":
        """A result's tensor, in the same layout and split at the same axis."""
        channel_axis = (self.channels if channels is None else channels,) if len(self.shape) > self.axes else ()
        sample = (*spatial, *channel_axis) if self.channels_last else (*channel_axis, *spatial)
        return self._replace(shape=(*self.batch, *sample))

    def require_addressable(self) -> None:
        if math.prod(filter(None, self.shape)) > INT64_MAX:
            raise ValueError(f"a tensor of shape {self.shape} has more than 2**63 positions; split the batch")


def _spellings(axes: int, channels_last: bool) -> tuple[str, str]:
    """With and without a batch."""
    spatial = _AXIS_NAMES.get(axes, "...")
    sample = f"{spatial}, C" if channels_last else f"C, {spatial}"
    return f"(N, {sample})", f"({sample})"


def _check_rank(shape: Shape, axes: int, channels_last: bool, is_per_channel: bool) -> None:
    batched, single = _spellings(axes, channels_last)
    if len(shape) == 2 and axes > 1:
        message = f"x of shape {shape} is a flattened tensor, so its shape is needed: pass input_shape={batched} "
        message += "for one sample per row"
        if is_per_channel and not channels_last:
            image = "x.shape to pool the matrix as one image" if axes == 2 else "(D, H, W) for one volume"
            message += f", or input_shape={image}"
        raise ValueError(message)
    fewest = 1 if axes == 1 and is_per_channel and not channels_last else axes + 1
    if not fewest <= len(shape) <= axes + 2:
        raise ValueError(f"x must have shape {batched} or {single}, got {shape}")


def _checked_input_shape(input_shape: Any, shape: Shape, axes: int, channels_last: bool, is_per_channel: bool) -> Shape:
    if not is_sequence(input_shape):
        raise TypeError(f"input_shape must be a sequence of integers, got {input_shape!r}")
    given = tuple([integer("input_shape", size, -1) for size in input_shape])
    may_be_plane = is_per_channel and not channels_last
    if not axes + (not may_be_plane) <= len(given) <= axes + 2 or min(given[1:], default=0) < 0:
        *forms, last = [*_spellings(axes, channels_last), *([f"({_AXIS_NAMES[axes]})"] if may_be_plane else [])]
        raise ValueError(f"input_shape must be {', '.join(forms)} or {last}, with -1 only first, got {given}")
    if given[0] == -1:
        rest = math.prod(given[1:])
        return (math.prod(shape) // rest if rest else shape[0], *given[1:])
    return given


def tensor_of(shape: Shape, input_shape: Any, axes: int, channels_last: Any, *, is_per_channel: bool) -> Unflattened:
    """What `x` of this shape stands for.

    For an op that `is_per_channel`, as pools are, the channel axis is optional and a matrix may split the tensor
    anywhere. Otherwise a row is a sample, or with `channels_last` may be a position.
    """
    channels_last = flag("channels_last", channels_last)
    if input_shape is None:
        _check_rank(shape, axes, channels_last, is_per_channel)
        return Unflattened(shape, axes, channels_last, None)
    given = _checked_input_shape(input_shape, shape, axes, channels_last, is_per_channel)
    if given == shape and not (is_per_channel and len(shape) == 2):
        return Unflattened(shape, axes, channels_last, None)
    if is_per_channel:
        splits, rows = list(range(1, len(given))), "its leading axes as rows and the others as columns"
    else:
        splits = [len(given) - axes - 1, *[len(given) - 1] * channels_last]
        rows = "a row for each sample" + (" or for each position" if channels_last else "")
    for split in splits:
        if (tensor := Unflattened(given, axes, channels_last, split)).array_shape == shape:
            return tensor
    raise ValueError(
        f"input_shape={given} doesn't fit x of shape {shape}; x must be that tensor flattened to 2-D, with {rows}"
    )
