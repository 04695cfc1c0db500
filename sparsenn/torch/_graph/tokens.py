"""Which tokens a call computes, and how a stretch holds them.

A packed value keeps its shape. The kept tokens of all samples come first, one after another, and the rest is unused.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparsenn_kernels.between import pick_rows

from ..._planning.trace import Decision, is_tracing, record
from ..._runtime.threads import run_kernel
from ..._storage.copying import SECONDS_PER_BYTE
from ..._storage.sparse import Array
from .binding import Binding

OPERANDS = {"x": None, "residual": None, "query": (0, 2), "key": (0, 2), "value": (0, 2)}  # with their tokens' axes
_LOWEST = torch.finfo(torch.float32).min
_MOST_COUNTS = 32  # of kept tokens, for one shape, since each has a program of its own
_ROW_UNIT = 6


class Kept(NamedTuple):
    table: Tensor
    computed: int
    samples: int
    length: int

    @property
    def skips(self) -> bool:
        return self.computed < self.samples * self.length

    def parts(self) -> list[Array]:
        """For each kept token, its place among all; for each token, its place among the kept or -1; for each kept
        token, its position in its sample; and for each sample, its first kept token."""
        return np.split(self.table.numpy(), self.samples * self.length * np.arange(1, 4))


def _live_pairs(allowed: Tensor | None, fill: float | None, addends: Sequence[Tensor]) -> Array:
    """Whether each query may give each key a weight, to be broadcast to (samples, heads, queries, keys)."""
    live = np.ones((1, 1, 1, 1), bool)
    if allowed is not None and (fill is None or fill <= _LOWEST):
        live = live & allowed.numpy()
    for addend in addends:
        if not addend.min() > _LOWEST:
            live = live & ~(addend.numpy() <= _LOWEST)
    return live


def to_keep(samples: int, length: int, masks: Sequence[Any], positions: Sequence[Any]) -> tuple[Tensor, int]:
    pairs, kept = [_live_pairs(*mask) for mask in masks], np.zeros((samples, length), bool)
    for live in pairs:
        kept |= live.any((1, 2))
    for position in positions:
        kept[:, position] = True
    for live in pairs:  # a query whose keys all have the lowest score weighs them evenly, padding included
        kept[(kept & ~np.all(live.any(3), axis=1)).any(1) | ~kept.any(1)] = True

    # Some padding is computed after all, so that a few counts serve every batch.
    real, step = np.count_nonzero(kept), _ROW_UNIT * math.ceil(kept.size / _MOST_COUNTS / _ROW_UNIT)
    kept.reshape(-1)[np.flatnonzero(~kept)[: -real % step]] = True
    origins, count = np.zeros(kept.size, np.int64), int(np.count_nonzero(kept))
    origins[:count] = np.flatnonzero(kept)
    places = np.where(kept.reshape(-1), kept.cumsum() - 1, -1)
    if is_tracing():
        outcome = (
            f"it computes {count} of {kept.size} tokens" if count < kept.size else "too few of its tokens are padding"
        )
        record(Decision("skip_padding", "sparse" if count < kept.size else "dense", real / kept.size, outcome))
    return torch.from_numpy(np.concatenate([origins, places, origins % length, [0], kept.sum(1).cumsum()])), count


def _moved(binding: Binding, x: Tensor, axes: tuple[int, ...], picks: Array, count: int) -> Tensor:
    order = [*axes, *[axis for axis in range(x.dim()) if axis not in axes]]
    source = binding.laid_out(x.permute(order))
    target, width = binding.new(source.shape), math.prod(source.shape[len(axes) :])
    run_kernel(pick_rows, (target.numpy(), source.numpy(), width, picks), count, 8 * count * width * SECONDS_PER_BYTE)
    return target.permute(np.argsort(order).tolist())


def pack(binding: Binding, *, x: Tensor, axes: tuple[int, ...] | None, tokens: Any) -> Tensor:
    kept = Kept(*tokens)
    return _moved(binding, x, axes or tuple(range(x.dim() - 1)), kept.parts()[0], kept.computed) if kept.skips else x


def unpack(binding: Binding, *, x: Tensor, axes: tuple[int, ...], tokens: Any) -> Tensor:
    """A token that was skipped gets zeros."""
    kept = Kept(*tokens)
    return _moved(binding, x, axes, kept.parts()[1], kept.samples * kept.length) if kept.skips else x
