"""The checks of the linear layer, and the plans of its three products."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.products import entries as kernels

from ..._arguments import flag
from ..._planning.costs import Model
from ..._planning.dispatch import Choice, Request, Route, Run
from ..._runtime.threads import run_kernel
from ..._storage.convert import csr_bytes, to_dense, transposed
from ..._storage.forms import Form
from ..._storage.listed import Listed
from ..._storage.operands import Described, DType, compute_type, float_type, require_shape
from ..._storage.result import Result
from ..._storage.sparse import Array, Shape, on_copied_pattern
from ..conv.routes import matrix_routes
from ..drivers.routes import densifying_work, finished, scaled
from ..products import listed
from ..products.bias import bias_route
from ..products.corrupt import checking_weight
from ..products.entries import renumbered, used_columns
from ..products.routes import no_bias, product_routes
from ..products.sampled import Sample, sampled_routes, sparse_gradient
from ..products.views import Fill, Matrix, Product, memory_order

Gradient = Callable[[Sequence[Any]], Any]  # from the call's operands
_COLUMNS = Model("linear_backward/columns", overhead=5e-5, entries=4e-8, products=2e-10)


def output_shape(x: Described, weight: Described, bias: Described | None = None) -> Shape:
    if len(weight.shape) != 2 or not x.shape or x.shape[-1] != weight.shape[1]:
        hint = "; pass weight.T" if len(weight.shape) == 2 and x.shape[-1:] == weight.shape[:1] else ""
        raise ValueError(
            f"x and weight must have shapes (..., in) and (out, in), got {x.shape} and {weight.shape}{hint}"
        )
    if bias is not None and bias.shape not in (weight.shape[:1], (1,), ()):
        raise ValueError(f"bias must have shape (out,), which is {weight.shape[:1]}, got {bias.shape}")
    return (*x.shape[:-1], weight.shape[0])


def forward(request: Request, x: Form, weight: Form, bias: Form | None, may_use_blas: bool = True) -> Choice:
    result = request.result(output_shape(x, weight, bias), float_type(x, weight, bias), [x, weight, bias])
    dtype, zero = result.compute, no_bias(result.compute)
    bias_steps, is_bias_ready = (0, int(bias is not None and bias.size > 1)), bias is None or bias.is_ready(dtype)
    product = Product(
        Matrix.of(x, dtype), Matrix.of(weight, dtype).T, (weight.shape[0], 1), bias_steps, result.buffered_nbytes
    )

    def filling(step: Fill) -> Run:
        shape, is_direct = result.shape, result.is_direct

        def run(out: Array | None, *operands: Any) -> Any:
            y = out if is_direct and out is not None else np.empty(shape, dtype)
            step(y, operands, zero if bias is None else operands[2] if is_bias_ready else to_dense(operands[2], dtype))
            return y if is_direct else result.from_buffer(y, out)

        return run

    def from_entries(y: Listed, operands: Sequence[Any], out: Array | None) -> Any:
        return listed.as_result(y, result, out, None if bias is None else to_dense(operands[2], dtype))

    routes = product_routes(request, product, may_use_blas)
    if bias is None or bias.size == weight.shape[0]:
        routes += matrix_routes(request, product)
    routes = [finished(route, filling) for route in checking_weight(request, routes, x, weight, product.a.rows)]
    stays_sparse = bias is None and (x.is_sparse or weight.is_sparse)
    if stays_sparse if result.is_sparse else x.is_sparse and weight.is_sparse:
        route = listed.product_route(product.a, product.b, result, from_entries)
        routes.append(finished(route, lambda run: lambda out, *operands: run(operands, out)))
    return request.choose(result.shape, *routes)


def _full_gradient(
    request: Request,
    a: Matrix,
    b: Matrix,
    result: Result,
    held_bytes: float,
    may_use_blas: bool,
    flips: bool,
    is_dx: bool = False,
) -> Choice:
    """`a @ b`. If it `flips`, that is the transpose of the gradient."""
    product, zero = Product(a, b, (b.columns, 1), (0, 0), held_bytes + result.buffered_nbytes), no_bias(result.compute)

    def filling(step: Fill) -> Gradient:
        def run(operands: Sequence[Any]) -> Any:
            step(buffer := result.buffer(None), operands, zero)
            gradient = result.from_buffer(buffer, None)
            return gradient.T if flips else gradient

        return run

    def from_entries(entries: Listed, operands: Sequence[Any]) -> Any:
        gradient = listed.as_result(entries, result, None)
        return gradient.T if flips else gradient

    routes = product_routes(request, product, may_use_blas)
    if is_dx:
        routes = checking_weight(request, routes, a.form, b.form, a.rows)
    routes = [finished(route, filling) for route in routes]
    if a.form.is_sparse and b.form.is_sparse:
        routes.append(listed.product_route(a, b, result, from_entries, held_bytes))
    return request.choose(result.shape, *routes)


def _gradient_on_pattern(
    request: Request, left: Matrix, right: Matrix, of: Form, result: Result, held_bytes: float
) -> Choice:
    def filling(sample: Sample) -> Gradient:
        def run(operands: Sequence[Any]) -> Any:
            stored = operands[of.position]
            sample(gradient := on_copied_pattern(stored.csr, np.empty(stored.entries, left.view.dtype)), operands)
            return result.from_csr(gradient, None)

        return run

    return request.choose(of.shape, *[finished(each, filling) for each in sampled_routes(left, right, of, held_bytes)])


def _gradient_by_columns(request: Request, dy: Matrix, x: Matrix, dtype: DType, held_bytes: float) -> Choice:
    """Each column that `x` stores sums the rows of `dy` that its entries name."""
    compute, outputs, entries = compute_type(dtype), dy.columns, x.form.entries
    layout = kernels.Layout(outputs, 1, 0, 0, outputs, 1, outputs, outputs)

    def prepare(seconds: float) -> Gradient:
        def run(operands: Sequence[Any]) -> tuple[Array, Array]:
            columns, narrowed = used_columns(x.csr(operands))
            values, upstream = np.empty((len(columns), outputs), compute), to_dense(operands[dy.form.position], compute)
            if values.size:
                arguments = transposed(narrowed), (upstream, no_bias(compute), values), layout
                run_kernel(kernels.product_by_rows, arguments, len(columns), seconds)
            return columns, to_dense(values, dtype).T

        return run

    def from_entries(product: Listed, operands: Sequence[Any]) -> tuple[Array, Array]:
        columns = renumbered(Listed.of(operands[x.form.position], compute).columns)[0]
        narrowed = product._replace(rows=columns.searchsorted(product.rows))
        return columns, listed.as_result(narrowed, Result.of((len(columns), outputs), dtype), None).T

    largest = Result.of((min(entries, x.columns), outputs), dtype)
    nbytes = held_bytes + largest.buffered_nbytes + 4 * csr_bytes(x.rows, entries, compute)
    work = {"overhead": 1, "entries": entries, "products": scaled(compute, entries * outputs)}
    work |= densifying_work(dy.form, compute)
    routes = [Route("sparse", _COLUMNS, work, nbytes + dy.form.dense_copy_bytes(compute), prepare, x.form)]
    routes.append(listed.product_route(x.T, dy, largest, from_entries, held_bytes))
    return request.choose((outputs, x.columns), *routes)


def _check_keywords(x: Form, weight: Form, dx_on_pattern: bool, dweight_columns: bool) -> None:
    if dx_on_pattern and not x.is_sparse:
        raise TypeError("dx_on_pattern=True needs a sparse x, got a dense one, which has no pattern; leave it out")
    if dweight_columns and (not x.is_sparse or weight.is_sparse):
        got = "a sparse weight" if weight.is_sparse else "a dense x"
        raise TypeError(f"dweight_columns=True needs a sparse x and a dense weight, got {got}; leave it out")


def backward(request: Request, dy: Form, x: Form, weight: Form, may_use_blas: bool, *flags: Any) -> Choice:
    require_shape("dy", dy, output_shape(x, weight), "the output")
    names = ("need_dx", "need_dweight", "dx_on_pattern", "dweight_columns")
    need_dx, need_dweight, dx_on_pattern, dweight_columns = map(flag, names, flags)
    _check_keywords(x, weight, dx_on_pattern, dweight_columns)
    dtype = float_type(dy, x, weight)
    upstream, inputs, weights = (Matrix.of(form, compute_type(dtype)) for form in (dy, x, weight))

    dx, dweight, held = None, None, 0.0
    if need_dx and dx_on_pattern:
        dx, held = (
            _gradient_on_pattern(request, upstream, weights.T, x, sparse_gradient(x, dtype, dy, x, weight), 0),
            csr_bytes(x.rows, x.entries, dtype),
        )
    elif need_dx:
        dx, held = (
            _full_gradient(request, upstream, weights, Result.of(x.shape, dtype), 0, may_use_blas, False, is_dx=True),
            x.size * dtype.itemsize,
        )
    if need_dweight and weight.is_sparse:
        dweight = _gradient_on_pattern(
            request, upstream.T, inputs.T, weight, sparse_gradient(weight, dtype, dy, x, weight), held
        )
    elif need_dweight and dweight_columns:
        dweight = _gradient_by_columns(request, upstream, inputs, dtype, held)
    elif need_dweight:
        flips = memory_order(weight) == (1, 0)
        a, b = (inputs.T, upstream) if flips else (upstream.T, inputs)
        dweight = _full_gradient(request, a, b, Result.of((a.rows, b.columns), dtype), held, may_use_blas, flips)
    return request.gradients(
        dx, dweight, request.choose(weight.shape[:1], bias_route(dy, dy.shape, dy.ndim - 1, dtype))
    )
