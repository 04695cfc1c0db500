"""A linear layer with dynamic int16 quantisation: its weight is quantised once, and its input on each call.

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
from ..conv.packing import from_cache_line
from ..products.panels import ceil_divide

_LARGEST_WEIGHT = 1e35  # a row of larger ones might have a scale beyond float32's range
_SMALLEST_QUANTUM = 2.0**-141  # whose stored scale is float32's smallest normal number
_GRID_SHIFT = 52 - 5  # a weight's quantum keeps 5 of float64's mantissa bits, so its multiples are exact in float32
_WEIGHTS_AT_ONCE = 1 << 16
_LINE_CELLS = CACHE_LINE // FLOAT32.itemsize
_HALF_RATE_CPUS = {"haswell", "broadwell", "bdver4", "znver1", "znver2"}  # their `vpmaddwd` has half of FMA's units


def multiplies_faster() -> bool:
    """Return whether this CPU multiplies int16s faster than floats, so that compute-bound products can gain.

    Products of a few rows gain on any CPU, since they are memory-bound, and the weights are half the size.
    """
    _, name, listed = target.cpu()
    features = listed.split(",")
    if "+avx512f" in features:
        return "+avx512vnni" in features
    return "+avx2" in features and name not in _HALF_RATE_CPUS


def pairs_of(inputs: int) -> int:
    return ceil_divide(inputs, 2)


def can_quantise(values: Array, *, inputs: int) -> bool:
    """Return whether a weight with these values is finite, and within the format's limits."""
    with np.errstate(all="ignore"):
        is_in_range = float(values.min()) > -_LARGEST_WEIGHT and float(values.max()) < _LARGEST_WEIGHT
    return is_in_range and inputs <= int16.MAX_INPUTS


def _norms(rows: Array) -> Array:
    norms: Array = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms


def _are_quantised(rows: Array, quanta: Array) -> Array:
    """Return whether each row is already its quantum times integers that are within the format's limits."""
    integers = rows / quanta[:, None]
    are_valid = (integers == np.rint(integers)) & (np.abs(integers) <= int16.MAX_VALUE)
    found: Array = are_valid.all(axis=1) & (_norms(integers) <= int16.MAX_ROUNDED_NORM)
    return found


def _grid_index(values: Array) -> Array:
    """Round positive float64s up to 5 mantissa bits, and number them. Such floats are ordered as their bits are."""
    return -(-values.view(np.int64) >> _GRID_SHIFT)


def _grid_value(indices: Array) -> Array:
    return (indices << _GRID_SHIFT).view(np.float64)


def _quanta(rows: Array) -> Array:
    """Return what the integer 1 stands for in each row of a float64 weight.

    A row that is already quantised keeps its quantum, so that a pickled layer doesn't drift. Quanta lie on a coarse
    grid, and rounding changes a norm so little that the earlier one is at most one point from the one computed here.
    """
    smallest_allowed = np.maximum(np.abs(rows).max(axis=1) / int16.MAX_VALUE, _norms(rows) / int16.MAX_NORM)
    indices = _grid_index(np.maximum(smallest_allowed, _SMALLEST_QUANTUM))
    quanta = _grid_value(indices)
    for offset in (-1, 1):
        neighbours = _grid_value(indices + offset)
        candidates = np.flatnonzero(_are_quantised(rows[:, :8], neighbours))  # most rows fail in their first columns
        confirmed = candidates[_are_quantised(rows[candidates], neighbours[candidates])]
        quanta[confirmed] = neighbours[confirmed]
    return quanta


def quantise_weight(weight: Array) -> Array:
    """Return an (outputs, inputs) weight as float32 cells, (outputs, pairs + 1): `[q0 q1] [q2 q3] ... [scale]`."""
    outputs, inputs = weight.shape
    cells = np.zeros((outputs, pairs_of(inputs) + 1), FLOAT32)
    integers = cells.view(np.int16)[:, :inputs]
    rows_at_once = ceil_divide(_WEIGHTS_AT_ONCE, inputs)
    for first in range(0, outputs, rows_at_once):
        band = slice(first, first + rows_at_once)
        rows = weight[band].astype(np.float64, order="C")
        quanta = _quanta(rows)
        integers[band] = np.rint(rows / quanta[:, None])
        cells[band, -1] = quanta * int16.SCALE_UNIT
    return cells


def dequantise_weight(cells: Array, inputs: int) -> Array:
    """Return the float32 weight that contiguous cells from `quantise_weight` stand for."""
    values: Array = cells.view(np.int16)[:, :inputs] / FLOAT32.type(int16.SCALE_UNIT) * cells[:, -1:]
    return values


def method_for(gather: Gather, packing: Packing, live_share: float | None = None) -> Method:
    """Return the method that quantises a linear layer's input, and multiplies it by a packed int16 weight.

    With a `live_share`, the estimated share of pairs that a register tile needs, it skips the others.
    """
    channels = gather.channels
    rows = gather.width.windows
    pairs = pairs_of(channels.inputs)
    lines = ceil_divide(pairs + 1, _LINE_CELLS) | 1  # an odd number spreads the rows over the cache's sets
    pitch = lines * _LINE_CELLS
    layout = int16.RowLayout(
        channels.inputs, row_stride=gather.width.source_step, input_stride=channels.source_step, pitch=pitch
    )
    on_pairs = matrix_gather(
        rows,
        pairs,
        channels.outputs,
        source_steps=(pitch, 1),
        target_steps=(gather.width.target_step, channels.target_step),
        weight_steps=(0, 0),  # unused, since the weight is packed
    )
    product = engine.by_lists(on_pairs, packing, FLOAT32, live_share, is_int16=True)
    quantising: Work = {"moved": 2 * rows * channels.inputs}  # in two passes

    def prepare(seconds: float) -> PreparedMethod:
        one_thread_seconds = FITTED_THREADS * price_steps(quantising)
        quantise = Launch(int16.quantise_rows, rows, one_thread_seconds)
        multiply = product.prepare(seconds)

        def run(y: Array, source: Array, packed: Array, epilogue: Epilogue) -> None:
            quantised = from_cache_line(np.empty(rows * pitch + _LINE_CELLS, FLOAT32))
            # `PerThread(size=0)` marks it as scratch that all threads share, which a model then keeps in its arena.
            quantise((source, PerThread(quantised, size=0), layout))
            multiply(y, quantised, packed, epilogue)

        return run

    nbytes = product.nbytes + rows * pitch * FLOAT32.itemsize
    return product._replace(work=add_work(product.work, quantising), nbytes=nbytes, prepare=prepare)
