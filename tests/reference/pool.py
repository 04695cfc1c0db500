"""Max-pool and average pool, a window at a time."""

import itertools
import math

import numpy as np


def pool_windows(size, kernel, stride, padding, dilation, ceil_mode):
    """The cells of each window along one axis."""
    before, after = padding
    extent = (kernel - 1) * dilation + 1
    count = (math.ceil if ceil_mode else math.floor)((size + before + after - extent) / stride) + 1
    if ceil_mode and (count - 1) * stride >= size + before:
        count -= 1
    starts = [window * stride - before for window in range(count)]
    return [[cell for cell in range(start, start + extent, dilation) if 0 <= cell < size] for start in starts]


class _Pool:
    """`planes` is (planes, cells), and `windows` lists each window's cells."""

    def __init__(
        self,
        axes,
        x,
        kernel_size,
        stride=None,
        padding=0,
        dilation=1,
        ceil_mode=False,
        channels_last=False,
        input_shape=None,
    ):
        kernel, stride, padding, dilation = (
            (value,) * axes if isinstance(value, int) else value
            for value in (kernel_size, stride or kernel_size, padding, dilation)
        )
        padding = [(pad, pad) if isinstance(pad, int) else pad for pad in padding]
        self._moves = (-1, -1 - axes) if channels_last else (0, 0)  # the channel axis, to and from
        tensor = np.moveaxis(x.reshape(input_shape or x.shape), *self._moves)
        self._leading, self._sizes = tensor.shape[:-axes], tensor.shape[-axes:]
        self._settings = list(zip(self._sizes, kernel, stride, padding, dilation, strict=True))
        along = [pool_windows(*axis, ceil_mode) for axis in self._settings]
        self._counts, self._shape = tuple(map(len, along)), x.shape
        self._split = input_shape and next(
            (at for at in range(1, len(input_shape)) if math.prod(input_shape[:at]) == len(x)), None
        )
        self.planes = tensor.reshape(math.prod(self._leading), math.prod(self._sizes))
        numbers = np.arange(self.planes.shape[1]).reshape(self._sizes)
        self.windows = [numbers[np.ix_(*window)].ravel() for window in itertools.product(*along)]

    def _unfolded(self, planes, sizes):
        return np.moveaxis(planes.reshape(*self._leading, *sizes), *self._moves[::-1])

    def as_result(self, planes):
        y = self._unfolded(planes, self._counts)
        return y.reshape(math.prod(y.shape[: self._split]), math.prod(y.shape[self._split :])) if self._split else y

    def as_input(self, planes):
        return self._unfolded(planes, self._sizes).reshape(self._shape)

    def by_plane(self, dy):
        shape = self._unfolded(np.empty((len(self.planes), len(self.windows))), self._counts).shape
        return np.moveaxis(dy.reshape(shape), *self._moves).reshape(len(self.planes), len(self.windows))

    def winners(self):
        """argmax takes the first maximum, or the first NaN."""
        return np.stack([cells[self.planes[:, cells].argmax(axis=1)] for cells in self.windows], axis=1)

    def divisors(self, count_include_pad, divisor_override):
        if divisor_override or not count_include_pad:
            return [divisor_override or len(cells) for cells in self.windows]
        along = [
            [min(kernel, size + sum(pads) - window * stride) for window in range(count)]
            for (size, kernel, stride, pads, _), count in zip(self._settings, self._counts, strict=True)
        ]
        return [math.prod(taps) for taps in itertools.product(*along)]


def max_pool(axes, x, **options):
    pool = _Pool(axes, x, **options)
    return pool.as_result(np.take_along_axis(pool.planes, pool.winners(), axis=1))


def max_pool_indices(axes, x, **options):
    pool = _Pool(axes, x, **options)
    return pool.as_result(pool.winners())


def max_pool_backward(axes, dy, x, **options):
    pool = _Pool(axes, x, **options)
    dx = np.zeros(pool.planes.shape)
    np.add.at(dx, (np.arange(len(dx))[:, None], pool.winners()), pool.by_plane(dy))
    return pool.as_input(dx)


def avg_pool(axes, x, count_include_pad=True, divisor_override=None, **options):
    pool = _Pool(axes, x, **options)
    sums = np.stack([pool.planes[:, cells].sum(axis=1, dtype=np.float64) for cells in pool.windows], axis=1)
    return pool.as_result(sums / np.array(pool.divisors(count_include_pad, divisor_override), np.float64))


def avg_pool_backward(axes, dy, x, count_include_pad=True, divisor_override=None, **options):
    pool = _Pool(axes, x, **options)
    shares = pool.by_plane(dy) / np.array(pool.divisors(count_include_pad, divisor_override), np.float64)
    dx = np.zeros(pool.planes.shape)
    for window, cells in enumerate(pool.windows):
        dx[:, cells] += shares[:, window, None]
    return pool.as_input(dx)
