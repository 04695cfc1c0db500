"""Gives a shallow copy of an accelerated module stand-ins of its own.

A shallow copy shares its original's attributes, so its `forward` would run the original, with the original's mode and
settings. `copy.copy` and `nn.DataParallel` both look their method up on the instance, which is where it is overridden.
"""

import copy
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeGuard

from torch import nn

from .forwards import IN_CHARGE, Forward

SCRIPTING_HOOK = "__prepare_scriptable__"


def _rebind(twin: nn.Module, original: nn.Module) -> nn.Module:
    """Point what `accelerate` added at `twin`, a shallow copy of `original`."""
    own = vars(twin)
    stand_in = own.pop(IN_CHARGE, None)
    if own.get("forward") is stand_in and isinstance(stand_in, Forward):
        own["forward"] = stand_in.for_module(twin)
    for name in (SCRIPTING_HOOK, *_OVERRIDES):
        hook = own.get(name)
        if _is_ours(hook) and hook.args[0] is original:
            own[name] = partial(hook.func, twin)
    return twin


def _reduce_ex(module: nn.Module, protocol: int) -> Any:
    reduced = type(module).__reduce_ex__(module, protocol)
    # Pickling and `deepcopy` call this with the same arguments, and they rebuild the stand-ins themselves.
    if sys._getframe(1).f_code is not copy.copy.__code__ or isinstance(reduced, str):
        return reduced
    twin = copy.copy(SimpleNamespace(__reduce_ex__=lambda protocol: reduced))
    return _rebind, (twin, module)


def _replicate(module: nn.Module) -> nn.Module:
    replica = type(module)._replicate_for_data_parallel(module)  # type: ignore[no-untyped-call]
    return _rebind(replica, module)


_OVERRIDES: dict[str, Callable[..., Any]] = {"__reduce_ex__": _reduce_ex, "_replicate_for_data_parallel": _replicate}


def _is_ours(hook: Any) -> TypeGuard[partial[Any]]:
    return isinstance(hook, partial) and str(getattr(hook.func, "__module__", "")).startswith(str(__package__))


def follow_copies(module: nn.Module) -> None:
    for name, method in _OVERRIDES.items():
        vars(module).setdefault(name, partial(method, module))


def remove_hooks(module: nn.Module) -> None:
    own = vars(module)
    for name in (SCRIPTING_HOOK, *_OVERRIDES):
        if _is_ours(own.get(name)):
            del own[name]
