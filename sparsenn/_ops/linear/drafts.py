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
from ..conv.matrices import cheapest_dense_route, matrix_routes
from ..drivers.routes import densifying_work, finished, scaled
from ..products import listed
from ..products.bias import bias_route
from ..products.corrupt import checking_weight
from ..products.entries import renumbered, used_columns
from ..products.routes import empty_sum_routes, entry_routes, no_bias
from ..products.sampled import Sample, sampled_routes, sparse_gradient
from ..products.unpacked import blas_route, suits_blas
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


def _product_routes(request: Request, product: Product, *, may_use_blas: bool, is_b_a_weight: bool) -> list[Route]:
    """Return every route that fills a dense result in C order. The sparse ones never make a sparse operand dense."""
    if 0 in product.sizes:
        return empty_sum_routes(product.held_bytes)
    routes = list(entry_routes(request, product))
    if is_b_a_weight:
        routes = checking_weight(request, routes, product.a.form, product.b.form, product.a.rows)
    routes += matrix_routes(request, product, is_b_a_weight=is_b_a_weight)
    if may_use_blas and suits_blas(product):
        routes.append(blas_route(product))
    return routes


def forward(request: Request, x: Form, weight: Form, bias: Form | None, may_use_blas: bool = True) -> Choice:
    result = request.result(output_shape(x, weight, bias), float_type(x, weight, bias), [x, weight, bias])
    dtype = result.compute
    product = Product(
        a=Matrix.of(x, dtype),
        b=Matrix.of(weight, dtype).T,
        out_steps=(weight.shape[0], 1),
        bias_steps=(0, int(bias is not None and bias.size > 1)),
        held_bytes=result.buffered_nbytes,
    )

    def returning_result(fill: Fill) -> Run:
        shape = result.shape
        is_direct = result.is_direct
        absent = no_bias(dtype)
        needs_conversion = bias is not None and not bias.is_ready(dtype)

        def run(out: Array | None, *operands: Any) -> Any:
            y = out if is_direct and out is not None else np.empty(shape, dtype)
            biases = absent if bias is None else operands[bias.position]
            fill(y, operands, to_dense(biases, dtype) if needs_conversion else biases)
            return y if is_direct else result.from_buffer(y, out)

        return run

    def from_entries(y: Listed, operands: Sequence[Any], out: Array | None) -> Any:
        return listed.as_result(y, result, out, None if bias is None else to_dense(operands[bias.position], dtype))

    fills = _product_routes(request, product, may_use_blas=may_use_blas, is_b_a_weight=True)
    routes = [finished(route, returning_result) for route in fills]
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
    *,
    may_use_blas: bool,
    held_bytes: float = 0,
    is_b_a_weight: bool = False,
    is_transposed: bool = False,
) -> Choice:
    """Plan the dense gradient `a @ b`, or if it `is_transposed`, `(a @ b).T`."""
    product = Product(a, b, out_steps=(b.columns, 1), held_bytes=held_bytes + result.buffered_nbytes)
    absent = no_bias(result.compute)

    def returning_gradient(fill: Fill) -> Gradient:
        def run(operands: Sequence[Any]) -> Any:
            buffer = result.buffer(None)
            fill(buffer, operands, absent)
            gradient = result.from_buffer(buffer, None)
            return gradient.T if is_transposed else gradient

        return run

    def from_entries(entries: Listed, operands: Sequence[Any]) -> Any:
        gradient = listed.as_result(entries, result, None)
        return gradient.T if is_transposed else gradient

    fills = _product_routes(request, product, may_use_blas=may_use_blas, is_b_a_weight=is_b_a_weight)
    routes = [finished(route, returning_gradient) for route in fills]
    if a.form.is_sparse and b.form.is_sparse:
        routes.append(listed.product_route(a, b, result, from_entries, held_bytes))
    return request.choose(result.shape, *routes)


def _gradient_on_pattern(
    request: Request, left: Matrix, right: Matrix, of: Form, result: Result, held_bytes: float
) -> Choice:
    """Plan `left @ right.T` at the entries of a sparse operand only."""

    def filling(sample: Sample) -> Gradient:
        def run(operands: Sequence[Any]) -> Any:
            stored = operands[of.position]
            gradient = on_copied_pattern(stored.csr, np.empty(stored.entries, left.view.dtype))
            sample(gradient, operands)
            return result.from_csr(gradient, None)

        return run

    routes = sampled_routes(left, right, of, held_bytes, multiply=cheapest_dense_route)
    return request.choose(of.shape, *[finished(route, filling) for route in routes])


def _gradient_by_columns(request: Request, dy: Matrix, x: Matrix, dtype: DType, held_bytes: float) -> Choice:
    """Plan `dweight` as `(columns, values)`. Each column that `x` stores sums the rows of `dy` that it names."""
    compute = compute_type(dtype)
    outputs = dy.columns
    entries = x.form.entries
    layout = kernels.Layout(outputs, 1, 0, 0, outputs, 1, outputs, outputs)

    def prepare(seconds: float) -> Gradient:
        def run(operands: Sequence[Any]) -> tuple[Array, Array]:
            columns, narrowed = used_columns(x.csr(operands))
            values = np.empty((len(columns), outputs), compute)
            upstream = to_dense(operands[dy.form.position], compute)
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

    dx = None
    held = 0.0  # the bytes of `dx`, while `dweight` is computed
    if need_dx and dx_on_pattern:
        result = sparse_gradient(x, dtype, dy, x, weight)
        dx = _gradient_on_pattern(request, upstream, weights.T, x, result, held_bytes=0)
        held = csr_bytes(x.rows, x.entries, dtype)
    elif need_dx:
        result = Result.of(x.shape, dtype)
        dx = _full_gradient(request, upstream, weights, result, may_use_blas=may_use_blas, is_b_a_weight=True)
        held = x.size * dtype.itemsize

    dweight = None
    if need_dweight and weight.is_sparse:
        result = sparse_gradient(weight, dtype, dy, x, weight)
        dweight = _gradient_on_pattern(request, upstream.T, inputs.T, weight, result, held_bytes=held)
    elif need_dweight and dweight_columns:
        dweight = _gradient_by_columns(request, upstream, inputs, dtype, held_bytes=held)
    elif need_dweight:
        is_fortran = memory_order(weight) == (1, 0)
        a, b = (inputs.T, upstream) if is_fortran else (upstream.T, inputs)
        result = Result.of((a.rows, b.columns), dtype)
        dweight = _full_gradient(
            request, a, b, result, may_use_blas=may_use_blas, held_bytes=held, is_transposed=is_fortran
        )

    dbias = request.choose(weight.shape[:1], bias_route(dy, dy.shape, dy.ndim - 1, dtype))
    return request.gradients(dx, dweight, dbias)
