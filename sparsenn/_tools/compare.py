"""Times both paths of an op on the caller's own data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from .._planning.calls import as_tuple, bind
from .._planning.trace import trace, untraced
from .timing import format_seconds, time_in_turns

_BUDGET_SECONDS = 0.3


@dataclass(frozen=True, repr=False)
class Comparison:
    """`seconds` has the keys "dense", "sparse" and "auto". A path that wouldn't fit in memory takes `inf`."""

    seconds: dict[str, float]
    chosen: str
    _title: str

    def __repr__(self) -> str:
        lines = [self._title, f"{'path':<8}{'time':>10}"]
        for path, seconds in self.seconds.items():
            note = f"  chose {self.chosen}" if path == "auto" else ""
            lines.append(
                f"{path:<8}{format_seconds(seconds):>10}{note}"
                if seconds < math.inf
                else f"{path:<8}   skipped  over the memory limit"
            )
        return "\n".join(lines)


def _arrays(result: Any) -> list[Any]:
    return [part for part in as_tuple(result) if part is not None]


def _differs(first: Any, second: Any, floor: float) -> bool:
    if scipy.sparse.issparse(first):
        if (
            first.nnz
            and first.ndim == 2
            and np.array_equal(first.indptr, second.indptr)
            and np.array_equal(first.indices, second.indices)
        ):
            first, second = first.data, second.data
        else:  # a sum that cancels to 0 in one order only leaves the patterns different
            first, second = first.tocoo(), second.tocoo()
            _, slots = np.unique(np.hstack([first.coords, second.coords]), axis=1, return_inverse=True)
            aligned = np.zeros((2, slots.size), first.dtype)
            aligned[0, slots.ravel()[: first.nnz]], aligned[1, slots.ravel()[first.nnz :]] = first.data, second.data
            first, second = aligned
    if first.dtype.kind != "f":
        return not np.array_equal(first, second)
    # Reordered sums differ by rounding on the scale of their terms, not of each result.
    precision = 4 * float(np.finfo(first.dtype).eps) ** 0.6
    scale = max(float(np.abs(first).max(where=np.isfinite(first), initial=0)), floor)
    return not np.allclose(first, second, rtol=precision, atol=precision * scale, equal_nan=True)


def _check_agreement(name: str, dense: Any, sparse: Any) -> None:
    firsts = _arrays(dense)
    # A gradient that is 0 in theory, such as dq under a mask of one key, is all rounding.
    is_gradients = len(firsts) == 3 and not any(map(scipy.sparse.issparse, firsts))
    floor = max(float(np.abs(part).max(where=np.isfinite(part), initial=0)) for part in firsts) if is_gradients else 0.0
    for number, (first, second) in enumerate(zip(firsts, _arrays(sparse), strict=True)):
        if _differs(first, second, floor):
            raise RuntimeError(
                f"compare: the dense and sparse paths of {name} disagree in result {number}, by more than rounding; "
                "unless linear multiplied a zero by inf or NaN, this is a fault in sparsenn"
            )


def compare_within(budget_seconds: float, op: Callable[..., Any], arguments: dict[str, Any]) -> Comparison:
    calls = {path: partial(op, **arguments, path=path) for path in ("dense", "sparse", "auto")}
    with untraced():
        with trace() as decisions:
            calls["auto"]()
        if not decisions:
            raise TypeError("compare: it times arrays in memory, got a Dask array; pass one computed chunk")
        results = {}
        for path in ("dense", "sparse"):
            try:
                results[path] = calls[path]()
            except MemoryError:
                del calls[path]
        if len(results) == 2:
            _check_agreement(op.__name__, **results)
        results.clear()
        seconds = {"dense": math.inf, "sparse": math.inf} | time_in_turns(calls, budget_seconds)
    decision = decisions[0]
    title = op.__name__ + ("" if decision.density is None else f" at density {decision.density:.3g}")
    return Comparison(seconds, decision.path, title)


def compare(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Comparison:
    """Time `op(*args, **kwargs)` on each path, under one seed. Raises `RuntimeError` if the paths disagree.

    The result prints as a table. It has `.seconds`, with the keys "dense", "sparse" and "auto", and
    `.chosen`, the path that "auto" took. A path that wouldn't fit in memory is skipped, and takes `inf`.

    >>> import scipy.sparse, sparsenn
    >>> sparsenn.compare(sparsenn.relu, scipy.sparse.eye_array(2000, format="csr")).chosen
    'sparse'
    """
    arguments = bind("compare", op, args, kwargs)
    if "path" in arguments:
        raise TypeError(f"compare: it runs every path, so leave out path={arguments['path']!r}")
    if arguments.get("out") is not None:  # the caller's array may be an input, which repeated runs would change
        arguments["out"] = np.empty_like(arguments["out"])
    return compare_within(_BUDGET_SECONDS, op, arguments)
