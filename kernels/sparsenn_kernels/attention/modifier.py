"""What happens to a scaled score before the softmax, and its derivative. Every kernel goes through these.

    modified = softcap * tanh(score / softcap) + bias

Both work on rows BLOCK elements apart, in whole registers, so a tile in either order and a list look alike.
"""

from ..lang.math import tanh
from ..lang.memory import lanes_of, load, splat, store
from ..lang.vector import select
from ..routines import routine
from .problem import BLOCK, Floats


@routine
def modify(
    scores: Floats, rows: int, columns: int, softcap: float, cap_slopes: Floats, is_biased: int, bias: Floats
) -> None:
    """Cap the scores and add the bias. With a cap, its derivative goes in `cap_slopes`.

    The bias comes last: under a huge one, the terms of a score's product would round away one by one.
    """
    cap = splat(scores, softcap)
    for start in range(0, rows * BLOCK, BLOCK):
        for at in range(start, start + columns, lanes_of(scores)):
            values = load(scores + at)
            if softcap:
                squashed = tanh(values / cap)
                store(cap_slopes + at, 1 - squashed * squashed)
                values = squashed * cap
            if is_biased:
                values += load(bias + at)
            store(scores + at, values)


@routine
def through_cap(slopes: Floats, rows: int, columns: int, cap_slopes: Floats) -> None:
    """Turn the modified scores' gradients into the scores'. An excluded 0 stays 0."""
    for start in range(0, rows * BLOCK, BLOCK):
        for at in range(start, start + columns, lanes_of(slopes)):
            values = load(slopes + at)
            store(slopes + at, select(values == 0, values, values * load(cap_slopes + at)))
