"""The decorators for the functions that kernels call."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, ParamSpec, TypeVar

from .numba_private import Typed, register

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")


class Fixed(NamedTuple):
    """An integer argument that is compiled in as a constant, so that primitives can unroll by it."""

    value: Any  # not `int`, which would stand for any integer


_typed = cache(Typed)


def _register(name: Callable[..., Any], choose: Callable[[tuple[Any, ...]], Typed], **options: Any) -> None:
    def lower(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return choose(tuple(call.args)).call_from_helper(context, builder, values)

    register(name, lambda arguments: choose(arguments).result, lower, **options)


def helper(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """A function that kernels call. LLVM inlines it if it is small, or if a kernel calls it in only one place."""
    _register(function, lambda arguments: _typed(function, arguments, False), parameters=inspect.signature(function))
    return function


def inlined(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """A helper that is always inlined, so that constant arguments fold and vectors stay in registers."""
    _register(function, lambda arguments: _typed(function, arguments, True), parameters=inspect.signature(function))
    return function


def merged(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """An inlined helper that is compiled anew for each constant argument, which it can pass on to primitives."""
    options = {"parameters": inspect.signature(function), "keeps_constants": True}
    _register(function, lambda arguments: _typed(function, arguments, True), **options)
    return function


def by_type(position: int, choices: dict[type, Any]) -> Callable[..., Any]:
    """A helper that is whichever of `choices` goes with the named tuple at `position`. Only that one compiles."""

    def chosen(*arguments: Any) -> Any:
        return choices[type(arguments[position])](*arguments)

    _register(chosen, lambda arguments: _typed(choices[arguments[position].instance_class], arguments, False))
    return chosen
