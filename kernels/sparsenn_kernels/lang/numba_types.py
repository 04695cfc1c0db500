"""How Numba represents pointers and vectors."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

from .target import CHECK_BOUNDS

ADDRESS = ir.IntType(8).as_pointer()
# With bounds checks on, a pointer carries the first and the past-the-end address of its array.
POINTER = ir.LiteralStructType([ADDRESS] * (3 if CHECK_BOUNDS else 1))


def llvm_type(dtype: np.dtype[Any], lanes: int | None = None) -> Any:
    if dtype.kind == "f":
        element = ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    return element if lanes is None else ir.VectorType(element, lanes)


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, element: np.dtype[Any]) -> None:
        self.element = element
        super().__init__(f"Pointer[{element}]")


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: np.dtype[Any], lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Vector[{element}x{lanes}]")


class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        is_pointer = isinstance(numba_type, PointerType)
        super().__init__(
            manager, numba_type, POINTER if is_pointer else llvm_type(numba_type.element, numba_type.lanes)
        )


def pack_pointer(builder: Any, address: Any, low: Any, high: Any) -> Any:
    fields = [address, low, high][: len(POINTER.elements)]
    return cgutils.make_anonymous_struct(builder, [builder.bitcast(field, ADDRESS) for field in fields])


def _byte_bounds(array: Any) -> tuple[int, int]:
    low, high = np.lib.array_utils.byte_bounds(array)
    return (low, high) if array.size else (low, low)


def _unbox_pointer(_: Any, array: Any, unboxer: Any) -> Any:
    builder, python = unboxer.builder, unboxer.pyapi
    # NumPy's C ABI puts the data pointer right after the object header.
    field = builder.gep(builder.bitcast(array, ADDRESS), [ir.IntType(64)(object.__basicsize__)])
    address = low = high = builder.load(builder.bitcast(field, ADDRESS.as_pointer()))
    if CHECK_BOUNDS:
        function = python.unserialize(python.serialize_object(_byte_bounds))
        bounds = python.call_function_objargs(function, [array])
        low, high = (python.long_as_voidptr(python.tuple_getitem(bounds, side)) for side in (0, 1))
        python.decref(bounds)
        python.decref(function)
    return NativeValue(pack_pointer(builder, address, low, high))


register_model(PointerType)(_Model)
register_model(VectorType)(_Model)
unbox(PointerType)(_unbox_pointer)
