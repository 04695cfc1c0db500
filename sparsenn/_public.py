"""The decorator on every public op."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Returned = TypeVar("Returned")

OPS: dict[str, Callable[..., Any]] = {}


def op(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
    """Puts the op's name in its error messages, and sends calls with Dask arrays to the Dask adapter."""
    name, modules = function.__name__, sys.modules

    @functools.wraps(function)
    def public(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Returned:
        try:
            # No one holds a Dask array unless Dask is imported, so we never import it to ask.
            if "dask.array" in modules and (lazy := getattr(modules["dask.array"], "Array", None)):
                for value in (*args, *kwargs.values()):
                    if isinstance(value, lazy):
                        from ._dask import build_graph

                        graph: Returned = build_graph(public, args, kwargs)
                        return graph
            return function(*args, **kwargs)
        except (ValueError, TypeError, MemoryError) as error:
            if error.args and isinstance(error.args[0], str) and not error.args[0].startswith(name):
                error.args = (f"{name}: {error.args[0]}", *error.args[1:])
            raise

    OPS[name] = public
    return public
