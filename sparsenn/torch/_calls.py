"""Each op's forward and backward on tensors, by way of the public ops. Nothing here is differentiable."""

from typing import Any, NamedTuple

import scipy.sparse
import torch
from torch import Tensor

from .._planning.calls import as_tuple, parameters_of
from .._planning.public import OPS
from ._tensors import result_type, to_array, to_tensor

ATTENTION = "scaled_dot_product_attention"
DIFFERENTIABLE = ("x", "weight", "bias", "query", "key", "value")


class Call(NamedTuple):
    """Everything about a call but its tensors, of which `names` are the parameters."""

    op: str
    names: tuple[str, ...]
    options: dict[str, Any]

    def output_type(self, tensors: list[Tensor]) -> torch.dtype:
        operands = [tensor for name, tensor in zip(self.names, tensors, strict=True) if name in DIFFERENTIABLE]
        return result_type(operands, keeps_integers=self.op == "relu" or self.op.startswith("max_pool"))

    def to_save(self, tensors: list[Tensor], outputs: list[Tensor]) -> dict[str, Tensor]:
        """What the backward op takes. ReLU keeps its output, so that its input may be overwritten."""
        known = dict(zip(self.names, tensors, strict=True)) | {
            "y": outputs[0],
            "output": outputs[0],
            "lse": outputs[-1],
        }
        if self.op == "relu":
            known["x"] = outputs[0]
        accepted = parameters_of(OPS[f"{self.op}_backward"])
        return {name: tensor for name, tensor in known.items() if name in accepted}


def _arguments(call: Call, tensors: dict[str, Tensor]) -> dict[str, Any]:
    return call.options | {
        name: int(tensor) if name == "seed" else to_array(tensor) for name, tensor in tensors.items()
    }


def forward(call: Call, tensors: list[Tensor]) -> list[Tensor]:
    """The output, and then attention's `lse` or a pool's indices."""
    arguments = _arguments(call, dict(zip(call.names, tensors, strict=True)))
    results = OPS[call.op](**arguments | ({"return_lse": True} if call.op == ATTENTION else {}))
    y, *extras = as_tuple(results)
    layout = tensors[0].layout if scipy.sparse.issparse(y) else None
    return [to_tensor(y, call.output_type(tensors), layout), *map(torch.from_numpy, extras)]


def backward(call: Call, dy: Tensor, saved: dict[str, Tensor], wanted: list[bool]) -> list[Any]:
    """Arrays for the differentiable inputs, in order. One that isn't `wanted` may be None."""
    op = OPS[f"{call.op}_backward"]
    arguments = {name: value for name, value in _arguments(call, saved).items() if name in parameters_of(op)}
    if call.op == "linear":
        arguments |= {"need_dx": wanted[0], "need_dweight": wanted[1]}
    return list(as_tuple(op(to_array(dy), **arguments)))
