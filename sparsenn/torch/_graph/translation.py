"""Builds one graph of the runtime from nodes of Dynamo's, by the rule for each of their ATen calls."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx

from ..._model import compose
from ..._model.graph import Graph, Node, Source
from ..._model.sizes import Shape
from ..._model.types import FLOAT32
from .._context import SYMBOLIC
from .._frozen.weights import FrozenWeight
from .aten import AtenCall, NodeCalls, example, layer_of, tensors_in
from .rules import Declined, Site, require, rule_for
from .segment import DTYPES, HALVES
from .sizes import SizeTranslator

_signature = cache(inspect.signature)


class Context(NamedTuple):
    """What holds for all the nodes of one captured graph."""

    calls: dict[fx.Node, NodeCalls]
    sizes: SizeTranslator
    halves: frozenset[torch.dtype]  # the model's own 16-bit types, whose values are computed in float32
    skips_padding: bool
    raw: set[fx.Node]  # which follow from the model's input with no product or norm between


class Input(NamedTuple):
    """An input of the runtime's graph, and the tensor that it stands for."""

    value: Node
    source: fx.Node
    number: int  # among the source's tensors, in case it has several


def is_weight(node: fx.Node) -> bool:
    return node.op == "placeholder" and type(example(node)) is FrozenWeight


def is_empty_literal(node: fx.Node) -> bool:
    """Return whether a node is `torch.tensor([])`, with which each layer of `transformers` starts its cache."""
    return node.target is torch.tensor and not node.all_input_nodes and example(node).shape == (0,)


class Translation:
    """One graph of the runtime. Nodes for which `is_inside` holds are translated on demand. Any other is an input."""

    def __init__(self, context: Context, is_inside: Callable[[fx.Node], bool]) -> None:
        self.graph = Graph()
        self.inputs: list[Input] = []
        self.weights: list[fx.Node] = []
        self._context = context
        self._is_inside = is_inside
        self._values: dict[fx.Node, list[Node]] = {}

    def values_of(self, node: fx.Node) -> list[Node]:
        """Return the runtime's node for each of the tensors that a node gives. Raises `Declined`."""
        if node not in self._values:
            if is_weight(node):
                self.weights.append(node)
                self._values[node] = [self.graph.add_weight(node.name, FLOAT32, self._shape(example(node)))]
            elif is_empty_literal(node):
                self._values[node] = [self.graph.add_constant(np.empty(0, FLOAT32))]
            elif self._is_inside(node):
                self._values[node] = self._translate(node)
            else:
                self._values[node] = [self._input(node, *each) for each in enumerate(tensors_in(example(node)))]
        return self._values[node]

    def add_outputs(self, node: fx.Node, *, is_read_on: bool, is_returned: bool = True) -> None:
        """Make a node's tensors outputs, of PyTorch's own types, and if they are returned, with its strides."""
        for value, tensor in zip(self.values_of(node), tensors_in(example(node)), strict=True):
            self.graph.source = Source(("to",), (layer_of(node),))
            strides = self._context.sizes.shape(tensor.stride()) if is_returned else None
            typed = compose.cast(self.graph, value, DTYPES[tensor.dtype])
            self.graph.add_output(typed, strides=strides, is_read_on=is_read_on)

    def _shape(self, tensor: Tensor) -> Shape:
        is_plain = type(tensor) in (*SYMBOLIC, FrozenWeight) and tensor.layout == torch.strided
        require(is_plain and not tensor.is_nested and not tensor.is_neg(), "it has a tensor that isn't plain and dense")
        require(tensor.dtype in DTYPES, f"it is {str(tensor.dtype).removeprefix('torch.')}, and sparsenn takes float32")
        require(tensor.device.type == "cpu", "it isn't on the CPU")
        require(not tensor.requires_grad, "the model asks for a gradient through it")
        return self._context.sizes.shape(tensor.shape)

    def _input(self, node: fx.Node, number: int, tensor: Tensor) -> Node:
        shape = self._shape(tensor)
        is_raw = node in self._context.raw
        value = self.graph.add_input(f"{node.name}.{number}", DTYPES[tensor.dtype], shape, is_raw=is_raw)
        self.inputs.append(Input(value, node, number))
        return value

    def _translate(self, node: fx.Node) -> list[Node]:
        found = self._context.calls[node]
        values: dict[int, Node] = {}  # by the identity of a fake tensor
        for operand in node.all_input_nodes:
            tensors = tensors_in(example(operand))
            if tensors:
                values.update(zip(map(id, tensors), self.values_of(operand), strict=True))
        for call in found.calls:
            self.graph.source = Source((call.name,), (layer_of(node),))
            values.update(zip(map(id, tensors_in(call.result)), self._apply_rule(call, values), strict=True))
        results = tensors_in(found.result)
        types = [(x.dtype, x.dim()) for x in results]
        require(types == [(x.dtype, x.dim()) for x in tensors_in(example(node))], "autocast changes its type")
        require(not any(x.requires_grad for x in tensors_in(example(node))), "the model asks for a gradient through it")
        return [self._argument(result, values) for result in results]

    def _argument(self, value: Any, values: dict[int, Node]) -> Any:
        if isinstance(value, Tensor):
            require(id(value) in values, "it makes a tensor of its own")
            return values[id(value)]
        if isinstance(value, tuple | list):
            return [self._argument(item, values) for item in value]
        require(not isinstance(value, torch.SymFloat | torch.SymBool), "one of its settings is computed")
        return self._context.sizes.of(value) if isinstance(value, torch.SymInt) else value

    def _apply_rule(self, call: AtenCall, values: dict[int, Node]) -> list[Node]:
        rule = rule_for(call, skips_padding=self._context.skips_padding)
        results = tensors_in(call.result)
        shapes = [self._shape(result) for result in results]
        dtype = results[0].dtype
        require(dtype not in HALVES or dtype in self._context.halves, "it rounds to 16 bits within a wider model")
        site = Site(self.graph, call, shapes, FLOAT32 if dtype in HALVES else DTYPES[dtype], self._context.sizes)
        # The first argument goes by position, since schemas call it `self` or `input`.
        (_, first), *others = [(name, self._argument(value, values)) for name, value in call.arguments.items()]
        try:
            bound = _signature(rule).bind(site, first, **dict(others))
        except TypeError:
            raise Declined("it has arguments that sparsenn doesn't know") from None
        try:
            made = rule(*bound.args, **bound.kwargs)
            nodes = made if isinstance(made, list) else [made]
            require(len(nodes) == len(results), "it has results that sparsenn doesn't make")
            require(all(node.dtype in (site.dtype, DTYPES[dtype]) for node in nodes), "it isn't on floats")
            return [self.graph.respell(node, shape) for node, shape in zip(nodes, shapes, strict=True)]
        except (ValueError, TypeError) as error:  # an op's record refuses it
            raise Declined(str(error)) from error
