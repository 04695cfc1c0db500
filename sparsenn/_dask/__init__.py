"""Dask arrays in, lazy Dask arrays out. Each task calls a public op on one block."""

from collections.abc import Callable
from typing import Any

from .._planning.calls import bind, signature_of
from .._planning.dispatch import check_path
from . import attention, ops

_BUILDERS = {
    "relu": ops.elementwise,
    "dropout": ops.dropout,
    "softmax": ops.softmax,
    "sparse_softmax": ops.softmax,
    "max_pool1d": ops.pool,
    "max_pool2d": ops.pool,
    "max_pool3d": ops.pool,
    "scaled_dot_product_attention": attention.build,
    "linear": ops.linear,
}


def build_graph(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    defaults = {name: parameter.default for name, parameter in signature_of(op).parameters.items()}
    arguments = defaults | bind(op.__name__, op, args, kwargs)  # a missing seed is drawn here, once
    check_path(arguments["path"])
    if arguments.pop("out", None) is not None:
        raise ValueError("out can't be filled by a lazy result; leave it out, and use dask.array.store")
    return _BUILDERS[op.__name__.removesuffix("_backward")](op, arguments)
