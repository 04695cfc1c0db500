"""One attention call: its checked arguments, and how much of the score matrix it visits."""

import math
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.attention.problem import BLOCK, Problem
from sparsenn_kernels.attention.survey import survey_blocks
from sparsenn_kernels.attention.tile import LANES_PER_HANDFUL_QUERY
from sparsenn_kernels.lang.target import vector_bytes

from ..._arguments import flag, real
from ..._lazy import lazy
from ..._runtime.memory import require_memory
from ..._storage.convert import to_csr
from ..._storage.operands import DType, compute_type, float_type, operand
from ..._storage.sparse import Operand, Sparse
from ..seeds import dropout_settings
from . import heads, masks

_GOLDEN = (math.sqrt(5) - 1) / 2
_MOST_SURVEYED = 16
_SMALLEST_LISTED_MASK = 1 << 18


class Options(NamedTuple):
    """The arguments that forward and backward share, unchecked."""

    attn_mask: Any
    dropout_p: Any
    is_causal: Any
    scale: Any
    enable_gqa: Any
    window: Any
    query_offset: Any
    seed: Any


class Pairs(NamedTuple):
    """Estimated numbers of (query, key) pairs, over all heads."""

    banded: float
    allowed: float
    tiled: float
    partial: float


def is_by_rows(queries: int, dtype: DType) -> bool:
    """Whether the dense path, too, takes a row at a time."""
    return LANES_PER_HANDFUL_QUERY * queries <= 2 * vector_bytes() // dtype.itemsize


class Call:
    def __init__(self, query: Any, key: Any, value: Any, options: Options, dy: Operand | None = None) -> None:
        self.inputs = q, k, v = operand("query", query), operand("key", key), operand("value", value)
        self.layout = layout = heads.Layout(q.shape, k.shape, v.shape, flag("enable_gqa", options.enable_gqa))
        self.dtype = float_type(q, k, v, dy)
        self.compute = compute_type(self.dtype)
        self.is_by_rows = is_by_rows(layout.queries, self.compute)
        self.mask = masks.checked_mask(options.attn_mask, layout)
        self.rows, self.blocks_per_head = layout.heads * layout.queries, -(-layout.queries // BLOCK)
        self.dropout = dropout_settings("dropout_p", options.dropout_p, True, options.seed, 0, dy is not None)
        self.scale = 1 / math.sqrt(layout.width or 1) if options.scale is None else real("scale", options.scale)
        if not math.isfinite(self.scale):
            raise ValueError(f"scale must be finite, got {self.scale}")
        # The tables and per-row statistics come before any route, and so do copies if the mask is surveyed.
        self.base_bytes = 64 * layout.heads + 32 * self.rows + masks.copy_bytes(self.mask)
        self.base_bytes += sum([heads.copy_bytes(x, self.compute) for x in self.inputs])
        require_memory(f"preparing for a result of shape {layout.output_shape}", self.base_bytes)
        is_causal = flag("is_causal", options.is_causal)
        self._band = masks.checked_band(layout, is_causal, options.window, options.query_offset)
        self._is_banded = is_causal or options.window is not None
        self.is_restricted = self.mask is not None or options.window is not None

    @lazy
    def problem(self) -> Problem:
        layout = self.layout
        query, key, value = (heads.as_heads(x, layout.batch, self.compute) for x in self.inputs)
        mask = masks.kernel_mask(self.mask, self._band, layout)
        return Problem(
            query,
            key,
            value,
            mask,
            self.dropout,
            layout.queries,
            layout.keys,
            layout.width,
            layout.value_width,
            self.scale,
        )

    @property
    def lists_mask_once(self) -> bool:
        """Whether the sparse path should turn a dense mask that many heads share into CSR, no larger than it."""
        mask, layout, plane = self.mask, self.layout, (self.layout.queries, self.layout.keys)
        if not isinstance(mask, np.ndarray) or mask.dtype.kind != "b" or layout.heads < 3 or self._is_banded:
            return False
        is_shared = mask.shape[-2:] == plane and mask.size == math.prod(plane) >= _SMALLEST_LISTED_MASK
        return is_shared and 10 * self.pairs.allowed < self.pairs.banded

    @lazy
    def _listed_problem(self) -> Problem:
        assert self.mask is not None
        listed = Sparse(to_csr(self.mask, self.mask.dtype), self.mask.shape[-2:])
        return self.problem._replace(mask=masks.kernel_mask(listed, self._band, self.layout))

    def problem_for(self, path: str) -> Problem:
        return self._listed_problem if path == "sparse" and self.lists_mask_once else self.problem

    @lazy
    def pairs(self) -> Pairs:
        layout, blocks = self.layout, self.layout.heads * self.blocks_per_head
        if not self.is_restricted or not blocks:
            count = self.rows * layout.keys * (0.5 if self._is_banded else 1)
            return Pairs(count, count, count, 0)
        # Whole blocks of queries, stepped by the golden ratio so that they fall in no pattern of heads or rows.
        count = min(blocks // 64 + 1 + (blocks >= 8), _MOST_SURVEYED)
        if isinstance(self.mask, Sparse):  # a block costs a pass over its tiles, however few the entries
            count = min(count, 1 + self.mask.entries * layout.heads // (10 * layout.keys + 1))
        numbers = np.array([int((0.5 + sample * _GOLDEN) % 1 * blocks) for sample in range(count)], np.int64)
        queries, *found = survey_blocks(self.problem, numbers, count)
        estimate = Pairs(*[pairs * self.rows / queries for pairs in found])
        if isinstance(self.mask, Sparse) and not self._is_banded:
            entries = self.mask.entries * layout.heads
            return estimate._replace(allowed=entries, tiled=max(estimate.tiled, entries))
        return estimate

    def seconds(self, path: str) -> float:
        """Roughly what one thread takes for the forward pass: enough to cut the work into pieces."""
        widths = (self.layout.width + self.layout.value_width) * self.compute.itemsize / 4
        if path == "dense" and not self.is_by_rows:
            return (
                self.pairs.tiled * (0.4e-9 + 0.02e-9 * widths)
                + self.pairs.banded * 0.02e-9
                + self.rows * 0.3e-9 * widths
            )
        return self.pairs.allowed * (3e-9 + 0.08e-9 * widths) + self.pairs.banded * 0.02e-9 + self.rows * 60e-9
