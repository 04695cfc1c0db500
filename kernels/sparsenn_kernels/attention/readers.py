"""Reads each kind of mask into words, whose bit i allows the ith of at most BLOCK neighbouring keys.

A reader that finds a bias writes it in rows of BLOCK elements, and returns whether any is nonzero.
Bits and biases from `count` on mean nothing.
"""

import math
from typing import Any

from ..lang.memory import highest, lanes_of, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer
from ..lang.vector import maximum, minimum, select, to_bits
from ..routines import routine
from ..runs import load_upto, lower_bound, unequal_bits
from .problem import BLOCK, Block, Floats, Mask, Words


@primitive
def position_of(mask: Mask, head: int, query: int, key: int) -> Any:
    """Return a pair's position in a dense mask."""
    return mask.offsets[head] + query * mask.row_stride + key * mask.column_stride


@primitive
def as_bias(like: Pointer, values: Any) -> Any:
    """Return mask values with -inf as 0. A finite float64 must stay finite in float32."""
    values = select(values == -math.inf, 0, values)
    if values.dtype.itemsize <= like.dtype.itemsize:
        return values
    return select(values == math.inf, values, minimum(highest(like), maximum(0 - highest(like), values)))


@routine
def read_flags(mask: Mask, position: int, step: int, runs: int, count: int, words: Words, bias: Floats) -> int:
    """Read a boolean mask, in runs of `count` keys that lie `step` elements apart."""
    for run in range(runs):
        flags = mask.values + (position + run * step)
        words[run] = unequal_bits(flags, count, 0) if mask.column_stride else select(flags[0] != 0, -1, 0)
    return 0


@routine
def read_bias(mask: Mask, position: int, step: int, runs: int, count: int, words: Words, bias: Floats) -> int:
    nonzero = 0
    for run in range(runs):
        source = mask.values + (position + run * step)
        word = 0
        for at in range(0, count, lanes_of(source)):
            values = load_upto(source + at, count - at) if mask.column_stride else splat(source, source[0])
            word |= to_bits(values != -math.inf) << at
            values = as_bias(bias, values)
            nonzero |= to_bits(values != 0)
            store(bias + (run * BLOCK + at), values)
        words[run] = word
    return 1 if nonzero else 0


@routine
def read_pattern(
    mask: Mask, block: Block, first: int, count: int, follows: int, cursors: Words, words: Words, bias: Floats
) -> int:
    """Read a CSR mask. Leave each query's cursor at its next entry, for a tile that `follows` this one."""
    indptr = mask.indptr + (mask.first_rows[block.head] + block.first)
    edge_bias = mask.values + mask.offsets[block.head]
    for query in range(block.size):
        word = 0
        stop = indptr[query + 1]
        entry = cursors[query] if follows else lower_bound(mask.indices, indptr[query], stop, first)
        while entry < stop and mask.indices[entry] < first + count:
            key = mask.indices[entry] - first
            if mask.has_bias:
                bias[query * BLOCK + key] = as_bias(bias, edge_bias[entry])
            if not mask.has_bias or edge_bias[entry] != -math.inf:
                word |= 1 << key
            entry += 1
        words[query] = word
        cursors[query] = entry
    return mask.has_bias
