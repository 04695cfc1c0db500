"""What one frozen model keeps between its calls, and which model the thread is running."""

import threading
from collections.abc import Hashable
from typing import Any

from ..._model.workspace import Workspace
from ..._ops.frozen.weights import Precision

ENTRY_NAME = "frozen_entry_"


class Session:
    """What one frozen model keeps between its calls."""

    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.models: dict[Hashable, Any] = {}  # what each segment of a captured graph is, with this model's weights
        self.workspace = Workspace()


class _Current(threading.local):
    """The state of this thread's call of a frozen model."""

    def __init__(self) -> None:
        self.start(None, skips_padding=False)

    def start(self, session: Session | None, *, skips_padding: bool) -> None:
        self.session: Any = session  # None outside a call
        self.skips_padding = skips_padding
        self.is_captured = False  # whether the call goes through Dynamo
        self.views_may_be_plain = False  # of frozen weights: a graph is running that neither writes nor returns one
        self.has_compiled_a_graph = False  # for the frame that is being captured
        self.has_run_a_graph = False  # a captured one, even if all its calls are PyTorch's
        self.has_run_a_step = False  # one of our kernels. A model whose first call runs none warns
        self.obstacle: str | None = None  # why the first graph with no step of ours has none
        self.fallbacks: list[Any] = []  # the guards of the frames that this call has left uncaptured


current = _Current()
