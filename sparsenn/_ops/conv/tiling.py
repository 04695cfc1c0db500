"""Cuts a gather's windows into tiles whose staged source stays in cache."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sparsenn_kernels.conv.geometry import Gather, Track, staged_cells, tap_pitch, taps_of, tiles_along
from sparsenn_kernels.conv.packing import Panels
from sparsenn_kernels.products.lists import MAX_OFFSET
from sparsenn_kernels.products.panels import WORD
from sparsenn_kernels.targets import tuning

from ..._planning.costs import Work, add_work
from ..._storage.operands import DType
from ..products.panels import ceil_divide, copy_work, evenly, round_up
from .geometry import tracks_of, windows_of, with_tracks

_SHORTEST_CUT_LINE = 64
_BYTES_PER_SEGMENT = 200  # as Python's objects, and then in an array


def is_plain(track: Track) -> bool:
    """Return whether each window along this axis is one cell, and each cell one window."""
    return (track.taps, track.stride, track.before, track.size) == (1, 1, 0, track.windows)


def with_long_lines(gather: Gather) -> Gather:
    """Merge the height into the width if windows are single cells along both, as in a 1 x 1 convolution."""
    height = gather.height
    width = gather.width
    steps = (width.size * width.source_step, width.size * width.target_step)
    if not (is_plain(height) and is_plain(width) and (height.source_step, height.target_step) == steps):
        return gather
    cells = height.size * width.size
    return gather._replace(height=height._replace(size=1, windows=1), width=width._replace(size=cells, windows=cells))


class Tiling(NamedTuple):
    gather: Gather  # with each track's `tile`, `by_tap` and `pitch` set
    tiles: int
    windows: int  # in a whole tile
    staged: int  # elements, in whole words and with room to read past the end

    @property
    def lines(self) -> int:
        return self.windows // self.gather.width.tile

    @property
    def lies_as_staged(self) -> bool:
        """Whether every tile lies in the source as it would be staged."""
        batch, depth, height, width = tracks = tracks_of(self.gather)
        channels = self.gather.channels
        is_dense = (channels.groups, channels.source_step, width.source_step) == (1, 1, channels.inputs)
        is_one_run = depth.size == height.size == 1 and (batch.tile == 1 or batch.source_step == batch.pitch)
        return is_dense and is_one_run and all(map(is_plain, tracks))

    def source_work(self, channels: int, times: float, dtype: DType) -> Work:
        """Return the work of staging so many channels of every tile, so many times."""
        width = self.gather.width
        cells = self.tiles * times * self.staged
        length = width.tile if width.by_tap else min(width.size, staged_cells(width, width.tile))
        steps = (width.source_step * (width.stride if width.by_tap else 1), self.gather.channels.source_step)
        sides = (1, length * channels) if steps == (channels, 1) else (length, channels)
        work = copy_work(cells, dtype, target_steps=(channels, 1), source_steps=steps, sides=sides)
        return add_work(work, {"staged_lines": cells / length / channels})

    def target_work(self, channels: int, cells: float, dtype: DType, *, is_transposed: bool = False) -> Work:
        """Return the work of copying so many cells to or from the target, `channels` at a time."""
        height = self.gather.height
        width = self.gather.width
        length = width.tile * (height.tile if height.target_step == width.tile * width.target_step else 1)
        steps = (width.target_step, self.gather.channels.target_step)
        return copy_work(cells, dtype, (1, 0) if is_transposed else (0, 1), steps, (length, channels))


def _tiled(gather: Gather, most_windows: int, pitch: int, unit: int) -> Tiling:
    """Return tiles that take as many windows as they may along the width, then along the height, and so on."""
    is_tall = gather.height.taps > 1 and gather.height.windows > 1  # long, flat tiles would be mostly halo
    tracks = []
    windows_left = most_windows
    for axis, track in enumerate(reversed(tracks_of(gather))):
        is_width = axis == 0
        most = windows_left
        if is_width and is_tall:
            most = min(most, max(most_windows // 8, _SHORTEST_CUT_LINE))
        is_cut_line = is_width and track.windows > most >= 2 * unit
        tile = evenly(track.windows, max(most, 1), unit if is_cut_line else 1)
        by_tap = track.taps * tile < staged_cells(track._replace(tile=tile), tile)
        tracks.append(track._replace(tile=tile, pitch=pitch, by_tap=by_tap))
        windows_left //= tile
        pitch *= staged_cells(tracks[-1], tile)
    return Tiling(
        gather=with_tracks(gather, tracks[::-1]),
        tiles=math.prod(map(tiles_along, tracks)),
        windows=math.prod([track.tile for track in tracks]),
        staged=round_up(pitch, WORD) + WORD,
    )


def tiling_for(
    gather: Gather, *, most_windows: int, pitch: int, most_staged: int, fewest_tiles: int = 1, unit: int = 1
) -> Tiling:
    """Return the largest tiles within these bounds. A staged cell has `pitch` elements. Lines are cut in `unit`s."""
    most_windows = max(min(most_windows, ceil_divide(windows_of(gather), fewest_tiles)), 1)
    tiling = _tiled(gather, most_windows, pitch, unit)
    while tiling.staged > most_staged and most_windows > 1:
        most_windows = min(most_windows, tiling.windows) * 3 // 4
        tiling = _tiled(gather, most_windows, pitch, unit)
    return tiling


def _meets_padding(track: Track) -> bool:
    return track.before > 0 or staged_cells(track, track.windows) - track.before > track.size


def in_place_tiling(gather: Gather, most_windows: int, fewest_tiles: int) -> Tiling | None:
    """Return tiles that need no staging, if the source has its channels last and no window meets the padding."""
    if gather.channels.source_step != 1 or any(map(_meets_padding, tracks_of(gather))):
        return None
    tiling = tiling_for(
        gather, most_windows=most_windows, pitch=0, most_staged=WORD, fewest_tiles=fewest_tiles, unit=tuning().tile_rows
    )
    tracks = [track._replace(pitch=track.source_step, by_tap=False) for track in tracks_of(tiling.gather)]
    return tiling._replace(gather=with_tracks(gather, tracks), staged=0)


def run_length(gather: Gather, spread: int) -> int:
    """Return how much of the depth is contiguous in a staged tile."""
    width = gather.width
    return gather.channels.inputs * (width.taps if spread == 1 and tap_pitch(width) == gather.channels.inputs else 1)


def _run_offsets(gather: Gather, spread: int) -> Iterator[int]:
    """Yield where each contiguous run of a window starts."""
    depth = gather.depth
    height = gather.height
    width = gather.width
    across = width.taps * gather.channels.inputs // run_length(gather, spread) // spread
    for layer, line, column in np.ndindex(depth.taps, height.taps, across):
        yield layer * tap_pitch(depth) + line * tap_pitch(height) + column * tap_pitch(width)


def table_bytes(gather: Gather, longest_segment: int, spread: int = 1) -> int:
    """Return the most memory that `panels_of` takes."""
    depth = taps_of(gather) // spread * gather.channels.inputs
    segments = depth // run_length(gather, spread) + 2 * ceil_divide(depth, longest_segment)
    return _BYTES_PER_SEGMENT * segments


def panels_of(
    gather: Gather,
    panel_depth: int,
    *,
    longest_segment: int = 0,
    spread: int = 1,
    splits_segments: bool = False,
    for_lists: bool = False,
) -> Panels:
    """Cut (tap, input) into contiguous segments, and group those in panels of at most `panel_depth`.

    With `splits_segments` every panel but the last is full. With `for_lists` a panel also ends where its offsets
    would no longer fit a list's entries.
    """
    longest_segment = longest_segment or panel_depth
    length = run_length(gather, spread)
    segments: list[tuple[int, int]] = []  # (offset, length)
    edges = [(0, 0)]  # (first segment, first index along the depth)
    done = 0
    for offset in _run_offsets(gather, spread):
        end = offset + length
        while offset < end:
            first_segment, start = edges[-1]
            size = min(end - offset, longest_segment)
            free = start + panel_depth - done
            is_too_far = done > start and not 0 <= offset - segments[first_segment][0] <= MAX_OFFSET - size
            if free == 0 or (size > free and not splits_segments) or (is_too_far and for_lists):
                edges.append((len(segments), done))
                free = panel_depth
            size = min(size, free)
            segments.append((offset, size))
            offset += size
            done += size
    return Panels(np.array(segments, np.int64), np.array([*edges, (len(segments), done)], np.int64), len(edges))


def strips_of(gather: Gather, width: int) -> Panels:
    """Cut (tap, input) into panels of one segment each."""
    length = run_length(gather, 1)
    segments = [
        (offset + at, min(length - at, width)) for offset in _run_offsets(gather, 1) for at in range(0, length, width)
    ]
    edges = list(enumerate(accumulate([size for _, size in segments], initial=0)))
    return Panels(np.array(segments, np.int64), np.array(edges, np.int64), len(segments))
