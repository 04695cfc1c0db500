"""The checks of a convolution, and the plans of its results."""

from typing import Any

import numpy as np

from ..._arguments import flag
from ..._planning.costs import add_work
from ..._planning.dispatch import Choice, Request
from ..._storage.forms import Form
from ..._storage.operands import DType, compute_type, float_type, require_shape
from ..._storage.result import Result
from ..drivers.routes import scan_work
from ..products.bias import bias_route
from ..products.results import WeightGradient, filling_gradient, filling_result
from ..products.routes import empty_sum_routes
from ..products.views import View, c_steps, steps_in_order
from . import unfolded
from .geometry import Convolution, Options, windows_of
from .routes import gather_routes, pattern_route, phase_rows, same_rows, weight_routes


def forward(axes: int, request: Request, x: Form, weight: Form, bias: Form | None, *options: Any) -> Choice:
    convolution = Convolution.of(axes, x.shape, weight.shape, Options(*options))
    y = convolution.y
    if bias is not None:
        require_shape("bias", bias, weight.shape[:1], "the weight's first axis")
    result = request.result(y.array_shape, float_type(x, weight, bias), [x, weight, bias])
    dtype, held = result.compute, result.buffered_nbytes

    if convolution.is_empty:
        routes = empty_sum_routes(held, (-1, *[1] * axes * (not y.channels_last)))
    else:
        source, filters = View.of(x, dtype), View.of(weight, dtype)
        gather = convolution.forward(source.steps, c_steps(result.shape), filters.steps)
        bias_step = int(bias is not None and bias.size > 1)
        routes = [
            *gather_routes(request, [gather], source, filters, convolution, [same_rows], result.size, bias_step, held)
        ]
    compressing = scan_work(dtype, result.size, result.size * min(x.density * 8, 1)) if result.is_sparse else {}
    routes = [route._replace(work=add_work(route.work, compressing)) for route in routes]
    routes = [filling_result(route, result, bias, y.shape if convolution.is_empty else None) for route in routes]
    if x.is_sparse and not convolution.is_empty and (bias is None or not result.is_sparse):
        routes.append(unfolded.forward_route(convolution, x, weight, result))
    could_be_sparse = x.is_sparse and bias is None and not result.is_sparse
    advice = "pass out_format='csr', which follows the entries of x" if could_be_sparse else ""
    return request.produce(result, *routes, advice=advice)


def _draft_dx(request: Request, convolution: Convolution, dy: View, x: Form, weight: View, dtype: DType) -> Choice:
    result, steps = Result.of(x.shape, dtype), c_steps(x.shape)
    is_by_patches = convolution.has_wide_patches and not weight.form.is_sparse
    phases = convolution.backward_by_patches if is_by_patches else convolution.backward
    gathers = [] if convolution.is_empty else phases(steps, dy.steps, weight.steps)
    written = sum([windows_of(gather) * gather.channels.outputs for gather in gathers]) * convolution.groups
    allocate = np.empty if written == x.size else np.zeros

    routes = empty_sum_routes(result.buffered_nbytes)
    if gathers:
        as_rows = [] if is_by_patches else phase_rows(convolution, steps, dy.steps)
        routes = [*gather_routes(request, gathers, dy, weight, convolution, as_rows, x.size, 0, result.buffered_nbytes)]
    routes = [filling_gradient(route, result, allocate) for route in routes]
    if gathers and dy.form.is_sparse and weight.form.is_sparse:
        routes.append(unfolded.dx_route(convolution, dy.form, weight.form, result))
    return request.choose(x.shape, *routes)


def _draft_dweight(
    request: Request, convolution: Convolution, dy: View, x: View, weight: Form, dtype: DType, held_bytes: float
) -> Choice:
    gradient = WeightGradient(weight, dtype, dy.form, x.form, held_bytes)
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
    axes: int, request: Request, dy: Form, x: Form, weight: Form, need_dx: Any, need_dweight: Any, *options: Any
) -> Choice:
    convolution = Convolution.of(axes, x.shape, weight.shape, Options(*options))
    y, dtype = convolution.y, float_type(dy, x, weight)
    require_shape("dy", dy, y.array_shape, "the output")
    upstream, inputs, filters = (View.of(form, compute_type(dtype)) for form in (dy, x, weight))
    dx = _draft_dx(request, convolution, upstream, x, filters, dtype) if flag("need_dx", need_dx) else None
    held = x.size * dtype.itemsize if dx else 0
    dweight = (
        _draft_dweight(request, convolution, upstream, inputs, weight, dtype, held)
        if flag("need_dweight", need_dweight)
        else None
    )
    channel_axis = len(y.shape) - 1 if y.channels_last else len(y.batch)
    return request.gradients(
        dx, dweight, request.choose(weight.shape[:1], bias_route(dy, y.shape, channel_axis, dtype))
    )
