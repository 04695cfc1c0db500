"""What a plan knows of an attention call."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.attention.problem import BLOCK, Mask
from sparsenn_kernels.random_bits import Dropout
from sparsenn_kernels.targets import tuning

from ..._arguments import flag, real
from ..._storage.forms import Form
from ..._storage.operands import compute_type, float_type
from ..._storage.sparse import Array, Operand, Sparse
from . import masks
from .band import Band
from .heads import Layout, Matrices

_TABLE_BYTES_PER_HEAD = 96


class Options(NamedTuple):
    """Those that forward and backward share, unchecked."""

    has_dropout: bool = False
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False
    window: Any = None
    softcap: Any = None


class Forms(NamedTuple):
    query: Form
    key: Form
    value: Form
    mask: Form | None
    edge_bias: Form | None
    offsets: Form | None


class Given(NamedTuple):
    """What a running call holds besides its query, key and value, in the order that the planner passes it."""

    mask: Operand | None
    edge_bias: Operand | None
    offsets: Any  # `query_offset`, if it is an array
    offset: int  # otherwise
    dropout: Dropout
    converted: list[Any]  # the mask and the edge bias as kernels read them, so that a survey and the run share them


def _checked_scale(scale: Any, width: int) -> float:
    scale = 1 / math.sqrt(width or 1) if scale is None else real("scale", scale)
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, got {scale}")
    return float(scale)


def _checked_softcap(softcap: Any, compute: Any) -> float:
    if softcap is None:
        return 0.0
    cap = real("softcap", softcap)
    limits = np.finfo(compute)
    if not float(limits.smallest_normal) <= cap <= float(limits.max):
        raise ValueError(f"softcap must be positive and finite in {compute}, or None for no cap, got {cap}")
    return cap


class Call:
    """`band_slope` is 0 where the queries are really the heads of one group, which all stand at one position."""

    def __init__(self, forms: Forms, options: Options, dy: Form | None = None, band_slope: int = 1) -> None:
        query, key, value, mask, edge_bias, offsets = self.forms = forms
        self.layout = layout = Layout(query.shape, key.shape, value.shape, flag("enable_gqa", options.enable_gqa))
        self.options = options
        self.band_slope = band_slope
        self.dtype = float_type(query, key, value, dy)
        self.compute = compute_type(self.dtype)
        if mask is not None:
            masks.check_mask(mask, layout)
        if edge_bias is not None:
            masks.check_edge_bias_shape(edge_bias.shape, layout)
        if offsets is not None:
            masks.check_offsets(offsets, layout)
        self.band = Band.of(options.window, flag("is_causal", options.is_causal))
        self.scale = _checked_scale(options.scale, layout.width)
        self.softcap = _checked_softcap(options.softcap, self.compute)

        self.bias = edge_bias or (mask if mask is not None and mask.dtype.kind != "b" else None)
        self.has_pattern = mask is not None and mask.is_sparse
        self.is_restricted = mask is not None or not self.band.is_open
        self.rows = layout.heads * layout.queries
        self.blocks_per_head = -(-layout.queries // BLOCK)
        self.widths = layout.width + layout.value_width
        self.base_bytes = _TABLE_BYTES_PER_HEAD * layout.heads + 32 * self.rows  # those rows' statistics and `lse`
        self.mask_values = None if mask is None or mask.is_sparse else masks.Values(mask, is_edges=False)
        self._edge_values = None if edge_bias is None else masks.Values(edge_bias, is_edges=True)
        self.base_bytes += sum(values.copy_bytes for values in (self.mask_values, self._edge_values) if values)
        self.base_bytes += masks.pattern_bytes(mask) if mask is not None and mask.is_sparse else 0
        self._matrices: dict[bool, list[Matrices]] = {}

    def matrices(self, converts: bool) -> list[Matrices]:
        """Return how kernels get at the query, the key and the value."""
        if converts not in self._matrices:
            self._matrices[converts] = [Matrices(x, self.compute, converts) for x in self.forms[:3]]
        return self._matrices[converts]

    def grouped(self) -> "Call | None":
        """Return a decoding call in which the heads that share a key are one head's queries, or None."""
        layout = self.layout
        query, _, _, mask, _, offsets = self.forms
        own, key, value = (batch[-1:] for batch in layout.batches)
        if layout.queries != 1 or not layout.heads or not key or key != value or own <= key:
            return None
        is_mask_shared = mask is None or (not mask.is_sparse and mask.shape[-3:-2] in ((), (1,)))
        if query.is_sparse or not is_mask_shared or (offsets is not None and offsets.shape[-1:] not in ((), (1,))):
            return None
        group = own[0] // key[0]
        *leading, head_stride, _, column_stride = query.strides
        query = query._replace(
            shape=(*query.shape[:-3], key[0], group, layout.width),
            strides=(*leading, group * head_stride, head_stride, column_stride),
        )
        return Call(self.forms._replace(query=query), self.options, band_slope=0)

    def readable(self, given: Given) -> list[Any]:
        """Return the mask and the edge bias as kernels read them."""
        if not given.converted:
            mask: Any = given.mask
            mask = masks.readable_pattern(mask) if self.mask_values is None else self.mask_values.readable(mask)
            given.converted.extend((mask, self._edge_values and self._edge_values.readable(given.edge_bias)))
        return given.converted

    def band_mask(self, offset: int | Array) -> Mask:
        return masks.band_only(self.band.table(offset, self.layout), self.band_slope)

    def mask_maker(self, by_rows: bool) -> Callable[[Given], Mask]:
        batch = self.layout.batch
        compute = self.compute
        usual_band = self.band_mask(0)
        is_far = self.layout.keys * self.widths * compute.itemsize > 2 * tuning().block_bytes

        def make(given: Given) -> Mask:
            band = usual_band
            if given.offsets is not None or given.offset:
                band = self.band_mask(given.offset if given.offsets is None else given.offsets)
            if given.mask is None:
                return band
            mask, edge_bias = self.readable(given)
            if self.mask_values is not None and not isinstance(mask, Sparse):
                return masks.with_dense(band, mask, self.mask_values, batch, compute)
            bias_type = compute if edge_bias is None else edge_bias.dtype
            pattern = masks.with_pattern(band, mask, batch, bias_type, compute, by_rows)
            if self._edge_values is not None:
                pattern = masks.with_edge_bias(pattern, edge_bias, self._edge_values, batch)
            return pattern._replace(foreseen=mask.entries) if is_far else pattern

        return make
