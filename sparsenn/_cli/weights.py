"""`sparsenn bench --role weight`: calls around the user's weight, on a random input with no zeros."""

import math
from dataclasses import replace
from typing import Any

import scipy.sparse

from .._ops.sampling import normal
from .._planning.spec import Arguments, OpSpec
from .._planning.splits import Windows
from .._storage.operands import DType
from .._storage.sparse import Shape


def is_product(spec: OpSpec) -> bool:
    """Of the ops with a weight, only `linear` and the convolutions can be asked for its gradient alone."""
    return any(gradient.of == "weight" and gradient.switch == "need_dweight" for gradient in spec.gradients)


def per_output(shape: Shape) -> tuple[int, int]:
    """A weight as a matrix."""
    return shape[0], math.prod(shape[1:])


def _linear_layer(spec: OpSpec, weight: Shape, shape: Shape | None) -> tuple[Shape, Arguments]:
    if len(weight) != 2:
        raise ValueError(f"{spec.name}: a weight must be (out, in), got shape {weight}")
    if shape and shape[1:] != weight[::-1]:
        raise ValueError(f"{spec.name}: for a weight of shape {weight}, --shape must be N,{weight[1]},{weight[0]}")
    return ((shape or spec.samples.shape)[0], weight[1]), {}


def _convolution(spec: OpSpec, axes: int, weight: Shape, shape: Shape | None) -> tuple[Shape, Arguments]:
    """Only `shape` can tell the groups, or the kernel of a flattened weight, which is taken to be square."""
    if len(weight) == 2 and shape:
        side = round((weight[1] / shape[1]) ** (1 / axes))
        if shape[1] * side**axes == weight[1]:
            weight = (weight[0], shape[1], *[side] * axes)
    if len(weight) != axes + 2:
        raise ValueError(
            f"{spec.name}: a weight must have {axes + 2} axes, or be flattened and fit the channels in "
            f"--shape {spec.samples.axes}; got shape {weight}"
        )
    outputs, inputs, *kernel = weight
    images, channels, *spatial = shape or (spec.samples.shape[0], inputs, *spec.samples.shape[2:])
    groups, remainder = divmod(channels, inputs)
    if remainder or outputs % groups:
        raise ValueError(f"{spec.name}: the {channels} channels of --shape don't fit a weight of shape {weight}")
    padding = tuple(taps // 2 for taps in kernel)
    return (images, channels, *spatial), {"padding": padding, "groups": groups, "weight_shape": weight}


def around_weight(spec: OpSpec, weight_shape: Shape, shape: Shape | None) -> OpSpec:
    """The op, with samples that take their array as the weight. `shape` is that of --shape."""
    if isinstance(spec.split, Windows):
        x_shape, options = _convolution(spec, spec.split.axes, weight_shape, shape)
    else:
        x_shape, options = _linear_layer(spec, weight_shape, shape)
    matrix_shape = per_output(weight_shape)

    def arguments(weight: Any, _: Shape | None, dtype: DType) -> Arguments:
        if scipy.sparse.issparse(weight):
            weight = weight.reshape(matrix_shape).tocsr()
        return {"x": normal(x_shape, dtype), "weight": weight, **options}

    return replace(spec, samples=spec.samples._replace(matrix_shape=lambda _: matrix_shape, arguments=arguments))
