"""What a rule is, and how it leaves a call to PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

TOO_SMALL = "it is too small to repay taking it"


class Declined(Exception):
    """Raised before anything is changed. The call stays PyTorch's."""

    def __init__(self, reason: str) -> None:
        self.reason = reason


class Rule(NamedTuple):
    """For one of PyTorch's functions, whose arguments both `size` and `run` take.

    `size` is the call's work, as a multiple of the least that is worth taking. Checkpointing runs a call first without
    gradients and then with them, so neither that nor a random op's verdict may depend on whether they are on.
    """

    op: str
    size: Callable[..., float]
    run: Callable[..., Any]
