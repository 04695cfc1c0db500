"""The step of attention."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from sparsenn_kernels.attention import frozen as kernels
from sparsenn_kernels.products.lists import microkernel_table
from sparsenn_kernels.targets import tuning

from ..._ops.products.panels import block_cells, ceil_divide, evenly, lanes_for
from ..._ops.products.workers import Workers
from ..._storage.operands import FLOAT32
from ..._storage.sparse import Shape
from .binding import Binding, dense_strides
from .tokens import Kept

_SECONDS_PER_PRODUCT = 2e-11
_NOTHING = np.zeros(1, np.int64)


def _stack(x: Tensor) -> kernels.Stack:
    sample, head, row = (stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.stride(), strict=False))
    return kernels.Stack(x.numpy(), sample, head, row, x.stride(3))


def _mask(binding: Binding, mask: Tensor | None, keys: int, dtype: type) -> kernels.Stack:
    """Floats are made contiguous along the keys, once for all the layers that share them."""
    if mask is None:
        return kernels.Stack(np.zeros(1, dtype), 0, 0, 0, 1)
    mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, -1, keys)
    if mask.is_floating_point() and mask.stride(3) != 1:
        mask = binding.laid_out(mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])])
    return _stack(mask)


def _by_tokens(binding: Binding, x: Tensor) -> Tensor:
    """With one step from each token to the next, whatever its sample."""
    is_even = len(x) == 1 or x.stride(0) == x.shape[2] * x.stride(2)
    return x if is_even else binding.laid_out(x, dense_strides(x.shape, (0, 2, 1, 3)))


def attend(
    binding: Binding,
    *,
    shape: Shape,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor | None,
    addends: list[Tensor],
    scale: float | None,
    fill: float = -math.inf,
    is_causal: bool = False,
    is_key_flipped: bool = False,
    tokens: Any = None,
) -> Tensor:
    samples, heads, queries, value_width = shape
    key = key.transpose(2, 3) if is_key_flipped else key
    query = query if query.stride(3) == 1 else binding.laid_out(query)
    y = binding.new(shape, dense_strides(shape, (0, 2, 1, 3)))  # as the next linear layer reads it
    keys, width = key.shape[2:]

    bias, addend = [*addends, None, None][:2]
    stacks = [
        _mask(binding, mask, keys, dtype)
        for mask, dtype in [(allowed, np.bool_), (bias, np.float32), (addend, np.float32)]
    ]
    masks = kernels.Masks(*stacks, allowed is not None, bias is not None, addend is not None, fill)  # type: ignore[call-arg, arg-type]
    packing = kernels.Tokens(False, _NOTHING, _NOTHING)
    if tokens and (kept := Kept(*tokens)).skips:
        _, _, positions, starts = kept.parts()
        packing, (query, key, value) = (
            kernels.Tokens(True, starts, positions),
            [_by_tokens(binding, x) for x in (query, key, value)],
        )

    # Keys that overflow the cache are read once for a wide band. Otherwise a narrow one keeps its scores closer.
    height, lanes = tuning().tile_rows, lanes_for(FLOAT32)
    band = evenly(queries, height * (8 if keys * (width + value_width) > block_cells(FLOAT32) else 2), height)
    strip, scale = tuning().tile_registers * lanes, 1 / math.sqrt(width) if scale is None else scale
    sizes = kernels.Sizes(
        heads, heads // key.shape[1], queries, keys, width, value_width, band, height, strip, scale, is_causal
    )
    seconds = samples * heads * (queries + height) * (keys + lanes) * (width + value_width) * _SECONDS_PER_PRODUCT
    count, loops = (
        samples * heads * ceil_divide(queries, band),
        microkernel_table(FLOAT32, set(range(lanes, strip + 1, lanes))),
    )
    workers = Workers(kernels.attend_frozen, count, seconds, *kernels.workspace(sizes, FLOAT32))
    workers(tuple(map(_stack, (query, key, value, y))), masks, packing, sizes, loops)
    return y
