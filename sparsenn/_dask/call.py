"""A call with Dask arrays among its arguments: checked now, and run later block by block."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from typing import Any

import numpy as np
import scipy.sparse

from .._planning.calls import as_tuple, bind, signature_of
from .._planning.spec import Arguments, Op, OpSpec, spec_of
from .._planning.trace import untraced
from .._storage.sparse import Shape
from .._tools.estimates import quote
from .chunks import Chunks, Lazy, as_lazy, is_scipy, stored_like
from .graph import BlockOptions, Mapped


def _defaults(op: Op) -> Arguments:
    return {name: parameter.default for name, parameter in signature_of(op).parameters.items()}


def _one_cell(x: Any) -> Any:
    """Integers may be classes or indices, for which only 0 is sure to do."""
    return stored_like(x, np.full((1,) * x.ndim, x.dtype.kind not in "iu"))


def _stand_in(x: Lazy, shape: Shape) -> Any:
    """Zeros that take no memory."""
    if is_scipy(x):
        return scipy.sparse.csr_array(shape, dtype=x.dtype)
    return np.broadcast_to(np.zeros((), x.dtype), shape)


@dataclass
class Cut:
    """How one call is divided."""

    grid: Chunks  # of the forward op's result
    aligned: dict[str, Lazy]  # already cut to match. The other arrays are shared
    options: Arguments = field(default_factory=dict)  # those that differ for a block
    block_options: BlockOptions | None = None


@dataclass
class LazyCall:
    op: Op
    spec: OpSpec
    arrays: dict[str, Any]
    options: Arguments

    @classmethod
    def of(cls, op: Op, args: tuple[Any, ...], kwargs: Arguments) -> "LazyCall":
        spec, arguments = spec_of(op), _defaults(op) | bind(op.__name__, op, args, kwargs)  # it draws a seed, once
        if arguments.pop("out", None) is not None:
            raise ValueError("out can't be filled by a lazy result; leave it out, and use dask.array.store")
        names = {"dy", *spec.arrays, spec.output_as, spec.extra and spec.extra.name}
        defaults = _defaults(op)  # an optional array that is None, or a plain integer, stays an option
        arrays = {
            name: value
            for name, value in arguments.items()
            if name in names and (defaults[name] is Parameter.empty or not isinstance(value, int | None))
        }
        return cls(op, spec, arrays, {name: value for name, value in arguments.items() if name not in arrays})

    @property
    def is_backward(self) -> bool:
        return self.op is self.spec.backward

    def make_lazy(self, *but: str) -> dict[str, Lazy]:
        """Turns all the arrays into Dask's, and returns them but for these."""
        self.arrays = {name: as_lazy(name, value) for name, value in self.arrays.items()}
        return {name: x for name, x in self.arrays.items() if name not in but}

    def result_shape(self) -> Shape:
        """The forward op's."""
        arguments = _defaults(self.spec.forward) | self.options | self.arrays
        return self.spec.shape(arguments | {self.spec.arrays[0]: self.input})

    @property
    def input(self) -> Lazy:
        """The forward op's first array. A backward op that doesn't take it has a `dy` of its shape."""
        return self.arrays[self.spec.arrays[0] if self.spec.arrays[0] in self.arrays else "dy"]

    def try_out(self, **unit_options: Any) -> tuple[Any, ...]:
        """Runs the op on one cell of each array, which checks the options and shows the results' types."""
        options = {name: unit_options.get(name, value) for name, value in self.options.items()}
        with untraced():
            examples = as_tuple(self.op(**options | {name: _one_cell(x) for name, x in self.arrays.items()}))
        if any(isinstance(example, tuple) for example in examples):
            raise ValueError(
                "a result whose size depends on the data can't be lazy; ask for the whole gradient, "
                "or call the op on each block with dask.delayed"
            )
        return examples

    def mapped(self, cut: Cut, unchecked: tuple[str, ...] = ()) -> Mapped:
        """It first plans a call of the first block's shapes, so that a mismatch is reported now."""
        options = self.options | cut.options
        shared = {name: x for name, x in self.arrays.items() if name not in cut.aligned}
        shapes = {name: x.shape for name, x in shared.items()}
        shapes |= {name: tuple(sizes[0] for sizes in x.chunks) for name, x in cut.aligned.items()}
        if self.spec.extra is not None and not self.spec.extra.is_kept:
            unchecked += (self.spec.extra.name,)  # zeros wouldn't be valid indices
        stand_ins = {name: _stand_in(x, shapes[name]) for name, x in (shared | cut.aligned).items()}
        checked = {name: value for name, value in (options | stand_ins).items() if name not in unchecked}
        with suppress(MemoryError):  # a worker has its own memory
            quote(self.op, **checked)
        return Mapped(partial(self.op, **options), tuple(map(len, cut.grid)), cut.aligned, shared, cut.block_options)

    def run(self, cut: Cut, examples: tuple[Any, ...], features: Shape = ()) -> Any:
        """The lazy results. `features` is the shape of a shared array that wasn't given, such as a bias."""
        mapped, results = self.mapped(cut), list[Any]()
        for number, example in enumerate(examples):
            of = self.spec.gradients[number].of if self.is_backward else None
            if example is None:
                results.append(None)
            elif of in getattr(self.spec.split, "shared", ()):
                results.append(mapped.summed(number, example, self.arrays[of].shape if of in self.arrays else features))
            else:
                results.append(
                    mapped.joined(number, example, cut.aligned[of].chunks if of in cut.aligned else cut.grid)
                )
        return results[0] if len(results) == 1 else tuple(results)
