"""Steps that are compiled and cached by themselves, and that kernels call through an address.

A helper is compiled again into every kernel that uses it, in every combination of types. A routine is compiled
once, and only when a call asks for its address. So options add to the compile time instead of multiplying it.

A routine's annotations are its signature: `int`, `float`, named tuples, and pointers written as
`Annotated[Any, element]`. The element is a NumPy type, or the name of a keyword of `Routine.address`. A pointer
is only an address, so the caller may hold it as bytes. Nothing checks that a call matches the signature.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from .lang.loops import when
from .lang.staging import primitive
from .lang.target import CHECK_BOUNDS
from .lang.values import I32, I64, INT64, Pointer, Vector, as_vector, emit
from .lang.vector import reinterpret
from .runtime import code, machine_code
from .runtime.layout import Layout

_FLOAT64 = np.dtype(np.float64)
_ENTRY = ir.FunctionType(I32, [I64.as_pointer(), I64, I64, I64])  # as `machine_code` describes it


def _example(hint: Any, elements: dict[str, Any]) -> Any:
    if hint in (int, float):
        return hint()
    if hasattr(hint, "_fields"):
        return hint(*[_example(field, elements) for field in hint.__annotations__.values()])
    (element,) = hint.__metadata__
    return np.empty(0, elements.get(element, np.uint8) if isinstance(element, str) else element)


class Routine:
    """It returns an integer or nothing."""

    def __init__(self, function: Callable[..., int | None]) -> None:
        self._function = function
        self._hints = [hint for name, hint in function.__annotations__.items() if name != "return"]
        self._addresses: dict[tuple[Any, ...], int] = {}

    def address(self, **elements: Any) -> int:
        """Of the code for these element types. A pointer whose element isn't given points to bytes."""
        key = tuple(elements.items())
        if key not in self._addresses:
            types = Layout(tuple(_example(hint, elements) for hint in self._hints)).numba_type
            make = partial(machine_code.of_kernel, self._function, types, False)
            self._addresses[key] = code.loaded(self._function, repr(types), make).address
        return self._addresses[key]


def routine(function: Callable[..., int | None]) -> Routine:
    return Routine(function)


def _words(value: Any) -> Iterator[Any]:
    """What stands for a value in a frame."""
    if isinstance(value, tuple):
        for field in value:
            yield from _words(field)
    elif isinstance(value, Pointer):
        for index in range(len(value.ir.type.elements)):
            yield emit.builder.ptrtoint(emit.builder.extract_value(value.ir, index), I64)
    elif isinstance(value, float) or (isinstance(value, Vector) and value.dtype.kind == "f"):
        yield reinterpret(as_vector(value, _FLOAT64, None), "i").ir
    else:
        yield as_vector(value, INT64, None).ir


@primitive
def call(address: Any, *arguments: Any) -> Any:
    """Runs the routine at `address`."""
    if emit.context is None:
        return as_vector(0, INT64, None)
    builder, words = emit.builder, list(_words(arguments))
    with builder.goto_entry_block():
        frame = builder.alloca(I64, len(words))
    for index, word in enumerate(words):
        builder.store(word, builder.gep(frame, [I64(index)]))
    status = builder.call(builder.inttoptr(address.ir, _ENTRY.as_pointer()), [frame, I64(0), I64(0), I64(0)])
    if CHECK_BOUNDS:  # nothing else fails
        with when(Vector(status, np.dtype(np.int32), None) != 0):
            emit.context.call_conv.return_user_exc(builder, IndexError, ("out-of-bounds access in a routine",))
    return Vector(builder.load(frame), INT64, None)
