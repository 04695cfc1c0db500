"""The verdict and the table that `profile` returns. They are made from rows and times alone, however those were had."""

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..._tools.timing import format_seconds

Times = dict[str, list[float]]  # the seconds of each round, under "torch" and "sparsenn"

_HEADINGS = ("layer", "type", "input", "weight", "gradient", "path", "torch", "sparsenn", "gain", "why not")
_LEFT_ALIGNED = ("layer", "type", "path", "why not")
_SMALLEST_DIFFERENCE = 1.03
_NOTABLE_SHARE = 0.1  # of the time
_NOTABLE_BESIDE_LARGEST = 1 / 3  # advice about a much smaller part would distract from the main cause
_MOST_NAMED = 3
_NUMBERS = re.compile(r"\d+(\.\d+(e[-+]\d+)?)?")


class Densities(NamedTuple):
    input: float | None
    weight: float | None
    gradient: float | None


class Row(NamedTuple):
    layer: str
    kind: str
    shapes: Any  # layers are repeats of each other only if these are equal
    densities: Densities
    path: str  # "torch" if none of its calls was taken
    times: Times
    reason: str  # why not, or any other note
    remedy: str = ""  # what would make it faster, or else why nothing would


def no_remedy(kind: str, reason: str) -> str:
    """Word the advice for a part that stays PyTorch's whatever the user does."""
    return f"nothing for {kind}, since {reason}"


def _median(times: Times, side: str) -> float:
    return statistics.median(times[side])


def _gain(times: Times) -> float | None:
    """None if it is within the noise: the middle halves of the two sides' rounds overlap, or nearly."""
    slower, faster = sorted(times.values(), key=statistics.median, reverse=True)
    if statistics.quantiles(slower)[0] <= _SMALLEST_DIFFERENCE * statistics.quantiles(faster)[-1] or min(faster) <= 0:
        return None
    return _median(times, "torch") / _median(times, "sparsenn")


def _mean(densities: tuple[float | None, ...]) -> float | None:
    known = [density for density in densities if density is not None]
    return statistics.fmean(known) if known else None


def _merged(rows: list[Row]) -> Row:
    """Named like `blocks.*.mlp.0 (12)`, with a star where the names differ."""
    if len(rows) == 1:
        return rows[0]
    parts = zip(*[row.layer.split(".") for row in rows], strict=True)
    name = ".".join(names[0] if len(set(names)) == 1 else "*" for names in parts)
    densities = Densities(*map(_mean, zip(*[row.densities for row in rows], strict=True)))
    times = {
        side: [sum(turn) for turn in zip(*[row.times[side] for row in rows], strict=True)] for side in rows[0].times
    }
    return rows[0]._replace(layer=f"{name} ({len(rows)})", densities=densities, times=times)


def _grouped(rows: list[Row]) -> list[Row]:
    groups = defaultdict(list)
    for row in rows:
        place = tuple(re.sub(r"\d+", "", part) for part in row.layer.split("."))
        weight = None if row.densities.weight is None else round(row.densities.weight, 1)
        groups[place, row.kind, row.shapes, weight, row.path, _NUMBERS.sub("", row.reason)].append(row)
    return [_merged(group) for group in groups.values()]


def _time_cells(times: Times, is_taken: bool) -> tuple[str, str, str]:
    gain = _gain(times) if is_taken else None
    theirs, ours = (format_seconds(_median(times, side)) for side in ("torch", "sparsenn"))
    return theirs, ours, "none" if gain is None else f"{gain:.2f}x"


def _cells(row: Row) -> tuple[str, ...]:
    densities = ["" if density is None else f"{density:.0%}" for density in row.densities]
    return row.layer, row.kind, *densities, row.path, *_time_cells(row.times, row.path != "torch"), row.reason


def _largest_shares(rows: list[Row], field: str) -> list[tuple[str, float]]:
    """Of the time that is left with sparsenn, by the rows' values of a field."""
    total, shares = sum(_median(row.times, "sparsenn") for row in rows), Counter[str]()
    for row in rows:
        if total > 0 and (name := getattr(row, field)):
            shares[name] += _median(row.times, "sparsenn") / total  # type: ignore[assignment]
    return list(shares.most_common(_MOST_NAMED))


@dataclass(frozen=True, repr=False)
class Profile:
    """`seconds` has the whole model's times, under "torch" and "sparsenn"."""

    _times: Times
    _rows: list[Row]
    _passes: str  # which were timed
    _notes: Sequence[str] = ()  # which follow the verdict

    @property
    def seconds(self) -> dict[str, float]:
        return {side: _median(self._times, side) for side in self._times}

    def _shows_a_difference(self) -> bool:
        """With nothing taken, only a loss can be real."""
        gain = _gain(self._times)
        return gain is not None and (gain < 1 or any(row.path != "torch" for row in self._rows))

    def _verdict(self) -> list[str]:
        theirs, ours, gain = _time_cells(self._times, self._shows_a_difference())
        if gain == "none":
            outcome = "no gain beyond the noise"
        else:
            outcome = f"{'a gain' if self.seconds['sparsenn'] < self.seconds['torch'] else 'a loss'}, {gain} the speed"
        kinds = [f"{kind} {share:.0%}" for kind, share in _largest_shares(self._rows, "kind")]
        shares = _largest_shares(self._rows, "remedy")
        largest = max((share for _, share in shares), default=0.0)
        least = max(_NOTABLE_SHARE, _NOTABLE_BESIDE_LARGEST * largest)
        remedies = [f"{remedy} ({share:.0%} of the time)" for remedy, share in shares if share >= least]
        return [
            f"Verdict: {outcome}. {self._passes}: {theirs} with PyTorch, {ours} with sparsenn.",
            f"Where the time goes: {', '.join(kinds) or 'to no layer'}.",
            f"What would help: {'; '.join(remedies) or 'nothing more that sparsenn has'}.",
        ]

    def _table(self) -> list[str]:
        whole = ("whole model", "", "", "", "", "", *_time_cells(self._times, self._shows_a_difference()), "")
        lines = [_HEADINGS, *map(_cells, _grouped(self._rows)), whole]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        formats = [
            f"{'<' if name in _LEFT_ALIGNED else '>'}{width}" for name, width in zip(_HEADINGS, widths, strict=True)
        ]
        return ["  ".join(map(format, line, formats)).rstrip() for line in lines]

    def __repr__(self) -> str:
        return "\n".join([*self._verdict(), *self._notes, "", *self._table()])
