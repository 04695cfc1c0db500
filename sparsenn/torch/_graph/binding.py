"""Makes a stretch into a program, for one set of sizes.

Its steps run once, on tensors of untouched address space, and their launches are recorded. So a step is ordinary code
that reads strides and launches kernels. It must not read a value, or have PyTorch compute one.
"""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, fx

from sparsenn_kernels.between import ROWS_AT_ONCE, copy_strided
from sparsenn_kernels.products.strided import Strided

from ..._planning.trace import untraced
from ..._runtime.program import Buffer, Program, Recorder
from ..._runtime.threads import recording, run_kernel
from ..._storage.copying import SECONDS_PER_BYTE
from ..._storage.sparse import Shape
from .nodes import substituted

Value = TypeVar("Value")


class Inputs(NamedTuple, Generic[Value]):
    """A stretch's arguments, in this order."""

    integers: list[Value]
    weights: list[Value]
    varying: list[Value]
    fixed: list[Value]  # the model's own small tensors, which are known by their addresses


class Place(NamedTuple):
    """Where a tensor lies when the program runs."""

    base: int
    offset: int
    shape: Shape
    strides: Shape


class Note(NamedTuple):
    """What `trace` and `profile` say of a step."""

    layers: list[str]
    fused: list[str]
    path: str
    weight_density: float | None
    source: Any  # its input, as a stand-in and then as a `Place`


class Bound(NamedTuple):
    program: Program
    results: list[tuple[Shape, Shape]]  # shapes and strides
    notes: list[Note]  # for each of the program's steps
    weights: list[Any]  # kept alive, since a program is found by their identities


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum([(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]) if all(shape) else 0


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Shape:
    """With the axes in this order in memory, the outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1)


def has_strides(x: Tensor, strides: Sequence[int]) -> bool:
    return all(size == 1 or own == stride for size, own, stride in zip(x.shape, x.stride(), strides, strict=True))


class Binding:
    """What the steps have to work with."""

    def __init__(self) -> None:
        self.recorder = Recorder()
        self.path, self.weight_density = "dense", None  # type: str, float | None
        self._copies: dict[tuple[Any, ...], Tensor] = {}

    def new(self, shape: Sequence[int], strides: Sequence[int] | None = None, dtype: Any = torch.float32) -> Tensor:
        strides = dense_strides(shape, range(len(shape))) if strides is None else strides
        cells = self.recorder.reserve(max(span(shape, strides), 1) * dtype.itemsize).cells
        return torch.from_numpy(cells).view(dtype).as_strided(shape, strides)

    def buffer_of(self, x: Tensor) -> Buffer:
        return self.recorder.buffer_at(x.untyped_storage().data_ptr())

    def fills_its_buffer(self, x: Tensor) -> bool:
        return x.storage_offset() == 0 and x.nbytes == x.untyped_storage().nbytes()

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        axes: list[list[int]] = []  # the size and the two steps of each, from the target's innermost
        for to, size, origin in sorted(zip(target.stride(), target.shape, source.stride(), strict=True)):
            if axes and (to, origin) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
                axes[-1][0] *= size
            elif size != 1:
                axes.append([size, to, origin])
        across, *others = axes or [[1, 1, 1]]
        down, *outer = sorted(others, key=lambda axis: axis[2] != 1) or [[1, 0, 0]]
        sides = [Strided(x.numpy(), down[side], across[side]) for side, x in [(1, target), (2, source)]]
        count = -(-down[0] // ROWS_AT_ONCE) * math.prod([axis[0] for axis in outer]) if across[0] else 0
        arguments = *sides, down[0], across[0], np.array(outer, np.int64), len(outer)
        run_kernel(copy_strided, arguments, count, 4 * target.nbytes * SECONDS_PER_BYTE)
        return target

    def laid_out(self, x: Tensor, strides: Sequence[int] | None = None) -> Tensor:
        """`x`, or a copy of it with these strides. By default it is contiguous."""
        strides = dense_strides(x.shape, range(x.dim())) if strides is None else strides
        if has_strides(x, strides):
            return x.as_strided(x.shape, strides)
        if (key := (x.data_ptr(), x.shape, x.stride(), tuple(strides))) not in self._copies:
            self._copies[key] = self.copy(self.new(x.shape, strides), x)
        return self._copies[key]

    def may_overwrite(self, result: Tensor, residual: Tensor, *others: Tensor) -> None:
        """Lets a result take its residual's place, if nothing else will read that. It spares fetching new lines."""
        old = self.buffer_of(residual)
        if self.fills_its_buffer(residual) and all(self.buffer_of(other) is not old for other in others):
            self.buffer_of(result).replaces = old


def _results(binding: Binding, wanted: list[tuple[Tensor, Shape]], inputs: list[Buffer]) -> list[Buffer]:
    """A buffer that is laid out as a result is becomes that result. Other results are copied."""
    buffers: list[Buffer] = []
    for x, strides in wanted:
        if not (has_strides(x, strides) and binding.fills_its_buffer(x)) or binding.buffer_of(x) in (*inputs, *buffers):
            x = binding.copy(binding.new(x.shape, strides), x)
        buffers.append(binding.buffer_of(x))
    return buffers


def bind(graph: fx.Graph, inputs: Inputs[fx.Node], given: Inputs[Any]) -> Bound:
    binding, notes = Binding(), list[Note]()
    tensors = [binding.new(x.shape, x.stride(), x.dtype) for x in (*given.varying, *given.fixed)]
    start, *_, end = graph.nodes
    placeholders = [start, *[node for kind in inputs for node in kind]]
    values = dict(zip(placeholders, [binding, *given.integers, *given.weights, *tensors], strict=True))

    def end_step(layers: list[str], fused: list[str], source: Any) -> None:
        if binding.recorder.end_step():
            notes.append(Note(layers, fused, binding.path, binding.weight_density, source))
        binding.path, binding.weight_density = "dense", None

    with untraced(), recording(binding.recorder.add):
        for node in graph.nodes:
            if node.op.startswith("call"):
                args, kwargs = substituted((node.args, node.kwargs), values.__getitem__)
                function = getattr(Tensor, node.target) if node.op == "call_method" else node.target
                values[node] = function(*args, **kwargs)
                end_step(node.meta["layers"], node.meta["fused"], kwargs.get("x"))
        wanted = substituted(end.args[0], values.__getitem__)
        external = [binding.buffer_of(x) for x in tensors]
        external += _results(binding, wanted, external)
        end_step([], ["copy"], None)
    program, places = binding.recorder.finish(external)

    def place(x: Tensor) -> Place:
        base, offset = places[binding.buffer_of(x)]
        return Place(base, offset + int(x.storage_offset()) * x.itemsize, tuple(x.shape), x.stride())

    notes = [note if note.source is None else note._replace(source=place(note.source)) for note in notes]
    return Bound(program, [(tuple(x.shape), tuple(strides)) for x, strides in wanted], notes, given.weights)
