"""Checks the mask, the edge bias and the offsets, and puts the first two in the kernels' terms."""

import math
from typing import Any

import numpy as np

from sparsenn_kernels.attention import readers
from sparsenn_kernels.attention.lists import list_pattern
from sparsenn_kernels.attention.problem import DENSE, NO_MASK, PATTERN, Mask

from ..._storage.convert import to_dense, without_zeros
from ..._storage.forms import Form
from ..._storage.operands import FLOAT32, FLOAT64, DType, operand
from ..._storage.sparse import Array, Operand, Shape, Sparse, refold
from .heads import BYTE, Layout, contiguous_strides, corner, distinct_shape, has_contiguous_rows, head_numbers, offsets

NO_BYTES = np.empty(0, BYTE)
NO_WORDS = np.empty(0, np.int64)
_BYTES_PER_REFOLDED_ENTRY = 32


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(size in (1, full) for size, full in zip(shape[::-1], to[::-1], strict=False))


def check_offset_shape(shape: Shape, layout: Layout) -> None:
    if not _broadcasts(shape, layout.batches[0]):
        raise ValueError(f"query_offset must broadcast to query.shape[:-2], {layout.batches[0]}, got {shape}")


def check_offsets(offsets: Form, layout: Layout) -> None:
    if offsets.is_sparse or offsets.dtype.kind not in "iu":
        found = f"a {'sparse' if offsets.is_sparse else 'dense'} {offsets.dtype} array"
        raise TypeError(f"query_offset must be an integer or a dense integer array, got {found}")
    check_offset_shape(offsets.shape, layout)


def check_mask_shape(shape: Shape, is_sparse: bool, layout: Layout) -> None:
    plane = (layout.queries, layout.keys)
    if is_sparse and shape[-2:] != plane:
        raise ValueError(
            f"a sparse attn_mask must have shape (L, S) or (..., L, S), where that is {plane}, got {shape}"
        )
    if not _broadcasts(shape, (*layout.batch, *plane)):
        raise ValueError(f"attn_mask must broadcast to (..., L, S), which is {(*layout.batch, *plane)}, got {shape}")


def check_mask(mask: Form, layout: Layout) -> None:
    if mask.dtype.kind != "b" and (mask.is_sparse or mask.dtype.kind in "iu"):
        raise TypeError(
            f"attn_mask is ambiguous as a {'sparse' if mask.is_sparse else 'dense'} {mask.dtype} array: "
            "pass attn_mask.astype(bool) to attend where it is nonzero, or a dense float array to add to the scores"
        )
    check_mask_shape(mask.shape, mask.is_sparse, layout)


def check_edge_bias_shape(shape: Shape, layout: Layout) -> None:
    if not _broadcasts(shape[:-1], layout.batch):
        raise ValueError(
            f"edge_bias must be (..., nnz), with leading axes that broadcast to {layout.batch}, got {shape}"
        )


def checked_edges(attn_mask: Any, edge_bias: Any) -> tuple[Operand, Operand]:
    """Check that the mask's entries are just the edges, in an order that the caller can see."""
    mask = None if attn_mask is None else operand("attn_mask", attn_mask)
    bias = operand("edge_bias", edge_bias)
    if not isinstance(mask, Sparse) or mask.ndim != 2:
        found = "None" if mask is None else f"a {'sparse' if isinstance(mask, Sparse) else 'dense'} {mask.shape} array"
        raise ValueError(f"edge_bias needs a 2-D sparse attn_mask, got {found}; a dense bias goes in attn_mask itself")
    csr = mask.csr
    is_canonical = (
        getattr(attn_mask, "format", None) == "csr"
        and attn_mask.indptr[-1] == mask.entries
        and np.array_equal(attn_mask.indices[: mask.entries], csr.indices)
    )
    if not is_canonical or not csr.data.all():
        raise ValueError(
            "with edge_bias, attn_mask must be canonical CSR with no stored False, so that its entries have one order; "
            "convert it with .tocsr(), call .sum_duplicates() and .eliminate_zeros(), and order edge_bias to match"
        )
    if isinstance(bias, Sparse):
        raise TypeError("edge_bias must be dense, got a sparse array; pass its values, in the order of attn_mask's")
    if bias.shape[-1:] != (mask.entries,):
        raise ValueError(f"edge_bias must be (..., {mask.entries}), a value per entry of attn_mask, got {bias.shape}")
    return mask, bias


class Values:
    """How kernels get at a dense mask, or at an edge bias. A broadcast one is never expanded."""

    def __init__(self, x: Form, is_edges: bool) -> None:
        padding = max(2 - x.ndim, 0)
        self._padded_shape = (1,) * padding + x.shape
        strides = (0,) * padding + x.strides
        self.shape = distinct_shape(self._padded_shape, strides)
        if is_edges:  # each entry is read from a place of its own
            self.shape = (*self.shape[:-1], x.shape[-1])
        is_flags = x.dtype.kind == "b" and not is_edges
        self.dtype = x.dtype if is_flags else FLOAT64 if x.dtype.itemsize == 8 else FLOAT32
        itemsize = self.dtype.itemsize
        self._is_copied = x.dtype != self.dtype or not has_contiguous_rows(self.shape, strides, itemsize)
        self.copy_bytes = math.prod(self.shape) * itemsize * self._is_copied
        if self._is_copied:
            strides = contiguous_strides(self.shape, itemsize)
        self.strides = tuple(stride // itemsize * (size > 1) for size, stride in zip(self.shape, strides, strict=True))

    def readable(self, x: Any) -> Array:
        array = corner(x if x.ndim >= 2 else x.reshape(self._padded_shape), self.shape)
        return to_dense(array, self.dtype) if self._is_copied else array


def pattern_bytes(mask: Form) -> int:
    """Return the memory that `readable_pattern` takes."""
    return 8 * math.prod(mask.shape[:-1]) + mask.entries * (9 if mask.ndim == 2 else _BYTES_PER_REFOLDED_ENTRY)


def readable_pattern(mask: Sparse) -> Sparse:
    """Return the mask with a row for each query of each matrix, and no stored False, which excludes."""
    return Sparse(refold(without_zeros(mask.csr), math.prod(mask.shape[:-1]), mask.shape[-1]), mask.shape)


def band_only(bands: Array, slope: int) -> Mask:
    unused = (0, 0, NO_BYTES, head_numbers((), ()), 0, 0, 0, NO_WORDS, NO_BYTES, 0, NO_WORDS)
    return Mask(NO_MASK, *unused, bands, 2 * (len(bands) > 1), slope)


def with_dense(band: Mask, mask: Array, values: Values, batch: Shape, compute: DType) -> Mask:
    has_bias = mask.dtype.kind != "b"
    return band._replace(
        kind=DENSE,
        read=(readers.read_bias if has_bias else readers.read_flags).address(compute=compute, stored=mask.dtype),
        has_bias=has_bias,
        values=mask.view(BYTE),
        offsets=offsets(batch, values.shape[:-2], values.strides[:-2]),
        row_stride=values.strides[-2],
        column_stride=values.strides[-1],
        itemsize=mask.itemsize,
    )


def with_pattern(band: Mask, mask: Sparse, batch: Shape, bias_type: DType, compute: DType, by_rows: bool) -> Mask:
    csr = mask.csr
    read = list_pattern if by_rows else readers.read_pattern
    return band._replace(
        kind=PATTERN,
        read=read.address(compute=compute, stored=bias_type, index=csr.indices.dtype),
        offsets=offsets(batch, (), ()),
        indptr=csr.indptr,
        indices=csr.indices.view(BYTE),
        first_rows=head_numbers(batch, mask.shape[:-2]) * mask.shape[-2],
        itemsize=csr.indices.itemsize,
    )


def with_edge_bias(pattern: Mask, bias: Array, values: Values, batch: Shape) -> Mask:
    table = offsets(batch, values.shape[:-1], values.strides[:-1])
    return pattern._replace(has_bias=True, values=bias.view(BYTE), offsets=table)
