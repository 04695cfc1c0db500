"""Estimates how much of the score matrix each path would visit."""

from ..lang.memory import int_scratch, scratch
from ..lang.values import Pointer
from ..lang.vector import count_bits, low_bits, maximum, minimum, quotient
from ..routines import call
from ..runtime.kernel import kernel
from .masks import Keys, keys_fields
from .problem import BLOCK, TILE, Block, Mask, band_of, padded

_MOST_TILES = 1024  # of one block; beyond that, each that is read stands for several


@kernel
def survey_blocks(
    mask: Mask, find_keys: int, like: Pointer, queries: int, keys: int, numbers: Pointer, count: int
) -> tuple[int, float, float, float, float]:
    """Over the listed blocks: queries, then pairs in the band, allowed, in tiles, and in partial tiles."""
    per_head = quotient(queries + BLOCK - 1, BLOCK)
    words = int_scratch(BLOCK)
    cursors = int_scratch(BLOCK)
    bias = scratch(like, TILE)
    rows = 0
    banded = 0.0
    allowed = 0.0
    tiled = 0.0
    partial = 0.0
    for sample in range(count):
        head = quotient(numbers[sample], per_head)
        query = (numbers[sample] - head * per_head) * BLOCK
        size = minimum(queries - query, BLOCK)
        block = Block(head, query, size, padded(like, size))
        rows = rows + size
        start = maximum(band_of(mask, head, query)[0], 0)
        stop = minimum(band_of(mask, head, query + size - 1)[1], keys)
        weight = quotient(maximum(stop - start, 0), _MOST_TILES * BLOCK) + 1
        for first in range(start, stop, weight * BLOCK):
            length = minimum(stop - first, BLOCK)
            follows = weight == 1 and first > start
            found = Keys(
                *keys_fields(first, call(find_keys, mask, block, first, length, follows, cursors, words, bias))
            )
            pairs = size * found.size
            if found.is_partial:
                partial += weight * block.lanes * found.size
                pairs = 0
                for index in range(size):
                    pairs += count_bits(words[index] & low_bits(found.size))
            banded += weight * size * length
            tiled += weight * block.lanes * found.size
            allowed += weight * pairs
    return rows, banded, allowed, tiled, partial
