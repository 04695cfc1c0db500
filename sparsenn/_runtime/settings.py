"""Lets caches know when a setting changes: the thread count, the memory limit or the costs."""

from collections.abc import Callable

listeners: list[Callable[[], None]] = []


def changed() -> None:
    for listener in listeners:
        listener()
