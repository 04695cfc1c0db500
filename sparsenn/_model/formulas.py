"""Elementwise formulas as trees, and their translation into code for the kernel that interprets them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import numpy as np

from sparsenn_kernels.lang.floats import BFLOAT16_BITS, FLOAT16_BITS
from sparsenn_kernels.model import formula as kernels

from .._ops.products.panels import ceil_divide, evenly
from .._ops.products.workers import Workers
from .types import BFLOAT16, BOOL, FLOAT16, FLOAT32, DType
from .views import View, merged_axes

_BYTES = np.dtype(np.uint8)
_STORED_AS: dict[DType, DType] = {FLOAT16: FLOAT16_BITS, BFLOAT16: BFLOAT16_BITS, BOOL: _BYTES}
_SECONDS_PER_ELEMENT = 1.5e-10  # for each array and each instruction
_UNUSED = np.empty(0, _BYTES)


@dataclass(frozen=True)
class Operand:
    position: int

    def __repr__(self) -> str:
        return f"x{self.position}"


@dataclass(frozen=True)
class Number:
    """A constant, held as its exact spelling so that 0.0 isn't taken for -0.0."""

    spelling: str

    @classmethod
    def of(cls, value: float) -> "Number":
        return cls(repr(float(value)))

    def __repr__(self) -> str:
        return self.spelling


class Call(NamedTuple):
    function: str  # one of the kernel's `FUNCTIONS`
    arguments: tuple["Term", ...]

    def __repr__(self) -> str:
        return f"{self.function}({', '.join(map(repr, self.arguments))})"


Term: TypeAlias = Operand | Number | Call


def call(function: str, *arguments: Term) -> Call:
    return Call(function, arguments)


def subterms(term: Term) -> Iterator[Term]:
    """Yield a term's parts, each before those that hold it."""
    if isinstance(term, Call):
        for argument in term.arguments:
            yield from subterms(argument)
    yield term


def substituted(term: Term, operands: Sequence[Term]) -> Term:
    """Return the term with these in place of its operands."""
    if isinstance(term, Call):
        return Call(term.function, tuple([substituted(argument, operands) for argument in term.arguments]))
    return operands[term.position] if isinstance(term, Operand) else term


@lru_cache(maxsize=256)
def _compiled(term: Term, operand_count: int) -> tuple[kernels.Code, int]:
    """Return a formula's code, and the number of its slots."""
    parts = list(dict.fromkeys(subterms(term)))
    numbers = [part for part in parts if isinstance(part, Number)]
    calls = [part for part in parts if isinstance(part, Call)]
    fixed: list[Term] = [*map(Operand, range(operand_count)), *numbers]
    slots = {part: slot for slot, part in enumerate(fixed)}
    slot_count = len(slots)
    last_readers = {argument: reader for reader in calls for argument in reader.arguments}

    # A slot is reused after its last reader, which keeps a long formula within the cache.
    free: list[int] = []
    instructions = []
    for step in calls:
        for argument in set(step.arguments):
            if last_readers[argument] is step and not isinstance(argument, Number):
                free.append(slots[argument])
        if not free:
            free.append(slot_count)
            slot_count += 1
        slots[step] = free.pop()
        sources = [slots[argument] for argument in step.arguments] + [0, 0]
        instructions.append([kernels.function_routine(step.function).address(), slots[step], *sources[:3]])

    code = kernels.Code(
        constants=np.array([float(number.spelling) for number in numbers], FLOAT32),
        constant_count=len(numbers),
        instructions=np.array(instructions, np.int64),
        instruction_count=len(instructions),
        result_slot=slots[term],
    )
    return code, slot_count


def launch_formula(term: Term, operands: Sequence[View], target: View) -> View:
    """Launch the evaluation of a formula into `target`, to whose shape the operands are broadcast. Return that."""
    if not target.size:
        return target
    code, slot_count = _compiled(term, len(operands))
    views = [target, *[operand.expanded(target.shape) for operand in operands]]
    columns, rows, *outer = axes = merged_axes(views)
    block_columns = evenly(columns.size, kernels.BLOCK, 32) if columns.size > kernels.BLOCK else columns.size
    block_rows = kernels.BLOCK // block_columns
    sizes = np.array([axis.size for axis in axes], np.int64)
    space = kernels.Space(sizes, len(axes), block_rows, block_columns)

    records = []
    for position, view in enumerate(views):
        mover = kernels.load_block if position else kernels.store_block
        strides = [axis.strides[position] for axis in axes]
        records.append([mover.address(stored=_stored_type(view.dtype)), view.dtype.itemsize, *strides])
    starts = [_as_bytes(view) for view in views] + [_UNUSED] * (kernels.MAX_OPERANDS - len(operands))
    arrays = kernels.Arrays(tuple(starts), np.array(records, np.int64), len(views))

    blocks = ceil_divide(columns.size, block_columns) * ceil_divide(rows.size, block_rows)
    blocks *= math.prod([axis.size for axis in outer])
    seconds = target.size * (len(views) + code.instruction_count) * _SECONDS_PER_ELEMENT
    Workers(kernels.evaluate_formula, blocks, seconds, (slot_count * kernels.SLOT, FLOAT32))(arrays, space, code)
    return target


def _stored_type(dtype: DType) -> DType:
    return _STORED_AS.get(dtype, dtype)


def _as_bytes(view: View) -> View:
    return View(view.buffer, _BYTES, (view.extent,), (1,), view.offset)
