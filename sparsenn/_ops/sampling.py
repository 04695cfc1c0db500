"""What the ops' `Samples` are made from: random arrays, and random sizes for calibration."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np
import scipy.sparse

from .._planning.calls import as_tuple, keeping, parameters_of
from .._planning.spec import Arguments, OpSpec, Samples, Trial
from .._runtime.memory import require_memory
from .._storage.operands import FLOAT32, DType
from .._storage.sparse import Array, Shape

_MOST_ENTRIES = 1.5e6  # keeps each trial short


@cache
def _noise() -> Array:
    return np.random.default_rng(0).standard_normal(100_003)


def normal(shape: Shape, dtype: Any, start: int = 0) -> Array:
    """Standard normal values. They repeat, which is far quicker than drawing millions."""
    require_memory(f"a random array of shape {shape}", math.prod(shape) * np.dtype(dtype).itemsize)
    return np.resize(_noise()[start : start + math.prod(shape)].astype(dtype), shape)


def random_csr(rows: int, columns: int, density: float, dtype: Any, seed: int = 0) -> Any:
    size, expected = rows * columns, rows * columns * density
    gaps = np.random.default_rng(seed).geometric(density or 1, int(expected + 5 * math.sqrt(expected)))
    positions = np.cumsum(np.minimum(gaps, size + 1)) - 1
    positions = positions[: np.searchsorted(positions, size)]
    index = np.int32 if max(columns, len(positions)) < 2**31 else np.int64
    indptr = np.searchsorted(positions, np.arange(rows + 1) * columns).astype(index)
    return scipy.sparse.csr_array(
        (normal(positions.shape, dtype, seed), (positions % columns).astype(index), indptr), (rows, columns)
    )


def gradient_like(y: Any, dtype: Any, keeps_zeros: bool) -> Any:
    """An upstream gradient: on the pattern of a sparse `y`, and of a dense one if it `keeps_zeros`."""
    if scipy.sparse.issparse(y):
        dy = y.astype(dtype)
        dy.data = normal(dy.data.shape, dtype, 1)
        return dy
    return normal(y.shape, dtype, 1) * (y != 0) if keeps_zeros else normal(y.shape, dtype, 1)


class Dice:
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


def generated(spec: OpSpec, shape: Shape, density: float, dtype: DType, is_dense: bool) -> Arguments:
    """A forward call around a random array."""
    x = random_csr(*spec.samples.matrix_shape(shape), density, dtype)
    return spec.samples.arguments(x.toarray() if is_dense else x, shape, dtype)


def backward_arguments(spec: OpSpec, forward: Arguments, dtype: DType) -> Arguments:
    """Those of the backward op, after this forward call."""
    results, kept = keeping(spec, forward)
    y = as_tuple(results)[0]  # a second result, such as a pool's indices, has no gradient
    return {"dy": gradient_like(y, dtype, spec.samples.is_dy_sparse), **kept}


def both_directions(spec: OpSpec, arguments: Arguments, dice: Dice) -> Iterator[Trial]:
    yield spec.forward, arguments
    saved = backward_arguments(spec, arguments, FLOAT32)
    if scipy.sparse.issparse(saved["dy"]) and dice.chance(0.3):  # mixed storage
        mixed = dice.pick(*[key for key in ("dy", "x") if key in saved])
        saved[mixed] = normal(saved[mixed].shape, FLOAT32) if dice.chance(0.5) else saved[mixed].toarray()
    yield spec.backward, saved


def as_rows(shape: Shape) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def per_sample(shape: Shape) -> tuple[int, int]:
    return shape[0], math.prod(shape[1:])


def _matrix_trials(spec: OpSpec, dice: Dice) -> Iterator[Trial]:
    cells, columns = dice.size(3e3, 8e6), dice.size(30, 8000)
    arguments = generated(spec, (-(-cells // columns), columns), dice.density(cells), FLOAT32, dice.chance(0.3))
    if "axis" in parameters_of(spec.forward) and dice.chance(0.2):
        arguments["axis"] = 0
    if dice.chance(0.1):
        arguments["out_format"] = "dense"
    yield from both_directions(spec, arguments, dice)


def matrix_samples(is_dy_sparse: bool = False, **options: Any) -> Samples:
    """For an op that takes one array `x` of any shape, and these options."""
    return Samples((1024, 2048), "...", as_rows, lambda x, *_: {"x": x, **options}, _matrix_trials, is_dy_sparse)
