"""What the launcher uses of CPython's and NumPy's C interfaces. An object is its address, as an int64."""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from ..lang.jit import inlined
from ..lang.memory import words_at
from ..lang.numba_types import llvm_type
from ..lang.staging import primitive
from ..lang.values import INT64, Vector, as_vector, call_intrinsic
from ..lang.vector import reinterpret

# Offsets in words. The class is the last field of an object's header, which is longer without the GIL.
_HEADER = object.__basicsize__ // 8
CLASS = _HEADER - 1
DATA, _RANK, SHAPE, STRIDES, _BASE, _DTYPE = range(_HEADER, _HEADER + 6)
_DTYPE_LETTERS = _HEADER + 1
_IS_LITTLE_ENDIAN = sys.byteorder == "little"
_METH_FASTCALL = 0x80
DEFINITION_WORDS = 5  # a PyMethodDef, and its name


def _function(name: str, result: str | None = "i8", takes_float: bool = False) -> Callable[..., Any]:
    """Return a primitive that calls a C function. A double goes in and out as the bits of an int64."""

    def call(*arguments: Any) -> Any:
        words = [as_vector(argument, INT64, None) for argument in arguments]
        values = [(reinterpret(word, "f") if takes_float else word).ir for word in words]
        returned = call_intrinsic(name, llvm_type(np.dtype(result)) if result else ir.VoidType(), values)
        return as_vector(reinterpret(Vector(returned, np.dtype(result), None), "i"), INT64, None) if result else None

    return primitive(call)


tuple_size = _function("PyTuple_Size")
tuple_item = _function("PyTuple_GetItem")
new_tuple = _function("PyTuple_New")
set_tuple_item = _function("PyTuple_SetItem", "i4")
to_int = _function("PyNumber_Long")
is_true = _function("PyObject_IsTrue", "i4")
as_signed = _function("PyLong_AsLongLong")
from_signed = _function("PyLong_FromLongLong")
as_unsigned = _function("PyLong_AsUnsignedLongLongMask")
from_unsigned = _function("PyLong_FromUnsignedLongLong")
as_float = _function("PyFloat_AsDouble", "f8")
from_float = _function("PyFloat_FromDouble", takes_float=True)
new_bytes = _function("PyBytes_FromStringAndSize")
as_signed_or_flag = _function("PyLong_AsLongLongAndOverflow")
from_truth = _function("PyBool_FromLong")
hold = _function("Py_IncRef", None)
let_go = _function("Py_DecRef", None)
pending_error = _function("PyErr_Occurred")
set_error = _function("PyErr_SetObject", None)
release_gil = _function("PyEval_SaveThread")
take_gil = _function("PyEval_RestoreThread", None)


@inlined
def rank(array: int) -> Any:
    word = words_at(array)[_RANK]
    return (word if _IS_LITTLE_ENDIAN else word >> 32) & 0xFF  # a C int


@inlined
def dtype_word(array: int) -> Any:
    """Return the dtype's letters and its number, which tell apart all that hold plain numbers."""
    return words_at(words_at(array)[_DTYPE])[_DTYPE_LETTERS]


@inlined
def dtype_tag(array: int) -> Any:
    """Return the letters of the dtype's kind, type and byte order, the first in the lowest byte."""
    word = dtype_word(array)
    if _IS_LITTLE_ENDIAN:
        return word & 0xFFFFFF
    return (word >> 56) & 0xFF | (word >> 40) & 0xFF00 | (word >> 24) & 0xFF0000


@inlined
def byte_bounds(array: int, itemsize: int) -> tuple[int, int]:
    fields = words_at(array)
    low = fields[DATA]
    high = fields[DATA] + itemsize
    for axis in range(rank(array)):
        size = words_at(fields[SHAPE])[axis]
        stride = words_at(fields[STRIDES])[axis]
        if size == 0:
            return fields[DATA], fields[DATA]
        if stride < 0:
            low += (size - 1) * stride
        else:
            high += (size - 1) * stride
    return low, high


def builtin(address: int, own: NDArray[np.int64]) -> Callable[..., Any]:
    """Return the built-in function that runs `address(own, arguments, count)`.

    Its definition goes in the first words of `own`, which therefore lasts exactly as long as it is needed.
    """
    flags = _METH_FASTCALL if _IS_LITTLE_ENDIAN else _METH_FASTCALL << 32
    name = int.from_bytes(b"kernel\0\0", sys.byteorder)
    own[:DEFINITION_WORDS] = own.ctypes.data + 4 * own.itemsize, address, flags, 0, name
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    function: Callable[..., Any] = prototype(("PyCFunction_NewEx", ctypes.pythonapi))(own.ctypes.data, own, None)
    return function
