"""Dask arrays in, lazy Dask arrays out. Each task calls a public op on one block, cut as the op's record allows."""

from collections.abc import Callable
from typing import Any

import dask.array

from .._planning import splits
from . import attention, batch_norm, losses, rules
from .call import LazyCall

_RULES: dict[type, Callable[[LazyCall, Any], Any]] = {
    splits.Cells: rules.by_cells,
    splits.Rows: rules.by_rows,
    splits.Windows: rules.by_windows,
    splits.Channels: batch_norm.by_channels,
    splits.Heads: attention.by_heads,
    splits.Losses: losses.by_samples,
}


def _refuse_early_expressions() -> None:
    """Array expressions lacked much of Dask's interface at first. This is the oldest release that we have tried."""
    release = tuple(int(part) for part in dask.__version__.split(".")[:2] if part.isdecimal())
    if dask.array.Array.__module__ != "dask.array.core" and release < (2026, 11):
        raise TypeError(
            f"Dask's array expressions need Dask 2026.11 or later, got {dask.__version__}; "
            "upgrade it, or turn off its array.query-planning setting"
        )


def build_graph(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _refuse_early_expressions()
    call = LazyCall.of(op, args, kwargs)
    if isinstance(call.spec.split, splits.Whole):
        raise TypeError(f"it takes no Dask arrays; {call.spec.split.advice}")
    return _RULES[type(call.spec.split)](call, call.spec.split)
