"""Makes an existing model use our kernels wherever they win.

module.forward -> a stand-in (forwards.py) -> a mode that sees its calls (watch.py) -> a verdict (rules.py)
"""

from typing import TypeVar

import torch
from torch import nn

from ..._arguments import flag
from .formulas import FormulaForward, suspected_formula
from .forwards import Forward, LayerForward
from .fused import FUSED, FusedForward

Model = TypeVar("Model", bound=nn.Module)

_LAYERS = {
    kind.forward
    for kind in (
        *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Dropout, nn.LayerNorm, nn.RMSNorm),
        *(nn.MaxPool1d, nn.MaxPool2d, nn.MaxPool3d, nn.AvgPool1d, nn.AvgPool2d, nn.AvgPool3d),
        *(nn.ReLU, nn.GELU, nn.SiLU, nn.Softmax, nn.LogSoftmax),
    )
}
_CALLING = {nn.CrossEntropyLoss.forward, nn.TransformerDecoderLayer.forward}


def _stand_in(module: nn.Module) -> Forward | None:
    forward, previous = type(module).forward, vars(module).get("forward")
    if isinstance(module, FUSED):
        return FusedForward(module, previous)
    if forward in _LAYERS and previous is None:
        return LayerForward(module)
    if previous is None and (formula := suspected_formula(module)):
        return FormulaForward(module, formula)
    # The rest of PyTorch's modules make no call that we take. Compiled ones and FX graphs, whose code is in no
    # module, must be left alone.
    is_pytorchs = (getattr(forward, "__module__", None) or "torch.").startswith("torch.")
    is_pytorchs = is_pytorchs and forward not in _LAYERS | _CALLING
    return None if is_pytorchs else Forward(module, previous)


def accelerate(model: Model, enabled: bool = True) -> Model:
    """Make `model` use sparsenn's kernels for each call that they would win, in place, and return it.

    Every other call stays PyTorch's; `sparsenn.trace` shows it with `path="torch"` and the reason. The model keeps its
    class, parameters and hooks. `enabled=False` undoes it. Call it again after adding modules.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    enabled = flag("accelerate: enabled", enabled)
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        own = vars(module)
        if isinstance(old := own.get("forward"), Forward):
            del own["forward"]
            own.update({"forward": old.previous} if old.previous else {})
        if enabled and (stand_in := _stand_in(module)) is not None:
            own["forward"] = stand_in
    return model
