"""Proves which steps may leave out a batch's padded tokens.

From each masked self-attention on, it follows every value that would then be wrong at those tokens, and the axes
that number its samples and its tokens. Each use of such a value must keep the tokens apart, or mask them as keys, or
pick positions that are then always computed. One use of any other kind, and nothing is skipped.
"""

import operator
from typing import Any

from torch import fx

from . import attention, products, steps, tokens
from .nodes import RESHAPES, VIEWS, example, is_step, name_of, shape_of

Axes = tuple[int, ...]  # those of the samples and of the tokens; or one axis, along which they are merged
_ROWS, _MERGED, _HEADS = (0, 1), (0,), (0, 2)
# These give finite values for zeros, and mix no positions.
_CELL_BY_CELL = {"add", "iadd", "sub", "mul", "imul", "neg", "abs", "tanh", "sigmoid", "relu", "gelu", "silu", "where"}
_CELL_BY_CELL |= {"masked_fill", "clamp", "to", "float", "clone", "detach", "leaky_relu", "elu"}
_ALONG_THE_LAST = {"linear", "layer_norm", "rms_norm"}


class _Unproven(Exception):
    pass


def _parts(node: fx.Node) -> list[Any]:
    """Of a concatenation, those that aren't empty."""
    return [part for part in node.args[0] if 0 not in shape_of(part)]  # type: ignore[union-attr]


def _viewed(node: Any) -> Any:
    """The step of which it is a view, or in a fresh cache of keys, a copy."""
    while True:
        if is_step(node) and node.target is steps.columns:
            node = node.kwargs["x"]
        elif name_of(node) in VIEWS and node.args:
            node = node.args[0]
        elif name_of(node) == "cat" and node.args and len(_parts(node)) == 1:
            node = _parts(node)[0]
        else:
            return node


def _projections(node: fx.Node) -> list[fx.Node]:
    """The linear layers that make an attention's operands, if they all read one input."""
    layers = [_viewed(node.kwargs[name]) for name in ("query", "key", "value")]
    are_linear = all(
        is_step(each) and each.target is products.product and "geometry" not in each.kwargs for each in layers
    )
    return layers if are_linear and len({each.kwargs["x"] for each in layers}) == 1 else []


class _Proof:
    def __init__(self, samples: Any, length: Any) -> None:
        self.sizes = samples, length
        self.axes: dict[fx.Node, Axes] = {}
        self.positions: list[Any] = []  # indices and slices of the tokens that must be computed

    def rows(self, node: Any) -> Axes:
        leading = shape_of(node)[:-1]
        if leading != self.sizes and leading != (self.sizes[0] * self.sizes[1],):
            raise _Unproven
        return _ROWS if len(leading) == 2 else _MERGED

    def _of_step(self, node: fx.Node, wrong: list[fx.Node]) -> Axes:
        operands = {name: value for name, value in node.kwargs.items() if isinstance(value, fx.Node) and value in wrong}
        others = {name: value for name, value in node.kwargs.items() if name not in tokens.OPERANDS}
        if any(leaf in wrong for leaf in _nodes_in(others)):
            raise _Unproven
        if node.target is attention.attend:
            expected = {
                "query": _HEADS,
                "key": (0, 3) if node.kwargs.get("is_key_flipped") else _HEADS,
                "value": _HEADS,
            }
            if not node.meta.get("masks_itself") or any(self.axes[x] != expected[name] for name, x in operands.items()):
                raise _Unproven
            return _HEADS
        is_by_rows = node.target in (products.product, steps.norm, steps.pointwise, steps.columns)
        if (
            not is_by_rows
            or node.kwargs.get("axis", -1) not in (-1, len(shape_of(node)) - 1)
            or "geometry" in node.kwargs
        ):
            raise _Unproven
        if any(self.axes[x] != self.rows(x) for x in operands.values()):
            raise _Unproven
        return self.rows(node)

    def _of_index(self, node: fx.Node, axes: Axes) -> Axes | None:
        index = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
        if not all(isinstance(item, slice) or type(item) is int for item in index):
            raise _Unproven
        whole = (slice(None), slice(0, None))
        sample, *token = (index[axis] if axis < len(index) else whole[0] for axis in axes)
        if sample not in whole:
            raise _Unproven
        if token and token[0] not in whole:
            if _nodes_in(token):
                raise _Unproven
            self.positions.append(token[0])
            node.meta["reads_padded"] = True
            return None
        return tuple(axis - sum(type(item) is int for item in index[:axis]) for axis in axes)

    def _of_view(self, node: fx.Node, name: str, x: Any) -> Axes | None:
        axes = self.axes[x]
        if isinstance(example(x), tuple | list):
            return axes
        if name == "getitem":
            return self._of_index(node, axes)
        if name in RESHAPES:
            if shape_of(node)[: max(axes) + 1] == shape_of(x)[: max(axes) + 1]:
                return axes
            if axes == self.rows(x):
                return self.rows(node)
        rank, numbers = len(shape_of(x)), node.args[1] if isinstance(node.args[-1], tuple | list) else node.args[1:]
        if name in ("transpose", "permute") and not node.kwargs and all(type(each) is int for each in numbers):  # type: ignore[union-attr]
            order = [each % rank for each in numbers]  # type: ignore[union-attr, operator]
            if name == "transpose":
                order = [dict(zip(order, order[::-1], strict=True)).get(axis, axis) for axis in range(rank)]
            return tuple(order.index(axis) for axis in axes)
        axis = node.args[2] if len(node.args) > 2 else node.kwargs.get("dim", 0)
        if name in ("split", "chunk") and type(axis) is int and axis % rank not in axes:
            return axes
        raise _Unproven

    def follow(self, node: fx.Node) -> Axes | None:
        """The axes of a node that uses a wrong value, or None if its own value is right."""
        wrong, name = [used for used in node.all_input_nodes if used in self.axes], name_of(node) or ""
        if is_step(node):
            return self._of_step(node, wrong)
        if node.meta["is_barrier"]:
            raise _Unproven
        if name in VIEWS and wrong == [node.args[0]]:
            return self._of_view(node, name, wrong[0])
        axes, shapes = {self.axes[x] for x in wrong}, {shape_of(x) for x in wrong}
        is_copy = name == "cat" and node.args and len(_parts(node)) == 1
        if (is_copy or name in _CELL_BY_CELL) and len(axes) == 1 and shapes == {shape_of(node)}:
            return axes.pop()
        is_by_rows = name in _ALONG_THE_LAST and wrong == [node.args[0]] and axes == {self.rows(wrong[0])}
        if is_by_rows and (name == "linear" or len(node.args[1]) == 1):  # type: ignore[arg-type]
            return self.rows(node)
        raise _Unproven


def _nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return found


def _mask_of(node: fx.Node) -> tuple[Any, ...]:
    return node.kwargs["allowed"], node.kwargs.get("fill"), tuple(node.kwargs["addends"])  # type: ignore[arg-type]


def skip(graph: fx.Graph) -> str | None:
    """Gives `tokens` to each step that may skip them. Returns why none may, if so."""
    order = {node: number for number, node in enumerate(graph.nodes)}
    layers = [
        node for node in order if node.target is attention.attend and _nodes_in(_mask_of(node)) and _projections(node)
    ]
    if not layers:
        return "no masked attention reads plain projections of one input, as it doesn't under rotary positions"
    first, masks = layers[0], list(dict.fromkeys(map(_mask_of, layers)))
    ready = max(_nodes_in(masks), key=order.__getitem__)
    inputs = [node for node in order if node.op == "placeholder" or node.meta.get("is_size")]
    ready = max(ready, inputs[-1], key=order.__getitem__)
    if order[ready] > order[first] or layers[-1].meta["epoch"] != ready.meta.get("epoch", 0):
        return "its layers' masks aren't known before the first, or may be written to"

    proof = _Proof(*shape_of(first)[0:3:2])
    sources = {layer for node in layers for layer in _projections(node) if order[layer] > order[ready]}
    for node in order:
        try:
            if node in layers:
                if shape_of(node)[0:3:2] != proof.sizes or any(proof.rows(each) is None for each in _projections(node)):
                    raise _Unproven
                node.meta["masks_itself"] = True
            is_reached = node in sources or node in layers or any(x in proof.axes for x in node.all_input_nodes)
            if is_reached and node.op != "output" and (axes := proof.follow(node)) is not None:
                proof.axes[node] = axes
        except _Unproven:
            name = node.meta["fused"][0] if node.meta.get("fused") else name_of(node) or node.target
            return f"a padded token may reach another's output through {name}"

    samples, _, length, _ = first.kwargs["shape"]
    with graph.inserting_before(ready.next):
        kept = graph.call_function(tokens.to_keep, (samples, length, masks, proof.positions))
        table, count = (graph.call_function(operator.getitem, (kept, at)) for at in (0, 1))
    count.meta["is_size"] = True
    for node, axes in proof.axes.items():
        node.meta["token_axes"], node.meta["tokens"] = axes, (table, count, samples, length)
    return None
