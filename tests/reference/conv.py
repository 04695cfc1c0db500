"""Convolution, one tap at a time."""

import math

import numpy as np


def _pads(padding, size, extent, stride):
    if padding == "causal":
        return extent - 1, 0
    if padding == "same":
        total = max((math.ceil(size / stride) - 1) * stride + extent - size, 0)
        return total // 2, total - total // 2
    return (0, 0) if padding == "valid" else (padding, padding) if isinstance(padding, int) else padding


class _Layer:
    """`padded` is (N, groups, in, *spatial), and `filters` (groups, out, in, *kernel)."""

    def __init__(
        self,
        axes,
        x,
        weight,
        stride=1,
        padding=0,
        dilation=1,
        groups=1,
        channels_last=False,
        input_shape=None,
        weight_shape=None,
    ):
        self.axes, self.channels_last, self.x = axes, channels_last, x
        self.shape, filters = input_shape or x.shape, weight.reshape(weight_shape or weight.shape)
        self.stride, padding, self.dilation = (
            (value,) * axes if isinstance(value, int | str) else value for value in (stride, padding, dilation)
        )
        tensor = self.grouped(x, self.shape, groups)
        extents = [(taps - 1) * gap + 1 for taps, gap in zip(filters.shape[2:], self.dilation, strict=True)]
        self.pads = [_pads(*axis) for axis in zip(padding, tensor.shape[3:], extents, self.stride, strict=True)]
        self.padded = np.pad(tensor, [(0, 0)] * 3 + self.pads)
        self.windows = [
            (size - extent) // step + 1
            for size, extent, step in zip(self.padded.shape[3:], extents, self.stride, strict=True)
        ]
        self.filters = filters.reshape(groups, len(filters) // groups, *filters.shape[1:])
        sample = (*self.windows, len(filters)) if channels_last else (len(filters), *self.windows)
        self.y_shape = (*self.shape[: -axes - 1], *sample)

    def grouped(self, array, shape, groups):
        tensor = array.reshape(shape if len(shape) == self.axes + 2 else (1, *shape))
        tensor = np.moveaxis(tensor, -1, 1) if self.channels_last else tensor
        return tensor.reshape(len(tensor), groups, tensor.shape[1] // groups, *tensor.shape[2:])

    def ungrouped(self, tensor, shape):
        tensor = tensor.reshape(len(tensor), tensor.shape[1] * tensor.shape[2], *tensor.shape[3:])
        tensor = (np.moveaxis(tensor, 1, -1) if self.channels_last else tensor).reshape(shape)
        if self.x.shape == self.shape:
            return tensor
        is_by_sample = len(self.x) == math.prod(self.shape[: -self.axes - 1]) and self.x.shape[1] == math.prod(
            self.shape[-self.axes - 1 :]
        )
        split = len(shape) - (self.axes + 1 if is_by_sample else 1)
        return tensor.reshape(math.prod(shape[:split]), math.prod(shape[split:]))

    def taps(self):
        for tap in np.ndindex(self.filters.shape[3:]):
            along = zip(tap, self.dilation, self.windows, self.stride, strict=True)
            yield (
                (..., *tap),
                (..., *[slice(t * gap, t * gap + (count - 1) * step + 1, step) for t, gap, count, step in along]),
            )

    def flat(self, tensor):
        return tensor.reshape(*tensor.shape[:3], math.prod(self.windows))


def conv(axes, x, weight, bias=0.0, **options):
    layer = _Layer(axes, x, weight, **options)
    y = sum(layer.filters[tap] @ layer.flat(layer.padded[cells]) for tap, cells in layer.taps())
    y = y + np.broadcast_to(bias, len(weight)).reshape(*layer.filters.shape[:2], 1)
    return layer.ungrouped(y.reshape(*y.shape[:3], *layer.windows), layer.y_shape)


def conv_backward(axes, dy, x, weight, bias=0.0, **options):
    layer = _Layer(axes, x, weight, **options)
    dy = layer.flat(layer.grouped(dy, layer.y_shape, len(layer.filters)))
    dx, dweight = np.zeros(layer.padded.shape), np.zeros(layer.filters.shape)
    for tap, cells in layer.taps():
        dx[cells] += (layer.filters[tap].swapaxes(1, 2) @ dy).reshape(dx[cells].shape)
        dweight[tap] = (dy @ layer.flat(layer.padded[cells]).swapaxes(2, 3)).sum(axis=0)
    dx = dx[
        (..., *[slice(before, size - after) for (before, after), size in zip(layer.pads, dx.shape[3:], strict=True)])
    ]
    return layer.ungrouped(dx, layer.shape), dweight.reshape(weight.shape), dy.sum(axis=(0, 3)).ravel()


def _transposed(axes, x, weight, output_padding=0, **options):
    """The convolution that a transposed one is the `dx` of: its options, and zeros of its input's shape.

    It may have more windows than `x` has cells, so `x` also comes with zeros after it, and the slices that undo that.
    """
    given = options.pop("input_shape", None) or x.shape
    filters, channels_last = (
        weight.reshape(options.pop("weight_shape", None) or weight.shape),
        options.get("channels_last"),
    )
    stride, padding, dilation, extra = (
        (value,) * axes if isinstance(value, int) else value
        for value in (options.get("stride", 1), options.get("padding", 0), options.get("dilation", 1), output_padding)
    )
    spatial = range(len(given) - axes - bool(channels_last), len(given) - bool(channels_last))
    shape, more = list(given), [(0, 0)] * len(given)
    shape[-1 if channels_last else -axes - 1] = filters.shape[1] * options.get("groups", 1)
    for at, axis in enumerate(spatial):
        extent = (filters.shape[2 + at] - 1) * dilation[at] + 1
        shape[axis] = (given[axis] - 1) * stride[at] + extent + extra[at] - sum(_pads(padding[at], 0, 0, 0))
        more[axis] = (0, extra[at] // stride[at])
    return np.zeros(shape), np.pad(x.reshape(given), more), tuple(map(slice, given)), filters, options


def conv_transpose(axes, x, weight, bias=0.0, **options):
    zeros, padded, _, filters, plain = _transposed(axes, x, weight, **options)
    y = conv_backward(axes, padded, zeros, filters, **plain)[0]
    y = y + np.reshape(bias, (-1, *[1] * axes * (not options.get("channels_last"))))
    if x.shape == (given := options.get("input_shape") or x.shape):
        return y
    return y.reshape(-1, math.prod(y.shape[-axes - 1 :]) if len(x) == math.prod(given[: -axes - 1]) else y.shape[-1])


def conv_transpose_backward(axes, dy, x, weight, bias=0.0, **options):
    zeros, padded, real, filters, plain = _transposed(axes, x, weight, **options)
    dy = dy.reshape(zeros.shape)
    dx, dweight = conv(axes, dy, filters, **plain)[real], conv_backward(axes, padded, dy, filters, **plain)[1]
    by_channel = np.moveaxis(dy, -1 if options.get("channels_last") else -axes - 1, 0)
    return dx.reshape(x.shape), dweight.reshape(weight.shape), by_channel.reshape(len(by_channel), -1).sum(axis=1)
