"""Compiles a function, with all that it calls, into an object file with one C entry point.

A kernel's entry is `int entry(int64 *frame, int64 seat, int64 first, int64 last)`, and returns nonzero if a
check failed. The frame holds a word for each number among the arguments, in order, and an address for each array
(with its bounds, if those are checked). Floats are doubles. The results replace the frame's first words.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types

from ..lang import numba_private
from ..lang.memory import aligned
from ..lang.numba_types import ADDRESS, POINTER, PointerType, pack_pointer
from ..lang.staging import stage
from ..lang.values import I32, I64, INT64, Vector, as_vector, emit
from ..lang.vector import reinterpret

_FLOAT64 = np.dtype(np.float64)


class MachineCode(NamedTuple):
    code: bytes
    returns: str  # NumPy's letter for the kind of each result, after "(" if they form a tuple


class PerThread(NamedTuple):
    """An argument that reaches each thread as a pointer to a workspace of its own, on a cache line."""

    data: Any  # room for `size` elements per thread, and one more cache line
    size: int  # a whole number of cache lines


def _is_per_thread(kind: Any) -> bool:
    return getattr(kind, "instance_class", None) is PerThread


def _as_received(kind: Any) -> Any:
    """The type in which the kernel receives an argument."""
    if _is_per_thread(kind):
        return kind[0]
    if not isinstance(kind, types.BaseTuple) or (fields := [*map(_as_received, kind)]) == [*kind]:
        return kind
    return types.BaseTuple.from_types(fields, getattr(kind, "instance_class", None))


def _read_argument(kind: Any, words: Iterator[Any], seat: Any) -> Any:
    builder = emit.builder
    if isinstance(kind, PointerType):
        fields = [builder.inttoptr(next(words), ADDRESS) for _ in POINTER.elements]
        return pack_pointer(builder, *(fields * 3)[:3])
    if isinstance(kind, types.BaseTuple):
        fields = [_read_argument(field, words, seat) for field in kind]
        if _is_per_thread(kind):
            data, size = map(stage, kind, fields)
            return (aligned(data) + size * Vector(seat, INT64, None)).ir
        return emit.context.make_tuple(builder, _as_received(kind), fields)
    word = Vector(next(words), INT64, None)
    if kind == types.none:
        return emit.context.get_dummy_value()
    if isinstance(kind, types.IntegerLiteral):
        return I64(kind.literal_value)
    dtype = np.dtype(kind.name)
    return as_vector(reinterpret(word, "f") if dtype.kind == "f" else word, dtype, None).ir


def _write_results(kind: Any, value: Any, frame: Any) -> str:
    if kind == types.none:
        return ""
    is_tuple = isinstance(kind, types.BaseTuple)
    fields = [(field, emit.builder.extract_value(value, at)) for at, field in enumerate(kind)] if is_tuple else None
    returns = "(" if is_tuple else ""
    for index, (field, number) in enumerate([(kind, value)] if fields is None else fields):
        if not isinstance(field, types.Number | types.Boolean):
            raise TypeError(f"a kernel returns nothing, a number or a tuple of numbers, not {kind}")
        result = Vector(number, np.dtype(types.unliteral(field).name), None)
        word = as_vector(result, _FLOAT64 if result.dtype.kind == "f" else INT64, None)
        emit.builder.store(reinterpret(word, "i").ir, emit.builder.gep(frame, [I64(index)]))
        returns += result.dtype.kind
    return returns


def _start_entry(context: Any, name: str, result: Any, parameters: list[Any]) -> Any:
    entry = ir.Function(numba_private.new_module(name), ir.FunctionType(result, parameters), name)
    emit.context, emit.builder = context, ir.IRBuilder(entry.append_basic_block())
    return entry


def _emit_object(entry: Any, modules: list[Any]) -> bytes:
    whole = binding.parse_assembly(str(entry.module))
    for module in modules:
        whole.link_in(module, preserve=True)
    for symbol in (*whole.functions, *whole.global_variables):
        if not symbol.is_declaration and symbol.name != entry.name:
            symbol.linkage = "internal"  # so that LLVM drops what it has inlined
    whole.verify()

    machine = numba_private.target_machine()
    tuning = binding.create_pipeline_tuning_options(speed_level=int(numba.config.OPT))
    tuning.loop_vectorization, tuning.slp_vectorization = True, False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(whole, passes)
    code: bytes = machine.emit_object(whole)
    return code


def of_kernel(function: Callable[..., Any], arguments: Any, has_range: bool, name: str) -> MachineCode:
    """`arguments` is the Numba type of the tuple of arguments, without the range."""
    with numba_private.compiling() as context:
        range_types = (types.int64, types.int64) if has_range else ()
        typed = numba_private.Typed(function, (*_as_received(arguments), *range_types), True)
        modules = typed.modules()

        entry = _start_entry(context, name, I32, [I64.as_pointer(), I64, I64, I64])
        builder, (frame, seat, first, last) = emit.builder, entry.args
        words = (builder.load(builder.gep(frame, [I64(index)])) for index in count())
        values = [_read_argument(kind, words, seat) for kind in arguments]
        status, result = typed.call(context, builder, [*values, first, last] if has_range else values)
        returns = "" if has_range else _write_results(typed.result, result, frame)
        builder.ret(builder.zext(status.is_error, I32))
    return MachineCode(_emit_object(entry, modules), returns)


def of_c_function(function: Callable[..., int], name: str) -> MachineCode:
    """The entry has the function's own parameters and result, which are all int64."""
    parameters = function.__code__.co_argcount
    with numba_private.compiling() as context:
        typed = numba_private.Typed(function, (types.int64,) * parameters, True)
        modules = typed.modules()
        entry = _start_entry(context, name, I64, [I64] * parameters)
        emit.builder.ret(typed.call(context, emit.builder, entry.args)[1])
    return MachineCode(_emit_object(entry, modules), "i")
