"""Takes `(x * self.att_src).sum(-1)` in GATConv's `forward`, and the same for `att_dst`.

With its gradients, PyTorch makes three arrays as large as x for each. So `forward` gets a stand-in for the vector,
whose product waits for the sum.
"""

import inspect
import re
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from ..._graphs import node_scores
from ..verdicts import why_not

NAMES = ("att_src", "att_dst")
FEWEST_FEATURES = 1 << 17  # in x, which repay our fixed cost
_SCORE = re.compile(r"\(\w+ \* self\.att_(src|dst)\)\.sum\((dim=)?-1\)")


@cache
def _only_scores_nodes(forward: Any) -> bool:
    """Return whether this version of `forward` uses the vectors in no other way than the stand-in allows."""
    try:
        source = inspect.getsource(forward)
    except OSError:
        return False
    other_code = _SCORE.sub("", source)
    return not any(name in other_code for name in NAMES)


class _Products(NamedTuple):
    x: Tensor
    vector: Tensor

    def sum(self, dim: int) -> Tensor:
        x, vector = self
        is_ours = why_not([x, vector]) is None and x.numel() >= FEWEST_FEATURES
        if is_ours and x.dim() == 3 and vector.shape == (1, *x.shape[1:]):
            return node_scores(x, vector)
        return (x * vector).sum(dim)


class _AttentionVector:
    def __init__(self, vector: Tensor) -> None:
        self._vector = vector

    def __rmul__(self, x: Tensor) -> _Products:
        return _Products(x, self._vector)


def attention_vector(layer: Any, name: str) -> Any:
    """Return what the layer's `forward` reads as one of the `NAMES`."""
    vector = getattr(layer, name)
    return _AttentionVector(vector) if _only_scores_nodes(type(layer).forward) else vector
