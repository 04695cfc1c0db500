"""What the passes ask of a graph's nodes."""

import math
import operator
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.nn import functional

from .._context import SYMBOLIC

RESHAPES = frozenset(["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"])
VIEWS = RESHAPES | {"transpose", "permute", "t", "movedim", "expand", "getitem", "split", "chunk", "unbind", "narrow"}
_NOT_NAMES = ("_modules", "__self__", "getattr", "L", "function", "_encoder")


@cache
def _names() -> dict[int, str]:
    """Of the functions whose effects their names tell. Where two modules share one, `functional`'s name counts."""
    modules = (math, operator, torch._C._nn, torch.linalg, torch.special, torch, functional)
    functions = {id(value): name for module in modules for name, value in vars(module).items() if callable(value)}
    return {key: name.strip("_") if name.endswith("__") else name for key, name in functions.items()} | {
        id(getattr): "getattr"
    }


def name_of(node: Any) -> str | None:
    """Of PyTorch's function, operator or method that it calls, whichever way that is spelled."""
    if not isinstance(node, Node):
        return None
    if node.op == "call_method":
        return str(node.target) if isinstance(example(node.args[0]), Tensor) else None
    return _names().get(id(node.target)) if node.op == "call_function" else None


def example(node: Any) -> Any:
    """Dynamo's stand-in for a node's value, with its type and symbolic sizes. A constant is its own."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_step(node: Any) -> bool:
    return isinstance(node, Node) and "fused" in node.meta


def _plain(size: Any) -> Any:
    return size if type(size) is int else size.node.expr


def shape_of(node: Any) -> tuple[Any, ...]:
    """Integers and SymPy's expressions, which compare without adding guards."""
    return tuple(map(_plain, example(node).shape))


def obstacle(node: Any, dtype: torch.dtype = torch.float32) -> str | None:
    """Why the steps can't read or write this value."""
    value = example(node)
    if type(value) not in SYMBOLIC or value.layout != torch.strided or value.is_nested or value.is_neg():
        return "it has something other than a plain dense tensor"
    if value.dtype is not dtype or value.device.type != "cpu":
        return "it isn't float32 on the CPU"
    if value.requires_grad:
        return "the model asks for a gradient through it"
    return "it has an empty tensor" if 0 in shape_of(node) else None


def erase_unused(node: Node) -> None:
    """With whatever only it used. The caller knows that it has no effect."""
    is_kept = node.op == "placeholder" or node.meta.get("is_barrier") or node.meta.get("is_size")
    if not node.users and not is_kept and not node._erased:
        inputs = node.all_input_nodes
        node.graph.erase_node(node)
        for earlier in inputs:
            erase_unused(earlier)


def become(node: Node, step: Any, fused: list[str], **arguments: Any) -> None:
    """Makes it a call of a step, which stands for the calls that are named in `fused`."""
    inputs = node.all_input_nodes
    node.op, node.target, node.args, node.kwargs = "call_function", step, (), arguments
    node.meta["fused"] = fused
    for earlier in inputs:
        erase_unused(earlier)


def layers_of(node: Node) -> list[str]:
    """The names of the innermost modules whose code made its calls, as far as Dynamo knows them."""
    if "layers" not in node.meta:
        modules = list((node.meta.get("nn_module_stack") or {}).values())
        words = re.findall(r"\w+", modules[-1][0] if modules else "")
        node.meta["layers"] = [".".join(word for word in words if word not in _NOT_NAMES)]
    layers: list[str] = node.meta["layers"]
    return layers


def substituted(arguments: Any, value_of: Callable[[Node], Any]) -> Any:
    """Nested arguments, with a value in each node's place."""
    return map_arg(arguments, value_of)
