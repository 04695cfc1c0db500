"""What one frozen model keeps between its calls, and which model the thread is running."""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from torch import nn
from torch.utils.hooks import RemovableHandle

from sparsenn_kernels.lang.memory import CACHE_LINE

from .._context import forward_hooks

ENTRY_NAME = "frozen_entry_"
_MOST_PROGRAMS = 512


class Arena(NamedTuple):
    cells: Any
    address: int  # on a cache line
    nbytes: int


class Session:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._hooks = (-1, 0)  # PyTorch's count of all the hooks ever made, and the version that was found then
        self.programs: dict[Hashable, Any] = {}
        self.arenas: list[Arena] = []  # the idle ones. There are as many as there have been calls at once
        self._binding = threading.Lock()

    def hooks_version(self) -> int:
        """It changes when a hook is added to the model. Dynamo notices only those that are removed."""
        if (made := RemovableHandle.next_id) != self._hooks[0]:
            self._hooks = made, hash(tuple(forward_hooks(self._model)))
        return self._hooks[1]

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
    session: Any = None  # within a call of a frozen model
    is_captured = False  # whether that call goes through Dynamo
    skips_padding = False
    is_in_a_graph = has_run_a_graph = False


current = _Current()
