"""Which of a tile's keys each query of a block may see."""

from typing import Any, NamedTuple

import numpy as np

from ..lang.memory import lanes_of, load, load_like, splat, store
from ..lang.staging import primitive
from ..lang.values import INT64, Pointer, Vector, as_vector
from ..lang.vector import leading_zeros, low_bits, minimum, select, trailing_zeros
from ..routines import call, routine
from .problem import BLOCK, DENSE, NO_MASK, PATTERN, Block, Floats, Mask, Words, band_of
from .readers import position_of


class Keys(NamedTuple):
    """The keys of a tile, less those at either end that no query of the block may see."""

    first: int
    size: int
    trimmed: int  # how many were left off the front
    is_partial: int
    is_biased: int


@primitive
def _packed(*fields: Any) -> Any:
    """Return the last four fields of `Keys` as the bytes of one word, which a routine can return."""
    return sum(as_vector(field, INT64, None) << 8 * place for place, field in enumerate(fields))


@primitive
def keys_fields(first: int, found: int) -> tuple[int, int, int, int, int]:
    """Return the `Keys` of the tile at `first`, given `find_keys`'s result. A whole tile's is its size."""
    size, trimmed, is_partial, is_biased = ((found >> 8 * place) & 255 for place in range(4))
    return first + trimmed, size, trimmed, is_partial, is_biased


@routine
def find_keys(
    mask: Mask, block: Block, first: int, count: int, follows: int, cursors: Words, words: Words, bias: Floats
) -> Any:
    """Find which keys of a tile each query may see, and return `Keys`, packed.

    For a partial tile, bit j of `words[i]` allows its jth key to query i. `bias` is filled as queries × keys.
    """
    low, high = band_of(mask, block.head, block.first)
    low = low - first  # these two bound the first query's keys, within the tile
    high = high - first
    is_biased = 0
    if mask.kind == PATTERN:
        is_biased = call(mask.read, mask, block, first, count, follows, cursors, words, bias)
    elif mask.kind == DENSE:
        position = position_of(mask, block.head, block.first, first)
        is_biased = call(mask.read, mask, position, mask.row_stride, block.size, count, words, bias)
    elif low + (block.size - 1) * mask.band_slope <= 0 and high >= count:
        return count

    by_any = 0
    by_all = -1
    for query in range(block.size):
        moved = query * mask.band_slope
        word = low_bits(count) & low_bits(high + moved) & ~low_bits(low + moved)
        if mask.kind != NO_MASK:
            word &= words[query]
        words[query] = word
        by_any = by_any | word
        by_all = by_all & word
    if by_any == 0:
        return 0
    trimmed = trailing_zeros(by_any)
    stop = 64 - leading_zeros(by_any)
    for query in range(block.lanes):
        words[query] = words[query] >> trimmed if query < block.size else 0
    return _packed(stop - trimmed, trimmed, by_all != low_bits(stop) & ~low_bits(trimmed), is_biased)


@primitive
def _lane_words(like: Vector, words: Pointer, skipped: int) -> Vector:
    """Return each lane's word from bit `skipped` on, in lanes as wide as `like`'s."""
    return as_vector(load_like(like, words) >> skipped, np.dtype(f"i{like.dtype.itemsize}"), None)


@routine
def exclude(tile: Floats, keys: int, lanes: int, words: Words, value: float) -> None:
    """Overwrite the pairs that `words` doesn't allow, in a tile of keys × queries."""
    filler = splat(tile, value)
    for column in range(0, lanes, lanes_of(tile)):
        for start in range(0, keys, 32):
            bits = _lane_words(filler, words + column, start)
            for key in range(start, minimum(start + 32, keys)):
                at = tile + (key * BLOCK + column)
                store(at, select((bits & 1) != 0, load(at), filler))
                bits = bits >> 1
