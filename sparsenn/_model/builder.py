"""What an op's `launch` works with: new buffers, copies between layouts, and the recorder of its launches."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.between import ROWS_AT_ONCE, copy_strided
from sparsenn_kernels.products.strided import Strided

from .._runtime.memory import require_memory
from .._runtime.threads import run_kernel
from .._storage.copying import SECONDS_PER_BYTE
from .formulas import Operand, launch_formula
from .program import Recorder
from .types import FLOAT32, INT64, Array, DType
from .views import View, dense_strides, merged_axes, span


class NeedsReference(Exception):
    """The kernels don't take these sizes, so NumPy must run the program's ops."""


class ProductNote(NamedTuple):
    """What `trace` is told of a product."""

    x: View
    is_pruned: bool
    skips_zeros: bool
    weight_density: float
    precision: str = ""


class Builder:
    def __init__(self) -> None:
        self.recorder = Recorder()
        self.status = self.new((1,), dtype=INT64)  # a kernel sets it if an index is out of range
        self.product_note: ProductNote | None = None  # of the step that is being recorded
        self._copies: dict[tuple[Any, ...], View] = {}
        self.copies_asked_for = 0  # how often `_copies` was consulted

    def new(self, shape: Sequence[int], strides: Sequence[int] | None = None, dtype: DType = FLOAT32) -> View:
        """Return a view of a new buffer, which is contiguous unless `strides` are given."""
        shape = tuple(shape)
        strides = dense_strides(shape) if strides is None else tuple(strides)
        buffer = self.recorder.reserve(span(shape, strides) * dtype.itemsize)
        return View(buffer, dtype, shape, strides)

    def new_in_order(self, shape: Sequence[int], order: Sequence[int], dtype: DType = FLOAT32) -> View:
        """Return a view of a new buffer, whose axes lie in memory in this order."""
        require_memory("a value within the model", math.prod(shape) * dtype.itemsize)
        return self.new(shape, dense_strides(shape, order), dtype)

    def constant(self, array: Array) -> View:
        strides = tuple([stride // array.itemsize for stride in array.strides])
        return View(self.recorder.constant(array), array.dtype, array.shape, strides)

    def copy(self, target: View, source: View) -> View:
        """Copy between views of one shape and type, and return the target."""
        if not target.size:
            return target
        if source.dtype.itemsize < FLOAT32.itemsize:
            launch_formula(Operand(0), [source], target)
            return target
        axes = merged_axes([as_words(target), as_words(source)])
        across = axes[0]
        down, *outer = sorted(axes[1:], key=lambda axis: axis.strides[1] != 1)  # the source's contiguous axis first
        arguments = (
            Strided(as_words(target), down.strides[0], across.strides[0]),
            Strided(as_words(source), down.strides[1], across.strides[1]),
            down.size,
            across.size,
            np.array([(axis.size, *axis.strides) for axis in outer], np.int64),
            len(outer),
        )
        bands = -(-down.size // ROWS_AT_ONCE) * math.prod([axis.size for axis in outer])
        run_kernel(copy_strided, arguments, bands, moving_seconds(target))
        return target

    def laid_out(self, x: View, strides: Sequence[int] | None = None) -> View:
        """Return `x` with these strides, by default contiguous. It is copied if need be, once for all its readers."""
        strides = dense_strides(x.shape) if strides is None else tuple(strides)
        if x.has_strides(strides):
            return x.restrided(x.shape, strides)
        self.copies_asked_for += 1
        key = (x.buffer, x.offset, x.shape, x.strides, strides)
        if key not in self._copies:
            self._copies[key] = self.copy(self.new(x.shape, strides, x.dtype), x)
        return self._copies[key]

    def in_order(self, x: View, order: Sequence[int]) -> View:
        """Return `x` without gaps, and with its axes in this order in memory."""
        return self.laid_out(x, dense_strides(x.shape, order))

    def reshaped(self, x: View, shape: Sequence[int]) -> View:
        """Return `x` in another shape. No value changes once it is made, so a view is as good as a copy."""
        if not x.size:
            return x.restrided(shape, dense_strides(shape))
        return x.reshaped(shape) or self.laid_out(x).restrided(shape, dense_strides(shape))


def as_words(x: View) -> View:
    """Return a view of the same bits as float32, along a new last axis. So one kernel moves any wide type."""
    words = x.dtype.itemsize // FLOAT32.itemsize
    strides = [stride * words for stride in x.strides]
    return x.retyped(FLOAT32).restrided((*x.shape, words), (*strides, 1))


def moving_seconds(x: View) -> float:
    """Return about how long one thread takes to read and write so much, which decides how many threads do."""
    return 4 * x.nbytes * SECONDS_PER_BYTE  # a few times a plain copy's, to allow for strides and arithmetic
