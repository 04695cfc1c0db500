"""`trace`, which shows what the dispatcher chose."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple


class Decision(NamedTuple):
    """Which path one call took, and why. `density` is that of the operand that decided, if one did."""

    op: str
    path: str
    density: float | None
    reason: str


Listener = Callable[[Decision, Any], None]  # also given the dispatcher's `Choice`, or None if it made none
# Each holder maps its own thread to its listener, since a new thread may inherit the context. It is emptied on
# exit, for tasks that copied the context and outlive the block.
_holders: ContextVar[tuple[dict[int, Listener], ...]] = ContextVar("sparsenn_traces", default=())
is_tracing = _holders.get


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Call `listener` for each decision that this thread or task makes within the block."""
    holder = {threading.get_ident(): listener}
    token = _holders.set((*_holders.get(), holder))
    try:
        yield
    finally:
        holder.clear()
        _holders.reset(token)


@contextmanager
def trace() -> Iterator[list[Decision]]:
    """Collect a `Decision(op, path, density, reason)` for each op called in the block, in this thread or task.

    >>> import numpy as np, sparsenn
    >>> with sparsenn.trace() as decisions:
    ...     y = sparsenn.relu(np.ones(3))
    >>> decisions[0].op, decisions[0].path
    ('relu', 'dense')
    """
    decisions: list[Decision] = []
    with listening(lambda decision, choice: decisions.append(decision)):
        yield decisions


@contextmanager
def untraced() -> Iterator[None]:
    """Keep timing loops out of the caller's trace, which would slow them and flood it."""
    token = _holders.set(())
    try:
        yield
    finally:
        _holders.reset(token)


def record(decision: Decision, choice: Any = None) -> None:
    """Hand a decision to this thread's listeners."""
    for holder in _holders.get():
        if (listener := holder.get(threading.get_ident())) is not None:
            listener(decision, choice)
