"""Which of a batch's tokens a call computes, found from its masks' values."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._planning.trace import Decision, is_tracing, record
from .._storage.sampling import without_repeats
from .types import Array

_MOST_COUNTS = 32  # of kept tokens, for one shape, since each count has a program of its own
_ROW_UNIT = 6  # the rows of a register tile


class Mask(NamedTuple):
    """One attention's masks, each to be broadcast to (samples, heads, queries, keys)."""

    allowed: list[Array]  # those whose False excludes a key
    addends: list[Array]


def _live_pairs(mask: Mask, threshold: float) -> Array:
    """Return whether each query may give each key a weight."""
    live = np.ones((1, 1, 1, 1), bool)
    for allowed in mask.allowed:
        live = live & without_repeats(allowed)
    for addend in map(without_repeats, mask.addends):
        if not addend.min(initial=0) > threshold:
            live = live & ~(addend <= threshold)
    return live


def kept_tokens(samples: int, length: int, masks: Sequence[Mask], needed: Sequence[range], threshold: float) -> Array:
    """Return the flat numbers of the tokens that some query attends to, and of those at the `needed` positions."""
    pairs = [_live_pairs(mask, threshold) for mask in masks]
    kept = np.zeros((samples, length), bool)
    for live in pairs:
        kept |= live.any((1, 2))
    for positions in needed:
        kept[:, positions] = True
    for live in pairs:  # a query whose keys all have the lowest score weighs them evenly, padding included
        has_no_key = ~np.all(live.any(3), axis=1)
        kept[(kept & has_no_key).any(1) | ~kept.any(1)] = True

    # Some padding is computed after all, so that a few counts serve every batch.
    real = np.count_nonzero(kept)
    unit = _ROW_UNIT * max(math.ceil(kept.size / _MOST_COUNTS / _ROW_UNIT), 1)
    kept.reshape(-1)[np.flatnonzero(~kept)[: -real % unit]] = True
    origins = np.flatnonzero(kept)
    if is_tracing() and len(origins) < kept.size:
        record(
            Decision("skip_padding", "sparse", real / kept.size, f"it computes {len(origins)} of {kept.size} tokens")
        )
    elif is_tracing():
        record(Decision("skip_padding", "dense", real / max(kept.size, 1), "too few of its tokens are padding"))
    return origins


def positions_of(origins: Array, length: int) -> Array:
    """Return each kept token's position within its sample."""
    return origins % max(length, 1)


def starts_of(origins: Array, samples: int, length: int) -> Array:
    """Return where each sample begins among the kept tokens, and then their number."""
    return np.searchsorted(origins, np.arange(samples + 1) * length)


def places_of(origins: Array, total: int) -> Array:
    """Return each token's place among the kept ones, or -1."""
    places = np.full(total, -1)
    places[origins] = np.arange(len(origins))
    return places
