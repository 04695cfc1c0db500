"""The methods of a gather. Each runs as `(target, source, weight, bias)`."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from sparsenn_kernels.conv import depthwise, entries, forward, pruned
from sparsenn_kernels.conv.geometry import Gather, taps_of
from sparsenn_kernels.lang.memory import CACHE_LINE
from sparsenn_kernels.lang.target import vector_bytes
from sparsenn_kernels.products.panels import SPARE_ROWS, WORD
from sparsenn_kernels.products.strided import Strided
from sparsenn_kernels.targets import tuning

from ..._planning.costs import Model, Work, add_work, price_steps
from ..._runtime.threads import Launch
from ..._storage.forms import Form
from ..._storage.operands import DType
from ..._storage.sparse import Array
from ..drivers.routes import scaled
from ..products.panels import SMALLEST_JOB, WANTED_JOBS, Paneling, ceil_divide, copy_work, evenly, round_up
from ..products.workers import Workers, room_bytes, with_tables
from .geometry import windows_of
from .method import Method, Run
from .tiling import Tiling, panels_of, run_length, table_bytes, tiling_for

DEPTHWISE = Model("conv/depthwise", overhead=1e-5, jobs=1e-6, products=3e-10)
IN_PLACE = Model("conv/depthwise_in_place", overhead=8e-6, products=2e-10, cells=1.5e-10)
PRUNED = Model("conv/pruned", overhead=3e-5, products=3.5e-10, unfolded=1.2e-9, sums=4e-9)
ENTRIES = Model("conv/entries", overhead=2e-5, entries=1e-8, taps=1e-9, pairs=2e-9, products=5e-10)
_MOST_WINDOWS, _FEWEST_WINDOWS = 256, 96  # in a tile, over which each panel's first reading is spread
_DEPTHWISE_BYTES = 512  # of a staged cell


def lanes_for(dtype: DType) -> int:
    return vector_bytes() // dtype.itemsize


def block_cells(dtype: DType) -> int:
    return tuning().block_bytes // dtype.itemsize


def _bias(array: Array) -> Strided:
    return Strided(array, 0, int(array.size > 1))


def _packer(gather: Gather, packing: forward.Packing, dtype: DType) -> tuple[Work, int, Callable[[Array], Array]]:
    """The work and the bytes of packing the weights, and the function that does it."""
    channels, lanes = gather.channels, lanes_for(dtype)
    size = channels.groups * packing.chunks * packing.depth * packing.spread * packing.chunk
    steps, sides = (channels.input_step, channels.output_step), (channels.inputs, min(channels.outputs, lanes))
    work = copy_work(
        channels.groups * taps_of(gather) * channels.inputs * channels.outputs, dtype, (0, 1), steps, sides
    )
    seconds = price_steps(work)
    launch = Launch(forward.pack_weights, channels.groups * packing.chunks * packing.chunk // lanes, seconds)

    def pack(weight: Array) -> Array:
        launch((gather, weight, packed := np.empty(size + CACHE_LINE, dtype), packing))
        return packed

    return work, size * dtype.itemsize, pack


def _by_panels(gather: Gather, dtype: DType, density: float, paneling: Paneling, spread: int, chunk: int) -> Method:
    channels, skips = gather.channels, paneling.skips
    depth, chunks = taps_of(gather) // spread * channels.inputs, ceil_divide(channels.outputs, chunk)
    products = windows_of(gather) * depth * spread * chunk * chunks * channels.groups / paneling.lanes
    tiles = min(
        ceil_divide(min(WANTED_JOBS, int(products / SMALLEST_JOB) + 1), chunks * channels.groups),
        ceil_divide(windows_of(gather), _FEWEST_WINDOWS),
    )
    # A tile that meets few weights gains nothing from size, and the next must fit beside it.
    most_staged = min(max(2 * depth * spread * chunk * chunks, block_cells(dtype) // 4), 3 * block_cells(dtype) // 2)
    tiling = tiling_for(gather, _MOST_WINDOWS, channels.inputs, most_staged, tiles)
    gather, gap, jobs = tiling.gather, spread - 1, tiling.tiles * channels.groups * chunks
    packing = forward.Packing(skips, spread, depth, chunk, chunks, paneling.width)
    is_in_place = tiling.is_in_place
    pack_work, packed_bytes, pack = _packer(gather, packing, dtype)
    room = forward.Room(
        tiling.staged, tiling.windows + (tiling.lines + 1) * gap, packed_bytes > 2 * tuning().block_bytes, is_in_place
    )
    rooms = with_tables(forward.workspace(packing, room), dtype)

    rows = windows_of(gather) * (
        1 + gap * (gather.width.tile < gather.width.windows) / gather.width.tile
    ) + 3 * tiling.tiles * (not skips)
    whole_chunks, last_chunk = divmod(channels.outputs, chunk)
    last_paneling = paneling._replace(columns=spread * round_up(last_chunk, paneling.lanes << skips))
    work = add_work(
        {"overhead": 2, "jobs": jobs, "marked": scaled(dtype, tiling.tiles * channels.groups * tiling.staged * skips)},
        *[
            cut.work(rows * count * channels.groups, depth, density, run_length(gather, spread))
            for cut, count in [(paneling, whole_chunks), (last_paneling, last_chunk > 0)]
            if count
        ],
        {} if is_in_place else tiling.source_work(channels.inputs, channels.groups, dtype),
        tiling.target_work(
            min(chunk, channels.outputs), windows_of(gather) * channels.groups * channels.outputs, dtype
        ),
        pack_work,
    )

    def prepare(seconds: float) -> Run:
        panels = panels_of(gather, spread, paneling.depth, WORD if skips else paneling.depth, not skips)
        loops = paneling._replace(is_one_word=len(panels.segments) == panels.number).loops(
            dtype, density, spread * chunk, last_paneling.columns
        )
        workers = Workers(forward.gather_by_panels, jobs, seconds, *rooms)
        return lambda target, source, weight, bias: workers(
            gather, source, pack(weight), _bias(bias), target, packing, panels, room, loops
        )

    tables = table_bytes(gather, spread, WORD if skips else paneling.depth)
    return Method(paneling.model, work, packed_bytes + room_bytes(jobs, *rooms), prepare, tables)


def by_panels(gather: Gather, dtype: DType, skipped: Form | None) -> Iterator[Method]:
    """Dense, or skipping the zeros of the source, whose form is then given."""
    outputs, width, density = gather.channels.outputs, gather.width, 1.0 if skipped is None else skipped.density
    paneling = Paneling.of(skipped is not None, outputs, dtype)
    yield _by_panels(gather, dtype, density, paneling._replace(columns=paneling.width), 1, paneling.width)
    if skipped is not None and width.taps > 1 and width.stride == width.dilation == 1:
        unit, widest = 2 * paneling.lanes, Paneling.of(True, 1 << 30, dtype).width
        for chunk in {unit, evenly(outputs, widest, unit)}:
            yield _by_panels(gather, dtype, density, Paneling.of(True, width.taps * chunk, dtype), width.taps, chunk)


def depthwise_tiling(gather: Gather, dtype: DType) -> tuple[Tiling, depthwise.Blocks]:
    groups = gather.channels.groups
    pitch = evenly(groups, _DEPTHWISE_BYTES // dtype.itemsize, 2 * lanes_for(dtype))
    tiling = tiling_for(gather, block_cells(dtype) // 4 // pitch, pitch, block_cells(dtype) // 2)
    return tiling, depthwise.Blocks(ceil_divide(groups, pitch), tiling.staged, tiling.windows, tiling.tiles, 1, 0)


def depthwise_work(tiling: Tiling, blocks: depthwise.Blocks, dtype: DType) -> Work:
    gather, channels = tiling.gather, min(tiling.gather.channels.groups, tiling.gather.width.pitch)
    products = windows_of(gather) * taps_of(gather) * ceil_divide(gather.channels.groups, lanes_for(dtype))
    return add_work(
        {"overhead": 1, "jobs": blocks.number * tiling.tiles, "products": products},
        tiling.source_work(channels, blocks.number, dtype),
        tiling.target_work(channels, windows_of(gather) * gather.channels.groups, dtype),
    )


def across_groups(gather: Gather, dtype: DType) -> Method:
    tiling, blocks = depthwise_tiling(gather, dtype)
    jobs, rooms = blocks.number * tiling.tiles, with_tables(depthwise.workspace(tiling.gather, blocks), dtype)

    def prepare(seconds: float) -> Run:
        workers = Workers(depthwise.gather_depthwise, jobs, seconds, *rooms)
        return lambda target, source, weight, bias: workers(tiling.gather, source, weight, _bias(bias), target, blocks)

    return Method(DEPTHWISE, depthwise_work(tiling, blocks, dtype), room_bytes(jobs, *rooms), prepare)


def has_channels_last(gather: Gather, dtype: DType) -> bool:
    channels = gather.channels
    return channels.source_step == channels.target_step == 1 and channels.groups >= lanes_for(dtype)


def across_groups_in_place(gather: Gather, dtype: DType) -> Method:
    width, pitch = gather.width, round_up(gather.channels.groups, lanes_for(dtype))
    lines, room = windows_of(gather) // width.windows, ((1 + taps_of(gather)) * pitch, dtype)
    first, last = depthwise.inside_windows(width)
    inside = last - first if last - first >= SPARE_ROWS else 0
    steps = width.windows - inside + ceil_divide(inside, SPARE_ROWS)
    work = {"overhead": 1, "products": lines * steps * SPARE_ROWS * taps_of(gather) * pitch / lanes_for(dtype)}
    work |= {"cells": scaled(dtype, windows_of(gather) * pitch), "picked": 8 * room[0]}

    def prepare(seconds: float) -> Run:
        workers = Workers(depthwise.gather_depthwise_in_place, lines, seconds, room)
        return lambda target, source, weight, bias: workers(gather, source, weight, _bias(bias), target, pitch)

    return Method(IN_PLACE, work, room_bytes(lines, room), prepare)


def unfolded_tiling(gather: Gather, dtype: DType) -> tuple[Tiling, pruned.Unfolding]:
    channels, width = gather.channels, pruned.PANEL_REGISTERS * lanes_for(dtype)
    most_windows = min(max(block_cells(dtype) // 2 // channels.outputs, width), _MOST_WINDOWS)
    tiling = tiling_for(
        gather,
        most_windows,
        channels.inputs,
        block_cells(dtype),
        min(WANTED_JOBS, ceil_divide(windows_of(gather), width)),
    )
    return tiling, pruned.Unfolding(tiling.staged, round_up(tiling.windows, width), tiling.tiles, 1)


def unfolding_work(tiling: Tiling, unfolding: pruned.Unfolding, entries: float, dtype: DType) -> Work:
    gather, channels, lanes = tiling.gather, tiling.gather.channels, lanes_for(dtype)
    registers, outputs = tiling.tiles * unfolding.pitch / lanes, channels.groups * channels.outputs
    own = {"overhead": 1, "products": entries * registers, "sums": outputs * registers / pruned.PANEL_REGISTERS}
    own["unfolded"] = channels.groups * taps_of(gather) * round_up(channels.inputs, lanes) * registers
    staging = tiling.source_work(channels.inputs, channels.groups, dtype)
    return add_work(own, staging, tiling.target_work(channels.outputs, windows_of(gather) * outputs, dtype, True))


def by_weight_entries(gather: Gather, dtype: DType, density: float, as_rows: Callable[[Any], Any]) -> Method:
    """`as_rows` makes this gather's CSR weight from the route's."""
    (tiling, unfolding), channels = unfolded_tiling(gather, dtype), gather.channels
    jobs, rooms = (
        tiling.tiles * channels.groups,
        with_tables(pruned.workspace(gather, unfolding, lanes_for(dtype)), dtype),
    )
    entries = density * channels.groups * channels.outputs * channels.inputs * taps_of(gather)

    def prepare(seconds: float) -> Run:
        workers = Workers(pruned.gather_pruned, jobs, seconds, *rooms)
        return lambda target, source, weight, bias: workers(
            tiling.gather, source, as_rows(weight), _bias(bias), target, unfolding
        )

    return Method(PRUNED, unfolding_work(tiling, unfolding, entries, dtype), room_bytes(jobs, *rooms), prepare)


def sample_cells(gather: Gather, dtype: DType) -> tuple[int, int]:
    """A group's padded outputs, and the elements that hold one sample's target."""
    pitch = round_up(gather.channels.outputs, lanes_for(dtype))
    return pitch, gather.channels.groups * windows_of(gather) // gather.batch.size * pitch


def entries_work(gather: Gather, source: Form, dtype: DType) -> Work:
    """One sample is one thread's, and the rates are for two."""
    channels, (pitch, held), alone = gather.channels, sample_cells(gather, dtype), 2 if gather.batch.size == 1 else 1
    pairs = source.entries * taps_of(gather) / (gather.depth.stride * gather.height.stride * gather.width.stride)
    own = {
        "entries": source.entries,
        "taps": source.entries * taps_of(gather),
        "pairs": pairs,
        "products": pairs * pitch / lanes_for(dtype),
    }
    steps, sides = (gather.width.target_step, channels.target_step), (gather.width.windows, channels.outputs)
    cells = held * gather.batch.size
    work = add_work(own, {"filled": scaled(dtype, cells) / 2}, copy_work(cells, dtype, (0, 1), steps, sides))
    return {"overhead": 1} | {kind: amount * alone for kind, amount in work.items()}


def by_source_entries(gather: Gather, dtype: DType, source: Form, channels_last: bool) -> Method:
    (pitch, held), images = sample_cells(gather, dtype), gather.batch.size
    packing = forward.Packing(False, 1, taps_of(gather) * gather.channels.inputs, pitch, 1, pitch)
    pack_work, packed_bytes, pack = _packer(gather, packing, dtype)
    sample = entries.Sample(channels_last, pitch, 1, 0)

    def prepare(seconds: float) -> Run:
        workers = Workers(entries.gather_entries, images, seconds, (held, dtype))
        return lambda target, csr, weight, bias: workers(gather, csr, pack(weight), _bias(bias), target, sample)

    work = add_work(entries_work(gather, source, dtype), pack_work)
    return Method(ENTRIES, work, packed_bytes + room_bytes(images, (held, dtype)), prepare)
