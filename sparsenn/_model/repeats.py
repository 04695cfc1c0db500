"""Plans a step once, however many of a model's layers repeat it.

An op's `launch` sees only views, which hold no values. So its launches follow from its settings, its operands' layouts,
and which of those share a buffer. A later step that agrees in all three is the same launches on other buffers.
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
    """What an op's `launch` was given, and all that it did."""

    operands: list[View]
    excerpt: Excerpt
    result: View
    product_note: ProductNote | None


def _layouts(views: list[View]) -> Hashable:
    """Describe all that an op can tell about these views. Each buffer is named by the first view of it."""
    buffers = [view.buffer for view in views]
    return tuple(
        [
            (buffers.index(view.buffer), view.buffer.nbytes, view.offset, view.dtype, view.shape, view.strides)
            for view in views
        ]
    )


def _moved(view: View, substitutes: dict[Buffer, Buffer]) -> View:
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

        filters = None
        operands = [*positional, *named.values()]
        if isinstance(op, Linear):
            filters, packed = Weight.pack(positional[1:], op.packing)[:2]
            if not isinstance(packed, np.ndarray):  # a pruned weight's launches follow its entries
                return launch_anew()
            operands = [positional[0], self._builder.constant(packed), *named.values()]
        elif op.packs_weights or op.is_view:
            return launch_anew()

        key = (op.key, shape, filters, tuple(named), _layouts(operands))
        if key in self._steps:
            return self._repeat(self._steps[key], operands)
        copies_before = self._builder.copies_asked_for
        with self._builder.recorder.excerpting() as excerpt:
            result = launch_anew()
        if self._builder.copies_asked_for == copies_before:  # steps share their copies, which the key doesn't show
            self._steps[key] = _Step(operands, excerpt, result, self._builder.product_note)
        return result

    def _repeat(self, step: _Step, operands: list[View]) -> View:
        substitutes = {then.buffer: now.buffer for then, now in zip(step.operands, operands, strict=True)}
        self._builder.recorder.repeat(step.excerpt, substitutes)
        if step.product_note is not None:
            self._builder.product_note = step.product_note._replace(x=_moved(step.product_note.x, substitutes))
        return _moved(step.result, substitutes)
