"""The table's rows for an accelerated model, from what its layers were seen to do."""

import statistics

from torch import nn

from ..._planning.trace import Decision
from .._accelerate.products import NO_ZEROS
from .._accelerate.verdicts import TOO_SMALL
from .._context import is_compiled, is_scripted
from .report import Densities, Row, no_remedy
from .steps import Watchers

MORE_ZEROS = "more zeros in the products, from pruned weights or ReLU inputs"
_REMEDIES = {  # by a part of the reason
    NO_ZEROS: MORE_ZEROS,
    "no clear gain": MORE_ZEROS,
    TOO_SMALL: "a larger batch or input",
    "too few rows": "a larger batch or input",
    "float32": "float32 throughout, since accelerate leaves half precision to PyTorch",
    "autocast": "leaving autocast off",
    "it is on": "running on the CPU",
    "compiled": "leaving it uncompiled",
    "another mode": "calling it outside other modes",
}


def _path(decisions: list[Decision]) -> str:
    """Such as "torch+sparse", for a product whose forward pass stays PyTorch's and whose gradient is sparse."""
    return "+".join(dict.fromkeys(decision.path for decision in decisions)) or "torch"


def _reason(module: nn.Module, decisions: list[Decision]) -> str:
    if not decisions:
        is_hidden = is_compiled(module) or is_scripted(module)
        return "it is compiled or scripted" if is_hidden else "it makes no call that accelerate takes"
    first_of_each = {(each.op, each.reason.partition(":")[0]): each for each in decisions if each.path == "torch"}
    return "; ".join(dict.fromkeys(decision.reason for decision in first_of_each.values()))


def _remedy(kind: str, reason: str) -> str:
    if not reason:
        return ""
    return next((remedy for part, remedy in _REMEDIES.items() if part in reason), no_remedy(kind, reason))


def _mean(densities: list[float | None]) -> float | None:
    known = [density for density in densities if density is not None]
    return statistics.fmean(known) if known else None


def make_rows(model: nn.Module, findings: Watchers, rounds: dict[str, list[dict[str, float]]]) -> list[Row]:
    """For each module that ran, but for a plain container that makes no call."""
    modules, rows = dict(model.named_modules()), []
    for name, seen in findings.layers.items():
        module, decisions = modules[name], findings.decisions[name]
        if decisions or type(module) is not nn.Sequential:
            times = {side: [turn[name] for turn in turns] for side, turns in rounds.items()}
            densities = Densities(_mean(seen.inputs), seen.weight, _mean(seen.gradients))
            reason = _reason(module, decisions)
            kind = type(module).__name__
            remedy = _remedy(kind, reason)
            rows.append(Row(name or "(model)", kind, seen.shapes, densities, _path(decisions), times, reason, remedy))
    return rows
