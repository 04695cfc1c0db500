"""Whether a PyTorch Geometric layer is exactly one that we know. PyTorch Geometric is never imported here."""

import sys
from functools import lru_cache
from typing import Any

from torch import nn

from ..forwards import Forward

_PACKAGE = "torch_geometric.nn"
_REDUCTIONS = {"SumAggregation": "sum", "MeanAggregation": "mean", "MaxAggregation": "max", "MinAggregation": "min"}
# The methods that our ops stand in for. PyTorch Geometric generates the last four from templates.
_METHODS = (
    *("message", "aggregate", "message_and_aggregate", "update", "edge_update", "_collect", "_lift", "_index_select"),
    *("propagate", "edge_updater", "collect", "edge_collect"),
)
_HOOKS = tuple(
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
)
_MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_message_passing(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get(_PACKAGE), "MessagePassing", ()))


def exact_name(module: Any) -> str | None:
    """Return the name of the module's class, if that is PyTorch Geometric's own and no subclass."""
    name = type(module).__name__
    return name if getattr(sys.modules.get(_PACKAGE), name, None) is type(module) else None


def reduction_of(layer: Any) -> str | None:
    return _REDUCTIONS.get(exact_name(layer.aggr_module) or "")


def is_templated(layer: Any, method: str) -> bool:
    """Return whether a method is the generated one, which takes a pair's first as the source under either flow."""
    return bool(getattr(layer, method).__module__.startswith(type(layer).__module__))


@lru_cache(maxsize=256)
def _is_as_written(function: Any, name: str) -> bool:
    """Return whether a function is PyTorch Geometric's own, by marks that `functools.wraps` can't copy."""
    code = getattr(function, "__code__", None)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    return code is not None and code.co_name == name and home.startswith(_PACKAGE)


def _replaced_method(module: Any, names: tuple[str, ...]) -> str | None:
    own = vars(module)
    for name in names:
        if name in own:  # as an explainer leaves `propagate` when it has finished
            is_bound = getattr(own[name], "__self__", None) is module
            if not (is_bound and _is_as_written(own[name].__func__, name)):
                return name
        elif (function := getattr(type(module), name, None)) is not None and not _is_as_written(function, name):
            return name
    return None


def _why_not_aggregation(layer: Any) -> str | None:
    aggregation = layer.aggr_module
    if reduction_of(layer) is None:
        return f"its aggregation, {type(aggregation).__name__}, isn't a plain sum, mean, maximum or minimum"
    global_hooks = vars(nn.modules.module)
    if any(getattr(aggregation, hooks) or global_hooks[f"_global{hooks}"] for hooks in _MODULE_HOOKS):
        return "a hook must see its aggregation"
    forward = vars(aggregation).get("forward")
    is_wrapped = (forward.previous if isinstance(forward, Forward) else forward) is not None
    if (
        is_wrapped
        or not _is_as_written(type(aggregation).forward, "forward")
        or _replaced_method(aggregation, ("reduce",))
    ):
        return "its aggregation's code has been replaced"
    return None


def why_not_layer(layer: Any) -> str | None:
    """Return why a layer of a known class must run its own message passing now, if it must."""
    own = vars(layer)
    if layer.explain:
        return "an explainer must see its messages"
    if any(own.get(hooks) for hooks in _HOOKS):
        return "a hook must see its message passing"
    if layer.decomposed_layers != 1:
        return "it has decomposed_layers"
    if not _is_as_written(type(layer).forward, "forward"):
        return "its forward has been replaced"
    if name := _replaced_method(layer, _METHODS):
        return f"its {name} has been replaced"
    return _why_not_aggregation(layer)
