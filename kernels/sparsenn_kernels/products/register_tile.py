"""The register tile: the mr x nr sums that a microkernel keeps in vector registers."""

from typing import Annotated, Any

import numpy as np
from llvmlite import ir

from ..lang.memory import lanes_of, load, splat, store
from ..lang.staging import primitive
from ..lang.values import Pointer, Vector, as_vector, emit
from ..lang.vector import lane_count, multiply_add, shuffle
from ..targets import tuning

SPARE_ROWS = 8  # a register tile may run this far past the last row

# Pointers, as the signature of a routine spells them.
Floats = Annotated[Any, "element"]
Integers = Annotated[Any, np.int64]

RowSums = tuple[Vector, ...]  # one row of a register tile, a register each
RegisterTile = tuple[RowSums, ...]


@primitive
def in_register(pointer: Pointer) -> Pointer:
    """Hide how an address was made. LLVM would fold its index into each load, which costs Intel an extra micro-op."""
    same = ir.FunctionType(pointer.address.type, [pointer.address.type])
    return pointer.moved_to(emit.builder.asm(same, "", "=r,0", [pointer.address], False))


@primitive
def zero_row(like: Pointer, registers: int) -> RowSums:
    return (splat(like, 0),) * registers


@primitive
def zero_tile(like: Pointer, rows: int, registers: int) -> RegisterTile:
    return (zero_row(like, registers),) * rows


@primitive
def row_pointers(tile: RegisterTile, values: Pointer, starts: Pointer) -> tuple[Pointer, ...]:
    """Return `values + starts[row]` for each row of the tile."""
    return tuple(in_register(values + starts[row]) for row in range(len(tile)))


def load_row(like: RowSums, weights: Pointer) -> list[Vector]:
    """Load as many registers of weights as a row has sums."""
    return [load(weights + index * lanes_of(weights)) for index in range(len(like))]


def _as_int16s(cells: Vector) -> Vector:
    lanes = 2 * lane_count(cells)
    return Vector(emit.builder.bitcast(cells.ir, ir.VectorType(ir.IntType(16), lanes)), np.dtype(np.int16), lanes)


def _every_second(values: Vector, first: int) -> Vector:
    return shuffle(values, values, range(first, lane_count(values), 2))


def plus_pairs(pair: Any, weights: Vector, total: Vector) -> Any:
    """Return `total` plus, in each int32 lane, the dot product of two pairs of int16s.

    Both spellings are portable, and give the same sums. LLVM turns the first into `pmaddwd` or `vpdpwssd` on x86,
    and the second into `smlal` on Arm.
    """
    left = _as_int16s(as_vector(pair, weights.dtype, weights.lanes))
    right = _as_int16s(weights)
    if tuning().adds_pairs:
        products = as_vector(left, total.dtype, None) * right
        return total + (_every_second(products, 0) + _every_second(products, 1))
    for half in (0, 1):
        total = total + as_vector(_every_second(left, half), total.dtype, None) * _every_second(right, half)
    return total


def plus_scaled_row(sums: RowSums, value: Any, weights: list[Vector]) -> RowSums:
    """Return `sums + value * weights`. Integers are pairs of int16s, as `products.int16` describes."""
    plus_product = multiply_add if sums[0].dtype.kind == "f" else plus_pairs
    return tuple(plus_product(value, weight, total) for weight, total in zip(weights, sums, strict=True))


@primitive
def plus_outer_product(tile: RegisterTile, rows: tuple[Pointer, ...], at: int, weights: Pointer) -> RegisterTile:
    """Return the tile after one step along the depth: each row's input `at`, times one row of weights."""
    loaded = load_row(tile[0], weights)
    return tuple(plus_scaled_row(sums, row[at], loaded) for sums, row in zip(tile, rows, strict=True))


def _write_tile(target: Pointer, pitch: int, tile: RegisterTile, *, accumulate: bool) -> None:
    for sums in tile:
        for index, total in enumerate(sums):
            at = target + index * lanes_of(target)
            store(at, load(at) + total if accumulate else total)
        target = in_register(target + pitch)


@primitive
def store_tile(target: Pointer, pitch: int, tile: RegisterTile) -> None:
    """Write the tile to rows that lie `pitch` apart."""
    _write_tile(target, pitch, tile, accumulate=False)


@primitive
def accumulate_tile(target: Pointer, pitch: int, tile: RegisterTile) -> None:
    """Add the tile to rows that lie `pitch` apart."""
    _write_tile(target, pitch, tile, accumulate=True)
