"""Finds a map's pairs, as the fields `ranks` and `lists` of `Pairs`. The sites come as sorted columns."""

import math

import numpy as np

from sparsenn_kernels.points.readers import Readers, Window, find_readers
from sparsenn_kernels.points.search import BIAS, CHUNK, SPARE_SITES, Found, Sites, find_neighbors, list_pairs
from sparsenn_kernels.windows import Slide

from ..._runtime.memory import require_memory
from ..._runtime.threads import run_kernel
from ..._storage.sparse import INT64_MAX, Array
from ..products.panels import ceil_divide
from ..products.workers import INT64, Workers
from ..windows import in_three_axes
from .sites import Side, distinct_side

_TAP_SECONDS = 5e-9  # for one site
_TAPS_AT_ONCE = 32  # so that the table of every site's neighbours stays small beside a large kernel's pairs
_READER_BYTES = 88  # while sorting


def _count_up(edges: Array, taps: int) -> Array:
    """Turns counts, (taps, chunks) and a spare cell, into where each starts. Returns each tap's start, and the end."""
    edges[1:], edges[0] = edges[:-1].cumsum(), 0
    starts: Array = edges[np.arange(taps + 1) * (len(edges[1:]) // taps)]
    return starts


def _lists(starts: Array, first: int = 0) -> Array:
    """For all the sources, from `first` on, and then all the targets."""
    return np.stack([first + starts[:-1], first + starts[-1] + starts[:-1], np.diff(starts)], axis=1)


def _as_words(columns: Array) -> Sites:
    words = np.full((2, columns.shape[1] + SPARE_SITES), INT64_MAX)
    for word, first, second in zip(words[:, :-SPARE_SITES], columns[::2], columns[1::2], strict=True):
        np.left_shift(first, 32, out=word, dtype=np.int64)
        word += BIAS
        word += second
    return Sites(words[0], words[1], columns.shape[1])


def _search(sites: Sites, shifts: Array, held: int) -> tuple[Array, Array]:
    """Some taps' ranks, which will follow so many others, and their lists."""
    taps, chunks = len(shifts), ceil_divide(sites.number, CHUNK)
    found = Found(np.empty(sites.number * taps, np.int32), np.zeros(taps * chunks + 1, np.int64), taps)
    seconds = sites.number * taps * _TAP_SECONDS
    Workers(find_neighbors, chunks, seconds, (4 * taps, INT64))(sites, shifts, int(abs(shifts).max()), found)
    starts = _count_up(found.edges, taps)
    require_memory("listing the pairs", 8 * (held + 2 * starts[-1]))
    ranks = np.empty((2, starts[-1]), np.int32)
    run_kernel(list_pairs, (found, chunks, *ranks), chunks, seconds / 4)
    return ranks.reshape(-1), _lists(starts, held)


def submanifold_pairs(columns: Array, slides: list[Slide]) -> tuple[Array, Array]:
    """Only the first half of the taps is searched. The middle joins each site to itself, and the rest are mirrored."""
    window, sites = in_three_axes(slides), _as_words(columns)
    half = math.prod(kernel := [slide.kernel for slide in window]) // 2
    taps = np.stack(np.unravel_index(np.arange(half), kernel), axis=1, dtype=np.int64)
    shifts = taps * [slide.dilation for slide in window] - [slide.before for slide in window]
    ranks, lists = [np.arange(sites.number, dtype=np.int32)], np.empty((2 * half + 1, 3), np.int64)
    held = sites.number
    for first in range(0, half, _TAPS_AT_ONCE):
        some = slice(first, min(first + _TAPS_AT_ONCE, half))
        found, lists[some] = _search(sites, shifts[some], held)
        ranks.append(found)
        held += len(found)
    lists[half], lists[:half:-1] = (0, 0, sites.number), lists[:half, [1, 0, 2]]
    return np.concatenate(ranks), lists


def spreading_pairs(inputs: Side, columns: Array, slides: list[Slide]) -> tuple[Side, Array, Array]:
    """With the output's sites."""
    for slide, cells in zip(slides, inputs.coordinates.T[1:], strict=True):
        if slide.windows > BIAS and (int(cells.max(initial=0)) + slide.before) // slide.stride >= BIAS:
            raise ValueError(f"the sites that read row {cells.argmax()} don't fit int32; use less padding")
    window, sites = Window(*in_three_axes(slides)), columns.shape[1]
    kernel, chunks = [slide.kernel for slide in window], ceil_divide(sites, CHUNK)
    taps, nothing = math.prod(kernel), np.empty(0, np.int32)
    run = Workers(
        find_readers, chunks, sites * (taps / 4 + sum(kernel)) * _TAP_SECONDS, (taps + 2 * sum(kernel), INT64)
    )
    run(columns, sites, window, Readers(edges := np.zeros(taps * chunks + 1, np.int64), nothing, nothing, 0))
    starts = _count_up(edges, taps)
    require_memory("finding the output sites", _READER_BYTES * (pairs := int(starts[-1])))
    ranks, readers = np.empty((2, pairs), np.int32), np.empty((4, pairs), np.int32)
    if pairs:
        run(columns, sites, window, Readers(edges, ranks[0], readers, pairs))
    outputs = distinct_side(readers, tuple([slide.windows for slide in slides]), ranks[1])
    return outputs, ranks.reshape(-1), _lists(starts)
