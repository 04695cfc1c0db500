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
    """Raise if no part of a call has the forced route. Any one of a backward op's products may lack it."""
    if isinstance(path, ForcedRoute) and path.model not in (*choice.methods, *[model for model, _ in choice.work]):
        raise ValueError(f"this call has no route {path.model!r}; it has {', '.join(sorted(choice.methods))}")


def _allowed(path: str | ForcedRoute, routes: Sequence[Route]) -> Sequence[Route]:
    """Return the routes that `path` asks for, or all if there are none: an op with one path runs it for any `path`."""
    wanted = [route for route in routes if path in (route.path, (route.model.name,))]
    return wanted or routes


class _Priced(NamedTuple):
    route: Route
    work: OwnedWork
    seconds: float  # infinite if it is over the memory limit


def _priced(route: Route, memory_limit: int) -> _Priced:
    work = route.model.owned(route.work)
    return _Priced(route, work, price(work) if route.nbytes <= memory_limit else math.inf)


def _has_known_density(lead: Form | float | None) -> bool:
    return lead.is_counted if isinstance(lead, Form) else lead is not None


def _explain(priced: Sequence[_Priced]) -> str:
    """Return the best estimate of each path, in words."""
    by_path: dict[str, float] = {}
    for each in priced:
        by_path[each.route.path] = min(each.seconds, by_path.get(each.route.path, math.inf))
    return "estimated work: " + ", ".join(
        f"{path} {1e3 * estimate:.3g} ms" if estimate < math.inf else f"{path} over the memory limit"
        for path, estimate in by_path.items()
    )


def contest(ours: Choice, rival: str, seconds: float, toll_seconds: float) -> Choice:
    """Return our choice if it clearly beats another library's `seconds`, toll included, and else the `rival`'s path."""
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
        """Describe the op's first result. The first sparse one of `inputs` decides its class."""
        return Result.of(shape, dtype, inputs, sparse, self.out, self.out_format)

    def choose(self, shape: Shape, *routes: Route, advice: str = "") -> Choice:
        """Return the cheapest route that `path` allows and that fits the memory limit.

        If none fits, the MemoryError names the result's `shape` and gives the `advice`.
        """
        limit = get_memory_limit()
        priced = [_priced(route, limit) for route in _allowed(self.path, routes)]
        fitting = [each for each in priced if each.seconds < math.inf]
        if not fitting:
            raise _refusal([each.route for each in priced], routes, shape, advice)
        fitting.sort(key=lambda each: (each.route.is_last_resort, each.seconds * each.route.handicap))
        best = fitting[0]

        # The density that decided is that of the best sparse route, even if it lost.
        leads = [each.route.lead for each in fitting] + [route.lead for route in routes] + [*self.leads]
        lead = next(filter(_has_known_density, leads), None)
        if self.path in ("dense", "sparse"):
            reason = f"path={self.path!r} was asked for"
        elif lead is not None or best.route.path == "sparse":
            reason = _explain(priced)
        else:
            reason = _NOT_WORTH_LOOKING
        return Choice(
            path=best.route.path,
            lead=lead,
            reason=reason,
            seconds=best.seconds,
            work=best.work,
            methods={each.route.model.name: each.seconds for each in reversed(fitting)},  # the cheapest of each name
            prepare=lambda: best.route.prepare(shareable_seconds(best.work)),
        )

    def produce(self, result: Result, *routes: Route, advice: str = "") -> Choice:
        """Choose among routes that each return `result`. If that is empty, none of them is prepared or run."""
        choice = self.choose(result.shape, *routes, advice=advice)
        return choice if result.size else choice._replace(prepare=lambda: result.empty)

    def gradients(self, dx: Choice | None, dweight: Choice | None, dbias: Choice) -> Choice:
        """Combine the choices for a layer's three gradients, each of which runs as a function of the operands.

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
        seconds = sum(choice.seconds for choice in (*products, dbias))
        work = add_work(dbias.work, *[choice.work for choice in products])
        # Forcing a route leaves a product that has none such as it was.
        names = dict.fromkeys(name for choice in products for name in choice.methods)
        methods = {
            name: sum([choice.methods.get(name, choice.seconds) for choice in products], dbias.seconds)
            for name in names
        }
        return Choice(
            path=deciding.path,
            lead=deciding.lead,
            reason=reason,
            seconds=seconds,
            work=work,
            methods=methods,
            prepare=prepare,
        )
