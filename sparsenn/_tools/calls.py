"""A call to a public op, held as its arguments by name."""

import inspect
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

from .._ops.seeds import fresh_seed
from .._public import OPS


@cache
def signature_of(op: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(op)


@cache
def _positional(op: Callable[..., Any]) -> list[str]:
    return [name for name, spec in signature_of(op).parameters.items() if spec.kind is spec.POSITIONAL_OR_KEYWORD]


@cache
def _required(op: Callable[..., Any]) -> set[str]:
    return {name for name, spec in signature_of(op).parameters.items() if spec.default is spec.empty}


@cache
def parameters_of(op: Callable[..., Any]) -> frozenset[str]:
    return frozenset(signature_of(op).parameters)


def as_tuple(results: Any) -> tuple[Any, ...]:
    """The results of a call, whether the op returns one or several."""
    return results if isinstance(results, tuple) else (results,)


def bind(caller: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given. A forward op that takes a seed gets one, so that calls can repeat."""
    if type(op) is not FunctionType or OPS.get(op.__name__) is not op:
        raise TypeError(f"{caller}: op must be one of sparsenn's ops, such as sparsenn.relu, got {op!r}")
    parameters = parameters_of(op)
    arguments = dict(zip(_positional(op), args, strict=False)) | kwargs
    if len(arguments) != len(args) + len(kwargs) or not _required(op) <= arguments.keys() <= parameters:
        try:
            signature_of(op).bind(*args, **kwargs)  # slow, so it is asked only to word the error
        except TypeError as error:
            raise TypeError(f"{caller}: {op.__name__}: {error}") from None
    if "seed" in parameters and arguments.get("seed") is None and not op.__name__.endswith("_backward"):
        arguments["seed"] = fresh_seed()
    return arguments
