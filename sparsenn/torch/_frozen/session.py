"""What one frozen model keeps between its calls, and which model the thread is running."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.lang.memory import CACHE_LINE

ENTRY_NAME = "frozen_entry_"
_MOST_PROGRAMS = 512


class Arena(NamedTuple):
    cells: Any
    address: int  # on a cache line
    nbytes: int


class Session:
    def __init__(self) -> None:
        self.programs: dict[Hashable, Any] = {}
        self.arenas: list[Arena] = []  # the idle ones. There are as many as there have been calls at once
        self._binding = threading.Lock()

    def keep(self, key: Hashable, bind: Callable[[], Any]) -> Any:
        """One thread binds at a time, so that no weight is packed twice. The oldest program makes room."""
        with self._binding:
            if key not in self.programs:
                if len(self.programs) >= _MOST_PROGRAMS:
                    del self.programs[next(iter(self.programs))]
                self.programs[key] = bind()
            return self.programs[key]

    def take_arena(self, nbytes: int) -> Arena:
        """To be put back among `arenas`."""
        try:
            if (arena := self.arenas.pop()).nbytes >= nbytes:
                return arena
            del arena
        except IndexError:
            pass
        cells = np.empty(nbytes + CACHE_LINE, np.uint8)
        return Arena(cells, cells.ctypes.data + -cells.ctypes.data % CACHE_LINE, nbytes)


class _Current(threading.local):
    """The state of this thread's call of a frozen model."""

    def __init__(self) -> None:
        self.start(None, skips_padding=False)

    def start(self, session: Session | None, *, skips_padding: bool) -> None:
        self.session: Any = session  # None outside a call
        self.skips_padding = skips_padding
        self.is_captured = False  # whether the call goes through Dynamo
        self.is_in_a_graph = False
        self.has_compiled_a_graph = False  # for the frame that is being captured
        self.has_run_a_graph = False
        self.has_run_a_step = False  # one of our kernels
        self.obstacle: str | None = None  # why the first graph with no step of ours has none
        self.fallbacks: list[Any] = []  # the guards of the frames that this call has left uncaptured


current = _Current()
