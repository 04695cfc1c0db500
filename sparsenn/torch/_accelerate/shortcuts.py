"""PyTorch's own calls for its commonest layers, in fewer steps than their `forward` methods take.

Fetching a parameter as an attribute is slow. Not doing so repays what the stand-ins cost a model of small layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def _linear(module: Any, input: Tensor) -> Any:
    parameters = module._parameters
    if "weight" in parameters and "bias" in parameters:  # as they aren't if pruned or parametrised
        return functional.linear(input, parameters["weight"], parameters["bias"])
    return nn.Linear.forward(module, input)


def _convolution(module: Any, input: Tensor) -> Any:
    parameters = module._parameters
    if "weight" in parameters and "bias" in parameters:
        return module._conv_forward(input, parameters["weight"], parameters["bias"])
    return module._conv_forward(input, module.weight, module.bias)


def _layer_norm(module: Any, input: Tensor) -> Any:
    parameters = module._parameters
    if "weight" in parameters and "bias" in parameters:
        return torch.layer_norm(input, module.normalized_shape, parameters["weight"], parameters["bias"], module.eps)
    return nn.LayerNorm.forward(module, input)


def _relu(module: Any, input: Tensor) -> Any:
    return torch.relu_(input) if module.inplace else torch.relu(input)


def _dropout(module: Any, input: Tensor) -> Any:
    return functional.dropout(input, module.p, True, module.inplace) if module.training else input


SHORTCUTS: dict[Any, Callable[[Any, Tensor], Any]] = {
    nn.Linear.forward: _linear,
    **{kind.forward: _convolution for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)},
    nn.LayerNorm.forward: _layer_norm,
    nn.ReLU.forward: _relu,
    nn.Dropout.forward: _dropout,
}
