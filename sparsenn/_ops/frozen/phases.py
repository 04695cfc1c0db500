"""A transposed convolution's weight, packed as an ordinary one for each phase of the stride."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.conv.geometry import Gather

from ..._planning.costs import add_work
from ..._storage.convert import to_dense
from ..._storage.operands import DType
from ..._storage.sampling import count_nonzeros
from ..._storage.sparse import Array, Operand, Shape
from ..conv.geometry import Convolution, one_window, tracks_of, with_tracks
from ..conv.method import Method, PreparedMethod
from ..products.views import c_steps
from .weights import Filters, PackedWeight, storage_for


def has_gaps(kernel: Shape, stride: Shape, dilation: Shape) -> bool:
    """Return whether a phase has no tap, so that no gather would finish its cells."""
    return any(taps < step or math.gcd(step, gap) > 1 for taps, step, gap in zip(kernel, stride, dilation, strict=True))


def _turned(weight: Array, groups: int) -> Array:
    """Swap the inputs and the outputs within each group."""
    first, second, *kernel = weight.shape
    return (
        weight.reshape(groups, first // groups, second, *kernel)
        .swapaxes(1, 2)
        .reshape(groups * second, first // groups, *kernel)
    )


def _joined(phases: tuple[Method, ...], keys: list[int]) -> Method:
    """Return one method that runs each phase's, on the packed weight that its key names."""

    def prepare(seconds: float) -> PreparedMethod:
        runs = [method.prepare(seconds / len(phases)) for method in phases]

        def run_all(target: Array, source: Array, packed: dict[int, Any], epilogue: Any) -> None:
            for run, key in zip(runs, keys, strict=True):
                run(target, source, packed[key], epilogue)

        return run_all

    work = add_work(*[method.work for method in phases])
    nbytes = max([method.nbytes for method in phases])
    return Method(phases[0].model, work, nbytes, prepare, sum([method.table_bytes for method in phases]))


class PhasedFilters(Filters):
    """A transposed layer's filters, with the shape of an ordinary weight. Its methods take a gather for each phase."""

    __slots__ = ()

    @property
    def given_shape(self) -> Shape:
        return self.shape[1] * self.groups, self.shape[0] // self.groups, *self.shape[2:]

    def gathers(self, convolution: Convolution, x_steps: Shape, y_steps: Shape, stride: Shape) -> list[Gather]:
        """Return each phase's gather. Its `weight_start` is the number of its last tap, which keys its weights."""
        return convolution.backward(y_steps, x_steps, c_steps(convolution.weight.array_shape), stride)

    def _phase(self, gather: Gather) -> tuple[Filters, Gather]:
        """Return one phase as an ordinary convolution."""
        taps = tuple([track.taps for track in tracks_of(gather)[6 - len(self.shape) :]])
        entries = self.entries * math.prod(taps) // math.prod(self.shape[2:])
        filters = Filters((*self.shape[:2], *taps), self.groups, self.storage, entries, self.itemsize)
        lying = one_window(filters.shape, self.groups, filters.steps)
        tracks = [
            own._replace(weight_step=other.weight_step)
            for own, other in zip(tracks_of(gather), tracks_of(lying), strict=True)
        ]
        channels = lying.channels._replace(
            source_step=gather.channels.source_step, target_step=gather.channels.target_step
        )
        return filters, with_tracks(gather, tracks)._replace(channels=channels, weight_start=0)

    def _by_phases(
        self, gathers: list[Gather], methods_of: Callable[[Filters, Gather], Iterator[Method]]
    ) -> Iterator[Method]:
        for phases in zip(*[methods_of(*self._phase(gather)) for gather in gathers], strict=False):
            yield _joined(phases, [gather.weight_start for gather in gathers])

    def methods(self, gather: Any) -> Iterator[Method]:
        return self._by_phases(gather, Filters.methods)

    def skipping_methods(self, gather: Any, density: float) -> Iterator[Method]:
        return self._by_phases(gather, lambda filters, phase: filters.skipping_methods(phase, density))


class PhasedWeight(NamedTuple):
    filters: PhasedFilters
    data: dict[int, Any]
    parts: list[tuple[tuple[slice, ...], PackedWeight]]  # each with its taps, last first

    @classmethod
    def of(
        cls, weight: Operand, shape: Shape, groups: int, dtype: DType, channels_last: bool, stride: Shape
    ) -> "PhasedWeight":
        """Pack a copy of `weight`, whose `shape` is `(in, out / groups, *kernel)`."""
        whole = _turned(to_dense(weight, dtype).reshape(shape), groups)
        kernel = shape[2:]
        entries = count_nonzeros(whole)
        storage = storage_for(whole.shape, groups, entries, dtype, channels_last)
        last_taps = [range(max(taps - step, 0), taps) for taps, step in zip(kernel, stride, strict=True)]
        data = {}
        parts = []
        for last in itertools.product(*last_taps):
            taps = tuple([slice(tap, None, -step) for tap, step in zip(last, stride, strict=True)])
            phase = np.ascontiguousarray(whole[:, :, *taps])
            parts.append((taps, PackedWeight.of(phase, phase.shape, groups, dtype, channels_last, storage)))
            data[int(np.ravel_multi_index(last, kernel))] = parts[-1][1].data
        is_finite = all(part.filters.is_finite for _, part in parts)
        return cls(PhasedFilters(whole.shape, groups, storage, entries, dtype.itemsize, is_finite), data, parts)

    @property
    def nbytes(self) -> int:
        return sum([part.nbytes for _, part in self.parts])

    def unpacked(self) -> Array:
        whole = np.empty(self.filters.shape, self.filters.dtype)
        for taps, part in self.parts:
            whole[:, :, *taps] = part.rows(np.arange(len(whole)))
        return _turned(whole, self.filters.groups)

    def rows(self, numbers: Array) -> Array:
        picked: Array = self.unpacked()[numbers]
        return picked
