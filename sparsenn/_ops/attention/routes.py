"""Which kernels can do an attention call, and the choice among them."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.lang.target import vector_bytes

from ..._planning.dispatch import Choice, Request, Route
from ..._storage.convert import csr_bytes, to_csr
from ..._storage.sparse import Operand, Shape, Sparse
from .call import Call, Given
from .heads import distinct_shape
from .pairs import Pairs, surveyor, unsurveyed
from .problems import Kernel, MakeProblem, matrices_of, problem_maker
from .work import BACKWARD, FORWARD, Method, work_of

KERNELS: dict[Method, Kernel] = {"dense": "tiles", "few": "few", "sparse": "rows", "listed": "rows"}
_MOST_FEW, _USUALLY_FEW, _NARROWEST_FOR_FEW = 16, 8, 32  # it sums along rows, which must fill its vectors
_SMALLEST_SURVEYED = 1 << 21  # in multiply-adds


class Way(NamedTuple):
    method: Method
    path: str
    is_last_resort: bool


def _dense_method(call: Call, is_backward: bool) -> Method:
    """A few queries would leave most of a tile's lanes idle."""
    queries, lanes = call.layout.queries, vector_bytes() // call.compute.itemsize
    if (
        not is_backward
        and not call.options.has_dropout
        and queries <= _USUALLY_FEW
        and call.widths >= _NARROWEST_FOR_FEW
    ):
        return "few"
    is_native = all(x.dtype == call.compute for x in call.forms[:3])
    return "sparse" if 4 * queries <= lanes and is_native else "dense"


def _ways(call: Call, is_backward: bool) -> Iterator[Way]:
    mask, dense_method = call.forms.mask, _dense_method(call, is_backward)
    yield Way("dense", "dense", dense_method != "dense")
    if not is_backward and not call.options.has_dropout and call.layout.queries <= _MOST_FEW:
        yield Way("few", "dense", dense_method != "few")
    if dense_method == "sparse":
        yield Way("sparse", "dense", False)
    yield Way("sparse", "sparse", mask is None and call.options.window is None)
    if (
        mask is not None
        and not mask.is_sparse
        and mask.dtype.kind == "b"
        and call.band.is_open
        and call.layout.heads > 2
    ):
        shape, plane = distinct_shape(mask.shape, mask.strides), (call.layout.queries, call.layout.keys)
        if shape[-2:] == plane and math.prod(shape[:-2]) == 1:  # one mask that many heads share
            yield Way("listed", "sparse", False)


def method_problem_maker(call: Call, method: Method) -> MakeProblem:
    make = problem_maker(call, KERNELS[method])

    def listing_first(query: Operand, key: Operand, value: Operand, given: Given) -> Any:
        mask, _ = given.readable()
        if not isinstance(mask, Sparse):
            given.converted[0] = Sparse(to_csr(mask, mask.dtype), mask.shape[-2:])
        return make(query, key, value, given)

    return listing_first if method == "listed" else make


def route_of(call: Call, way: Way, pairs: Pairs, is_backward: bool, nbytes: float, prepare: Any, lead: Any) -> Route:
    """`nbytes` is that of the results and the workspace."""
    copy_bytes = sum(x.copy_bytes for x in matrices_of(call, KERNELS[way.method]))
    nbytes += call.base_bytes + copy_bytes
    is_last_resort = way.is_last_resort
    if way.method == "listed":  # worth having only if it is smaller than the mask
        nbytes += 2 * csr_bytes(call.layout.queries, pairs.allowed / call.layout.heads, np.dtype(bool))
        is_last_resort = 10 * pairs.allowed >= pairs.banded
    model, work = (
        (BACKWARD if is_backward else FORWARD)[way.method],
        work_of(call, way.method, pairs, copy_bytes, is_backward),
    )
    return Route(way.path, model, work, nbytes, prepare, lead if way.path == "sparse" else None, is_last_resort)


def choose_route(
    request: Request, call: Call, shape: Shape, make_route: Callable[[Way, Pairs, Any], Route], is_backward: bool
) -> Choice:
    """First from the forms alone; then, if the mask or the offset could change the work much, from a survey."""
    mask, every = call.forms.mask, call.rows * call.layout.keys

    def choose(pairs: Pairs, lead: Any = mask if call.has_pattern else None) -> Choice:
        return request.choose(shape, *[make_route(way, pairs, lead) for way in _ways(call, is_backward)])

    if (found := request.findings) is not None:
        return choose(found) if mask is None or mask.is_sparse else choose(found, min(found.allowed / every, 1.0))
    pairs = unsurveyed(call)
    if not call.is_restricted or every * (call.widths + 20) < _SMALLEST_SURVEYED:
        return choose(pairs)
    if (
        call.has_pattern
        and call.band.is_open
        and (at_best := choose(pairs._replace(tiled=pairs.allowed, partial=0))).path == "sparse"
    ):
        return at_best  # even if the entries filled whole tiles
    survey = surveyor(call)
    least = choose(Pairs(0, 0, 0, 0))  # refuses now what could never fit, before the mask is converted
    return least._replace(survey=lambda *operands: survey(Given(*operands[-len(Given._fields) :])))
