"""Tells what was worked out from the settings (threads, the memory limit, the costs) that one has changed."""

from collections.abc import Callable

listeners: list[Callable[[], None]] = []


def changed() -> None:
    for listener in listeners:
        listener()
