"""What the dispatcher would do with a call, without running it."""

from collections.abc import Callable
from typing import Any

from .._planning.dispatch import Choice, Quote


def quote(op: Callable[..., Any], /, *args: Any, path: Any = "auto", **kwargs: Any) -> Choice:
    """Raises what the call would for its arguments, or for its size. Nothing is allocated, run or traced."""
    choice: Choice = op(*args, **kwargs, path=Quote(path))
    return choice
