"""Kernels whose last two parameters are a range, which several threads can work through at once."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from ..lang.memory import aligned
from ..lang.staging import stage
from ..lang.values import I32, I64, INT64, Pointer, Vector, emit
from .board import share_out
from .kernel import Kernel, kernel, key_of, numba_type


class PerThread(NamedTuple):
    """An argument that reaches each thread as a pointer to a workspace of its own, on a cache line."""

    data: Any  # room for `size` elements per thread, and one more cache line
    size: int  # a whole number of cache lines


def _is_per_thread(kind: Any) -> bool:
    return getattr(kind, "instance_class", None) is PerThread


def _as_received(kind: Any) -> Any:
    """The type in which the kernel receives an argument. Workspaces may stand in plain tuples."""
    if _is_per_thread(kind):
        return kind[0]
    return (
        types.BaseTuple.from_types(list(map(_as_received, kind)))
        if isinstance(kind, types.Tuple | types.UniTuple)
        else kind
    )


def _for_seat(kind: Any, value: Any, seat: Any) -> Any:
    if _is_per_thread(kind):
        data, size = stage(kind, value)
        return (aligned(data) + size * Vector(seat, INT64, None)).ir
    if not isinstance(kind, types.Tuple | types.UniTuple):
        return value
    fields = [_for_seat(field, emit.builder.extract_value(value, index), seat) for index, field in enumerate(kind)]
    return emit.context.make_tuple(emit.builder, _as_received(kind), fields)


def _define_adapter(context: Any, module: Any, frame_type: Any, arguments: Any) -> Any:
    """A C function of (frame, seat, first, last). The frame holds a kernel's address and its arguments."""
    adapter = ir.Function(module, ir.FunctionType(I32, [I64] * 4), module.get_unique_name("adapter"))
    adapter.linkage = "internal"
    emit.context, emit.builder = context, ir.IRBuilder(adapter.append_basic_block())
    builder, (frame_address, seat, first, last) = emit.builder, adapter.args
    frame = builder.load(builder.inttoptr(frame_address, frame_type.as_pointer()))
    values = cgutils.unpack_tuple(builder, _for_seat(arguments, builder.extract_value(frame, 1), seat), len(arguments))
    parameters = [*_as_received(arguments), types.int64, types.int64]
    function_type = context.call_conv.get_function_type(types.none, parameters)
    function = builder.inttoptr(builder.extract_value(frame, 0), function_type.as_pointer())
    status, _ = context.call_conv.call_function(builder, function, types.none, parameters, [*values, first, last])
    builder.ret(builder.zext(status.is_error, I32))
    return adapter


def _type_frame(_: Any, address: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        frame = cgutils.make_anonymous_struct(builder, values)
        adapter = _define_adapter(context, builder.module, frame.type, arguments)
        addresses = [builder.ptrtoint(pointer, I64) for pointer in (adapter, cgutils.alloca_once_value(builder, frame))]
        return context.make_tuple(builder, signature.return_type, addresses)

    return types.UniTuple(types.int64, 2)(address, arguments), generate


# Puts a call on the stack, and returns the addresses of its adapter and its frame.
_frame: Callable[[int, Any], tuple[int, int]] = intrinsic(_type_frame)


@kernel
def launch(board: Pointer, address: int, arguments: Any, helpers: int, smallest: int, first: int, last: int) -> None:
    adapter, frame = _frame(address, arguments)
    if share_out(board, adapter, frame, helpers, smallest, first, last):
        raise IndexError("out-of-bounds access in a kernel")  # only bounds checks can fail


class RangeKernel:
    """Compiled apart from its launcher, so that LLVM optimises its code only once."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._kernel, self.name = Kernel(function), function.__name__
        self._by_key: dict[tuple[Any, ...], tuple[Callable[..., None], int]] = {}

    def launcher(self, board: Any, arguments: tuple[Any, ...]) -> tuple[Callable[..., None], int]:
        """`launch` for arguments of these types, and the kernel's address to give it."""
        found = self._by_key.get(key := key_of(arguments))
        if found is None:
            compiled = self._kernel.compiled((*_as_received(numba_type(arguments)), types.int64, types.int64))
            with global_compiler_lock:  # like every call into LLVM, so that no fork can land in the middle
                address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
            found = self._by_key[key] = launch.specialized(board, 0, arguments, 0, 0, 0, 0), address
        return found


def range_kernel(function: Callable[..., None]) -> RangeKernel:
    """An entry point that does items [first, last). Its results must not depend on how a range is cut."""
    return RangeKernel(function)
