"""`a @ b + bias` for dense matrices of any strides, with or without skipping the zeros of `a`."""

from typing import Any, NamedTuple

from ..lang.jit import helper, inlined
from ..lang.memory import int_scratch, lanes_of, load, store
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..runs import fill
from ..runtime.launch import range_kernel
from .panels import WORD, LeftOperand, cut_into_segments, mark_nonzeros, multiply_panel, pad_row_tables, padded_width
from .prefetch import QUEUE_CAPACITY, PrefetchQueue, enqueue_matrix
from .register_tile import SPARE_ROWS
from .strided import Strided, copy_matrix, from_cell

DEEPEST_PANEL = 1024


class Blocking(NamedTuple):
    """The product's sizes, and how it is cut into jobs, each with sums that stay in the second-level cache."""

    skips: bool
    rows: int
    depth: int
    columns: int
    job_rows: int
    job_depth: int  # if it is less than `depth`, each part of the depth has a result of its own
    job_columns: int  # a whole number of panels
    panel_depth: int
    panel_width: int


@inlined
def _block_size(blocking: Blocking) -> int:
    """Whole words, and one more, since a segment's bits are read from two."""
    return (blocking.job_rows * blocking.panel_depth + 2 * WORD) & -WORD


def workspace(blocking: Blocking) -> tuple[int, int]:
    """Elements and int64s."""
    staged, sums = 2 * _block_size(blocking), (blocking.job_rows + 1) * blocking.job_columns
    tables = 2 * (blocking.job_rows + SPARE_ROWS) + QUEUE_CAPACITY + staged // WORD
    return staged + sums + blocking.panel_depth * blocking.panel_width, tables


@inlined
def pack_panel(panel: Pointer, skips: bool, source: Strided, depth: int, width: int) -> int:
    """Returns the panel's width. Its spare columns are zeros, since subnormal leftovers would be slow."""
    padded = padded_width(panel, skips, width)
    if width < padded:
        fill(panel, depth * padded, 0)
    copy_matrix(Strided(panel, padded, 1), source, depth, width)
    return padded


class _Job(NamedTuple):
    a: Strided
    b: Strided
    rows: int
    depth: int
    columns: int
    row: int
    part: int
    column: int


@inlined
def _numbered_job(a: Strided, b: Strided, blocking: Blocking, number: int) -> _Job:
    across = quotient(blocking.columns + blocking.job_columns - 1, blocking.job_columns)
    down = quotient(blocking.rows + blocking.job_rows - 1, blocking.job_rows)
    band = quotient(number, across)
    part = quotient(band, down)
    row, column = (band - part * down) * blocking.job_rows, (number - band * across) * blocking.job_columns
    start = part * blocking.job_depth
    rows, columns = (
        minimum(blocking.rows - row, blocking.job_rows),
        minimum(blocking.columns - column, blocking.job_columns),
    )
    depth = minimum(blocking.depth - start, blocking.job_depth)
    return _Job(from_cell(a, row, start), from_cell(b, start, column), rows, depth, columns, row, part, column)


@helper
def start_sums(sums: Pointer, pitch: int, rows: int, width: int, bias: Strided) -> None:
    """`bias` varies along at most one axis, and `pitch` is whole registers."""
    if bias.column_stride == 0:
        for row in range(rows):
            fill(sums + row * pitch, pitch, bias.data[row * bias.row_stride])
        return
    fill(sums, pitch, 0)
    for column in range(width):
        sums[column] = bias.data[column * bias.column_stride]
    for row in range(1, rows):
        for at in range(0, pitch, lanes_of(sums)):
            store(sums + (row * pitch + at), load(sums + at))


class _Staged(NamedTuple):
    """A block of `a`, with rows a panel's depth apart."""

    values: Any
    bits: Any


@helper
def _stage(staged: _Staged, a: Strided, first: int, last: int, depth: int, blocking: Blocking) -> None:
    """Rows [first, last), of which the first starts a word."""
    start, rows = first * blocking.panel_depth, last - first
    copy_matrix(Strided(staged.values + start, blocking.panel_depth, 1), from_cell(a, first, 0), rows, depth)
    if blocking.skips:
        mark_nonzeros(staged.bits + (start >> 6), staged.values + start, rows * blocking.panel_depth)


@inlined
def _share_of_rows(rows: int, number: int, shares: int) -> int:
    share: int = minimum((quotient(rows * number, shares) + 15) & -16, rows)
    return share


@inlined
def _start_job(job: _Job, bias: Strided, left: LeftOperand, sums: Pointer, blocking: Blocking) -> None:
    strip, strip_sums = blocking.panel_width, (blocking.job_rows + 1) * blocking.panel_width
    for row in range(job.rows):
        left.starts[row], left.sum_starts[row] = row * blocking.panel_depth, row * strip
    pad_row_tables(left.starts, left.sum_starts, job.rows, job.rows * strip)
    for column in range(0, job.columns, strip):
        if job.part == 0:
            width = minimum(job.columns - column, strip)
            start_sums(sums, strip, job.rows, width, from_cell(bias, job.row, job.column + column))
            fill(sums + job.rows * strip, strip, 0)
        else:
            fill(sums, strip_sums, 0)
        sums += strip_sums


@inlined
def _finish_job(job: _Job, sums: Pointer, out: Strided, blocking: Blocking) -> None:
    result = Strided(out.data + job.part * blocking.rows * blocking.columns, out.row_stride, out.column_stride)
    strip = blocking.panel_width
    for column in range(0, job.columns, strip):
        corner = from_cell(result, job.row, job.column + column)
        copy_matrix(corner, Strided(sums, strip, 1), job.rows, minimum(job.columns - column, strip))
        sums += (blocking.job_rows + 1) * strip


@range_kernel
def multiply_matrices(
    a: Strided,
    b: Strided,
    bias: Strided,
    out: Strided,
    blocking: Blocking,
    loops: Pointer,
    work: Any,
    tables: Any,
    first: int,
    last: int,
) -> None:
    """The range is of jobs. The results of the depth's parts follow each other in `out`, and the first has the bias.

    While one panel is multiplied, the next one's source is fetched, and a share of the next block of `a`. More at once
    wouldn't stay: rows a multiple of 4 KiB apart compete for a few sets of the cache.
    """
    skips, pitch, strip = blocking.skips, blocking.panel_depth, blocking.panel_width
    block_size, strip_sums = _block_size(blocking), (blocking.job_rows + 1) * strip
    panel, sums = work, work + pitch * strip  # sums are (strips, job_rows + 1, strip)
    values = sums + (blocking.job_rows + 1) * blocking.job_columns
    starts, sum_starts = tables, tables + (blocking.job_rows + SPARE_ROWS)
    addresses, segments = sum_starts + (blocking.job_rows + SPARE_ROWS), int_scratch(32)
    staged = _Staged(values, addresses + QUEUE_CAPACITY)
    spare = _Staged(values + block_size, staged.bits + (block_size >> 6))

    job = _numbered_job(a, b, blocking, first)
    _stage(staged, job.a, 0, job.rows, minimum(job.depth, pitch), blocking)
    for number in range(first, last):
        following = _numbered_job(a, b, blocking, minimum(number + 1, last - 1))
        strips = quotient(job.columns + strip - 1, strip)
        _start_job(job, bias, LeftOperand(values, tables, starts, sum_starts, job.rows), sums, blocking)
        for start in range(0, job.depth, pitch):
            depth, left = (
                minimum(job.depth - start, pitch),
                LeftOperand(staged.values, staged.bits, starts, sum_starts, job.rows),
            )
            run = cut_into_segments(segments, skips, 0, depth)
            next_job, next_start = (job, start + pitch) if start + pitch < job.depth else (following, 0)
            next_a, next_depth = from_cell(next_job.a, 0, next_start), minimum(next_job.depth - next_start, pitch)
            next_rows = next_job.rows if next_start or number + 1 < last else 0

            for index in range(strips):
                column = index * strip
                width = minimum(job.columns - column, strip)
                padded = pack_panel(panel, skips, from_cell(job.b, start, column), depth, width)
                top, bottom = _share_of_rows(next_rows, index, strips), _share_of_rows(next_rows, index + 1, strips)
                queue = enqueue_matrix(PrefetchQueue(addresses, 0), from_cell(next_a, top, 0), bottom - top, next_depth)
                next_b = (
                    from_cell(job.b, start, column + strip)
                    if index + 1 < strips
                    else from_cell(next_job.b, next_start, 0)
                )
                queue = enqueue_matrix(queue, next_b, depth, minimum(strip, job.columns))
                multiply_panel(loops, left, run, panel, padded, sums + index * strip_sums, queue)
                _stage(spare, next_a, top, bottom, next_depth, blocking)
            staged, spare = spare, staged
        _finish_job(job, sums, out, blocking)
        job = following
