"""How attention is cut: over the batch and head axes, with each matrix whole."""

import math
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
from dask.utils import cached_cumsum

from .._ops.seeds import advanced_seed, checked_seed
from .._planning.spec import Arguments
from .._planning.splits import Heads
from .._storage.operands import operand, require_shape
from .._storage.sparse import Shape
from .call import Cut, LazyCall
from .chunks import (
    Chunks,
    Lazy,
    chunks_keeping_whole,
    first_position,
    first_thick_axis,
    is_scipy,
    most_divided,
    regular,
    to_dense,
)

_MATRICES = ("query", "key", "value")
_OWN_AXES = {"lse": 1, "edge_bias": 1, "query_offset": 0}  # every other array has two axes after the batch's


def _batch_chunks(batch: Shape, arrays: dict[str, Lazy], has_dropout: bool) -> Chunks:
    """Those of the input with most blocks. With dropout, a block must be one run of heads."""
    rank = len(batch)
    lead = most_divided([arrays[name] for name in _MATRICES], rank)
    first_whole = min(first_thick_axis(lead, rank) + 1, rank) if has_dropout else rank
    own = chunks_keeping_whole(lead, range(first_whole, rank + 2))[:rank]
    chunks = [sizes if sum(sizes) == full else (full,) for sizes, full in zip(own, batch, strict=True)]
    key_heads = [arrays[name].shape[-3] for name in _MATRICES[1:]] if rank else []
    if grouped := [heads for heads in key_heads if heads not in (1, batch[-1])]:  # cut only where no group is cut
        step = batch[-1] // math.gcd(*grouped)
        lead_heads = max(own[-1]) * batch[-1] // lead.shape[-3]
        chunks[-1] = regular(batch[-1], -(-lead_heads // step) * step)
    split = [axis for axis, sizes in enumerate(chunks) if len(sizes) > 1]
    if has_dropout and split:
        chunks[: split[-1]] = [regular(size, 1) for size in batch[: split[-1]]]
    return tuple(chunks)


def _require_broadcast(name: str, shape: Shape, batch: Shape) -> None:
    leading = shape[: max(len(shape) - _OWN_AXES.get(name, 2), 0)]
    if len(leading) > len(batch) or any(size not in (1, full) for size, full in zip(leading[::-1], batch[::-1])):  # noqa: B905
        raise ValueError(f"the leading axes of {name} must broadcast to {batch}, got shape {shape}")


def _with_batch_axes(name: str, x: Lazy, rank: int) -> Lazy:
    dense = x.map_blocks(to_dense, dtype=x.dtype, meta=np.empty((0, 0), x.dtype)) if is_scipy(x) else x
    missing = rank + _OWN_AXES.get(name, 2) - x.ndim
    return dense[(None,) * missing] if missing else dense


def _rechunked(x: Lazy, batch: Chunks) -> Lazy:
    leading = [
        (1,) if size == 1 else tuple(part * size // (sum(sizes) or 1) for part in sizes)
        for size, sizes in zip(x.shape, batch, strict=False)
    ]
    return x.rechunk((*leading, *[(size,) for size in x.shape[len(batch) :]]))


def _summed_to(gradient: Lazy, shape: Shape) -> Lazy:
    """Blocks that shared a broadcast input each hold a part of its gradient."""
    added = gradient.ndim - len(shape)
    axes = tuple(axis for axis, size in enumerate((1,) * added + shape) if size != gradient.shape[axis])
    total = gradient.sum(axes, keepdims=True, dtype=gradient.dtype) if axes else gradient
    return total[(0,) * added] if added else total


def _patterns_of_block(patterns: Any, batch: Chunks, index: Shape) -> Any:
    """A block's part of a `coo_array` with a pattern per sample or per head."""
    coords, shape, inside = [*patterns.coords], [*patterns.shape], np.ones(patterns.nnz, bool)
    for axis in range(-patterns.ndim, -2):
        if shape[axis] > 1:
            at, sizes = index[axis], batch[axis + 2]
            coords[axis], shape[axis] = coords[axis] - cached_cumsum(sizes, initial_zero=True)[at], sizes[at]
            inside &= (coords[axis] >= 0) & (coords[axis] < shape[axis])
    return scipy.sparse.coo_array((patterns.data[inside], [each[inside] for each in coords]), tuple(shape))


def _block_options(batch: Chunks, seed: int | None, cells: int, patterns: Any, index: Shape) -> Arguments:
    options: Arguments = {} if seed is None else {"seed": advanced_seed(seed, first_position(batch, index) * cells)}
    return options if patterns is None else options | {"attn_mask": _patterns_of_block(patterns, batch, index)}


def by_heads(call: LazyCall, split: Heads) -> Any:
    # Dask can't hold a SciPy array of more than two axes, so each task takes its part from the whole.
    mask: Any = call.arrays.get("attn_mask")
    patterns = call.arrays.pop("attn_mask") if is_scipy(mask) and mask.ndim > 2 else None
    given = call.make_lazy(*["attn_mask"] * is_scipy(mask))
    examples, shape = call.try_out(), call.result_shape()
    for name in given.keys() & {"dy", "output", "lse"}:
        require_shape(name, given[name], shape[: -1 if name == "lse" else None], "the forward call's result")
    for name in given.keys() - set(_MATRICES):
        _require_broadcast(name, given[name].shape, shape[:-2])
    if patterns is not None:
        operand("attn_mask", patterns)
        _require_broadcast("attn_mask", patterns.shape, shape[:-2])

    arrays = {name: _with_batch_axes(name, x, len(shape) - 2) for name, x in given.items()}
    seed = checked_seed(call.options["seed"]) if call.options["dropout_p"] != 0 else None
    batch = _batch_chunks(shape[:-2], arrays, seed is not None)
    block_options = partial(_block_options, batch, seed, shape[-2] * given["key"].shape[-2], patterns)
    aligned = {name: _rechunked(x, batch) for name, x in arrays.items()}
    cut = Cut((*batch, shape[-2:-1], shape[-1:]), aligned, {}, block_options)
    # A stand-in for the mask has no entries to match an edge_bias.
    mapped = call.mapped(cut, unchecked=("edge_bias", "need_dbias") * ("edge_bias" in given))

    if not call.is_backward:
        results = [mapped.joined(number, example, cut.grid[: example.ndim]) for number, example in enumerate(examples)]
        return results[0] if len(results) == 1 else tuple(results)
    gradients, names = [], (*_MATRICES, "edge_bias" if "edge_bias" in given else "attn_mask")
    for number, (name, example) in enumerate(zip(names, examples, strict=False)):
        own = aligned[name].chunks  # along a broadcast axis, there is a chunk for each block
        chunks = [sizes * (len(cuts) // len(sizes)) for sizes, cuts in zip(own, batch, strict=False)]
        gradient = mapped.joined(number, example, (*chunks, *own[len(batch) :]))
        gradients.append(_summed_to(gradient, given[name].shape))
    return tuple(gradients)
