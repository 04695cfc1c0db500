"""Checks the mask, the causal rule, the window and the offset, and puts them in the kernels' terms."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.attention.problem import BIAS32, BIAS64, FLAGS, NO_MASK, PATTERN, Mask

from ..._arguments import integer
from ..._storage.convert import to_dense, without_zeros
from ..._storage.operands import FLOAT32, FLOAT64, DType, operand
from ..._storage.sparse import Array, Operand, Shape, Sparse, index_type
from .heads import Layout, is_readable, offsets, unbroadcast

_NOTHING = Mask(
    kind=NO_MASK,
    flags=np.empty(0, bool),
    bias32=np.empty(0, np.float32),
    bias64=np.empty(0, np.float64),
    offsets=np.empty(0, np.int64),
    row_stride=0,
    column_stride=0,
    indptr=np.empty(0, np.int64),
    indices=np.empty(0, np.int32),
    band=None,
)


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(size in (1, full) for size, full in zip(shape[::-1], to[::-1], strict=False))


def check_mask_shape(shape: Shape, is_sparse: bool, layout: Layout) -> None:
    plane = (layout.queries, layout.keys)
    if is_sparse and shape != plane:
        raise ValueError(f"a sparse attn_mask must have shape (L, S), which is {plane}, got {shape}")
    if not _broadcasts(shape, (*layout.batch, *plane)):
        raise ValueError(f"attn_mask must broadcast to (..., L, S), which is {(*layout.batch, *plane)}, got {shape}")


def check_offset_shape(shape: Shape, layout: Layout) -> None:
    if not _broadcasts(shape, layout.batches[0]):
        raise ValueError(f"query_offset must broadcast to query.shape[:-2], {layout.batches[0]}, got {shape}")


def checked_mask(value: Any, layout: Layout) -> Operand | None:
    if value is None:
        return None
    mask = operand("attn_mask", value)
    if mask.dtype.kind != "b" and (isinstance(mask, Sparse) or mask.dtype.kind != "f"):
        raise TypeError(
            f"attn_mask is ambiguous as a {'sparse' if isinstance(mask, Sparse) else 'dense'} {mask.dtype} array: "
            "pass attn_mask.astype(bool) to attend where it is nonzero, or a dense float array to add to the scores"
        )
    check_mask_shape(mask.shape, isinstance(mask, Sparse), layout)
    if isinstance(mask, Sparse):
        return mask
    return unbroadcast(mask.reshape((1,) * (2 - mask.ndim) + mask.shape) if mask.ndim < 2 else mask)


def _reach(window: Any, is_causal: bool) -> tuple[int | None, int | None]:
    left = right = None
    if window is not None:
        is_sequence = isinstance(window, Sequence) or (isinstance(window, np.ndarray) and window.ndim == 1)
        if not is_sequence or len(window) != 2:
            raise ValueError(f"window must be a pair (left, right), each an integer or None, got {window!r}")
        left, right = (None if side is None else integer("window", side, 0) for side in window)
    return left, 0 if is_causal else right


def checked_band(layout: Layout, is_causal: bool, window: Any, query_offset: Any) -> Array:
    """(heads, 2): where query 0's keys start and stop. Clipping to [-L, S] changes nothing and can't overflow."""
    (left, right), low, high = _reach(window, is_causal), -layout.queries, layout.keys
    band = np.empty((*layout.batch, 2), np.int64)
    position: Any = query_offset
    if type(position) is not int:
        position = operand("query_offset", position)
        if isinstance(position, Sparse) or position.dtype.kind not in "iu":
            raise TypeError(f"query_offset must be an integer or a dense integer array, got {query_offset!r}")
        check_offset_shape(position.shape, layout)
        position = position.astype(object)  # Python's integers, which are exact at any size
    for side, (reach, unbounded) in enumerate([(left and -left, low), (None if right is None else right + 1, high)]):
        if reach is None:
            band[..., side] = unbounded
        elif isinstance(edge := position + reach, int):
            band[..., side] = min(max(edge, low), high)
        else:
            band[..., side] = np.clip(edge, low, high)
    return band


def _kernel_type(mask: Array) -> DType:
    return mask.dtype if mask.dtype.kind == "b" else FLOAT64 if mask.itemsize == 8 else FLOAT32


def copy_bytes(mask: Operand | None) -> int:
    if isinstance(mask, Sparse):
        return 0 if mask.csr.indices.dtype == index_type(mask.csr.columns) else 4 * mask.entries
    return 0 if mask is None or is_readable(mask, _kernel_type(mask)) else mask.size * _kernel_type(mask).itemsize


def kernel_mask(mask: Operand | None, band: Array, layout: Layout) -> Mask:
    if mask is None:
        return Mask(*_NOTHING[:-1], band)
    if isinstance(mask, Sparse):
        pattern = without_zeros(mask.csr)  # a stored False excludes
        indices = pattern.indices.astype(index_type(pattern.columns), copy=False)
        return _NOTHING._replace(kind=PATTERN, indptr=pattern.indptr, indices=indices, band=band)
    if not is_readable(mask, _kernel_type(mask)):
        mask = to_dense(mask, _kernel_type(mask))
    strides = tuple(
        [0 if size == 1 else stride // mask.itemsize for size, stride in zip(mask.shape, mask.strides, strict=True)]
    )
    common = _NOTHING._replace(
        offsets=offsets(layout.batch, mask.shape[:-2], strides[:-2]),
        row_stride=strides[-2],
        column_stride=strides[-1],
        band=band,
    )
    if mask.dtype.kind == "b":
        return common._replace(kind=FLAGS, flags=mask)
    return (
        common._replace(kind=BIAS32, bias32=mask) if mask.itemsize == 4 else common._replace(kind=BIAS64, bias64=mask)
    )
