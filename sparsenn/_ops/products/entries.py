"""The routes that follow the entries of a CSR matrix, which may be found first in a dense one."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.lang.target import vector_bytes
from sparsenn_kernels.products import entries as kernels
from sparsenn_kernels.products import sampled
from sparsenn_kernels.products.strided import Strided
from sparsenn_kernels.ranking import rank_workspace
from sparsenn_kernels.targets import tuning

from ..._planning.costs import Model, Work, add_work
from ..._planning.dispatch import Route
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import Launch, kernel_threads, per_thread, run_kernel
from ..._storage.convert import to_dense
from ..._storage.operands import FLOAT64
from ..._storage.sparse import Array, index_type
from ..drivers.routes import scaled
from .panels import WANTED_JOBS, ceil_divide, copy_work
from .views import Fill, Matrix, Product
from .workers import Workers, workspace_bytes

_ROWS = Model("product/entry_rows", overhead=5e-6, entries=1e-9, products=6e-11, b_cells=1.2e-10, result_cells=3e-10)
_COLUMNS = Model("product/entry_columns", overhead=5e-6, products=5e-10, sums=4e-9, b_lines=2.3e-9)
_PANELS = Model("product/entry_panels", overhead=1e-5, entries=8e-10, products=2.2e-11, sums=3e-9)
_SCATTER = Model("product/entry_scatter", overhead=1.5e-5, entries=6e-10, products=2e-10, result_cells=1e-9, rows=3e-9)
_BOTH = Model("product/both_entries", overhead=2e-5, entries=1.4e-8, products=7e-10, result_cells=8e-10)
_STRIP_COLUMNS = 512
_LARGEST_PANEL_BYTES = 1 << 23
_LONGEST_BAND_SECONDS = 0.02
_SMALLEST_SCATTERED_PART = 1 << 16  # products


def renumbered(indices: Array) -> tuple[Array, Array]:
    """Return the distinct indices in order, and each one's place among them."""
    places = indices.astype(np.int64)
    span = int(indices.max(initial=0)) + 1
    used = np.empty(len(places), np.int64)
    work = np.empty(rank_workspace(len(places), span), np.int64)
    return used[: kernels.renumber(places, len(places), span, used, work)].copy(), places


def used_columns(csr: Csr) -> tuple[Array, Csr]:
    """Return the columns that hold an entry, and the matrix without the others."""
    used, places = renumbered(csr.indices)
    return used, Csr(csr.indptr, places.astype(index_type(len(used))), csr.data, csr.rows, len(used))


def sample_lists(left: Csr | Strided, right: Csr | Strided, out: Csr, seconds: float) -> None:
    """Set the entries of `out` to those of `left @ right.T`. Each dot follows the entries of a CSR side."""
    threads = kernel_threads(seconds)
    workspaces = []
    kernel = sampled.sample_csr_dense if isinstance(left, Csr) else sampled.sample_dense_csr
    if isinstance(left, Csr) and isinstance(right, Csr):
        kernel = sampled.sample_csr_csr
        workspaces = [per_thread(left.columns, out.data.dtype, threads)]
        workspaces[0].data.fill(0)
    run_kernel(kernel, (left, right, *workspaces, out), out.rows, seconds, threads, out.indptr)


def picked_rows(matrix: Matrix, operands: Sequence[Any], rows: Array) -> Array:
    """Return some rows of a dense 2-D operand, converted and contiguous."""
    stored = operands[matrix.form.position]
    return to_dense((stored.T if matrix.is_flipped else stored)[rows], matrix.view.dtype)


def is_worth_picking(matrix: Matrix, entries: int) -> bool:
    """Return whether most of a dense matrix's rows would be copied for nothing."""
    return not matrix.form.is_sparse and matrix.form.ndim == 2 and 2 * entries < matrix.rows


def _panel_width(depth: int, columns: int, lanes: int) -> int:
    registers = 8 if depth * 8 * vector_bytes() <= 2 * tuning().block_bytes else 4
    while registers > 2 and columns <= registers // 2 * lanes:
        registers //= 2
    return registers * lanes


def _launcher(
    model: Model, product: Product, layout: kernels.Layout, depth: int, seconds: float
) -> Callable[[tuple[Any, ...]], None]:
    rows = product.a.rows
    strips = ceil_divide(layout.columns, layout.step)
    threads = get_num_threads()
    if model is not _PANELS:
        kernel = kernels.product_by_rows if model is _ROWS else kernels.product_by_columns
        launch = Launch(kernel, strips * rows, seconds)
        return lambda arguments: launch(arguments, 0, arguments[0].indptr)
    for_threads = threads if strips % threads and strips < 3 * threads else 1
    bands = min(max(for_threads, int(seconds / strips / _LONGEST_BAND_SECONDS)), rows)
    workers = Workers(kernels.product_by_panels, strips * bands, seconds, (max(depth, 1) * layout.step, product.dtype))
    return lambda arguments: workers(*arguments, bands)


def csr_dense_routes(product: Product) -> Iterator[Route]:
    a, b, out_steps, bias_steps, held_bytes = product
    dtype = product.dtype
    rows, depth, columns = product.sizes
    entries = a.form.entries
    picks = b.view.order is not None and is_worth_picking(b, entries)
    b_steps, used = ((columns, 1), entries) if picks else ((b.row_step, b.column_step), depth)
    shared_work = add_work(a.csr_work, {"picked": 4 * entries * columns} if picks else b.view.work)
    shared_bytes = held_bytes + a.csr_bytes + (16 * entries * (columns + 2) if picks else b.view.nbytes)
    width = _panel_width(used, columns, vector_bytes() // dtype.itemsize)
    cells = scaled(dtype, columns)

    def route(model: Model, work: Work, nbytes: float, step_size: int) -> Route:
        def prepare(seconds: float) -> Fill:
            layout = kernels.Layout(*b_steps, *bias_steps, *out_steps, columns, step_size)
            read_a = a.csr_reader()
            read_b = b.view.read

            def picking_step(out: Array, operands: Sequence[Any], bias: Array) -> None:
                numbers, narrowed = used_columns(read_a(operands))
                # The panel is sized for each call, since a plan's count of entries may be an estimate.
                launch = _launcher(model, product, layout, len(numbers), seconds)
                launch((narrowed, (picked_rows(b, operands, numbers), bias, out), layout))

            if picks:
                return picking_step
            run = _launcher(model, product, layout, depth, seconds)
            return lambda out, operands, bias: run((read_a(operands), (read_b(operands), bias, out), layout))

        total = add_work({"overhead": 1}, work, shared_work)
        return Route("sparse", model, total, shared_bytes + nbytes, prepare, a.form)

    if b_steps[1] == 1 and out_steps[1] == 1:
        work = {
            "entries": entries,
            "products": entries * cells,
            "b_cells": min(entries, depth) * cells,
            "result_cells": rows * cells,
        }
        yield route(_ROWS, work, 0, _STRIP_COLUMNS)
    lines = min(entries, depth / 16 if b_steps[0] == 1 else depth) * columns
    work = {"products": entries * columns, "sums": rows * columns, "b_lines": lines}
    yield route(_COLUMNS, work, 0, 1)
    if used * width * dtype.itemsize <= _LARGEST_PANEL_BYTES or entries > depth:
        strips = ceil_divide(columns, width)
        work = add_work(
            {"entries": entries * strips, "products": scaled(dtype, entries * strips * width), "sums": rows * strips},
            copy_work(
                used * columns * (2 if strips == 1 else 1),
                dtype,
                (width, 1),
                b_steps,
                (max(used, 1), min(width, columns)),
            ),
            copy_work(rows * columns, dtype, out_steps, (width, 1), (min(rows, 16), min(width, columns))),
        )
        yield route(_PANELS, work, workspace_bytes(strips * rows, (used * width, dtype)), width)


def scatter_route(product: Product) -> Route:
    """Return the route for an `a` that is stored transposed.

    Each stored row adds one row of `b` to the result's rows that it names.
    """
    a, b, out_steps, bias_steps, held_bytes = product
    rows, depth, columns = product.sizes
    entries = a.form.entries
    flipped = a.T
    parts = max(min(entries * columns // max(_SMALLEST_SCATTERED_PART, 8 * rows * columns), WANTED_JOBS // 2), 1)
    own = {
        "overhead": 1,
        "entries": entries,
        "products": entries * columns,
        "result_cells": parts * rows * columns,
        "rows": depth,
    }

    def prepare(seconds: float) -> Fill:
        scatter = Launch(kernels.scatter_rows, parts, seconds)
        finish = Launch(kernels.add_up_parts, rows, 0)

        def step(out: Array, operands: Sequence[Any], bias: Array) -> None:
            stored = flipped.csr(operands)
            totals = np.empty((parts, rows, columns), FLOAT64)
            scatter((stored, b.strided(operands), totals, columns, parts))
            finish((totals, parts, rows, columns, Strided(bias, *bias_steps), Strided(out, *out_steps)))

        return step

    nbytes = held_bytes + flipped.csr_bytes + b.view.nbytes + 8 * parts * rows * columns
    return Route("sparse", _SCATTER, add_work(own, b.view.work), nbytes, prepare, a.form)


def csr_csr_route(product: Product) -> Route:
    a, b, out_steps, bias_steps, held_bytes = product
    rows, depth, columns = product.sizes
    own = {"overhead": 1, "entries": a.form.entries, "products": a.form.entries * b.form.entries / depth}
    own |= {"result_cells": rows * columns, "picked": rows * columns * (out_steps[1] != 1)}

    def prepare(seconds: float) -> Fill:
        workers = Workers(kernels.product_of_csrs, rows, seconds, (columns, FLOAT64))
        return lambda out, operands, bias: workers(
            a.csr(operands), b.csr(operands), Strided(bias, *bias_steps), Strided(out, *out_steps)
        )

    nbytes = held_bytes + a.csr_bytes + b.csr_bytes + workspace_bytes(rows, (columns, FLOAT64))
    return Route("sparse", _BOTH, add_work(own, a.csr_work, b.csr_work), nbytes, prepare, a.form)
