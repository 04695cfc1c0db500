"""What the routes of `a @ b + bias` share, and those that follow entries."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from ..._planning.costs import Model
from ..._planning.dispatch import Request, Route
from ..._storage.forms import Form
from ..._storage.operands import DType
from ..._storage.sparse import Array
from .entries import csr_csr_route, csr_dense_routes, scatter_route
from .views import Product

NEARLY_FULL = 0.85  # whatever the rates say, looking for zeros can't pay beyond this density
_NO_TERMS = Model("product/no_terms", overhead=1e-6)


@cache
def no_bias(dtype: DType) -> Array:
    """Return the one zero that stands for an absent bias. Callers tell it by identity."""
    return np.zeros(1, dtype)


def may_lead(request: Request, form: Form) -> bool:
    """Return whether to draft routes that skip this operand's zeros. Until it is sampled, it counts as full."""
    return form.is_sparse or form.density <= NEARLY_FULL or request.path != "auto"


def empty_sum_routes(nbytes: float, bias_shape: Sequence[int] = (-1,)) -> list[Route]:
    """Return the routes of a product with no terms or no results, which is only its bias."""

    def step(out: Array, operands: Sequence[Any], bias: Array) -> None:
        out[...] = bias.reshape(bias_shape)

    return [Route(path, _NO_TERMS, {"overhead": 1}, nbytes, lambda seconds: step) for path in ("dense", "sparse")]


def entry_routes(request: Request, product: Product) -> Iterator[Route]:
    """Yield the routes that follow one factor's entries, or both's, into a result in C order."""
    for side in (product, product.T):
        a = side.a
        b = side.b
        if a.form.is_sparse and b.form.is_sparse:
            yield csr_csr_route(side)
        elif may_lead(request, a.form) and not b.form.is_sparse:
            yield from csr_dense_routes(side)
            if a.is_stored_flipped and a.form.is_sparse:
                yield scatter_route(side)
