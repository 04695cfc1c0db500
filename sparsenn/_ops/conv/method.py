"""A method is one priced way to compute a gather, or its weight's gradient. A route runs one for each gather."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..._planning.costs import Model, Work, add_work, price
from ..._planning.dispatch import Route
from ..._storage.forms import Form
from ..._storage.sparse import Array
from ..products.views import Fill, View

PreparedMethod = Callable[..., None]  # (the result, its two factors, the bias or the epilogue)


class Method(NamedTuple):
    model: Model
    work: Work
    nbytes: float
    prepare: Callable[[float], PreparedMethod]  # is given the seconds that one thread would take
    table_bytes: float = 0  # unlike `nbytes`, these are still held while the route's other methods run

    @property
    def seconds(self) -> float:
        return price(self.model.owned(self.work))


def cheapest(methods: Iterable[Method]) -> Method:
    return min(methods, key=lambda method: method.seconds)


class Reader(NamedTuple):
    """Gets one of a product's two factors from the call's operands, at this cost."""

    read: Callable[[Sequence[Any]], Any]
    work: Work
    nbytes: float


def dense(view: View) -> Reader:
    return Reader(view.read, view.work, view.nbytes)


def route_of(
    methods: Sequence[Method], readers: Sequence[Reader], held_bytes: float, lead: Form | None = None
) -> Route:
    """Return a route that runs the methods, which share a model, in turn. With a `lead` it is a sparse route."""

    def prepare(seconds: float) -> Fill:
        runs = [method.prepare(method.seconds) for method in methods]

        def fill(out: Array, operands: Sequence[Any], bias: Array) -> None:
            factors = [reader.read(operands) for reader in readers]
            for run in runs:
                run(out, *factors, bias)

        return fill

    work = add_work(*[method.work for method in methods], *[reader.work for reader in readers])
    nbytes = held_bytes + sum([reader.nbytes for reader in readers])
    nbytes += max([method.nbytes for method in methods]) + sum([method.table_bytes for method in methods])
    return Route("dense" if lead is None else "sparse", methods[0].model, work, nbytes, prepare, lead)
