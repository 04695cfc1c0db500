"""What running models keep between calls: their plans, and the memory that their programs work in."""

import ctypes
import os
import threading
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.lang.memory import CACHE_LINE

from .types import Array

_MOST_PLANS = 2048
_MOST_PLAN_BYTES = 16 << 20
_RUNS_PER_REVIEW = 128  # an arena that is far too large for so many runs in a row is given back


class _Planning:
    """One thread plans at a time, so that no weight is packed twice. A fork's child starts with the lock free."""

    def __init__(self) -> None:
        self.renew()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.renew)

    def renew(self) -> None:
        self.lock = threading.RLock()


planning = _Planning()


@dataclass(eq=False)
class Plan:
    """A model's tasks, made ready for one set of sizes as each is first reached."""

    sizes: dict[str, int]
    prepared: dict[int, Any] = field(default_factory=dict)  # by the task's number
    nbytes: int = 0


class Arena(NamedTuple):
    words: Array  # a cache line, whose first word is the status cell, and then `nbytes`
    address: int  # of those `nbytes`
    nbytes: int
    status_address: int
    status: ctypes.c_int64


class Workspace:
    """Models that share one share its limits and its arenas. Threads may share it too."""

    def __init__(self) -> None:
        self.plans: dict[Hashable, Plan] = {}
        self._idle: list[Arena] = []  # there are as many as there have been calls at once
        self._runs = 0
        self._largest_need = 0  # since the last review

    def keep(self, key: Hashable, plan: Plan) -> Plan:
        """Remember a plan, unless another thread has. The oldest make room."""
        with planning.lock:
            held = sum([kept.nbytes for kept in self.plans.values()])
            while len(self.plans) >= _MOST_PLANS or held > _MOST_PLAN_BYTES:
                held -= self.plans.pop(next(iter(self.plans))).nbytes
            return self.plans.setdefault(key, plan)

    def take_arena(self, nbytes: int) -> Arena:
        """Return memory for one run, to be given back with `return_arena`."""
        self._runs += 1
        self._largest_need = max(self._largest_need, nbytes)
        if self._runs >= _RUNS_PER_REVIEW:
            self._review()
        try:
            arena = self._idle.pop()
        except IndexError:
            return _new_arena(nbytes)
        if arena.nbytes >= nbytes:
            return arena
        del arena  # before its successor is allocated
        return _new_arena(nbytes)

    def return_arena(self, arena: Arena) -> None:
        self._idle.append(arena)

    def _review(self) -> None:
        """Arenas are taken out one by one, since other threads may take them meanwhile."""
        limit = 2 * self._largest_need + (1 << 20)
        self._runs = 0
        self._largest_need = 0
        kept = []
        while True:
            try:
                arena = self._idle.pop()
            except IndexError:
                break
            if arena.nbytes <= limit:
                kept.append(arena)
        self._idle += kept


def _new_arena(nbytes: int) -> Arena:
    words = np.empty(nbytes // 8 + 3 * CACHE_LINE // 8, np.int64)
    words = words[-words.ctypes.data % CACHE_LINE // 8 :]
    start = words.ctypes.data
    return Arena(words, start + CACHE_LINE, nbytes, status_address=start, status=ctypes.c_int64.from_address(start))
