"""The gathers that use no register tile: for depthwise and narrow groups, and for CSR weights and sources."""

from collections.abc import Iterator

from sparsenn_kernels.conv import depthwise, entries, narrow, pruned
from sparsenn_kernels.conv.geometry import Gather, taps_of
from sparsenn_kernels.conv.packing import Packing
from sparsenn_kernels.lang.jit import Fixed

from ..._planning.costs import Model, Work, add_work
from ..._runtime.thread_count import get_num_threads
from ..._storage.forms import Form
from ..._storage.operands import DType
from ..drivers.routes import scaled
from ..products.panels import WANTED_JOBS, block_cells, ceil_divide, copy_work, evenly, lanes_for, round_up
from ..products.workers import Workers, with_tables, workspace_bytes
from .engine import Prepared, balanced_parts
from .geometry import windows_of
from .method import Method
from .tiling import Tiling, tiling_for

DEPTHWISE = Model("conv/depthwise", overhead=1e-5, jobs=1e-6, products=3e-10)
NARROW = DEPTHWISE.named("conv/narrow_groups")
PRUNED = Model("conv/pruned", overhead=3e-5, products=3.5e-10, unfolded=1.2e-9, sums=4e-9)
ENTRIES = Model("conv/entries", overhead=2e-5, entries=1e-8, taps=1e-9, pairs=2e-9, products=5e-10)
_DEPTHWISE_BYTES = 512  # of a staged cell


def depthwise_tiling(gather: Gather, dtype: DType) -> tuple[Tiling, depthwise.Blocks]:
    groups = gather.channels.groups
    pitch = evenly(groups, _DEPTHWISE_BYTES // dtype.itemsize, 2 * lanes_for(dtype))
    tiling = tiling_for(
        gather, most_windows=block_cells(dtype) // 4 // pitch, pitch=pitch, most_staged=block_cells(dtype) // 2
    )
    blocks = depthwise.Blocks(
        number=ceil_divide(groups, pitch),
        staged=tiling.staged,
        windows=tiling.windows,
        tiles=tiling.tiles,
        parts=1,
        weight_size=0,
    )
    return tiling, blocks


def depthwise_work(tiling: Tiling, blocks: depthwise.Blocks, dtype: DType) -> Work:
    gather = tiling.gather
    channels = min(tiling.gather.channels.groups, tiling.gather.width.pitch)
    products = windows_of(gather) * taps_of(gather) * ceil_divide(gather.channels.groups, lanes_for(dtype))
    return add_work(
        {"overhead": 1, "jobs": blocks.number * tiling.tiles, "products": products},
        tiling.source_work(channels, blocks.number, dtype),
        tiling.target_work(channels, windows_of(gather) * gather.channels.groups, dtype),
    )


def _depthwise(gather: Gather, dtype: DType) -> Method:
    tiling, blocks = depthwise_tiling(gather, dtype)
    jobs = blocks.number * tiling.tiles
    workspaces = with_tables(depthwise.workspace(tiling.gather, blocks), dtype)

    def prepare(seconds: float) -> Prepared:
        return Prepared(Workers(depthwise.gather_depthwise, jobs, seconds, *workspaces), tiling.gather, (blocks,))

    return Method(DEPTHWISE, depthwise_work(tiling, blocks, dtype), workspace_bytes(jobs, *workspaces), prepare)


def _narrow_groups(gather: Gather, dtype: DType) -> Method:
    size = gather.channels.inputs
    lines = windows_of(gather) // gather.width.windows
    pitch = round_up(gather.channels.groups * size, lanes_for(dtype))
    workspaces = with_tables(narrow.workspace(gather, pitch), dtype)
    cells = windows_of(gather) * pitch
    work = {"overhead": 1, "products": cells * taps_of(gather) * size / lanes_for(dtype), "moved": scaled(dtype, cells)}
    work["picked"] = 8 * taps_of(gather) * (size - 1) * pitch

    def prepare(seconds: float) -> Prepared:
        return Prepared(Workers(narrow.gather_narrow_groups, lines, seconds, *workspaces), gather, (Fixed(size), pitch))

    return Method(NARROW, work, workspace_bytes(lines, *workspaces), prepare)


def is_depthwise(gather: Gather) -> bool:
    return gather.channels.inputs == gather.channels.outputs == 1 and gather.channels.groups > 1


def has_narrow_groups(gather: Gather, dtype: DType) -> bool:
    groups, inputs, outputs, *_ = gather.channels
    return groups > 1 and inputs == outputs and lanes_for(dtype) % inputs == 0 and groups * inputs >= lanes_for(dtype)


def across_groups(gather: Gather, dtype: DType) -> Iterator[Method]:
    """Yield the methods whose vectors lie along the groups. They read the weight unpacked."""
    if is_depthwise(gather):
        yield _depthwise(gather, dtype)
    if has_narrow_groups(gather, dtype) and gather.channels.source_step == gather.channels.target_step == 1:
        yield _narrow_groups(gather, dtype)


def unfolded_tiling(gather: Gather, dtype: DType, most_windows: int = 0) -> tuple[Tiling, pruned.Unfolding]:
    """Return the tiles for a pruned weight's kernels. By default a tile is one panel."""
    lanes = lanes_for(dtype)
    width = pruned.PANEL_REGISTERS * lanes_for(dtype)
    fewest = min(WANTED_JOBS, ceil_divide(windows_of(gather), width)) if most_windows else 1
    tiling = tiling_for(
        gather,
        most_windows=max(most_windows, width),
        pitch=gather.channels.inputs,
        most_staged=block_cells(dtype),
        fewest_tiles=fewest,
        unit=lanes,
    )
    return tiling, pruned.Unfolding(
        staged=tiling.staged, pitch=round_up(tiling.windows, width), tiles=tiling.tiles, parts=1
    )


def unfolding_work(tiling: Tiling, unfolding: pruned.Unfolding, entries: float, dtype: DType) -> Work:
    gather = tiling.gather
    channels = tiling.gather.channels
    lanes = lanes_for(dtype)
    registers = tiling.tiles * unfolding.pitch / lanes
    outputs = channels.groups * channels.outputs
    own = {"overhead": 1, "products": entries * registers, "sums": outputs * registers / pruned.PANEL_REGISTERS}
    own["unfolded"] = channels.groups * taps_of(gather) * round_up(channels.inputs, lanes) * registers
    staging = tiling.source_work(channels.inputs, channels.groups, dtype)
    finishing = tiling.target_work(channels.outputs, windows_of(gather) * outputs, dtype, is_transposed=True)
    return add_work(own, staging, finishing)


def by_weight_entries(gather: Gather, dtype: DType, density: float) -> Method:
    """Price the kernel that follows the entries of a CSR weight of this density."""
    tiling, unfolding = unfolded_tiling(gather, dtype)
    channels = gather.channels
    bands = ceil_divide(channels.outputs, pruned.BAND)
    parts = balanced_parts(1, bands, tiling.tiles * channels.groups, get_num_threads())
    unfolding = unfolding._replace(parts=parts)
    jobs = tiling.tiles * channels.groups * parts
    workspaces = with_tables(pruned.workspace(gather, unfolding, lanes_for(dtype), pruned.BAND), dtype)
    entries = density * channels.groups * channels.outputs * channels.inputs * taps_of(gather)

    def prepare(seconds: float) -> Prepared:
        return Prepared(Workers(pruned.gather_pruned, jobs, seconds, *workspaces), tiling.gather, (unfolding,))

    return Method(
        PRUNED, unfolding_work(tiling, unfolding, entries, dtype), workspace_bytes(jobs, *workspaces), prepare
    )


def sample_cells(gather: Gather, dtype: DType) -> tuple[int, int]:
    """Return a group's padded outputs, and the number of elements that hold one sample's target."""
    pitch = round_up(gather.channels.outputs, lanes_for(dtype))
    return pitch, gather.channels.groups * windows_of(gather) // gather.batch.size * pitch


def entries_work(gather: Gather, source: Form, dtype: DType) -> Work:
    """Return the work of following a CSR source. The rates are for two threads, but one sample has only one."""
    channels = gather.channels
    pitch, held = sample_cells(gather, dtype)
    alone = 2 if gather.batch.size == 1 else 1
    pairs = source.entries * taps_of(gather) / (gather.depth.stride * gather.height.stride * gather.width.stride)
    own = {
        "entries": source.entries,
        "taps": source.entries * taps_of(gather),
        "pairs": pairs,
        "products": pairs * pitch / lanes_for(dtype),
    }
    steps = (gather.width.target_step, channels.target_step)
    sides = (gather.width.windows, channels.outputs)
    cells = held * gather.batch.size
    work = add_work(own, {"filled": scaled(dtype, cells) / 2}, copy_work(cells, dtype, (0, 1), steps, sides))
    return {"overhead": 1} | {kind: amount * alone for kind, amount in work.items()}


def by_source_entries(gather: Gather, packing: Packing, dtype: DType, source: Form, channels_last: bool) -> Method:
    """Price the kernel that follows the entries of a CSR source."""
    pitch, held = sample_cells(gather, dtype)
    images = gather.batch.size
    sample = entries.Sample(channels_last, pitch=pitch, strip=packing.chunk, parts=1, weight_size=0)

    def prepare(seconds: float) -> Prepared:
        return Prepared(Workers(entries.gather_entries, images, seconds, (held, dtype)), gather, (sample,))

    return Method(ENTRIES, entries_work(gather, source, dtype), workspace_bytes(images, (held, dtype)), prepare)
