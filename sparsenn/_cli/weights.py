"""`sparsenn bench --role weight`: calls around the user's weight, on a random input with no zeros."""

from dataclasses import replace
from typing import Any

import scipy.sparse

from .._ops.sampling import normal, per_sample
from .._planning.calls import parameters_of
from .._planning.spec import LAYER_GRADIENTS, Arguments, OpSpec
from .._planning.splits import Whole, Windows
from .._storage.operands import DType
from .._storage.sparse import Shape


def is_product(spec: OpSpec) -> bool:
    """`linear`, or a convolution over a full grid."""
    return spec.gradients == LAYER_GRADIENTS and not isinstance(spec.split, Whole)


def _linear_layer(spec: OpSpec, weight: Shape, shape: Shape | None) -> tuple[Shape, Arguments]:
    if len(weight) != 2:
        raise ValueError(f"{spec.name}: a weight must be (out, in), got shape {weight}")
    if shape and shape[1:] != weight[::-1]:
        raise ValueError(f"{spec.name}: for a weight of shape {weight}, --shape must be N,{weight[1]},{weight[0]}")
    return ((shape or spec.samples.shape)[0], weight[1]), {}


def _convolution(spec: OpSpec, axes: int, weight: Shape, shape: Shape | None) -> tuple[Shape, Arguments]:
    """Only `shape` can tell the groups, or the kernel of a flattened weight, which is taken to be square."""
    is_transposed = "output_padding" in parameters_of(spec.forward)
    if len(weight) == 2 and is_transposed:
        raise ValueError(f"{spec.name}: a flattened weight doesn't tell its kernel from its outputs; save all its axes")
    if len(weight) == 2 and shape:
        side = round((weight[1] / shape[1]) ** (1 / axes))
        if shape[1] * side**axes == weight[1]:
            weight = (weight[0], shape[1], *[side] * axes)
    if len(weight) != axes + 2:
        raise ValueError(
            f"{spec.name}: a weight must have {axes + 2} axes, or be flattened and fit the channels in "
            f"--shape {spec.samples.axes}; got shape {weight}"
        )
    outputs, inputs, *kernel = (weight[1], weight[0], *weight[2:]) if is_transposed else weight
    images, channels, *spatial = shape or (spec.samples.shape[0], inputs, *spec.samples.shape[2:])
    groups, remainder = divmod(channels, inputs)
    if remainder or outputs % groups or (is_transposed and groups > 1):
        raise ValueError(f"{spec.name}: the {channels} channels of --shape don't fit a weight of shape {weight}")
    padding = tuple(taps // 2 for taps in kernel)
    return (images, channels, *spatial), {"padding": padding, "groups": groups, "weight_shape": weight}


def around_weight(spec: OpSpec, weight_shape: Shape, shape: Shape | None) -> OpSpec:
    """The op, with samples that take their array as the weight. `shape` is that of --shape."""
    if isinstance(spec.split, Windows):
        x_shape, options = _convolution(spec, spec.split.axes, weight_shape, shape)
    else:
        x_shape, options = _linear_layer(spec, weight_shape, shape)
    matrix_shape = per_sample(weight_shape)

    def arguments(weight: Any, _: Shape | None, dtype: DType) -> Arguments:
        if scipy.sparse.issparse(weight):
            weight = weight.reshape(matrix_shape).tocsr()
        return {"x": normal(x_shape, dtype), "weight": weight, **options}

    return replace(spec, samples=spec.samples._replace(matrix_shape=lambda _: matrix_shape, arguments=arguments))
