"""What the tools and adapters know of the pools."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..._planning.spec import Arguments, Extra, Gradient, Op, OpSpec, Samples, Trial, declare
from ..._planning.splits import Windows
from ..._storage.operands import FLOAT32, DType
from ..._storage.sparse import Shape
from ..sampling import Dice, both_directions, generated
from . import avg_ops, max_ops
from .geometry import PoolOptions

_DEFAULTS = {
    "stride": None,
    "padding": 0,
    "dilation": 1,
    "ceil_mode": False,
    "channels_last": False,
    "input_shape": None,
}
_TYPICAL = {1: ((32, 64, 1024), "N,C,L"), 2: ((16, 32, 56, 56), "N,C,H,W"), 3: ((8, 8, 32, 32, 32), "N,C,D,H,W")}


def _shape(axes: int, arguments: Arguments) -> Shape:
    options = {name: arguments.get(name, default) for name, default in _DEFAULTS.items()}
    return PoolOptions(axes, arguments["kernel_size"], **options).result_shape(tuple(arguments["x"].shape))


def _arguments(axes: int, x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    return {"x": x, "kernel_size": 2, "input_shape": shape or (x.shape if x.ndim == axes == 2 else None)}


def _trials(axes: int, spec: OpSpec, dice: Dice) -> Iterator[Trial]:
    cells = dice.size(2e4, 8e6)
    side = max(round(min(dice.spread(100, 1e4) if dice.chance(0.85) else 1e6, cells) ** (1 / axes)), 8)
    kernel, stride = dice.pick((2, 2), (2, 2), (2, 2), (3, 2), (3, 2), (3, 1), (6, 5), *[(16, 16)] * (axes == 1))
    planes, overlap = -(-cells // side**axes), math.ceil(kernel / stride) ** axes
    channels_last = dice.chance(0.3)
    channels = min(planes, dice.pick(3, 16, 64) if channels_last else 8)
    shape = (-(-planes // channels), *([*[side] * axes, channels] if channels_last else [channels, *[side] * axes]))
    arguments = generated(spec, shape, dice.density(cells * overlap * 2), FLOAT32, dice.chance(0.25))
    arguments |= {"kernel_size": kernel, "stride": stride, "padding": int(kernel == 3), "channels_last": channels_last}
    yield from both_directions(spec, arguments, dice)
    if spec.extra is not None and dice.chance(0.15):
        yield spec.forward, arguments | {"return_indices": True}


def _per_sample(shape: Shape) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


def _declare(axes: int, forward: Op, backward: Op, **fields: Any) -> None:
    samples = Samples(*_TYPICAL[axes], _per_sample, partial(_arguments, axes), partial(_trials, axes), True)
    fields |= {"shape": partial(_shape, axes), "samples": samples, "split": Windows(axes)}
    declare(forward=forward, backward=backward, arrays=("x",), **fields)


# Searching the windows again costs no more than finding indices would, and saves storing and checking them.
_INDICES = Extra("return_indices", "indices", np.dtype(np.int64), tuple, is_kept=False)
_declare_max = partial(_declare, gradients=(Gradient("x"),), extra=_INDICES, keeps_integers=True)
_declare_max(1, max_ops.max_pool1d, max_ops.max_pool1d_backward)
_declare_max(2, max_ops.max_pool2d, max_ops.max_pool2d_backward)
_declare_max(3, max_ops.max_pool3d, max_ops.max_pool3d_backward)

_declare_average = partial(_declare, gradients=(Gradient("x", reads=()),))
_declare_average(1, avg_ops.avg_pool1d, avg_ops.avg_pool1d_backward)
_declare_average(2, avg_ops.avg_pool2d, avg_ops.avg_pool2d_backward)
_declare_average(3, avg_ops.avg_pool3d, avg_ops.avg_pool3d_backward)
