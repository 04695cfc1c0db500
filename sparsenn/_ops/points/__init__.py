"""Convolution over the occupied sites of a grid, as in a point cloud."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from ..._planning.dispatch import Path
from ..._planning.plan import Planner
from ..._planning.public import op
from ..._planning.spec import LAYER_GRADIENTS, Arguments, OpSpec, Samples, Trial, declare
from ..._planning.splits import Whole
from ..._storage.operands import FLOAT32, DType
from ..._storage.result import OutFormat
from ..._storage.sparse import Array, Shape
from ..sampling import Dice, as_rows, backward_arguments, generated, normal
from . import drafts
from .neighbors import NeighborMap, neighbor_map
from .sites import WHOLE_SAMPLES

__all__ = ["NeighborMap", "neighbor_map", "sparse_conv", "sparse_conv_backward"]

_forward = Planner("sparse_conv", drafts.forward, "x", "weight", "bias?", sampled=["x"], is_eager=True)
_backward = Planner("sparse_conv_backward", drafts.backward, "dy", "x", "weight", sampled=["dy", "x"], is_eager=True)


def _sizes_of(neighbors: Any) -> tuple[Any, ...]:
    if not isinstance(neighbors, NeighborMap):
        raise TypeError(f"neighbors must be a map from sparsenn.neighbor_map, got {type(neighbors).__name__}")
    return neighbors._sizes


@op
def sparse_conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    neighbors: NeighborMap,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """The dense convolution's values at a map's output sites. `x` is `(sites, in)`, and `weight` `(out, in, *kernel)`.

    A missing neighbour costs nothing on any path. The sparse one also skips the zeros of `x`.

    >>> import sparsenn
    >>> neighbors = sparsenn.neighbor_map([[0, 0], [0, 1], [0, 5]], 3, submanifold=True)
    >>> sparsenn.sparse_conv([[1.0], [2.0], [4.0]], [[[1.0, 10.0, 100.0]]], neighbors=neighbors).ravel()
    array([210.,  21.,  40.])
    """
    return _forward.run((x, weight, bias), (_sizes_of(neighbors),), path, out, out_format, neighbors)


@op
def sparse_conv_backward(
    dy: Any,
    x: Any,
    weight: Any,
    *,
    neighbors: NeighborMap,
    need_dx: bool = True,
    need_dweight: bool = True,
    path: Path = "auto",
) -> Any:
    """The gradients `(dx, dweight, dbias)` of `sparse_conv`, with `None` for one that isn't needed.

    >>> import sparsenn
    >>> neighbors = sparsenn.neighbor_map([[0, 0], [0, 1]], 3, submanifold=True)
    >>> sparsenn.sparse_conv_backward([[1.0], [0.0]], [[1.0], [2.0]], [[[1.0, 10.0, 100.0]]], neighbors=neighbors)[1]
    array([[[0., 1., 2.]]])
    """
    return _backward.run((dy, x, weight), (need_dx, need_dweight, _sizes_of(neighbors)), path, None, None, neighbors)


@lru_cache(maxsize=1)
def _surface(sites: int) -> NeighborMap:
    """A slope, on which a site has about as many neighbours as in a scan."""
    line, column = np.divmod(np.arange(sites), math.isqrt(sites) + 1)
    return neighbor_map(np.stack([0 * line, (line + column) // 3, line, column], axis=1), 3, submanifold=True)


def _arguments(x: Any, shape: Shape | None, dtype: DType) -> Arguments:
    """A kernel of 3×3×3, to as many channels but from 32 to 256."""
    sites, channels = as_rows(shape or x.shape)
    weight = normal((min(max(channels, 32), 256), channels, 3, 3, 3), dtype)
    return {
        "x": x if x.shape == (sites, channels) else x.reshape((sites, channels)),
        "weight": weight,
        "neighbors": _surface(sites),
    }


def _trials(spec: OpSpec, dice: Dice) -> Iterator[Trial]:
    channels, is_dense = dice.pick(16, 32, 64, 128), dice.chance(0.7)
    shape = (dice.size(2e6, 3e7) // channels**2, channels)
    arguments = generated(spec, shape, dice.spread(0.03, 1), FLOAT32, is_dense)
    yield spec.forward, arguments
    yield spec.backward, backward_arguments(spec, arguments, FLOAT32) | {"need_dx": False}


declare(
    forward=sparse_conv,
    backward=sparse_conv_backward,
    arrays=("x", "weight", "bias"),
    gradients=LAYER_GRADIENTS,
    shape=lambda arguments: (len(arguments["neighbors"].coordinates), arguments["weight"].shape[0]),
    samples=Samples((4096, 64), "sites,in", as_rows, _arguments, _trials),
    split=Whole(WHOLE_SAMPLES),
)
