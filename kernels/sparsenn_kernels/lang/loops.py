"""Run-time loops and branches for primitives, whose own `for` and `if` are decided at compile time."""

from collections.abc import Callable, Sequence
from typing import Any

from .values import BOOL, I64, INT64, Vector, as_vector, emit

State = Sequence[Vector]


def _merged(like: State) -> list[Vector]:
    return [value.holding(emit.builder.phi(value.ir.type)) for value in like]


def _flow(targets: State, values: State, block: Any) -> None:
    for target, value in zip(targets, values, strict=True):
        target.ir.add_incoming(value.ir, block)


def fold(count: Any, state: State, step: Callable[[Vector, State], State]) -> State:
    """What `state = step(index, state)` leaves, for each index below `count`. A condition counts as 0 or 1."""
    builder, count = emit.builder, as_vector(count, INT64, None)
    before, body, after = builder.block, builder.append_basic_block("loop"), builder.append_basic_block("done")
    builder.cbranch((count > 0).ir, body, after)

    builder.position_at_end(body)
    initial = [Vector(I64(0), INT64, None), *state]
    index, *current = carried = _merged(initial)
    updated = [index + 1, *step(index, current)]
    latch = builder.block
    builder.cbranch((updated[0] < count).ir, body, after)
    _flow(carried, initial, before)
    _flow(carried, updated, latch)

    builder.position_at_end(after)
    final = _merged(state)
    _flow(final, state, before)
    _flow(final, updated[1:], latch)
    return final


def repeat(count: Any, step: Callable[[Vector], None]) -> None:
    """`step(index)` for each index below `count`."""

    def stateless(index: Vector, state: State) -> State:
        step(index)
        return state

    fold(count, [], stateless)


def when(condition: Any) -> Any:
    """A context whose instructions run only if `condition` holds. No value made inside may be used after it."""
    return emit.builder.if_then(as_vector(condition, BOOL, None).ir)
