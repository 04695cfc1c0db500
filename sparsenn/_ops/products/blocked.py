"""The routes that multiply dense storage: in blocks, with or without skipping zeros, and for a few rows in place."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.products import few_rows, matmul
from sparsenn_kernels.products.panels import WORD
from sparsenn_kernels.products.strided import Strided
from sparsenn_kernels.targets import tuning

from ..._planning.costs import FITTED_THREADS, Model, add_work
from ..._planning.dispatch import Route
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import Launch
from ..._storage.halves import for_kernel, is_half
from ..._storage.operands import FLOAT32, native
from ..._storage.sparse import Array
from ..drivers.routes import scaled
from .panels import SMALLEST_JOB, WANTED_JOBS, Paneling, ceil_divide, copy_work, evenly, in_parts, parts_for, round_up
from .views import Fill, Product, View
from .workers import Workers, with_tables, workspace_bytes

_SUMS = Model("product/few_row_sums", overhead=2e-6, products=4e-11, b_cells=7e-11, listed=1e-9)
_SKIPPED_SUMS = Model("product/few_row_skips", overhead=2e-6, products=4.5e-11, b_cells=8e-11, listed=1e-9)
_DOTS = Model("product/few_row_dots", overhead=2e-6, products=2.5e-11, b_cells=8e-11, dots=2e-9)
_BLAS = Model("product/blas", overhead=2e-5, products=1.2e-11, operand_cells=3e-10, result_cells=5e-10)
_MOST_JOB_ROWS, _ROW_UNIT, _FEWEST_JOB_ROWS = 264, 24, 96  # whole register tiles, of 4, 6 or 8 rows
_MOST_FEW_ROWS, _WIDEST_STRIP = 32, 1024
_DEEPEST_BLOCK = 128  # two blocks of `a` are staged at a time
# BLAS's idle threads spin, and starve ours in the ops that follow. So it must be clearly faster, on a large product.
_BLAS_HANDICAP, _FEWEST_BLAS_PRODUCTS = 1.05, 1 << 28


def _one_more_cut(size: int, step: int, unit: int) -> int:
    """The next smaller step, in whole units."""
    return min(round_up(ceil_divide(size, ceil_divide(size, step) + 1), unit), step - unit)


def _blocking(product: Product, paneling: Paneling, threads: int) -> matmul.Blocking:
    """Only the depth's cuts affect rounding, and they don't follow `threads`."""
    (rows, depth, columns), itemsize, width = product.sizes, product.dtype.itemsize, paneling.width
    products = rows * depth * paneling.columns / paneling.lanes
    panel_depth = evenly(depth, paneling.depth, WORD if paneling.skips else 16)
    job_rows = evenly(rows, _MOST_JOB_ROWS, _ROW_UNIT)
    job_columns = evenly(columns, tuning().block_bytes // itemsize // job_rows, width)

    # A small result of a long depth is shared among threads along the depth.
    is_small = job_rows >= rows and job_columns >= columns and depth > 4 * (rows + columns)
    panels, result_bytes = ceil_divide(depth, panel_depth), rows * columns * itemsize
    parts = parts_for(1 if is_small else WANTED_JOBS, panels, depth, products, result_bytes)
    job_depth = round_up(ceil_divide(depth, parts), panel_depth)

    # Other results are cut until the threads get equal shares, or so many that it doesn't matter.
    threads = max(min(threads, int(products / SMALLEST_JOB)), 1)
    while (
        jobs := ceil_divide(rows, job_rows) * ceil_divide(columns, job_columns) * parts
    ) % threads and jobs < 8 * threads:
        if job_columns > width and (job_columns > job_rows or job_rows <= _FEWEST_JOB_ROWS):
            job_columns = _one_more_cut(columns, job_columns, width)
        elif job_rows > _ROW_UNIT:
            job_rows = _one_more_cut(rows, job_rows, _ROW_UNIT)
        else:
            break
    job = (min(job_rows, rows), job_depth, job_columns)
    return matmul.Blocking(paneling.skips, rows, depth, columns, *job, panel_depth, width)


def _cuts(blocking: matmul.Blocking) -> tuple[int, int, int]:
    return (
        ceil_divide(blocking.rows, blocking.job_rows),
        ceil_divide(blocking.depth, blocking.job_depth),
        ceil_divide(blocking.columns, blocking.job_columns),
    )


def blocked_route(product: Product, skips: bool) -> Route:
    (a, b, out_steps, bias_steps, held_bytes), dtype = product, product.dtype
    rows, depth, columns = product.sizes
    paneling = Paneling.of(columns, dtype, skips=skips)
    paneling = paneling._replace(depth=min(paneling.depth, _DEEPEST_BLOCK))
    priced = _blocking(product, paneling, FITTED_THREADS)
    down, parts, across = _cuts(priced)
    panel_depth, width = min(priced.panel_depth, depth), min(paneling.width, columns)
    padded_rows = rows if skips else rows + 3 * down  # each job's last register tile is half empty, on average
    work = add_work(
        {"overhead": 1, "jobs": down * parts * across},
        {"marked": scaled(dtype, rows * depth * across)} if skips else {},
        paneling.work(padded_rows, depth, a.form.density),
        copy_work(
            rows * depth * across, dtype, (panel_depth, 1), (a.row_step, a.column_step), (priced.job_rows, panel_depth)
        ),
        copy_work(depth * columns * down, dtype, (width, 1), (b.row_step, b.column_step), (panel_depth, width)),
        copy_work(rows * columns * parts, dtype, out_steps, (width, 1), (priced.job_rows, width)),
        a.view.work,
        b.view.work,
    )
    nbytes: float = workspace_bytes(down * parts * across, *with_tables(matmul.workspace(priced), dtype))
    nbytes += a.view.nbytes + b.view.nbytes
    if parts > 1:
        nbytes += parts * rows * columns * dtype.itemsize

    def prepare(seconds: float) -> Fill:
        blocking = priced if get_num_threads() <= FITTED_THREADS else _blocking(product, paneling, get_num_threads())
        jobs, loops = math.prod(_cuts(blocking)), paneling.loops(dtype, a.form.density, columns)
        workers = Workers(matmul.multiply_matrices, jobs, seconds, *with_tables(matmul.workspace(blocking), dtype))

        def step(out: Array, operands: Sequence[Any], bias: Array) -> None:
            factors = a.strided(operands), b.strided(operands), Strided(bias, *bias_steps)
            in_parts(parts, out, lambda results: workers(*factors, Strided(results, *out_steps), blocking, loops))

        return step

    return Route(paneling.path, paneling.model, work, held_bytes + nbytes, prepare, a.form if skips else None)


def _strip_columns(columns: int) -> int:
    """One strip for each thread if it can be, since each lists `a` anew, and a narrow one reads `b` in scraps."""
    threads = get_num_threads()
    strips = round_up(ceil_divide(columns, _WIDEST_STRIP), threads)
    return round_up(ceil_divide(columns, strips), 32)


def few_row_routes(product: Product, may_skip: bool) -> Iterator[Route]:
    (a, b, out_steps, bias_steps, held_bytes), dtype = product, product.dtype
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

    def route(model: Model, by_dots: bool, skips: bool) -> Route:
        kernel = few_rows.few_rows_by_dots if by_dots else few_rows.few_rows_by_sums
        density, cells = (
            a.form.density if skips else 1,
            scaled(dtype, round_up(depth, 16) * columns if by_dots else depth * round_up(columns, 16)),
        )
        own = {"overhead": 1, "products": rows * cells * density, "b_cells": cells * (1 - (1 - density) ** rows)}
        own |= {"dots": rows * columns} if by_dots else {"listed": rows * depth}

        def prepare(seconds: float) -> Fill:
            step = few_rows.DOT_COLUMNS if by_dots else _strip_columns(columns)
            b_stride = b.column_step if by_dots else b.row_step
            sizes = few_rows.FewRows(rows, depth, columns, a.row_step, b_stride, bias_steps[1], skips, step)
            launch, read_a = Launch(kernel, ceil_divide(columns, step), seconds), a.view.read
            return lambda out, operands, bias: launch((read_a(operands), read_b(operands), bias, out, sizes))

        work, nbytes = add_work(own, a.view.work, b_view.work), held_bytes + a.view.nbytes + b_view.nbytes
        return Route("sparse" if skips else "dense", model, work, nbytes, prepare, a.form if skips else None)

    if b.row_step == 1:
        yield route(_DOTS, True, False)
    if b.column_step == 1:
        yield route(_SUMS, False, False)
        if may_skip:
            yield route(_SKIPPED_SUMS, False, True)


def suits_blas(product: Product) -> bool:
    is_large = math.prod(product.sizes) >= _FEWEST_BLAS_PRODUCTS and min(product.sizes) > _MOST_FEW_ROWS
    return is_large and all(min(side.row_step, side.column_step) == 1 for side in (product.a, product.b))


def blas_route(product: Product) -> Route:
    (a, b, _, bias_steps, held_bytes), dtype = product, product.dtype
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
