"""Puts a model back as it was."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_CONTAINERS = (dict, OrderedDict, list, set)


class Attributes:
    """Every module's attributes, and what their lists and dicts hold, such as its buffers or a carried state."""

    def __init__(self, model: nn.Module) -> None:
        containers: list[Any] = [vars(module) for module in model.modules()]
        containers += [value for own in containers for value in own.values() if type(value) in _CONTAINERS]
        self._contents = [(container, container.copy()) for container in containers]

    def restore(self) -> None:
        for container, contents in self._contents:
            container.clear()
            (container.extend if type(container) is list else container.update)(contents)


def lazy_twin(model: nn.Module) -> nn.Module | None:
    """A copy of a model with lazy layers, which a first run changes for good."""
    lazy: list[Any] = [tensor for tensor in (*model.parameters(), *model.buffers()) if is_lazy(tensor)]
    twins = {id(tensor): type(tensor)(tensor.requires_grad, tensor.data.device, tensor.data.dtype) for tensor in lazy}
    return copy.deepcopy(model, twins) if lazy else None


def _has_plain_values(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)


@contextmanager
def left_as_it_was(model: nn.Module) -> Iterator[None]:
    """A step changes running statistics and the generator, and may set gradients or clip an embedding."""
    attributes, tensors = Attributes(model), [*model.parameters(), *model.buffers()]
    tensors += [value for module in model.modules() for value in vars(module).values() if type(value) is Tensor]
    states = [(tensor, tensor.detach().clone()) for tensor in tensors if _has_plain_values(tensor)]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters() if parameter.is_leaf]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        attributes.restore()
        for tensor, values in states:
            if tensor.shape != values.shape:  # as quantisation's observers resize theirs
                tensor.data = values
            elif not torch.equal(tensor.isnan(), values.isnan()) or ((tensor != values) & ~values.isnan()).any():
                with torch.inference_mode(tensor.is_inference()):
                    tensor.data.copy_(values)
        for parameter, gradient in gradients:
            parameter.grad = gradient
