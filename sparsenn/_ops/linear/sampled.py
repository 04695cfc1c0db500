"""The routes of `left @ right.T` at the entries of a pattern: the gradient of a sparse weight."""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparsenn_kernels import linear as kernels
from sparsenn_kernels.csr import Csr, gather

from ..._costs import Work
from ..._dispatch import Route
from ..._runtime.threads import kernel_threads, per_thread, run_kernel
from ..._storage.convert import csr_bytes
from ..._storage.operands import DType
from .matrix import Matrix, add_work, strided
from .product import blas_work, run_blas

_BLOCK_CELLS = 1 << 22  # of the full product, held at a time


def _run_dense(left: Matrix, right: Matrix, out: Csr, dtype: DType) -> None:
    a, b, step = left.dense(dtype), right.T.dense(dtype), max(_BLOCK_CELLS // out.columns, 1)
    for first in range(0, out.rows, step):
        block = np.ascontiguousarray(run_blas(a[first : first + step], b))
        gather(block, out, first * out.columns, first * out.columns + block.size)


def _run_sparse(left: Matrix, right: Matrix, out: Csr, dtype: DType, seconds: float) -> None:
    depth, threads = left.columns, kernel_threads(seconds)
    arguments: tuple[Any, ...]
    if left.is_sparse and right.is_sparse:
        zeros = per_thread(depth, dtype, threads)
        zeros.data.fill(0)
        kernel, arguments = kernels.sample_csr_csr, (left.csr(dtype), right.csr(dtype), zeros)
    elif left.is_sparse:
        kernel, arguments = kernels.sample_csr_dense, (left.csr(dtype), strided(right.dense(dtype)))
    elif right.is_sparse:
        kernel, arguments = kernels.sample_dense_csr, (strided(left.dense(dtype)), right.csr(dtype))
    else:
        kernel, arguments = (
            kernels.sample_dense_dense,
            (left.contiguous_rows(dtype), right.contiguous_rows(dtype), depth),
        )
    run_kernel(kernel, (*arguments, out), out.rows, seconds, threads)


def sampled_routes(
    left: Matrix, right: Matrix, make_out: Callable[[], Csr], entries: int, dtype: DType, outer_bytes: float
) -> list[Route]:
    depth, sides = left.columns, (left, right)
    listed = right if right.is_sparse else left if left.is_sparse else None  # whose entries each dot follows
    products = entries * (depth if listed is None else listed.entries / max(listed.rows, 1))
    seconds = 5e-9 * entries + products * (0.08e-9 if listed is None else 1e-9)
    outer_bytes += csr_bytes(left.rows, entries, dtype)

    def dense_work(_: float) -> Work:
        return add_work(
            blas_work(left.rows, depth, right.rows, dtype),
            {"gathered": entries},
            *[side.dense_work(dtype) for side in sides],
        )

    def sparse_work(_: float) -> Work:
        if listed is None:
            scale = dtype.itemsize / 4
            return {
                "calls": 1.0,
                "entries": entries,
                "products": products * scale,
                "flipped": (left.size + right.size) * scale,
            }
        own = {"calls": 1.0, "listed_entries": entries, "gathered": products}
        return add_work(own, *[side.csr_work(side.entries, dtype) for side in sides if side.is_sparse])

    def sparse_bytes(_: float) -> float:
        copies = [side.csr_bytes(side.entries, dtype) if side.is_sparse else side.dense_bytes(dtype) for side in sides]
        return outer_bytes + sum(copies) + ((left.size + right.size) * dtype.itemsize if listed is None else 0)

    block_bytes = min(left.rows * right.rows, max(_BLOCK_CELLS, right.rows)) * dtype.itemsize
    return [
        Route(
            "dense",
            "sampled/dense",
            lambda: _run_dense(left, right, make_out(), dtype),
            dense_work,
            lambda _: outer_bytes + block_bytes + left.dense_bytes(dtype) + right.dense_bytes(dtype),
        ),
        Route(
            "sparse",
            "sampled/sparse",
            lambda: _run_sparse(left, right, make_out(), dtype, seconds),
            sparse_work,
            sparse_bytes,
            entries / max(left.rows * right.rows, 1),
        ),
    ]
