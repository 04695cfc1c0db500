"""The measurements of `sparsenn bench`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from .._ops.sampling import backward_arguments
from .._planning.spec import SPECS, Arguments
from .._storage.operands import DType
from .._storage.sparse import Shape
from .._tools.compare import compare_within

_POINT_SECONDS = 0.1


@dataclass(frozen=True)
class Point:
    density: float
    seconds: dict[str, float]  # inf for a path that wouldn't fit in memory
    chosen: str

    @property
    def advantage(self) -> float:
        """How many times faster the sparse path is."""
        return self.seconds["dense"] / self.seconds["sparse"]


@dataclass
class Sweep:
    op: str
    shape: Shape
    points: list[Point] = field(default_factory=list)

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

    def as_json(self) -> dict[str, Any]:
        points = [
            {
                "density": point.density,
                "seconds": {path: seconds if seconds < math.inf else None for path, seconds in point.seconds.items()},
                "chosen": point.chosen,
            }
            for point in self.points
        ]
        return {"op": self.op, "shape": self.shape, "crossover": self.crossover, "points": points}


def sweep(
    name: str, shape: Shape, calls: Iterable[tuple[float, Arguments]], dtype: DType, wanted: set[str]
) -> list[Sweep]:
    """Checks and times the `wanted` directions ("forward", "backward") of an op, at each density's call."""
    sweeps: dict[str, Sweep] = {}
    for density, forward in calls:
        for direction in sorted(wanted, reverse=True):
            spec, is_forward = SPECS[name], direction == "forward"
            op = spec.forward if is_forward else spec.backward
            arguments = forward if is_forward else backward_arguments(spec, forward, dtype)
            comparison = compare_within(_POINT_SECONDS, op, arguments)
            title = name if direction == "forward" else f"{name}_backward"
            sweeps.setdefault(title, Sweep(title, shape)).points.append(
                Point(density, comparison.seconds, comparison.chosen)
            )
    return list(sweeps.values())
