"""The dispatcher. It knows no op by name: an op declares its routes, and the cheapest that fits is run."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

from ._choices import recall, remember
from ._costs import Work, estimate_seconds
from ._planning import trace
from ._runtime.memory import get_memory_limit, out_of_memory

Path = Literal["auto", "dense", "sparse"]
_WORTH_MEASURING_SECONDS = 80e-6  # about twice what sampling and pricing cost
_CLEAR_MARGIN = 1.1
_NOT_WORTH_LOOKING = "no density would repay looking for the zeros"


class Route(NamedTuple):
    """One way to compute a result. `work` and `nbytes` are functions of the density."""

    path: str
    model: str  # names the rates that price its work
    run: Callable[[], Any]
    work: Callable[[float], Work]
    nbytes: Callable[[float], float]
    density: float | Callable[[], float] | None = None  # known, or measured on demand
    can_win: bool = True  # False if no density could make it the faster one


class Choice(NamedTuple):
    path: str
    density: float | None
    reason: str
    run: Callable[[], Any] = lambda: None


def record(op: str, choice: Choice) -> None:
    trace.record(trace.Decision(op, choice.path, choice.density, choice.reason))


is_tracing = trace.is_tracing


def check_path(path: object) -> None:
    if not isinstance(path, str) or path not in ("auto", "dense", "sparse"):
        raise ValueError(f"path must be 'auto', 'dense' or 'sparse', got {path!r}")


def _known_density(route: Route) -> float | None:
    return None if callable(route.density) else route.density


def _cheapest(
    routes: Sequence[Route], limit: int, likeness: Hashable, is_exact: bool
) -> tuple[Route | None, float | None, str]:
    """Of the routes that fit. Densities that need measuring come last, and only if they could matter."""
    densities: dict[int, float] = {}

    def density_of(index: int) -> float:
        if index not in densities:
            density = routes[index].density
            densities[index] = density() if callable(density) else density or 0.0
        return densities[index]

    is_traced = bool(is_tracing())
    recalled = None if is_traced else recall(likeness, density_of)
    if recalled is not None and routes[recalled].nbytes(density_of(recalled)) <= limit:
        return routes[recalled], None, ""
    best, best_seconds, runner_up, deciding, is_measured = None, math.inf, math.inf, None, False
    estimates: dict[str, float] = {}
    grounds: dict[int, float] = {}
    backwards = reversed(range(len(routes)))  # ops list the dense route first, and it need not be sized if another wins
    for index in sorted(backwards, key=lambda index: callable(routes[index].density)):
        route = routes[index]
        if callable(route.density):
            if best is not None and not _is_worth_measuring(route, routes[best], best_seconds):
                continue
            is_measured = True
        if route.density is not None:
            grounds[index] = density_of(index)
        seconds = estimate_seconds(route.model, route.work(density_of(index)))
        if seconds < best_seconds and route.nbytes(density_of(index)) > limit:
            seconds, likeness = math.inf, None
        if seconds <= estimates.get(route.path, math.inf):
            estimates[route.path] = seconds
            deciding = grounds.get(index) if route.path == "sparse" else deciding
        runner_up = min(runner_up, max(seconds, best_seconds))
        if seconds < best_seconds:
            best, best_seconds = index, seconds
    if best is not None and likeness is not None:
        suits_all_alike = not is_measured and (is_exact or runner_up > _CLEAR_MARGIN * best_seconds)
        remember(likeness, {} if suits_all_alike else grounds, best)
    return None if best is None else routes[best], deciding, _explain(estimates) if is_traced else ""


def _is_worth_measuring(route: Route, best: Route, best_seconds: float) -> bool:
    """Whether the route would gain enough at density 0. Within one path, any gain will do."""
    needed = 0 if best.path == route.path else max(_WORTH_MEASURING_SECONDS, best_seconds / 8)
    return best_seconds > needed and best_seconds - estimate_seconds(route.model, route.work(0.0)) > needed


def _explain(estimates: dict[str, float]) -> str:
    if "sparse" not in estimates:
        return _NOT_WORTH_LOOKING
    return "estimated work: " + ", ".join(
        f"{path} {1e3 * seconds:.3g} ms" if seconds < math.inf else f"{path} over the memory limit"
        for path, seconds in estimates.items()
    )


def _least_bytes(route: Route) -> float:
    return route.nbytes(_known_density(route) or 0.0)


def choose(
    path: str,
    routes: Sequence[Route],
    shape: tuple[int, ...],
    advice: str = "",
    likeness: Hashable = None,
    is_exact: bool = False,
) -> Choice:
    """Picks among the routes that `path` allows. `shape`, the result's, and `advice` go in a MemoryError.

    A choice is remembered for calls of equal `likeness`, whose routes must do the same work to within a few
    percent. A result's rounding must not depend on earlier calls. So unless the routes give the same bits
    (`is_exact`), their work must be just the same at equal densities, and a close choice is kept only for those.
    """
    check_path(path)
    limit = get_memory_limit()
    allowed = routes if path == "auto" else [route for route in routes if route.path == path]
    contenders = [route for route in allowed if route.can_win] or allowed
    best: Route | None = contenders[0]
    if len(contenders) == 1 and _least_bytes(contenders[0]) <= limit:
        density, reason = _known_density(routes[-1]), _NOT_WORTH_LOOKING
    else:
        best, density, reason = _cheapest(allowed, limit, likeness and (path, likeness), is_exact)
    if best is None:
        if any(_least_bytes(route) <= limit for route in routes if route not in allowed):
            advice = "pass path='auto'"
        subject = f"computing a result of shape {shape}"
        raise out_of_memory(subject, min(map(_least_bytes, allowed)), advice or "work on smaller batches")
    return Choice(best.path, density, reason if path == "auto" else f"path={path!r} was asked for", best.run)
