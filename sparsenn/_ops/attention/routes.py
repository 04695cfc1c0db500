"""The two routes of an attention call, and the work that each would do."""

import math
from collections.abc import Callable, Hashable
from typing import Any

from sparsenn_kernels.attention.problem import BLOCK

from ..._costs import Work
from ..._dispatch import Choice, Route, choose
from ..._storage.sparse import Shape, Sparse
from .call import Call, Pairs

_CACHED_BYTES = 1 << 19


def _work(call: Call, path: str, pairs: Pairs) -> Work:
    layout, size = call.layout, call.compute.itemsize / 4
    widths = (layout.width + layout.value_width) * size
    visited = pairs.tiled if path == "dense" else pairs.allowed
    work = {
        "calls": 1.0,
        "rows": call.rows,
        "row_cells": call.rows * widths,
        "key_cells": layout.heads * layout.keys * widths,
    }
    work |= {"pairs": visited, "products": visited * widths, "dropped": visited if call.dropout.threshold else 0}
    if isinstance(call.mask, Sparse):
        work |= {"pattern": pairs.banded, "pattern_entries": pairs.allowed} if path == "dense" else {}
    elif call.mask is not None and path == "sparse" and call.lists_mask_once:
        work |= {"listings": 1, "listed": call.mask.size, "listed_entries": pairs.allowed / layout.heads}
    elif call.mask is not None:
        runs = pairs.banded / BLOCK
        work["flags" if call.mask.dtype.kind == "b" else "bias"] = pairs.banded
        work["busy_runs"] = runs * -math.expm1(-pairs.allowed / (runs or 1))
    if path == "dense":
        return work | {"partial": pairs.partial * size}
    # Keys and values that don't stay in cache cost more to pick from, unless neighbouring rows share them.
    is_scattered = pairs.tiled / (pairs.banded or 1) * (call.mask is not None)
    uncached = max(1 - _CACHED_BYTES / (4 * layout.keys * widths or 1), 0)
    return work | {"uncached": visited * widths * uncached * is_scattered}


def _likeness(call: Call) -> Hashable:
    """All that `_work` reads."""
    layout, mask = call.layout, call.mask
    sizes = (layout.heads, layout.queries, layout.keys, layout.width, layout.value_width)
    kind = None if mask is None else (isinstance(mask, Sparse), mask.size, mask.dtype, call.lists_mask_once)
    return sizes, kind, call.compute, call.dropout.threshold > 0, call.pairs


def choose_route(
    call: Call, model: str, path: str, run: Callable[[str], Any], nbytes: Callable[[str], float], shape: Shape
) -> Choice:
    likeness = (model, _likeness(call)) if call.is_restricted else None
    return choose(path, _routes(call, model, run, nbytes), shape, likeness=likeness)


def _routes(call: Call, model: str, run: Callable[[str], Any], nbytes: Callable[[str], float]) -> list[Route]:
    density: float | Callable[[], float] | None = None
    if isinstance(call.mask, Sparse):
        density = call.mask.entries / max(call.mask.size, 1)
    elif call.mask is not None:
        density = lambda: call.pairs.allowed / max(call.rows * call.layout.keys, 1)  # noqa: E731

    def is_bound(path: str, share: float) -> bool:
        """Whether the dispatcher is asking for the least that the sparse path could cost."""
        return path == "sparse" and callable(density) and share == 0

    def route(path: str) -> Route:
        priced = "sparse" if call.is_by_rows else path
        return Route(
            path,
            f"{model}/{priced}",
            lambda: run(path),
            lambda share: _work(call, priced, call.pairs._replace(allowed=0) if is_bound(path, share) else call.pairs),
            lambda _: call.base_bytes + nbytes(path),
            density if path == "sparse" else None,
            can_win=path == "dense" or (call.is_restricted and not call.is_by_rows),
        )

    return [route("dense"), route("sparse")]
