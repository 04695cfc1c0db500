"""The routes of `a @ b + bias` into a dense array."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sparsenn_kernels import linear as kernels
from sparsenn_kernels.csr import Csr
from sparsenn_kernels.lang.target import vector_bytes
from sparsenn_kernels.linear import Strided

from ..._costs import Work
from ..._dispatch import Route
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import kernel_threads, per_thread, run_kernel
from ..._storage.convert import copy_into
from ..._storage.operands import DType, is_ready
from ..._storage.sparse import Array, Sparse, index_type
from .matrix import Matrix, add_work, strided

_PANEL_BYTES = 1 << 18  # what stays in a core's second-level cache
_LARGEST_PANEL_BYTES = 1 << 23
_LONGEST_BAND_SECONDS = 0.02
_SECONDS = {"rows": 0.08e-9, "panels": 0.05e-9, "columns": 0.6e-9}  # per product


class Product(NamedTuple):
    a: Matrix
    b: Matrix
    dtype: DType
    make_out: Callable[[], Array]  # (a.rows, b.columns), contiguous in C order unless `is_out_flipped`
    is_out_flipped: bool
    bias: Array | None = None  # broadcasts to the result: (1, n) or (m, 1)

    @property
    def T(self) -> "Product":
        """The same product as `b.T @ a.T`, for when `b` is the sparse one."""
        bias = None if self.bias is None else self.bias.T
        return Product(self.b.T, self.a.T, self.dtype, lambda: self.make_out().T, not self.is_out_flipped, bias)

    def kernel_bias(self) -> Strided:
        if self.bias is None:
            return Strided(np.zeros(1, self.dtype), 0, 0)
        return Strided(self.bias, int(self.bias.shape[0] > 1), int(self.bias.shape[1] > 1))


def blas_work(m: int, k: int, n: int, dtype: DType) -> Work:
    scale = dtype.itemsize / 4
    shape = "vector_cells" if min(m, n) == 1 else "operand_cells"
    return {"calls": 1.0, "products": m * k * n * scale, shape: (m + n) * k * scale, "result_cells": m * n * scale}


@np.errstate(all="ignore")  # no other op warns of overflow or NaN
def run_blas(a: Array, b: Array, bias: Array | None = None, out: Array | None = None) -> Array:
    result: Array = np.matmul(a, b, out=out)
    if bias is not None:
        result += bias
    return result


def _panel_width(depth: int, columns: int, dtype: DType) -> int:
    registers = 8 if depth * 8 * vector_bytes() <= _PANEL_BYTES else 4
    lanes = vector_bytes() // dtype.itemsize
    while registers > 2 and columns <= registers // 2 * lanes:
        registers //= 2
    return registers * lanes


def _method(product: Product, entries: float, depth: int) -> str:
    """How to multiply by a dense `b`. Copying it into panels pays only if its rows are used several times."""
    m, n = product.a.rows, product.b.columns
    if n <= 2:
        return "columns"
    panel_bytes = depth * _panel_width(depth, n, product.dtype) * product.dtype.itemsize
    if not product.b.is_flipped and not product.is_out_flipped:
        is_cached = depth * n * product.dtype.itemsize <= _PANEL_BYTES
        return "panels" if entries > 6 * depth and panel_bytes <= 2 * _PANEL_BYTES and not is_cached else "rows"
    is_worth_copying = entries + 4 * m > depth / 3 and (panel_bytes <= _LARGEST_PANEL_BYTES or entries > depth)
    return "panels" if is_worth_copying else "columns"


def _is_worth_picking(product: Product, entries: float) -> bool:
    """Whether `b` needs converting, and most of its rows would be converted for nothing."""
    b = product.b
    return not is_ready(b.stored, product.dtype) and b.stored.ndim == 2 and 2 * entries < b.rows


def _pick_used_rows(a: Csr, b: Matrix, dtype: DType) -> tuple[Csr, Array]:
    assert isinstance(b.stored, np.ndarray)
    used, indices = np.unique(a.indices, return_inverse=True)
    picked = (b.stored.T if b.is_flipped else b.stored)[used]
    copy_into(converted := np.empty(picked.shape, dtype), picked)
    return Csr(a.indptr, indices.astype(index_type(len(used))), a.data, a.rows, len(used)), converted


def _run_csr_dense(product: Product) -> None:
    dtype, a = product.dtype, product.a.csr(product.dtype)
    if _is_worth_picking(product, len(a.data)):
        a, array = _pick_used_rows(a, product.b, dtype)
        product = product._replace(b=Matrix.of(array))
    method, n = _method(product, len(a.data), a.columns), product.b.columns
    b, bias, out = strided(product.b.dense(dtype)), product.kernel_bias(), strided(product.make_out())
    step = {"rows": 512, "columns": 1, "panels": _panel_width(a.columns, n, dtype)}[method]
    operands, strips = kernels.Operands(a, b, bias, out, n, step), -(-n // step)
    seconds = n * (len(a.data) + 4 * a.rows) * _SECONDS[method]
    if method != "panels":
        run_kernel(
            kernels.product_by_rows if method == "rows" else kernels.product_by_columns,
            (operands,),
            strips * a.rows,
            seconds,
        )
        return
    threads = kernel_threads(seconds + 0.4e-9 * n * a.columns)
    bands = min(max(threads if strips < 3 * threads else 1, int(seconds / strips / _LONGEST_BAND_SECONDS)), a.rows)
    arguments = (operands, per_thread(a.columns * step, dtype, threads), bands)
    run_kernel(kernels.product_by_panels, arguments, strips * bands, seconds + 0.4e-9 * n * a.columns, threads)


def _csr_dense_route(product: Product, outer_bytes: float) -> Route:
    a, b, dtype = product.a, product.b, product.dtype
    scale = dtype.itemsize / 4

    def work(density: float) -> Work:
        entries = density * a.size
        method, columns = _method(product, entries, a.columns), b.columns * scale
        own = {"calls": 1.0, "flipped_cells" if product.is_out_flipped else "result_cells": a.rows * columns}
        if method == "panels":
            width = _panel_width(a.columns, b.columns, dtype)
            panels = -(-b.columns // width)
            own |= {"flipped_packed" if b.is_flipped else "packed": a.columns * columns, "panel_rows": a.rows * panels}
            own |= {"panel_products": entries * panels * width * scale, "panel_entries": entries * panels}
        elif method == "rows":
            own |= {
                "row_products": entries * columns,
                "row_entries": entries,
                "row_cells": min(entries, a.columns) * columns,
            }
        else:
            own |= {"gathered": entries * b.columns, "gathered_rows": a.rows * b.columns}
            own |= {"gathered_lines": min(entries, a.columns / 16) * b.columns}
        return add_work(
            own, a.csr_work(entries, dtype), {} if _is_worth_picking(product, entries) else b.dense_work(dtype)
        )

    def nbytes(density: float) -> float:
        entries = density * a.size
        copy = 2 * entries * b.columns * 8 if _is_worth_picking(product, entries) else b.dense_bytes(dtype)
        if _method(product, entries, a.columns) == "panels":
            copy += a.columns * _panel_width(a.columns, b.columns, dtype) * dtype.itemsize * get_num_threads()
        return outer_bytes + a.csr_bytes(entries, dtype) + copy

    return Route("sparse", "product/sparse", lambda: _run_csr_dense(product), work, nbytes, a.density)


def _csr_csr_route(product: Product, outer_bytes: float) -> Route:
    a, b, dtype = product.a, product.b, product.dtype
    products, cells = a.entries * b.entries / max(b.rows, 1), a.rows * b.columns

    def run() -> None:
        left, right, bias, out = a.csr(dtype), b.csr(dtype), product.kernel_bias(), strided(product.make_out())
        seconds = 1e-9 * (products + 5 * a.entries + cells)
        run_kernel(kernels.product_of_csrs, (left, right, bias, out), left.rows, seconds)

    def work(_: float) -> Work:
        own = {"calls": 1.0, "entries": a.entries}
        own |= (
            {"flipped_products": products, "flipped_cells": cells}
            if product.is_out_flipped
            else {"products": products, "result_cells": cells}
        )
        return add_work(own, a.csr_work(a.entries, dtype), b.csr_work(b.entries, dtype))

    nbytes = outer_bytes + a.csr_bytes(a.entries, dtype) + b.csr_bytes(b.entries, dtype)
    return Route("sparse", "product/both_sparse", run, work, lambda _: nbytes, a.density)


def product_routes(product: Product, outer_bytes: float, search_b: bool = False) -> list[Route]:
    """Zeros are looked for in a dense `a`, and in a dense `b` too if `search_b`."""
    a, b, dtype = product.a, product.b, product.dtype
    blas = Route(
        "dense",
        "product/dense",
        lambda: run_blas(a.dense(dtype), b.dense(dtype), product.bias, product.make_out()),
        lambda _: add_work(blas_work(a.rows, a.columns, b.columns, dtype), a.dense_work(dtype), b.dense_work(dtype)),
        lambda _: outer_bytes + a.dense_bytes(dtype) + b.dense_bytes(dtype),
    )
    if isinstance(a.stored, Sparse) and isinstance(b.stored, Sparse):
        return [blas, _csr_csr_route(product.T, outer_bytes), _csr_csr_route(product, outer_bytes)]
    sides = [product.T] if b.is_sparse else [product.T, product] if search_b and not a.is_sparse else [product]
    return [blas, *[_csr_dense_route(side, outer_bytes) for side in sides]]
