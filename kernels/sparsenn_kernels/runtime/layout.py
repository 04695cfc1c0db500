"""Describes a tuple of Python arguments: as a Numba type, and as the steps by which the launcher reads it.

Steps come in the order of a walk through the nested tuples. Each takes a field of an earlier step's tuple,
checks that it is what the kernel was compiled for, and puts it in the frame.
"""

from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from ..lang.jit import Fixed
from ..lang.numba_types import PointerType

ARRAY, INTEGER, TUPLE, CONSTANT, FLOAT, UNSIGNED, TRUTH = range(7)
MOST_STEPS = 256

_DECLARED: dict[Any, Any] = {int: types.int64, float: types.float64, bool: types.boolean}


class Step(NamedTuple):
    action: int
    parent: int  # the step that found the tuple
    field: int
    python_class: int  # its address; 0 for a field whose annotation decides, so that any number is converted
    expected: int  # a tuple's length, a constant's value, or a dtype's tag
    itemsize: int = 0


ACTION, PARENT, FIELD, PYTHON_CLASS, EXPECTED, ITEMSIZE = range(STEP_WORDS := len(Step._fields))


def _dtype_tag(dtype: np.dtype[Any]) -> int:
    """The three letters that stand together in NumPy's C struct. Equal dtypes are not always one object."""
    return int.from_bytes(f"{dtype.kind}{dtype.char}{dtype.byteorder}".encode(), "little")


def _action_for(number_type: Any) -> int:
    if isinstance(number_type, types.Integer):
        return INTEGER if number_type.signed else UNSIGNED
    return FLOAT if isinstance(number_type, types.Float) else TRUTH


class Layout:
    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.steps: list[Step] = []
        self.classes: list[type] = []  # kept alive, since the steps hold their addresses
        self.numba_type = self._add(arguments, None, 0, 0)
        if len(self.steps) > MOST_STEPS:
            raise TypeError(f"a kernel takes at most {MOST_STEPS} values, counting the fields of tuples")

    def _add(self, value: Any, annotation: Any, parent: int, field: int) -> Any:
        """Appends the steps for one value, and returns its Numba type."""
        if annotation in _DECLARED:
            self.steps.append(Step(_action_for(_DECLARED[annotation]), parent, field, 0, 0))
            return _DECLARED[annotation]
        kind, here = type(value), len(self.steps)
        self.classes.append(kind)
        if kind is np.ndarray and value.dtype.isnative:
            self.steps.append(Step(ARRAY, parent, field, id(kind), _dtype_tag(value.dtype), value.itemsize))
            return PointerType(np.dtype(np.uint8 if value.dtype == bool else value.dtype.str))
        if kind is Fixed:
            self.steps += [Step(TUPLE, parent, field, id(kind), 1), Step(CONSTANT, here, 0, 0, int(value.value))]
            return types.NamedUniTuple(types.IntegerLiteral(int(value.value)), 1, Fixed)
        if isinstance(value, tuple):
            self.steps.append(Step(TUPLE, parent, field, id(kind), len(value)))
            annotations = [getattr(kind, "__annotations__", {}).get(name) for name in getattr(kind, "_fields", ())]
            fields = [
                self._add(item, annotations[at] if annotations else None, here, at) for at, item in enumerate(value)
            ]
            return types.BaseTuple.from_types(fields, kind)
        if value is not None and not isinstance(value, int | float | np.integer | np.float32 | np.bool_):
            raise TypeError(f"kernels take numbers, tuples, and plain arrays in native byte order, got {value!r}")
        number_type = _DECLARED.get(kind) or numba.typeof(value)
        self.steps.append(Step(_action_for(number_type), parent, field, id(kind), 0))
        return number_type
