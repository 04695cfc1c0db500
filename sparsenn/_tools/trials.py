"""Random calls for calibration, spread over sizes, densities, storages and options."""

import math
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import numpy as np
import scipy.sparse

from .._public import OPS
from .._storage.operands import FLOAT32
from .workloads import Arguments, backward_call, generated, normal, random_csr

Trial = tuple[Callable[..., Any], Arguments]
_MOST_ENTRIES = 1.5e6  # keeps each trial short


class _Dice:
    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def chance(self, probability: float) -> bool:
        return self._rng.random() < probability

    def pick(self, *choices: Any) -> Any:
        return choices[self._rng.integers(len(choices))]

    def spread(self, low: float, high: float) -> float:
        return math.exp(self._rng.uniform(math.log(low), math.log(high)))

    def size(self, low: float, high: float) -> int:
        return round(self.spread(low, high))

    def density(self, cells: float = 1) -> float:
        """Mostly where the paths cross."""
        return min(self.spread(1e-4, 0.01) if self.chance(0.25) else self.spread(0.01, 1.2), 1, _MOST_ENTRIES / cells)


def _both_directions(name: str, arguments: Arguments, dice: _Dice) -> Iterator[Trial]:
    yield OPS[name], arguments
    backward, saved = backward_call(name, arguments, FLOAT32)
    if scipy.sparse.issparse(saved["dy"]) and dice.chance(0.3):  # mixed storage
        mixed = dice.pick(*[key for key in ("dy", "x") if key in saved])
        saved[mixed] = normal(saved[mixed].shape, FLOAT32) if dice.chance(0.5) else saved[mixed].toarray()
    yield backward, saved


def _along_rows(name: str, dice: _Dice) -> Iterator[Trial]:
    cells, columns = dice.size(1e4, 8e6), dice.size(30, 8000)
    arguments = generated(name, (-(-cells // columns), columns), dice.density(cells), FLOAT32, dice.chance(0.3))
    if "softmax" in name and dice.chance(0.2):
        arguments["axis"] = 0
    if name != "softmax" and dice.chance(0.1):
        arguments["out_format"] = "dense"
    yield from _both_directions(name, arguments, dice)


def _pooling(name: str, dice: _Dice) -> Iterator[Trial]:
    axes, cells = int(name[-2]), dice.size(2e4, 8e6)
    side = max(round(min(dice.spread(100, 1e4) if dice.chance(0.85) else 1e6, cells) ** (1 / axes)), 8)
    kernel, stride = dice.pick((2, 2), (2, 2), (2, 2), (3, 2), (3, 2), (3, 1), (6, 5), *[(16, 16)] * (axes == 1))
    planes, overlap = -(-cells // side**axes), math.ceil(kernel / stride) ** axes
    shape = (-(-planes // 8), min(planes, 8), *[side] * axes)
    arguments = generated(name, shape, dice.density(cells * overlap * 2), FLOAT32, dice.chance(0.25))
    arguments |= {"kernel_size": kernel, "stride": stride, "padding": int(kernel == 3)}
    yield from _both_directions(name, arguments, dice)
    if dice.chance(0.15):
        yield OPS[name], arguments | {"return_indices": True}


def _attention(name: str, dice: _Dice) -> Iterator[Trial]:
    length, width = dice.size(64, 2200), dice.pick(8, 16, 32, 64, 64, 64, 128)
    heads = min(max(dice.size(1e7, 3e8) // (length**2 * (width + 16)), 1), 32)
    arguments = generated(name, (1, heads, length, width), dice.density(length**2), FLOAT32, dice.chance(0.4))
    if dice.chance(0.2):
        arguments |= {"attn_mask": None, "window": (dice.size(1, 100), dice.pick(0, 8))}
    elif isinstance(mask := arguments["attn_mask"], np.ndarray) and dice.chance(0.3):
        arguments["attn_mask"] = np.where(mask, np.float32(0), -np.inf)
    if dice.chance(0.2):
        arguments |= {"dropout_p": 0.1, "seed": 0}
    yield from _both_directions(name, arguments, dice)


def _linear(name: str, dice: _Dice) -> Iterator[Trial]:
    rows, inputs = dice.size(8, 2000) if dice.chance(0.85) else 1, dice.size(64, 8000)
    outputs = max(min(dice.size(10, 2000), int(5e8 / rows / inputs), int(4e6 / inputs)), 1)

    def make(shape: tuple[int, int], storage: str) -> Any:
        if storage == "full":
            return normal(shape, FLOAT32)
        x = random_csr(*shape, dice.density(math.prod(shape) * (4 if kinds == ("csr", "csr") else 1)), FLOAT32)
        return x if storage == "csr" else x.toarray()

    kinds = dice.pick(
        ("csr", "full"), ("csr", "full"), ("zeros", "full"), ("zeros", "full"), ("full", "csr"), ("csr", "csr")
    )
    x, weight = make((rows, inputs), kinds[0]), make((outputs, inputs), kinds[1])
    arguments = {"x": x, "weight": np.asfortranarray(weight) if kinds[1] == "full" and dice.chance(0.5) else weight}
    yield OPS[name], arguments
    # One product at a time, so that each time belongs to one route.
    dy = make((rows, outputs), dice.pick("full", "full", "zeros", "csr"))
    yield OPS["linear_backward"], arguments | {"dy": dy, dice.pick("need_dx", "need_dx", "need_dweight"): False}


_MAKERS = [
    *[(name, _along_rows) for name in ("relu", "dropout", "softmax", "sparse_softmax")],
    *[(name, _pooling) for name in ("max_pool1d", "max_pool2d", "max_pool2d", "max_pool3d")],
    *[("scaled_dot_product_attention", _attention)] * 2,
    *[("linear", _linear)] * 4,
]


def rounds_of_trials() -> Iterator[Iterator[Trial]]:
    """Endless rounds, each of which visits every op. They are the same in every run."""
    for seed in count():
        dice = _Dice(seed)
        yield (trial for name, make in _MAKERS for trial in make(name, dice))
