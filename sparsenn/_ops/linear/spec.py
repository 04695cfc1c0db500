"""What the tools and adapters know of the linear layer."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._planning.spec import LAYER_GRADIENTS, Arguments, OpSpec, Samples, Trial, declare
from ..._planning.splits import Rows
from ..._storage.operands import FLOAT32, DType
from ..._storage.sparse import Shape
from ..sampling import Dice, normal, random_csr
from . import linear, linear_backward


def _arguments(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    return {"x": x, "weight": normal((x.shape[-1], shape[-1] if shape else 256), dtype).T}


def _trials(spec: OpSpec, dice: Dice) -> Iterator[Trial]:
    for most_products in (5e8, 5e8, 5e8, 5e8, 3e6, 3e6):  # in small layers, the routes' overheads decide
        yield from _layer_trials(spec, dice, most_products)
    yield _inference_trial(spec, dice)


def _inference_trial(spec: OpSpec, dice: Dice) -> Trial:
    """Return a trial of a few rows after a ReLU. These have kernels that the other trials seldom reach."""
    rows = dice.pick(1, 1, 2, 4, 12)
    inputs = dice.size(100, 2000)
    outputs = dice.size(100, 2000)
    x = random_csr(rows, inputs, dice.pick(0.05, 0.2, 0.5, 0.7), FLOAT32).toarray()
    return spec.forward, {"x": x, "weight": normal((inputs, outputs), FLOAT32).T}


def _layer_trials(spec: OpSpec, dice: Dice, most_products: float) -> Iterator[Trial]:
    scale = (most_products / 5e8) ** 0.5
    rows = dice.size(8, 2000 * scale) if dice.chance(0.85) else 1
    inputs = dice.size(64, 8000 * scale)
    outputs = max(min(dice.size(10, 2000), int(most_products / rows / inputs), int(4e6 / inputs)), 1)
    kinds = dice.pick(
        ("csr", "full"), ("csr", "full"), ("zeros", "full"), ("zeros", "full"), ("full", "csr"), ("csr", "csr")
    )

    def make(shape: tuple[int, int], storage: str) -> Any:
        if storage == "full":
            return normal(shape, FLOAT32)
        x = random_csr(*shape, dice.density(math.prod(shape) * (4 if kinds == ("csr", "csr") else 1)), FLOAT32)
        return x if storage == "csr" else x.toarray()

    x = make((rows, inputs), kinds[0])
    weight = make((outputs, inputs), kinds[1])
    arguments = {"x": x, "weight": np.asfortranarray(weight) if kinds[1] == "full" and dice.chance(0.5) else weight}
    yield spec.forward, arguments
    # One product at a time, so that each time belongs to one route.
    dy = make((rows, outputs), dice.pick("full", "full", "zeros", "csr"))
    yield spec.backward, arguments | {"dy": dy, dice.pick("need_dx", "need_dx", "need_dweight"): False}


declare(
    forward=linear,
    backward=linear_backward,
    arrays=("x", "weight", "bias"),
    gradients=LAYER_GRADIENTS,
    shape=lambda arguments: (*arguments["x"].shape[:-1], arguments["weight"].shape[0]),
    samples=Samples((512, 2048, 256), "N,in,out", lambda shape: (shape[0], shape[1]), _arguments, _trials),
    split=Rows(shared=("weight", "bias")),
)
