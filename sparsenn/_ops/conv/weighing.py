"""The methods of the gradient of a gather's weight. Each runs as `(gradient, source, target, bias)`.

The gradient is contiguous in the order that the gather's weight steps describe. A gather writes only its own taps.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparsenn_kernels.conv import depthwise, entries, pruned, weights
from sparsenn_kernels.conv.geometry import Gather, taps_of
from sparsenn_kernels.conv.weights import Shares
from sparsenn_kernels.csr import Csr
from sparsenn_kernels.lang.memory import CACHE_LINE
from sparsenn_kernels.products.outer import outer_loops
from sparsenn_kernels.targets import tuning

from ..._planning.costs import Model, Work, add_work, price_steps
from ..._runtime.threads import Launch
from ..._storage.convert import copy_into
from ..._storage.forms import Form
from ..._storage.operands import FLOAT64, DType
from ..._storage.sparse import Array
from ..drivers.routes import scaled
from ..products.panels import (
    SMALLEST_JOB,
    TILES,
    Paneling,
    block_cells,
    ceil_divide,
    copy_work,
    evenly,
    lanes_for,
    parts_for,
    round_up,
)
from ..products.workers import Workers, with_tables, workspace_bytes
from . import gathering
from .geometry import windows_of
from .method import Method, PreparedMethod
from .tiling import Tiling, panels_of, run_length, strips_of, table_bytes, tiling_for

_DEPTHWISE = Model("conv_backward/depthwise", overhead=2e-5, jobs=1e-6, products=4e-10)
_PRUNED = Model("conv_backward/pruned", overhead=4e-5, products=8e-10, unfolded=1.2e-9, sums=4e-9)
_ENTRIES = Model("conv_backward/entries", overhead=3e-5, entries=1e-8, taps=1e-9, pairs=2e-9, products=1e-9)
_OUTER = TILES.named("conv_backward/outer_products")
_MOST_WINDOWS = 256
_WIDEST_BAND = 256


def _adding_parts(parts: int, run: Callable[[Array, Any, Any], None]) -> PreparedMethod:
    """Run a kernel that gives each part a result of its own, and add those to the gradient, which starts as zeros."""

    def add(gradient: Array, source: Any, target: Any, bias: Array) -> None:
        if parts == 1:
            run(gradient, source, target)
            return
        results = np.zeros((parts, gradient.size), gradient.dtype)
        run(results, source, target)
        with np.errstate(all="ignore"):
            gradient += np.add.reduce(results, axis=0)

    return add


def _panel_shares(tiling: Tiling, paneling: Paneling, strips: int, size: int, dtype: DType, is_picked: bool) -> Shares:
    """Cut the gradient into jobs whose totals stay in the L2 cache, and the windows into parts if those are few."""
    channels = tiling.gather.channels
    windows = windows_of(tiling.gather)
    band = evenly(channels.outputs, _WIDEST_BAND, 8)
    bands = ceil_divide(channels.outputs, band)
    job_strips = evenly(strips, max(5 * block_cells(dtype) // 4 // (band * paneling.width), 1))
    jobs = channels.groups * bands * ceil_divide(strips, job_strips)
    products = windows * paneling.columns / paneling.lanes * channels.outputs * channels.groups
    parts = parts_for(jobs, tiling.tiles, windows, products, size * dtype.itemsize)
    if jobs * parts == 1 and products > 2 * SMALLEST_JOB:
        job_strips = ceil_divide(strips, 2)
    return Shares(
        skips=paneling.skips,
        is_picked=is_picked,
        tiles=tiling.tiles,
        parts=parts,
        band=band,
        bands=bands,
        strips=job_strips,
        strip=paneling.width,
        panel_depth=paneling.depth,
        staged=tiling.staged,
        pitch=round_up(tiling.windows, 32) + 16,  # an odd number of cache lines, to spread rows over the cache's sets
    )


def _panel_work(tiling: Tiling, paneling: Paneling, shares: Shares, strips: int, density: float, dtype: DType) -> Work:
    gather = tiling.gather
    channels = gather.channels
    windows = windows_of(gather)
    columns = taps_of(gather) * channels.inputs
    outputs = channels.groups * channels.outputs
    across = ceil_divide(strips, shares.strips)
    jobs = channels.groups * shares.bands * across
    staged_targets = windows * outputs * across
    picked = windows * columns * channels.groups * shares.bands if shares.is_picked else 0
    weight_steps = (channels.output_step, channels.input_step)
    return add_work(
        {"overhead": 2, "jobs": jobs * tiling.tiles, "marked": scaled(dtype, staged_targets * shares.skips)},
        {"moved": scaled(dtype, picked), "moved_runs": picked / min(run_length(gather, 1), paneling.width)},
        paneling.work(outputs * tiling.tiles, windows / tiling.tiles, density),
        tiling.source_work(channels.inputs, jobs, dtype),
        tiling.target_work(min(shares.band, channels.outputs), staged_targets, dtype, is_transposed=shares.is_picked),
        copy_work(outputs * columns, dtype, weight_steps, (0, 1), (shares.band, channels.inputs)),
    )


def by_panels(
    gather: Gather, dtype: DType, size: int, *, skipped: Form | None = None, is_picked: bool = True
) -> Method:
    """Price `weigh_by_panels`, for a gradient of `size` elements: dense, or skipping the zeros of a `skipped` target.

    Unless each panel `is_picked` from the staged source, its strips are read in place, as outer products.
    """
    channels = gather.channels
    lanes = lanes_for(dtype)
    columns = taps_of(gather) * channels.inputs
    density = 1.0 if skipped is None else skipped.density
    tiling = tiling_for(gather, most_windows=_MOST_WINDOWS, pitch=channels.inputs, most_staged=block_cells(dtype))
    run = run_length(tiling.gather, 1)
    if is_picked:
        paneling = Paneling.of(columns, dtype, skips=skipped is not None)
        strips = ceil_divide(columns, paneling.width)
    else:
        width = evenly(run, tuning().tile_registers * lanes, lanes)
        paneling = Paneling.dense(columns // run * round_up(run, lanes), width, dtype)
        strips = columns // run * ceil_divide(run, width)
    shares = _panel_shares(tiling, paneling, strips, size, dtype, is_picked)
    jobs = shares.parts * channels.groups * shares.bands * ceil_divide(strips, shares.strips)
    all_strips = channels.groups * shares.bands * strips
    cells = shares.parts * all_strips * weights.strip_cells(shares)
    workspaces = with_tables(weights.workspace(shares), dtype)

    def prepare(seconds: float) -> PreparedMethod:
        if is_picked:
            panels = panels_of(tiling.gather, paneling.width, splits_segments=True)
            loops = paneling.loops(dtype, density, columns)
        else:
            panels = strips_of(tiling.gather, paneling.width)
            loops = outer_loops(dtype, [paneling.width, round_up(run % paneling.width, lanes)], skips=False)
        multiply = Workers(weights.weigh_by_panels, jobs, seconds, *workspaces)
        add_up = Launch(weights.add_up_weights, all_strips, price_steps({"filled": cells}))

        def weigh(gradient: Array, source: Array, target: Array, bias: Array) -> None:
            totals = np.empty(cells + CACHE_LINE, dtype)
            multiply(tiling.gather, source, target, totals, shares, panels, loops)
            add_up((tiling.gather, totals, gradient, shares, panels))

        return weigh

    return Method(
        model=paneling.model if is_picked else _OUTER,
        work=add_work(_panel_work(tiling, paneling, shares, strips, density, dtype), {"filled": scaled(dtype, cells)}),
        nbytes=workspace_bytes(jobs, *workspaces) + cells * dtype.itemsize,
        prepare=prepare,
        table_bytes=table_bytes(tiling.gather, paneling.width),
    )


def across_groups(gather: Gather, dtype: DType, size: int) -> Method:
    """Price the gradient of a depthwise weight of `size` elements."""
    tiling, blocks = gathering.depthwise_tiling(gather, dtype)
    work = gathering.depthwise_work(tiling, blocks, dtype)
    parts = parts_for(blocks.number, tiling.tiles, windows_of(gather), 4 * work["products"], size * dtype.itemsize)
    blocks = blocks._replace(parts=parts, weight_size=size)
    jobs = parts * blocks.number
    workspaces = with_tables(depthwise.workspace(tiling.gather, blocks), dtype)

    def prepare(seconds: float) -> PreparedMethod:
        workers = Workers(depthwise.weigh_depthwise, jobs, seconds, *workspaces)
        return _adding_parts(parts, lambda out, source, target: workers(tiling.gather, source, target, out, blocks))

    return Method(_DEPTHWISE, work, workspace_bytes(jobs, *workspaces) + (parts + 1) * size * dtype.itemsize, prepare)


def by_source_entries(gather: Gather, dtype: DType, size: int, source: Form, channels_last: bool) -> Method:
    """Price the gradient of a weight of `size` elements, by following the entries of a CSR source."""
    pitch, held = gathering.sample_cells(gather, dtype)
    channels = gather.channels
    work = gathering.entries_work(gather, source, dtype)
    totals = channels.groups * taps_of(gather) * channels.inputs * pitch
    parts = parts_for(1, gather.batch.size, 0, 8 * work["products"] + held * gather.batch.size, size * dtype.itemsize)
    sample = entries.Sample(channels_last, pitch=pitch, strip=pitch, parts=parts, weight_size=size)
    workspaces = ((held, dtype), (totals, FLOAT64))

    def prepare(seconds: float) -> PreparedMethod:
        workers = Workers(entries.weigh_entries, parts, seconds, *workspaces)
        return _adding_parts(parts, lambda out, csr, target: workers(gather, csr, target, out, sample))

    nbytes = workspace_bytes(parts, *workspaces) + (parts + 1) * size * dtype.itemsize
    return Method(_ENTRIES, add_work(work, {"picked": parts * totals}), nbytes, prepare)


def on_pattern(gather: Gather, dtype: DType, weight: Form) -> Method:
    """Price the gradient of a sparse weight at its entries only. It sets the values of a CSR `gradient`."""
    tiling, unfolding = gathering.unfolded_tiling(
        gather, dtype, min(block_cells(dtype) // 2 // gather.channels.outputs, _MOST_WINDOWS)
    )
    work = gathering.unfolding_work(tiling, unfolding, weight.entries, dtype)
    groups = gather.channels.groups
    parts = parts_for(groups, tiling.tiles, 0, 8 * (work["products"] + work["unfolded"]), 8 * weight.entries + 1)
    unfolding = unfolding._replace(parts=parts)
    workspaces = with_tables(pruned.workspace(gather, unfolding, lanes_for(dtype), gather.channels.outputs), dtype)

    def prepare(seconds: float) -> PreparedMethod:
        workers = Workers(pruned.weigh_pruned, parts * groups, seconds, *workspaces)

        def run(gradient: Csr, source: Array, target: Array, bias: Array) -> None:
            totals = np.zeros((parts, len(gradient.data)))
            workers(tiling.gather, source, target, gradient, totals, unfolding)
            with np.errstate(all="ignore"):
                copy_into(gradient.data, totals.sum(axis=0))

        return run

    return Method(
        _PRUNED, work, workspace_bytes(parts * groups, *workspaces) + 8 * (parts + 1) * weight.entries, prepare
    )
