"""Builds from the ops what more than one front end or pass needs."""

from collections.abc import Sequence

from .graph import Graph, Node
from .ops import Cast, Elementwise, Expand, LayerNorm, MatMul, Reduce, Reshape, Transpose
from .sizes import Size, product
from .types import DType


def apply(graph: Graph, function: str, *operands: Node | float) -> Node:
    """Add an elementwise function. A number takes the type of the last operand that is a node."""
    dtype = [operand.dtype for operand in operands if isinstance(operand, Node)][-1]
    nodes = [operand if isinstance(operand, Node) else graph.add_scalar(operand, dtype) for operand in operands]
    return graph.add(Elementwise(function), *nodes)


def cast(graph: Graph, x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else graph.add(Cast(dtype), x)


def reshape(graph: Graph, x: Node, shape: Sequence[Size]) -> Node:
    if isinstance(x.op, Reshape):
        x = x.operands[0]
    return x if x.shape == tuple(shape) else graph.add(Reshape(tuple(shape)), x)


def transpose(graph: Graph, x: Node, order: Sequence[int]) -> Node:
    if isinstance(x.op, Transpose):
        order = [x.op.order[axis] for axis in order]
        x = x.operands[0]
    return x if list(order) == list(range(x.rank)) else graph.add(Transpose(tuple(order)), x)


def swap_axes(graph: Graph, x: Node, first: int, second: int) -> Node:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return transpose(graph, x, order)


def matmul(graph: Graph, a: Node, b: Node) -> Node:
    """Add `numpy.matmul(a, b)`, where either may be a vector."""
    rows = a if a.rank != 1 else reshape(graph, a, (1, *a.shape))
    columns = b if b.rank != 1 else reshape(graph, b, (*b.shape, 1))
    y = graph.add(MatMul(), rows, columns)
    row_count = y.shape[-2:-1] if a.rank != 1 else ()
    column_count = y.shape[-1:] if b.rank != 1 else ()
    return reshape(graph, y, (*y.shape[:-2], *row_count, *column_count))


def power(graph: Graph, x: Node, exponent: float) -> Node | None:
    """Add `x ** exponent` for floats, if a few products or a root make it."""
    if exponent in (0.5, -0.5):
        return apply(graph, "sqrt" if exponent > 0 else "rsqrt", x)
    if exponent not in (-2, -1, 1, 2, 3, 4):
        return None
    y = x
    for _ in range(abs(int(exponent)) - 1):
        y = apply(graph, "multiply", y, x)
    return y if exponent > 0 else apply(graph, "divide", 1.0, y)


def leaky_relu(graph: Graph, x: Node, slope: Node | float) -> Node:
    return apply(graph, "where", apply(graph, "less", 0.0, x), x, apply(graph, "multiply", x, slope))


def softplus(graph: Graph, x: Node) -> Node:
    """Add `log(1 + exp(x))`, in a form that can't overflow."""
    decayed = apply(graph, "exp", apply(graph, "negative", apply(graph, "abs", x)))
    return apply(graph, "add", apply(graph, "relu", x), apply(graph, "log1p", decayed))


def log_softmax(graph: Graph, x: Node, axis: int) -> Node:
    shifted = apply(graph, "subtract", x, graph.add(Reduce("max", (axis,)), x))
    total = graph.add(Reduce("sum", (axis,)), apply(graph, "exp", shifted))
    return apply(graph, "subtract", shifted, apply(graph, "log", total))


def layer_norm(graph: Graph, x: Node, first_axis: int, op: LayerNorm, scale: Node | None, shift: Node | None) -> Node:
    """Add a norm over all the axes from `first_axis` on."""
    length = product(x.shape[first_axis:])
    rows = reshape(graph, x, (*x.shape[:first_axis], length))
    scale, shift = (None if vector is None else reshape(graph, vector, (length,)) for vector in (scale, shift))
    return reshape(graph, graph.add(op, rows, scale=scale, shift=shift), x.shape)


def group_norm(graph: Graph, x: Node, groups: Size, eps: float, scale: Node | None, shift: Node | None) -> Node:
    """Add a group norm of `(batch, channels, *spatial)`. With a group for each channel, it is an instance norm.

    Each channel's own mean and variance come first, which suits any layout. A group's follow from its channels'.
    """
    batch, channels, *spatial = x.shape
    by_group = (batch, groups, channels // groups)
    column = (channels, *[1] * len(spatial))
    cells = reshape(graph, x, (batch, channels, product(spatial)))
    means = reshape(graph, graph.add(Reduce("mean", (2,)), cells), by_group)
    variances = reshape(graph, graph.add(Reduce("variance", (2,)), cells), by_group)

    mean = graph.add(Reduce("mean", (2,)), means)
    distances = apply(graph, "subtract", means, mean)
    spreads = apply(graph, "add", variances, apply(graph, "multiply", distances, distances))
    inverse = apply(graph, "rsqrt", apply(graph, "add", graph.add(Reduce("mean", (2,)), spreads), eps))

    def for_each_channel(statistic: Node) -> Node:
        return reshape(graph, graph.add(Expand(by_group), statistic), (batch, *column))

    factor = for_each_channel(inverse)
    if scale is not None:
        factor = apply(graph, "multiply", factor, reshape(graph, scale, column))
    y = apply(graph, "multiply", apply(graph, "subtract", x, for_each_channel(mean)), factor)
    return y if shift is None else apply(graph, "add", y, reshape(graph, shift, column))
