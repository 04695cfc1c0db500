"""Runs the message passing of PyTorch Geometric's own layers through the graph ops.

Saved models name `GeometricForward`, so it keeps this module.
"""

from typing import Any

from torch import nn

from ..forwards import Forward
from ..verdicts import record_refusal
from .checks import exact_name, is_message_passing, why_not_layer
from .layers import STEPS, LayerCall

__all__ = ["GeometricForward", "is_known", "is_message_passing", "run_known_layer", "why_unknown"]


def is_known(layer: nn.Module) -> bool:
    return exact_name(layer) in STEPS


def why_unknown(layer: nn.Module) -> str:
    kind = "a layer that sparsenn doesn't know" if exact_name(layer) else "a subclass, whose code sparsenn doesn't know"
    return f"{type(layer).__name__} is {kind}"


def run_known_layer(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], obstacle: str | None = None
) -> Any:
    """Run a layer's `forward`, with our message passing unless something must see its own."""
    if reason := obstacle or why_not_layer(layer):
        record_refusal("aggregate", reason)
        return type(layer).forward(layer, *args, **kwargs)
    return type(layer).forward(LayerCall(layer), *args, **kwargs)


class GeometricForward(Forward):
    """For any `MessagePassing` layer. One that we don't know is watched as other modules are."""

    __slots__ = ()

    def _watched(self, args: tuple[Any, ...], kwargs: dict[str, Any], key: int | None) -> Any:
        if self.previous is None and is_known(self.module):
            return run_known_layer(self.module, args, kwargs, self._surroundings().obstacle)
        record_refusal(
            "aggregate", why_unknown(self.module) if self.previous is None else "its forward has been replaced"
        )
        return super()._watched(args, kwargs, key)
