"""PyTorch's own function, for the calls that only it can serve."""

from typing import Any

import torch
from torch import Tensor

_RENAMED = {"x": "input", "axis": "dim"}
_ONLY_SPEED = ("path", "channels_last")
# The keywords that PyTorch lacks, with the values at which they change nothing.
_EXTRAS = {
    "seed": None,
    "input_shape": None,
    "weight_shape": None,
    "window": None,
    "query_offset": 0,
    "softcap": None,
    "edge_bias": None,
    "dx_on_pattern": False,
}


def _is_in_use(name: str, value: Any) -> bool:
    """Return whether an argument asks for something that PyTorch's function lacks."""
    if isinstance(value, Tensor):
        return name in _EXTRAS or value.layout != torch.strided
    return name in _EXTRAS and bool(value != _EXTRAS[name])


def call(op: str, tensors: dict[str, Any], options: dict[str, Any], obstacle: str) -> Any:
    """Call PyTorch's function of the same name. `obstacle` says why ours can't run, for the error if neither can."""
    arguments = tensors | options
    for name, value in arguments.items():
        if _is_in_use(name, value):
            what = f"{name}=" if name in _EXTRAS else f"a sparse {_RENAMED.get(name, name)}"
            raise RuntimeError(
                f"sparsenn.torch.{op} leaves the call to PyTorch {obstacle}, and can't then take {what}; "
                "do without one or the other"
            )
    shared = {
        _RENAMED.get(name, name): value for name, value in arguments.items() if name not in (*_EXTRAS, *_ONLY_SPEED)
    }
    if shared.get("divisor_override", 0) is None:  # which PyTorch's 1-D pool lacks
        del shared["divisor_override"]
    # Overrides of `__torch_function__` look for the first argument by position.
    first = shared.pop(next(iter(shared)))
    return getattr(torch.nn.functional, op)(first, **shared)
