"""Evaluates any elementwise formula, with broadcasting, in one pass over memory.

The formula is interpreted, a block at a time: each operand's block is loaded as float32 into a slot of a workspace
that stays in the first-level cache, each instruction applies one function to whole slots, and the last slot is
stored. So a new formula compiles nothing. Each function, and each stored type, is a routine that is compiled once.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, NamedTuple

import numpy as np

from ..activations import FORMULAS
from ..lang import math as elementary
from ..lang.floats import BFLOAT16_BITS, FLOAT16_BITS, load_first_like, narrowed, widened
from ..lang.jit import inlined
from ..lang.memory import lanes_of, load, load_like, splat, store, store_first
from ..lang.staging import primitive
from ..lang.values import Pointer, as_vector
from ..lang.vector import minimum, multiply_add, quotient, select
from ..routines import Routine, call, routine
from ..runs import fill
from ..runtime.launch import range_kernel

BLOCK = 512  # elements
SLOT = BLOCK + 64  # whole vectors are written, so a slot has room past its block
MAX_OPERANDS = 6
INSTRUCTION_WORDS = 5  # a routine's address, the result's slot, and three operands' slots

_FLOAT32 = np.dtype(np.float32)
_Slot = Annotated[Any, np.float32]
_Stored = Annotated[Any, "stored"]


def _truth(condition: Any) -> Any:
    """A truth value is held as 0.0 or 1.0."""
    return as_vector(condition, _FLOAT32, None)


def _greater_or_nan(a: Any, b: Any) -> Any:
    return select((a > b) | (a != a), a, b)


def _less_or_nan(a: Any, b: Any) -> Any:
    return select((a < b) | (a != a), a, b)


def _log1p(a: Any) -> Any:
    """Corrects the logarithm of the rounded sum by the error of that rounding."""
    total = a + 1
    correction = select((total > 0) & (total < math.inf), (a - (total - 1)) / total, 0)
    return elementary.log(total) + correction


def _rounded_to(bits: np.dtype[Any]) -> Callable[[Any], Any]:
    return lambda a: widened(narrowed(Pointer(None, bits), a))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **FORMULAS,
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - b,
    "multiply": lambda a, b: a * b,
    "divide": lambda a, b: a / b,
    "multiply_add": lambda a, b, c: multiply_add(a, b, c),
    "maximum": _greater_or_nan,
    "minimum": _less_or_nan,
    "negative": lambda a: -a,
    "abs": lambda a: abs(a),
    "sqrt": lambda a: elementary.sqrt(a),
    "rsqrt": lambda a: 1 / elementary.sqrt(a),
    "exp": lambda a: elementary.exp(a),
    "log": lambda a: elementary.log(a),
    "log1p": _log1p,
    "tanh": lambda a: elementary.tanh(a),
    "erf": lambda a: elementary.erf(a),
    "equal": lambda a, b: _truth(a == b),
    "not_equal": lambda a, b: _truth(a != b),
    "less": lambda a, b: _truth(a < b),
    "less_equal": lambda a, b: _truth(a <= b),
    "where": lambda a, b, c: select(a != 0, b, c),
    "round_to_float16": _rounded_to(FLOAT16_BITS),
    "round_to_bfloat16": _rounded_to(BFLOAT16_BITS),
}


@cache
def function_routine(name: str) -> Routine:
    """Return the routine that applies one of `FUNCTIONS` to whole slots."""

    @primitive
    def apply(a: Any, b: Any, c: Any) -> Any:
        function = FUNCTIONS[name]
        return function(*(a, b, c)[: function.__code__.co_argcount])

    def apply_to_slots(result: _Slot, a: _Slot, b: _Slot, c: _Slot, count: int) -> None:
        for at in range(0, count, lanes_of(result, 2)):
            store(result + at, apply(load(a + at, 2), load(b + at, 2), load(c + at, 2)))

    return routine(apply_to_slots)


class Patch(NamedTuple):
    """The part of an array that makes one block. In a slot, its rows follow each other without gaps."""

    rows: int
    columns: int
    row_stride: int  # in elements
    column_stride: int


@primitive
def _to_float32(stored: Any) -> Any:
    return as_vector(widened(stored), _FLOAT32, None)


@primitive
def _from_float32(target: Pointer, value: Any) -> Any:
    if target.dtype == np.uint8:
        return as_vector(value != 0, target.dtype, None)
    return narrowed(target, value)


@routine
def load_block(slot: _Slot, source: _Stored, patch: Patch) -> None:
    """Converts a patch of any type and strides to float32."""
    lanes = lanes_of(slot)
    like = splat(slot, 0)
    whole = patch.columns & -lanes
    for row in range(patch.rows):
        to = slot + row * patch.columns
        start = source + row * patch.row_stride
        if patch.column_stride == 1:
            for at in range(0, whole, lanes):
                store(to + at, _to_float32(load_like(like, start + at)))
            if whole < patch.columns:
                store(to + whole, _to_float32(load_first_like(like, start + whole, patch.columns - whole)))
        elif patch.column_stride == 0:
            repeated = splat(slot, _to_float32(start[0]))
            for at in range(0, patch.columns, lanes):
                store(to + at, repeated)
        else:
            for at in range(patch.columns):
                to[at] = _to_float32(start[at * patch.column_stride])


@routine
def store_block(slot: _Slot, target: _Stored, patch: Patch) -> None:
    """Converts a slot to a patch of floats or truth values."""
    lanes = lanes_of(slot)
    whole = patch.columns & -lanes
    for row in range(patch.rows):
        values = slot + row * patch.columns
        start = target + row * patch.row_stride
        if patch.column_stride == 1:
            for at in range(0, whole, lanes):
                store(start + at, _from_float32(target, load(values + at)))
            if whole < patch.columns:
                store_first(start + whole, _from_float32(target, load(values + whole)), patch.columns - whole)
        else:
            for at in range(patch.columns):
                start[at * patch.column_stride] = _from_float32(target, values[at])


class Space(NamedTuple):
    """The index space of the result and the operands. Axis 0 is the columns, and axis 1 the rows."""

    sizes: Any  # for each axis
    axes: int
    block_rows: int
    block_columns: int


class Arrays(NamedTuple):
    """The result, and then the operands."""

    starts: Any  # a tuple of 1 + MAX_OPERANDS byte pointers
    records: Any  # for each: its routine's address, its item size, and its stride along each axis
    number: int


class Code(NamedTuple):
    """The first slots hold the operands, and the next the constants."""

    constants: Any
    constant_count: int
    instructions: Any
    instruction_count: int
    result_slot: int


@inlined
def _move_block(slot: Pointer, arrays: Arrays, array: int, space: Space, block: int) -> int:
    """Loads or stores one array's patch of a block, and returns the number of its elements."""
    record = arrays.records + array * (2 + space.axes)
    strides = record + 2
    across = quotient(space.sizes[0] + space.block_columns - 1, space.block_columns)
    down = quotient(space.sizes[1] + space.block_rows - 1, space.block_rows)
    band = quotient(block, across)
    outer = quotient(band, down)
    column = (block - band * across) * space.block_columns
    row = (band - outer * down) * space.block_rows
    offset = column * strides[0] + row * strides[1]
    for axis in range(2, space.axes):
        rest = quotient(outer, space.sizes[axis])
        offset += (outer - rest * space.sizes[axis]) * strides[axis]
        outer = rest

    rows = minimum(space.sizes[1] - row, space.block_rows)
    columns = minimum(space.sizes[0] - column, space.block_columns)
    call(record[0], slot, arrays.starts[array] + offset * record[1], Patch(rows, columns, strides[1], strides[0]))
    count: int = rows * columns
    return count


@range_kernel
def evaluate_formula(arrays: Arrays, space: Space, code: Code, slots: Any, first: int, last: int) -> None:
    """The range is of blocks."""
    operands = arrays.number - 1
    for constant in range(code.constant_count):
        fill(slots + (operands + constant) * SLOT, SLOT, code.constants[constant])
    for block in range(first, last):
        count = BLOCK
        for operand in range(operands):
            count = _move_block(slots + operand * SLOT, arrays, 1 + operand, space, block)
        for number in range(code.instruction_count):
            words = code.instructions + number * INSTRUCTION_WORDS
            result = slots + words[1] * SLOT
            call(words[0], result, slots + words[2] * SLOT, slots + words[3] * SLOT, slots + words[4] * SLOT, count)
        _move_block(slots + code.result_slot * SLOT, arrays, 0, space, block)
