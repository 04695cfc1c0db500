"""The checks and the routes of the norms."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from sparsenn_kernels import norms as kernels
from sparsenn_kernels.csr import Csr

from ..._arguments import integer
from ..._planning.costs import Model
from ..._planning.dispatch import Choice, Request, Route, Run
from ..._runtime.threads import run_kernel
from ..._storage.convert import copy_into, dense_or_full, to_csr, to_dense
from ..._storage.forms import Form
from ..._storage.operands import float_type, require_shape
from ..._storage.result import Result
from ..._storage.sampling import without_repeats
from ..._storage.sparse import Array, Operand, Shape, Sparse, index_type, positions_of
from ..drivers.along import Axis, along_route
from ..drivers.routes import sparse_route

_LAYER = Model("layer_norm/dense", overhead=5e-6, cells=2.5e-10, lanes=1.5e-8)
_LAYER_BACKWARD = Model("layer_norm_backward/dense", overhead=1.2e-5, cells=4e-10, lanes=2.5e-8)
_RMS = Model("rms_norm/dense", overhead=4e-6, cells=2.2e-10, lanes=1.2e-8)
_RMS_SPARSE = Model("rms_norm/sparse", overhead=3.5e-5, rows=2e-8, entries=2e-9)
_RMS_BACKWARD = Model("rms_norm_backward/dense", overhead=1e-5, cells=3.5e-10, lanes=2e-8)
# The rows of a group add up their weight gradients in order. There are enough groups to share, if there are the rows.
_FEWEST_IN_GROUP, _MOST_IN_GROUP, _WANTED_GROUPS = 4, 64, 32


def _checked(x: Form, normalized_shape: Any, **parameters: Form | None) -> tuple[Axis, Shape]:
    is_sequence = isinstance(normalized_shape, Iterable) and getattr(normalized_shape, "ndim", 1) > 0
    sizes = normalized_shape if is_sequence else [normalized_shape]
    shape = tuple(integer("normalized_shape", size, 0) for size in sizes)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape must be one or more of the last sizes of x, {x.shape}, got {shape}")
    for name, parameter in parameters.items():
        if parameter is not None:
            require_shape(name, parameter, shape, "normalized_shape")
    return Axis(math.prod(x.shape[: -len(shape)]), math.prod(shape), 1), shape


def layer_norm(request: Request, x: Form, weight: Form | None, bias: Form | None, normalized_shape: Any) -> Choice:
    axis, _ = _checked(x, normalized_shape, weight=weight, bias=bias)
    result = request.result(x.shape, float_type(x, weight, bias), [x, weight, bias])
    dtype, length = result.compute, axis.length

    def around(run: Run) -> Run:
        return lambda out, x, weight, bias, eps: run(
            out, x, dense_or_full(weight, length, 1, dtype), dense_or_full(bias, length, 0, dtype), eps
        )

    workspace = sum(length * dtype.itemsize for each in (weight, bias) if each is None or not each.is_ready(dtype))
    return request.produce(result, along_route(_LAYER, kernels.LAYER_FORWARD, axis, [x], result, around, workspace))


def _rms_eps(eps: float | None, result: Result) -> float:
    return float(np.finfo(result.compute).eps) if eps is None else eps


def _occupied_rows(csr: Csr, length: int) -> Csr:
    """The entries as rows of `length`. Empty rows may be left out, since a tensor can have far more than entries."""
    if csr.columns == length:
        return csr
    rows, columns = np.divmod(positions_of(csr), length)
    indptr = np.append(np.flatnonzero(np.diff(rows, prepend=-1)), len(rows)).astype(np.int64, copy=False)
    return Csr(indptr, columns.astype(index_type(length)), csr.data, len(indptr) - 1, length)


def _rms_by_entries(x: Form, weight: Form | None, axis: Axis, result: Result) -> Route:
    dtype = result.compute

    def prepare(seconds: float) -> Run:
        def run(out: Array | None, x: Operand, weight: Operand | None, eps: float | None) -> Any:
            pattern = to_csr(x, dtype)
            rows, y = _occupied_rows(pattern, axis.length), np.empty_like(pattern.data)
            weights = (np.ones(1, dtype), 0) if weight is None else (to_dense(weight, dtype), 1)
            arguments = y, rows, *weights, _rms_eps(eps, result)
            run_kernel(kernels.rms_norm_csr_forward, arguments, rows.rows, seconds, indptr=rows.indptr)
            return result.from_nonzeros(pattern, y, out)

        return run

    is_regrouped = x.shape[-1] != axis.length or (x.is_sparse and x.ndim > 2)
    workspace = (0 if weight is None else weight.dense_copy_bytes(dtype)) + is_regrouped * 48 * x.entries
    return sparse_route(_RMS_SPARSE, prepare, x, result, workspace=workspace, worth_scanning=False)


def _is_finite(x: Operand | None) -> bool:
    if x is None:
        return True
    values = x.values if isinstance(x, Sparse) else without_repeats(x)
    with np.errstate(invalid="ignore"):
        return not values.size or bool(np.isfinite(values.min()) and np.isfinite(values.max()))


def _zeros_stay(x: Operand, weight: Operand | None, eps: float | None) -> bool:
    """Otherwise a zero can become NaN, which only the dense route writes."""
    return (eps is None or eps > 0) and _is_finite(x) and _is_finite(weight)


def rms_norm(request: Request, x: Form, weight: Form | None, normalized_shape: Any) -> Choice:
    axis, _ = _checked(x, normalized_shape, weight=weight)
    result = request.result(x.shape, float_type(x, weight), [x, weight], sparse=x.is_sparse)
    dtype, length = result.compute, axis.length

    def around(run: Run) -> Run:
        return lambda out, x, weight, eps: run(out, x, dense_or_full(weight, length, 1, dtype), _rms_eps(eps, result))

    workspace = length * dtype.itemsize if weight is None else weight.dense_copy_bytes(dtype)
    entries = x.size if request.findings is False else x.entries
    dense = along_route(_RMS, kernels.RMS_FORWARD, axis, [x], result, around, workspace, result_entries=entries)
    if request.findings is False:
        return request.produce(result, dense)
    choice = request.produce(result, dense, _rms_by_entries(x, weight, axis, result))
    needs_survey = request.findings is None and (choice.path == "sparse" or result.is_sparse)
    return choice._replace(survey=_zeros_stay) if needs_survey else choice


def backward(is_layer: bool, request: Request, dy: Form, x: Form, weight: Form | None, normalized_shape: Any) -> Choice:
    """Returns `dx`, `dweight`, and for a layer norm `dbias`."""
    axis, shape = _checked(x, normalized_shape, weight=weight)
    require_shape("dy", dy, x.shape, "x")
    result = Result.of(x.shape, float_type(dy, x, weight))
    dtype, length, parameters = result.compute, axis.length, 1 + is_layer
    group = min(max(axis.outer // _WANTED_GROUPS, _FEWEST_IN_GROUP), _MOST_IN_GROUP)
    groups = -(-axis.outer // group)

    def total(partials: Array) -> Array:
        summed = np.empty(shape, result.dtype)
        copy_into(summed, (partials[0] if groups == 1 else np.add.reduce(partials, 0, np.float64)).reshape(shape))
        return summed

    def around(run: Run) -> Run:
        def gradients(out: None, dy: Operand, x: Operand, weight: Operand | None, eps: float | None) -> Any:
            partials = np.zeros((groups, parameters, length), dtype)
            dx = run(None, dy, x, dense_or_full(weight, length, 1, dtype), _rms_eps(eps, result), partials, group)
            with np.errstate(invalid="ignore", over="ignore"):
                return dx, *[total(partials[:, number]) for number in range(parameters)]

        return gradients

    model, kernel = (_LAYER_BACKWARD, kernels.LAYER_BACKWARD) if is_layer else (_RMS_BACKWARD, kernels.RMS_BACKWARD)
    workspace = length * (((groups + 1) * parameters + 1) * dtype.itemsize + 8)
    return request.choose(x.shape, along_route(model, kernel, axis, [dy, x], result, around, workspace, group))
