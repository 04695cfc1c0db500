"""What the dispatcher would do with a call, without running it."""

from collections.abc import Callable
from typing import Any

from .._planning.dispatch import Choice
from .._planning.trace import listening, untraced


class _Planned(Exception):
    """Stops a call that has been checked and planned, before anything is allocated."""


def _stop(decision: Any, choice: Choice | None) -> None:
    raise _Planned(choice)


def planned(call: Callable[[], object]) -> Choice | None:
    """Raises what the call would for its arguments, or for its size. None if there was nothing to choose."""
    try:
        with untraced(), listening(_stop):
            call()
    except _Planned as stop:
        choice: Choice | None = stop.args[0]
        return choice
    return None
