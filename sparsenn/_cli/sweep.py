"""The measurements of `sparsenn bench`."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from .._ops.sampling import backward_arguments
from .._planning.dispatch import Choice
from .._planning.spec import Arguments, Op, OpSpec
from .._storage.operands import DType
from .._storage.sparse import Shape
from .._tools.compare import compare_within
from .._tools.estimates import quote
from .._tools.timing import format_seconds
from .console import percent
from .weights import is_product

DENSITIES = (0.0001, 0.001, 0.01, 0.05, 0.2, 0.5, 1.0)
_POINT_SECONDS = 0.1
LONGEST_CALL_SECONDS = 2.0  # of those that are timed without being asked for by name
# A path is not worth waiting for if its estimate is this long, and this many times the other's.
_HOPELESS_SECONDS, _HOPELESS_RATIO = 0.5, 10
_EACH_PRODUCT = "auto picks a path for each of the two products, so it can beat both; sparse means either is"


@dataclass(frozen=True)
class Point:
    density: float
    seconds: dict[str, float]  # inf for a path that wouldn't fit in memory
    chosen: str
    estimated: tuple[str, ...] = ()  # the paths whose seconds are the dispatcher's estimate
    has_two_paths: bool = True  # or else "dense" and "sparse" ran the same kernels

    def cell(self, path: str) -> str:
        if self.seconds[path] == math.inf:
            return "no memory"
        time = format_seconds(self.seconds[path])
        return f"~{time}" if path in self.estimated else time

    def as_json(self) -> dict[str, Any]:
        timed = {path: seconds for path, seconds in self.seconds.items() if seconds < math.inf}
        estimates = {path: timed.pop(path) for path in self.estimated}
        seconds = {path: timed.get(path) for path in self.seconds}
        return {"density": self.density, "seconds": seconds, "chosen": self.chosen, "estimated_seconds": estimates}

    @property
    def advantage(self) -> float:
        """How many times faster the sparse path is."""
        return self.seconds["dense"] / self.seconds["sparse"]

    @property
    def regret(self) -> float:
        """How many times slower the choice of "auto" is than the better path. Both of its timings must say so."""
        if not self.has_two_paths:
            return 1.0
        return min(self.seconds["auto"], self.seconds[self.chosen]) / min(self.seconds["dense"], self.seconds["sparse"])


@dataclass
class Sweep:
    op: str
    shape: Shape
    points: list[Point] = field(default_factory=list)
    note: str = ""
    # For the user's own array, which is the only point:
    holding: Any = None  # which storage suits it
    curve: "Sweep | None" = None  # random data of its shape, to plot it among

    @property
    def crossover(self) -> float | None:
        """The density at which the sparse path stops winning, interpolated on logarithmic axes."""
        for low, high in reversed(list(pairwise(self.points))):
            if low.advantage > 1 >= high.advantage:
                if low.density == 0 or math.isinf(low.advantage) or high.advantage == 0:
                    return (low.density + high.density) / 2
                share = math.log(low.advantage) / math.log(low.advantage / high.advantage)
                return float(low.density * (high.density / low.density) ** share)
        return None

    @property
    def verdict(self) -> str:
        if self.crossover is not None:
            return f"crossover: sparse wins below about {percent(self.crossover)}"
        winners = {"sparse" if point.advantage > 1 else "dense" for point in self.points}
        if len(winners) == 1:
            return f"no crossover: {winners.pop()} wins at every density tried"
        return "no clear crossover"

    def __str__(self) -> str:
        scope = ": the paths on the input as it is held, and then each way of holding it" if self.holding else ""
        lines = [
            f"{self.op} {self.shape}{scope}",
            f"{'density':>10}{'dense':>11}{'sparse':>11}{'auto':>11}  auto chose",
        ]
        for point in self.points:
            times = "".join(f"{point.cell(path):>11}" for path in point.seconds)
            lines.append(f"{100 * point.density:>9.4g}%{times}  {point.chosen}")
        if any(point.estimated for point in self.points):
            lines.append("  ~ marks an estimate, for a path that is too slow to be worth running")
        if len(self.points) > 1:
            lines.append(f"  {self.verdict}")
        if self.note:
            lines.append(f"  {self.note}")
        if self.holding:
            lines.append(str(self.holding))
        return "\n".join(lines) + "\n"

    def as_json(self) -> dict[str, Any]:
        points = [point.as_json() for point in self.points]
        summary = {"op": self.op, "shape": self.shape, "crossover": self.crossover, "points": points}
        return summary | (self.holding.as_json() if self.holding else {})


def budget(effort: float) -> float:
    """How long to spend timing one set of calls."""
    return effort * _POINT_SECONDS


def _forced_choices(op: Op, arguments: Arguments) -> dict[str, Choice]:
    choices = {}
    for path in ("dense", "sparse"):
        with suppress(MemoryError):
            choices[path] = quote(op, **arguments, path=path)
    return choices


def _point(density: float, op: Op, arguments: Arguments, budget_seconds: float) -> Point:
    choices = _forced_choices(op, arguments)
    shortest = min((choice.seconds for choice in choices.values()), default=0)
    bearable = max(_HOPELESS_SECONDS, _HOPELESS_RATIO * shortest)
    hopeless = {path: choice.seconds for path, choice in choices.items() if choice.seconds > bearable}
    has_two_paths = len(choices) < 2 or choices["dense"].work != choices["sparse"].work
    comparison = compare_within(budget_seconds, op, arguments, skipped=hopeless)
    return Point(density, comparison.seconds | hopeless, comparison.chosen, tuple(hopeless), has_two_paths)


def direction_calls(
    spec: OpSpec, forward: Arguments, dtype: DType, wanted: set[str], switches: Arguments
) -> Iterator[tuple[str, Op, Arguments]]:
    """The title, op and arguments of each `wanted` direction ("forward", "backward"), which takes the `switches`."""
    if "forward" in wanted:
        yield spec.name, spec.forward, forward
    if "backward" in wanted:
        yield f"{spec.name}_backward", spec.backward, backward_arguments(spec, forward, dtype) | switches


def sweep(
    spec: OpSpec,
    shape: Shape,
    calls: Iterable[tuple[float, Arguments]],
    dtype: DType,
    wanted: set[str],
    switches: Arguments,
    effort: float = 1.0,
) -> list[Sweep]:
    """Checks and times an op at each density's call. `effort` scales the time that each point gets."""
    sweeps: dict[str, Sweep] = {}
    has_products = is_product(spec) and not switches
    for density, forward in calls:
        for title, op, arguments in direction_calls(spec, forward, dtype, wanted, switches):
            note = _EACH_PRODUCT if has_products and op is spec.backward else ""
            points = sweeps.setdefault(title, Sweep(title, shape, note=note)).points
            points.append(_point(density, op, arguments, budget(effort)))
    return list(sweeps.values())
