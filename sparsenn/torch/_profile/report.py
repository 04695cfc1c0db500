"""The table that `profile` returns."""

import statistics
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from ..._planning.trace import Decision
from ..._tools.timing import format_seconds
from .steps import Watchers

_HEADINGS = ("layer", "type", "input", "gradient", "path", "torch", "sparsenn", "gain", "why not")
_LEFT_ALIGNED = ("layer", "type", "path", "why not")


class Row(NamedTuple):
    layer: str
    kind: str
    input_density: float | None
    gradient_density: float | None
    path: str
    seconds: dict[str, float]
    reason: str


def _path(decisions: list[Decision]) -> str:
    """Such as "torch+sparse", for a product whose forward pass stays PyTorch's and whose gradient is sparse."""
    return "+".join(dict.fromkeys(decision.path for decision in decisions)) or "torch"


def _reason(decisions: list[Decision]) -> str:
    if any(decision.path != "torch" for decision in decisions):
        return ""
    return "; ".join(dict.fromkeys(decision.reason for decision in decisions)) or "it makes no call that sparsenn has"


def _mean(densities: list[float]) -> float | None:
    return statistics.fmean(densities) if densities else None


def make_rows(model: nn.Module, findings: Watchers, rounds: dict[str, list[dict[str, float]]]) -> list[Row]:
    """For each layer that ran: a module with no children, or one that makes a call of its own."""
    modules, rows = dict(model.named_modules()), []
    for name, densities in findings.inputs.items():
        module, decisions = modules[name], findings.decisions[name]
        if decisions or not list(module.children()):
            seconds = {side: statistics.median(turn[name] for turn in turns) for side, turns in rounds.items()}
            densities_seen = _mean(densities), _mean(findings.gradients[name])
            kind = type(module).__name__
            rows.append(Row(name or "(model)", kind, *densities_seen, _path(decisions), seconds, _reason(decisions)))
    return rows


def _times(seconds: dict[str, float]) -> tuple[str, str, str]:
    theirs, ours = seconds["torch"], seconds["sparsenn"]
    return format_seconds(theirs), format_seconds(ours), f"{theirs / ours:.2f}x" if ours > 0 else ""


def _cells(row: Row) -> tuple[str, ...]:
    densities = ["" if density is None else f"{density:.0%}" for density in (row.input_density, row.gradient_density)]
    theirs, ours, gain = _times(row.seconds)
    return row.layer, row.kind, *densities, row.path, theirs, ours, "" if row.reason else gain, row.reason


@dataclass(frozen=True, repr=False)
class Profile:
    """`seconds` has the whole model's times, under "torch" and "sparsenn"."""

    seconds: dict[str, float]
    _rows: list[Row]

    def __repr__(self) -> str:
        lines = [_HEADINGS, *map(_cells, self._rows), ("whole model", "", "", "", "", *_times(self.seconds), "")]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        formats = [
            f"{'<' if name in _LEFT_ALIGNED else '>'}{width}" for name, width in zip(_HEADINGS, widths, strict=True)
        ]
        return "\n".join("  ".join(map(format, line, formats)).rstrip() for line in lines)
