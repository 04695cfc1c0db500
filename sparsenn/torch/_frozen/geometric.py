"""PyTorch Geometric's layers in a frozen model. They run eagerly, between the captured parts."""

from typing import Any

from torch import nn
from torch.utils._pytree import tree_map_only

from .. import _context
from .._accelerate.geometric import is_known, is_message_passing, run_known_layer, why_unknown
from .._accelerate.verdicts import record_refusal
from .._accelerate.watch import Surroundings
from .session import current
from .sparse import sparse_products_set_aside
from .weights import FrozenWeight


class GeometricLayerForward:
    """Stands in for a `MessagePassing` layer's `forward`."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self.__wrapped__ = layer.forward  # by which `inspect` finds the signature

    @staticmethod
    def suits(module: nn.Module) -> bool:
        own = vars(module).get("forward")
        return is_message_passing(module) and getattr(own, "__func__", own) in (None, type(module).forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._layer, "forward")  # the class's own, since the copy has no attributes yet

    @_context.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        if not is_known(layer):
            record_refusal("aggregate", why_unknown(layer))
            return self.__wrapped__(*args, **kwargs)
        if any(isinstance(value, FrozenWeight) for value in (*args, *kwargs.values())):  # a table of nodes' features
            args, kwargs = tree_map_only(FrozenWeight, FrozenWeight.clone, (args, kwargs))
        current.has_run_a_step = True
        with sparse_products_set_aside():
            obstacle = "torch.jit.trace must see it" if _context.is_jit_tracing() else Surroundings.now().obstacle
            return run_known_layer(layer, args, kwargs, obstacle)
