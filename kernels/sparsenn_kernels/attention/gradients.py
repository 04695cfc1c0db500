"""Where the backward kernels put their results, and how their tasks share the work.

Heads that add to the same gradients form a group, and one task does a group in order. To make more tasks, a
group is cut by members and by blocks of queries, and each part adds to copies of what it can't have alone.
"""

from typing import Any, NamedTuple

from ..lang.jit import inlined
from ..lang.loops import when
from ..lang.memory import lanes_of, load_like, prefetch, splat
from ..lang.staging import primitive
from ..lang.vector import minimum, quotient, select
from ..routines import call, routine
from ..runs import fill, load_upto, store_upto
from .lists import ENTRIES_AHEAD
from .masks import Keys
from .problem import BLOCK, Block, Floats, Heads, Mask, Problem, Stored, Words
from .sums import KeySums


class BiasGradient(NamedTuple):
    data: Stored  # zeros, at first
    offsets: Words  # per head, in elements
    row_stride: int
    itemsize: int
    add: int  # one of the routines below, or 0 if the gradient isn't wanted


class Gradients(NamedTuple):
    dy: Heads
    dq: Floats  # (heads, queries, width)
    sums: KeySums
    dbias: BiasGradient
    # Routines, or 0 where they aren't needed.
    store_rows: int
    through_cap: int
    count_additions: int
    move_back: int


class Schedule(NamedTuple):
    """A unit is one block of one head. A task's units are numbered head by head."""

    heads: Words  # (groups, members), those that share a slab side by side
    slabs: Words  # for each of those, which matrix of dk and dv it adds to
    members: int
    member_parts: int
    grain: int  # members are cut only at multiples of this
    query_parts: int
    # How far the next part's copy is, along each cut; 0 where the parts share one.
    slabs_per_member_part: int
    slabs_per_query_part: int
    dbias_per_member_part: int
    dbias_per_query_part: int
    # One launch does only these units of each task, so that it ends soon enough for Ctrl-C.
    first_unit: int
    stop_unit: int


class Task(NamedTuple):
    first_member: int
    members: int
    first_block: int
    blocks: int
    first_slab: int
    dbias_start: int
    stop_unit: int


class Unit(NamedTuple):
    head: int
    block: int
    first_row: int  # of its slab
    dbias_start: int
    opens_slab: int
    closes_slab: int


def _part(count: Any, part: Any, parts: Any) -> tuple[Any, Any]:
    first = quotient(count * part, parts)
    return first, quotient(count * (part + 1), parts) - first


@primitive
def task_fields(problem: Problem, schedule: Schedule, number: int) -> tuple[Any, ...]:
    parts = schedule.member_parts * schedule.query_parts
    group = quotient(number, parts)
    part = (group + 1) * parts - 1 - number  # under the causal rule the last are the longest, so they go first
    query_part = quotient(part, schedule.member_parts)
    member_part = part - query_part * schedule.member_parts
    first_grain, grains = _part(quotient(schedule.members, schedule.grain), member_part, schedule.member_parts)
    first_block, blocks = _part(quotient(problem.queries + (BLOCK - 1), BLOCK), query_part, schedule.query_parts)
    return (
        group * schedule.members + first_grain * schedule.grain,
        grains * schedule.grain,
        first_block,
        blocks,
        member_part * schedule.slabs_per_member_part + query_part * schedule.slabs_per_query_part,
        member_part * schedule.dbias_per_member_part + query_part * schedule.dbias_per_query_part,
        minimum(grains * schedule.grain * blocks, schedule.stop_unit),
    )


@primitive
def unit_fields(problem: Problem, gradients: Gradients, schedule: Schedule, task: Task, number: int) -> tuple[Any, ...]:
    member = quotient(number, task.blocks)
    block = number - member * task.blocks
    at = task.first_member + member
    is_first = member == 0
    is_last = member == task.members - 1
    head = schedule.heads[at]
    slab = schedule.slabs[at]
    opens = is_first | (schedule.slabs[select(is_first, at, at - 1)] != slab)
    closes = is_last | (schedule.slabs[select(is_last, at, at + 1)] != slab)
    return (
        head,
        task.first_block + block,
        (task.first_slab + slab) * problem.keys,
        task.dbias_start + gradients.dbias.offsets[head],
        opens & (block == 0),
        closes & (block == task.blocks - 1),
    )


@primitive
def close_slab(problem: Problem, gradients: Gradients, unit: Unit) -> None:
    with when(unit.closes_slab & (gradients.move_back != 0)):
        call(gradients.move_back, gradients.sums, unit.first_row + problem.first_key, unit.first_row + problem.stop_key)


@inlined
def open_slab(problem: Problem, sums: KeySums, unit: Unit) -> None:
    """Clear a slab just before its first use, which then finds it in cache."""
    if unit.opens_slab:
        first = unit.first_row + problem.first_key
        count = problem.stop_key - problem.first_key
        fill(sums.dk + first * sums.width, count * sums.width, 0)
        fill(sums.dv + first * sums.value_width, count * sums.value_width, 0)


@routine
def add_bias_rows(dbias: BiasGradient, start: int, queries: int, keys: int, slopes: Floats) -> None:
    """Add `slopes`, which is queries × keys, to the bias's gradient."""
    like = splat(dbias.data, 0)
    for query in range(queries):
        out = dbias.data + (start + query * dbias.row_stride)
        for at in range(0, keys, lanes_of(out)):
            total = load_upto(out + at, keys - at) + load_like(like, slopes + (query * BLOCK + at))
            store_upto(out + at, total, keys - at)


@routine
def add_edge_tile(
    dbias: BiasGradient, start: int, mask: Mask, block: Block, keys: Keys, cursors: Words, slopes: Floats
) -> None:
    """Add `slopes`, keys × queries, to the edge bias's gradient.

    Each cursor stands just past its query's entries in this tile.
    """
    indptr = mask.indptr + block.first
    out = dbias.data + start
    for query in range(block.size):
        entry = cursors[query] - 1
        while entry >= indptr[query] and mask.indices[entry] >= keys.first:
            key = mask.indices[entry] - keys.first
            if key < keys.size:
                out[entry] += slopes[key * BLOCK + query]
            entry -= 1


@routine
def add_bias_list(dbias: BiasGradient, start: int, places: Words, count: int, slopes: Floats) -> None:
    out = dbias.data + start
    prefetch(out + (places[count - 1] + ENTRIES_AHEAD))
    for index in range(count):
        out[places[index]] += slopes[index]
