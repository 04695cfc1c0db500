"""The routes of `left @ right.T` at the entries of a sparse operand's pattern: that operand's gradient."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparsenn_kernels.csr import Csr, gather
from sparsenn_kernels.products import sampled as kernels

from ..._planning.costs import Model, add_work
from ..._planning.dispatch import Route
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import run_kernel
from ..._storage.convert import csr_bytes, to_dense
from ..._storage.forms import Form
from ..._storage.operands import DType
from ..._storage.result import Result
from ..._storage.sparse import Array, refold
from ..drivers.routes import finished, scaled
from . import listed
from .entries import is_worth_picking, picked_rows, sample_lists, used_columns
from .panels import ceil_divide
from .routes import no_bias
from .views import Matrix, Product, View

Sample = Callable[[Csr, Sequence[Any]], None]  # sets the values of a CSR matrix, given the call's operands
_DOTS = Model("sampled/dots", overhead=2e-5, entries=4e-9, products=8e-11)
_LISTS = Model("sampled/lists", overhead=2e-5, entries=6e-9, products=9e-10)
_BLOCK_CELLS = 1 << 22  # of the full product, held at a time


def _dense_route(
    left: Matrix, right: Matrix, pattern: Form, held_bytes: float, multiply: Callable[[Product], Route]
) -> Route:
    """Return the route that computes the full product, a band of rows at a time, as `multiply` says."""
    dtype = left.view.dtype
    rows = left.rows
    columns = right.rows
    band = min(max(_BLOCK_CELLS // columns, 1), rows)

    def band_route(count: int) -> Route:
        """Return the route for one band. Its operands are that part of `left`, and `right`, both ready to read."""
        views = [View(side.form._replace(position=at), dtype, (), None) for at, side in enumerate((left, right))]
        product = Product(left._replace(view=views[0], rows=count), right._replace(view=views[1]).T, (columns, 1))
        return multiply(product)

    whole = band_route(band)

    def prepare(seconds: float) -> Sample:
        steps = {count: band_route(count).prepare(seconds * count / rows) for count in {band, rows % band} - {0}}

        def sample(out: Csr, operands: Sequence[Any]) -> None:
            a = left.array(operands)
            b = right.array(operands)
            for first in range(0, rows, band):
                block = np.empty((min(band, rows - first), columns), dtype)
                steps[len(block)](block, (a[first:], b), no_bias(dtype))
                gather(block, out, first * columns, first * columns + block.size)

        return sample

    work = {kind: amount * ceil_divide(rows, band) for kind, amount in whole.work.items()}
    work = add_work(work, {"gathered": pattern.entries, "stagings": 1}, left.view.work, right.view.work)
    nbytes = held_bytes + whole.nbytes + band * columns * dtype.itemsize + left.view.nbytes + right.view.nbytes
    return Route("dense", whole.model, work, nbytes, prepare)


def _dots_route(left: Matrix, right: Matrix, pattern: Form, held_bytes: float) -> Route:
    dtype = left.view.dtype
    depth = left.columns
    is_copied = [side.view.order is not None or side.column_step != 1 for side in (left, right)]
    picks = is_copied[1] and is_worth_picking(right, pattern.entries)
    copied = (is_copied[0] * left.rows + is_copied[1] * (pattern.entries if picks else right.rows)) * depth

    def by_rows(side: Matrix, operands: Sequence[Any]) -> tuple[Array, int]:
        return (
            (side.view.read(operands), side.row_step)
            if side.column_step == 1
            else (to_dense(side.array(operands), dtype), depth)
        )

    def prepare(seconds: float) -> Sample:
        def sample(out: Csr, operands: Sequence[Any]) -> None:
            if picks:
                numbers, out = used_columns(out)
            table = (picked_rows(right, operands, numbers), depth) if picks else by_rows(right, operands)
            arguments = by_rows(left, operands), table, depth, out
            run_kernel(kernels.sample_dense_dense, arguments, out.rows, seconds, indptr=out.indptr)

        return sample

    work = {
        "overhead": 1,
        "entries": pattern.entries,
        "products": scaled(dtype, pattern.entries * depth),
        "copied": scaled(dtype, copied),
    }
    return Route("sparse", _DOTS, work, held_bytes + 2 * copied * dtype.itemsize, prepare, pattern)


def _lists_route(left: Matrix, right: Matrix, pattern: Form, held_bytes: float) -> Route:
    """Return the route in which each dot follows the entries of a sparse side."""
    sides = (left, right)
    walked = right if right.form.is_sparse else left

    def prepare(seconds: float) -> Sample:
        def sample(out: Csr, operands: Sequence[Any]) -> None:
            a, b = (side.csr(operands) if side.form.is_sparse else side.strided(operands) for side in sides)
            sample_lists(a, b, out, seconds)

        return sample

    own = {"overhead": 1, "entries": pattern.entries, "products": pattern.entries * walked.form.entries / walked.rows}
    work = add_work(own, *[side.csr_work if side.form.is_sparse else side.view.work for side in sides])
    nbytes = held_bytes + sum([side.csr_bytes if side.form.is_sparse else side.view.nbytes for side in sides])
    if left.form.is_sparse and right.form.is_sparse:  # each thread spreads out a row of `left`
        nbytes += get_num_threads() * left.columns * left.view.dtype.itemsize
        work = add_work(work, {"filled": scaled(left.view.dtype, left.columns)})
    return Route("sparse", _LISTS, work, nbytes, prepare, pattern)


def sampled_routes(
    left: Matrix, right: Matrix, pattern: Form, held_bytes: float, multiply: Callable[[Product], Route]
) -> list[Route]:
    """They take the pattern in any layout."""
    held_bytes += csr_bytes(pattern.rows, pattern.entries, left.view.dtype)
    if 0 in (left.rows, left.columns, right.rows):
        return [
            Route(path, _DOTS, {}, held_bytes, lambda _: lambda out, operands: out.data.fill(0))
            for path in ("dense", "sparse")
        ]
    has_csr = left.form.is_sparse or right.form.is_sparse
    refolded_bytes = 0 if pattern.ndim <= 2 else 8 * left.rows + 32 * pattern.entries

    def in_rows(sample: Sample) -> Sample:
        return lambda out, operands: sample(refold(out, left.rows, right.rows), operands)

    routes = [
        finished(route(left, right, pattern, held_bytes + refolded_bytes), in_rows)
        for route in (partial(_dense_route, multiply=multiply), _lists_route if has_csr else _dots_route)
    ]
    return [*routes, listed.sampled_route(left, right, pattern, held_bytes)] if has_csr else routes


def sparse_gradient(of: Form, dtype: DType, *operands: Form) -> Result:
    """Describe a sparse operand's gradient. The first sparse operand decides its class."""
    return Result.of(of.shape, dtype, [form for form in operands if not form.is_frame], sparse=True)
