"""The measurements of `sparsenn bench`."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from .._ops.sampling import backward_arguments
from .._planning.spec import Arguments, Op, OpSpec
from .._storage.operands import DType
from .._storage.sparse import Shape
from .._tools.compare import compare_within
from .._tools.estimates import planned
from .._tools.timing import format_seconds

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

    def cell(self, path: str) -> str:
        if self.seconds[path] == math.inf:
            return "no memory"
        return "~" * (path in self.estimated) + format_seconds(self.seconds[path])

    def as_json(self) -> dict[str, Any]:
        timed = {path: seconds for path, seconds in self.seconds.items() if seconds < math.inf}
        estimates = {path: timed.pop(path) for path in self.estimated}
        seconds = {path: timed.get(path) for path in self.seconds}
        return {"density": self.density, "seconds": seconds, "chosen": self.chosen, "estimated_seconds": estimates}

    @property
    def advantage(self) -> float:
        """How many times faster the sparse path is."""
        return self.seconds["dense"] / self.seconds["sparse"]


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
            return f"crossover: sparse wins below about {100 * self.crossover:.2g}%".replace("1e+02", "100")
        wins = sum(point.advantage > 1 for point in self.points)
        if wins in (0, len(self.points)):
            return f"no crossover: {'sparse' if wins else 'dense'} wins at every density tried"
        return "no clear crossover"

    def __str__(self) -> str:
        scope = ": the paths on the input as it is held, and then each way of holding it" * bool(self.holding)
        lines = [
            f"{self.op} {self.shape}{scope}",
            f"{'density':>10}{'dense':>11}{'sparse':>11}{'auto':>11}  auto chose",
        ]
        for point in self.points:
            times = "".join(f"{point.cell(path):>11}" for path in point.seconds)
            lines.append(f"{100 * point.density:>9.4g}%{times}  {point.chosen}")
        if any(point.estimated for point in self.points):
            lines.append("  ~ marks an estimate, for a path that is too slow to be worth running")
        lines += [f"  {self.verdict}"] * (len(self.points) > 1) + [f"  {self.note}"] * bool(self.note)
        return "\n".join(lines + [str(self.holding)] * bool(self.holding)) + "\n"

    def as_json(self) -> dict[str, Any]:
        points = [point.as_json() for point in self.points]
        summary = {"op": self.op, "shape": self.shape, "crossover": self.crossover, "points": points}
        return summary | (self.holding.as_json() if self.holding else {})


def budget(effort: float) -> float:
    """How long to spend timing one set of calls."""
    return effort * _POINT_SECONDS


def _hopeless_paths(op: Op, arguments: Arguments) -> dict[str, float]:
    estimates = {}
    for path in ("dense", "sparse"):
        with suppress(MemoryError):
            if choice := planned(partial(op, **arguments, path=path)):
                estimates[path] = choice.seconds
    bearable = max(_HOPELESS_SECONDS, _HOPELESS_RATIO * min(estimates.values(), default=0))
    return {path: seconds for path, seconds in estimates.items() if seconds > bearable}


def _point(density: float, op: Op, arguments: Arguments, budget_seconds: float) -> Point:
    hopeless = _hopeless_paths(op, arguments)
    comparison = compare_within(budget_seconds, op, arguments, skipped=hopeless)
    return Point(density, comparison.seconds | hopeless, comparison.chosen, tuple(hopeless))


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
    has_products = sum(bool(gradient.switch) for gradient in spec.gradients[:2]) == 2 and not switches
    for density, forward in calls:
        for title, op, arguments in direction_calls(spec, forward, dtype, wanted, switches):
            note = _EACH_PRODUCT if has_products and op is spec.backward else ""
            points = sweeps.setdefault(title, Sweep(title, shape, note=note)).points
            points.append(_point(density, op, arguments, budget(effort)))
    return list(sweeps.values())
