"""The product engine: the loops that multiply dense storage by packed weights.

    quote   by_lists(gather, packing, ...) or by_rows(...): a Method, with its seconds and its bytes
    pack    packer(gather, packing, ...).pack(weight)
    run     method.prepare(seconds)(target, source, packed, epilogue)

An ordinary call packs and runs, and a frozen layer packs once. Both loops read the same packing.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.conv import forward, sharing
from sparsenn_kernels.conv.geometry import Gather, taps_of
from sparsenn_kernels.conv.packing import Packing, pack_weights
from sparsenn_kernels.lang.memory import CACHE_LINE
from sparsenn_kernels.products import lists
from sparsenn_kernels.products.epilogue import Epilogue, finishing
from sparsenn_kernels.products.panels import WORD
from sparsenn_kernels.targets import tuning

from ..._planning.costs import Work, add_work, price_steps
from ..._runtime.thread_count import get_num_threads
from ..._runtime.threads import Launch
from ..._storage.operands import DType
from ..._storage.sparse import Array
from ..drivers.routes import scaled
from ..products.panels import (
    SKIPPING,
    SMALLEST_JOB,
    TILES,
    WANTED_JOBS,
    Paneling,
    block_cells,
    ceil_divide,
    copy_work,
    evenly,
    lanes_for,
    round_up,
)
from ..products.routes import no_bias
from ..products.workers import Workers, with_tables, workspace_bytes
from .geometry import windows_of
from .method import Method, PreparedMethod, cheapest
from .tiling import in_place_tiling, panels_of, run_length, table_bytes, tiling_for

EVERY_INPUT, LIVE_INPUTS = TILES.named("engine/every_input"), TILES.named("engine/live_inputs")
SPREAD = TILES.named("engine/spread")
_MOST_WINDOWS, _FEWEST_WINDOWS = 256, 96  # in a tile, over which each panel's first reading is spread
_SHALLOWEST_BLOCK, _CHUNK_REGISTERS = 128, 8


@dataclass(frozen=True, slots=True)
class Prepared:
    """A gather that is ready to run. All their kernels start with the same five parameters."""

    workers: Workers
    gather: Gather
    own: tuple[Any, ...]

    def __call__(self, target: Any, source: Any, packed: Any, epilogue: Epilogue) -> None:
        self.workers(self.gather, source, packed, epilogue, target, *self.own)


@lru_cache
def _finishing_address(activation: str | None, dtype: DType) -> int:
    return finishing(activation).address(element=dtype)


def epilogue_of(
    dtype: DType, activation: str | None = None, scale: Any = None, bias: Any = None, residual: Any = None
) -> Epilogue:
    arrays = [no_bias(dtype) if array is None else array for array in (scale, bias, residual)]
    address = _finishing_address(activation, dtype)
    return Epilogue(address, *arrays, scale is not None, bias is not None, residual is not None)  # type: ignore[call-arg, arg-type]


class Packer(NamedTuple):
    work: Work
    nbytes: int
    pack: Callable[[Any], Any]


AS_IT_LIES = Packer({}, 0, lambda weight: weight)


def chunk_outputs(dtype: DType) -> int:
    return _CHUNK_REGISTERS * lanes_for(dtype)


def packing_of(gather: Gather, dtype: DType, widest: int = 0) -> Packing:
    """In equal chunks, by default as wide as `by_rows` likes them. A register tile reads part of one."""
    lanes, channels = lanes_for(dtype), gather.channels
    chunk = min(round_up(channels.outputs, lanes), round_up(widest, lanes) or chunk_outputs(dtype))
    depth, unit = taps_of(gather) * channels.inputs, 1 << chunk.bit_length()
    return Packing(unit, 1, depth, chunk, ceil_divide(channels.outputs, chunk), chunk)


def packer(gather: Gather, packing: Packing, dtype: DType) -> Packer:
    channels, lanes = gather.channels, lanes_for(dtype)
    size = channels.groups * packing.chunks * packing.depth * packing.spread * packing.chunk
    steps, sides = (channels.input_step, channels.output_step), (channels.inputs, min(channels.outputs, lanes))
    cells = channels.groups * taps_of(gather) * channels.inputs * channels.outputs
    work = copy_work(cells, dtype, (0, 1), steps, sides)
    launch = Launch(pack_weights, channels.groups * packing.chunks * packing.chunk // lanes, price_steps(work))

    def pack(weight: Array) -> Array:
        launch((gather, weight, packed := np.empty(size + CACHE_LINE, dtype), packing))
        return packed

    return Packer(work, size * dtype.itemsize, pack)


def for_one_call(method: Method, packer: Packer, dtype: DType) -> Method:
    """As an ordinary op runs it: `(target, source, weight, bias)`."""

    def prepare(seconds: float) -> PreparedMethod:
        run, pack, plain, nothing = method.prepare(seconds), packer.pack, epilogue_of(dtype), no_bias(dtype)
        return lambda target, source, weight, bias: run(
            target, source, pack(weight), plain if bias is nothing else plain._replace(bias=bias, has_bias=True)
        )

    return method._replace(
        work=add_work(method.work, packer.work), nbytes=method.nbytes + packer.nbytes, prepare=prepare
    )


def _fewest_tiles(gather: Gather, packing: Packing, dtype: DType) -> int:
    """For the threads. It follows from the problem alone, since a window's neighbours decide which zeros it skips."""
    columns = packing.chunks * gather.channels.groups
    products = windows_of(gather) * packing.depth * packing.spread * packing.chunk * columns / lanes_for(dtype)
    for_threads = ceil_divide(min(WANTED_JOBS, int(products / SMALLEST_JOB) + 1), columns)
    tiles = min(for_threads, ceil_divide(windows_of(gather), _FEWEST_WINDOWS))
    return max(tiles - tiles % 2, 1)


def _most_staged(packing: Packing, dtype: DType) -> int:
    """A tile that meets few weights gains nothing from size, and the next must fit beside it."""
    weights = packing.depth * packing.spread * packing.chunk * packing.chunks
    return min(max(2 * weights, block_cells(dtype) // 4), 3 * block_cells(dtype) // 2)


def even_chunks(fewest: int, strips: int, others: int) -> int:
    """Cuts the strips until the threads get equal shares, or so many that it doesn't matter."""
    chunks, threads = fewest, get_num_threads()
    while chunks < strips and chunks * others < 8 * threads and (chunks * others % threads or strips % chunks):
        chunks += 1
    return chunks


def by_lists(gather: Gather, packing: Packing, dtype: DType, live_share: float | None = None) -> Method:
    """Dense, or skipping the inputs that are zero in a whole register tile, if about `live_share` of them aren't."""
    channels, height, fewest = gather.channels, tuning().tile_rows, _fewest_tiles(gather, packing, dtype)
    in_place = in_place_tiling(gather, _MOST_WINDOWS, fewest)
    tiling = in_place or tiling_for(
        gather, _MOST_WINDOWS, channels.inputs, _most_staged(packing, dtype), fewest, height
    )

    # A block of weights shares the cache with the next. Its depth decides the rounding, so it ignores the threads.
    weights, lanes = block_cells(dtype) // 4, lanes_for(dtype)
    block = evenly(packing.depth, max(min(weights // channels.outputs, lists.MAX_LIST_LENGTH), _SHALLOWEST_BLOCK), 16)
    widest = tuning().tile_registers * lanes
    strip = evenly(channels.outputs, widest, lanes) if packing.chunks == 1 else widest
    strips, most_strips = (
        ceil_divide(channels.outputs, strip),
        max(weights // max(block, _SHALLOWEST_BLOCK) // strip, 1),
    )
    chunks = even_chunks(ceil_divide(strips, most_strips), strips, tiling.tiles * channels.groups)
    pitch, skips = ceil_divide(strips, chunks) * strip + lanes, live_share is not None
    jobs = sharing.Jobs(tiling.tiles, chunks, strip, height, tiling.windows, pitch, tiling.staged, skips)
    count, workspaces = tiling.tiles * channels.groups * chunks, sharing.workspace(jobs, dtype)

    rows = tiling.tiles * channels.groups * (tiling.windows + 1)
    registers, inputs = ceil_divide(channels.outputs, lanes), packing.depth * (live_share or 1)
    width = 0.8 * (registers + strips)  # a strip's broadcasts cost as much as one more register, a fifth of a wide tile
    work = add_work(
        {"overhead": 1, "jobs": count, "products": rows * inputs * width, "steps": rows * inputs * strips},
        {"sums": rows * registers * ceil_divide(packing.depth, block)},
        {"scanned": scaled(dtype, channels.groups * inputs * channels.outputs)},  # the weights, read at least once
        {} if live_share is None else {"marked": scaled(dtype, rows * packing.depth * chunks)},
        {} if in_place else tiling.source_work(channels.inputs, channels.groups, dtype),
        tiling.target_work(min(pitch, channels.outputs), rows * channels.outputs, dtype),
    )

    def prepare(seconds: float) -> Prepared:
        loops = lists.microkernel_table(dtype, {strip, round_up(channels.outputs - (strips - 1) * strip, lanes)})
        blocks, set_bits = (
            panels_of(tiling.gather, 1, block, block, True, True),
            lists.set_bits(packing.chunk * dtype.itemsize),
        )
        workers = Workers(sharing.gather_by_lists, count, seconds, *workspaces)
        return Prepared(workers, tiling.gather, (packing, blocks, jobs, loops, set_bits))

    model = EVERY_INPUT if live_share is None else LIVE_INPUTS
    return Method(model, work, workspace_bytes(count, *workspaces), prepare, table_bytes(tiling.gather, 1, block))


def live_share(density: float, windows: int, likeness: float) -> float:
    """Of a register tile's inputs. With a `likeness` of 0 its windows' zeros are independent, and with 1 the same."""
    rows = min(windows, tuning().tile_rows)
    return max(1 - math.pow(1 - density, 1 + (rows - 1) * (1 - likeness)), 1e-3)


def by_rows(gather: Gather, packing: Packing, dtype: DType, density: float | None) -> Method:
    """Each window skips its own zeros. With no `density` nothing is skipped, which only a spread packing repays."""
    channels, spread, chunk = gather.channels, packing.spread, packing.chunk
    paneling, skips = Paneling.skipping(lanes_for(dtype), spread * chunk, packing.strip, dtype), density is not None
    if density is None:
        paneling, density = Paneling.dense(spread * chunk, packing.strip, dtype), 1.0
    fewest = _fewest_tiles(gather, packing, dtype)
    tiling = tiling_for(gather, _MOST_WINDOWS, channels.inputs, _most_staged(packing, dtype), fewest)
    gather, gap, jobs = tiling.gather, spread - 1, tiling.tiles * channels.groups * packing.chunks
    is_large = channels.groups * packing.chunks * packing.depth * spread * chunk > 2 * block_cells(dtype)
    room = forward.Room(
        tiling.staged, tiling.windows + (tiling.lines + 1) * gap, is_large, tiling.lies_as_staged, skips
    )
    workspaces = with_tables(forward.workspace(packing, room), dtype)

    halo = gap / gather.width.tile if gather.width.tile < gather.width.windows else 0
    rows, run = windows_of(gather) * channels.groups * (1 + halo), run_length(gather, spread)
    whole_chunks, last_chunk = divmod(channels.outputs, chunk)
    last_paneling = paneling._replace(columns=spread * min(round_up(last_chunk, packing.unit), chunk))
    work = add_work(
        {"overhead": 2, "jobs": jobs, "marked": scaled(dtype, skips * tiling.tiles * channels.groups * tiling.staged)},
        paneling.work(rows * whole_chunks, packing.depth, density, run) if whole_chunks else {},
        last_paneling.work(rows, packing.depth, density, run) if last_chunk else {},
        {} if room.is_in_place else tiling.source_work(channels.inputs, channels.groups, dtype),
        tiling.target_work(
            min(chunk, channels.outputs), windows_of(gather) * channels.groups * channels.outputs, dtype
        ),
    )

    def prepare(seconds: float) -> Prepared:
        panels = panels_of(gather, spread, paneling.depth, WORD if skips else paneling.depth, False)
        exact = paneling._replace(is_one_word=len(panels.segments) == panels.number)
        loops = exact.loops(dtype, density, spread * chunk, last_paneling.columns)
        return Prepared(
            Workers(forward.gather_by_panels, jobs, seconds, *workspaces), gather, (packing, panels, room, loops)
        )

    return Method(
        SKIPPING if skips else SPREAD,
        work,
        workspace_bytes(jobs, *workspaces),
        prepare,
        table_bytes(gather, spread, WORD),
    )


def _wide_packings(gather: Gather, dtype: DType) -> Iterator[Packing]:
    """Those that suit `by_rows` best, for a call that packs for itself."""
    outputs, width, unit = gather.channels.outputs, gather.width, 2 * lanes_for(dtype)
    depth, strip = taps_of(gather) * gather.channels.inputs, Paneling.of(True, outputs, dtype).width
    yield Packing(unit, 1, depth, strip, ceil_divide(outputs, strip), strip)
    if can_spread(gather):
        for chunk in {unit, evenly(outputs, Paneling.of(True, 1 << 30, dtype).width, unit)}:
            strip = Paneling.of(True, width.taps * chunk, dtype).width
            yield Packing(unit, width.taps, depth // width.taps, chunk, ceil_divide(outputs, chunk), strip)


def listing(gather: Gather, dtype: DType, density: float | None = None) -> Method:
    """`by_lists` for one call, whose zeros may be independent."""
    packing, share = (
        packing_of(gather, dtype),
        None if density is None else live_share(density, windows_of(gather), 0.2),
    )
    return for_one_call(by_lists(gather, packing, dtype, share), packer(gather, packing, dtype), dtype)


def can_spread(gather: Gather) -> bool:
    return gather.width.taps > 1 and gather.width.stride == gather.width.dilation == 1


def spreading(gather: Gather, dtype: DType) -> Method:
    """A dense call with few outputs, where each input would be loaded for too few products unless taps share it."""
    lanes, taps = lanes_for(dtype), gather.width.taps
    chunk, depth = round_up(gather.channels.outputs, lanes), taps_of(gather) // taps * gather.channels.inputs
    packing = Packing(lanes, taps, depth, chunk, 1, evenly(taps * chunk, tuning().tile_registers * lanes, lanes))
    return for_one_call(by_rows(gather, packing, dtype, None), packer(gather, packing, dtype), dtype)


def row_by_row(gather: Gather, dtype: DType, density: float) -> Method:
    """`by_rows` for one call."""
    return cheapest(
        for_one_call(by_rows(gather, packing, dtype, density), packer(gather, packing, dtype), dtype)
        for packing in _wide_packings(gather, dtype)
    )
