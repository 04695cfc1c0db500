"""The causal rule, the window and the offset, which together allow each query one range of keys."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._arguments import integer
from ..._storage.sparse import Array
from .heads import Layout, corner, distinct_shape, head_numbers


class Band(NamedTuple):
    """A query at position p sees keys from p + low up to but excluding p + high. None is no bound."""

    low: int | None
    high: int | None

    @classmethod
    def of(cls, window: Any, is_causal: bool) -> "Band":
        left = right = None
        if window is not None:
            is_sequence = isinstance(window, Sequence) or (isinstance(window, np.ndarray) and window.ndim == 1)
            if not is_sequence or len(window) != 2:
                raise ValueError(f"window must be a pair (left, right), each an integer or None, got {window!r}")
            left, right = (None if side is None else integer("window", side, 0) for side in window)
        if is_causal:
            right = 0
        return cls(None if left is None else -left, None if right is None else right + 1)

    @property
    def is_open(self) -> bool:
        return self.low is None and self.high is None

    @property
    def length(self) -> float:
        return math.inf if self.low is None or self.high is None else self.high - self.low

    def edges(self, offset: int, layout: Layout) -> tuple[int, int]:
        """Return where query 0's keys start and stop. Clipping to [-L, S] changes nothing, and keeps to 64 bits."""
        least = -layout.queries
        most = layout.keys
        return (
            least if self.low is None else min(max(offset + self.low, least), most),
            most if self.high is None else min(max(offset + self.high, least), most),
        )

    def table(self, offset: int | Array, layout: Layout) -> Array:
        """Return `edges` as rows: one for each head, or one for all."""
        if isinstance(offset, int) or self.is_open:
            return np.array([self.edges(0 if self.is_open else int(offset), layout)], np.int64)
        distinct = corner(offset, distinct_shape(offset.shape, offset.strides))
        values, picks = np.unique(distinct, return_inverse=True)
        edges = np.array([self.edges(value, layout) for value in values.tolist()], np.int64).reshape(-1, 2)
        table: Array = edges[picks.reshape(-1)[head_numbers(layout.batch, distinct.shape)]]
        return table
