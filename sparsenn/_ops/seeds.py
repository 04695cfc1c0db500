"""From a user's probability, seed and offset to the kernels' dropout settings. Frozen, like the bits."""

import math
from typing import Any

from sparsenn_kernels.random_bits import DRAW_BITS, Dropout

from .._arguments import integer, real
from .._planning.calls import fresh_seed

_WORD = 2**64
_MULTIPLIERS = (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53)  # MurmurHash3's finaliser, which is invertible
_INCREMENT = 0x9E3779B97F4A7C15
OFF = Dropout(0, 0, 1.0)


def checked_seed(seed: Any) -> int:
    return integer("seed", seed, 0, _WORD - 1)


def _scramble(word: int, multipliers: tuple[int, ...]) -> int:
    for multiplier in multipliers:
        word = (word ^ word >> 33) * multiplier % _WORD
    return word ^ word >> 33


def _origin(seed: int) -> int:
    return _scramble((seed + _INCREMENT) % _WORD, _MULTIPLIERS)


def advanced_seed(seed: int, offset: int) -> int:
    """The seed whose mask at position 0 is this seed's mask at position `offset`."""
    inverses = tuple(pow(multiplier, -1, _WORD) for multiplier in reversed(_MULTIPLIERS))
    return (_scramble((_origin(seed) + offset) % _WORD, inverses) - _INCREMENT) % _WORD


def dropout_settings(name: str, p: Any, training: bool, seed: Any, offset: int, is_backward: bool) -> Dropout:
    p = real(name, p)
    if not 0 <= p <= 1:
        raise ValueError(f"{name} is the probability of dropping, so it must be from 0 to 1, got {p}")
    seed = None if seed is None else checked_seed(seed)
    if not training or p == 0:
        return OFF
    if seed is None and is_backward:
        raise ValueError(
            f"seed is None with {name}={p}, so the forward mask can't be made again; "
            "pass one seed to both calls, or use sparsenn.vjp"
        )
    origin = (_origin(fresh_seed() if seed is None else seed) + offset + _WORD // 2) % _WORD - _WORD // 2
    return Dropout(origin, math.ceil(p * 2**DRAW_BITS), 1 / (1 - p) if p < 1 else 0.0)
