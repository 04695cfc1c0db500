"""Applies the masks of `torch.nn.utils.prune` once, where PyTorch multiplies by them before every call."""

import copy
from typing import Any, TypeGuard

from torch import Tensor, nn
from torch.nn.utils import prune

from .weights import FrozenWeight


class _AppliedMask:
    """Takes the place of a pruning hook, and does nothing.

    The module must keep a hook: PyTorch's transformer layers take a fast path without one, which reads masks otherwise.
    """

    def __init__(self, hook: prune.BasePruningMethod) -> None:
        self._hook = hook

    def __call__(self, module: nn.Module, args: Any) -> None:
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (self._hook,)  # so copies and pickles are ordinary pruned models


def _is_plain_pruning(hook: Any) -> TypeGuard[prune.BasePruningMethod]:
    if not isinstance(hook, prune.BasePruningMethod):
        return False
    kind = type(hook)
    return kind.apply_mask is prune.BasePruningMethod.apply_mask and kind.__call__ is prune.BasePruningMethod.__call__


def _freeze_pruned(module: nn.Module, name: str, weight: Tensor) -> None:
    setattr(module, name, FrozenWeight.of(weight))
    module._buffers[f"{name}_mask"] = FrozenWeight.of(getattr(module, f"{name}_mask"))  # which refuses writes too


def apply_once(module: nn.Module) -> None:
    """Replace each of a module's pruned weights by a frozen one."""
    for number, hook in list(module._forward_pre_hooks.items()):
        if _is_plain_pruning(hook) and isinstance(getattr(module, f"{hook._tensor_name}_orig"), FrozenWeight):
            _freeze_pruned(module, hook._tensor_name, hook.apply_mask(module))  # type: ignore[no-untyped-call]
            module._forward_pre_hooks[number] = _AppliedMask(hook)
    if module._forward_pre_hooks:
        return
    for name, weight in list(vars(module).items()):  # as older pickles of frozen models hold them, with no hook
        has_mask = type(weight) is Tensor and f"{name}_mask" in module._buffers
        if has_mask and isinstance(getattr(module, f"{name}_orig", None), FrozenWeight):
            _freeze_pruned(module, name, weight)
