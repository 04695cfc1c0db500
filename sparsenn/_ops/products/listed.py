"""Products whose time and memory follow the entries alone, however long any axis is.

Each axis is narrowed to the indices that are in use, and the product is made of the small matrices that remain.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse

from sparsenn_kernels.csr import Csr
from sparsenn_kernels.products import entries as kernels
from sparsenn_kernels.products.strided import Strided

from ..._planning.costs import Model, Work
from ..._planning.dispatch import Route
from ..._runtime.memory import require_memory
from ..._runtime.threads import run_kernel, run_tasks
from ..._storage.convert import to_csr, to_dense, typed
from ..._storage.forms import Form
from ..._storage.listed import Listed
from ..._storage.operands import FLOAT64
from ..._storage.result import Result
from ..._storage.sparse import Array, csr_of_sorted, layout_of
from ..drivers.routes import scaled
from .entries import renumbered, sample_lists
from .routes import no_bias
from .views import Matrix

_LISTED = Model("product/listed", overhead=5e-4, entries=1.5e-7, products=3e-9, cells=3e-8)
ENTRY_BYTES = 112  # for an entry of a factor
CELL_BYTES = 64  # for an entry of the product
_TERM_SECONDS = 1e-9
_TERMS_PER_STEP = 1 << 22


def _narrowed(matrix: Listed, rows: Array | int, columns: Array | int) -> Csr:
    """Return CSR in which each axis keeps only these sorted indices, or if it is given as its size, all of them."""
    for kept in (rows, columns):
        if not isinstance(kept, int):
            places = kept.searchsorted(matrix.rows)
            matrix = matrix._replace(rows=places).where(np.append(kept, -1)[places] == matrix.rows)
        matrix = matrix.T
    height, width = (kept if isinstance(kept, int) else len(kept) for kept in (rows, columns))
    return matrix.to_csr(height, width)


def _times_dense(a: Csr, b: Array) -> Listed:
    """Return the nonzeros of `a @ b`, for a contiguous `b`."""
    width = b.shape[1]
    require_memory("the entries of the product", a.rows * width * CELL_BYTES)
    out = np.empty((a.rows, width), b.dtype)
    layout = kernels.Layout(width, 1, 0, 0, width, 1, width, width)
    if out.size:
        seconds = len(a.data) * width * _TERM_SECONDS
        run_kernel(kernels.product_by_rows, (a, (b, no_bias(b.dtype), out), layout), a.rows, seconds, indptr=a.indptr)
    return Listed.of_csr(to_csr(out, out.dtype))


def _times_csr(a: Csr, b: Csr) -> Listed:
    """Return the nonzeros of `a @ b`. SciPy computes them, in float64, a band of rows at a time."""
    terms_before = np.append(0, np.diff(b.indptr)[a.indices].cumsum())[a.indptr]
    require_memory("the entries of the product", np.diff(terms_before).clip(max=b.columns).sum() * CELL_BYTES)
    cuts = terms_before.searchsorted(np.arange(_TERMS_PER_STEP, terms_before[-1], _TERMS_PER_STEP))
    bands = list(pairwise([0, *np.unique(cuts).tolist(), a.rows]))
    left, right = (
        scipy.sparse.csr_array((x.data, x.indices, x.indptr), (x.rows, x.columns))
        for x in (typed(a, FLOAT64), typed(b, FLOAT64))
    )

    def multiply_band(number: int) -> Listed:
        first, last = bands[number]
        band = left[first:last] @ right
        band.sort_indices()
        rows, columns, sums = Listed.of_csr(Csr(band.indptr, band.indices, band.data, *band.shape))
        values = to_dense(sums, a.data.dtype)
        return Listed(rows + first, columns, values).where(values != 0)

    parts = run_tasks(multiply_band, len(bands), terms_before[-1] * _TERM_SECONDS)
    return Listed(*map(np.concatenate, zip(*parts, strict=True)))


def multiply(a: Listed, b: Listed | Array) -> Listed:
    """Return the nonzeros of `a @ b`, in row-major order. Of a dense `b`, only the rows that `a` names are read."""
    rows, row_places = renumbered(a.rows)
    depth, depth_places = renumbered(a.columns)
    left = Listed(row_places, depth_places, a.values).to_csr(len(rows), len(depth))
    if isinstance(b, Listed):
        columns, places = renumbered(b.columns)
        product = _times_csr(left, _narrowed(b._replace(columns=places), depth, len(columns)))
        product = product._replace(columns=columns[product.columns])
    else:
        product = _times_dense(left, to_dense(b[depth], a.values.dtype))
    return product._replace(rows=rows[product.rows])


def sample(left: Listed | Strided, right: Listed | Strided, pattern: Listed, depth: int) -> None:
    """Set the values of `pattern`, which is in row-major order, to those of `left @ right.T`.

    At least one side is listed. An axis that a dense side has is not narrowed, so that side is read in place.
    """
    if not len(pattern.values):
        return
    inner = renumbered(left.columns)[0] if isinstance(left, Listed) and isinstance(right, Listed) else depth
    sides: list[Any] = [left, right]
    if isinstance(left, Listed):
        rows, places = renumbered(pattern.rows)
        sides[0] = _narrowed(left, rows, inner)
        pattern = pattern._replace(rows=places)
    if isinstance(right, Listed):
        columns, places = renumbered(pattern.columns)
        sides[1] = _narrowed(right, columns, inner)
        pattern = pattern._replace(columns=places)
    out = csr_of_sorted(*pattern, (int(pattern.rows[-1]) + 1, int(pattern.columns.max()) + 1))
    listed = sides[1] if isinstance(right, Listed) else sides[0]
    terms = len(out.data) * (1 + len(listed.data) / listed.rows)
    sample_lists(sides[0], sides[1], out, terms * _TERM_SECONDS)


def as_result(product: Listed, result: Result, out: Array | None, bias: Array | None = None) -> Any:
    """Return a product as `result`, whose last axis is its columns. A sparse one needs row-major order, and no bias."""
    if result.is_sparse:
        return result.from_csr(csr_of_sorted(*product, layout_of(result.shape)), out)
    buffer = result.buffer(out)
    buffer[...] = 0 if bias is None else bias
    with np.errstate(all="ignore"):
        buffer.reshape(-1)[product.positions(result.shape[-1])] += product.values
    return result.from_buffer(buffer, out)


def result_work(result: Result) -> Work:
    """Return the work of making the result, besides that for each entry."""
    return {} if result.is_sparse else {"filled": scaled(result.compute, result.size)}


def result_bytes(result: Result) -> float:
    """Return the result's bytes, besides those for each entry."""
    return result.nbytes(0) if result.is_sparse else result.buffered_nbytes


def _listed(matrix: Matrix, operands: Sequence[Any]) -> Listed:
    listed = Listed.of(operands[matrix.form.position], matrix.view.dtype)
    return listed.T if matrix.is_flipped else listed


def _read_bytes(*sides: Matrix) -> float:
    return sum(ENTRY_BYTES * side.form.entries if side.form.is_sparse else side.view.nbytes for side in sides)


def product_route(a: Matrix, b: Matrix, result: Result, finish: Callable[..., Any], held_bytes: float = 0) -> Route:
    """Return the route of `a @ b`, for a sparse side. `run(operands, *rest)` is `finish(a @ b, operands, *rest)`."""
    flips = not a.form.is_sparse
    lead, other = (b.T, a.T) if flips else (a, b)
    entries = lead.form.entries
    dtype = lead.view.dtype
    is_picked = not other.form.is_sparse and other.form.ndim == 2  # then only the rows in use are converted

    def run(operands: Sequence[Any], *rest: Any) -> Any:
        stored = operands[other.form.position]
        factor: Listed | Array
        if other.form.is_sparse:
            factor = _listed(other, operands)
        else:
            factor = (stored.T if other.is_flipped else stored) if is_picked else other.array(operands)
        product = multiply(_listed(lead, operands), factor)
        return finish(product.T.where(product.columns.argsort(kind="stable")) if flips else product, operands, *rest)

    products = entries * other.form.entries / max(other.rows, 1) if other.form.is_sparse else entries * other.columns
    cells = min(products, min(entries, lead.rows) * other.columns)
    listed = entries + (other.form.entries if other.form.is_sparse else 0)
    picked = 0 if other.form.is_sparse else min(entries, other.rows) * other.columns
    nbytes = _read_bytes(lead) + (0 if is_picked else _read_bytes(other)) + 2 * picked * dtype.itemsize
    work = {"overhead": 1, "entries": listed, "products": products, "cells": cells} | result_work(result)
    held_bytes += result_bytes(result)
    return Route("sparse", _LISTED, work, held_bytes + nbytes + CELL_BYTES * cells, lambda seconds: run, lead.form)


def sampled_route(left: Matrix, right: Matrix, pattern: Form, held_bytes: float) -> Route:
    """Return the route of `sample`, for a sparse side. It runs as `run(out, operands)`, with any CSR `out`."""

    def run(out: Csr, operands: Sequence[Any]) -> None:
        a, b = (_listed(side, operands) if side.form.is_sparse else side.strided(operands) for side in (left, right))
        sample(a, b, Listed.of_csr(out).refolded(out.columns, right.rows), left.columns)

    walked = right if right.form.is_sparse else left
    entries = pattern.entries + sum(side.form.entries for side in (left, right) if side.form.is_sparse)
    work = {"overhead": 1, "entries": entries, "products": pattern.entries * walked.form.entries / walked.rows}
    nbytes = held_bytes + _read_bytes(left, right) + ENTRY_BYTES * pattern.entries
    nbytes += 0 if left.form.is_sparse else 8 * left.rows
    return Route("sparse", _LISTED, work, nbytes, lambda seconds: run, pattern)
