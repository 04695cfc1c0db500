"""Plans memory from lifetimes: buffers that are never alive at once share their place in one arena."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from sparsenn_kernels.lang.memory import CACHE_LINE

from .views import Buffer


class _Place(NamedTuple):
    start: int
    stop: int
    buffer: Buffer


def plan_arena(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset, and the arena's size. In the order of their birth, they take the first gap."""
    offsets: dict[Buffer, int] = {}
    alive: list[_Place] = []  # by start
    arena_bytes = 0
    for buffer in buffers:
        size = -(-buffer.nbytes // CACHE_LINE) * CACHE_LINE
        alive = [place for place in alive if place.buffer.last_step >= buffer.first_step]
        replaced = buffer.replaces
        if replaced is not None and replaced in offsets and replaced.last_step == buffer.first_step:
            start = offsets[replaced]
            alive = [place for place in alive if place.buffer is not replaced]
        else:
            start = _first_gap(alive, size)
        bisect.insort(alive, _Place(start, start + size, buffer), key=lambda place: place[:2])
        offsets[buffer] = start
        arena_bytes = max(arena_bytes, start + size)
    return offsets, arena_bytes


def _first_gap(alive: list[_Place], size: int) -> int:
    start = 0
    for place in alive:
        if start + size <= place.start:
            break
        start = max(start, place.stop)
    return start
