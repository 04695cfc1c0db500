"""Arithmetic, selection and shuffles. What needs no lanes works on single numbers too."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir

from .numba_types import llvm_type
from .staging import primitive
from .values import BOOL, I32, I64, INT64, Vector, as_vector, call_intrinsic, emit, unify


@primitive
def lane_count(value: Vector) -> int:
    assert value.lanes is not None
    return value.lanes


def shuffle(first: Vector, second: Vector, picks: Iterable[int]) -> Vector:
    """The lanes numbered `picks` of `first` followed by `second`."""
    order = [I32(pick) for pick in picks]
    picked = emit.builder.shuffle_vector(first.ir, second.ir, ir.VectorType(I32, len(order))(order))
    return Vector(picked, first.dtype, len(order))


def reinterpret(value: Vector, kind: str) -> Vector:
    """The same bits as another kind ("f", "i" or "u") of the same size."""
    dtype = np.dtype(f"{kind}{value.dtype.itemsize}")
    return Vector(emit.builder.bitcast(value.ir, llvm_type(dtype, value.lanes)), dtype, value.lanes)


def count_up(dtype: np.dtype[Any], lanes: int) -> Vector:
    return Vector(llvm_type(dtype, lanes)([llvm_type(dtype)(lane) for lane in range(lanes)]), dtype, lanes)


@primitive
def select(condition: Any, if_true: Any, if_false: Any) -> Any:
    """A choice with no branch."""
    if not isinstance(if_true, Vector) and not isinstance(if_false, Vector):
        if_true = as_vector(if_true, INT64, None)
    condition, (chosen, other) = as_vector(condition, BOOL, None), unify(if_true, if_false)
    if chosen.lanes is None:
        chosen, other = (as_vector(value, chosen.dtype, condition.lanes) for value in (chosen, other))
    return chosen.holding(emit.builder.select(condition.ir, chosen.ir, other.ir))


@primitive
def unpredictable(condition: Any, if_true: Any, if_false: Any) -> Any:
    """`select` of single numbers, for a random condition. LLVM would otherwise turn it back into a branch."""
    values = unify(if_true, if_false)
    chosen = select(condition, *[reinterpret(value, "i") for value in values])
    chosen.ir.set_metadata("unpredictable", emit.builder.module.add_metadata([]))
    return reinterpret(chosen, values[0].dtype.kind)


@primitive
def maximum(challenger: Any, holder: Any) -> Any:
    """`holder` unless `challenger` is greater: so `holder` if either is NaN. One instruction on x86."""
    return select(challenger > holder, challenger, holder)


@primitive
def minimum(challenger: Any, holder: Any) -> Any:
    return select(challenger < holder, challenger, holder)


@primitive
def multiply_add(left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend`, fused where the CPU can."""
    operands = unify(addend, left, right)
    total = operands[0]
    arguments = [operands[1].ir, operands[2].ir, total.ir]
    return total.holding(call_intrinsic(f"llvm.fmuladd.{total.suffix}", total.ir.type, arguments))


@primitive
def first_lanes(like: Vector, count: Any) -> Vector:
    """True in the first `count` lanes. `count` is at most the number of lanes, and may be negative."""
    size = 4 if like.dtype.itemsize < 8 else 8
    chosen: Vector = count_up(np.dtype(f"i{size}"), lane_count(like)) < count
    return chosen


@primitive
def halves(value: Vector) -> tuple[Vector, Vector]:
    lanes = lane_count(value)
    return shuffle(value, value, range(lanes // 2)), shuffle(value, value, range(lanes // 2, lanes))


@primitive
def joined(low: Vector, high: Vector) -> Vector:
    return shuffle(low, high, range(2 * lane_count(low)))


@primitive
def even_lanes(value: Vector) -> Vector:
    return shuffle(value, value, range(0, lane_count(value), 2))


def _reduce(value: Vector, combine: Callable[[Vector, Vector], Vector]) -> Any:
    while lane_count(value) > 1:
        value = combine(*halves(value))
    return Vector(emit.builder.extract_element(value.ir, I32(0)), value.dtype, None)


@primitive
def sum_of(value: Vector) -> Any:
    return _reduce(value, lambda low, high: low + high)


@primitive
def max_of(value: Vector) -> Any:
    """The greatest lane, of lanes that hold no NaN."""
    return _reduce(value, maximum)


@primitive
def sums_of(values: tuple[Vector, ...]) -> Vector:
    """Lane i is the sum of `values[i]`. Sharing the shuffles is much cheaper than a `sum_of` each."""
    level = list(values)
    while lane_count(level[0]) < len(values):
        level = [joined(value, as_vector(0, value.dtype, value.lanes)) for value in level]
    while lane_count(level[0]) > len(values):
        level = [low + high for low, high in map(halves, level)]
    while len(level) > 1:  # each step halves the vectors, and the lanes that belong to one sum
        pairs, span = zip(level[::2], level[1::2], strict=True), 2 * lane_count(level[0])
        level = [shuffle(a, b, range(0, span, 2)) + shuffle(a, b, range(1, span, 2)) for a, b in pairs]
    return level[0]


@primitive
def to_bits(condition: Vector) -> Any:
    """An int64 with bit i set where lane i is true."""
    packed = emit.builder.bitcast(condition.ir, ir.IntType(lane_count(condition)))
    return Vector(emit.builder.zext(packed, I64), INT64, None)


def _of_word(name: str, word: Any, *flags: Any) -> Vector:
    return Vector(call_intrinsic(f"llvm.{name}.i64", I64, [as_vector(word, INT64, None).ir, *flags]), INT64, None)


@primitive
def count_bits(word: int) -> Any:
    return _of_word("ctpop", word)


@primitive
def trailing_zeros(word: int) -> Any:
    return _of_word("cttz", word, ir.IntType(1)(0))


@primitive
def leading_zeros(word: int) -> Any:
    return _of_word("ctlz", word, ir.IntType(1)(0))


@primitive
def low_bits(count: Any) -> Any:
    """An int64 with the lowest `count` bits set; all or none if `count` is beyond 0 to 64."""
    count = as_vector(count, INT64, None)
    some = (as_vector(1, INT64, None) << (maximum(count, 0) & 63)) - 1
    return select(count >= 64, -1, some)


@primitive
def without_lowest_bit(word: Any) -> Any:
    return word & (word - 1)  # Numba's own subtraction may not wrap


@primitive
def quotient(dividend: Any, divisor: Any) -> Any:
    """Division of non-negative integers, without the sign fixes of `//`."""
    dividend, divisor = as_vector(dividend, INT64, None), as_vector(divisor, INT64, None)
    return dividend.holding(emit.builder.udiv(dividend.ir, divisor.ir))


@primitive
def high_product(left: Any, right: Any) -> Any:
    """(left * right) >> 64, of non-negative integers."""
    builder, wide = emit.builder, ir.IntType(128)
    product = builder.mul(*[builder.zext(as_vector(value, INT64, None).ir, wide) for value in (left, right)])
    return Vector(builder.trunc(builder.lshr(product, wide(64)), I64), INT64, None)
