"""Which keys a query may see, and the bias on their scores."""

import math
from typing import Any

from ..lang.jit import helper, inlined
from ..lang.memory import highest, lanes_of, load_first, load_like, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector
from ..lang.vector import low_bits, maximum, minimum, select, to_bits, trailing_zeros, without_lowest_bit
from ..runs import lower_bound, unequal_bits
from .problem import BIAS32, BIAS64, BLOCK, FLAGS, PATTERN, Mask, Problem

LIST_KEYS = 256
LIST_CAPACITY = LIST_KEYS + 2 * BLOCK


@inlined
def band_of(problem: Problem, head: int, query: int) -> tuple[int, int]:
    band = problem.mask.band
    return maximum(query + band[2 * head], 0), minimum(query + band[2 * head + 1], problem.keys)


@inlined
def has_bias(mask: Mask) -> bool:
    return mask.kind == BIAS32 or mask.kind == BIAS64


@primitive
def _as_bias(like: Pointer, values: Any) -> Any:
    """Mask values, with -inf as 0. A finite float64 must stay finite in float32."""
    values = select(values == -math.inf, 0, values)
    if values.dtype.itemsize <= like.dtype.itemsize:
        return values
    return select(values == math.inf, values, minimum(highest(like), maximum(0 - highest(like), values)))


@inlined
def _read_bias(source: Pointer, stride: int, count: int, bias: Pointer) -> tuple[int, bool]:
    lanes, word, nonzero = lanes_of(source), 0, 0
    for at in range(0, count, lanes):
        values: Vector = splat(source, source[0])
        if stride:
            values = load_like(values, source + at) if at + lanes <= count else load_first(source + at, count - at)
        word |= to_bits(values != -math.inf) << at
        values = _as_bias(bias, values)
        nonzero |= to_bits(values != 0)
        store(bias + at, values)
    return word, nonzero != 0


@inlined
def read_dense_mask(mask: Mask, head: int, query: int, first: int, count: int, bias: Pointer) -> tuple[int, bool]:
    """Of at most BLOCK keys: a word whose bit i allows key first + i, and whether any has a nonzero bias.

    A float mask also fills `bias`. Bits from `count` on mean nothing.
    """
    if mask.kind != FLAGS and not has_bias(mask):
        return -1, False
    at = mask.offsets[head] + query * mask.row_stride + first * mask.column_stride
    if mask.kind == BIAS32:
        return _read_bias(mask.bias32 + at, mask.column_stride, count, bias)
    if mask.kind == BIAS64:
        return _read_bias(mask.bias64 + at, mask.column_stride, count, bias)
    if mask.column_stride:
        return unequal_bits(mask.flags + at, count, 0), False
    return -1 if mask.flags[at] else 0, False


@inlined
def first_entry(mask: Mask, query: int, key: int) -> int:
    """The first entry of a pattern's row at or after a key."""
    start: int = mask.indptr[query]
    return start if key <= 0 else lower_bound(mask.indices, start, mask.indptr[query + 1], key)


@helper
def list_keys(
    mask: Mask, head: int, query: int, first: int, stop: int, keys: Pointer, bias: Pointer
) -> tuple[int, int]:
    """Lists about LIST_KEYS allowed keys of [first, stop), with their bias. Returns (count, where to go on)."""
    count = 0
    if mask.kind == PATTERN:
        entry, end = first_entry(mask, query, first), mask.indptr[query + 1]
        if entry < end and mask.indices[end - 1] >= stop:
            end = first_entry(mask, query, stop)
        count = minimum(end - entry, LIST_KEYS)
        for index in range(count):
            keys[index] = mask.indices[entry + index]
        return count, stop if entry + count == end else keys[count - 1] + 1
    while first < stop and count < LIST_KEYS:
        size, start = minimum(stop - first, BLOCK), count
        word = read_dense_mask(mask, head, query, first, size, bias + start)[0] & low_bits(size)
        if word == -1:
            for index in range(BLOCK):
                keys[start + index] = first + index
            count, word = count + BLOCK, 0
        while word:
            index = trailing_zeros(word)
            keys[count] = first + index
            if has_bias(mask):
                bias[count] = bias[start + index]
            count += 1
            word = without_lowest_bit(word)
        first += size
    return count, first
