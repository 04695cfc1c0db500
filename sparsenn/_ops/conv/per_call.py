"""The engine's methods as an ordinary op runs them: each call packs its weight, and its epilogue is only the bias."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from sparsenn_kernels.conv.geometry import Gather, taps_of
from sparsenn_kernels.conv.packing import Packing
from sparsenn_kernels.products.epilogue import Epilogue
from sparsenn_kernels.targets import tuning

from ..._planning.costs import add_work
from ..._planning.dispatch import NeedsDensePath
from ..._storage.operands import DType
from ..._storage.sparse import Array
from ..products.corrupt import CORRUPT_WEIGHT
from ..products.panels import Paneling, ceil_divide, evenly, lanes_for, round_up
from ..products.routes import no_bias
from . import engine
from .geometry import windows_of
from .method import Method, PreparedMethod, cheapest
from .packing import Packer, microkernel_packing, packer

_LIKENESS = 0.2  # of neighbouring windows' zeros, which in an ordinary call may be almost independent
_MOST_WINDOWS_ON_THE_FLY = 512
_LARGEST_PACKED_BYTES = 16 << 20
_DEEPEST_WHOLE_TILE = 768  # `by_rows` stages deeper tiles a block at a time, which it does only on the fly


def _epilogue_maker(dtype: DType) -> Callable[[Array], Epilogue]:
    """Return a quick function from a call's bias, which may be `no_bias`, to its epilogue."""
    plain = engine.epilogue_of(dtype)
    absent = no_bias(dtype)
    return lambda bias: plain if bias is absent else plain._replace(bias=bias, has_bias=True)


def with_packing(method: Method, packer: Packer, dtype: DType) -> Method:
    """Return a method that runs as `(target, source, weight, bias)`, given one that takes packed weights."""

    def prepare(seconds: float) -> PreparedMethod:
        multiply = method.prepare(seconds)
        epilogue_for = _epilogue_maker(dtype)
        return lambda target, source, weight, bias: multiply(target, source, packer.pack(weight), epilogue_for(bias))

    work = add_work(method.work, packer.work)
    return method._replace(work=work, nbytes=method.nbytes + packer.nbytes, prepare=prepare)


def _with_unpacked_weight(method: Method, dtype: DType, checks_weight: bool) -> Method:
    """Return a method that runs as `(target, source, weight, bias)`, given one that packs on the fly."""

    def prepare(seconds: float) -> PreparedMethod:
        multiply = method.prepare(seconds)
        epilogue_for = _epilogue_maker(dtype)

        def run(target: Array, source: Array, weight: Array, bias: Array) -> None:
            non_finite = np.zeros(1, np.int64)
            multiply(target, source, weight, epilogue_for(bias), non_finite)
            if checks_weight and non_finite[0]:
                raise NeedsDensePath(CORRUPT_WEIGHT)

        return run

    return method._replace(prepare=prepare)


def _packs_on_the_fly(gather: Gather, dtype: DType, deepest_packed: float = math.inf) -> bool:
    """Return whether to spare the weight a trip through memory, at the price of packing it once for each tile."""
    channels = gather.channels
    weight_bytes = channels.groups * channels.inputs * channels.outputs * dtype.itemsize
    is_large = weight_bytes > _LARGEST_PACKED_BYTES or channels.inputs > deepest_packed
    return taps_of(gather) == 1 and (is_large or windows_of(gather) <= _MOST_WINDOWS_ON_THE_FLY)


def by_lists(gather: Gather, dtype: DType, density: float | None = None, *, checks_weight: bool = False) -> Method:
    """Return `engine.by_lists` for one call: dense, or skipping the zeros of a source of this `density`."""
    packing = microkernel_packing(gather, dtype)
    share = None if density is None else engine.live_share(density, windows_of(gather), _LIKENESS)
    if _packs_on_the_fly(gather, dtype):
        method = engine.by_lists(gather, packing, dtype, share, on_the_fly=True)
        return _with_unpacked_weight(method, dtype, checks_weight)
    method = engine.by_lists(gather, packing, dtype, share)
    return with_packing(method, packer(gather, packing, dtype, checks_weight=checks_weight), dtype)


def can_spread(gather: Gather) -> bool:
    """Return whether the taps along the width can lie side by side among the columns."""
    return gather.width.taps > 1 and gather.width.stride == gather.width.dilation == 1


def _chunked(gather: Gather, *, unit: int, spread: int, chunk: int, strip: int) -> Packing:
    depth = taps_of(gather) // spread * gather.channels.inputs
    chunks = ceil_divide(gather.channels.outputs, chunk)
    return Packing(unit=unit, spread=spread, depth=depth, chunk=chunk, chunks=chunks, strip=strip)


def by_spread_taps(gather: Gather, dtype: DType) -> Method:
    """Return a dense method for few outputs, in which the taps along the width share each load of an input."""
    lanes = lanes_for(dtype)
    taps = gather.width.taps
    chunk = round_up(gather.channels.outputs, lanes)
    strip = evenly(taps * chunk, tuning().tile_registers * lanes, lanes)
    packing = _chunked(gather, unit=lanes, spread=taps, chunk=chunk, strip=strip)
    return with_packing(engine.by_rows(gather, packing, dtype, density=None), packer(gather, packing, dtype), dtype)


def _skipping_packings(gather: Gather, dtype: DType) -> Iterator[Packing]:
    """Yield the layouts that suit `by_rows`, whose panels are as wide as one row's sums can be."""
    outputs = gather.channels.outputs
    unit = 2 * lanes_for(dtype)

    def panel_width(columns: int) -> int:
        return Paneling.of(columns, dtype, skips=True).width

    yield _chunked(gather, unit=unit, spread=1, chunk=panel_width(outputs), strip=panel_width(outputs))
    if can_spread(gather):
        taps = gather.width.taps
        for chunk in {unit, evenly(outputs, panel_width(1 << 30), unit)}:
            yield _chunked(gather, unit=unit, spread=taps, chunk=chunk, strip=panel_width(taps * chunk))


def by_rows(gather: Gather, dtype: DType, density: float, *, checks_weight: bool = False) -> Method:
    """Return `engine.by_rows` for one call, in its cheapest layout."""

    def method_for(packing: Packing) -> Method:
        if _packs_on_the_fly(gather, dtype, deepest_packed=_DEEPEST_WHOLE_TILE):
            method = engine.by_rows(gather, packing, dtype, density, on_the_fly=True)
            return _with_unpacked_weight(method, dtype, checks_weight)
        method = engine.by_rows(gather, packing, dtype, density)
        return with_packing(method, packer(gather, packing, dtype, checks_weight=checks_weight), dtype)

    return cheapest(map(method_for, _skipping_packings(gather, dtype)))
