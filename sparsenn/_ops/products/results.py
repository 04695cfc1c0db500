"""Turns a route that fills a plain array into one that returns a layer's result or gradient."""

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
    """Wrap a route so that it allocates and returns a forward op's result."""

    def filling(fill: Fill) -> Run:
        def run(out: Array | None, *operands: Any) -> Any:
            buffer = result.buffer(out)
            biases = no_bias(result.compute) if bias is None else to_dense(operands[bias.position], result.compute)
            fill(buffer, operands, biases)
            return result.from_buffer(buffer, out)

        return run

    return finished(route, filling)


def filling_gradient(route: Route, result: Result) -> Route:
    """Wrap a route so that it allocates and returns the input's gradient."""

    def filling(fill: Fill) -> Run:
        def run(operands: Sequence[Any]) -> Any:
            buffer = result.buffer(None)
            fill(buffer, operands, no_bias(result.compute))
            return result.from_buffer(buffer, None)

        return run

    return finished(route, filling)


class WeightGradient:
    """Makes a weight's gradient: a dense weight's in its memory order, a sparse one's on its pattern."""

    def __init__(self, weight: Form, dtype: DType, dy: Form, x: Form, held_bytes: float) -> None:
        self._weight = weight
        self._compute = compute_type(dtype)
        self.order = memory_order(weight)
        self._flat = Result.of((weight.size,), dtype)
        self._stored = sparse_gradient(weight, dtype, dy, x, weight)
        self._layout = (weight.shape[0], math.prod(weight.shape[1:]))
        pattern_bytes = 2 * csr_bytes(weight.shape[0], weight.entries, self._compute) if weight.is_sparse else 0
        self.entries_bytes = held_bytes + pattern_bytes
        self.full_bytes = self.entries_bytes + self._flat.buffered_nbytes

    def _pattern(self, operands: Sequence[Any]) -> Csr:
        stored = operands[self._weight.position]
        return on_copied_pattern(to_csr(stored, stored.dtype, self._layout), np.empty(stored.entries, self._compute))

    def in_full(self, route: Route) -> Route:
        """Wrap a route that fills a flat array of zeros."""
        weight = self._weight
        dtype = self._compute

        def filling(fill: Fill) -> Run:
            def run(operands: Sequence[Any]) -> Any:
                buffer = np.zeros(weight.size, dtype)
                fill(buffer, operands, no_bias(dtype))
                if not weight.is_sparse:
                    return in_order(self._flat.from_buffer(buffer, None), weight.shape, self.order)
                pattern = self._pattern(operands)
                return self._stored.from_csr(pattern._replace(data=values_at(pattern, buffer, dtype)), None)

            return run

        return finished(route, filling)

    def at_entries(self, route: Route) -> Route:
        """Wrap a route that sets the values of a CSR matrix, which is flattened after the first axis."""

        def filling(fill: Callable[..., None]) -> Run:
            def run(operands: Sequence[Any]) -> Any:
                gradient = self._pattern(operands)
                fill(gradient, operands, no_bias(self._compute))
                return self._stored.from_csr(gradient, None)

            return run

        return finished(route, filling)
