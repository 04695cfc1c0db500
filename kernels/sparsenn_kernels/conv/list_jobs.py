"""How `gather_by_lists` cuts a product into jobs, and what a job keeps in its thread's workspace."""

from typing import Any, NamedTuple

import numpy as np

from ..lang.jit import helper, inlined
from ..lang.values import INT64
from ..lang.vector import minimum, quotient
from ..products.epilogue import Epilogue
from ..products.lists import LIST_CAPACITY
from ..products.prefetch import QUEUE_CAPACITY
from ..products.register_tile import SPARE_ROWS
from ..windows import unravel
from .geometry import Gather, Tile, numbered_tile, target_offset, window_pitch, windows_in
from .packing import Packing, Panels
from .tiles import staged_line

_ROW_PREFETCHES = 512  # the most addresses that one register tile queues for the next one's rows


class Blocking(NamedTuple):
    """The sizes of the loops. A job is one tile of windows, one group, and one of the parts of its outputs."""

    tiles: int
    parts: int  # each is a whole number of strips of nr outputs
    mc: int  # the windows in a tile
    mr: int  # the rows of a register tile
    nr: int  # its columns. It divides the packing's chunks, if there are several
    sums_pitch: int  # between the rows of a job's partial sums
    staged: int  # the elements of a staged tile, or 0 if the source is read in place
    packed_block: int  # the elements of a block of weights that is packed on the fly, or 0 if they come packed
    skips_zeros: bool


class Operands(NamedTuple):
    """The arguments of `gather_by_lists` that describe the product."""

    gather: Gather
    source: Any
    weights: Any
    epilogue: Epilogue
    target: Any
    packing: Packing
    blocks: Panels  # the depth, cut into blocks of at most kc
    blocking: Blocking
    non_finite: Any


class Job(NamedTuple):
    tile: Tile
    group: int
    first_output: int  # within the group
    outputs: int


class Rows(NamedTuple):
    """A tile's windows, as the rows of a matrix product."""

    starts: Any  # where each row's inputs begin in the source, or in the staged tile
    places: Any  # where its results begin in the target
    number: int


@inlined
def row_capacity(blocking: Blocking) -> int:
    """Return the length of a table of rows. The last register tile and its prefetches both read past the end."""
    return blocking.mc + 2 * SPARE_ROWS


def workspaces(blocking: Blocking, dtype: np.dtype[Any]) -> tuple[tuple[int, np.dtype[Any]], ...]:
    """Return the size and type of the kernel's `work`, `row_tables`, `queues` and `lists`."""
    return (
        (blocking.staged + blocking.packed_block + row_capacity(blocking) * blocking.sums_pitch, dtype),
        (2 * row_capacity(blocking), INT64),
        (2 * QUEUE_CAPACITY + _ROW_PREFETCHES, INT64),
        (2 * LIST_CAPACITY, np.dtype(np.int32)),
    )


@inlined
def numbered_job(gather: Gather, blocking: Blocking, number: int) -> Job:
    tile, group, part = unravel(number, gather.channels.groups, blocking.parts)
    strips = quotient(gather.channels.outputs + blocking.nr - 1, blocking.nr)
    first_output = quotient(strips * part, blocking.parts) * blocking.nr
    last_output = minimum(quotient(strips * (part + 1), blocking.parts) * blocking.nr, gather.channels.outputs)
    return Job(numbered_tile(gather, tile), group, first_output, last_output - first_output)


@inlined
def first_channel(gather: Gather, job: Job) -> int:
    """Return the job's first output among those of all the groups."""
    return job.group * gather.channels.outputs + job.first_output


@inlined
def has_channels_last(gather: Gather) -> bool:
    """Return whether a window's outputs are contiguous in the target, as a register tile's are."""
    return gather.channels.target_step == 1


@helper
def list_rows(gather: Gather, blocking: Blocking, tile: Tile, rows: Rows) -> None:
    """Fill the tables of `rows`. The spare rows repeat the last.

    To skip zeros, the windows go in bands of two or three lines. A register tile is then a compact box of pixels,
    which share more zeros than a stretch of one line does.
    """
    in_bands = blocking.skips_zeros and has_channels_last(gather)
    line = 0
    while line < tile.images * tile.layers * tile.lines:
        lines_left = tile.lines - line % tile.lines
        band = 1
        if in_bands:
            band = 2 if lines_left == 4 else minimum(lines_left, 3)
        for index in range(band):
            start = staged_line(gather, tile, line + index)
            place = target_offset(gather, tile, 0, line + index)
            for column in range(tile.columns):
                row = line * tile.columns + column * band + index
                rows.starts[row] = start + column * window_pitch(gather.width)
                rows.places[row] = place + column * gather.width.target_step
        line += band
    last = windows_in(tile) - 1
    for row in range(last + 1, last + 1 + 2 * SPARE_ROWS):
        rows.starts[row] = rows.starts[last]
        rows.places[row] = rows.places[last]
