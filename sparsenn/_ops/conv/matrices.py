"""The engine's routes for a plain product of dense storage, `a @ b + bias`, taken as a convolution of one tap.

`linear`, its two gradients and 1 x 1 convolutions all come here. Either factor can take the part of the source, and
the other that of the weight. A product whose depth dwarfs its result is summed as a weight's gradient is.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..._planning.costs import add_work, price
from ..._planning.dispatch import Request, Route
from ..._storage.sparse import Array
from ..drivers.routes import finished, scaled
from ..products.corrupt import checking_weight, must_check_weight
from ..products.routes import may_lead, no_bias
from ..products.unpacked import few_row_routes
from ..products.views import Fill, Product
from . import per_call, weighing
from .geometry import matrix_gather
from .method import Method, dense, route_of

_SHALLOWEST_SUMMED = 512  # from this depth on, it may pay to share the depth among threads
_DEEPEST_STAGED = 2048  # `by_lists` stages a tile with its whole depth, so beyond this it has too few rows
_DEEPEST_RUNNING_SUM = 1 << 17  # beyond this it would drift, and needs partial sums


def _may_skip(request: Request, product: Product) -> bool:
    """Return whether to look for the zeros of `a`. A sparse operand is never made dense just to skip them."""
    return may_lead(request, product.a.form) and not product.a.form.is_sparse and not product.b.form.is_sparse


def _is_deep(product: Product) -> bool:
    """Return whether the depth dwarfs the result, or is too much for the engine's dense loop."""
    rows, depth, columns = product.sizes
    deepest = _DEEPEST_RUNNING_SUM if product.a.column_step == 1 else _DEEPEST_STAGED
    return depth > min(deepest, max(4 * (rows + columns), _SHALLOWEST_SUMMED))


def _adding_bias(route: Route, product: Product) -> Route:
    """Add the bias in a pass of its own, for one that doesn't lie along the engine's outputs."""
    rows, _, columns = product.sizes
    is_row_major = columns == 1 or product.out_steps[1] == 1
    bias_shape = (-1, 1) if product.bias_steps[0] else (1, -1)
    absent = no_bias(product.dtype)

    def then_add(fill: Fill) -> Fill:
        def fill_and_add(out: Array, operands: Sequence[Any], bias: Array) -> None:
            fill(out, operands, absent)
            if bias is not absent:
                matrix = out.reshape(rows, columns) if is_row_major else out.reshape(columns, rows).T
                with np.errstate(all="ignore"):
                    matrix += bias.reshape(bias_shape)

        return fill_and_add

    work = {"copied": scaled(product.dtype, rows * columns), "stagings": 0.25} if any(product.bias_steps) else {}
    return finished(route._replace(work=add_work(route.work, work)), then_add)


def _gathered_routes(request: Request, product: Product, checks_weight: bool) -> Iterator[Route]:
    """Yield the routes in which the rows of `a` are windows, and `b` is the weight."""
    a = product.a
    b = product.b
    dtype = product.dtype
    gather = matrix_gather(*product.sizes, source_steps=a.steps, target_steps=product.out_steps, weight_steps=b.steps)

    def route(method: Method, *, skips: bool) -> Route:
        found = route_of([method], [dense(a.view), dense(b.view)], product.held_bytes, a.form if skips else None)
        return found if product.bias_steps == (0, 1) else _adding_bias(found, product)

    loops = [per_call.by_rows]
    if a.column_step == 1 or a.columns <= _DEEPEST_STAGED:
        loops.append(per_call.by_lists)
        yield route(per_call.by_lists(gather, dtype), skips=False)
    if _may_skip(request, product):
        for skipping in loops:
            yield route(skipping(gather, dtype, a.form.density, checks_weight=checks_weight), skips=True)


def _summed_routes(request: Request, product: Product) -> Iterator[Route]:
    """Yield the routes in which the depth is the windows, `b` the source, and `a.T` the target's gradient."""
    a = product.a
    b = product.b
    rows, depth, columns = product.sizes
    gather = matrix_gather(
        depth, columns, rows, source_steps=b.steps, target_steps=a.T.steps, weight_steps=product.T.out_steps
    )
    for skipped in [None, a.form] if _may_skip(request, product) else [None]:
        method = weighing.by_panels(gather, product.dtype, rows * columns, skipped=skipped)
        yield _adding_bias(route_of([method], [dense(b.view), dense(a.view)], product.held_bytes, skipped), product)


def matrix_routes(request: Request, product: Product, *, is_b_a_weight: bool) -> Iterator[Route]:
    """Yield the routes of a product with no empty axis. If `b` is a layer's weight, none hides a corrupt one."""
    rows, depth, _ = product.sizes
    for side in (product, product.T):
        meets_weight = is_b_a_weight and side is product
        if depth <= _DEEPEST_RUNNING_SUM:
            checks_weight = meets_weight and must_check_weight(request, side.a.form, side.b.form, rows)
            yield from _gathered_routes(request, side, checks_weight)
        unchecked = list(few_row_routes(side, may_skip=_may_skip(request, side)))
        if _is_deep(side):
            unchecked += _summed_routes(request, side)
        yield from checking_weight(request, unchecked, side.a.form, side.b.form, rows) if meets_weight else unchecked


def cheapest_dense_route(product: Product) -> Route:
    routes = matrix_routes(Request("dense"), product, is_b_a_weight=False)
    return min(
        (route for route in routes if route.path == "dense"), key=lambda route: price(route.model.owned(route.work))
    )
