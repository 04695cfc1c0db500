"""The checks and the plan of a frozen layer's call. Layers of one geometry share their plans."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from sparsenn_kernels.products.epilogue import Epilogue

from ..._planning.dispatch import Choice, Request, Route, Run
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.operands import DType, require_shape
from ..._storage.sparse import Array, Shape
from ..conv import gathering
from ..conv.geometry import Convolution, Options
from ..conv.method import Method, Reader, dense, route_of
from ..conv.packing import packing_of
from ..conv.routes import as_csr
from ..drivers.routes import finished
from ..products.routes import may_lead
from ..products.views import Matrix, View, c_steps
from .phases import PhasedFilters
from .weights import Filters

_PACKED = Reader(lambda operands: operands[2], {}, 0)


class LayerOptions(NamedTuple):
    """The checked options of a frozen convolution."""

    stride: Shape
    padding: Any  # a (before, after) pair for each axis, or a name such as "same"
    dilation: Shape
    groups: int
    channels_last: bool
    output_padding: Shape | None = None  # None unless the convolution is transposed

    @property
    def is_transposed(self) -> bool:
        return self.output_padding is not None


def geometry_of(
    x_shape: Shape, shape: Shape, options: LayerOptions | None, input_shape: Any = None
) -> tuple[Shape, Any]:
    """Return the result's shape and the `Convolution` for a weight of `shape`.

    A linear layer has no `options`, and None in place of the `Convolution`.
    """
    if options is not None:
        arguments = Options(
            stride=options.stride,
            padding=options.padding,
            dilation=options.dilation,
            groups=options.groups,
            channels_last=options.channels_last,
            input_shape=input_shape,
            output_padding=options.output_padding or 0,
        )
        convolution = Convolution.of(len(shape) - 2, x_shape, shape, arguments, is_transposed=options.is_transposed)
        result = convolution.x if options.is_transposed else convolution.y
        return result.array_shape, convolution
    if input_shape is not None:
        raise TypeError(f"input_shape is for convolutions, got {input_shape!r} for a linear layer; leave it out")
    if x_shape[-1:] != shape[1:2]:
        raise ValueError(f"x must have shape (..., {shape[1]}) for a weight of {shape[:2]}, got {x_shape}")
    return (*x_shape[:-1], shape[0]), None


def _routes(
    request: Request,
    x: Form,
    filters: Filters,
    convolution: Convolution | None,
    shape: Shape,
    options: Any,
    held: float,
) -> Iterator[Route]:
    """Yield every route to a contiguous result of `shape`. A linear layer has no `convolution`."""
    dtype = filters.dtype
    outputs = filters.shape[0]
    if convolution is None:
        matrix = Matrix.of(x, dtype)
        view = matrix.view
        layer = Convolution.of_matrices((matrix.rows, matrix.columns), outputs)
        gather: Any = layer.forward(matrix.steps, (outputs, 1), filters.steps)
    else:
        is_copied = filters.needs_adjacent_channels and not x.is_contiguous
        view = View.copied(x, dtype) if is_copied else View.of(x, dtype)
        gather = filters.gathers(convolution, view.steps, c_steps(shape), options.stride)

    def route(method: Method, source: Reader, lead: Form | None = None) -> Route:
        return route_of([method], [source, _PACKED], held, lead)

    for method in filters.methods(gather):
        found = route(method, dense(view))
        yield found._replace(path="sparse", lead=filters.density) if filters.is_pruned else found
    if x.is_sparse and not filters.is_rounded:
        if convolution is None:  # each row is a sample
            convolution = Convolution.of_matrices((matrix.rows, 1, matrix.columns), outputs)
            gather = convolution.forward((matrix.columns, 0, 1), (outputs, 0, 1), filters.steps)
        method = gathering.by_source_entries(gather, packing_of(gather, dtype), dtype, x, convolution.x.channels_last)
        yield route(method, as_csr(view), lead=x)
    elif not x.is_sparse and may_lead(request, x) and (filters.is_finite or request.path != "auto"):
        for method in filters.skipping_methods(gather, x.density):
            yield route(method, dense(view), lead=x)


def check_residual(residual: Form | None, shape: Shape) -> None:
    if residual is not None:
        if residual.is_sparse:
            raise TypeError("residual must be a dense array, got a sparse one; pass residual.toarray()")
        require_shape("residual", residual, shape, "the result")


def forward(
    dtype: DType, request: Request, residual: Form | None, x: Form, known: Any, given: Any, input_shape: Any
) -> Choice:
    """Plan a call. `known` and `given` are the fields of the `Filters` and the `LayerOptions`, as plain tuples.

    The plan's run takes the packed weight and the epilogue after the operands.
    """
    options = LayerOptions(*given) if given else None
    filters = PhasedFilters(*known) if options and options.is_transposed else Filters(*known)
    shape, convolution = geometry_of(x.shape, filters.given_shape, options, input_shape)
    check_residual(residual, shape)
    result = request.result(shape, dtype, [])
    held = result.buffered_nbytes + (0 if residual is None else residual.dense_copy_bytes(result.compute))

    def filling(fill: Callable[..., None]) -> Run:
        def run(out: Array | None, added: Any, source: Any, packed: Any, epilogue: Epilogue) -> Any:
            if added is not None:
                epilogue = epilogue._replace(residual=to_dense(added, result.compute), has_residual=True)
            buffer = result.buffer(out)
            fill(buffer, (added, source, packed), epilogue)
            return result.from_buffer(buffer, out)

        return run

    return request.choose(
        shape, *[finished(each, filling) for each in _routes(request, x, filters, convolution, shape, options, held)]
    )
