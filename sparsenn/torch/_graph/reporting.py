"""Tells `trace` of the calls that stay PyTorch's. The runtime tells it of its own steps."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import fx

from ..._model.report import Timed
from ..._planning.trace import Decision, record
from .aten import layer_of, name_of


class EagerCall(NamedTuple):
    """A call that is left to PyTorch."""

    name: str
    layer: str
    reason: str

    @classmethod
    def of(cls, node: fx.Node, reason: str) -> "EagerCall":
        return cls(name_of(node), layer_of(node), reason)


class _Timing(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, left: dict[fx.Node, EagerCall]) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._left = left

    def run_node(self, node: fx.Node) -> Any:
        start = time.perf_counter()
        value = super().run_node(node)
        seconds = time.perf_counter() - start
        if node in self._left:
            name, layer, reason = self._left[node]
            record(Decision(name, "torch", None, reason), Timed([layer], [name], None, seconds))
        return value


def run_traced(module: fx.GraphModule, left: dict[fx.Node, EagerCall], values: Sequence[Any]) -> Any:
    return _Timing(module, left).run(*values)
