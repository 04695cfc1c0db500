"""The decorator on every public op."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from .._storage.operands import LazyOperandError

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

OPS: dict[str, Callable[..., Any]] = {}
graph_builders: list[Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]] = []
"""The package puts the Dask adapter here, which lies above the ops and so can't be imported by them."""


def name_error(name: str, error: Exception) -> None:
    """Put the op's name before an error's message, unless it is there already."""
    if error.args and isinstance(error.args[0], str) and not error.args[0].startswith(name):
        error.args = (f"{name}: {error.args[0]}", *error.args[1:])


def op(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Register a public op, put its name in its error messages, and send calls with Dask arrays to the Dask adapter."""
    name = function.__name__

    @functools.wraps(function)
    def public(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        try:
            try:
                return function(*args, **kwargs)
            except LazyOperandError:
                pass
            graph: Returned = graph_builders[0](public, args, kwargs)
            return graph
        except (ValueError, TypeError, MemoryError) as error:
            name_error(name, error)
            raise

    OPS[name] = public
    return public
