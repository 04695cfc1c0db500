"""Estimates how much of the score matrix a call visits."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sparsenn_kernels.attention.masks import find_keys
from sparsenn_kernels.attention.problem import BLOCK
from sparsenn_kernels.attention.survey import survey_blocks
from sparsenn_kernels.lang.target import vector_bytes

from ..._storage.sparse import coarse
from .call import Call, Given

_GOLDEN = (math.sqrt(5) - 1) / 2
_MOST_SURVEYED = 16


class Pairs(NamedTuple):
    """Numbers of (query, key) pairs, over all heads."""

    banded: int  # in the tiles that the band reaches
    allowed: int
    tiled: int  # in the tiles that are computed, spare lanes included
    partial: int  # in those of them that exclude any


def _rounded(*counts: float) -> Pairs:
    """So that calls of about the same work share a plan."""
    return Pairs(*[coarse(round(count)) for count in counts])


def lanes_per_query(call: Call) -> float:
    lanes = vector_bytes() // call.compute.itemsize
    queries = max(call.layout.queries, 1)
    return -(-queries // lanes) * lanes / queries


def _keys_below(edge: float, queries: int, keys: int) -> float:
    """Return the sum over queries i of clip(i + edge, 0, keys), as an integral."""

    def area(end: float) -> float:
        inside = min(max(end, 0), keys)
        return inside * inside / 2 + max(end - keys, 0) * keys

    return area(edge + queries - 0.5) - area(edge - 0.5)


def _in_band(call: Call, offset: int) -> Pairs:
    layout = call.layout
    low, high = call.band.edges(offset, call.layout)

    def pairs(margin: float) -> float:
        if not call.band_slope:
            return call.rows * max(min(high, layout.keys) - max(low, 0), 0)
        below_high, below_low = (
            _keys_below(edge, layout.queries, layout.keys) for edge in (high + margin, low - margin)
        )
        return layout.heads * max(below_high - below_low, 0)

    allowed = pairs(0)
    banded = pairs((min(layout.queries, BLOCK) - 1) / 2)  # a block visits any of its queries' keys
    spare = lanes_per_query(call)
    return _rounded(banded, allowed, banded * spare, min(2 * max(banded - allowed, 0), banded) * spare)


def _pattern_entries(call: Call) -> int:
    mask = call.forms.mask
    assert mask is not None
    return mask.entries * call.layout.heads // (math.prod(mask.shape[:-2]) or 1)


def unsurveyed(call: Call) -> Pairs:
    """From the forms alone: a mask is taken to empty no tile, and a band to empty none either."""
    every = call.rows * call.layout.keys
    tiled = round(every * lanes_per_query(call))
    is_masked = call.forms.mask is not None
    return Pairs(every, _pattern_entries(call) if call.has_pattern else every, tiled, tiled * is_masked)


def _spread(count: int, samples: int) -> list[int]:
    """Return positions in steps of the golden ratio, which fall in no pattern of heads or rows."""
    return [int((0.5 + sample * _GOLDEN) % 1 * count) for sample in range(samples)]


def _band_surveyor(call: Call) -> Callable[[Given], Pairs]:
    in_band = lru_cache(maxsize=1)(lambda offset: _in_band(call, offset))

    def survey(given: Given) -> Pairs:
        if given.offsets is None:
            return in_band(given.offset)
        offsets = given.offsets
        places = _spread(offsets.size, min(offsets.size, _MOST_SURVEYED))
        return in_band(sum(int(offsets[np.unravel_index(place, offsets.shape)]) for place in places) // len(places))

    return survey


def surveyor(call: Call) -> Callable[[Given], Pairs]:
    """Return a survey of a few whole blocks of the mask, or else of the offset. The call isn't empty."""
    layout = call.layout
    mask = call.forms.mask
    if mask is None:
        return _band_surveyor(call)
    blocks = layout.heads * call.blocks_per_head
    count = min(blocks // 64 + 1 + (blocks >= 8), _MOST_SURVEYED)
    if call.has_pattern:  # a block costs a pass over its tiles, however few the entries
        count = min(count, 1 + _pattern_entries(call) // (10 * layout.keys + 1))
    numbers = np.array(_spread(blocks, count), np.int64)
    like = np.empty(0, call.compute)
    make_mask = call.mask_maker(False)

    def survey(given: Given) -> Pairs:
        find = find_keys.address(compute=call.compute)
        queries, *found = survey_blocks(make_mask(given), find, like, layout.queries, layout.keys, numbers, count)
        estimate = _rounded(*[pairs * call.rows / queries for pairs in found])
        if call.has_pattern and call.band.is_open:
            entries = _pattern_entries(call)
            return estimate._replace(allowed=entries, tiled=max(estimate.tiled, entries))
        return estimate

    return survey
