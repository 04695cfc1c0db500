"""What `gather_by_lists` prefetches, and when. Nothing here affects a result.

While one block of the depth is multiplied, the next block's operands are fetched, an equal share in each register
tile. Each register tile also fetches the rows that the next one will read and write.
"""

from typing import Any

from ..lang.jit import helper, inlined
from ..lang.memory import address_of, lanes_of, load_like, store
from ..lang.staging import primitive
from ..lang.values import INT64, Pointer
from ..lang.vector import count_up, minimum, quotient
from ..products.lists import UNROLL
from ..products.panels import segment_length, segment_offset
from ..products.prefetch import (
    PREFETCH_BYTES,
    QUEUE_CAPACITY,
    PrefetchQueue,
    PrefetchSchedule,
    enqueue_matrix,
    enqueue_part,
    interleave,
    prefetch_at,
    schedule_over,
)
from ..products.register_tile import SPARE_ROWS
from ..products.strided import Strided, from_cell
from .geometry import windows_in
from .list_jobs import Job, Operands, Rows, first_channel, has_channels_last, numbered_job
from .packing import chunk_weights, panel_depth, panel_segments, panel_start, unpacked_block
from .tiles import enqueue_source, enqueue_target

_FEW_REGISTER_TILES = 4


@inlined
def _scratch_queue(queues: Pointer) -> PrefetchQueue:
    """Return an empty queue in the second half of `queues`. The first half holds the next block's."""
    return PrefetchQueue(queues + QUEUE_CAPACITY, 0)


@helper
def _enqueue_weights(queue: PrefetchQueue, operands: Operands, job: Job, block: int) -> PrefetchQueue:
    """Append one block of the depth of a job's weights."""
    packing = operands.packing
    if windows_in(job.tile) == 1 and operands.blocking.nr == packing.chunk and not operands.blocking.packed_block:
        return queue  # a single row reads each panel once and in order, which the hardware follows best alone
    lanes = lanes_of(operands.weights)
    first_row = panel_start(operands.blocks, block)
    depth = panel_depth(operands.blocks, block)
    if operands.blocking.packed_block:
        unpacked = unpacked_block(operands.gather, operands.weights, job.group, first_row, job.first_output)
        return enqueue_matrix(queue, unpacked, depth, job.outputs)
    column = job.first_output
    stop = (job.first_output + job.outputs + lanes - 1) & -lanes
    while column < stop:
        chunk = quotient(column, packing.chunk)
        weights = Strided(chunk_weights(operands.weights, packing, job.group, chunk), packing.chunk, 1)
        width = minimum((chunk + 1) * packing.chunk, stop) - column
        queue = enqueue_matrix(queue, from_cell(weights, first_row, column - chunk * packing.chunk), depth, width)
        column += width
    return queue


@inlined
def prefetch_first_weights(operands: Operands, job: Job, queues: Pointer) -> None:
    """Fetch a thread's first block of weights at once, if too few register tiles use it to hide the wait."""
    if windows_in(job.tile) <= _FEW_REGISTER_TILES * operands.blocking.mr:
        queue = interleave(_enqueue_weights(_scratch_queue(queues), operands, job, 0), queues)
        for index in range(queue.length):
            prefetch_at(queue.addresses[index])


@inlined
def queue_next_block(operands: Operands, job: Job, number: int, block: int, queues: Pointer) -> PrefetchQueue:
    """Return the addresses that are needed after this block: the job's next block, or what starts the next job."""
    gather = operands.gather
    blocking = operands.blocking
    channels = gather.channels
    queue = _scratch_queue(queues)
    if block + 1 < operands.blocks.number:
        return interleave(_enqueue_weights(queue, operands, job, block + 1), queues)

    jobs_per_tile = channels.groups * blocking.parts
    next_job = numbered_job(gather, blocking, minimum(number + 1, blocking.tiles * jobs_per_tile - 1))
    if operands.blocks.number * jobs_per_tile > 1:  # otherwise all jobs use the same weights
        queue = _enqueue_weights(queue, operands, next_job, 0)
    if blocking.staged and next_job.first_output == 0:
        first_input = next_job.group * channels.inputs
        queue = enqueue_source(queue, gather, next_job.tile, operands.source, first_input, channels.inputs)
    if not has_channels_last(gather):
        queue = enqueue_target(queue, gather, job.tile, operands.target, first_channel(gather, job), job.outputs)
    return interleave(queue, queues)


@primitive
def _row_addresses(values: Pointer, starts: Pointer) -> Any:
    return load_like(count_up(INT64, SPARE_ROWS), starts) * values.dtype.itemsize + address_of(values)


@inlined
def _enqueue_rows(queue: PrefetchQueue, values: Pointer, starts: Pointer, rows: int, length: int) -> PrefetchQueue:
    """Append `length` elements of each row. A row that starts within a line leaves its last line to the hardware."""
    count = queue.length
    addresses = _row_addresses(values, starts)
    for offset in range(0, address_of(values + length) - address_of(values), PREFETCH_BYTES):
        store(queue.addresses + count, addresses + offset)
        count += rows
    return PrefetchQueue(queue.addresses, count)


@inlined
def _enqueue_next_inputs(
    queue: PrefetchQueue, operands: Operands, values: Pointer, rows: Rows, block: int, next_row: int
) -> PrefetchQueue:
    """Append the inputs of the next register tile, for a source that is read in place."""
    if next_row >= rows.number:
        if block + 1 == operands.blocks.number:
            return queue
        block += 1
        next_row = 0
    depth = panel_segments(operands.blocks, block)
    inputs = values + segment_offset(depth, 0)
    return _enqueue_rows(queue, inputs, rows.starts + next_row, operands.blocking.mr, segment_length(depth, 0))


@inlined
def _enqueue_next_results(queue: PrefetchQueue, operands: Operands, job: Job, places: Pointer) -> PrefetchQueue:
    """Append the residual and the target of the next register tile."""
    mr = operands.blocking.mr
    channel = first_channel(operands.gather, job)
    residual = operands.epilogue.residual
    if operands.epilogue.has_residual and address_of(residual) != address_of(operands.target):
        queue = _enqueue_rows(queue, residual + channel, places, mr, job.outputs)
    return _enqueue_rows(queue, operands.target + channel, places, mr, job.outputs)


@inlined
def schedule_register_tile(
    operands: Operands,
    job: Job,
    values: Pointer,
    rows: Rows,
    block: int,
    row: int,
    count: int,
    next_block: PrefetchQueue,
) -> PrefetchSchedule:
    """Return what to fetch while the mr rows from `row` multiply `count` inputs."""
    mr = operands.blocking.mr
    queue = _scratch_queue(next_block.addresses)
    if not operands.blocking.staged:
        queue = _enqueue_next_inputs(queue, operands, values, rows, block, row + mr)
    if block + 1 == operands.blocks.number and has_channels_last(operands.gather):
        queue = _enqueue_next_results(queue, operands, job, rows.places + (row + mr))

    register_tiles = quotient(rows.number + mr - 1, mr)
    skips_most_weights = register_tiles == 1 and 2 * count <= panel_depth(operands.blocks, block)
    if not skips_most_weights:
        queue = enqueue_part(queue, next_block, quotient(row, mr), register_tiles)
    strips = quotient(job.outputs + operands.blocking.nr - 1, operands.blocking.nr)
    return schedule_over(queue, strips * quotient(count, UNROLL))
