"""Cuts a gather's windows into tiles whose staged source stays in cache."""

import math
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sparsenn_kernels.conv.geometry import Gather, Track, staged_cells, tap_pitch, taps_of, tiles_along
from sparsenn_kernels.conv.packing import Panels
from sparsenn_kernels.products.lists import REACH
from sparsenn_kernels.products.panels import WORD
from sparsenn_kernels.targets import tuning

from ..._planning.costs import Work, add_work
from ..._storage.operands import DType
from ..products.panels import ceil_divide, copy_work, evenly, round_up
from .geometry import tracks_of, windows_of

_SHORTEST_CUT_LINE = 64
_BYTES_PER_SEGMENT = 200  # as Python's objects, and then in an array


def _is_plain(track: Track) -> bool:
    return (track.taps, track.stride, track.before, track.size) == (1, 1, 0, track.windows)


def with_long_lines(gather: Gather) -> Gather:
    """Joins the height to the width where neither has a window to speak of, as in a 1 x 1 convolution."""
    height, width = gather.height, gather.width
    steps = (width.size * width.source_step, width.size * width.target_step)
    if not (_is_plain(height) and _is_plain(width) and (height.source_step, height.target_step) == steps):
        return gather
    cells = height.size * width.size
    return gather._replace(height=height._replace(size=1, windows=1), width=width._replace(size=cells, windows=cells))


class Tiling(NamedTuple):
    gather: Gather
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
        return is_dense and is_one_run and all(map(_is_plain, tracks))

    def source_work(self, channels: int, times: float, dtype: DType) -> Work:
        """Of staging every tile so many times."""
        width = self.gather.width
        cells, length = (
            self.tiles * times * self.staged,
            width.tile if width.by_tap else min(width.size, staged_cells(width, width.tile)),
        )
        steps = (width.source_step * (width.stride if width.by_tap else 1), self.gather.channels.source_step)
        is_flat = steps == (channels, 1)
        work = copy_work(cells, dtype, (channels, 1), steps, (1, length * channels) if is_flat else (length, channels))
        return add_work(work, {"staged_lines": cells / length / channels})

    def target_work(self, channels: int, cells: float, dtype: DType, is_transposed: bool = False) -> Work:
        """Of exchanging so many cells with the target, some channels at a time."""
        height, width = self.gather.height, self.gather.width
        length = width.tile * (height.tile if height.target_step == width.tile * width.target_step else 1)
        steps = (width.target_step, self.gather.channels.target_step)
        return copy_work(cells, dtype, (1, 0) if is_transposed else (0, 1), steps, (length, channels))


def _tiled(gather: Gather, most_windows: int, pitch: int, unit: int) -> Tiling:
    """Takes as many windows as it may along the width, then the height, and so on."""
    tracks, left = [], most_windows
    is_tall = gather.height.taps > 1 and gather.height.windows > 1  # long, flat tiles would be mostly halo
    for axis, track in enumerate(reversed(tracks_of(gather))):
        most = min(left, max(most_windows // 8, _SHORTEST_CUT_LINE)) if axis == 0 and is_tall else left
        is_cut_line = axis == 0 and track.windows > most >= 2 * unit
        track = track._replace(tile=evenly(track.windows, max(most, 1), unit if is_cut_line else 1))
        track = track._replace(pitch=pitch, by_tap=track.taps * track.tile < staged_cells(track, track.tile))
        tracks.append(track)
        left, pitch = left // track.tile, pitch * staged_cells(track, track.tile)
    tiles, windows = math.prod(map(tiles_along, tracks)), math.prod([track.tile for track in tracks])
    return Tiling(Gather(*reversed(tracks), *gather[4:]), tiles, windows, round_up(pitch, WORD) + WORD)  # type: ignore[call-arg, arg-type]


def tiling_for(
    gather: Gather, most_windows: int, pitch: int, most_staged: int, fewest_tiles: int = 1, unit: int = 1
) -> Tiling:
    """The largest tiles within these bounds, for staged cells of `pitch` elements. Lines are cut in whole `unit`s."""
    most_windows = max(min(most_windows, ceil_divide(windows_of(gather), fewest_tiles)), 1)
    while (tiling := _tiled(gather, most_windows, pitch, unit)).staged > most_staged and most_windows > 1:
        most_windows = min(most_windows, tiling.windows) * 3 // 4
    return tiling


def _meets_padding(track: Track) -> bool:
    return track.before > 0 or staged_cells(track, track.windows) - track.before > track.size


def in_place_tiling(gather: Gather, most_windows: int, fewest_tiles: int) -> Tiling | None:
    """For reading the windows where they lie, if their channels are contiguous and none meets the padding."""
    if gather.channels.source_step != 1 or any(map(_meets_padding, tracks_of(gather))):
        return None
    tiling = tiling_for(gather, most_windows, 0, WORD, fewest_tiles, tuning().tile_rows)
    tracks = [track._replace(pitch=track.source_step, by_tap=False) for track in tracks_of(tiling.gather)]
    return tiling._replace(gather=Gather(*tracks, *gather[4:]), staged=0)  # type: ignore[call-arg, arg-type]


def run_length(gather: Gather, spread: int) -> int:
    """How much of the depth is contiguous in a staged tile."""
    width = gather.width
    return gather.channels.inputs * (width.taps if spread == 1 and tap_pitch(width) == gather.channels.inputs else 1)


def _run_offsets(gather: Gather, spread: int) -> Iterator[int]:
    depth, height, width = gather.depth, gather.height, gather.width
    across = width.taps * gather.channels.inputs // run_length(gather, spread) // spread
    for layer, line, column in np.ndindex(depth.taps, height.taps, across):
        yield layer * tap_pitch(depth) + line * tap_pitch(height) + column * tap_pitch(width)


def table_bytes(gather: Gather, spread: int, longest: int) -> int:
    """The most that `panels_of` holds, if a panel has room for `longest`."""
    depth = taps_of(gather) // spread * gather.channels.inputs
    segments = depth // run_length(gather, spread) + 2 * ceil_divide(depth, longest)
    return _BYTES_PER_SEGMENT * segments


def panels_of(
    gather: Gather, spread: int, panel_size: int, longest: int, is_filled: bool, is_listed: bool = False
) -> Panels:
    """Cuts (tap, input) into segments of at most `longest`, and groups those in panels of at most `panel_size`.

    If each `is_filled`, a segment is cut where a panel ends. If it `is_listed`, its offsets fit a list's entries.
    """
    segments: list[tuple[int, int]] = []
    edges, done, length = [(0, 0)], 0, run_length(gather, spread)
    for offset in _run_offsets(gather, spread):
        end = offset + length
        while offset < end:
            size, room = min(end - offset, longest), edges[-1][1] + panel_size - done
            is_too_far = done > edges[-1][1] and not 0 <= offset - segments[edges[-1][0]][0] <= REACH - size
            if room == 0 or (size > room and not is_filled) or (is_too_far and is_listed):
                edges.append((len(segments), done))
                room = panel_size
            segments.append((offset, min(size, room)))
            offset, done = offset + segments[-1][1], done + segments[-1][1]
    return Panels(np.array(segments, np.int64), np.array([*edges, (len(segments), done)], np.int64), len(edges))


def strips_of(gather: Gather, width: int) -> Panels:
    """Cuts (tap, input) into panels of one segment each."""
    length = run_length(gather, 1)
    segments = [
        (offset + at, min(length - at, width)) for offset in _run_offsets(gather, 1) for at in range(0, length, width)
    ]
    edges = list(enumerate(accumulate([size for _, size in segments], initial=0)))
    return Panels(np.array(segments, np.int64), np.array(edges, np.int64), len(segments))
