"""The methods of the gradient of a gather's weight. Each runs as `(gradient, source, target, bias)`.

The gradient is contiguous in the order that the gather's weight steps describe. A gather writes only its own taps.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from sparsenn_kernels.conv import depthwise, entries, pruned, weights
from sparsenn_kernels.conv.geometry import Gather, taps_of
from sparsenn_kernels.csr import Csr
from sparsenn_kernels.lang.memory import CACHE_LINE
from sparsenn_kernels.products.outer import outer_loops
from sparsenn_kernels.targets import tuning

from ..._planning.costs import Model, add_work, price_steps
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
from .tiling import panels_of, run_length, strips_of, table_bytes, tiling_for

_DEPTHWISE = Model("conv_backward/depthwise", overhead=2e-5, jobs=1e-6, products=4e-10)
_PRUNED = Model("conv_backward/pruned", overhead=4e-5, products=8e-10, unfolded=1.2e-9, sums=4e-9)
_ENTRIES = Model("conv_backward/entries", overhead=3e-5, entries=1e-8, taps=1e-9, pairs=2e-9, products=1e-9)
_OUTER = TILES.named("conv_backward/outer_products")
_MOST_WINDOWS, _WIDEST_BAND = 256, 256


def _adding_parts(parts: int, run: Callable[[Array, Any, Any], None]) -> PreparedMethod:
    """The gradient starts as zeros, and another phase may have written its own taps."""

    def add(gradient: Array, source: Any, target: Any, bias: Array) -> None:
        if parts == 1:
            run(gradient, source, target)
            return
        run(results := np.zeros((parts, gradient.size), gradient.dtype), source, target)
        with np.errstate(all="ignore"):
            gradient += np.add.reduce(results, axis=0)

    return add


def by_panels(gather: Gather, dtype: DType, size: int, skipped: Form | None, is_picked: bool = True) -> Method:
    """Dense, or skipping the zeros of the target, whose form is then given. `size` is the whole gradient's.

    Unless each panel `is_picked`, the strips are read within the runs of the staged source.
    """
    channels, windows, block = gather.channels, windows_of(gather), block_cells(dtype)
    columns, density = taps_of(gather) * channels.inputs, 1.0 if skipped is None else skipped.density
    paneling, band = (
        Paneling.of(skipped is not None, columns, dtype),
        evenly(channels.outputs, _WIDEST_BAND, 8),
    )
    tiling = tiling_for(gather, _MOST_WINDOWS, channels.inputs, block)
    strips, bands, run = (
        ceil_divide(columns, paneling.width),
        ceil_divide(channels.outputs, band),
        run_length(tiling.gather, 1),
    )
    if not is_picked:
        width = evenly(run, tuning().tile_registers * paneling.lanes, paneling.lanes)
        paneling = Paneling.dense(columns // run * round_up(run, paneling.lanes), width, dtype)
        strips = columns // run * ceil_divide(run, width)
    job_strips = evenly(strips, max(5 * block // 4 // (band * paneling.width), 1))
    products = windows * paneling.columns / paneling.lanes * channels.outputs * channels.groups
    jobs = channels.groups * bands * ceil_divide(strips, job_strips)
    parts = parts_for(jobs, tiling.tiles, windows, products, size * dtype.itemsize)
    if jobs * parts == 1 and products > 2 * SMALLEST_JOB:
        job_strips, jobs = ceil_divide(strips, 2), min(strips, 2)
    pitch = round_up(tiling.windows, 32) + 16  # an odd number of cache lines, so that rows spread over the cache's sets
    shares = weights.Shares(
        paneling.skips,
        is_picked,
        tiling.tiles,
        parts,
        band,
        bands,
        job_strips,
        paneling.width,
        paneling.depth,
        tiling.staged,
        pitch,
    )
    workspaces, outputs = with_tables(weights.workspace(shares), dtype), channels.groups * channels.outputs

    totals = parts * channels.groups * bands * strips * weights.strip_cells(shares)
    across, picked = ceil_divide(strips, job_strips), is_picked * windows * columns * channels.groups * bands
    work = add_work(
        {
            "overhead": 2,
            "jobs": jobs * tiling.tiles,
            "marked": scaled(dtype, windows * outputs * across * paneling.skips),
        },
        {"moved": scaled(dtype, picked), "moved_runs": picked / min(run, paneling.width)},
        paneling.work(outputs * tiling.tiles, windows / tiling.tiles, density),
        tiling.source_work(channels.inputs, jobs, dtype),
        tiling.target_work(min(band, channels.outputs), windows * outputs * across, dtype, is_picked),
        copy_work(
            outputs * columns, dtype, (channels.output_step, channels.input_step), (0, 1), (band, channels.inputs)
        ),
        {"filled": scaled(dtype, totals)},
    )

    def prepare(seconds: float) -> PreparedMethod:
        if is_picked:
            picks, loops = (
                panels_of(tiling.gather, 1, paneling.width, paneling.width, True),
                paneling.loops(dtype, density, columns),
            )
        else:
            picks = strips_of(tiling.gather, paneling.width)
            loops = outer_loops(False, dtype, [paneling.width, round_up(run % paneling.width, paneling.lanes)])
        workers = Workers(weights.weigh_by_panels, jobs * parts, seconds, *workspaces)
        add_up = Launch(weights.add_up_weights, channels.groups * bands * strips, price_steps({"filled": totals}))

        def weigh(gradient: Array, source: Array, target: Array, bias: Array) -> None:
            workers(tiling.gather, source, target, sums := np.empty(totals + CACHE_LINE, dtype), shares, picks, loops)
            add_up((tiling.gather, sums, gradient, shares, picks))

        return weigh

    nbytes = workspace_bytes(jobs * parts, *workspaces) + totals * dtype.itemsize
    return Method(
        paneling.model if is_picked else _OUTER, work, nbytes, prepare, table_bytes(tiling.gather, 1, paneling.width)
    )


def across_groups(gather: Gather, dtype: DType, size: int) -> Method:
    tiling, blocks = gathering.depthwise_tiling(gather, dtype)
    work = gathering.depthwise_work(tiling, blocks, dtype)
    parts = parts_for(blocks.number, tiling.tiles, windows_of(gather), 4 * work["products"], size * dtype.itemsize)
    blocks, jobs = blocks._replace(parts=parts, weight_size=size), parts * blocks.number
    workspaces = with_tables(depthwise.workspace(tiling.gather, blocks), dtype)

    def prepare(seconds: float) -> PreparedMethod:
        workers = Workers(depthwise.weigh_depthwise, jobs, seconds, *workspaces)
        return _adding_parts(parts, lambda out, source, target: workers(tiling.gather, source, target, out, blocks))

    return Method(_DEPTHWISE, work, workspace_bytes(jobs, *workspaces) + (parts + 1) * size * dtype.itemsize, prepare)


def by_source_entries(gather: Gather, dtype: DType, size: int, source: Form, channels_last: bool) -> Method:
    (pitch, held), channels = gathering.sample_cells(gather, dtype), gather.channels
    work, totals = (
        gathering.entries_work(gather, source, dtype),
        channels.groups * taps_of(gather) * channels.inputs * pitch,
    )
    parts = parts_for(1, gather.batch.size, 0, 8 * work["products"] + held * gather.batch.size, size * dtype.itemsize)
    sample, workspaces = entries.Sample(channels_last, pitch, pitch, parts, size), ((held, dtype), (totals, FLOAT64))

    def prepare(seconds: float) -> PreparedMethod:
        workers = Workers(entries.weigh_entries, parts, seconds, *workspaces)
        return _adding_parts(parts, lambda out, csr, target: workers(gather, csr, target, out, sample))

    nbytes = workspace_bytes(parts, *workspaces) + (parts + 1) * size * dtype.itemsize
    return Method(_ENTRIES, add_work(work, {"picked": parts * totals}), nbytes, prepare)


def on_pattern(gather: Gather, dtype: DType, weight: Form) -> Method:
    """Its gradient is a CSR matrix, whose values it sets."""
    tiling, unfolding = gathering.unfolded_tiling(
        gather, dtype, min(block_cells(dtype) // 2 // gather.channels.outputs, _MOST_WINDOWS)
    )
    work, groups = gathering.unfolding_work(tiling, unfolding, weight.entries, dtype), gather.channels.groups
    parts = parts_for(groups, tiling.tiles, 0, 8 * (work["products"] + work["unfolded"]), 8 * weight.entries + 1)
    unfolding = unfolding._replace(parts=parts)
    workspaces = with_tables(pruned.workspace(gather, unfolding, lanes_for(dtype), gather.channels.outputs), dtype)

    def prepare(seconds: float) -> PreparedMethod:
        workers = Workers(pruned.weigh_pruned, parts * groups, seconds, *workspaces)

        def run(gradient: Csr, source: Array, target: Array, bias: Array) -> None:
            workers(tiling.gather, source, target, gradient, totals := np.zeros((parts, len(gradient.data))), unfolding)
            with np.errstate(all="ignore"):
                copy_into(gradient.data, totals.sum(axis=0))

        return run

    return Method(
        _PRUNED, work, workspace_bytes(parts * groups, *workspaces) + 8 * (parts + 1) * weight.entries, prepare
    )
