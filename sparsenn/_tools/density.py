"""The exact density of an array."""

from typing import Any

import numpy as np

from .._storage.operands import is_lazy, operand
from .._storage.sampling import count_nonzeros
from .._storage.sparse import Sparse


def density(x: Any) -> float:
    """The exact share of nonzero entries; 0 for an empty array. Stored zeros don't count, and NaN does.

    >>> import sparsenn
    >>> sparsenn.density([0.0, 0.0, 0.0, 2.0])
    0.25
    """
    x = operand("density: x", np.asarray(x) if is_lazy(x) else x)
    return count_nonzeros(x.values if isinstance(x, Sparse) else x) / max(x.size, 1)
