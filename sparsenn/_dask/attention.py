"""How attention splits into blocks: over the batch and head axes, with each matrix whole."""

import math
from collections.abc import Callable
from typing import Any

import dask.array
import numpy as np
import scipy.sparse

from .._arguments import flag
from .._ops.attention.heads import Layout
from .._ops.attention.masks import check_mask_shape, check_offset_shape
from .._ops.seeds import advanced_seed, checked_seed
from .._storage.operands import require_shape
from .._storage.sparse import Shape
from .blocks import (
    Chunks,
    Lazy,
    Output,
    as_lazy,
    chunks_keeping_whole,
    first_position,
    is_sparse,
    map_op,
    regular,
    try_out,
)

_MATRICES = ("query", "key", "value")
_OWN_AXES = {"lse": 1, "query_offset": 0}  # every other array has two axes after the batch's


def _dense(x: Lazy) -> Lazy:
    return x.map_blocks(_to_array, meta=np.empty((0, 0), x.dtype)) if is_sparse(x) else x


def _to_array(block: Any) -> Any:
    return block.toarray() if scipy.sparse.issparse(block) else block


def _batch_chunks(layout: Layout, inputs: dict[str, Lazy], has_dropout: bool) -> Chunks:
    """Those of the input with most blocks. With dropout, a block must be one run of heads."""
    rank = len(layout.batch)
    lead = max((inputs[name] for name in _MATRICES), key=lambda x: math.prod(x.numblocks[:rank]))
    first_whole = (
        next((axis + 1 for axis, size in enumerate(lead.chunksize[:rank]) if size > 1), rank) if has_dropout else rank
    )
    own = chunks_keeping_whole(lead, range(first_whole, rank + 2))[:rank]
    chunks = [sizes if sum(sizes) == full else (full,) for sizes, full in zip(own, layout.batch, strict=True)]
    grouped = [
        inputs[name].shape[-3] for name in _MATRICES[1:] if rank and inputs[name].shape[-3] not in (1, layout.batch[-1])
    ]
    if grouped:  # cut the heads only where no group is cut
        step = layout.batch[-1] // math.gcd(*grouped)
        lead_heads = max(own[-1]) * layout.batch[-1] // lead.shape[-3]
        chunks[-1] = regular(layout.batch[-1], -(-lead_heads // step) * step)
    split = [axis for axis, sizes in enumerate(chunks) if len(sizes) > 1]
    if has_dropout and split:
        chunks[: split[-1]] = [regular(size, 1) for size in layout.batch[: split[-1]]]
    return tuple(chunks)


def _rechunked(x: Lazy, batch: Chunks) -> Lazy:
    if is_sparse(x):  # a mask, shared by every block
        return x.rechunk(-1)
    leading = [
        (1,) if size == 1 else tuple(part * size // (sum(sizes) or 1) for part in sizes)
        for size, sizes in zip(x.shape, batch, strict=False)
    ]
    return x.rechunk((*leading, *[-1] * (x.ndim - len(batch))))


def _summed_to(gradient: Lazy, shape: Shape) -> Lazy:
    """Blocks that shared a broadcast input each hold a part of its gradient."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return (gradient.sum(axes, keepdims=True, dtype=gradient.dtype) if axes else gradient)[
        (0,) * (gradient.ndim - len(shape))
    ]


def build(op: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    optional = [name for name in ("attn_mask", "output", "lse") if arguments.get(name) is not None]
    optional += ["query_offset"] * (
        np.ndim(arguments["query_offset"]) > 0 or isinstance(arguments["query_offset"], dask.array.Array)
    )
    given = {name: as_lazy(name, arguments[name]) for name in ("dy", *_MATRICES, *optional) if name in arguments}
    layout = Layout(
        given["query"].shape, given["key"].shape, given["value"].shape, flag("enable_gqa", arguments["enable_gqa"])
    )
    for name in given.keys() & {"dy", "output", "lse"}:
        require_shape(
            name, given[name], layout.output_shape[: -1 if name == "lse" else None], "the forward call's result"
        )
    if "attn_mask" in given:
        check_mask_shape(given["attn_mask"].shape, is_sparse(given["attn_mask"]), layout)
    if "query_offset" in given:
        check_offset_shape(given["query_offset"].shape, layout)

    inputs = {}
    for name, x in given.items():
        is_pattern = name == "attn_mask" and is_sparse(x)
        inputs[name] = x if is_pattern else _dense(x)[(None,) * (len(layout.batch) + _OWN_AXES.get(name, 2) - x.ndim)]
    results = try_out(op, inputs, arguments)
    has_dropout = arguments["dropout_p"] != 0
    batch = _batch_chunks(layout, inputs, has_dropout)
    inputs = {name: _rechunked(x, batch) for name, x in inputs.items()}

    def block_options(index: Shape) -> dict[str, Any]:
        if not has_dropout:
            return {}
        head = first_position(batch, index)
        return {"seed": advanced_seed(checked_seed(arguments["seed"]), head * layout.queries * layout.keys)}

    grid = (*batch, (layout.queries,), (layout.value_width,))
    if "dy" not in inputs:
        return map_op(op, inputs, arguments, [Output(result, grid[: result.ndim]) for result in results], block_options)
    outputs = [
        Output(
            result, tuple(own * (len(sizes) // len(own)) for own, sizes in zip(inputs[name].chunks, grid, strict=True))
        )
        for name, result in zip(_MATRICES, results, strict=True)
    ]
    gradients = map_op(op, inputs, arguments, outputs, block_options)
    return tuple(_summed_to(gradient, given[name].shape) for name, gradient in zip(_MATRICES, gradients, strict=True))
