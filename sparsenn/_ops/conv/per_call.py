"""The engine's methods as an ordinary op runs them: each call packs its weight, and its epilogue is only the bias."""

from collections.abc import Iterator

from sparsenn_kernels.conv.geometry import Gather, taps_of
from sparsenn_kernels.conv.packing import Packing
from sparsenn_kernels.targets import tuning

from ..._planning.costs import add_work
from ..._storage.operands import DType
from ..._storage.sparse import Array
from ..products.panels import Paneling, ceil_divide, evenly, lanes_for, round_up
from ..products.routes import no_bias
from . import engine
from .geometry import windows_of
from .method import Method, PreparedMethod, cheapest
from .packing import Packer, packer, packing_of

_LIKENESS = 0.2  # of neighbouring windows' zeros, which in an ordinary call may be almost independent


def with_packing(method: Method, packer: Packer, dtype: DType) -> Method:
    """Return a method that runs as `(target, source, weight, bias)`, given one that takes packed weights."""

    def prepare(seconds: float) -> PreparedMethod:
        multiply = method.prepare(seconds)
        plain = engine.epilogue_of(dtype)
        absent = no_bias(dtype)

        def run(target: Array, source: Array, weight: Array, bias: Array) -> None:
            epilogue = plain if bias is absent else plain._replace(bias=bias, has_bias=True)
            multiply(target, source, packer.pack(weight), epilogue)

        return run

    work = add_work(method.work, packer.work)
    return method._replace(work=work, nbytes=method.nbytes + packer.nbytes, prepare=prepare)


def by_lists(gather: Gather, dtype: DType, density: float | None = None) -> Method:
    """Return `engine.by_lists` for one call: dense, or skipping the zeros of a source of this `density`."""
    packing = packing_of(gather, dtype)
    share = None if density is None else engine.live_share(density, windows_of(gather), _LIKENESS)
    return with_packing(engine.by_lists(gather, packing, dtype, share), packer(gather, packing, dtype), dtype)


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


def by_rows(gather: Gather, dtype: DType, density: float) -> Method:
    """Return `engine.by_rows` for one call, in its cheapest layout."""
    return cheapest(
        with_packing(engine.by_rows(gather, packing, dtype, density), packer(gather, packing, dtype), dtype)
        for packing in _skipping_packings(gather, dtype)
    )
