"""The linear layer."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.csr import Csr

from ..._arguments import flag
from ..._dispatch import Choice, Path, check_path, choose, record
from ..._planning.public import op
from ..._runtime.memory import get_memory_limit, require_memory
from ..._storage.convert import copy_into, to_dense
from ..._storage.operands import DType, float_type, likeness_of, operand, require_shape
from ..._storage.results import OutFormat, Result, is_plain
from ..._storage.sparse import Array, Operand, Sparse, on_copied_pattern, to_scipy
from .matrix import Matrix
from .product import Product, product_routes, run_blas
from .sampled import sampled_routes

_FEW_PRODUCTS = 1 << 20


def output_shape(x: Operand, weight: Operand, bias: Operand | None = None) -> tuple[int, ...]:
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        hint = "; pass weight.T" if weight.ndim == 2 and x.shape[-1:] == weight.shape[:1] else ""
        raise ValueError(
            f"x and weight must have shapes (..., in) and (out, in), got {x.shape} and {weight.shape}{hint}"
        )
    if bias is not None and bias.shape not in (weight.shape[:1], (1,), ()):
        raise ValueError(f"bias must have shape (out,), which is {weight.shape[:1]}, got {bias.shape}")
    return (*x.shape[:-1], weight.shape[0])


def _fits(other: Any, x: Array, shape: tuple[int, ...]) -> bool:
    return type(other) is np.ndarray and other.dtype is x.dtype and other.shape == shape and other.flags.forc


def _is_small(path: Any, x: Any, weight: Any) -> bool:
    """Whether BLAS would be done with these plain matrices before planning could pay."""
    return (
        is_plain(x, path)
        and is_plain(weight, path)
        and x.ndim == 2
        and x.flags.c_contiguous
        and weight.ndim == 2
        and _fits(weight, x, (len(weight), x.shape[1]))
        and x.size * len(weight) <= _FEW_PRODUCTS <= get_memory_limit() // 24
    )


def _small_backward(dy: Array, x: Array, weight: Array, need_dx: bool, need_dweight: bool) -> tuple[Any, Any, Array]:
    dx = run_blas(dy, weight) if need_dx else None
    dweight = None
    if need_dweight:
        dweight = run_blas(dy.T, x) if weight.flags.c_contiguous else run_blas(x.T, dy).T
    return dx, dweight, run_blas(np.ones(len(dy), dy.dtype), dy)


class _Step(NamedTuple):
    """One product: its chosen route, and its result. Nothing is allocated until `run`."""

    choice: Choice
    finish: Callable[[], Any]
    is_empty: bool

    def run(self) -> Any:
        if not self.is_empty:
            self.choice.run()
        return self.finish()


def _plan_product(
    a: Matrix,
    b: Matrix,
    result: Result,
    path: str,
    other_bytes: float = 0,
    bias: Array | None = None,
    search_b: bool = False,
) -> _Step:
    product = Product(a, b, result.compute, lambda: result.buffer().reshape(a.rows, b.columns), False, bias)
    routes = product_routes(product, result.buffered_nbytes + other_bytes, search_b)
    choice = choose(path, routes, result.shape, likeness=("product", a.likeness, b.likeness, result.compute, search_b))
    return _Step(choice, result.from_buffer, result.size == 0)


@op
def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    path: Path = "auto",
    out: Array | None = None,
    out_format: OutFormat = None,
) -> Any:
    """`x @ weight.T + bias`, for `x` of shape `(..., in)` and `weight` of shape `(out, in)`.

    Either or both may be sparse, and the result is dense. The sparse path skips zeros, so it also serves a
    dense `x` that is mostly zeros. A sparse `x` reads a Fortran-ordered weight fastest.

    >>> import scipy.sparse, sparsenn
    >>> sparsenn.linear(scipy.sparse.csr_array([[0.0, 2.0]]), [[1.0, 10.0], [3.0, 30.0]], [0.5, 0.5])
    array([[20.5, 60.5]])
    """
    if (
        out is None
        and out_format is None
        and _is_small(path, x, weight)
        and (bias is None or _fits(bias, x, weight.shape[:1]))
    ):
        return run_blas(x, weight.T, bias, None)
    x, weight, bias = operand("x", x), operand("weight", weight), None if bias is None else operand("bias", bias)
    shape = output_shape(x, weight, bias)
    result = Result(shape, float_type(x, weight, bias), [x, weight, bias], out=out, out_format=out_format)
    row = None if bias is None else to_dense(bias, result.compute).reshape(1, -1)
    step = _plan_product(Matrix.of(x), Matrix.of(weight).T, result, path, bias=row)
    record("linear", step.choice)
    return step.run()


def _plan_sparse_dweight(dy: Matrix, x: Matrix, weight: Sparse, dtype: DType, path: str, other_bytes: float) -> _Step:
    @cache
    def gradient() -> Csr:
        return on_copied_pattern(weight.csr, np.empty(weight.entries, dtype))

    as_matrix = next(side.is_matrix for side in (dy.stored, x.stored, weight) if isinstance(side, Sparse))
    routes = sampled_routes(dy.T, x.T, gradient, weight.entries, dtype, other_bytes)
    likeness = ("sampled", dy.likeness, dy.entries, x.likeness, x.entries, likeness_of(weight), dtype)
    choice = choose(path, routes, weight.shape, likeness=likeness)
    return _Step(choice, lambda: to_scipy(gradient(), weight.shape, as_matrix), weight.entries == 0)


def _column_sums(dy: Matrix, result: Result) -> Any:
    if dy.is_sparse:
        csr = dy.csr(result.compute)
        copy_into(result.buffer(), np.bincount(csr.indices, csr.data, dy.columns))
    else:
        require_memory(f"a copy of dy of shape {dy.stored.shape}", dy.dense_bytes(result.compute))
        run_blas(np.ones(dy.rows, result.compute), dy.dense(result.compute), out=result.buffer())
    return result.from_buffer()


@op
def linear_backward(
    dy: Any, x: Any, weight: Any, *, need_dx: bool = True, need_dweight: bool = True, path: Path = "auto"
) -> tuple[Any, Any, Array]:
    """The gradients `(dx, dweight, dbias)` of `linear`, with `None` for one that isn't needed.

    A sparse `weight` gets a sparse gradient on its own pattern, and a dense one a gradient in its own order.

    >>> import sparsenn
    >>> sparsenn.linear_backward([[1.0]], [[0.0, 2.0]], [[3.0, 4.0]])
    (array([[3., 4.]]), array([[0., 2.]]), array([1.]))
    """
    if _is_small(path, x, weight) and _fits(dy, x, (len(x), len(weight))):
        return _small_backward(dy, x, weight, flag("need_dx", need_dx), flag("need_dweight", need_dweight))
    check_path(path)
    dy, x, weight = operand("dy", dy), operand("x", x), operand("weight", weight)
    require_shape("dy", dy, output_shape(x, weight), "the output")
    need_dx, need_dweight, dtype = (
        flag("need_dx", need_dx),
        flag("need_dweight", need_dweight),
        float_type(dy, x, weight),
    )
    upstream, inputs, weights = Matrix.of(dy), Matrix.of(x), Matrix.of(weight)
    dx_result, dx, dweight = Result(x.shape, dtype, []), None, None
    if need_dx:
        dx = _plan_product(upstream, weights, dx_result, path)
    held = dx_result.nbytes(x.size) if need_dx else 0
    if need_dweight and isinstance(weight, Sparse):
        dweight = _plan_sparse_dweight(upstream, inputs, weight, dx_result.compute, path, held)
    elif need_dweight:
        a, b = (inputs.T, upstream) if weights.is_flipped else (upstream.T, inputs)
        dweight = _plan_product(a, b, Result((a.rows, b.columns), dtype, []), path, held, search_b=True)
    record("linear_backward", _overall([step.choice for step in (dx, dweight) if step], path))
    dx_value, dweight_value = (step.run() if step else None for step in (dx, dweight))
    if dweight_value is not None and weights.is_flipped:
        dweight_value = dweight_value.T
    return dx_value, dweight_value, _column_sums(upstream, Result(weight.shape[:1], dtype, []))


def _overall(choices: list[Choice], path: str) -> Choice:
    """Each product takes its own path. The call counts as sparse if either is."""
    if not choices:
        return Choice("dense" if path == "auto" else path, None, "no product is needed")
    deciding = max(choices, key=lambda choice: (choice.path == "sparse", choice.density is not None))
    return deciding._replace(reason="; ".join(dict.fromkeys(choice.reason for choice in choices)))
