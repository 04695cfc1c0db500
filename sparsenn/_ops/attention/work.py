"""The work that each attention kernel would do, for the dispatcher to price."""

import math
from typing import Literal

from sparsenn_kernels.attention.problem import BLOCK

from ..._planning.costs import Model, Work
from .call import Call
from .pairs import Pairs, lanes_per_query

Strategy = Literal["dense", "few", "sparse", "listed"]  # the last is "sparse" after turning a dense mask into CSR
_CACHED_BYTES = 1 << 19

_MASKED = {"flags": 1e-10, "bias": 2e-10, "busy_runs": 4e-9, "capped": 3e-10}
_TILED = _MASKED | {"overhead": 8e-6, "rows": 5e-9, "row_cells": 1.5e-10, "key_cells": 1.5e-10, "pairs": 1e-10}
_TILED |= {"products": 6e-12, "dropped": 1e-10, "partial": 2e-10, "pattern": 8e-11, "pattern_entries": 1e-9}
_FEW = _TILED | {"key_cells": 1.7e-10, "pairs": 1e-9, "products": 1.5e-11, "partial": 2e-11}
_BY_ROWS = _MASKED | {"overhead": 8e-6, "rows": 5e-8, "row_cells": 6e-11, "key_cells": 1.7e-10, "pairs": 1.8e-9}
_BY_ROWS |= {"products": 3e-11, "dropped": 3e-10, "uncached": 2e-11, "flags": 5e-11, "busy_runs": 1e-8}
_ROUGH: dict[Strategy, Work] = {"dense": _TILED, "few": _FEW, "sparse": _BY_ROWS, "listed": _BY_ROWS}
_READ_ONCE = {"flags", "bias", "busy_runs", "capped", "dropped", "pattern", "pattern_entries"}  # in both directions

FORWARD = {strategy: Model(f"attention/{strategy}", **rates) for strategy, rates in _ROUGH.items()}
BACKWARD: dict[Strategy, Model] = {
    strategy: Model(
        f"attention_backward/{strategy}",
        **{kind: rate * (1 if kind in _READ_ONCE else 2.5) for kind, rate in rates.items()},
    )
    for strategy, rates in _ROUGH.items()
    if strategy != "few"
}


def _mask_work(call: Call, strategy: Strategy, pairs: Pairs) -> Work:
    mask = call.forms.mask
    if mask is None:
        return {}
    if mask.is_sparse:
        return {} if strategy == "sparse" else {"pattern": pairs.banded, "pattern_entries": pairs.allowed}
    if strategy == "listed":
        cells = call.layout.queries * call.layout.keys
        return {"assemblies": 1, "scanned": cells / 2, "found": 4 * pairs.allowed / call.layout.heads}
    runs = pairs.banded / BLOCK
    busy_runs = runs * -math.expm1(-pairs.allowed / (runs or 1)) if strategy == "sparse" else 0
    return {"flags" if mask.dtype.kind == "b" else "bias": pairs.banded, "busy_runs": busy_runs}


def work_of(call: Call, strategy: Strategy, pairs: Pairs, copy_bytes: int, is_backward: bool) -> Work:
    layout = call.layout
    size = call.compute.itemsize / 4
    widths = call.widths * size
    in_tiles = pairs.tiled / lanes_per_query(call)
    visited = {"dense": pairs.tiled, "few": in_tiles}.get(strategy, pairs.allowed)
    key_rows = layout.heads * layout.keys
    if not is_backward:  # which writes a gradient for every key
        key_rows = min(
            key_rows, round(in_tiles / max(min(layout.queries, BLOCK), 1) if strategy in ("dense", "few") else visited)
        )
    work = _mask_work(call, strategy, pairs) | {
        "overhead": 1,
        "expanded": copy_bytes / 4,
        "rows": call.rows,
        "row_cells": call.rows * widths,
        "key_cells": key_rows * widths,
        "pairs": visited,
        "products": visited * widths,
        "dropped": visited if call.options.has_dropout else 0,
        "capped": visited * size if call.softcap else 0,
    }
    if strategy in ("dense", "few"):
        return work | {"partial": pairs.partial * size}
    # Keys and values that don't stay in cache cost more to pick from, unless neighbouring rows share them.
    scattering = min(in_tiles / (pairs.banded or 1), 1) if call.forms.mask is not None else 0
    uncached = max(1 - _CACHED_BYTES / (4 * layout.keys * widths or 1), 0)
    return work | {"uncached": visited * widths * uncached * scattering}
