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
from ..products.panels import lanes_for
from ..products.routes import dense_storage_routes, may_lead
from ..products.views import Fill, Matrix, Product, View, c_steps, merged_step
from . import gathering, per_call, weighing
from .geometry import Convolution, tracks_of, windows_of
from .method import Method, Reader, route_of
from .packing import NO_PACKING, Packer, packer, packing_of
from .tiling import with_long_lines

_MOST_SKIPPED_PHASES = 27  # each stages `dy` again, which beyond this no zeros of `x` repay


def dense(view: View) -> Reader:
    return Reader(view.read, view.work, view.nbytes)


def as_csr(view: View, layout: tuple[int, int] | None = None) -> Reader:
    form = view.form
    dtype = view.dtype

    def read(operands: Sequence[Any]) -> Csr:
        return to_csr(operands[form.position], dtype, layout)

    work = transposing_work(form) if form.is_sparse else scan_work(dtype, form.size, form.entries)
    is_refolded = not form.is_sparse or layout not in (None, form.shape)
    return Reader(read, work, form.csr_copy_bytes(dtype) + is_refolded * 4 * csr_bytes(form.rows, form.entries, dtype))


def _as_matrices(gather: Gather, source: View) -> tuple[Matrix, tuple[int, int]] | None:
    """If the gather is a plain product, its source as (windows, inputs), and the target's steps."""
    tracks = tracks_of(gather)
    channels = gather.channels
    if channels.groups > 1 or gather.target_start or gather.weight_start:
        return None
    if any((track.taps, track.stride, track.before, track.size) != (1, 1, 0, track.windows) for track in tracks):
        return None
    sizes = [track.size for track in tracks]
    source_step = merged_step(sizes, [track.source_step for track in tracks])
    target_step = merged_step(sizes, [track.target_step for track in tracks])
    if source_step is None or target_step is None:
        return None
    return Matrix(source, windows_of(gather), channels.inputs, source_step, channels.source_step), (
        target_step,
        channels.target_step,
    )


def _without_densifying(routes: Iterator[Route], *views: View) -> Iterator[Route]:
    """The sparse path never makes a sparse operand dense just to skip its zeros."""
    has_csr = any(view.form.is_sparse for view in views)
    return (route for route in routes if route.path == "dense" or not has_csr)


def _by_source_entries(gather: Gather, dtype: DType, source: Form, channels_last: bool) -> Method:
    packing = packing_of(gather, dtype, gather.channels.outputs)
    method = gathering.by_source_entries(gather, packing, dtype, source, channels_last)
    return per_call.with_packing(method, packer(gather, packing, dtype), dtype)


def matrix_routes(request: Request, product: Product) -> Iterator[Route]:
    """The engine's routes for a product of dense matrices, as a convolution of one tap."""
    a, b, out_steps, _, held_bytes = product
    rows, depth, columns = product.sizes
    if 0 in product.sizes or a.form.is_sparse or b.form.is_sparse:
        return
    steps = (a.row_step, a.column_step), out_steps, (b.column_step, b.row_step, 0)
    gather = Convolution.of_matrices((rows, depth), columns).forward(*steps)
    readers = [dense(a.view), dense(b.view)]
    yield route_of([per_call.by_lists(gather, product.dtype)], readers, held_bytes)
    if may_lead(request, a.form):
        yield route_of([per_call.by_lists(gather, product.dtype, a.form.density)], readers, held_bytes, a.form)


def gather_routes(
    request: Request,
    gathers: list[Gather],
    source: View,
    weight: View,
    convolution: Convolution,
    as_rows: Sequence[Callable[[Csr], Csr]],
    target_size: int,
    bias_step: int,
    held_bytes: float,
) -> Iterator[Route]:
    """`as_rows` has a function for each gather, which makes its CSR weight from the convolution's, or is empty."""
    dtype = source.dtype
    readers = [dense(source), dense(weight)]
    channels = gathers[0].channels
    joined = [with_long_lines(gather) for gather in gathers]
    is_whole = len(gathers) == 1 and windows_of(gathers[0]) * channels.outputs == target_size
    if is_whole and (plain := _as_matrices(gathers[0], source)):
        factor = Matrix(weight, channels.inputs, channels.outputs, channels.input_step, channels.output_step)
        product = Product(plain[0], factor, plain[1], (0, bias_step), held_bytes)
        yield from _without_densifying(dense_storage_routes(request, product), source, weight)
    yield route_of([per_call.by_lists(gather, dtype) for gather in joined], readers, held_bytes)
    if channels.outputs <= 2 * lanes_for(dtype) and all(map(per_call.can_spread, joined)):
        yield route_of([per_call.by_spread_taps(gather, dtype) for gather in joined], readers, held_bytes)
    if may_lead(request, source.form) and not source.form.is_sparse:
        for skipping in (per_call.by_lists, per_call.by_rows):
            methods = [skipping(gather, dtype, source.form.density) for gather in joined]
            yield route_of(methods, readers, held_bytes, source.form)
    for phases in zip(*[gathering.across_groups(gather, dtype) for gather in gathers], strict=True):
        yield route_of([per_call.with_packing(method, NO_PACKING, dtype) for method in phases], readers, held_bytes)
    if source.form.is_sparse:
        methods = [_by_source_entries(gather, dtype, source.form, convolution.x.channels_last) for gather in gathers]
        yield route_of(methods, [as_csr(source), dense(weight)], held_bytes, source.form)
    if as_rows and may_lead(request, weight.form):
        methods = [
            per_call.with_packing(
                gathering.by_weight_entries(gather, dtype, weight.form.density), Packer({}, 0, rows), dtype
            )
            for gather, rows in zip(joined, as_rows, strict=True)
        ]
        entries = as_csr(weight, (convolution.weight.shape[0], math.prod(convolution.weight.shape[1:])))
        if as_rows[0] is not same_rows:
            reordering = {"assemblies": 8 * len(gathers), "transposed": 8 * weight.form.entries * len(gathers)}
            nbytes = 80 * weight.form.entries + 24 * math.prod(convolution.weight.shape[2:])  # with each tap's place
            entries = Reader(entries.read, entries.work | reordering, entries.nbytes + nbytes)
        yield route_of(methods, [dense(source), entries], held_bytes, weight.form)


def same_rows(weight: Csr) -> Csr:
    return weight


def _phase_rows(numbering: Gather, weight: Csr) -> Csr:
    """A phase's weight, (groups * outputs, inputs * taps). The steps of `numbering` are those of a C-ordered weight."""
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
    """Into a contiguous gradient of zeros, with these steps."""
    dtype = x.dtype
    size = math.prod(convolution.weight.shape)
    forward = convolution.forward(x.steps, dy.steps, steps)
    phases = convolution.backward(x.steps, dy.steps, steps)
    channels = forward.channels
    if plain := _as_matrices(forward, x):
        upstream = Matrix(dy, windows_of(forward), channels.outputs, *plain[1])
        product = Product(upstream.T, plain[0], (channels.output_step, channels.input_step), (0, 0), held_bytes)
        yield from _without_densifying(dense_storage_routes(request, product), x, dy)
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

    yield (usual := route([forward], x, dy, None))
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
    """The phases pad `dy`, and a NaN in `x` that met that padding would reach taps that never read it."""

    def prepare(seconds: float) -> Fill:
        first_try = route.prepare(seconds)

        def step(gradient: Array, operands: Sequence[Any], bias: Array) -> None:
            first_try(gradient, operands, bias)
            if not np.isfinite(gradient).all():
                usual.prepare(seconds)(gradient, operands, bias)

        return step

    return route._replace(prepare=prepare, nbytes=max(route.nbytes, usual.nbytes))


def pattern_route(convolution: Convolution, x: View, dy: View, weight: Form, held_bytes: float) -> Route:
    """The gradient of a sparse weight, computed only at its entries."""
    gather = with_long_lines(convolution.forward(x.steps, dy.steps, c_steps(weight.shape)))
    return route_of([weighing.on_pattern(gather, x.dtype, weight)], [dense(x), dense(dy)], held_bytes, weight)
