"""What the sparse paths of the pools cost."""

import math

from ..._planning.costs import Model, Work
from ..._storage.forms import Form
from .geometry import Pooling, most_cells
from .methods import chained
from .sparse import has_table

_EVERY = {"overhead": 5e-5, "rows": 3e-9}
_PAIRING = {"pairs": 1e-9, "touched": 2.7e-9, "ranked_words": 1.3e-9, "table_reads": 1.3e-9, "divided": 2.2e-8}
_SUMMING = {"summed": 5e-9, "summed_words": 2e-9}
_SEARCHING = {
    "searched": 4e-9,
    "searched_cells": 1.2e-9,
    "searched_lines": 4e-9,
    "second_inputs": 1e-5,
    "untouched": 1e-9,
}
MAX = Model("max_pool/sparse", **_EVERY, entries=2.8e-9, **_PAIRING, indices=2.5e-9, indexed=4.2e-9)
MAX_BACKWARD = Model("max_pool_backward/sparse", **_EVERY, entries=8e-9, **_PAIRING, **_SUMMING, **_SEARCHING)
AVERAGE = Model("avg_pool/sparse", **_EVERY, entries=3e-9, **_PAIRING)
AVERAGE_BACKWARD = Model("avg_pool_backward/sparse", **_EVERY, entries=1e-8, **_SUMMING)


def mean_overlap(pooling: Pooling) -> float:
    """About how many windows hold a cell."""
    geometry = pooling.geometry
    return min(most_cells(geometry) * geometry.windows / geometry.cells, geometry.overlap)


def _serial_factor(pooling: Pooling) -> float:
    """Rates are for two threads, but one plane is never split."""
    return 2 if pooling.planes == 1 else 1


def pairing_work(pooling: Pooling, entries: float) -> Work:
    geometry = pooling.geometry
    entries, windows = entries * _serial_factor(pooling), pooling.planes * geometry.windows * _serial_factor(pooling)
    pairs = entries * mean_overlap(pooling)
    is_tiling = geometry.overlap == 1 and mean_overlap(pooling) >= 1  # then the entries are the pairs, with no copy
    listing = (
        {"table_reads": entries * geometry.overlap * (not is_tiling)} if has_table(pooling) else {"divided": entries}
    )
    touched = windows * -math.expm1(-pairs / (windows or 1))
    return {"pairs": pairs, "touched": touched, "ranked_words": min(windows / 64, 8 * pairs), **listing}


def summing_work(pooling: Pooling, terms: float) -> Work:
    """Adding gradients by cell."""
    factor, cells = _serial_factor(pooling), pooling.planes * pooling.geometry.cells
    return {"summed": terms * factor, "summed_words": min(cells / 64, 8 * terms) * factor}


def search_work(pooling: Pooling, x: Form, windows: float) -> Work:
    """Finding the winners of so many windows."""
    if x.is_sparse:
        pairing = pairing_work(pooling, x.entries)
        untouched = max(windows * _serial_factor(pooling) - pairing["touched"], 0)
        return pairing | {"second_inputs": 1, "untouched": untouched}
    geometry = pooling.geometry
    cells = windows * most_cells(geometry)
    lines = min(cells / (geometry.width.kernel if geometry.channels == 1 else 1), x.size * x.dtype.itemsize / 64)
    return {"searched": windows, "searched_cells": windows * chained(most_cells(geometry)), "searched_lines": lines}
