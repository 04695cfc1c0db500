"""Estimates how much of the score matrix each path would visit."""

from ..lang.memory import int_scratch, scratch
from ..lang.values import Pointer
from ..lang.vector import count_bits, low_bits, minimum, quotient
from ..runtime.kernel import kernel
from .problem import BLOCK, Problem
from .tile import TILE, find_keys, numbered_block, start_block


@kernel
def survey_blocks(problem: Problem, numbers: Pointer, count: int) -> tuple[int, int, int, int, int]:
    """Over the listed blocks: queries, then pairs in the band, allowed, in tiles, and in partial tiles."""
    like, per_head = problem.query.data, quotient(problem.queries + BLOCK - 1, BLOCK)
    words, cursors, bias = int_scratch(BLOCK), int_scratch(BLOCK), scratch(like, TILE)
    queries = banded = allowed = tiled = partial = 0
    for sample in range(count):
        head = quotient(numbers[sample], per_head)
        block = numbered_block(problem, like, head, numbers[sample] - head * per_head)
        queries += block.size
        start, stop = start_block(problem, block, cursors)
        for first in range(start, stop, BLOCK):
            size = minimum(stop - first, BLOCK)
            keys = find_keys(problem, block, first, size, words, cursors, bias)
            banded += block.size * size
            tiled += block.lanes * keys.size
            if keys.is_partial:
                partial += block.lanes * keys.size
                for index in range(block.size):
                    allowed += count_bits(words[index] & low_bits(keys.size))
            else:
                allowed += block.size * keys.size
    return queries, banded, allowed, tiled, partial
