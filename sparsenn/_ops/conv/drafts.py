"""The checks of a convolution, and the plans of its results."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..._arguments import flag
from ..._planning.costs import add_work
from ..._planning.dispatch import Choice, Request, Route
from ..._storage.forms import Form
from ..._storage.operands import compute_type, float_type, require_shape
from ..._storage.result import Result
from ..._storage.sparse import Array
from ..drivers.routes import finished, scan_work
from ..products.bias import bias_route
from ..products.results import WeightGradient, filling_gradient, filling_result
from ..products.routes import empty_sum_routes
from ..products.views import Fill, View, c_steps, steps_in_order
from ..windows import Unflattened
from . import unfolded
from .geometry import Convolution, Options, windows_of
from .routes import gather_routes, pattern_route, phase_rows, same_rows, weight_routes


def _forward_routes(
    request: Request, convolution: Convolution, source: View, weight: View, bias: Form | None, held: float
) -> list[Route]:
    """Return the routes from the convolution's `x` to a contiguous `y`."""
    if convolution.is_empty:
        return _bias_routes(convolution.y, held)
    y = convolution.y.array_shape
    gather = convolution.forward(source.steps, c_steps(y), weight.steps)
    routes = gather_routes(
        request,
        [gather],
        source,
        weight,
        convolution,
        as_rows=[same_rows],
        target_size=math.prod(y),
        bias=bias,
        held_bytes=held,
    )
    return list(routes)


def _backward_routes(
    request: Request, convolution: Convolution, source: View, weight: View, bias: Form | None, held: float
) -> list[Route]:
    """Return the routes from the convolution's `y` to a contiguous `x`."""
    x = convolution.x
    size = math.prod(x.shape)
    steps = c_steps(x.array_shape)
    is_by_patches = convolution.has_wide_patches and not weight.form.is_sparse and bias is None
    phases = convolution.backward_by_patches if is_by_patches else convolution.backward
    gathers = [] if convolution.is_empty else phases(steps, source.steps, weight.steps)
    if not gathers:
        return _bias_routes(x, held)
    as_rows = [] if is_by_patches else phase_rows(convolution, steps, source.steps)
    routes = list(
        gather_routes(
            request, gathers, source, weight, convolution, as_rows=as_rows, target_size=size, bias=bias, held_bytes=held
        )
    )
    if sum([windows_of(gather) * gather.channels.outputs for gather in gathers]) * convolution.groups == size:
        return routes

    def after_the_bias(step: Fill) -> Fill:
        """Write the bias first, for the cells that no tap reaches."""

        def run(out: Array, operands: Sequence[Any], bias: Array) -> None:
            _fill_with_bias(x, out, operands, bias)
            step(out, operands, bias)

        return run

    return [finished(route, after_the_bias) for route in routes]


def _fill_with_bias(tensor: Unflattened, out: Array, operands: Sequence[Any], bias: Array) -> None:
    out.reshape(tensor.shape)[...] = bias.reshape(-1, *[1] * tensor.axes * (not tensor.channels_last))


def _bias_routes(tensor: Unflattened, held: float) -> list[Route]:
    return [finished(route, lambda _: partial(_fill_with_bias, tensor)) for route in empty_sum_routes(held)]


def _result(request: Request, y: Unflattened, x: Form, weight: Form, bias: Form | None) -> Result:
    if bias is not None:
        require_shape("bias", bias, (y.channels,), "the result's channels")
    return request.result(y.array_shape, float_type(x, weight, bias), [x, weight, bias])


def forward(axes: int, request: Request, x: Form, weight: Form, bias: Form | None, *options: Any) -> Choice:
    convolution = Convolution.of(axes, x.shape, weight.shape, Options(*options))
    result = _result(request, convolution.y, x, weight, bias)
    dtype = result.compute
    routes = _forward_routes(
        request, convolution, View.of(x, dtype), View.of(weight, dtype), bias, result.buffered_nbytes
    )
    compressing = scan_work(dtype, result.size, result.size * min(x.density * 8, 1)) if result.is_sparse else {}
    routes = [filling_result(route._replace(work=add_work(route.work, compressing)), result, bias) for route in routes]
    if x.is_sparse and not convolution.is_empty and (bias is None or not result.is_sparse):
        routes.append(unfolded.forward_route(convolution, x, weight, result))
    could_be_sparse = x.is_sparse and bias is None and not result.is_sparse
    advice = "pass out_format='csr', which follows the entries of x" if could_be_sparse else ""
    return request.produce(result, *routes, advice=advice)


def transposed_forward(axes: int, request: Request, x: Form, weight: Form, bias: Form | None, *options: Any) -> Choice:
    convolution = Convolution.of(axes, x.shape, weight.shape, Options(*options), is_transposed=True)
    result = _result(request, convolution.x, x, weight, bias)
    source = View.of(x, result.compute)
    filters = View.of(weight, result.compute)
    routes = _backward_routes(request, convolution, source, filters, bias, result.buffered_nbytes)
    return request.produce(result, *[filling_result(route, result, bias) for route in routes])


def _draft_dx(
    request: Request, convolution: Convolution, dy: View, weight: View, result: Result, is_transposed: bool
) -> Choice:
    gathering = _forward_routes if is_transposed else _backward_routes
    routes = [
        filling_gradient(route, result)
        for route in gathering(request, convolution, dy, weight, None, result.buffered_nbytes)
    ]
    if dy.form.is_sparse and weight.form.is_sparse and not (is_transposed or convolution.is_empty):
        routes.append(unfolded.dx_route(convolution, dy.form, weight.form, result))
    return request.choose(result.shape, *routes)


def _draft_dweight(
    request: Request, convolution: Convolution, dy: View, x: View, weight: Form, gradient: WeightGradient
) -> Choice:
    if convolution.is_empty:
        return request.choose(weight.shape, *map(gradient.in_full, empty_sum_routes(gradient.full_bytes)))
    steps = steps_in_order(weight.shape, gradient.order)
    routes = [*map(gradient.in_full, weight_routes(request, convolution, x, dy, steps, gradient.full_bytes))]
    if weight.is_sparse:
        routes.append(gradient.at_entries(pattern_route(convolution, x, dy, weight, gradient.entries_bytes)))
    if x.form.is_sparse or dy.form.is_sparse:
        route = unfolded.dweight_route(convolution, dy.form, x.form, weight, x.dtype)
        if weight.is_sparse:
            routes.append(gradient.at_entries(route._replace(nbytes=route.nbytes + gradient.entries_bytes)))
        else:
            routes.append(gradient.in_full(route._replace(nbytes=route.nbytes + gradient.full_bytes)))
    return request.choose(weight.shape, *routes)


def backward(
    axes: int,
    request: Request,
    dy: Form,
    x: Form,
    weight: Form,
    need_dx: Any,
    need_dweight: Any,
    *options: Any,
    is_transposed: bool = False,
) -> Choice:
    convolution = Convolution.of(axes, x.shape, weight.shape, Options(*options), is_transposed)
    y = convolution.x if is_transposed else convolution.y
    dtype = float_type(dy, x, weight)
    require_shape("dy", dy, y.array_shape, "the output")
    upstream, inputs, filters = (View.of(form, compute_type(dtype)) for form in (dy, x, weight))
    dx = dweight = None
    if flag("need_dx", need_dx):
        dx = _draft_dx(request, convolution, upstream, filters, Result.of(x.shape, dtype), is_transposed)
    if flag("need_dweight", need_dweight):
        gradient = WeightGradient(weight, dtype, dy, x, x.size * dtype.itemsize if dx else 0)
        target, source = (inputs, upstream) if is_transposed else (upstream, inputs)
        dweight = _draft_dweight(request, convolution, target, source, weight, gradient)
    channel_axis = len(y.shape) - 1 if y.channels_last else len(y.batch)
    return request.gradients(dx, dweight, request.choose((y.channels,), bias_route(dy, y.shape, channel_axis, dtype)))
