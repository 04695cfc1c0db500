"""The decorators that compile kernels' helpers. Every jit option is set here."""

from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numba
from numba.extending import overload, register_jitable

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

# Kernels allocate nothing, so they need no reference counting. No fastmath: it would delete NaN checks.
OPTIONS = {"fastmath": False, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


class Fixed(NamedTuple):
    """An integer argument that is compiled in as a constant, so that primitives can unroll by it."""

    value: Any  # not `int`, which would stand for any integer


def helper(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """A function that kernels call."""
    register_jitable(no_cpython_wrapper=True, **OPTIONS)(function)
    return function


def inlined(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """A helper that is always inlined, so that constant arguments fold and vectors stay in registers."""
    register_jitable(no_cpython_wrapper=True, forceinline=True, **OPTIONS)(function)
    return function


def merged(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """A large helper that compiles only as part of its caller. Each level of helpers makes LLVM optimise
    everything below it once more."""
    dispatcher: Callable[Parameters, Returned] = numba.njit(inline="always", **OPTIONS)(function)
    return dispatcher


def by_type(position: int, choices: dict[type, Any]) -> Callable[..., Any]:
    """A helper that is whichever of `choices` goes with the named tuple at `position`. Only that one compiles."""

    def chosen(*arguments: Any) -> Any:
        return choices[type(arguments[position])](*arguments)

    def choose(*arguments: Any) -> Any:
        return choices[arguments[position].instance_class]

    overload(chosen, jit_options={"no_cpython_wrapper": True, **OPTIONS}, strict=False)(choose)
    return chosen
