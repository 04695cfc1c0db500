"""The dispatcher. It knows no op: an op declares its routes, and the cheapest that fits is chosen."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

from .._runtime.memory import get_memory_limit, out_of_memory
from .._storage.forms import Form
from .._storage.operands import DType
from .._storage.result import Result
from .._storage.sparse import Shape
from .costs import Model, OwnedWork, Work, add_work, price, shareable_seconds

Path = Literal["auto", "dense", "sparse"]
Run = Callable[..., Any]  # (out, *operands, *values) -> what the op returns
_CLEAR_WIN = 0.9  # of a rival's time, since both times are estimates
_NOT_WORTH_LOOKING = "no density would repay looking for the zeros"


class ForcedRoute(NamedTuple):
    """A private `path`, by which tests and calibration force one route. Some part of the call must have it."""

    model: str


class Quote(NamedTuple):
    """A private `path`, for which an op runs nothing, and returns the `Choice` that it makes for this one."""

    path: Any


class NeedsDensePath(Exception):
    """Raised, with the reason, by a sparse route that finds values it must not skip. The call is then redone."""


class Route(NamedTuple):
    """One way to compute a result."""

    path: str
    model: Model
    work: Work
    nbytes: float  # of the result and the workspace
    prepare: Callable[[float], Run]  # is given its `shareable_seconds`, by which it splits the work among threads
    lead: Form | float | None = None  # the operand whose entries it follows, or their density
    is_last_resort: bool = False  # "auto" takes it only if nothing else fits
    handicap: float = 1.0  # how many times faster than the others it must be


class Choice(NamedTuple):
    """The dispatcher's verdict. Nothing is built until `prepare`, so a draft costs only its arithmetic."""

    path: str
    lead: Form | float | None
    reason: str
    seconds: float
    work: OwnedWork
    methods: dict[str, float]  # the estimated seconds of each route that fits, by its model's name
    prepare: Callable[[], Run]
    # If given, it is called with each call's operands and values, and the op is planned again with what it returns
    # as `Request.findings`. Only that second choice is prepared.
    survey: Callable[..., Hashable] | None = None


def check_path(path: object) -> None:
    if not isinstance(path, ForcedRoute) and (not isinstance(path, str) or path not in ("auto", "dense", "sparse")):
        raise ValueError(f"path must be 'auto', 'dense' or 'sparse', got {path!r}")


def check_forced(path: object, choice: Choice) -> None:
    """Of a whole call's choice, since a backward op's products may each lack the route that the other has."""
    if isinstance(path, ForcedRoute) and path.model not in (*choice.methods, *[model for model, _ in choice.work]):
        raise ValueError(f"this call has no route {path.model!r}; it has {', '.join(sorted(choice.methods))}")


def _allowed(path: str | ForcedRoute, routes: Sequence[Route]) -> Sequence[Route]:
    """An op with only one path runs it for every `path`, and a product chooses freely if it lacks a forced route."""
    wanted = [route for route in routes if path in (route.path, (route.model.name,))]
    return wanted or routes


def _explain(routes: Sequence[Route], seconds: Sequence[float]) -> str:
    by_path: dict[str, float] = {}
    for route, estimate in zip(routes, seconds, strict=True):
        by_path[route.path] = min(estimate, by_path.get(route.path, math.inf))
    return "estimated work: " + ", ".join(
        f"{path} {1e3 * estimate:.3g} ms" if estimate < math.inf else f"{path} over the memory limit"
        for path, estimate in by_path.items()
    )


def contest(ours: Choice, rival: str, seconds: float, toll_seconds: float) -> Choice:
    """Adds another library's route, of `seconds`. The caller runs that one, and pays the toll to run ours."""
    if ours.seconds + toll_seconds < _CLEAR_WIN * seconds:
        return ours
    estimates = f"{ours.path} {1e3 * (ours.seconds + toll_seconds):.3g} ms, {rival} {1e3 * seconds:.3g} ms"
    return ours._replace(path=rival, seconds=seconds, reason=f"no clear gain in estimated work: {estimates}")


def _refusal(allowed: Sequence[Route], routes: Sequence[Route], shape: Shape, advice: str) -> MemoryError:
    if any(route.nbytes <= get_memory_limit() for route in routes):
        advice = "pass path='auto'"
    least = min(route.nbytes for route in allowed)
    return out_of_memory(f"computing a result of shape {shape}", least, advice or "work on smaller batches")


class Request(NamedTuple):
    """What the caller asked of every op, besides its own arguments."""

    path: Any
    out: Form | None = None
    out_format: Any = None
    findings: Any = None
    leads: Sequence[Form] = ()  # the operands whose density is reported if no route follows one

    def result(self, shape: Shape, dtype: DType, inputs: Sequence[Form | None], sparse: bool = False) -> Result:
        """The first result. The first sparse one of `inputs` decides its class."""
        return Result.of(shape, dtype, inputs, sparse, self.out, self.out_format)

    def choose(self, shape: Shape, *routes: Route, advice: str = "") -> Choice:
        """Picks among the routes that `path` allows. `shape`, the result's, and `advice` go in a MemoryError."""
        allowed, limit = _allowed(self.path, routes), get_memory_limit()
        works = [route.model.owned(route.work) for route in allowed]
        seconds = [
            price(work) if route.nbytes <= limit else math.inf for route, work in zip(allowed, works, strict=True)
        ]
        fitting = [number for number, estimate in enumerate(seconds) if estimate < math.inf]
        if not fitting:
            raise _refusal(allowed, routes, shape, advice)
        fitting.sort(key=lambda number: (allowed[number].is_last_resort, seconds[number] * allowed[number].handicap))
        best, estimate = allowed[fitting[0]], seconds[fitting[0]]

        # The density that decided is that of the best sparse route, even if it lost.
        leads = [allowed[number].lead for number in fitting] + [route.lead for route in routes] + [*self.leads]
        known = [lead for lead in leads if lead is not None and (not isinstance(lead, Form) or lead.is_counted)]
        if self.path in ("dense", "sparse"):
            reason = f"path={self.path!r} was asked for"
        else:
            reason = _explain(allowed, seconds) if known or best.path == "sparse" else _NOT_WORTH_LOOKING
        methods = {allowed[number].model.name: seconds[number] for number in reversed(fitting)}
        lead = known[0] if known else None
        work = works[fitting[0]]
        return Choice(best.path, lead, reason, estimate, work, methods, lambda: best.prepare(shareable_seconds(work)))

    def produce(self, result: Result, *routes: Route, advice: str = "") -> Choice:
        """`choose`, for routes that each return `result`. They are never prepared for an empty one."""
        choice = self.choose(result.shape, *routes, advice=advice)
        return choice if result.size else choice._replace(prepare=lambda: result.empty)

    def gradients(self, dx: Choice | None, dweight: Choice | None, dbias: Choice) -> Choice:
        """A layer's backward op, whose results each chose for itself, and are prepared as functions of the operands.

        The call counts as sparse if either product is.
        """
        products = [choice for choice in (dx, dweight) if choice is not None]

        def prepare() -> Run:
            runs = [choice and choice.prepare() for choice in (dx, dweight, dbias)]
            return lambda out, *operands: tuple([run and run(operands) for run in runs])

        if not products:
            path = self.path if self.path in ("dense", "sparse") else "dense"
            return dbias._replace(path=path, reason="no product is needed", prepare=prepare)
        deciding = max(products, key=lambda choice: (choice.path == "sparse", choice.lead is not None))
        reason = "; ".join(dict.fromkeys(choice.reason for choice in products))
        seconds, work = (
            sum(choice.seconds for choice in (*products, dbias)),
            add_work(dbias.work, *[choice.work for choice in products]),
        )
        # Forcing a route leaves a product that has none such as it was.
        names = dict.fromkeys(name for choice in products for name in choice.methods)
        methods = {
            name: sum([choice.methods.get(name, choice.seconds) for choice in products], dbias.seconds)
            for name in names
        }
        return Choice(deciding.path, deciding.lead, reason, seconds, work, methods, prepare)
