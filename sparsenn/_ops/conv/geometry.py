"""From a convolution's arguments to the gathers that compute it and its gradients."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sparsenn_kernels.conv.geometry import Channels, Gather, Track
from sparsenn_kernels.windows import Slide

from ..._arguments import integer
from ..._storage.sparse import Shape
from ..products.panels import ceil_divide
from ..products.views import c_steps
from ..windows import Unflattened, in_three_axes, is_sequence, steppings, tensor_of, transposed_steppings

_KERNEL_NAMES = {1: "kL", 2: "kH, kW", 3: "kD, kH, kW"}


class Options(NamedTuple):
    """A call's arguments, unchecked."""

    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1
    channels_last: Any = False
    input_shape: Any = None
    weight_shape: Any = None
    output_padding: Any = 0


def filter_shape(axes: int, shape: Shape, given: Any, is_transposed: bool = False) -> Shape:
    """Return a weight's full shape, given that of its array, which may be flattened, and the call's `weight_shape`."""
    first, second = ("in", "out") if is_transposed else ("out", "in")
    spelled = f"({first}, {second} / groups, {_KERNEL_NAMES[axes]})"
    if given is None:
        if len(shape) != axes + 2:
            hint = "; for a flattened one, pass weight_shape" if len(shape) == 2 else ""
            raise ValueError(f"weight must have shape {spelled}, got {shape}{hint}")
        return shape
    if not is_sequence(given):
        raise TypeError(f"weight_shape must be a sequence of integers, got {given!r}")
    full = tuple([integer("weight_shape", size, 0) for size in given])
    if len(full) != axes + 2 or shape not in (full, (full[0], math.prod(full[1:]))):
        raise ValueError(
            f"weight_shape={full} must be {spelled}, and weight that flattened after {first}, got shape {shape}"
        )
    return full


def _unflattened_steps(shape: Shape, split: int | None, steps: Shape) -> Shape:
    return steps if split is None else (*c_steps(shape[:split], steps[0]), *c_steps(shape[split:], steps[1]))


class Steps(NamedTuple):
    """An array's steps along a tensor's axes, or a weight's with its outputs as the batch."""

    batch: int
    channel: int
    spatial: Shape  # three of them

    @classmethod
    def of(cls, tensor: Unflattened, array_steps: Shape) -> "Steps":
        steps = _unflattened_steps(tensor.shape, tensor.split, array_steps)
        first = tensor.first_spatial
        channel = -1 if tensor.channels_last else tensor.first_spatial - 1
        spatial = (0,) * (3 - tensor.axes) + steps[first : first + tensor.axes]
        return cls(steps[0] if tensor.batch else 0, steps[channel], spatial)


def _phases(slide: Slide, dy_step: int, dx_step: int, weight_step: int) -> Iterator[tuple[Track, int, int]]:
    """Yield the track of each phase of an axis's stride that a tap reaches, with its first cell and its first tap."""
    size, windows, kernel, stride, before, dilation = slide
    common = math.gcd(stride, dilation)
    period = stride // common  # taps this far apart reach the same phase
    for first_tap in range(min(kernel, period)):
        phase = (first_tap * dilation - before) % stride
        taps = ceil_divide(kernel - first_tap, period)
        last_tap = first_tap + (taps - 1) * period
        if phase < size:
            cells = ceil_divide(size - phase, stride)
            start = (last_tap * dilation - before - phase) // stride
            track = Track(
                size=windows,
                windows=cells,
                taps=taps,
                stride=1,
                before=start,
                dilation=dilation // common,
                source_step=dy_step,
                target_step=dx_step * stride * (cells > 1),
                weight_step=-weight_step * period * (taps > 1),  # the taps are reversed
            )
            yield track, phase * dx_step, last_tap * weight_step


def _plain_track(size: int, source_step: int, target_step: int) -> Track:
    """Return an axis along which each window is one cell."""
    return Track(
        size=size,
        windows=size,
        taps=1,
        stride=1,
        before=0,
        dilation=1,
        source_step=source_step,
        target_step=target_step,
        weight_step=0,
    )


def _apart(slide: Slide) -> Slide:
    """Give a lone window a stride at which no cell meets a tap that it doesn't use."""
    return slide if slide.windows > 1 else slide._replace(stride=(slide.kernel - 1) * slide.dilation + 1)


def checked_groups(shape: Shape, groups: Any, is_transposed: bool) -> int:
    groups = integer("groups", groups, 1)
    if shape[0] % groups:
        side = "input" if is_transposed else "output"
        raise ValueError(f"groups={groups} must divide the weight's {shape[0]} {side} channels")
    if 0 in shape[2:]:
        raise ValueError(f"weight's kernel must be at least 1 along each axis, got shape {shape}")
    return int(groups)


class Convolution(NamedTuple):
    x: Unflattened
    y: Unflattened
    weight: Unflattened  # its outputs stand as the batch
    slides: tuple[Slide, Slide, Slide]
    groups: int

    @classmethod
    def of(
        cls, axes: int, x_shape: Shape, weight_shape: Shape, options: Options, is_transposed: bool = False
    ) -> "Convolution":
        """Check a call's arguments, and return its convolution.

        For a transposed layer that is the one whose `y` is the layer's input, and whose `x` is its result.
        """
        given = tensor_of(x_shape, options.input_shape, axes, options.channels_last, is_per_channel=False)
        full = filter_shape(axes, weight_shape, options.weight_shape, is_transposed)
        groups = checked_groups(full, options.groups, is_transposed)
        sizes = (full[2:], options.stride, options.padding, options.dilation)
        inputs, outputs = (full[0], full[1] * groups) if is_transposed else (full[1] * groups, full[0])
        if inputs != given.channels:
            other = given.shape[len(given.batch) if given.channels_last else -1]
            hint = f"; for the other layout, pass channels_last={not given.channels_last}" * (other == inputs)
            raise ValueError(
                f"a weight of shape {full} with groups={groups} needs x to have {inputs} channels, "
                f"got {given.channels} in shape {given.shape}{hint}"
            )
        if is_transposed:
            spreading = transposed_steppings(axes, *sizes, options.output_padding)
            slides = [step.under(size, extra) for (step, extra), size in zip(spreading, given.spatial, strict=True)]
            x = given.resized([slide.size for slide in slides], outputs)
            y = given
        else:
            along = steppings(axes, *sizes, allow_causal=axes == 1)
            slides = [step.over(size, allow_only_padding=True) for step, size in zip(along, given.spatial, strict=True)]
            x = given
            y = given.resized([slide.windows for slide in slides], outputs)
        x.require_addressable()
        y.require_addressable()
        weight = Unflattened(full, axes, False, 1 if len(weight_shape) == 2 else None)
        return cls(x, y, weight, in_three_axes(slides), groups)

    @classmethod
    def of_matrices(cls, x_shape: Shape, outputs: int) -> "Convolution":
        """Return a linear layer on `(rows, inputs)`, or with each row as a sample, on `(rows, 1, inputs)`."""
        return cls.of(1, x_shape, (outputs, x_shape[-1], 1), Options(channels_last=True))

    @property
    def is_empty(self) -> bool:
        return 0 in self.x.shape or 0 in self.y.shape

    def _steps(self, x: Shape, y: Shape, weight: Shape) -> tuple[Steps, Steps, Steps]:
        return Steps.of(self.x, x), Steps.of(self.y, y), Steps.of(self.weight, weight)

    def _batch(self, source: Steps, target: Steps) -> Track:
        images = math.prod(self.x.batch)
        return _plain_track(images, source.batch, target.batch)

    def forward(self, x_steps: Shape, y_steps: Shape, weight_steps: Shape) -> Gather:
        """Return the gather from `x` to `y`, given the three arrays' steps."""
        x, y, weight = self._steps(x_steps, y_steps, weight_steps)
        outputs = self.weight.shape[0] // self.groups
        inputs = self.weight.shape[1]
        depth, height, width = (
            Track(*slide, source, target, tap)
            for slide, source, target, tap in zip(self.slides, x.spatial, y.spatial, weight.spatial, strict=True)
        )
        channels = Channels(
            groups=self.groups,
            inputs=inputs,
            outputs=outputs,
            source_step=x.channel,
            target_step=y.channel,
            group_step=outputs * weight.batch,
            input_step=weight.channel,
            output_step=weight.batch,
        )
        return Gather(self._batch(x, y), depth, height, width, channels, target_start=0, weight_start=0)

    def backward(self, x_steps: Shape, y_steps: Shape, weight_steps: Shape, strides: Shape = ()) -> list[Gather]:
        """Return the gathers from `y` to `x`, one for each phase of the stride.

        Cells that no tap reaches, and taps that reach no cell, are in none of them.
        Given the layer's own `strides`, a phase has the same taps at any size.
        """
        slides = [*map(_apart, self.slides)]
        for axis, stride in enumerate(strides, 3 - len(strides)):
            slides[axis] = slides[axis]._replace(stride=stride)
        x, y, weight = self._steps(x_steps, y_steps, weight_steps)
        outputs = self.weight.shape[0] // self.groups
        inputs = self.weight.shape[1]
        channels = Channels(
            groups=self.groups,
            inputs=outputs,
            outputs=inputs,
            source_step=y.channel,
            target_step=x.channel,
            group_step=outputs * weight.batch,
            input_step=weight.batch,
            output_step=weight.channel,
        )
        by_axis = [_phases(*axis) for axis in zip(slides, y.spatial, x.spatial, weight.spatial, strict=True)]
        gathers = []
        for phases in itertools.product(*by_axis):
            (depth, height, width), cells, taps = zip(*phases, strict=True)
            gathers.append(Gather(self._batch(y, x), depth, height, width, channels, sum(cells), sum(taps)))
        return gathers

    @property
    def has_wide_patches(self) -> bool:
        """Whether windows along the width are whole and disjoint, with far more taps than there are channels."""
        size, windows, kernel, stride, before, dilation = self.slides[-1]
        extent = (kernel - 1) * dilation + 1
        are_patches = before == 0 and (windows == 1 or stride >= extent) and (windows - 1) * stride + extent <= size
        return are_patches and self.groups == 1 and kernel > 2 * self.x.channels

    def backward_by_patches(self, x_steps: Shape, y_steps: Shape, weight_steps: Shape) -> list[Gather]:
        """Return fewer gathers than `backward`: the width's taps are the outputs, and each channel has its own."""
        x, y, weight = self._steps(x_steps, y_steps, weight_steps)
        slide = self.slides[-1]
        cell_step = x.spatial[-1]
        window_step = cell_step * slide.stride * (slide.windows > 1)
        width = _plain_track(slide.windows, y.spatial[-1], window_step)
        channels = Channels(
            groups=1,
            inputs=self.weight.shape[0],
            outputs=slide.kernel,
            source_step=y.channel,
            target_step=cell_step * slide.dilation,
            group_step=0,
            input_step=weight.batch,
            output_step=weight.spatial[-1],
        )
        by_axis = [
            _phases(*axis)
            for axis in zip(map(_apart, self.slides[:2]), y.spatial, x.spatial, weight.spatial, strict=False)
        ]
        gathers = []
        for phases in itertools.product(*by_axis):
            for channel in range(self.x.channels):
                (depth, height), cells, taps = zip(*phases, strict=True)
                starts = sum(cells, channel * x.channel), sum(taps, channel * weight.channel)
                gathers.append(Gather(self._batch(y, x), depth, height, width, channels, *starts))
        return gathers


def matrix_gather(
    rows: int, inputs: int, outputs: int, *, source_steps: Shape, target_steps: Shape, weight_steps: Shape
) -> Gather:
    """Return the gather of a (rows, inputs) source by an (inputs, outputs) weight, given each matrix's two steps."""
    single = _plain_track(1, 0, 0)
    channels = Channels(
        groups=1,
        inputs=inputs,
        outputs=outputs,
        source_step=source_steps[1],
        target_step=target_steps[1],
        group_step=0,
        input_step=weight_steps[0],
        output_step=weight_steps[1],
    )
    width = _plain_track(rows, source_steps[0], target_steps[0])
    return Gather(single, single, single, width, channels, target_start=0, weight_start=0)


def one_window(shape: Shape, groups: int, weight_steps: Shape) -> Gather:
    """Return a gather of one window, which serves only to describe how a weight lies."""
    x_shape = (shape[1] * groups, *shape[2:])
    options = Options(groups=groups)
    steps = c_steps(x_shape)
    return Convolution.of(len(shape) - 2, x_shape, shape, options).forward(steps, steps, weight_steps)


def tracks_of(gather: Gather) -> tuple[Track, ...]:
    return gather.batch, gather.depth, gather.height, gather.width


def with_tracks(gather: Gather, tracks: Sequence[Track]) -> Gather:
    batch, depth, height, width = tracks
    return gather._replace(batch=batch, depth=depth, height=height, width=width)


def windows_of(gather: Gather) -> int:
    return math.prod([track.windows for track in tracks_of(gather)])
