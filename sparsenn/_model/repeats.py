"""Plans a step once, however many of a model's layers repeat it.

An op's `launch` never reads its operands' values. So its launches follow from its settings, its operands' layouts, and
which of those share a buffer. A later step that agrees in all three is the same launches on other buffers.

A linear layer's packed weight counts as one more operand. These steps are always planned anew:

- convolutions and pruned layers, whose `launch` looks into the packed weight;
- views, which have no launches to save;
- a step that asks for an operand in another layout. Such copies are cached across steps, so its launches may lack the
  copying, or read another step's copy.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from .builder import Builder, ProductNote
from .graph import Op
from .ops import Linear
from .program import Excerpt
from .views import Buffer, Sizes, View
from .weights import Weight


class _Step(NamedTuple):
    """What an op's `launch` was given, and what it left in the builder."""

    operands: list[View]
    excerpt: Excerpt
    result: View
    product_note: ProductNote | None


def _layouts(views: list[View]) -> Hashable:
    """Return all that a `launch` may know of these views. Each buffer is numbered by the first view of it."""
    buffers = [view.buffer for view in views]
    return tuple(
        [
            (buffers.index(view.buffer), view.buffer.nbytes, view.offset, view.dtype, view.shape, view.strides)
            for view in views
        ]
    )


def _rebound(view: View, substitutes: dict[Buffer, Buffer]) -> View:
    return View(substitutes.get(view.buffer, view.buffer), view.dtype, view.shape, view.strides, view.offset)


class Repeats:
    """Launches ops for one recording, and remembers the steps that it may repeat."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._steps: dict[Hashable, _Step] = {}

    def launch(self, op: Op, shape: Sizes, positional: list[Any], named: dict[str, View]) -> View:
        """Do what `op.launch` does, and return its result."""

        def launch_anew() -> View:
            result: View = op.launch(self._builder, shape, *positional, **named)
            return result

        operands = [*positional, *named.values()]
        weight_format = None
        weight_density = 1.0
        if isinstance(op, Linear):
            weight = Weight.pack(positional[1:], op.packing)
            if not isinstance(weight.data, np.ndarray):  # it is pruned
                return launch_anew()
            operands = [positional[0], self._builder.constant(weight.data), *named.values()]
            weight_format = weight.filters._replace(entries=0)  # a full weight's stray zeros change no launch
            weight_density = weight.filters.density
        elif op.packs_weights or op.is_view:
            return launch_anew()

        key = (op.key, shape, weight_format, tuple(named), _layouts(operands))
        if key in self._steps:
            return self._repeat(self._steps[key], operands, weight_density)
        copies_before = self._builder.copies_asked_for
        with self._builder.recorder.excerpting() as excerpt:
            result = launch_anew()
        if self._builder.copies_asked_for == copies_before:
            self._steps[key] = _Step(operands, excerpt, result, self._builder.product_note)
        return result

    def _repeat(self, step: _Step, operands: list[View], weight_density: float) -> View:
        given = {then.buffer: now.buffer for then, now in zip(step.operands, operands, strict=True)}
        substitutes = self._builder.recorder.repeat(step.excerpt, given)
        note = step.product_note
        if note is not None:
            self._builder.product_note = note._replace(x=_rebound(note.x, substitutes), weight_density=weight_density)
        return _rebound(step.result, substitutes)
