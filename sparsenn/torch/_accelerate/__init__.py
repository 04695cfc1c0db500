"""Makes an existing model use our kernels wherever they win.

module.forward -> a stand-in (forwards.py) -> a mode that sees its calls (watch.py) -> a verdict (rules.py)

The module's own code runs, and only a call that is fully understood is replaced. Saved models name the stand-ins'
classes, `_gelu`, `_rms_norm`, `_for_scripting` and the overrides in copies.py, so those keep their modules and their
arguments.
"""

import copy
from functools import partial
from typing import TypeVar

from torch import nn

from ..._arguments import flag
from .._context import is_compiled, is_scripted
from .copies import SCRIPTING_HOOK, follow_copies, remove_hooks
from .formulas import FormulaForward, known_formula
from .forwards import IN_CHARGE, Forward, LayerForward
from .fused import FUSED, FusedForward
from .geometric import GeometricForward, is_message_passing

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
    """Return what should replace a module's `forward`, if anything."""
    forward = type(module).forward
    previous = vars(module).get("forward")
    if hasattr(type(module), "__copy__"):  # its copies would share the stand-in, and so run the original
        return None
    if isinstance(module, FUSED):
        return FusedForward(module, previous)
    if is_message_passing(module):
        return GeometricForward(module, previous)
    if forward in _LAYERS and previous is None:
        return LayerForward(module)
    if previous is None and (formula := known_formula(type(module))):
        return FormulaForward(module, formula)
    # The rest of PyTorch's modules make no call that we take. Compiled ones and FX graphs, whose code is in no
    # module, must be left alone.
    is_pytorchs = (getattr(forward, "__module__", None) or "torch.").startswith("torch.")
    is_pytorchs = is_pytorchs and forward not in _LAYERS | _CALLING
    return None if is_pytorchs else Forward(module, previous)


def _undo(module: nn.Module) -> None:
    """Remove a module's stand-in. One that someone has since wrapped stays, and only passes calls on."""
    own = vars(module)
    own.pop(IN_CHARGE, None)
    remove_hooks(module)
    while isinstance(old := own.get("forward"), Forward):
        del own["forward"]
        if old.previous is not None:
            own["forward"] = old.previous


def _for_scripting(module: nn.Module) -> nn.Module:
    """Return a plain twin for `torch.jit.script`, which reads only real methods and replaces each child likewise."""
    twin = copy.copy(module)
    vars(twin)["_modules"] = dict(module._modules)
    _undo(twin)
    return twin.__prepare_scriptable__() if hasattr(twin, SCRIPTING_HOOK) else twin  # type: ignore[operator]


def accelerate(model: Model, enabled: bool = True) -> Model:
    """Make `model` use sparsenn's kernels for each call that they would win, in place, and return it.

    Every other call stays PyTorch's; `sparsenn.trace` shows it with `path="torch"` and the reason. The model keeps its
    class, parameters and hooks. `enabled=False` undoes it. Call it again after adding modules.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"accelerate: model must be a torch.nn.Module, got {type(model).__name__}")
    enabled = flag("accelerate: enabled", enabled)
    modules = [module for module in model.modules() if not is_scripted(module)]
    compiled = {inner for module in modules[1:] if is_compiled(module) for inner in module.modules()}
    for module in modules:
        _undo(module)
        if enabled and module not in compiled:
            if (stand_in := _stand_in(module)) is not None:
                vars(module)["forward"] = stand_in
                follow_copies(module)
            if type(module).__reduce__ is object.__reduce__:  # else pickling it might not survive the cycle
                vars(module).setdefault(SCRIPTING_HOOK, partial(_for_scripting, module))
    return model
