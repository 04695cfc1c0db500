"""The checks of a sparse convolution, and the plans of its results."""

from typing import Any

from ..._arguments import flag
from ..._planning.dispatch import Choice, Request
from ..._storage.forms import Form
from ..._storage.operands import compute_type, float_type, require_shape
from ..._storage.result import Result
from ..products.bias import bias_route
from ..products.corrupt import checking_weight
from ..products.results import WeightGradient, filling_gradient, filling_result
from ..products.routes import empty_sum_routes
from ..products.views import View
from .routes import Sizes, gather_routes, weight_routes


def _check(x: Form, weight: Form, sizes: Sizes) -> None:
    if x.ndim != 2 or x.shape[0] != sizes.sources:
        hint = (
            "; to go back, pass neighbors.transposed()" if x.shape[:1] == (sizes.targets,) != (sizes.sources,) else ""
        )
        raise ValueError(
            f"x must be (sites, in), with a row for each of the map's {sizes.sources} input sites, "
            f"got shape {x.shape}{hint}"
        )
    if weight.shape[2:] != sizes.kernel or weight.shape[1] != x.shape[1]:
        raise ValueError(
            f"weight must be (out, in, *kernel), with the {x.shape[1]} channels of x and the map's kernel "
            f"{sizes.kernel}, got shape {weight.shape}"
        )


def forward(request: Request, x: Form, weight: Form, bias: Form | None, known: Any) -> Choice:
    _check(x, weight, sizes := Sizes(*known))
    if bias is not None:
        require_shape("bias", bias, weight.shape[:1], "the weight's first axis")
    result = request.result((sizes.targets, weight.shape[0]), float_type(x, weight, bias), [x, weight, bias])
    routes = empty_sum_routes(result.buffered_nbytes)
    if sizes.pairs and weight.size:
        routes = [*gather_routes(request, x, View.of(weight, result.compute), sizes, False, result.buffered_nbytes)]
        routes = checking_weight(request, routes, x, weight, sizes.targets)
    return request.produce(result, *[filling_result(route, result, bias) for route in routes])


def backward(request: Request, dy: Form, x: Form, weight: Form, need_dx: Any, need_dweight: Any, known: Any) -> Choice:
    _check(x, weight, sizes := Sizes(*known))
    require_shape("dy", dy, (sizes.targets, weight.shape[0]), "the output")
    dtype, has_terms = float_type(dy, x, weight), sizes.pairs and weight.size
    compute, dx, dweight = compute_type(dtype), None, None
    if flag("need_dx", need_dx):
        result, back = Result.of(x.shape, dtype), sizes._replace(sources=sizes.targets, targets=sizes.sources)
        routes = empty_sum_routes(result.buffered_nbytes)
        if has_terms:
            routes = [*gather_routes(request, dy, View.of(weight, compute), back, True, result.buffered_nbytes)]
            routes = checking_weight(request, routes, dy, weight, back.targets)
        dx = request.choose(x.shape, *[filling_gradient(route, result) for route in routes])
    if flag("need_dweight", need_dweight):
        gradient = WeightGradient(weight, dtype, dy, x, x.size * dtype.itemsize if dx else 0)
        routes = empty_sum_routes(gradient.full_bytes)
        if has_terms:
            routes = [*weight_routes(request, dy, x, compute, sizes, gradient.order, gradient.full_bytes)]
        dweight = request.choose(weight.shape, *map(gradient.in_full, routes))
    return request.gradients(dx, dweight, request.choose(weight.shape[:1], bias_route(dy, dy.shape, 1, dtype)))
