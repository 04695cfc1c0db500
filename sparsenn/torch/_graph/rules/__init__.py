"""The rule for each ATen op that the runtime can stand for.

A rule takes a `Site` and the call's arguments, by their names in the op's schema, with a node of the runtime's graph
for each tensor. It adds ops to that graph, and returns the result. It takes only what it fully understands: a call
with an argument that it doesn't name, or for which it raises `Declined`, stays PyTorch's.
"""

from ..aten import AtenCall
from . import elementwise, layers, shapes, transformer
from .site import Declined, Rule, Site, require

__all__ = ["NO_STEP", "Declined", "Site", "require", "rule_for"]

NO_STEP = "sparsenn has no step for it"
_RULES: dict[str, Rule] = elementwise.RULES | shapes.RULES | layers.RULES | transformer.RULES


def rule_for(call: AtenCall, *, skips_padding: bool) -> Rule:
    if call.op.namespace == "aten" and call.name in _RULES:
        return _RULES[call.name]
    if skips_padding and elementwise.is_pointwise(call):
        return elementwise.on_kept_tokens
    raise Declined(NO_STEP)
