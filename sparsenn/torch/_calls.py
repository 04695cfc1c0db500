"""An op's forward and backward on tensors, by way of its `OpSpec`. Nothing here is differentiable."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._planning.spec import SPECS, Gradient, Op, OpSpec
from .._runtime.threads import borrow
from ._tensors import Storage, result_type, stand_in, to_array, to_tensor
from ._threads import team

Order = tuple[int, ...]


class Call(NamedTuple):
    """Everything about a call but its tensors, of which `names` are the parameters.

    With an `order`, the op is given the first tensor's axes in that order. So is all that is laid out like it: the
    results, `dy` and its gradient. That is how channels-last tensors pass without a copy.
    """

    op: str
    names: tuple[str, ...]
    options: dict[str, Any]
    order: Order | None = None
    backward_options: dict[str, Any] | None = None

    @property
    def spec(self) -> OpSpec:
        return SPECS[self.op]

    def output_type(self, tensors: Sequence[Tensor]) -> torch.dtype:
        operands = _operands(self.spec)
        typed = [tensor for name, tensor in zip(self.names, tensors, strict=True) if name in operands]
        return result_type(typed, self.spec.keeps_integers)

    def returns_extra(self, for_backward: bool) -> bool:
        extra = self.spec.extra
        return extra is not None and ((for_backward and extra.is_kept) or is_extra_asked(self.op, self.options))


class Like(NamedTuple):
    """What is remembered of an input, whether or not its values are."""

    shape: tuple[int, ...]
    storage: Storage


@cache
def defaults_of(function: Op) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


@cache
def _operands(spec: OpSpec) -> frozenset[str]:
    """The arguments that decide the result's type. One whose gradient is off by default is a mask."""
    defaults = defaults_of(spec.backward)
    return frozenset(gradient.of for gradient in spec.gradients if not gradient.switch or defaults[gradient.switch])


def is_differentiable(op: str, name: str) -> bool:
    return name in [gradient.of for gradient in SPECS[op].gradients]


def is_extra_asked(op: str, options: dict[str, Any]) -> bool:
    extra = SPECS[op].extra
    return extra is not None and bool(options.get(extra.flag))


def inverse(order: Order) -> Order:
    return tuple(order.index(axis) for axis in range(len(order)))


def _restored(array: Any, order: Order | None) -> Any:
    return array if order is None else array.transpose(inverse(order))


def run_op(function: Any, arguments: dict[str, Any]) -> Any:
    previous = borrow(team())
    try:
        return function(**arguments)
    finally:
        borrow(previous)


def _to_argument(name: str, tensor: Tensor, spec: OpSpec) -> Any:
    """In a graph, a seed or another number may arrive as a tensor."""
    return to_array(tensor) if name in spec.arrays or tensor.dim() else tensor.item()


def forward(call: Call, tensors: Sequence[Tensor], for_backward: bool) -> list[Tensor]:
    """The output, and then the op's extra result if the caller or the backward op wants it."""
    spec, order = call.spec, call.order
    arguments = call.options | {name: _to_argument(name, t, spec) for name, t in zip(call.names, tensors, strict=True)}
    if order is not None:
        arguments[call.names[0]] = arguments[call.names[0]].transpose(order)
    if spec.extra and call.returns_extra(for_backward):
        arguments[spec.extra.flag] = True
    results = run_op(spec.forward, arguments)
    y, *extras = results if isinstance(results, tuple) else (results,)
    dtype = call.output_type(tensors)
    storage = Storage(dtype) if isinstance(y, np.ndarray) else Storage.of(tensors[0])._replace(dtype=dtype)
    return [to_tensor(_restored(y, order), storage), *[torch.from_numpy(_restored(extra, order)) for extra in extras]]


def _is_read(name: str, tensor: Tensor, wanted: list[Gradient], spec: OpSpec) -> bool:
    if name not in spec.arrays or tensor.layout != torch.strided:  # a sparse operand's pattern shapes its gradient
        return True
    return any(gradient.reads is None or name in gradient.reads for gradient in wanted)


def to_save(
    call: Call, tensors: Sequence[Tensor], outputs: Sequence[Tensor], wanted: Sequence[bool]
) -> dict[str, Tensor]:
    """By the backward op's names, the tensors whose values it reads to make the `wanted` gradients."""
    spec, accepted = call.spec, defaults_of(call.spec.backward)
    names = {name for name, is_wanted in zip(call.names, wanted, strict=True) if is_wanted}
    gradients = [gradient for gradient in spec.gradients if gradient.of in names]
    inputs = zip(call.names, tensors, strict=True)
    saved = {name: tensor for name, tensor in inputs if name in accepted and _is_read(name, tensor, gradients, spec)}
    if spec.output_as:
        saved[spec.output_as] = outputs[0]
    if spec.extra and spec.extra.is_kept:
        saved[spec.extra.name] = outputs[1]
    return saved


def backward(
    call: Call, dy: Tensor, saved: Mapping[str, Tensor], likes: Sequence[Like], wanted: Sequence[bool]
) -> list[Tensor]:
    """The gradients of the `wanted` tensors."""
    spec, accepted = call.spec, defaults_of(call.spec.backward)
    inputs = dict(zip(call.names, likes, strict=True))
    names = [name for name, is_wanted in zip(call.names, wanted, strict=True) if is_wanted]

    arguments = {name: value for name, value in call.options.items() if name in accepted}
    arguments |= call.backward_options or {}
    for name, like in inputs.items():
        if name in accepted and name not in saved:
            arguments[name] = stand_in(like.shape, like.storage.dtype)
    arguments |= {name: _to_argument(name, t, spec) if name in inputs else to_array(t) for name, t in saved.items()}
    arguments["dy"] = to_array(dy if call.order is None else dy.to_dense())
    if call.order is not None:
        for name in {"dy", call.names[0], spec.output_as or "dy"} & arguments.keys():
            arguments[name] = arguments[name].transpose(call.order)
    for switch in {gradient.switch for gradient in spec.gradients if gradient.switch}:
        arguments[switch] = any(gradient.switch == switch and gradient.of in names for gradient in spec.gradients)

    results = run_op(spec.backward, arguments)
    arrays = results if isinstance(results, tuple) else (results,)
    # Arguments that exclude each other, as attention's two biases do, share the last place.
    by_name = {gradient.of: arrays[min(at, len(arrays) - 1)] for at, gradient in enumerate(spec.gradients)}
    if call.names[0] in names:
        by_name[call.names[0]] = _restored(by_name[call.names[0]], call.order)
    return [_to_gradient(by_name[name], inputs[name]) for name in names]


def _to_gradient(array: Any, like: Like) -> Tensor:
    """Only a bias can have been broadcast."""
    gradient = to_tensor(array, like.storage)
    return gradient if gradient.shape == like.shape else gradient.sum_to_size(like.shape)
