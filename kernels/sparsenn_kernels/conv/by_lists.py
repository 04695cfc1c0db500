"""The product engine's main loop: a blocked matrix product, as in BLIS, whose microkernel follows a list of inputs.

The rows are a convolution's windows, the depth is (tap, input), and the columns are the outputs. Each job is mc rows
by a few strips of nr columns, and runs three loops around the microkernel:

    for each block of kc along the depth:        its weights stay in the L2 cache
        pack them, unless they come packed
        for each mr rows:                        their inputs stay in L1
            list the inputs to multiply          all kc, or those that are nonzero in any of the rows
            for each nr columns:
                microkernel                      sums (mr, nr) += inputs (mr, listed) @ weights (listed, nr)
                after the last block, epilogue   target = activation(sums * scale + bias + residual)

`list_jobs` has the sizes and the workspace. `list_prefetch` has all the prefetching, which changes no result: a reader
may pass over `queues`, `next_block`, `prefetches` and `issued`.
"""

from typing import Any, NamedTuple

from ..finite import report_non_finite
from ..lang.jit import inlined
from ..lang.memory import address_of
from ..lang.values import Pointer
from ..lang.vector import minimum, quotient
from ..products.epilogue import Epilogue, Patch, finish
from ..products.lists import LIST_CAPACITY, entry_step, list_every_input, microkernel_for
from ..products.panels import segment_offset
from ..products.prefetch import schedule_after
from ..products.strided import Strided
from ..routines import call
from ..runtime.launch import range_kernel
from .geometry import Gather, windows_in
from .list_jobs import (
    Blocking,
    Job,
    Operands,
    Rows,
    first_channel,
    has_channels_last,
    list_rows,
    numbered_job,
    row_capacity,
)
from .list_prefetch import prefetch_first_weights, queue_next_block, schedule_register_tile
from .packing import (
    Packing,
    Panels,
    chunk_weights,
    pack_panel,
    panel_depth,
    panel_segments,
    panel_start,
    unpacked_block,
)
from .tiles import finish_tile, source_corner, stage_source

_DENSE_STREAK = 7  # after a register tile with hardly any zeros, so many more are multiplied without a search
_HARDLY_ANY = 16  # fewer than one input in so many is zero


class Routines(NamedTuple):
    """The addresses of the separately compiled steps, from `products.lists` and `products.int16`, and their table."""

    microkernels: Any
    list_live_inputs: int
    compaction_table: Any
    scale_sums: int  # turns int32 sums into floats, or 0 if they are floats


class _Panel(NamedTuple):
    """Where the weights of one block and one strip of nr outputs begin: a column of a chunk of the packing."""

    chunk: Any
    column: int
    chunk_step: int


class _Workspace(NamedTuple):
    """One thread's."""

    packed_block: Any  # (strips, kc, nr), if the weights are packed on the fly
    partial_sums: Any  # (mc, the job's outputs)
    queues: Any  # of prefetches
    lists: Any  # of inputs


@inlined
def _pack_block(operands: Operands, job: Job, block: int, packed: Pointer) -> _Panel:
    """Pack one block of a job's weights, and return its first panel."""
    nr = operands.blocking.nr
    kc = panel_depth(operands.blocks, block)
    first_input = panel_start(operands.blocks, block)
    for column in range(0, job.outputs, nr):
        weights = unpacked_block(operands.gather, operands.weights, job.group, first_input, job.first_output + column)
        pack_panel(packed + column * kc, nr, weights, kc, minimum(job.outputs - column, nr))
        if operands.blocking.skips_zeros:
            report_non_finite(packed + column * kc, kc * nr, operands.non_finite)
    return _Panel(packed, 0, kc * nr)


@inlined
def _first_panel(operands: Operands, job: Job, block: int, workspace: _Workspace) -> _Panel:
    """Return the first panel of one block of a job's weights, which it packs unless they come packed."""
    if operands.blocking.packed_block:
        return _pack_block(operands, job, block, workspace.packed_block)
    packing = operands.packing
    chunk = quotient(job.first_output, packing.chunk)
    weights = chunk_weights(operands.weights, packing, job.group, chunk)
    weights += panel_start(operands.blocks, block) * packing.chunk
    return _Panel(weights, job.first_output - chunk * packing.chunk, packing.depth * packing.chunk)


@inlined
def _next_panel(panel: _Panel, packing: Packing, nr: int) -> _Panel:
    """Return the panel of the next nr outputs. Weights that are packed on the fly have one strip in each chunk."""
    if panel.column + nr == packing.chunk:
        return _Panel(panel.chunk + panel.chunk_step, 0, panel.chunk_step)
    return _Panel(panel.chunk, panel.column + nr, panel.chunk_step)


@inlined
def _tile_inputs(operands: Operands, job: Job, staging: Pointer) -> Pointer:
    """Return what `Rows.starts` count from: the source itself, or a padded, channels-last copy in `staging`."""
    gather = operands.gather
    first_input = job.group * gather.channels.inputs
    if not operands.blocking.staged:
        return source_corner(gather, job.tile, operands.source, first_input)
    stage_source(gather, job.tile, operands.source, first_input, gather.channels.inputs, staging)
    return staging


@inlined
def _finish_register_tile(operands: Operands, job: Job, rows: Rows, row: int, column: int, sums: Pointer) -> None:
    """Run the epilogue on the sums of one register tile, while they are in L1."""
    blocking = operands.blocking
    channel = first_channel(operands.gather, job) + column
    patch = Patch(
        sums=sums,
        pitch=blocking.sums_pitch,
        target=operands.target + channel,
        residual=operands.epilogue.residual + channel,
        places=rows.places + row,
        rows=minimum(rows.number - row, blocking.mr),
        columns=minimum(job.outputs - column, blocking.nr),
        channel=channel,
        is_channel_a_row=0,
    )
    finish(operands.epilogue, patch)


@inlined
def _multiply_job(
    operands: Operands, routines: Routines, job: Job, number: int, values: Pointer, rows: Rows, workspace: _Workspace
) -> None:
    """Run the three loops of one job. It is job `number`, and its rows count from `values`."""
    blocking = operands.blocking
    blocks = operands.blocks
    mr = blocking.mr
    nr = blocking.nr
    pitch = blocking.sums_pitch
    partial_sums = workspace.partial_sums
    every_input = workspace.lists
    live_inputs = workspace.lists + LIST_CAPACITY
    panel_row_bytes = address_of(operands.weights + operands.packing.chunk) - address_of(operands.weights)
    step = entry_step(panel_row_bytes)  # a list's entry holds an input's offset in its row, and its weights' offset
    finishes_at_once = has_channels_last(operands.gather)
    keeps_sums = blocks.number > 1 or not finishes_at_once  # otherwise one register tile's place is reused

    for block in range(blocks.number):  # kc of the depth at a time
        runs = panel_segments(blocks, block)  # the contiguous runs of a row that hold this block's inputs
        inputs = values + segment_offset(runs, 0)  # the entries' offsets count from the first
        kc = list_every_input(every_input, runs, step)
        first_panel = _first_panel(operands, job, block, workspace)
        next_block = queue_next_block(operands, job, number, block, workspace.queues)
        accumulates = block > 0  # the first block starts the sums
        is_last_block = block + 1 == blocks.number
        dense_streak = 0

        for row in range(0, rows.number, mr):  # mr rows at a time
            starts = rows.starts + row
            real_rows = minimum(rows.number - row, mr)
            entries = every_input
            count = kc
            if dense_streak:
                dense_streak -= 1
            elif blocking.skips_zeros:
                entries = live_inputs
                count = call(routines.list_live_inputs, entries, runs, values, starts, routines.compaction_table, step)
                dense_streak = _DENSE_STREAK if _HARDLY_ANY * (kc - count) < kc else 0
            prefetches = schedule_register_tile(operands, job, values, rows, block, row, count, next_block)
            panel = first_panel

            for column in range(0, job.outputs, nr):  # nr columns at a time
                weights = panel.chunk + panel.column
                sums = partial_sums + (row * pitch + column) if keeps_sums else partial_sums
                columns = minimum(job.outputs - column, nr)
                microkernel = microkernel_for(routines.microkernels, sums, real_rows, columns)
                issued = call(
                    microkernel, inputs, starts, entries, count, weights, sums, pitch, accumulates, prefetches
                )
                if is_last_block and routines.scale_sums:
                    # With int16, a row's scale is stored after its last input, and the columns' after the last weights.
                    column_scales = weights + kc * operands.packing.chunk
                    call(routines.scale_sums, sums, pitch, real_rows, columns, inputs + kc, starts, column_scales)
                if is_last_block and finishes_at_once:
                    _finish_register_tile(operands, job, rows, row, column, sums)
                prefetches = schedule_after(prefetches, issued)
                panel = _next_panel(panel, operands.packing, nr)


@range_kernel
def gather_by_lists(
    gather: Gather,
    source: Pointer,
    weights: Pointer,
    epilogue: Epilogue,
    target: Pointer,
    packing: Packing,
    blocks: Panels,
    blocking: Blocking,
    routines: Routines,
    non_finite: Pointer,
    work: Any,
    row_tables: Any,
    queues: Any,
    lists: Any,
    first: int,
    last: int,
) -> None:
    """Compute jobs [first, last), which are numbered by (tile, group, part of the outputs).

    While it skips zeros and packs on the fly, it sets `non_finite[0]` if it meets a weight that is NaN or `inf`. The
    caller then multiplies in full, since a skipped zero would hide that weight.
    `work`, `row_tables`, `queues` and `lists` are this thread's own workspaces.
    """
    operands = Operands(gather, source, weights, epilogue, target, packing, blocks, blocking, non_finite)
    staging = work
    packed_block = staging + blocking.staged
    partial_sums = packed_block + blocking.packed_block
    workspace = _Workspace(packed_block, partial_sums, queues, lists)
    values = staging  # which gives it a type; the first job sets it

    for number in range(first, last):
        job = numbered_job(gather, blocking, number)
        rows = Rows(starts=row_tables, places=row_tables + row_capacity(blocking), number=windows_in(job.tile))
        if number == first or job.first_output == 0:  # otherwise the previous job had the same rows
            list_rows(gather, blocking, job.tile, rows)
            values = _tile_inputs(operands, job, staging)
        if number == first:
            prefetch_first_weights(operands, job, queues)

        _multiply_job(operands, routines, job, number, values, rows, workspace)

        if not has_channels_last(gather):  # the whole job's sums are transposed together
            sums = Strided(partial_sums, blocking.sums_pitch, 1)
            no_gap = 0  # between its lines of windows
            finish_tile(gather, job.tile, epilogue, target, first_channel(gather, job), job.outputs, sums, no_gap)
