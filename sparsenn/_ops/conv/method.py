"""One way to compute a gather, or its weight's gradient, and how those of a stride's phases make one route."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..._planning.costs import Model, Work, add_work, price
from ..._planning.dispatch import Route
from ..._storage.forms import Form
from ..._storage.sparse import Array
from ..products.views import Fill

PreparedMethod = Callable[..., None]  # (the result, *what the route has read, the bias)


class Method(NamedTuple):
    model: Model
    work: Work
    nbytes: float
    prepare: Callable[[float], PreparedMethod]
    table_bytes: float = 0  # unlike `nbytes`, these are still held while the other phases run

    @property
    def seconds(self) -> float:
        return price(self.model.owned(self.work))


def cheapest(methods: Iterable[Method]) -> Method:
    return min(methods, key=lambda method: method.seconds)


class Reader(NamedTuple):
    """How a route gets one of its two arrays from the call's operands."""

    read: Callable[[Sequence[Any]], Any]
    work: Work
    nbytes: float


def route_of(
    methods: Sequence[Method], readers: Sequence[Reader], held_bytes: float, lead: Form | None = None
) -> Route:
    """The methods share a model, and run one after another. A route with a `lead` is sparse."""

    def prepare(seconds: float) -> Fill:
        runs = [method.prepare(method.seconds) for method in methods]

        def step(out: Array, operands: Sequence[Any], bias: Array) -> None:
            arrays = [reader.read(operands) for reader in readers]
            for run in runs:
                run(out, *arrays, bias)

        return step

    work = add_work(*[part.work for part in methods], *[part.work for part in readers])
    nbytes = held_bytes + max([method.nbytes for method in methods]) + sum([reader.nbytes for reader in readers])
    nbytes += sum([method.table_bytes for method in methods])
    return Route("dense" if lead is None else "sparse", methods[0].model, work, nbytes, prepare, lead)
