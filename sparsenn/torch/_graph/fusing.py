"""Moves what follows a product into its epilogue, and what pads its input into its geometry.

A value is fused away only if nothing else uses it, and no write lies between its call and its user's.
"""

from collections import defaultdict
from itertools import accumulate, pairwise
from typing import Any

from torch import fx

from . import products, steps
from .nodes import RESHAPES, become, example, is_step, layers_of, name_of, obstacle, shape_of
from .sizes import Sizes

_STAGES = ("mean", "variance", "scale", "shift", "residual", "activation")  # the epilogue's, in order


def _is_only_for(value: Any, user: fx.Node) -> bool:
    return isinstance(value, fx.Node) and len(value.users) == 1 and value.meta["epoch"] == user.meta["epoch"]


def _stages(arguments: Any) -> list[int]:
    return [stage for stage, name in enumerate(_STAGES) if name in arguments]


def _absorb(node: fx.Node, earlier: fx.Node, arguments: dict[str, Any]) -> None:
    """The later node stays, since all that either needs has been computed by then."""
    node.meta["layers"] = layers_of(earlier) + layers_of(node)
    become(node, earlier.target, earlier.meta["fused"] + node.meta.get("fused", []), **{**earlier.kwargs, **arguments})


def _join_epilogue(node: fx.Node) -> None:
    own: dict[str, Any] = dict(node.kwargs)
    sides = [own]
    if "residual" in own:
        sides.append(own | {"x": own["residual"], "residual": own["x"]})
    for side in sides:
        x = side.pop("x")
        if not is_step(x) or x.target not in (products.product, steps.pointwise) or not _is_only_for(x, node):
            continue
        axes = {arguments["axis"] % len(shape_of(node)) for arguments in (x.kwargs, side) if "axis" in arguments}
        if max(_stages(x.kwargs), default=-1) < min(_stages(side)) and len(axes) <= 1 and side.get("residual") is not x:
            _absorb(node, x, side)
            return


def _is_linear(node: Any) -> bool:
    return is_step(node) and node.target is products.product and "geometry" not in node.kwargs


def _regroup_rows(node: fx.Node, sizes: Sizes) -> None:
    """A linear layer's rows may be seen in any shape."""
    x: Any = node.args[0]
    if not _is_linear(x) or not _is_only_for(x, node) or "residual" in x.kwargs or obstacle(node):
        return
    if shape_of(node)[-1:] == shape_of(x)[-1:] and sizes.are_known([*example(node).shape, *example(node).stride()]):
        _absorb(node, x, {"shape": sizes.nodes(example(node).shape), "axis": -1})


def _zero_pads(input: Any, pad: Any, mode: Any = "constant", value: Any = None) -> list[int] | None:
    is_plain = isinstance(pad, tuple | list) and all(type(size) is int and size >= 0 for size in pad)
    return list(pad) if is_plain and mode == "constant" and value in (None, 0) else None


def _join_padding(node: Any) -> None:
    x = node.kwargs["x"]
    stride, padding, *others = node.kwargs["geometry"]
    is_padded = name_of(x) == "pad" and x.args and _is_only_for(x, node)
    if not is_padded or isinstance(padding, str) or len(others) > 2 or obstacle(x.args[0]):
        return
    if (pads := _zero_pads(*x.args, **x.kwargs)) is not None and len(pads) <= 2 * len(stride):
        pads += [0] * (2 * len(stride) - len(pads))  # they count from the last axis
        added = zip(padding, pads[-2::-2], pads[::-2], strict=True)
        geometry = (stride, tuple((before + more, after + most) for (before, after), more, most in added), *others)
        become(node, node.target, ["pad", *node.meta["fused"]], **{**node.kwargs, "x": x.args[0], "geometry": geometry})


def fuse(node: fx.Node, sizes: Sizes) -> None:
    if node.target is steps.pointwise:
        _join_epilogue(node)
    elif node.target is products.product and "geometry" in node.kwargs:
        _join_padding(node)
    elif name_of(node) in RESHAPES and node.args:
        _regroup_rows(node, sizes)


def join_siblings(graph: fx.Graph, sizes: Sizes) -> None:
    """Plain linear layers of one input, such as a query's, a key's and a value's, become one product."""
    families = defaultdict(list)
    for node in graph.nodes:
        if _is_linear(node) and not _stages(node.kwargs) and not node.kwargs.get("is_flipped"):
            (bias,), (weight,) = node.kwargs["biases"], node.kwargs["weights"]
            if (bias is None or bias.op == "placeholder") and type(shape_of(weight)[0]) is int:
                families[node.kwargs["x"], node.meta["epoch"], shape_of(node)[:-1]].append(node)
    for family in families.values():
        weights, biases = ([node.kwargs[name][0] for node in family] for name in ("weights", "biases"))
        if len(set(weights)) < max(len(family), 2):
            continue
        first, edges = family[0], list(accumulate([shape_of(weight)[0] for weight in weights], initial=0))
        shape = (*first.kwargs["shape"][:-1], edges[-1])
        with graph.inserting_before(first):
            joint = graph.call_function(
                products.product, (), {**first.kwargs, "weights": weights, "biases": biases, "shape": shape}
            )
        joint.meta = first.meta | {"fused": [name for node in family for name in node.meta["fused"]]}
        joint.meta["layers"] = [layer for node in family for layer in layers_of(node)]
        for node, (start, stop) in zip(family, pairwise(edges), strict=True):
            become(node, steps.columns, [], x=joint, start=start, stop=stop)
            joint.append(node)  # so that no stretch ends between them: `joint` has no example of its own
