"""Sequentially consistent operations on shared int64 cells, and calls through raw addresses."""

from typing import Any

from llvmlite import ir

from .staging import primitive
from .values import I32, I64, INT64, Pointer, Vector, as_vector, emit


def _word(value: Any) -> Any:
    return as_vector(value, INT64, None).ir


@primitive
def atomic_read(cell: Pointer) -> Any:
    return Vector(emit.builder.load_atomic(cell.access(None), "seq_cst", 8), INT64, None)


@primitive
def atomic_add(cell: Pointer, amount: int) -> Any:
    """Returns the value before."""
    return Vector(emit.builder.atomic_rmw("add", cell.access(None), _word(amount), "seq_cst"), INT64, None)


@primitive
def atomic_swap(cell: Pointer, value: int) -> Any:
    """Returns the value before."""
    return Vector(emit.builder.atomic_rmw("xchg", cell.access(None), _word(value), "seq_cst"), INT64, None)


@primitive
def atomic_replace(cell: Pointer, expected: int, value: int) -> Any:
    """Sets the cell only if it holds `expected`, and tells whether it did."""
    outcome = emit.builder.cmpxchg(cell.access(None), _word(expected), _word(value), "seq_cst")
    return Vector(emit.builder.extract_value(outcome, 0), INT64, None) == expected


@primitive
def call_address(address: int, *arguments: int) -> Any:
    """Calls a C function that takes int64s and returns an int."""
    function = emit.builder.inttoptr(_word(address), ir.FunctionType(I32, [I64] * len(arguments)).as_pointer())
    return Vector(emit.builder.sext(emit.builder.call(function, list(map(_word, arguments))), I64), INT64, None)
