"""The product engine: the loops that multiply dense storage by packed weights.

    price   method = by_lists(gather, packing, ...), or by_rows(...)
    pack    packed = packing.packer(gather, packing, ...).pack(weight)
    run     method.prepare(seconds)(target, source, packed, epilogue)

An ordinary call packs and runs (`per_call`), and a frozen layer packs once. Both loops read the same packing.

A weight of one tap can instead be packed `on_the_fly`, a block at a time, by the thread that is about to use it. Such a
method runs as `(target, source, weight, epilogue, non_finite)`. It needs a packing whose chunks are single strips.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from sparsenn_kernels.conv import list_jobs
from sparsenn_kernels.conv.by_lists import Routines, gather_by_lists
from sparsenn_kernels.conv.by_rows import RowBlocking, gather_by_panels, workspace
from sparsenn_kernels.conv.geometry import Gather, taps_of
from sparsenn_kernels.conv.list_jobs import Blocking
from sparsenn_kernels.conv.packing import Packing
from sparsenn_kernels.products import int16, lists
from sparsenn_kernels.products.epilogue import Epilogue, finishing
from sparsenn_kernels.products.panels import WORD
from sparsenn_kernels.targets import tuning

from ..._planning.costs import FITTED_THREADS, Work, add_work
from ..._runtime.thread_count import get_num_threads
from ..._storage.operands import DType
from ..drivers.routes import scaled
from ..products.panels import (
    SKIPPING,
    SMALLEST_JOB,
    TILES,
    WANTED_JOBS,
    Paneling,
    block_cells,
    ceil_divide,
    evenly,
    lanes_for,
    round_up,
)
from ..products.routes import no_bias
from ..products.workers import Workers, with_tables, workspace_bytes
from .geometry import windows_of
from .method import Method
from .packing import chunk_outputs, packing_work
from .tiling import Tiling, in_place_tiling, panels_of, run_length, table_bytes, tiling_for

EVERY_INPUT = TILES.named("engine/every_input")
LIVE_INPUTS = TILES.named("engine/live_inputs")
SPREAD = TILES.named("engine/spread")

# The bounds of mc, the windows in a tile. Each weight comes from memory once for a tile, so small tiles wait for it.
_MOST_WINDOWS = 256
_FEWEST_WINDOWS = 96
UNUSED_FLAG = np.zeros(1, np.int64)  # for `non_finite`, which is written only while skipping zeros on the fly


@dataclass(frozen=True, slots=True)
class Prepared:
    """A gather that is ready to run. All their kernels start with the same five parameters."""

    workers: Workers
    gather: Gather
    arguments: tuple[Any, ...]  # the kernel's further parameters

    def __call__(self, target: Any, source: Any, packed: Any, epilogue: Epilogue, *more: Any) -> None:
        self.workers(self.gather, source, packed, epilogue, target, *self.arguments, *more)


@lru_cache
def _finishing_address(activation: str | None, dtype: DType) -> int:
    return finishing(activation).address(element=dtype)


def epilogue_of(
    dtype: DType, activation: str | None = None, scale: Any = None, bias: Any = None, residual: Any = None
) -> Epilogue:
    """Return the epilogue `activation(sums * scale + bias + residual)`, of which any part may be None."""
    unused = no_bias(dtype)
    return Epilogue(
        routine=_finishing_address(activation, dtype),
        scale=unused if scale is None else scale,
        bias=unused if bias is None else bias,
        residual=unused if residual is None else residual,
        has_scale=scale is not None,
        has_bias=bias is not None,
        has_residual=residual is not None,
    )


def _group_weights(packing: Packing) -> int:
    """Return the number of one group's packed weights."""
    return packing.chunks * packing.depth * packing.spread * packing.chunk


def _fewest_tiles(gather: Gather, packing: Packing, dtype: DType) -> int:
    """Return how many tiles it takes to keep the threads busy.

    It follows from the problem alone, not the thread count, since a window's neighbours decide which zeros it skips.
    """
    groups = gather.channels.groups
    products = windows_of(gather) * groups * _group_weights(packing) / lanes_for(dtype)
    wanted_jobs = min(WANTED_JOBS, int(products / SMALLEST_JOB) + 1)
    parts = packing.chunks
    if packing.spread == 1:  # narrow chunks are multiplied a few at a time
        parts = min(parts, ceil_divide(gather.channels.outputs, chunk_outputs(dtype)))
    tiles = min(ceil_divide(wanted_jobs, parts * groups), ceil_divide(windows_of(gather), _FEWEST_WINDOWS))
    return max(tiles - tiles % 2, 1)


def _staged_tiling(gather: Gather, packing: Packing, dtype: DType, line_unit: int = 1) -> Tiling:
    """Return tiles whose copies fit the L2 cache. One that meets few weights gains nothing from its size."""
    cache = block_cells(dtype)
    return tiling_for(
        gather,
        most_windows=_MOST_WINDOWS,
        pitch=gather.channels.inputs,
        most_staged=min(max(2 * _group_weights(packing), cache // 4), 3 * cache // 2),
        fewest_tiles=_fewest_tiles(gather, packing, dtype),
        unit=line_unit,
    )


def balanced_parts(fewest: int, strips: int, jobs_per_part: int, threads: int) -> int:
    """Return how many parts to cut the strips into, so that the threads get equal shares, or very many jobs."""
    parts = fewest
    while parts < strips and parts * jobs_per_part < 8 * threads:
        if parts * jobs_per_part % threads == 0 and strips % parts == 0:
            break
        parts += 1
    return parts


def _for_thread_count(method_for: Callable[[int], Method]) -> Method:
    """Return the method for the threads in use, at its price for `FITTED_THREADS`.

    The price picks the route, and so the rounding, which must not depend on the thread count.
    """
    priced = method_for(FITTED_THREADS)
    if get_num_threads() <= FITTED_THREADS:
        return priced
    return method_for(get_num_threads())._replace(work=priced.work)


def _block_weights(dtype: DType) -> int:
    """Return how many weights a block may have."""
    return tuning().weight_block_bytes // dtype.itemsize


def _block_depth(gather: Gather, dtype: DType) -> int:
    """Return kc. It decides how sums are rounded, so it ignores the thread count."""
    deepest = min(_block_weights(dtype) // gather.channels.outputs, lists.MAX_LIST_LENGTH)
    return evenly(taps_of(gather) * gather.channels.inputs, max(deepest, tuning().smallest_kc), 16)


def _is_one_wide_row(gather: Gather, packing: Packing, dtype: DType) -> bool:
    """Return whether the register tile is 1 x a whole chunk, which reads a single row's weights as one stream."""
    return windows_of(gather) == 1 and packing.chunk == chunk_outputs(dtype)


def _microkernels(gather: Gather, packing: Packing, nr: int, cell: DType) -> Any:
    """Return the table of the microkernels that a product needs."""
    lanes = lanes_for(cell)
    if _is_one_wide_row(gather, packing, cell):  # the last chunk is padded in full, so one width serves
        return np.full((nr // lanes + 1, 2), lists.microkernel_address(cell, mr=1, registers=nr // lanes), np.int64)
    return lists.microkernel_table(cell, {nr, round_up(gather.channels.outputs % nr, lanes)})


def _list_blocking(
    tiling: Tiling, packing: Packing, dtype: DType, kc: int, threads: int, *, skips_zeros: bool, on_the_fly: bool
) -> Blocking:
    channels = tiling.gather.channels
    lanes = lanes_for(dtype)
    nr = min(tuning().tile_registers * lanes, packing.chunk)
    if _is_one_wide_row(tiling.gather, packing, dtype):
        nr = packing.chunk
    elif packing.chunks == 1:
        nr = evenly(channels.outputs, nr, lanes)
    strips = ceil_divide(channels.outputs, nr)
    most_strips = max(_block_weights(dtype) // max(kc, tuning().smallest_kc) // nr, 1)
    parts = balanced_parts(ceil_divide(strips, most_strips), strips, tiling.tiles * channels.groups, threads)
    widest_part = ceil_divide(strips, parts) * nr
    return Blocking(
        tiles=tiling.tiles,
        parts=parts,
        mc=tiling.windows,
        mr=tuning().tile_rows,
        nr=nr,
        sums_pitch=widest_part + lanes,  # one register more, to spread rows over the cache's sets
        staged=tiling.staged,
        packed_block=kc * widest_part if on_the_fly else 0,
        skips_zeros=skips_zeros,
    )


def _repacking_work(tiling: Tiling, dtype: DType) -> Work:
    """Return the work of packing on the fly, which each tile does anew."""
    return {kind: amount * tiling.tiles for kind, amount in packing_work(tiling.gather, dtype).items()}


def _list_work(tiling: Tiling, blocking: Blocking, depth: int, kc: int, live_share: float, dtype: DType) -> Work:
    channels = tiling.gather.channels
    rows = tiling.tiles * channels.groups * (tiling.windows + 1)
    listed = depth * live_share
    registers = ceil_divide(channels.outputs, lanes_for(dtype))
    strips = ceil_divide(channels.outputs, blocking.nr)
    width = 0.8 * (registers + strips)  # a strip's broadcasts cost as much as one more register, a fifth of a wide tile
    stagings = channels.groups * (2 if tiling.tiles == 1 < blocking.parts else 1)  # each thread stages a lone tile
    work: Work = {
        "overhead": 1,
        "jobs": tiling.tiles * channels.groups * blocking.parts,
        "products": rows * listed * width,
        "steps": rows * listed * strips,
        "sums": rows * registers * ceil_divide(depth, kc),
        "scanned": scaled(dtype, channels.groups * listed * channels.outputs),  # the weights, read at least once
    }
    return add_work(
        work,
        {"marked": scaled(dtype, rows * depth * blocking.parts)} if blocking.skips_zeros else {},
        tiling.source_work(channels.inputs, stagings, dtype) if blocking.staged else {},
        _repacking_work(tiling, dtype) if blocking.packed_block else {},
        tiling.target_work(min(blocking.sums_pitch, channels.outputs), rows * channels.outputs, dtype),
    )


def by_lists(
    gather: Gather,
    packing: Packing,
    dtype: DType,
    live_share: float | None = None,
    *,
    on_the_fly: bool = False,
    is_int16: bool = False,
) -> Method:
    """Price `gather_by_lists`: dense, or given a `live_share`, skipping the inputs that a whole register tile lacks.

    If it `is_int16`, the source and the weight are pairs of integers, as `frozen.int16` makes them.
    """
    return _for_thread_count(
        partial(_by_lists, gather, packing, dtype, live_share, on_the_fly=on_the_fly, is_int16=is_int16)
    )


def _by_lists(
    gather: Gather,
    packing: Packing,
    dtype: DType,
    live_share: float | None,
    threads: int,
    *,
    on_the_fly: bool,
    is_int16: bool,
) -> Method:
    tiling = in_place_tiling(gather, _MOST_WINDOWS, _fewest_tiles(gather, packing, dtype))
    if tiling is None:
        tiling = _staged_tiling(gather, packing, dtype, line_unit=tuning().tile_rows)
    kc = _block_depth(gather, dtype)
    blocking = _list_blocking(
        tiling, packing, dtype, kc, threads, skips_zeros=live_share is not None, on_the_fly=on_the_fly
    )
    jobs = tiling.tiles * gather.channels.groups * blocking.parts
    workspaces = list_jobs.workspaces(blocking, dtype)

    def prepare(seconds: float) -> Prepared:
        cell = np.dtype(np.int32) if is_int16 else dtype
        routines = Routines(
            microkernels=_microkernels(gather, packing, blocking.nr, cell),
            list_live_inputs=lists.list_live_inputs.address(element=cell),
            compaction_table=lists.compaction_table(packing.chunk * dtype.itemsize),
            scale_sums=int16.dequantise_sums.address() if is_int16 else 0,
        )
        blocks = panels_of(tiling.gather, kc, splits_segments=True, for_lists=True)
        workers = Workers(gather_by_lists, jobs, seconds, *workspaces)
        flag = () if on_the_fly else (UNUSED_FLAG,)
        return Prepared(workers, tiling.gather, (packing, blocks, blocking, routines, *flag))

    return Method(
        model=LIVE_INPUTS if blocking.skips_zeros else EVERY_INPUT,
        work=_list_work(tiling, blocking, packing.depth, kc, live_share or 1, dtype),
        nbytes=workspace_bytes(jobs, *workspaces),
        prepare=prepare,
        table_bytes=table_bytes(tiling.gather, kc),
    )


def live_share(density: float, windows: int, likeness: float) -> float:
    """Estimate the share of the inputs that are nonzero in any row of a register tile.

    With a `likeness` of 0 the rows' zeros are independent, and with 1 they are the same.
    """
    rows = min(windows, tuning().tile_rows)
    independent_rows = 1 + (rows - 1) * (1 - likeness)
    return max(1 - math.pow(1 - density, independent_rows), 1e-3)


def _row_work(
    tiling: Tiling, packing: Packing, blocking: RowBlocking, paneling: Paneling, density: float, dtype: DType
) -> Work:
    gather = tiling.gather
    channels = gather.channels
    is_line_cut = gather.width.tile < gather.width.windows
    halo = (packing.spread - 1) / gather.width.tile if is_line_cut else 0  # the cells that two tiles both read
    windows = windows_of(gather) * channels.groups
    rows = windows * (1 + halo)
    run = run_length(gather, packing.spread)
    whole_chunks = channels.outputs // packing.chunk
    last_paneling = paneling._replace(columns=_last_chunk_columns(gather, packing))
    staged_inputs = channels.inputs
    stagings: float = channels.groups  # of each tile
    if blocking.packed_panel:
        staged_inputs = min(paneling.depth, channels.inputs)
        stagings *= packing.chunks * channels.inputs / paneling.depth
    marked = tiling.tiles * stagings * tiling.staged if blocking.skips_zeros else 0
    return add_work(
        {"overhead": 2, "jobs": tiling.tiles * channels.groups * packing.chunks, "marked": scaled(dtype, marked)},
        paneling.work(rows * whole_chunks, packing.depth, density, run) if whole_chunks else {},
        last_paneling.work(rows, packing.depth, density, run) if last_paneling.columns else {},
        _repacking_work(tiling, dtype) if blocking.packed_panel else {},
        {} if blocking.is_in_place else tiling.source_work(staged_inputs, stagings, dtype),
        tiling.target_work(min(packing.chunk, channels.outputs), windows * channels.outputs, dtype),
    )


def _last_chunk_columns(gather: Gather, packing: Packing) -> int:
    """Return the padded columns of a last chunk that isn't whole, or 0."""
    return packing.spread * min(round_up(gather.channels.outputs % packing.chunk, packing.unit), packing.chunk)


def _with_wide_chunks(packing: Packing, tiling: Tiling, dtype: DType, threads: int) -> Packing:
    """Merge strips into chunks, which share the staging of each block, as far as their sums fit the L2 cache."""
    strips = packing.chunks
    most_strips = max(block_cells(dtype) // (tiling.windows * packing.strip), 1)
    jobs_per_part = tiling.tiles * tiling.gather.channels.groups
    parts = balanced_parts(ceil_divide(strips, most_strips), strips, jobs_per_part, threads)
    strips_in_chunk = ceil_divide(strips, parts)
    return packing._replace(chunk=strips_in_chunk * packing.strip, chunks=ceil_divide(strips, strips_in_chunk))


def by_rows(
    gather: Gather, packing: Packing, dtype: DType, density: float | None, *, on_the_fly: bool = False
) -> Method:
    """Price `gather_by_panels`, in which each window skips its own zeros.

    With no `density` nothing is skipped, which only a packing with spread taps repays.
    """
    return _for_thread_count(partial(_by_rows, gather, packing, dtype, density, on_the_fly=on_the_fly))


def _by_rows(
    gather: Gather, packing: Packing, dtype: DType, density: float | None, threads: int, *, on_the_fly: bool
) -> Method:
    skips = density is not None
    share = 1.0 if density is None else density
    columns = packing.spread * packing.chunk
    if skips:
        paneling = Paneling.skipping(lanes_for(dtype), columns, packing.strip, dtype)
    else:
        paneling = Paneling.dense(columns, packing.strip, dtype)
    if on_the_fly:
        tiling = tiling_for(
            gather,
            most_windows=_MOST_WINDOWS,
            pitch=paneling.depth,
            most_staged=block_cells(dtype),
            fewest_tiles=_fewest_tiles(gather, packing, dtype),
        )
        packing = _with_wide_chunks(packing, tiling, dtype, threads)
        paneling = paneling._replace(columns=packing.chunk)
    else:
        tiling = _staged_tiling(gather, packing, dtype)
    blocking = RowBlocking(
        staged=tiling.staged,
        rows=tiling.windows + (tiling.lines + 1) * (packing.spread - 1),
        packed_panel=paneling.depth * packing.strip if on_the_fly else 0,
        prefetches_weights=gather.channels.groups * _group_weights(packing) > 2 * block_cells(dtype),
        is_in_place=tiling.lies_as_staged and not on_the_fly,
        skips_zeros=skips,
    )
    jobs = tiling.tiles * gather.channels.groups * packing.chunks
    workspaces = with_tables(workspace(packing, blocking), dtype)

    def prepare(seconds: float) -> Prepared:
        longest_segment = WORD if skips else paneling.depth
        panels = panels_of(tiling.gather, paneling.depth, longest_segment=longest_segment, spread=packing.spread)
        exact = paneling._replace(is_one_word=len(panels.segments) == panels.number)
        loops = exact.loops(dtype, share, paneling.columns, _last_chunk_columns(gather, packing))
        workers = Workers(gather_by_panels, jobs, seconds, *workspaces)
        flag = () if on_the_fly else (UNUSED_FLAG,)
        return Prepared(workers, tiling.gather, (packing, panels, blocking, loops, *flag))

    return Method(
        model=SKIPPING if skips else SPREAD,
        work=_row_work(tiling, packing, blocking, paneling, share, dtype),
        nbytes=workspace_bytes(jobs, *workspaces),
        prepare=prepare,
        table_bytes=table_bytes(tiling.gather, WORD, spread=packing.spread),
    )
