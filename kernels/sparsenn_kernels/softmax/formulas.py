"""The steps that every softmax kernel, and attention, must agree on."""

import math
from typing import Any

from ..lang.memory import smallest_normal
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import select


@primitive
def shift_for(peak: Any) -> Any:
    """What to subtract before `exp`. For a row of only -inf it is 0, which gives zeros and not NaN."""
    return select(peak == -math.inf, 0, peak)


@primitive
def reciprocal_or_zero(total: Any) -> Any:
    return select(total == 0, 0, 1 / total)


@primitive
def normalized(like: Pointer, weight: Any, total: Any, inverse: Any) -> Any:
    """weight / total, or 0 where that would be subnormal. The margin covers the rounding of `inverse`."""
    return select(weight < total * smallest_normal(like) * 1.000001, 0, weight) * inverse


@primitive
def taking_part(dy: Any, y: Any) -> Any:
    """An entry whose weight is 0 takes no part, even if its gradient isn't finite."""
    return select(y == 0, 0, dy)


@primitive
def gradient(dy: Any, y: Any, dot: Any) -> Any:
    return select(y == 0, 0, y * (dy - dot))
