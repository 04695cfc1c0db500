"""Plans memory from lifetimes: buffers that are never alive at once share their place in one arena."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from sparsenn_kernels.lang.memory import CACHE_LINE

from .views import Buffer


class _Extent(NamedTuple):
    """The bytes that a buffer takes, and until when."""

    start: int
    stop: int
    last_step: int


def plan_arena(buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Return each buffer's offset, and the arena's size. In the order of their birth, they take the first gap."""
    extents: dict[Buffer, _Extent] = {}
    alive: list[_Extent] = []  # sorted
    step = None
    for buffer in buffers:
        if buffer.first_step != step:
            step = buffer.first_step
            alive = [extent for extent in alive if extent.last_step >= step]
        size = -(-buffer.nbytes // CACHE_LINE) * CACHE_LINE
        replaced = None if buffer.replaces is None else extents.get(buffer.replaces)
        if replaced is not None and replaced.last_step == step:
            alive = [extent for extent in alive if extent is not replaced]
            start = replaced.start
        else:
            start = _first_gap(alive, size)
        extents[buffer] = _Extent(start, start + size, buffer.last_step)
        bisect.insort(alive, extents[buffer])
    offsets = {buffer: extent.start for buffer, extent in extents.items()}
    return offsets, max([extent.stop for extent in extents.values()], default=0)


def _first_gap(alive: list[_Extent], size: int) -> int:
    start = 0
    for extent in alive:
        if start + size <= extent.start:
            break
        if extent.stop > start:
            start = extent.stop
    return start
