"""What the tools and adapters know of the pools."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..._planning.spec import Arguments, Extra, Gradient, Op, OpSpec, Samples, Trial, declare
from ..._storage.operands import FLOAT32, DType
from ..._storage.sparse import Shape
from ..sampling import Dice, both_directions, generated
from . import max_pool1d, max_pool1d_backward, max_pool2d, max_pool2d_backward, max_pool3d, max_pool3d_backward
from .geometry import Window


def _shape(axes: int, arguments: Arguments) -> Shape:
    window = Window(axes, *[arguments[name] for name in Window._fields[1:]])
    return window.over(tuple(map(int, arguments["x"].shape))).result_shape


def _arguments(axes: int, x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    return {"x": x, "kernel_size": 2, "input_shape": shape or (x.shape if x.ndim == axes == 2 else None)}


def _trials(axes: int, spec: OpSpec, dice: Dice) -> Iterator[Trial]:
    cells = dice.size(2e4, 8e6)
    side = max(round(min(dice.spread(100, 1e4) if dice.chance(0.85) else 1e6, cells) ** (1 / axes)), 8)
    kernel, stride = dice.pick((2, 2), (2, 2), (2, 2), (3, 2), (3, 2), (3, 1), (6, 5), *[(16, 16)] * (axes == 1))
    planes, overlap = -(-cells // side**axes), math.ceil(kernel / stride) ** axes
    shape = (-(-planes // 8), min(planes, 8), *[side] * axes)
    arguments = generated(spec, shape, dice.density(cells * overlap * 2), FLOAT32, dice.chance(0.25))
    arguments |= {"kernel_size": kernel, "stride": stride, "padding": int(kernel == 3)}
    yield from both_directions(spec, arguments, dice)
    if dice.chance(0.15):
        yield spec.forward, arguments | {"return_indices": True}


def _per_sample(shape: Shape) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


def _declare(axes: int, forward: Op, backward: Op, shape: Shape, names: str) -> None:
    declare(
        forward=forward,
        backward=backward,
        arrays=("x",),
        gradients=(Gradient("x"),),
        shape=partial(_shape, axes),
        samples=Samples(shape, names, _per_sample, partial(_arguments, axes), partial(_trials, axes), True),
        # Searching the windows again costs no more than finding indices would, and saves storing and checking them.
        extra=Extra("return_indices", "indices", np.dtype(np.int64), tuple, is_kept=False),
        keeps_integers=True,
    )


_declare(1, max_pool1d, max_pool1d_backward, (32, 64, 1024), "N,C,L")
_declare(2, max_pool2d, max_pool2d_backward, (16, 32, 56, 56), "N,C,H,W")
_declare(3, max_pool3d, max_pool3d_backward, (8, 8, 32, 32, 32), "N,C,D,H,W")
