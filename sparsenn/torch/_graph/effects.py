"""Finds the calls that nothing may be moved across: those that write where another can see it, and unknown ones.

The calls between two such barriers are one epoch. Within it, every value stays as it was made.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from .._frozen.weights import FrozenWeight
from .nodes import VIEWS, example, name_of

_AUGMENTED = {"iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "imatmul"}
_RESHAPING = {"t_", "transpose_", "squeeze_", "unsqueeze_", "resize_", "resize_as_", "as_strided_", "set_"}
_RESHAPING |= {"swapaxes_", "swapdims_"}
_CONVERSIONS = {"to", "float", "type", "type_as", "long", "int", "bool", "cpu"}
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
_ALWAYS_CONTIGUOUS = {"linear", "addmm", "matmul", "conv1d", "conv_transpose1d", "layer_norm"}
# These may return a new tensor and still change one that they were given.
_SECRET_WRITERS = ("batch_norm", "instance_norm", "embedding", "fake_quant", "rrelu", "update")


def keeps_its_shapes(graph: fx.Graph) -> bool:
    """Otherwise an example may show a shape that its value only gets later."""
    return not any(name_of(node) in _RESHAPING or node.kwargs.get("out") is not None for node in graph.nodes)


def _drops_nothing(input: Any, p: Any = 0.5, training: Any = None, inplace: Any = False, train: Any = None) -> bool:
    return training is False or train is False or (isinstance(p, float | int) and p == 0)


def _is_identity(node: fx.Node) -> bool:
    if name_of(node) in _DROPOUTS and node.args:
        return _drops_nothing(*node.args, **node.kwargs)
    return name_of(node) in _CONVERSIONS and node.op == "call_method" and example(node) is example(node.args[0])


def drop_identities(graph: fx.Graph) -> None:
    """The calls that return their first argument itself."""
    for node in list(filter(_is_identity, graph.nodes)):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def _storages(value: Any) -> set[Any]:
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]
    return {StorageWeakRef(tensor.untyped_storage()) for tensor in tensors}  # type: ignore[no-untyped-call]


def _may_write_secretly(node: fx.Node, name: str) -> bool:
    if node.target is torch.nn.functional.batch_norm:
        return (node.args[5] if len(node.args) > 5 else node.kwargs.get("training", False)) is not False
    if node.target is torch.nn.functional.embedding:
        return (node.args[3] if len(node.args) > 3 else node.kwargs.get("max_norm")) is not None
    return name.startswith("_") or any(word in name for word in _SECRET_WRITERS)


def _always_copies(node: fx.Node, name: str) -> bool:
    source, *others = map(example, node.all_input_nodes)
    if name == "getitem":
        return isinstance(source, Tensor) and any(isinstance(index, Tensor) and index.dim() for index in others)
    is_static = name == "contiguous" and all(type(size) is int for size in (*source.shape, *source.stride()))
    return is_static and len(node.args) == 1 and not node.kwargs and not source.is_contiguous()


def _is_barrier(node: fx.Node) -> bool:
    name, value = name_of(node), example(node)
    if node.op in ("placeholder", "get_attr") or node.meta.get("is_size"):
        return False
    if name is None or value is None or _may_write_secretly(node, name):
        return True
    is_aliased = bool(_storages(value) & _storages(list(map(example, node.all_input_nodes))))
    is_in_place = name in _AUGMENTED or (name.endswith("_") and not hasattr(operator, name))
    if not is_in_place and (not is_aliased or name in VIEWS or name in _CONVERSIONS or name == "getattr"):
        may_be_a_view = name in _CONVERSIONS or (name in VIEWS and not _always_copies(node, name))
        node.meta["is_fresh"] = not is_aliased and not may_be_a_view
        return False
    # It writes to its first argument. If nothing else ever sees that, it might as well make a new tensor.
    target = node.args[0] if node.args else None
    is_unseen = isinstance(target, fx.Node) and target.meta.get("is_fresh") and len(target.users) == 1
    node.meta["is_fresh"] = is_unseen = is_unseen and example(target) is value
    return not is_unseen


def _is_view_of_a_weight(node: Any) -> bool:
    if name_of(node) is None or node.meta.get("is_fresh") or not node.args:
        return False
    return isinstance(example(node.args[0]), FrozenWeight) or _is_view_of_a_weight(node.args[0])


def _has_other_strides(node: fx.Node) -> bool:
    """Than its example. Dynamo expects some calls to keep a transposed input's order, and they don't."""
    name, value = name_of(node), example(node)
    if name in _ALWAYS_CONTIGUOUS:
        return False
    if name in ("batch_norm", "instance_norm", "max_pool1d", "avg_pool1d") and isinstance(value, Tensor):
        formats = {4: [torch.channels_last], 5: [torch.channels_last_3d]}.get(value.dim(), [])
        if not any(value.is_contiguous(memory_format=each) for each in [torch.contiguous_format, *formats]):
            return True
    return any(used.meta.get("has_other_strides") for used in node.all_input_nodes)


def mark(graph: fx.Graph) -> None:
    epoch = 0
    for node in graph.nodes:
        node.meta["is_barrier"] = _is_barrier(node)
        if node.meta["is_barrier"]:
            epoch += 1
            if name_of(node) and node.args and _is_view_of_a_weight(node.args[0]):
                raise RuntimeError("it may write to a weight through a view")  # outside a graph, the view refuses that
        node.meta["epoch"] = epoch
        node.meta["has_other_strides"] = _has_other_strides(node)
