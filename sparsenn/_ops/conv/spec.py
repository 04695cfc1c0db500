"""What the tools and adapters know of the convolutions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..._arguments import integer
from ..._planning.spec import LAYER_GRADIENTS, Arguments, Op, OpSpec, Samples, Trial, declare
from ..._planning.splits import Windows
from ..._storage.operands import FLOAT32, DType
from ..._storage.sparse import Shape
from ..sampling import Dice, normal, per_sample, random_csr
from ..windows import steppings, tensor_of, transposed_steppings
from . import ops, transposed
from .geometry import filter_shape

_MOST_TRIAL_PRODUCTS = 4e8


def _shape(axes: int, is_transposed: bool, arguments: Arguments) -> Shape:
    given: Arguments = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0, "groups": 1} | arguments
    layout = (given.get("input_shape"), axes, given.get("channels_last", False))
    x = tensor_of(tuple(given["x"].shape), *layout, is_per_channel=False)
    first, second, *kernel = filter_shape(axes, tuple(given["weight"].shape), given.get("weight_shape"), is_transposed)
    options = given["stride"], given["padding"], given["dilation"]
    if is_transposed:
        spreading = transposed_steppings(axes, kernel, *options, given["output_padding"])
        sizes = [step.spread(size, extra) for (step, extra), size in zip(spreading, x.spatial, strict=True)]
        return x.resized(sizes, second * integer("groups", given["groups"], 1)).array_shape
    along = zip(steppings(axes, 1, *options, allow_causal=axes == 1), kernel, x.spatial, strict=True)
    return x.resized([step._replace(kernel=taps).windows(size) for step, taps, size in along], first).array_shape


def _arguments(axes: int, is_transposed: bool, x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    """Return a sample's arguments, with as many outputs as inputs but at least 32.

    The kernel is a padded one of 3, or if it is transposed one of 2 that doubles the size.
    A matrix is by default one channel of one image.
    """
    tensor = shape or (
        (1, 1, *x.shape) if x.ndim == axes == 2 else (x.shape[0], 1, x.shape[1]) if x.ndim == 2 else x.shape
    )
    channels = tensor[-axes - 1] if len(tensor) > axes else 1
    if tensor == (1, 1, *x.shape):
        x = x.reshape((1, -1))
    if is_transposed:
        return {
            "x": x,
            "weight": normal((channels, max(channels, 32), *[2] * axes), dtype),
            "stride": 2,
            "input_shape": tensor,
        }
    weight = normal((max(channels, 32), channels, *[3] * axes), dtype)
    return {"x": x, "weight": weight, "padding": 1, "input_shape": tensor}


def _trials(axes: int, is_transposed: bool, spec: OpSpec, dice: Dice) -> Iterator[Trial]:
    """Yield calibration's trials. A transposed convolution has no rates or kernels of its own."""
    for _ in range(0 if is_transposed else 3 if axes == 2 else 1):
        yield from _layer_trials(axes, spec, dice)


def _layer_trials(axes: int, spec: OpSpec, dice: Dice) -> Iterator[Trial]:
    inputs, outputs = (
        dice.pick(*choices) for choices in [(1, 3, 16, 24, 32, 64, 64, 128, 256), (8, 20, 32, 64, 64, 128, 256)]
    )
    kernel = dice.pick(1, 3, 3, 3, 5 if axes < 3 else 2)
    stride = dice.pick(1, 1, 1, 2)
    groups = 1
    if dice.chance(0.1):
        inputs = groups = outputs
    windows = dice.size(2e6, _MOST_TRIAL_PRODUCTS) / (inputs / groups * outputs * kernel**axes)
    cells = min(max(windows * stride**axes, 5**axes), 1e6 / max(inputs, outputs))
    side = max(round(min(dice.spread(49, 3000), cells) ** (1 / axes)), 2)
    images = max(int(cells / side**axes), 1)
    channels_last = dice.chance(0.6)
    shape = (images, *[side] * axes, inputs) if channels_last else (images, inputs, *[side] * axes)
    weight_shape = (outputs, inputs // groups, *[kernel] * axes)
    options = {"stride": stride, "padding": kernel // 2, "groups": groups, "channels_last": channels_last}
    options |= {"input_shape": shape, "weight_shape": weight_shape}

    def make(shape: Shape, storage: str) -> Any:
        if storage == "full":
            return normal(per_sample(shape), FLOAT32)
        x = random_csr(
            *per_sample(shape), dice.spread(0.03, 1) if storage == "zeros" else dice.spread(1e-3, 0.3), FLOAT32
        )
        return x if storage == "csr" else x.toarray()

    kinds = dice.pick(*[("zeros", "full")] * 4, ("csr", "full"), ("full", "csr"), ("full", "pruned"))
    arguments = {"x": make(shape, kinds[0]), "weight": make(weight_shape, kinds[1]), **options}
    if kinds[1] == "full" and dice.chance(0.3):
        filters = np.moveaxis(np.moveaxis(arguments["weight"].reshape(weight_shape), 1, -1).copy(), -1, 1)
        arguments["weight"] = filters
    yield spec.forward, arguments
    # One product at a time, so that each time belongs to one route.
    dy = make(spec.shape(arguments), dice.pick("full", "zeros", "zeros", "zeros", "csr"))
    yield spec.backward, arguments | {"dy": dy, dice.pick("need_dx", "need_dx", "need_dweight"): False}


def _declare(axes: int, forward: Op, backward: Op, shape: Shape, is_transposed: bool = False) -> None:
    names = "N,C," + ["L", "H,W", "D,H,W"][axes - 1]
    kind = (axes, is_transposed)
    declare(
        forward=forward,
        backward=backward,
        arrays=("x", "weight", "bias"),
        gradients=LAYER_GRADIENTS,
        shape=partial(_shape, *kind),
        samples=Samples(shape, names, per_sample, partial(_arguments, *kind), partial(_trials, *kind)),
        split=Windows(axes, shared=("weight", "bias")),
    )


_declare(1, ops.conv1d, ops.conv1d_backward, (8, 64, 1024))
_declare(2, ops.conv2d, ops.conv2d_backward, (4, 128, 28, 28))
_declare(3, ops.conv3d, ops.conv3d_backward, (2, 32, 12, 12, 12))
_declare(1, transposed.conv_transpose1d, transposed.conv_transpose1d_backward, (8, 64, 512), is_transposed=True)
_declare(2, transposed.conv_transpose2d, transposed.conv_transpose2d_backward, (4, 128, 14, 14), is_transposed=True)
_declare(3, transposed.conv_transpose3d, transposed.conv_transpose3d_backward, (2, 32, 8, 8, 8), is_transposed=True)
