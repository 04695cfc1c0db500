"""The routes of a sparse convolution's products. Each is prepared as `step(result, operands, bias)`.

A call's last operand is its map.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.conv.packing import Packing
from sparsenn_kernels.lang.memory import CACHE_LINE
from sparsenn_kernels.points import forward, weights
from sparsenn_kernels.points.pairs import Entries, Sorted, sort_rows
from sparsenn_kernels.products.outer import outer_loops
from sparsenn_kernels.products.panels import WORD
from sparsenn_kernels.products.register_tile import SPARE_ROWS
from sparsenn_kernels.targets import tuning

from ..._planning.costs import Model, Work, add_work, price_steps
from ..._planning.dispatch import Request, Route
from ..._runtime.threads import Launch
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.operands import DType
from ..._storage.sparse import Array, Shape
from ..conv import engine
from ..conv.geometry import one_window
from ..conv.packing import packer as packer_for
from ..conv.routes import as_csr
from ..drivers.routes import densifying_work, scaled
from ..products.panels import (
    SKIPPING,
    TILES,
    WANTED_JOBS,
    Paneling,
    ceil_divide,
    evenly,
    lanes_for,
    parts_for,
    round_up,
)
from ..products.routes import may_lead, no_bias
from ..products.views import Fill, View, in_order
from ..products.workers import INT64, Workers, with_tables, workspace_bytes

_ENTRIES = Model("sparse_conv/entries", overhead=3e-5, pairs=6e-9, products=7e-10)
_EVERY_INPUT, _NONZEROS = TILES.named("sparse_conv/every_input"), SKIPPING.named("sparse_conv/nonzeros")
_MOST_TILE_ROWS = 512


class Sizes(NamedTuple):
    """Of a map."""

    sources: int
    targets: int
    pairs: int
    kernel: Shape

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def tile(self) -> int:
        """The targets of one job."""
        return min(round_up(ceil_divide(self.targets, WANTED_JOBS), WORD), _MOST_TILE_ROWS)


class _Source(NamedTuple):
    """How a kernel gets one operand's rows by rank."""

    read: Callable[[Sequence[Any], Array], Any]  # from the call's operands, and the side's rows
    work: Work
    nbytes: float


def _sorted(form: Form, dtype: DType, skips: bool) -> _Source:
    (count, channels), pitch = form.shape, round_up(form.shape[1], lanes_for(dtype))
    work = {"gathered_lines": count * pitch * dtype.itemsize / CACHE_LINE, "marked": skips * scaled(dtype, form.size)}
    launch, cells = Launch(sort_rows, ceil_divide(count, WORD), 2 * price_steps(work)), count * pitch + 2 * CACHE_LINE

    def read(operands: Sequence[Any], rows: Array) -> Sorted:
        into = Sorted(np.empty(cells, dtype), np.empty(cells // WORD if skips else 0, np.int64), pitch, channels, skips)
        launch((to_dense(operands[form.position], dtype), rows, count, into))
        return into

    nbytes = cells * (dtype.itemsize + skips / 8) + form.dense_copy_bytes(dtype) + form.csr_copy_bytes(dtype)
    return _Source(read, add_work(work, densifying_work(form, dtype)), nbytes)


def _entries(form: Form, dtype: DType) -> _Source:
    reader = as_csr(View.of(form, dtype))
    return _Source(lambda operands, rows: Entries(reader.read(operands), rows), reader.work, reader.nbytes)


def _ways(request: Request, x: Form, dtype: DType) -> Iterator[tuple[Model, _Source]]:
    yield _EVERY_INPUT, _sorted(x, dtype, False)
    if x.is_sparse:
        yield _ENTRIES, _entries(x, dtype)
    elif may_lead(request, x):
        yield _NONZEROS, _sorted(x, dtype, True)


def _entries_work(x: Form, sizes: Sizes, registers: float) -> Work:
    return {"overhead": 1, "pairs": sizes.pairs, "products": sizes.pairs * x.density * x.shape[1] * registers}


def _route(model: Model, x: Form, work: Work, nbytes: float, prepare: Callable[[float], Fill]) -> Route:
    path, lead = ("dense", None) if model is _EVERY_INPUT else ("sparse", x)
    return Route(path, model, work, nbytes, prepare, lead)


def gather_routes(
    request: Request, x: Form, weight: View, sizes: Sizes, is_backward: bool, held: float
) -> Iterator[Route]:
    """From `x` to `y`; or from `dy`, by the transposed map and weight, to `dx`."""
    dtype, shape, steps = weight.dtype, weight.form.shape, weight.steps
    if is_backward:
        shape, steps = (shape[1], shape[0], *shape[2:]), (steps[1], steps[0], *steps[2:])
    (outputs, inputs, *_), filters, jobs = shape, one_window(shape, 1, steps), ceil_divide(sizes.targets, sizes.tile)

    def route(model: Model, source: _Source) -> Route:
        paneling = Paneling.of(outputs, dtype, skips=model is _NONZEROS)
        width, pitch = paneling.width, paneling.columns
        packing = Packing(paneling.unit, 1, sizes.taps * inputs, width, ceil_divide(outputs, width), width)
        packer = packer_for(filters, packing, dtype)
        tiles = forward.Tiles(sizes.tile, inputs, outputs, pitch, paneling.depth, np.empty(0, np.int64))
        workspaces = with_tables(forward.workspace(tiles, sizes.taps), dtype)

        def prepare(seconds: float) -> Fill:
            own = tiles if model is _ENTRIES else tiles._replace(loops=paneling.loops(dtype, x.density, outputs))
            workers = Workers(forward.gather_neighbors, jobs, seconds, *workspaces)

            def step(out: Array, operands: Sequence[Any], bias: Array) -> None:
                neighbors = operands[-1].transposed() if is_backward else operands[-1]
                rows, packed = source.read(operands, neighbors._inputs.rows), packer.pack(weight.read(operands))
                epilogue = engine.epilogue_of(dtype, bias=None if bias is no_bias(dtype) else bias)
                workers(neighbors._pairs, rows, packed, epilogue, out, neighbors._outputs.rows, packing, own)

            return step

        if model is _ENTRIES:
            work = _entries_work(x, sizes, pitch / paneling.lanes)
        else:
            work = {"overhead": 3, "jobs": jobs * sizes.taps / 4} | paneling.work(sizes.pairs, inputs, x.density)
        work = add_work(work, source.work, packer.work, weight.work, {"filled": scaled(dtype, sizes.targets * pitch)})
        return _route(
            model,
            x,
            work,
            held + source.nbytes + weight.nbytes + packer.nbytes + workspace_bytes(jobs, *workspaces),
            prepare,
        )

    return (route(*way) for way in _ways(request, x, dtype))


def weight_routes(
    request: Request, dy: Form, x: Form, dtype: DType, sizes: Sizes, order: Shape, held: float
) -> Iterator[Route]:
    """Into a contiguous gradient, whose axes lie in this `order`."""
    (outputs, inputs), lanes, taps = (dy.shape[1], x.shape[1]), lanes_for(dtype), sizes.taps
    pitch, upstream = round_up(outputs, lanes), _sorted(dy, dtype, False)
    tap_cells, tiles = (inputs + SPARE_ROWS) * pitch, ceil_divide(sizes.targets, sizes.tile)
    parts = parts_for(1, tiles, sizes.targets, sizes.pairs * inputs * pitch / lanes, taps * tap_cells * dtype.itemsize)
    bands, room = min(ceil_divide(WANTED_JOBS, parts), taps), (2 * sizes.tile + taps, INT64)

    def route(model: Model, source: _Source) -> Route:
        skips = model is _NONZEROS
        strip = evenly(pitch, (tuning().skip_registers if skips else tuning().tile_registers) * lanes, lanes)

        def prepare(seconds: float) -> Fill:
            loops = outer_loops(dtype, [] if model is _ENTRIES else [strip, pitch % strip], skips=skips)
            shares = weights.Shares(sizes.tile, parts, bands, strip, tap_cells, loops)
            workers = Workers(weights.weigh_neighbors, parts * bands, seconds, room)

            def step(gradient: Array, operands: Sequence[Any], bias: Array) -> None:
                neighbors, totals = operands[-1], np.zeros((parts, *sizes.kernel, inputs + SPARE_ROWS, pitch), dtype)
                rows = source.read(operands, neighbors._inputs.rows), upstream.read(operands, neighbors._outputs.rows)
                workers(neighbors._pairs, *rows, totals, shares)
                with np.errstate(all="ignore"):
                    total = np.add.reduce(totals[..., :inputs, :outputs], axis=0)
                in_order(gradient, (outputs, inputs, *sizes.kernel), order)[...] = np.moveaxis(total, (-1, -2), (0, 1))

            return step

        if model is _ENTRIES:
            work = _entries_work(x, sizes, pitch / lanes)
        else:
            paneling = Paneling(skips, lanes, lanes, pitch, strip, WORD if skips else sizes.tile, skips)
            work = {"overhead": 6} | paneling.work(inputs * tiles * taps, max(sizes.pairs / tiles / taps, 1), x.density)
        work = add_work(work, source.work, upstream.work, {"copied": scaled(dtype, (parts + 2) * taps * tap_cells)})
        nbytes = source.nbytes + upstream.nbytes + (parts + 1) * taps * tap_cells * dtype.itemsize
        return _route(model, x, work, held + nbytes + workspace_bytes(parts * bands, room), prepare)

    return (route(*way) for way in _ways(request, x, dtype))
