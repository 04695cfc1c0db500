"""Makes a route whose step fills a plain array into one that gives a layer's result or gradient."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.csr import Csr

from ..._planning.dispatch import Route, Run
from ..._storage.convert import csr_bytes, to_csr, to_dense, values_at
from ..._storage.forms import Form
from ..._storage.operands import DType, compute_type
from ..._storage.result import Result
from ..._storage.sparse import Array, on_copied_pattern
from ..drivers.routes import finished
from .routes import no_bias
from .sampled import sparse_gradient
from .views import Fill, in_order, memory_order


def filling_result(route: Route, result: Result, bias: Form | None) -> Route:
    """Of a forward op."""

    def filling(step: Fill) -> Run:
        def run(out: Array | None, *operands: Any) -> Any:
            buffer = result.buffer(out)
            biases = no_bias(result.compute) if bias is None else to_dense(operands[bias.position], result.compute)
            step(buffer, operands, biases)
            return result.from_buffer(buffer, out)

        return run

    return finished(route, filling)


def filling_gradient(route: Route, result: Result) -> Route:
    """Of the input."""

    def filling(step: Fill) -> Run:
        def run(operands: Sequence[Any]) -> Any:
            step(buffer := result.buffer(None), operands, no_bias(result.compute))
            return result.from_buffer(buffer, None)

        return run

    return finished(route, filling)


class WeightGradient:
    """A dense weight's lies in its own order, and a sparse one's on its pattern."""

    def __init__(self, weight: Form, dtype: DType, dy: Form, x: Form, held_bytes: float) -> None:
        self._weight, self._compute, self.order = weight, compute_type(dtype), memory_order(weight)
        self._flat, self._stored = Result.of((weight.size,), dtype), sparse_gradient(weight, dtype, dy, x, weight)
        self._layout = (weight.shape[0], math.prod(weight.shape[1:]))
        pattern_bytes = 2 * csr_bytes(weight.shape[0], weight.entries, self._compute) if weight.is_sparse else 0
        self.entries_bytes = held_bytes + pattern_bytes
        self.full_bytes = self.entries_bytes + self._flat.buffered_nbytes

    def _pattern(self, operands: Sequence[Any]) -> Csr:
        stored = operands[self._weight.position]
        return on_copied_pattern(to_csr(stored, stored.dtype, self._layout), np.empty(stored.entries, self._compute))

    def in_full(self, route: Route) -> Route:
        """The step is given a flat array of zeros."""
        weight, dtype = self._weight, self._compute

        def filling(step: Fill) -> Run:
            def run(operands: Sequence[Any]) -> Any:
                step(buffer := np.zeros(weight.size, dtype), operands, no_bias(dtype))
                if not weight.is_sparse:
                    return in_order(self._flat.from_buffer(buffer, None), weight.shape, self.order)
                pattern = self._pattern(operands)
                return self._stored.from_csr(pattern._replace(data=values_at(pattern, buffer, dtype)), None)

            return run

        return finished(route, filling)

    def at_entries(self, route: Route) -> Route:
        """The step is given a CSR matrix, flattened after the first axis, whose values it sets."""

        def filling(step: Callable[..., None]) -> Run:
            def run(operands: Sequence[Any]) -> Any:
                step(gradient := self._pattern(operands), operands, no_bias(self._compute))
                return self._stored.from_csr(gradient, None)

            return run

        return finished(route, filling)
