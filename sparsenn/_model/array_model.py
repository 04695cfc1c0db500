"""A model for callers that have NumPy arrays. Small models spend most of a call in Python, which this cuts short."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._planning.trace import is_tracing
from .._runtime.thread_count import get_num_threads
from .model import Model
from .sizes import Bindings
from .tasks import RecordedProgram
from .tensors import TensorRef, address_of, allocate_array, layouts_key
from .types import Array


class _LastCall(NamedTuple):
    layouts: list[Any]
    program: RecordedProgram


class ArrayModel(Model):
    """If the whole model is one program, a call that is like the one before it goes straight there."""

    _last: _LastCall | None = None

    def run(self, inputs: Sequence[Array], sizes: Bindings | None = None) -> list[Array]:
        layouts: list[Any] = [get_num_threads(), sizes]
        for x in inputs:
            layouts += (x.dtype, x.shape, x.strides, x.flags.aligned)
        last = self._last
        if last is not None and last.layouts == layouts and not is_tracing():
            return last.program.run_on_arrays(list(map(address_of, inputs)), self._workspace, self._max_threads)

        given = [TensorRef.of(x) for x in inputs]
        key = layouts_key(given, sizes or {})
        outputs = self.call(key, given, sizes or {}, allocate_array)
        plan = self._workspace.plans.get(self._plan_key(key))
        if (
            plan is not None
            and len(self._tasks) == 1
            and all(x.owner is array for x, array in zip(given, inputs, strict=True))
        ):
            program = plan.prepared.get(0)
            if isinstance(program, RecordedProgram) and program.is_whole(self.graph):
                self._last = _LastCall(layouts, program)
        return [output.array() for output in outputs]
