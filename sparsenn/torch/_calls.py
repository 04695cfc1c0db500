"""An op's forward and backward on tensors, by way of its `OpSpec`. Nothing here is differentiable."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._planning.spec import SPECS, Op, OpSpec
from .._runtime.threads import borrow
from ._tensors import Storage, dense_storage, result_type, stand_in, to_array, to_tensor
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

    def returns_extra(self, *, for_backward: bool) -> bool:
        extra = self.spec.extra
        return extra is not None and ((for_backward and extra.is_kept) or is_extra_asked(self.op, self.options))


class Like(NamedTuple):
    """An input's shape and storage, which its gradient needs even if its values weren't saved."""

    shape: tuple[int, ...]
    storage: Storage


@cache
def defaults_of(function: Op) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


@cache
def _operands(spec: OpSpec) -> frozenset[str]:
    """Return the arguments that decide the result's type. One whose gradient is off by default is a mask."""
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
    """Undo the transposition by `order`."""
    return array if order is None else array.transpose(inverse(order))


def run_op(function: Any, arguments: dict[str, Any]) -> Any:
    """Call an op on PyTorch's threads."""
    previous = borrow(team())
    try:
        return function(**arguments)
    finally:
        borrow(previous)


def _to_argument(name: str, tensor: Tensor, spec: OpSpec) -> Any:
    """Return a tensor as an array, or as a number: in a graph, a seed or a scale may arrive as a tensor."""
    return to_array(tensor) if name in spec.arrays or tensor.dim() else tensor.item()


def forward_arguments(call: Call, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """Return the forward op's arguments by name, with arrays in place of tensors."""
    spec = call.spec
    order = call.order
    arguments = call.options | {name: _to_argument(name, t, spec) for name, t in zip(call.names, tensors, strict=True)}
    if order is not None:
        arguments[call.names[0]] = arguments[call.names[0]].transpose(order)
    return arguments


def forward(call: Call, tensors: Sequence[Tensor], *, for_backward: bool) -> list[Tensor]:
    """Run the forward op. Return its output, and its extra result if the caller or the backward op wants that."""
    spec = call.spec
    order = call.order
    arguments = forward_arguments(call, tensors)
    if spec.extra and call.returns_extra(for_backward=for_backward):
        arguments[spec.extra.flag] = True
    results = run_op(spec.forward, arguments)
    y, *extras = results if isinstance(results, tuple) else (results,)
    dtype = call.output_type(tensors)
    storage = dense_storage(dtype) if isinstance(y, np.ndarray) else Storage.of(tensors[0])._replace(dtype=dtype)
    return [to_tensor(_restored(y, order), storage), *[torch.from_numpy(_restored(extra, order)) for extra in extras]]


class Recipe(NamedTuple):
    """How to call the backward op for the gradients of some of a call's tensors."""

    reads: frozenset[str]  # the tensors whose values it needs
    switches: dict[str, bool]
    places: tuple[tuple[int, int], ...]  # of each wanted tensor among the call's, and of its gradient among the results


@cache
def _recipe(spec: OpSpec, names: tuple[str, ...], wanted: tuple[bool, ...]) -> Recipe:
    asked = [name for name, is_wanted in zip(names, wanted, strict=True) if is_wanted]
    gradients = [gradient for gradient in spec.gradients if gradient.of in asked]
    reads = [
        name
        for name in names
        if name not in spec.arrays or any(gradient.reads is None or name in gradient.reads for gradient in gradients)
    ]
    switches = {gradient.switch: False for gradient in spec.gradients if gradient.switch}
    switches |= {gradient.switch: True for gradient in gradients if gradient.switch}
    results = [gradient.of for gradient in spec.gradients]
    return Recipe(frozenset(reads), switches, tuple((names.index(name), results.index(name)) for name in asked))


def to_save(
    call: Call, tensors: Sequence[Tensor], outputs: Sequence[Tensor], wanted: Sequence[bool]
) -> dict[str, Tensor]:
    """Return the tensors that the backward op reads, by its names. A sparse one's pattern may shape its gradient."""
    spec = call.spec
    accepted = defaults_of(spec.backward)
    reads = _recipe(spec, call.names, tuple(wanted)).reads
    inputs = zip(call.names, tensors, strict=True)
    saved = {name: t for name, t in inputs if name in accepted and (name in reads or t.layout is not torch.strided)}
    if spec.output_as:
        saved[spec.output_as] = outputs[0]
    if spec.extra and spec.extra.is_kept:
        saved[spec.extra.name] = outputs[1]
    return saved


def backward_arguments(
    call: Call, dy: Tensor, saved: Mapping[str, Tensor], likes: Sequence[Like], wanted: Sequence[bool]
) -> dict[str, Any]:
    """Return the backward op's arguments by name. An input that wasn't saved is a stand-in with no memory."""
    spec = call.spec
    names = call.names
    order = call.order
    accepted = defaults_of(spec.backward)
    recipe = _recipe(spec, names, tuple(wanted))
    arguments = {name: value for name, value in call.options.items() if name in accepted}
    arguments.update(recipe.switches, **call.backward_options or {})
    for name, like in zip(names, likes, strict=True):
        if name in accepted and name not in saved:
            arguments[name] = stand_in(like.shape, like.storage.dtype)
    for name, tensor in saved.items():
        arguments[name] = _to_argument(name, tensor, spec) if name in names else to_array(tensor)
    arguments["dy"] = to_array(dy if order is None else dy.to_dense())
    if order is not None:
        for name in {"dy", names[0], spec.output_as or "dy"} & arguments.keys():
            arguments[name] = arguments[name].transpose(order)
    return arguments


def backward(
    call: Call, dy: Tensor, saved: Mapping[str, Tensor], likes: Sequence[Like], wanted: Sequence[bool]
) -> list[Tensor]:
    """Run the backward op, and return the gradients of the `wanted` tensors."""
    spec = call.spec
    order = call.order
    recipe = _recipe(call.spec, call.names, tuple(wanted))
    results = run_op(spec.backward, backward_arguments(call, dy, saved, likes, wanted))
    arrays = list(results) if isinstance(results, tuple) else [results]
    if wanted[0]:
        arrays[0] = _restored(arrays[0], order)
    # Arguments that exclude each other, as attention's two biases do, share the last place.
    return [_to_gradient(arrays[min(place, len(arrays) - 1)], likes[at]) for at, place in recipe.places]


def _to_gradient(array: Any, like: Like) -> Tensor:
    """Return a gradient as a tensor like its input. A bias that was broadcast gets the sum."""
    gradient = to_tensor(array, like.storage)
    return gradient if gradient.shape == like.shape else gradient.sum_to_size(like.shape)
