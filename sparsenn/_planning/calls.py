"""A call to a public op, held as its arguments by name."""

import inspect
import secrets
from collections.abc import Callable, Iterable
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np

from .._arguments import flag
from .public import OPS, name_error
from .spec import SPECS, Arguments, OpSpec, is_forward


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
    """Return a call's results as a tuple, whether the op returns one or several."""
    return results if isinstance(results, tuple) else (results,)


def fresh_seed() -> int:
    return secrets.randbits(64)  # the system's entropy, so that forked workers don't repeat each other


def refuse_backward_keywords(spec: OpSpec, keywords: Iterable[str]) -> None:
    """Raise a helpful TypeError if the forward op was given a keyword that only its backward op takes."""
    for name in keywords:
        if name not in parameters_of(spec.forward) and name in parameters_of(spec.backward):
            raise TypeError(
                f"{spec.name}: {name} is a keyword of its backward pass; take `y, backward = sparsenn.vjp(sparsenn."
                f"{spec.name}, ...)`, and call `backward(dy, {name}=...)`. docs/autograd.md shows that within a model"
            )


def with_spare_state(spec: OpSpec, arguments: Arguments) -> Arguments:
    """Return the arguments with copies of the arrays that the op updates, for a call that only repeats another."""
    given = {name: arguments.get(name) for name in spec.updated}
    return arguments | {name: x.copy() for name, x in given.items() if isinstance(x, np.ndarray)}


def bind(caller: str, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return the given arguments by name. A forward op that takes a seed gets one, so that calls can repeat."""
    if type(op) is not FunctionType or OPS.get(op.__name__) is not op:
        raise TypeError(f"{caller}: op must be one of sparsenn's ops, such as sparsenn.relu, got {op!r}")
    parameters = parameters_of(op)
    arguments = dict(zip(_positional(op), args, strict=False)) | kwargs
    if len(arguments) != len(args) + len(kwargs) or not _required(op) <= arguments.keys() <= parameters:
        try:
            if is_forward(op):
                refuse_backward_keywords(SPECS[op.__name__], kwargs)
            signature_of(op).bind(*args, **kwargs)  # slow, so it is asked only to word the error
        except TypeError as error:
            name_error(op.__name__, error)
            raise TypeError(f"{caller}: {error}") from None
    if "seed" in parameters and arguments.get("seed") is None and is_forward(op):
        arguments["seed"] = fresh_seed()
    return arguments


@cache
def _carried_over(spec: OpSpec) -> frozenset[str]:
    """Return the names of the forward op's arguments that the backward op takes too."""
    return parameters_of(spec.backward) - {"out", "out_format"}


def keeping(spec: OpSpec, arguments: Arguments) -> tuple[Any, Arguments]:
    """Run the forward op. Return its results, and what the backward op takes besides `dy`."""
    extra = spec.extra
    carried = _carried_over(spec)
    if extra is not None and extra.is_kept:
        is_asked = flag(f"{spec.name}: {extra.flag}", arguments.get(extra.flag, False))
        output, second = spec.forward(**arguments | {extra.flag: True})
        results = (output, second) if is_asked else output
        kept = {extra.name: second}
    else:
        output = results = spec.forward(**arguments)
        kept = {}
    if spec.output_as is not None:
        kept[spec.output_as] = output
    for name, value in arguments.items():
        if name in carried:
            kept[name] = value
    return results, kept
