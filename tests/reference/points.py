"""Sparse convolution as the dense one, read at the output sites."""

import numpy as np

from . import conv as dense


def _on_grid(coordinates, features, spatial_shape):
    grid = np.zeros((coordinates[:, 0].max(initial=0) + 1, *spatial_shape, features.shape[1]))
    grid[tuple(coordinates.T)] = features
    return grid


class Layer:
    """It takes `neighbor_map`'s arguments, with a value for each axis."""

    def __init__(self, coordinates, kernel_size, stride, padding, dilation, *, spatial_shape, submanifold):
        if submanifold:
            padding = [size // 2 * gap for size, gap in zip(kernel_size, dilation, strict=True)]
        self.options = {"stride": stride, "padding": padding, "dilation": dilation, "channels_last": True}
        self.inputs, self.shape, self.axes = coordinates, spatial_shape, len(spatial_shape)
        reads = self._dense(np.ones((len(coordinates), 1)), np.ones((1, 1, *kernel_size)))[..., 0]
        self.outputs, self.output_shape = coordinates if submanifold else np.argwhere(reads), reads.shape[1:]

    def _dense(self, x, weight):
        return dense.conv(self.axes, _on_grid(self.inputs, x, self.shape), weight, **self.options)

    def forward(self, x, weight, bias=0.0):
        return self._dense(x, weight)[tuple(self.outputs.T)] + bias

    def backward(self, dy, x, weight, bias=0.0):
        grid = _on_grid(self.inputs, x, self.shape)
        upstream = np.zeros((len(grid), *self.output_shape, dy.shape[1]))
        upstream[tuple(self.outputs.T)] = dy
        dx, dweight, dbias = dense.conv_backward(self.axes, upstream, grid, weight, **self.options)
        return dx[tuple(self.inputs.T)], dweight, dbias


def _layer_of(neighbors):
    """Only the arguments that made the map are read."""
    return Layer(neighbors._inputs.coordinates, **neighbors._options._asdict())


def sparse_conv(x, weight, bias=0.0, *, neighbors):
    return _layer_of(neighbors).forward(x, weight, bias)


def sparse_conv_backward(dy, x, weight, bias=0.0, *, neighbors):
    return _layer_of(neighbors).backward(dy, x, weight)
