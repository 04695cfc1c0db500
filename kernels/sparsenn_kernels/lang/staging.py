"""Primitives: Python functions that run while a kernel compiles, and emit instructions in place.

A primitive receives `Vector`s and `Pointer`s in place of the kernel's values (a number is a `Vector` with
no lanes, and an integer constant stays a Python int). Its loops unroll and its branches are decided at
compile time. Unlike a jitted helper it costs no compilation of its own.
"""

import operator
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ParamSpec, TypeVar

import numpy as np
from llvmlite import ir
from numba import from_dtype, types

from . import numba_private
from .numba_types import PointerType, VectorType
from .values import Pointer, Vector, emit

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


def stage(numba_type: Any, value: Any) -> Any:
    if isinstance(numba_type, types.IntegerLiteral | types.BooleanLiteral):
        return numba_type.literal_value
    if isinstance(numba_type, PointerType):
        return Pointer(value, numba_type.element)
    if isinstance(numba_type, VectorType):
        return Vector(value, numba_type.element, numba_type.lanes)
    if isinstance(numba_type, types.BaseTuple):
        fields = [stage(field, emit.builder.extract_value(value, i)) for i, field in enumerate(numba_type)]
        is_named = isinstance(numba_type, types.BaseNamedTuple)
        return numba_type.instance_class(*fields) if is_named else tuple(fields)
    return Vector(value, np.dtype(numba_type.name), None)


def _type_of(staged: Any) -> Any:
    if isinstance(staged, Pointer):
        return PointerType(staged.dtype)
    if isinstance(staged, Vector):
        return from_dtype(staged.dtype) if staged.lanes is None else VectorType(staged.dtype, staged.lanes)
    if isinstance(staged, tuple):
        return types.BaseTuple.from_types([_type_of(field) for field in staged])
    return types.none if staged is None else types.int64


def _unstage(staged: Any) -> Any:
    if isinstance(staged, tuple):
        return emit.context.make_tuple(emit.builder, _type_of(staged), [_unstage(field) for field in staged])
    if isinstance(staged, int):
        return ir.IntType(64)(staged)
    return emit.context.get_dummy_value() if staged is None else staged.ir


@cache
def _result_type(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Runs the primitive into a throwaway function, to see what it returns."""
    value_types = [numba_private.value_type(argument) for argument in arguments]
    throwaway = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), value_types), "dry_run")
    emit.context, emit.builder = None, ir.IRBuilder(throwaway.append_basic_block())
    return _type_of(function(*map(stage, arguments, throwaway.args)))


def _lowering(function: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        emit.context, emit.builder = context, builder
        return _unstage(function(*map(stage, call.args, values)))

    return lower


def primitive(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Makes `function` callable, with positional arguments, from kernels and from other primitives."""
    numba_private.register(function, partial(_result_type, function), _lowering(function), keeps_constants=True)
    return function


def _register_operator(function: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    def result_type(arguments: tuple[Any, ...]) -> Any:
        is_ours = any(isinstance(argument, PointerType | VectorType) for argument in arguments)
        return _result_type(function, arguments) if is_ours else None

    numba_private.register(function, result_type, _lowering(function), patterns)


def _register_operators() -> None:
    binary = [(VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)]
    moving = (PointerType, types.Integer)
    for name in ("add", "iadd"):
        _register_operator(getattr(operator, name), *binary, moving)
    for name in "sub mul truediv and_ or_ xor lshift rshift lt le gt ge eq ne isub imul itruediv iand ior".split():  # noqa: SIM905
        _register_operator(getattr(operator, name), *binary)
    for unary in (operator.invert, operator.neg, abs):
        _register_operator(unary, (VectorType,))
    _register_operator(operator.getitem, moving)
    _register_operator(operator.setitem, (PointerType, types.Integer, types.Any))


_register_operators()
