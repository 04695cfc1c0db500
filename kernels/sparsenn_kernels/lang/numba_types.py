"""How Numba represents pointers and vectors."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import models, register_model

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
    pointer = POINTER(ir.Undefined)
    for index, field in enumerate([address, low, high][: len(POINTER.elements)]):
        pointer = builder.insert_value(pointer, builder.bitcast(field, ADDRESS), index)
    return pointer


register_model(PointerType)(_Model)
register_model(VectorType)(_Model)
