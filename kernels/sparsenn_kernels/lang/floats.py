"""Loads and stores that compute on half-precision arrays in float32, and on other floats as they are.

Numba has no 16-bit floats, so such an array reaches a kernel as its bits: float16 as uint16, and bfloat16 as
int16. The pointer's type then picks the conversion, and a float32 kernel compiles none of it.
"""

from typing import Any

import numpy as np
from llvmlite import ir

from .memory import load_like, store, store_first
from .numba_types import llvm_type
from .staging import primitive
from .target import cpu, vector_bytes
from .values import I32, INT64, Pointer, Vector, as_vector, call_intrinsic, emit
from .vector import first_lanes, minimum, reinterpret, select

FLOAT16_BITS, BFLOAT16_BITS = np.dtype(np.uint16), np.dtype(np.int16)
_FLOAT32, _INT32 = np.dtype(np.float32), np.dtype(np.int32)
_SHIFT = 13  # float32's mantissa is this much longer than float16's
_REBIAS = (127 - 15) << 23  # and its exponent's bias this much greater


def _converts_float16() -> bool:
    """Elsewhere LLVM would call `__extendhfsf2`, which the process may lack."""
    triple, _, features = cpu()
    return triple.startswith(("aarch64", "arm64")) or {"+f16c", "+avx"} <= set(features.split(","))


def _half_type(lanes: int | None) -> Any:
    return ir.HalfType() if lanes is None else ir.VectorType(ir.HalfType(), lanes)


def _from_float16(bits: Vector) -> Any:
    if _converts_float16():
        half = emit.builder.bitcast(bits.ir, _half_type(bits.lanes))
        return Vector(emit.builder.fpext(half, llvm_type(_FLOAT32, bits.lanes)), _FLOAT32, bits.lanes)
    wide = as_vector(bits, _INT32, None)
    size = wide & 0x7FFF
    normal = (size << _SHIFT) + _REBIAS
    subnormal = reinterpret(as_vector(size, _FLOAT32, None) * 2.0**-24, "i")
    unsigned = select(size < 0x400, subnormal, select(size < 0x7C00, normal, normal + _REBIAS))
    return reinterpret(unsigned | ((wide & 0x8000) << 16), "f")


def _shifted_to_even(bits: Vector, shift: int) -> Any:
    """bits >> shift, rounded to the nearest, and on a tie to the even."""
    return (bits + ((bits >> shift) & 1) + ((1 << (shift - 1)) - 1)) >> shift


def _to_float16(value: Vector) -> Any:
    if _converts_float16():
        half = emit.builder.fptrunc(value.ir, _half_type(value.lanes))
        return Vector(emit.builder.bitcast(half, llvm_type(FLOAT16_BITS, value.lanes)), FLOAT16_BITS, value.lanes)
    size = abs(value)
    normal = minimum(_shifted_to_even(reinterpret(size, "i") - _REBIAS, _SHIFT), 0x7C00)
    subnormal = reinterpret(size + 0.5, "i") & 0x7FF  # beside 0.5, float32 counts in float16's smallest steps
    unsigned = select(size != size, 0x7E00, select(size < 2.0**-14, subnormal, normal))
    return as_vector(unsigned | ((reinterpret(value, "i") >> 16) & 0x8000), FLOAT16_BITS, None)


def _to_bfloat16(value: Vector) -> Any:
    rounded = select(value != value, 0x7FC0, _shifted_to_even(reinterpret(value, "u"), 16))
    return as_vector(rounded, BFLOAT16_BITS, None)


def computed_type(stored: np.dtype[Any]) -> np.dtype[Any]:
    return _FLOAT32 if stored in (FLOAT16_BITS, BFLOAT16_BITS) else stored


@primitive
def widened(stored: Any) -> Any:
    """What a plain load or `pointer[i]` gave, as the floats that it stands for."""
    if stored.dtype == FLOAT16_BITS:
        return _from_float16(stored)
    if stored.dtype == BFLOAT16_BITS:
        return reinterpret(as_vector(stored, _INT32, None) << 16, "f")
    return stored


@primitive
def narrowed(target: Pointer, value: Any) -> Any:
    """`value` as `target` holds it, rounded to the nearest. Beyond the type's range it is inf."""
    value = as_vector(value, computed_type(target.dtype), None)
    if target.dtype == FLOAT16_BITS:
        return _to_float16(value)
    return _to_bfloat16(value) if target.dtype == BFLOAT16_BITS else value


@primitive
def float_lanes(source: Pointer, registers: int = 1) -> int:
    """How many elements fill these registers once they are widened."""
    return registers * vector_bytes() // computed_type(source.dtype).itemsize


@primitive
def load_floats(source: Pointer, registers: int = 1) -> Any:
    return widened(load_like(as_vector(0, source.dtype, float_lanes(source, registers)), source))


@primitive
def load_first_like(like: Vector, source: Pointer, count: Any) -> Vector:
    """Loads at most `count` elements as they are stored, into as many lanes as `like` has. The rest hold 0."""
    zeros, count = as_vector(0, source.dtype, like.lanes), minimum(as_vector(count, INT64, None), like.lanes)
    arguments = [source.access(like.lanes, count), I32(1), first_lanes(zeros, count).ir, zeros.ir]
    return zeros.holding(call_intrinsic(f"llvm.masked.load.{zeros.suffix}.p0", zeros.ir.type, arguments))


@primitive
def load_first_floats(source: Pointer, count: int, registers: int = 1) -> Any:
    """Loads at most `count` elements, touching no others. The remaining lanes hold 0."""
    return widened(load_first_like(as_vector(0, source.dtype, float_lanes(source, registers)), source, count))


@primitive
def store_floats(target: Pointer, value: Vector) -> None:
    store(target, narrowed(target, value))


@primitive
def store_first_floats(target: Pointer, value: Vector, count: int) -> None:
    store_first(target, narrowed(target, value), count)
