"""Conversions between storages. SciPy's dense-to-CSR takes far longer than the ops, so these are our own."""

import math

import numpy as np

from sparsenn_kernels import compression
from sparsenn_kernels import csr as kernels
from sparsenn_kernels.csr import Csr
from sparsenn_kernels.drivers.elementwise import drop_zeros

from .._runtime.memory import get_memory_limit, require_memory
from .._runtime.threads import for_ranges, run_kernel
from .assembly import Assembly, Part, filter_entries, for_stretches
from .copying import SECONDS_PER_BYTE as SECONDS_PER_BYTE
from .copying import copier_for
from .copying import copy_into as copy_into
from .halves import for_kernel, is_half
from .operands import DType, is_ready
from .sampling import count_nonzeros, elements_at
from .sparse import Array, Operand, Sparse, empty_csr, index_type, positions_of, refold, require_csr_memory, with_values
from .sparse import csr_bytes as csr_bytes
from .sparse import transposed as transposed

BLOCK_BYTES = 1 << 20  # of a dense array, converted at a time
SECONDS_PER_ENTRY = 1.2e-9


def _copy_positions(x: Array, start: int, stop: int, block: Array) -> None:
    """block = x.ravel()[start:stop], in a few strided copies and with no copy of the rest."""
    if x.ndim <= 1 or x.flags.c_contiguous:
        copy_into(block, x.reshape(-1)[start:stop] if x.ndim != 1 else x[start:stop])
        return
    inner = x.size // len(x)
    first, last = -(-start // inner), stop // inner  # the whole slices
    if first > last:
        _copy_positions(x[last], start - last * inner, stop - last * inner, block)
        return
    head, tail = first * inner - start, last * inner - start
    if head:
        _copy_positions(x[first - 1], inner - head, inner, block[:head])
    copy_into(block[head:tail].reshape(last - first, *x.shape[1:]), x[first:last])
    if tail < len(block):
        _copy_positions(x[last], 0, len(block) - tail, block[tail:])


def read_positions(x: Array | Csr, start: int, stop: int, block: Array, background: float = 0.0) -> Array:
    """Fills `block` with row-major positions [start, stop), in its own type."""
    if isinstance(x, Csr):
        kernels.expand(x, background, block, start, stop)
    else:
        _copy_positions(x, start, stop, block)
    return block


def typed(csr: Csr, dtype: DType) -> Csr:
    return csr if csr.data.dtype == dtype else with_values(csr, csr.data.astype(dtype))


def expand_into(out: Array, x: Array | Csr) -> Array:
    """Fills a contiguous array with the same row-major positions of `x`."""
    flat = out.reshape(-1)
    if isinstance(x, Csr):
        if is_half(out.dtype):  # the kernel only moves the values, so it can take them as bits
            copy_into(halves := np.empty(len(x.data), out.dtype), x.data)
            flat, x = for_kernel(flat), with_values(x, for_kernel(halves))
    elif (copy := copier_for(out, x)) is not None:
        copy(out, x)
        return out
    seconds = out.nbytes * SECONDS_PER_BYTE + (
        len(x.data) * SECONDS_PER_ENTRY if isinstance(x, Csr) else x.size * 3e-10
    )
    # Filling a block and then scattering into it must find it still in cache.
    for_ranges(
        lambda start, stop: read_positions(x, start, stop, flat[start:stop]),
        out.size,
        seconds,
        4 * BLOCK_BYTES // out.itemsize,
    )
    return out


def to_dense(x: Operand, dtype: DType) -> Array:
    """A contiguous array, which may be `x` itself."""
    if isinstance(x, Sparse):
        return expand_into(np.empty(x.shape, dtype), typed(x.csr, dtype))
    return x if is_ready(x, dtype) else expand_into(np.empty(x.shape, dtype), x)


def dense_or_full(x: Operand | None, size: int, default: float, dtype: DType) -> Array:
    """An optional operand, such as a weight, as a contiguous array."""
    return np.full(size, default, dtype) if x is None else to_dense(x, dtype)


def dense_copy_bytes(x: Operand | None, dtype: DType) -> int:
    return 0 if x is None or is_ready(x, dtype) else x.size * dtype.itemsize


def compress_part(assembly: Assembly, block: Array, start: int, stop: int) -> Part:
    room = assembly.room(stop - start)
    return assembly.part_at(room, kernels.compress(block, room, start, stop), start, stop)


def _compress_contiguous(x: Array, rows: int, columns: int) -> Csr:
    chunks, reading = -(-x.size // compression.CHUNK), x.nbytes * SECONDS_PER_BYTE
    words, starts = np.empty(-(-x.size // 64), np.int64), np.zeros(chunks + 1, np.int64)
    run_kernel(compression.mark_nonzeros, (x, x.size, words, starts), chunks, reading)
    entries = int(starts.cumsum(out=starts)[-1])
    require_csr_memory(f"a sparse copy of an array of shape {x.shape}", rows, entries, x.dtype)
    indices, data = np.empty(entries, index_type(columns)), np.empty(entries, x.dtype)
    csr = Csr(np.zeros(rows + 1, np.int64), indices, data, rows, columns)
    run_kernel(compression.store_marked, (x, words, starts, csr), chunks, reading / 4 + entries * SECONDS_PER_ENTRY)
    return csr


def _compress(x: Array, dtype: DType, rows: int, columns: int) -> Csr:
    if x.size == 0:
        return empty_csr(rows, columns, dtype)
    if is_ready(x, dtype):
        return _compress_contiguous(x, rows, columns)
    assembly, entries = Assembly(rows, columns, dtype), 0

    def make_part(start: int, stop: int) -> Part:
        nonlocal entries
        block = read_positions(x, start, stop, np.empty(stop - start, dtype))
        part = compress_part(assembly, block, start, stop)
        entries += len(part.data)  # the density was a sample, or not measured at all
        if 2 * csr_bytes(rows, entries, dtype) > get_memory_limit():
            require_memory(
                f"a sparse copy of an array of shape {x.shape}", 2 * csr_bytes(rows, count_nonzeros(x), dtype)
            )
        return part

    return assembly.join(
        for_ranges(make_part, x.size, 2 * x.size * dtype.itemsize * SECONDS_PER_BYTE, BLOCK_BYTES // dtype.itemsize)
    )


def to_csr(x: Operand, dtype: DType, layout: tuple[int, int] | None = None) -> Csr:
    """`x` as a matrix of `layout` (rows, columns). It may share the arrays of a sparse `x`."""
    if isinstance(x, Sparse):
        return typed(x.csr if layout is None else refold(x.csr, *layout), dtype)
    return _compress(x, dtype, *(layout or (math.prod(x.shape[:-1]), x.shape[-1] if x.ndim else 1)))


def has_zeros(values: Array) -> bool:
    return bool((values == 0).any())  # several times faster than counting floats


def without_zeros(csr: Csr) -> Csr:
    if not has_zeros(csr.data):
        return csr
    seconds = len(csr.data) * SECONDS_PER_ENTRY
    return filter_entries(csr, lambda out, stretch: drop_zeros(csr, out, (csr.data,), stretch), seconds)


def values_at(pattern: Csr, x: Operand, dtype: DType) -> Array:
    """What `x` holds at each entry of `pattern`. It may be the `data` of a sparse `x`."""
    out, entries = with_values(pattern, np.empty(len(pattern.data), dtype)), len(pattern.data)
    if isinstance(x, Sparse):
        source = to_csr(x, dtype, (pattern.rows, pattern.columns))
        if np.array_equal(source.indptr, pattern.indptr) and np.array_equal(source.indices, pattern.indices):
            out = source
        else:
            seconds = 3 * (entries + x.entries) * SECONDS_PER_ENTRY
            for_stretches(lambda stretch: kernels.align(source, out, stretch), pattern, seconds)
    elif is_ready(x, dtype):
        flat = x.reshape(-1)
        for_ranges(
            lambda start, stop: kernels.gather(flat[start:stop], out, start, stop),
            x.size,
            3 * entries * SECONDS_PER_ENTRY,
        )
    else:
        copy_into(out.data, elements_at(x, positions_of(pattern)))
    values: Array = out.data
    return values
