"""Joins sums that were made apart. A float32 sum of very many terms, taken one by one, would drift."""

from typing import Any, NamedTuple

import numpy as np

from ..exp import exp
from ..lang.jit import helper
from ..lang.memory import cast, int_scratch, lanes_of, load, load_like, lowest, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector
from ..lang.vector import maximum, minimum, quotient, select
from ..routines import routine
from ..runs import load_upto, store_upto
from ..runtime.launch import range_kernel
from ..softmax.formulas import reciprocal_or_zero, shift_for
from .problem import Bytes, Floats, Softmaxed, Words

MOST_ADDITIONS = 128  # to a key's gradients, before they are set aside
CHUNK = 1024  # elements of a matrix in one item of `sum_matrices`


@routine
def merge_rows(
    results: Softmaxed,
    first: int,
    count: int,
    width: int,
    is_first: int,
    sums: Floats,
    stride: int,
    peaks: Floats,
    totals: Floats,
) -> None:
    """Add a span of keys to some rows' results. `sums` and `totals` are of weights exp(score - peak)."""
    for index in range(count):
        row = first + index
        statistics = results.statistics + 2 * row
        peak = peaks[index]
        total = totals[index]
        old_share = cast(sums, 0)
        new_share = cast(sums, 1)
        if not is_first:
            old_peak = select(statistics[1] == 0, lowest(sums), statistics[0])
            peak = maximum(old_peak, peak)
            old_share = statistics[1] * exp(old_peak - shift_for(peak))
            new_share = exp(peaks[index] - shift_for(peak))
            total = old_share + new_share * total
        statistics[0] = shift_for(peak)
        statistics[1] = total
        out = results.output + row * width
        inverse = reciprocal_or_zero(total)
        for at in range(0, width, lanes_of(sums)):
            values = load(sums + (index * stride + at)) * (new_share * inverse)
            if not is_first:
                values += load_upto(out + at, width - at) * (old_share * inverse)
            store_upto(out + at, values, width - at)


@routine
def store_rows(target: Floats, count: int, width: int, is_first: int, sums: Floats, stride: int, scale: float) -> None:
    """Set `target = scale * sums` for the first span of keys, and add that for the others."""
    for row in range(count):
        out = target + row * width
        for at in range(0, width, lanes_of(sums)):
            values = load(sums + (row * stride + at)) * scale
            if not is_first:
                values += load_upto(out + at, width - at)
            store_upto(out + at, values, width - at)


class KeySums(NamedTuple):
    """The gradients of the keys and values, a row per key of each slab, to which queries add.

    If a row may get more than MOST_ADDITIONS, it is moved aside after each so many, and moved back at the end.
    Each row has its own count, so a sparse mask pays only for its busy keys.
    """

    dk: Floats
    dv: Floats
    dk_aside: Floats  # uninitialised
    dv_aside: Floats
    counts: Bytes  # of additions since the last move, plus MOST_ADDITIONS after the first
    width: int
    value_width: int


@helper
def _move_aside(recent: Pointer, aside: Pointer, width: int, is_first: bool) -> None:
    """Move a recent sum into `aside`. What the addition rounds away stays behind, so nothing is lost."""
    for at in range(0, width, lanes_of(recent)):
        new = load_upto(recent + at, width - at)
        old = splat(recent, 0)
        if not is_first:
            old = load_upto(aside + at, width - at)
        total = old + new
        store_upto(aside + at, total, width - at)
        store_upto(recent + at, select(total - total == 0, new - (total - old), 0), width - at)


@routine
def count_additions(sums: KeySums, first_row: int, keys: Words, count: int) -> None:
    """Note one addition to each row `first_row + keys[i]`."""
    for index in range(count):
        row = first_row + keys[index]
        additions = sums.counts[row] + 1
        if additions & (MOST_ADDITIONS - 1) == 0:
            is_first = additions == MOST_ADDITIONS
            at = row * sums.width
            value_at = row * sums.value_width
            _move_aside(sums.dk + at, sums.dk_aside + at, sums.width, is_first)
            _move_aside(sums.dv + value_at, sums.dv_aside + value_at, sums.value_width, is_first)
            additions = MOST_ADDITIONS
        sums.counts[row] = additions


@routine
def move_back(sums: KeySums, first_row: int, stop_row: int) -> None:
    for row in range(first_row, stop_row):
        if sums.counts[row] >= MOST_ADDITIONS:
            for recent, aside, width in (
                (sums.dk, sums.dk_aside, sums.width),
                (sums.dv, sums.dv_aside, sums.value_width),
            ):
                for at in range(row * width, (row + 1) * width, lanes_of(recent)):
                    left = (row + 1) * width - at
                    store_upto(recent + at, load_upto(recent + at, left) + load_upto(aside + at, left), left)


@primitive
def _widened(values: Vector) -> Any:
    return as_vector(values, np.dtype(np.float64), None)


@primitive
def _float64_scratch(count: int) -> Pointer:
    return Pointer(int_scratch(count).ir, np.dtype(np.float64))


@range_kernel
def sum_matrices(out: Pointer, matrices: Pointer, picks: Pointer, count: int, size: int, first: int, last: int) -> None:
    """Matrix i of `out` is the sum, in float64, of those that row i of `picks`, (..., count), lists."""
    chunks = quotient(size + CHUNK - 1, CHUNK)
    totals = _float64_scratch(CHUNK)
    for item in range(first, last):
        matrix = quotient(item, chunks)
        start = (item - matrix * chunks) * CHUNK
        length = minimum(size - start, CHUNK)
        for member in range(count):
            source = matrices + (picks[matrix * count + member] * size + start)
            for at in range(0, length, lanes_of(source)):
                values = _widened(load_upto(source + at, length - at))
                store(totals + at, values + load_like(values, totals + at) if member else values)
        for at in range(0, length, lanes_of(out)):
            store_upto(out + (matrix * size + start + at), load_like(splat(out, 0), totals + at), length - at)
