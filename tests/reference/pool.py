"""Pool."""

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


def _pool(axes, x, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False, input_shape=None):
    """(planes, cells) values, (planes, windows) winners, and the result's shape."""
    shape = input_shape or x.shape
    kernel, stride, padding, dilation = (
        (value,) * axes if isinstance(value, int) else value
        for value in (kernel_size, stride or kernel_size, padding, dilation)
    )
    padding = [(pad, pad) if isinstance(pad, int) else pad for pad in padding]
    along = [
        pool_windows(*axis, ceil_mode) for axis in zip(shape[-axes:], kernel, stride, padding, dilation, strict=True)
    ]
    planes = x.reshape(math.prod(shape[:-axes]), math.prod(shape[-axes:]))
    numbers, winners = np.arange(planes.shape[1]).reshape(shape[-axes:]), []
    for window in itertools.product(*along):
        cells = numbers[np.ix_(*window)].ravel()
        winners.append(cells[planes[:, cells].argmax(axis=1)])  # argmax takes the first maximum, or first NaN
    pooled = (*shape[:-axes], *map(len, along))
    if input_shape:
        split = next(at for at in range(1, len(shape)) if math.prod(shape[:at]) == len(x))
        pooled = (
            (len(x), math.prod(pooled[split:]))
            if split <= len(shape) - axes
            else (math.prod(pooled[:split]), math.prod(pooled[split:]))
        )
    return planes, np.stack(winners, axis=1), pooled


def max_pool(axes, x, **options):
    planes, winners, shape = _pool(axes, x, **options)
    return np.take_along_axis(planes, winners, axis=1).reshape(shape)


def max_pool_indices(axes, x, **options):
    _, winners, shape = _pool(axes, x, **options)
    return winners.reshape(shape)


def max_pool_backward(axes, dy, x, **options):
    planes, winners, _ = _pool(axes, x, **options)
    dx = np.zeros(planes.shape)
    np.add.at(dx, (np.arange(len(planes))[:, None], winners), dy.reshape(winners.shape))
    return dx.reshape(x.shape)
