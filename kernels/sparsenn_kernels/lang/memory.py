"""Loads, stores and stack memory. `registers` arguments are constants, and powers of two."""

from typing import Any

import numpy as np
from llvmlite import ir

from .numba_types import ADDRESS, llvm_type, pack_pointer
from .staging import primitive
from .target import vector_bytes
from .values import I32, I64, INT64, Pointer, Vector, as_vector, call_intrinsic, emit
from .vector import first_lanes, lane_count, minimum

CACHE_LINE = 64


@primitive
def lanes_of(source: Pointer, registers: int = 1) -> int:
    return registers * vector_bytes() // source.dtype.itemsize


@primitive
def splat(like: Pointer, value: Any, registers: int = 1) -> Vector:
    """A vector of `like`'s element type with `value` in every lane."""
    return as_vector(value, like.dtype, lanes_of(like, registers))


@primitive
def load_like(like: Vector, source: Pointer) -> Vector:
    """Loads as many elements as `like` has lanes."""
    return Vector(emit.builder.load(source.access(like.lanes), align=1), source.dtype, like.lanes)


@primitive
def load(source: Pointer, registers: int = 1) -> Vector:
    return load_like(splat(source, 0, registers), source)


@primitive
def store(target: Pointer, value: Vector) -> None:
    emit.builder.store(as_vector(value, target.dtype, None).ir, target.access(value.lanes), align=1)


@primitive
def stream(target: Pointer, value: Vector) -> None:
    """Stores past the cache, so the line isn't read first. `target` is aligned to `value`, or to a cache line."""
    alignment = min(lane_count(value) * target.dtype.itemsize, CACHE_LINE)
    written = emit.builder.store(as_vector(value, target.dtype, None).ir, target.access(value.lanes), align=alignment)
    written.set_metadata("nontemporal", emit.builder.module.add_metadata([I32(1)]))


@primitive
def finish_streams() -> None:
    """Streamed stores are not ordered with others, so another thread might not see them without this."""
    emit.builder.fence("seq_cst")


def _masked_access(pointer: Pointer, like: Vector, count: Any) -> tuple[Any, Any]:
    count = minimum(as_vector(count, INT64, None), like.lanes)
    return pointer.access(like.lanes, count), first_lanes(like, count).ir


@primitive
def load_first(source: Pointer, count: int, rest: Any = 0, registers: int = 1) -> Vector:
    """Loads at most `count` elements, touching no others. The remaining lanes hold `rest`."""
    fill = splat(source, rest, registers)
    address, mask = _masked_access(source, fill, count)
    name = f"llvm.masked.load.{fill.suffix}.p0"
    return fill.holding(call_intrinsic(name, fill.ir.type, [address, I32(1), mask, fill.ir]))


@primitive
def store_first(target: Pointer, value: Vector, count: int) -> None:
    """Stores at most `count` lanes. Several times slower than `store` on some CPUs: keep it to tails."""
    value = as_vector(value, target.dtype, None)
    address, mask = _masked_access(target, value, count)
    call_intrinsic(f"llvm.masked.store.{value.suffix}.p0", ir.VoidType(), [value.ir, address, I32(1), mask])


@primitive
def load_strided(like: Vector, source: Pointer, stride: int, count: int) -> Vector:
    """Loads elements `stride` apart. Lanes past `count` repeat the last one."""
    value = llvm_type(source.dtype, like.lanes)(ir.Undefined)
    for lane in range(lane_count(like)):
        element = source[minimum(lane, as_vector(count, INT64, None) - 1) * stride]
        value = emit.builder.insert_element(value, element.ir, I32(lane))
    return Vector(value, source.dtype, like.lanes)


@primitive
def prefetch(source: Pointer) -> None:
    """Asks for a cache line. Any address is safe."""
    call_intrinsic("llvm.prefetch.p0", ir.VoidType(), [source.address, I32(0), I32(3), I32(1)])


@primitive
def address_of(source: Pointer) -> Any:
    return Vector(emit.builder.ptrtoint(source.address, I64), INT64, None)


@primitive
def words_at(address: int) -> Pointer:
    """The int64s at a raw address, whose bounds are unknown."""
    fields = [emit.builder.inttoptr(as_vector(word, INT64, None).ir, ADDRESS) for word in (address, 0, -1)]
    return Pointer(pack_pointer(emit.builder, *fields), INT64)


@primitive
def to_alignment(source: Pointer) -> int:
    """How many elements lie between `source` and the next cache line."""
    elements: Any = (-address_of(source) & (CACHE_LINE - 1)) >> (source.dtype.itemsize.bit_length() - 1)
    return elements  # type: ignore[no-any-return]


@primitive
def aligned(source: Pointer) -> Pointer:
    """The next cache line. A workspace is allocated with one line to spare."""
    return source + to_alignment(source)


def _on_stack(dtype: np.dtype[Any], count: int) -> Pointer:
    with emit.builder.goto_entry_block():
        block = emit.builder.alloca(ir.ArrayType(llvm_type(dtype), count))
    block.align = CACHE_LINE
    return Pointer.to_block(emit.builder.bitcast(block, ADDRESS), dtype, count)


@primitive
def scratch(like: Pointer, count: int) -> Pointer:
    """Uninitialised stack memory for a constant number of elements. Threads have small stacks."""
    return _on_stack(like.dtype, count)


@primitive
def int_scratch(count: int) -> Pointer:
    return _on_stack(INT64, count)


@primitive
def byte_scratch(count: int) -> Pointer:
    return _on_stack(np.dtype(np.uint8), count)


@primitive
def cast(like: Pointer, value: Any) -> Any:
    """`value` in `like`'s element type. Numba alone would widen float32 beside a Python float."""
    return as_vector(value, like.dtype, None)


@primitive
def lowest(like: Pointer) -> Any:
    return cast(like, -np.inf if like.dtype.kind == "f" else np.iinfo(like.dtype).min)


@primitive
def highest(like: Pointer) -> Any:
    """The largest finite value of `like`'s element type."""
    return cast(like, np.finfo(like.dtype).max if like.dtype.kind == "f" else np.iinfo(like.dtype).max)


@primitive
def smallest_normal(like: Pointer) -> Any:
    return cast(like, np.finfo(like.dtype).smallest_normal)
