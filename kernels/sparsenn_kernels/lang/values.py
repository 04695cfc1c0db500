"""`Vector` and `Pointer`: values whose operators emit portable LLVM instructions.

Instances exist only while a kernel compiles (see `staging`). Unlike Numba's own arithmetic, theirs never
widens a type and never wraps a negative index.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from .numba_types import ADDRESS, llvm_type, pack_pointer
from .target import CHECK_BOUNDS

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
I32, I64 = ir.IntType(32), ir.IntType(64)


class Emitter:
    """Where instructions go. Numba compiles under one lock, so there is one of these."""

    builder: Any = None
    context: Any = None  # None in the dry run that finds a primitive's result type


emit = Emitter()


def call_intrinsic(name: str, result: Any, arguments: Sequence[Any]) -> Any:
    module, signature = emit.builder.module, ir.FunctionType(result, [argument.type for argument in arguments])
    return emit.builder.call(module.globals.get(name) or ir.Function(module, signature, name), arguments)


def _arithmetic(floating: str, signed: str, unsigned: str = "", swap: bool = False) -> Callable[..., "Vector"]:
    def method(self: "Vector", other: Any) -> "Vector":
        left, right = unify(other, self) if swap else unify(self, other)
        name = {"f": floating, "u": unsigned or signed}.get(left.dtype.kind, signed)
        return left.holding(getattr(emit.builder, name)(left.ir, right.ir))

    return method


def _comparison(symbol: str) -> Callable[..., Any]:
    def method(self: "Vector", other: Any) -> "Vector":
        left, right = unify(self, other)
        floating = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": floating, "i": "icmp_signed"}.get(left.dtype.kind, "icmp_unsigned")
        return Vector(getattr(emit.builder, name)(symbol, left.ir, right.ir), BOOL, left.lanes)

    return method


class Vector:
    """`lanes` numbers of one type, or a single number if `lanes` is None. Comparisons give boolean lanes."""

    def __init__(self, value: Any, dtype: np.dtype[Any], lanes: int | None) -> None:
        self.ir, self.dtype, self.lanes = value, dtype, lanes

    def holding(self, value: Any) -> "Vector":
        return Vector(value, self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """This type as LLVM spells it in an intrinsic's name."""
        element = f"{'f' if self.dtype.kind == 'f' else 'i'}{8 * self.dtype.itemsize}"
        return element if self.lanes is None else f"v{self.lanes}{element}"

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", ""), _arithmetic("fdiv", "", swap=True)
    __and__ = __rand__ = _arithmetic("", "and_")
    __or__ = __ror__ = _arithmetic("", "or_")
    __xor__ = __rxor__ = _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __invert__(self) -> "Vector":
        return self ^ True

    def __neg__(self) -> "Vector":
        return self.holding(emit.builder.fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> "Vector":
        if self.dtype.kind == "f":
            return self.holding(call_intrinsic(f"llvm.fabs.{self.suffix}", self.ir.type, [self.ir]))
        return self.holding(emit.builder.select((self < 0).ir, (-self).ir, self.ir))

    def __bool__(self) -> bool:
        raise TypeError("a primitive can't branch on a run-time value; use select")


def _convert(value: Vector, dtype: np.dtype[Any]) -> Any:
    source, wanted = value.dtype, llvm_type(dtype, value.lanes)
    if value.ir.type == wanted:
        return value.ir
    narrows = source.itemsize > dtype.itemsize
    if source.kind == "f":
        name = "fptosi" if dtype.kind != "f" else "fptrunc" if narrows else "fpext"
    elif dtype.kind == "f":
        name = "sitofp" if source.kind == "i" else "uitofp"
    else:
        name = "trunc" if narrows else "sext" if source.kind == "i" else "zext"
    return getattr(emit.builder, name)(value.ir, wanted)


def as_vector(value: Any, dtype: np.dtype[Any], lanes: int | None) -> Vector:
    """A constant, a number or a vector, converted to `dtype`. A single number is repeated in all lanes."""
    if not isinstance(value, Vector):
        element = llvm_type(dtype)(float(value) if dtype.kind == "f" else int(value))
        constant = element if lanes is None else llvm_type(dtype, lanes)([element] * lanes)
        return Vector(constant, dtype, lanes)
    converted = _convert(value, dtype)
    if value.lanes is None and lanes is not None:
        blank = llvm_type(dtype, lanes)(ir.Undefined)
        first = emit.builder.insert_element(blank, converted, I32(0))
        return Vector(emit.builder.shuffle_vector(first, blank, ir.VectorType(I32, lanes)(None)), dtype, lanes)
    return Vector(converted, dtype, value.lanes)


def unify(*values: Any) -> list[Vector]:
    """The values in the type of the first vector among them, or failing that of the first number."""
    staged = [value for value in values if isinstance(value, Vector)]
    leader = next((value for value in staged if value.lanes is not None), staged[0])
    return [as_vector(value, leader.dtype, leader.lanes) for value in values]


class Pointer:
    """The address of an array element: `pointer[i]` reads or writes, and `pointer + i` moves."""

    __iter__ = None  # or unpacking one by mistake would index it for ever

    def __init__(self, value: Any, dtype: np.dtype[Any]) -> None:
        self.ir, self.dtype = value, dtype

    @property
    def address(self) -> Any:
        return emit.builder.extract_value(self.ir, 0)

    @classmethod
    def to_block(cls, address: Any, dtype: np.dtype[Any], count: int) -> "Pointer":
        end = emit.builder.gep(emit.builder.bitcast(address, ADDRESS), [I64(count * dtype.itemsize)])
        return cls(pack_pointer(emit.builder, address, address, end), dtype)

    def moved_to(self, address: Any) -> "Pointer":
        return Pointer(emit.builder.insert_value(self.ir, emit.builder.bitcast(address, ADDRESS), 0), self.dtype)

    def access(self, lanes: int | None, count: Any = None) -> Any:
        """The address typed for a load or store of `lanes` elements, of which `count` are touched."""
        builder = emit.builder
        if CHECK_BOUNDS and emit.context is not None:
            touched = as_vector((lanes or 1) if count is None else count, INT64, None)
            low, high = builder.extract_value(self.ir, 1), builder.extract_value(self.ir, 2)
            outside = builder.or_(
                builder.icmp_unsigned("<", self.address, low),
                builder.icmp_unsigned(">", (self + touched).address, high),
            )
            with builder.if_then(builder.and_(outside, (touched > 0).ir), likely=False):
                message = f"out-of-bounds access in {builder.function.name}"
                emit.context.call_conv.return_user_exc(builder, IndexError, (message,))
        return builder.bitcast(self.address, llvm_type(self.dtype, lanes).as_pointer())

    def __add__(self, count: Any) -> "Pointer":
        typed = emit.builder.bitcast(self.address, llvm_type(self.dtype).as_pointer())
        return self.moved_to(emit.builder.gep(typed, [as_vector(count, INT64, None).ir]))

    def __getitem__(self, index: Any) -> Any:
        return Vector(emit.builder.load((self + index).access(None), align=1), self.dtype, None)

    def __setitem__(self, index: Any, value: Any) -> None:
        emit.builder.store(as_vector(value, self.dtype, None).ir, (self + index).access(None), align=1)
