"""The checks and the routes of batch normalisation. Everything that has a value for each channel is float64."""

import math
from typing import Any

import numpy as np

from sparsenn_kernels import batch_norm as kernels
from sparsenn_kernels.drivers.channels import Planes

from ..._planning.costs import Model, add_work
from ..._planning.dispatch import Choice, Request, Route, Run
from ..._storage.convert import dense_or_full, to_dense
from ..._storage.forms import Form
from ..._storage.operands import FLOAT64, DType, float_type, require_shape
from ..._storage.result import Result
from ..._storage.sparse import Array, Operand, Shape
from ..drivers.channels import map_bytes, mapping, planes_of, summing, sums_bytes
from ..drivers.routes import Prepare, densifying_work, scaled
from ..windows import Unflattened, is_sequence, tensor_of

_MODEL = Model("batch_norm/dense", overhead=4e-5, cells=1.2e-10)  # a cell is one read or written


def batch_of(shape: Shape, channels_last: Any, input_shape: Any) -> Unflattened:
    rank = len(input_shape) if is_sequence(input_shape) else len(shape)
    if rank < 2:
        name, got = ("input_shape", input_shape) if is_sequence(input_shape) else ("x", shape)
        raise ValueError(f"{name} must have the shape of a batch, (N, C, ...) or (N, ..., C), got {got}")
    return tensor_of(shape, input_shape, rank - 2, channels_last, is_per_channel=False)


def require_several_values(tensor: Unflattened) -> None:
    if math.prod(tensor.batch + tensor.spatial) == 1:
        raise ValueError(
            f"training needs more than one value for each channel, got x of shape {tensor.shape}; "
            "use a larger batch, or training=False"
        )


def _checked(x: Form, training: bool, layout: tuple[Any, Any], **vectors: Form | None) -> Planes:
    tensor = batch_of(x.shape, *layout)
    missing = [name for name in ("running_mean", "running_var") if vectors[name] is None]
    if len(missing) == 1 or (missing and not training):
        raise TypeError(
            f"{missing[0]} must be an array, got None; only in training may running_mean and running_var both be None"
        )
    for name, vector in vectors.items():
        if vector is not None:
            require_shape(name, vector, (tensor.channels,), f"the channels of x, of shape {tensor.shape}")
    if training:
        require_several_values(tensor)
    return planes_of(tensor.shape, len(tensor.shape) - 1 if tensor.channels_last else 1)


def _first_values(x: Array, planes: Planes) -> Array:
    return x.reshape(planes)[0, :, 0].astype(FLOAT64) if x.size else np.zeros(planes.channels)


def _statistics(centre: Array, sums: Array, count: int) -> tuple[Array, Array, Array]:
    """The mean, how far that is from the centre of the sums, and the variance."""
    offset = sums[0] / max(count, 1)
    return centre + offset, offset, np.maximum(sums[1] / max(count, 1) - offset * offset, 0)


def _split(mean: Array, dtype: DType) -> tuple[Array, Array]:
    """What a kernel can subtract, and the rest. Far from zero, that rest matters."""
    centre = mean.astype(dtype).astype(FLOAT64)
    return centre, np.where(np.isfinite(centre), mean - centre, 0)


def _route(prepare: Prepare, planes: Planes, inputs: list[Form], result: Result, passes: int) -> Route:
    dtype = result.compute
    own = {"overhead": 1, "cells": scaled(dtype, passes * result.size)}
    nbytes = result.buffered_nbytes + sum([x.dense_copy_bytes(dtype) + x.csr_copy_bytes(dtype) for x in inputs])
    work = add_work(own, *[densifying_work(x, dtype) for x in inputs])
    return Route("dense", _MODEL, work, nbytes + sums_bytes(planes, 4) + map_bytes(planes, 5), prepare)


def forward(
    request: Request,
    x: Form,
    mean: Form | None,
    variance: Form | None,
    weight: Form | None,
    bias: Form | None,
    training: bool,
    *layout: Any,
) -> Choice:
    planes = _checked(x, training, layout, running_mean=mean, running_var=variance, weight=weight, bias=bias)
    result = request.result(x.shape, float_type(x, weight, bias), [x, weight, bias])
    dtype, channels, count = result.compute, planes.channels, planes.outer * planes.inner

    def prepare(seconds: float) -> Run:
        moments = summing(kernels.MOMENTS, planes, 2, seconds / 3)
        normalize = mapping(kernels.FORWARD, planes, dtype, seconds)

        @np.errstate(all="ignore")
        def run(
            out: Array | None,
            x: Operand,
            running_mean: Any,
            running_var: Any,
            weight: Any,
            bias: Any,
            momentum: float,
            eps: float,
        ) -> Any:
            cells = to_dense(x, dtype)
            if training:
                mean, _, variance = _statistics(first := _first_values(cells, planes), moments((cells,), first), count)
            else:
                mean, variance = to_dense(running_mean, FLOAT64), to_dense(running_var, FLOAT64)
            scale, (centre, rest) = (
                dense_or_full(weight, channels, 1, FLOAT64) / np.sqrt(variance + eps),
                _split(mean, dtype),
            )
            shift = dense_or_full(bias, channels, 0, FLOAT64) - rest * scale
            normalize(buffer := result.buffer(out), (cells,), (centre, scale, shift))
            y = result.from_buffer(buffer, out)
            if training and running_mean is not None:  # last, when nothing more can fail
                news = ((running_mean, mean), (running_var, variance * count / (count - 1)))
                running_mean[:], running_var[:] = [
                    (1 - momentum) * old.astype(FLOAT64) + momentum * new for old, new in news
                ]
            return y

        return run

    return request.produce(result, _route(prepare, planes, [x], result, 2 + training))


def backward(
    request: Request,
    dy: Form,
    x: Form,
    mean: Form | None,
    variance: Form | None,
    weight: Form | None,
    training: bool,
    *layout: Any,
) -> Choice:
    planes = _checked(x, training, layout, running_mean=mean, running_var=variance, weight=weight)
    require_shape("dy", dy, x.shape, "x")
    result = Result.of(x.shape, float_type(dy, x, weight))
    dtype, channels, count = result.compute, planes.channels, planes.outer * planes.inner

    def prepare(seconds: float) -> Run:
        moments = summing(kernels.MOMENTS_WITH_DY, planes, 4, seconds / 2)
        write = mapping(kernels.BACKWARD if training else kernels.FORWARD, planes, dtype, seconds / 2)

        @np.errstate(all="ignore")
        def run(
            out: None, dy: Operand, x: Operand, running_mean: Any, running_var: Any, weight: Any, eps: float
        ) -> Any:
            upstream, cells = to_dense(dy, dtype), to_dense(x, dtype)
            origin = _first_values(cells, planes) if training else to_dense(running_mean, FLOAT64)
            sums = moments((cells, upstream), origin)
            mean, offset, variance = _statistics(origin, sums, count)
            inverse, dbias = 1 / np.sqrt((variance if training else to_dense(running_var, FLOAT64)) + eps), sums[2]
            dweight = (sums[3] - offset * dbias if training else sums[3]) * inverse
            scale, dx = dense_or_full(weight, channels, 1, FLOAT64) * inverse, result.buffer(None)
            if training:
                (centre, rest), pull = _split(mean, dtype), -dweight / count
                write(dx, (cells, upstream), (centre, inverse, pull, -dbias / count - rest * inverse * pull, scale))
            else:
                write(dx, (upstream,), (np.zeros(channels), scale, np.zeros(channels)))
            return result.from_buffer(dx, None), dweight.astype(result.dtype), dbias.astype(result.dtype)

        return run

    return request.choose(x.shape, _route(prepare, planes, [dy, x], result, 4 + training))
