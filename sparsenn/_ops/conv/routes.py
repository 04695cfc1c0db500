"""The routes of a convolution's three products."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from sparsenn_kernels.conv.geometry import Gather, taps_of
from sparsenn_kernels.csr import Csr

from ..._planning.dispatch import Request, Route
from ..._storage.convert import csr_bytes, to_csr
from ..._storage.forms import Form
from ..._storage.listed import Listed
from ..._storage.operands import DType
from ..._storage.sparse import Array, Shape, entry_rows
from ..drivers.routes import scan_work, transposing_work
from ..products.corrupt import must_check_weight
from ..products.panels import lanes_for
from ..products.routes import may_lead
from ..products.views import Fill, Matrix, Product, View, c_steps, merged_step
from . import gathering, per_call, weighing
from .geometry import Convolution, tracks_of, windows_of
from .matrices import matrix_routes
from .method import Method, Reader, dense, route_of
from .packing import NO_PACKING, Packer, packer, packing_of
from .tiling import is_plain, with_long_lines

_MOST_SKIPPED_PHASES = 27  # each stages `dy` again, which beyond this no zeros of `x` repay


def as_csr(view: View, layout: tuple[int, int] | None = None) -> Reader:
    form = view.form
    dtype = view.dtype

    def read(operands: Sequence[Any]) -> Csr:
        return to_csr(operands[form.position], dtype, layout)

    work = transposing_work(form) if form.is_sparse else scan_work(dtype, form.size, form.entries)
    is_refolded = not form.is_sparse or layout not in (None, form.shape)
    return Reader(read, work, form.csr_copy_bytes(dtype) + is_refolded * 4 * csr_bytes(form.rows, form.entries, dtype))


def _as_matrices(gather: Gather, source: View) -> tuple[Matrix, tuple[int, int]] | None:
    """Return the source as a (windows, inputs) matrix and the target's steps, if the gather is a plain product."""
    tracks = tracks_of(gather)
    channels = gather.channels
    if channels.groups > 1 or gather.target_start or gather.weight_start or not all(map(is_plain, tracks)):
        return None
    sizes = [track.size for track in tracks]
    source_step = merged_step(sizes, [track.source_step for track in tracks])
    target_step = merged_step(sizes, [track.target_step for track in tracks])
    if source_step is None or target_step is None:
        return None
    matrix = Matrix(source, windows_of(gather), channels.inputs, source_step, channels.source_step)
    return matrix, (target_step, channels.target_step)


def _by_source_entries(gather: Gather, dtype: DType, source: Form, channels_last: bool) -> Method:
    packing = packing_of(gather, dtype, widest=gather.channels.outputs)
    method = gathering.by_source_entries(gather, packing, dtype, source, channels_last)
    return per_call.with_packing(method, packer(gather, packing, dtype), dtype)


def _window_routes(
    request: Request, gathers: list[Gather], source: View, weight: View, held_bytes: float
) -> Iterator[Route]:
    """Yield the engine's routes for gathers that aren't a plain product."""
    dtype = source.dtype
    readers = [dense(source), dense(weight)]
    yield route_of([per_call.by_lists(gather, dtype) for gather in gathers], readers, held_bytes)
    if gathers[0].channels.outputs <= 2 * lanes_for(dtype) and all(map(per_call.can_spread, gathers)):
        yield route_of([per_call.by_spread_taps(gather, dtype) for gather in gathers], readers, held_bytes)
    if may_lead(request, source.form) and not source.form.is_sparse:
        checks_weight = must_check_weight(request, source.form, weight.form, sum(map(windows_of, gathers)))
        for skipping in (per_call.by_lists, per_call.by_rows):
            methods = [skipping(gather, dtype, source.form.density, checks_weight=checks_weight) for gather in gathers]
            yield route_of(methods, readers, held_bytes, source.form)


def _pruned_route(
    gathers: list[Gather],
    source: View,
    weight: View,
    shape: Shape,
    as_rows: Sequence[Callable[[Csr], Csr]],
    held_bytes: float,
) -> Route:
    """Return the route that follows the entries of a weight of this full `shape`."""
    methods = []
    for gather, rows in zip(gathers, as_rows, strict=True):
        method = gathering.by_weight_entries(gather, source.dtype, weight.form.density)
        methods.append(per_call.with_packing(method, Packer(work={}, nbytes=0, pack=rows), source.dtype))
    entries = as_csr(weight, (shape[0], math.prod(shape[1:])))
    if as_rows[0] is not same_rows:
        reordering = {"assemblies": 8 * len(gathers), "transposed": 8 * weight.form.entries * len(gathers)}
        nbytes = 80 * weight.form.entries + 24 * math.prod(shape[2:])  # with each tap's place
        entries = Reader(entries.read, entries.work | reordering, entries.nbytes + nbytes)
    return route_of(methods, [dense(source), entries], held_bytes, weight.form)


def gather_routes(
    request: Request,
    gathers: list[Gather],
    source: View,
    weight: View,
    convolution: Convolution,
    *,
    as_rows: Sequence[Callable[[Csr], Csr]],
    target_size: int,
    bias: Form | None,
    held_bytes: float,
) -> Iterator[Route]:
    """Yield every route that runs these gathers into one target.

    `as_rows` has a function for each gather, which makes its CSR weight from the convolution's. Without any, the
    weight's entries aren't followed.
    """
    dtype = source.dtype
    channels = gathers[0].channels
    merged = [with_long_lines(gather) for gather in gathers]
    is_whole = len(gathers) == 1 and windows_of(gathers[0]) * channels.outputs == target_size
    if is_whole and (plain := _as_matrices(gathers[0], source)):
        rows, target_steps = plain
        factor = Matrix(weight, channels.inputs, channels.outputs, channels.input_step, channels.output_step)
        bias_steps = (0, int(bias is not None and bias.size > 1))
        yield from matrix_routes(
            request, Product(rows, factor, target_steps, bias_steps, held_bytes), is_b_a_weight=True
        )
    else:
        yield from _window_routes(request, merged, source, weight, held_bytes)
    for phases in zip(*[gathering.across_groups(gather, dtype) for gather in gathers], strict=True):
        methods = [per_call.with_packing(method, NO_PACKING, dtype) for method in phases]
        yield route_of(methods, [dense(source), dense(weight)], held_bytes)
    if source.form.is_sparse:
        methods = [_by_source_entries(gather, dtype, source.form, convolution.x.channels_last) for gather in gathers]
        yield route_of(methods, [as_csr(source), dense(weight)], held_bytes, source.form)
    if as_rows and may_lead(request, weight.form):
        yield _pruned_route(merged, source, weight, convolution.weight.shape, as_rows, held_bytes)


def same_rows(weight: Csr) -> Csr:
    return weight


def _phase_rows(numbering: Gather, weight: Csr) -> Csr:
    """Return a phase's weight, (groups * outputs, inputs * taps). `numbering` has a C-ordered weight's steps."""
    channels = numbering.channels
    taps = taps_of(numbering)
    all_taps = channels.output_step
    places = np.full(channels.output_step, -1)
    tap_steps = [np.arange(track.taps) * track.weight_step for track in tracks_of(numbering)[1:]]
    places[numbering.weight_start + sum(np.ix_(*tap_steps), np.int64(0)).ravel()] = np.arange(taps)
    group, source = np.divmod(entry_rows(weight), channels.inputs)
    target, tap = np.divmod(weight.indices, all_taps)
    kept = places[tap] >= 0
    coordinates = (group * channels.outputs + target)[kept], (source * taps + places[tap])[kept]
    shape = (channels.groups * channels.outputs, channels.inputs * taps)
    return Listed(*coordinates, weight.data[kept]).to_csr(*shape)


def phase_rows(convolution: Convolution, x_steps: Shape, y_steps: Shape) -> list[Callable[[Csr], Csr]]:
    numberings = convolution.backward(x_steps, y_steps, c_steps(convolution.weight.array_shape))
    return [partial(_phase_rows, numbering) for numbering in numberings]


def weight_routes(
    request: Request, convolution: Convolution, x: View, dy: View, steps: Shape, held_bytes: float
) -> Iterator[Route]:
    """Yield every route of the weight's gradient. Each fills a contiguous array of zeros that has these `steps`."""
    dtype = x.dtype
    size = math.prod(convolution.weight.shape)
    forward = convolution.forward(x.steps, dy.steps, steps)
    phases = convolution.backward(x.steps, dy.steps, steps)
    channels = forward.channels
    if plain := _as_matrices(forward, x):
        upstream = Matrix(dy, windows_of(forward), channels.outputs, *plain[1])
        product = Product(upstream.T, plain[0], (channels.output_step, channels.input_step), (0, 0), held_bytes)
        yield from matrix_routes(request, product, is_b_a_weight=False)
    if gathering.is_depthwise(forward):
        yield route_of([weighing.across_groups(forward, dtype, size)], [dense(x), dense(dy)], held_bytes)
    if not plain:
        yield from _panel_weight_routes(request, forward, phases, x, dy, size, held_bytes)
    for gathers, source, target in [([forward], x, dy), (phases, dy, x)]:
        if gathers and source.form.is_sparse:
            channels_last = convolution.x.channels_last
            methods = [weighing.by_source_entries(each, dtype, size, source.form, channels_last) for each in gathers]
            yield route_of(methods, [as_csr(source), dense(target)], held_bytes, source.form)


def _panel_weight_routes(
    request: Request, forward: Gather, phases: list[Gather], x: View, dy: View, size: int, held_bytes: float
) -> Iterator[Route]:
    def route(gathers: list[Gather], source: View, target: View, skipped: Form | None) -> Route:
        methods = [weighing.by_panels(with_long_lines(gather), x.dtype, size, skipped=skipped) for gather in gathers]
        return route_of(methods, [dense(source), dense(target)], held_bytes, skipped)

    usual = route([forward], x, dy, skipped=None)
    yield usual
    if forward.channels.outputs <= 4 * lanes_for(x.dtype):  # more would repay picking a panel
        in_place = weighing.by_panels(with_long_lines(forward), x.dtype, size, is_picked=False)
        yield route_of([in_place], [dense(x), dense(dy)], held_bytes)
    if may_lead(request, dy.form) and not dy.form.is_sparse:
        yield route([forward], x, dy, dy.form)
    if len(phases) == 1:
        yield _redone_unless_finite(route(phases, dy, x, None), usual)
    if may_lead(request, x.form) and not x.form.is_sparse and 0 < len(phases) <= _MOST_SKIPPED_PHASES:
        yield _redone_unless_finite(route(phases, dy, x, x.form), usual)


def _redone_unless_finite(route: Route, usual: Route) -> Route:
    """Wrap a route by phases, so that the `usual` one redoes a gradient that isn't finite.

    The phases pad `dy`, and a NaN in `x` that met that padding would reach taps that never read it.
    """

    def prepare(seconds: float) -> Fill:
        first_try = route.prepare(seconds)

        def step(gradient: Array, operands: Sequence[Any], bias: Array) -> None:
            first_try(gradient, operands, bias)
            if not np.isfinite(gradient).all():
                usual.prepare(seconds)(gradient, operands, bias)

        return step

    return route._replace(prepare=prepare, nbytes=max(route.nbytes, usual.nbytes))


def pattern_route(convolution: Convolution, x: View, dy: View, weight: Form, held_bytes: float) -> Route:
    """Return the route that computes a sparse weight's gradient only at its entries."""
    gather = with_long_lines(convolution.forward(x.steps, dy.steps, c_steps(weight.shape)))
    return route_of([weighing.on_pattern(gather, x.dtype, weight)], [dense(x), dense(dy)], held_bytes, weight)
