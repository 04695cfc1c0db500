"""A linear layer on 16-bit integers: its weight is rounded once, and its input on each call.

`sparsenn_kernels.products.int16` describes the format, and why no sum can overflow.
"""

import numpy as np

from sparsenn_kernels.conv.geometry import Gather
from sparsenn_kernels.conv.packing import Packing
from sparsenn_kernels.lang import target
from sparsenn_kernels.lang.memory import CACHE_LINE
from sparsenn_kernels.products import int16
from sparsenn_kernels.products.epilogue import Epilogue
from sparsenn_kernels.runtime.launch import PerThread

from ..._planning.costs import FITTED_THREADS, Work, add_work, price_steps
from ..._runtime.threads import Launch
from ..._storage.operands import FLOAT32
from ..._storage.sparse import Array
from ..conv import engine
from ..conv.geometry import matrix_gather
from ..conv.method import Method, PreparedMethod
from ..products.panels import ceil_divide, round_up

_LARGEST_WEIGHT = 1e35  # a row of larger ones might have a scale beyond float32's range
_SMALLEST_STEP = 2.0**-141  # whose stored scale is float32's smallest normal number
_GRID_SHIFT = 52 - 5  # a weight's step keeps 5 of float64's mantissa bits, so its multiples are exact in float32
_CELLS_AT_ONCE = 1 << 16
_LINE_CELLS = CACHE_LINE // FLOAT32.itemsize
_HALF_RATE_CPUS = {"haswell", "broadwell", "bdver4", "znver1", "znver2"}  # their `vpmaddwd` has half of FMA's units


def multiplies_faster() -> bool:
    """Return whether this CPU multiplies int16s faster than floats, so that compute-bound products can gain.

    Products of a few rows gain on any CPU, since they wait for their weights, which are half the size.
    """
    _, name, listed = target.cpu()
    features = listed.split(",")
    if "+avx512f" in features:
        return "+avx512vnni" in features
    return "+avx2" in features and name not in _HALF_RATE_CPUS


def pairs_of(inputs: int) -> int:
    return ceil_divide(inputs, 2)


def can_round(values: Array, *, inputs: int) -> bool:
    """Return whether a weight with these values is finite, and within the format's limits."""
    with np.errstate(all="ignore"):
        is_in_range = float(values.min()) > -_LARGEST_WEIGHT and float(values.max()) < _LARGEST_WEIGHT
    return is_in_range and inputs <= int16.MAX_INPUTS


def _lengths(rows: Array) -> Array:
    lengths: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return lengths


def _are_rounded(rows: Array, steps: Array) -> Array:
    """Return whether each row is a multiple of its step already, by integers within the format's limits."""
    integers = rows / steps[:, None]
    are_valid = (integers == np.rint(integers)) & (np.abs(integers) <= int16.MAX_VALUE)
    found: Array = are_valid.all(axis=1) & (_lengths(integers) <= int16.MAX_ROUNDED_LENGTH)
    return found


def _steps(rows: Array) -> Array:
    """Return what the integer 1 stands for in each row of a float64 weight.

    Rounding a rounded weight must change nothing, or a pickled layer would drift. Rounding changes a row's length
    by less than the gap between two steps of a coarse grid, so a step that was used before is a neighbour there.
    """
    finest = np.maximum(np.abs(rows).max(axis=1) / int16.MAX_VALUE, _lengths(rows) / int16.MAX_LENGTH)
    grid = -(-np.maximum(finest, _SMALLEST_STEP).view(np.int64) >> _GRID_SHIFT)  # rounded up
    steps: Array = (grid << _GRID_SHIFT).view(np.float64)
    for offset in (-1, 1):
        neighbours = (grid + offset << _GRID_SHIFT).view(np.float64)
        likely = np.flatnonzero(_are_rounded(rows[:, :8], neighbours))
        exact = likely[_are_rounded(rows[likely], neighbours[likely])]
        steps[exact] = neighbours[exact]
    return steps


def rounded_cells(weight: Array) -> Array:
    """Return an (outputs, inputs) weight as float32 cells, (outputs, pairs + 1): pairs of int16s, and then a scale."""
    outputs, inputs = weight.shape
    cells = np.zeros((outputs, pairs_of(inputs) + 1), FLOAT32)
    integers = cells.view(np.int16)[:, :inputs]
    band = ceil_divide(_CELLS_AT_ONCE, inputs)
    for first in range(0, outputs, band):
        rows = weight[first : first + band].astype(np.float64, order="C")
        steps = _steps(rows)
        integers[first : first + band] = np.rint(rows / steps[:, None])
        cells[first : first + band, -1] = steps * int16.SCALE_UNIT
    return cells


def values_of(cells: Array, inputs: int) -> Array:
    """Return the float32 weight that contiguous `rounded_cells` stand for."""
    values: Array = cells.view(np.int16)[:, :inputs] / FLOAT32.type(int16.SCALE_UNIT) * cells[:, -1:]
    return values


def method_for(gather: Gather, packing: Packing, live_share: float | None = None) -> Method:
    """Price rounding the rows of a linear layer's source, and then `engine.by_lists` on their pairs."""
    channels = gather.channels
    rows = gather.width.windows
    pairs = pairs_of(channels.inputs)
    pitch = round_up(pairs + 1, _LINE_CELLS) | _LINE_CELLS  # an odd number of lines spreads rows over the cache's sets
    sizes = int16.Rounding(
        channels.inputs, row_step=gather.width.source_step, input_step=channels.source_step, pitch=pitch
    )
    target_steps = (gather.width.target_step, channels.target_step)
    on_pairs = matrix_gather(
        rows, pairs, channels.outputs, source_steps=(pitch, 1), target_steps=target_steps, weight_steps=(0, 0)
    )
    product = engine.by_lists(on_pairs, packing, FLOAT32, live_share, is_int16=True)
    rounding_work: Work = {"moved": 2 * rows * channels.inputs}

    def prepare(seconds: float) -> PreparedMethod:
        round_rows = Launch(int16.round_rows, rows, FITTED_THREADS * price_steps(rounding_work))
        multiply = product.prepare(seconds)

        def run(y: Array, source: Array, packed: Array, epilogue: Epilogue) -> None:
            memory = np.empty(rows * pitch + _LINE_CELLS, FLOAT32)
            rounded = memory[-memory.ctypes.data % CACHE_LINE // FLOAT32.itemsize :]
            # As a workspace of no size it is one array for all threads, and a recorder gives it a place in its arena.
            round_rows((source, PerThread(rounded, size=0), sizes))
            multiply(y, rounded, packed, epilogue)

        return run

    nbytes = product.nbytes + rows * pitch * FLOAT32.itemsize
    return product._replace(work=add_work(product.work, rounding_work), nbytes=nbytes, prepare=prepare)
