"""Every route of `a @ b + bias` into a dense array."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np

from ..._planning.costs import Model
from ..._planning.dispatch import Request, Route
from ..._storage.forms import Form
from ..._storage.operands import DType
from ..._storage.sparse import Array
from .blocked import blas_route, blocked_route, few_row_routes, suits_blas
from .entries import csr_csr_route, csr_dense_routes, scatter_route
from .views import Product

NEARLY_FULL = 0.85  # whatever the rates say, looking for zeros can't pay beyond this density
_NO_TERMS = Model("product/no_terms", overhead=1e-6)


@cache
def no_bias(dtype: DType) -> Array:
    return np.zeros(1, dtype)


def may_lead(request: Request, form: Form) -> bool:
    """Whether routes that skip this operand's zeros are worth drafting. Until it is sampled it counts as full."""
    return form.is_sparse or form.density <= NEARLY_FULL or request.path != "auto"


def empty_sum_routes(nbytes: float, bias_shape: Sequence[int] = (-1,)) -> list[Route]:
    """For a product with no terms or no results, which is only its bias."""

    def step(out: Array, operands: Sequence[Any], bias: Array) -> None:
        out[...] = bias.reshape(bias_shape)

    return [Route(path, _NO_TERMS, {"overhead": 1}, nbytes, lambda seconds: step) for path in ("dense", "sparse")]


def dense_storage_routes(request: Request, product: Product) -> Iterator[Route]:
    for side in (product, product.T):
        yield blocked_route(side, False)
        yield from few_row_routes(side, may_lead(request, side.a.form) and not side.a.form.is_sparse)
        if may_lead(request, side.a.form) and not side.a.form.is_sparse and not side.b.form.is_sparse:
            yield blocked_route(side, True)


def product_routes(request: Request, product: Product, may_use_blas: bool) -> list[Route]:
    """The result is in C order. A sparse operand is never made dense on the sparse path."""
    if 0 in product.sizes:
        return empty_sum_routes(product.held_bytes)
    has_csr = product.a.form.is_sparse or product.b.form.is_sparse
    routes = [route for route in dense_storage_routes(request, product) if route.path == "dense" or not has_csr]
    routes += [blas_route(product)] if may_use_blas and suits_blas(product) else []
    for side in (product, product.T):
        a, b = side.a, side.b
        if a.form.is_sparse and b.form.is_sparse:
            routes.append(csr_csr_route(side))
        elif may_lead(request, a.form) and not b.form.is_sparse:
            routes += csr_dense_routes(side)
            routes += [scatter_route(side)] if a.is_stored_flipped and a.form.is_sparse else []
    return routes
