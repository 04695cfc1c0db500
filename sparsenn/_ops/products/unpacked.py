"""The routes of a dense product that pack nothing: for a few rows, which read `b` where it lies, and NumPy's BLAS."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.products import few_rows

from ..._planning.costs import Model, add_work
from ..._planning.dispatch import Route
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import Launch
from ..._storage.halves import for_kernel, is_half
from ..._storage.operands import FLOAT32, native
from ..._storage.sparse import Array
from ..drivers.routes import scaled
from .panels import ceil_divide, round_up
from .views import Fill, Product, View

_SUMS = Model("product/few_row_sums", overhead=2e-6, products=4e-11, b_cells=7e-11, listed=1e-9)
_SKIPPED_SUMS = Model("product/few_row_skips", overhead=2e-6, products=4.5e-11, b_cells=8e-11, listed=1e-9)
_DOTS = Model("product/few_row_dots", overhead=2e-6, products=2.5e-11, b_cells=8e-11, dots=2e-9)
_BLAS = Model("product/blas", overhead=2e-5, products=1.2e-11, operand_cells=3e-10, result_cells=5e-10)
_MOST_FEW_ROWS = 32
_WIDEST_STRIP = 1024
# BLAS's idle threads spin, and starve ours in the ops that follow. So it must be clearly faster, on a large product.
_BLAS_HANDICAP = 1.05
_FEWEST_BLAS_PRODUCTS = 1 << 28


def _strip_columns(columns: int) -> int:
    """Return the width of a thread's strip. Each strip lists `a` anew, and a narrow one reads `b` in scraps."""
    threads = get_num_threads()
    strips = round_up(ceil_divide(columns, _WIDEST_STRIP), threads)
    return round_up(ceil_divide(columns, strips), 32)


def few_row_routes(product: Product, *, may_skip: bool) -> Iterator[Route]:
    """Yield the routes for so few rows of `a` that packing `b` would cost more than using it."""
    a, b, out_steps, bias_steps, held_bytes = product
    dtype = product.dtype
    rows, depth, columns = product.sizes
    is_row_major = (columns == 1 or out_steps[1] == 1) and (rows == 1 or out_steps[0] == columns)
    if rows > _MOST_FEW_ROWS or a.column_step != 1 or not is_row_major or (bias_steps[0] and rows > 1):
        return

    # The kernels widen a half-precision `b` as they read it, if it lies as its copy would.
    stored = View.of(b.form, native(b.form.dtype))
    is_half_in_place = (
        is_half(b.form.dtype) and dtype == FLOAT32 and stored.order is None and stored.steps == b.view.steps
    )
    b_view = stored if is_half_in_place else b.view

    def read_b(operands: Sequence[Any]) -> Array:
        return for_kernel(operands[b.form.position]) if is_half_in_place else b_view.read(operands)

    def route(model: Model, *, by_dots: bool, skips: bool) -> Route:
        kernel = few_rows.few_rows_by_dots if by_dots else few_rows.few_rows_by_sums
        density = a.form.density if skips else 1
        cells = scaled(dtype, round_up(depth, 16) * columns if by_dots else depth * round_up(columns, 16))
        own = {"overhead": 1, "products": rows * cells * density, "b_cells": cells * (1 - (1 - density) ** rows)}
        own |= {"dots": rows * columns} if by_dots else {"listed": rows * depth}

        def prepare(seconds: float) -> Fill:
            step = few_rows.DOT_COLUMNS if by_dots else _strip_columns(columns)
            b_stride = b.column_step if by_dots else b.row_step
            sizes = few_rows.FewRows(
                rows=rows,
                depth=depth,
                columns=columns,
                a_stride=a.row_step,
                b_stride=b_stride,
                bias_stride=bias_steps[1],
                skips=skips,
                step=step,
            )
            launch = Launch(kernel, ceil_divide(columns, step), seconds)
            read_a = a.view.read
            return lambda out, operands, bias: launch((read_a(operands), read_b(operands), bias, out, sizes))

        work = add_work(own, a.view.work, b_view.work)
        nbytes = held_bytes + a.view.nbytes + b_view.nbytes
        return Route("sparse" if skips else "dense", model, work, nbytes, prepare, a.form if skips else None)

    if b.row_step == 1:
        yield route(_DOTS, by_dots=True, skips=False)
    if b.column_step == 1:
        yield route(_SUMS, by_dots=False, skips=False)
        if may_skip:
            yield route(_SKIPPED_SUMS, by_dots=False, skips=True)


def suits_blas(product: Product) -> bool:
    is_large = math.prod(product.sizes) >= _FEWEST_BLAS_PRODUCTS and min(product.sizes) > _MOST_FEW_ROWS
    return is_large and all(min(side.row_step, side.column_step) == 1 for side in (product.a, product.b))


def blas_route(product: Product) -> Route:
    a, b, _, bias_steps, held_bytes = product
    dtype = product.dtype
    rows, depth, columns = product.sizes

    @np.errstate(all="ignore")  # no other route warns of overflow or NaN
    def step(out: Array, operands: Sequence[Any], bias: Array) -> None:
        result = np.matmul(a.array(operands), b.array(operands), out=out.reshape(rows, columns))
        if bias_steps[1] or bias.flat[0]:
            result += bias

    cells = {
        "products": rows * depth * columns,
        "operand_cells": (rows + columns) * depth,
        "result_cells": rows * columns,
    }
    work = add_work(
        {"overhead": 1}, {kind: scaled(dtype, count) for kind, count in cells.items()}, a.view.work, b.view.work
    )
    nbytes = held_bytes + a.view.nbytes + b.view.nbytes
    return Route("dense", _BLAS, work, nbytes, lambda seconds: step, handicap=_BLAS_HANDICAP)
