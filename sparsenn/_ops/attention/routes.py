"""Which kernels can do an attention call, and the choice among them."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.lang.target import vector_bytes

from ..._planning.dispatch import Choice, Request, Route
from ..._storage.convert import csr_bytes, to_csr
from ..._storage.sparse import Operand, Shape, Sparse
from .call import Call, Given
from .pairs import Pairs, surveyor, unsurveyed
from .problems import Kernel, Pose, matrices_of, poser
from .work import BACKWARD, FORWARD, Strategy, work_of

KERNELS: dict[Strategy, Kernel] = {"dense": "tiles", "few": "few", "sparse": "rows", "listed": "rows"}
_MOST_FEW = 16
_USUALLY_FEW = 8
_NARROWEST_FOR_FEW = 32  # it sums along rows, which must fill its vectors
_SMALLEST_SURVEYED = 1 << 21  # multiply-adds
_SMALLEST_SURVEYED_PATTERN = 1 << 24  # a pattern's entries are known anyway


class Way(NamedTuple):
    strategy: Strategy
    path: str
    is_last_resort: bool


def has_few_queries(queries: int, widths: int) -> bool:
    """Return whether the "few" kernel suits. So few queries would leave most of a tile's lanes idle."""
    return queries <= _USUALLY_FEW and widths >= _NARROWEST_FOR_FEW


def _dense_strategy(call: Call, is_backward: bool) -> Strategy:
    queries = call.layout.queries
    lanes = vector_bytes() // call.compute.itemsize
    if _allows_few(call, is_backward) and has_few_queries(queries, call.widths):
        return "few"
    is_native = all(x.dtype == call.compute for x in call.forms[:3])
    return "sparse" if 4 * queries <= lanes and is_native else "dense"


def _allows_few(call: Call, is_backward: bool) -> bool:
    return not is_backward and not call.options.has_dropout and call.layout.queries <= _MOST_FEW


def _shares_flags(call: Call) -> bool:
    """Return whether several heads would each read the whole of one dense boolean mask."""
    values = call.mask_values
    layout = call.layout
    if values is None or values.dtype != bool or not call.band.is_open or layout.heads < 3:
        return False
    return values.shape[-2:] == (layout.queries, layout.keys) and math.prod(values.shape[:-2]) == 1


def _ways(call: Call, is_backward: bool) -> Iterator[Way]:
    dense_strategy = _dense_strategy(call, is_backward)
    yield Way("dense", "dense", dense_strategy != "dense")
    if _allows_few(call, is_backward):
        yield Way("few", "dense", dense_strategy != "few")
    if dense_strategy == "sparse":
        yield Way("sparse", "dense", False)
    yield Way("sparse", "sparse", call.forms.mask is None and call.options.window is None)
    if _shares_flags(call):
        yield Way("listed", "sparse", False)


def strategy_poser(call: Call, strategy: Strategy) -> Pose:
    pose = poser(call, KERNELS[strategy])

    def listing_first(query: Operand, key: Operand, value: Operand, given: Given) -> Any:
        mask, _ = call.readable(given)
        given.converted[0] = Sparse(to_csr(mask, mask.dtype), mask.shape[-2:])
        return pose(query, key, value, given)

    return listing_first if strategy == "listed" else pose


def route_of(call: Call, way: Way, pairs: Pairs, is_backward: bool, nbytes: float, prepare: Any, lead: Any) -> Route:
    """Return the route for one way. `nbytes` is that of the results and the workspace."""
    copy_bytes = sum(x.copy_bytes for x in matrices_of(call, KERNELS[way.strategy]))
    nbytes += call.base_bytes + copy_bytes
    is_last_resort = way.is_last_resort
    if way.strategy == "listed":  # worth having only if it is smaller than the mask
        nbytes += 2 * csr_bytes(call.layout.queries, pairs.allowed / call.layout.heads, np.dtype(bool))
        is_last_resort = 10 * pairs.allowed >= pairs.banded
    model = (BACKWARD if is_backward else FORWARD)[way.strategy]
    work = work_of(call, way.strategy, pairs, copy_bytes, is_backward)
    return Route(way.path, model, work, nbytes, prepare, lead if way.path == "sparse" else None, is_last_resort)


def choose_route(
    request: Request, call: Call, shape: Shape, make_route: Callable[[Way, Pairs, Any], Route], is_backward: bool
) -> Choice:
    """Choose from the forms alone; and then from a survey, if the mask or the offset could change much."""
    mask = call.forms.mask
    every = call.rows * call.layout.keys

    ways = list(_ways(call, is_backward))

    def choose(pairs: Pairs, lead: Any = mask if call.has_pattern else None) -> Choice:
        if request.path == "auto":  # decoding drafts a plan for each length, so price only what is likely
            with suppress(MemoryError):
                return request.choose(shape, *[make_route(way, pairs, lead) for way in ways if not way.is_last_resort])
        return request.choose(shape, *[make_route(way, pairs, lead) for way in ways])

    if (found := request.findings) is not None:
        return choose(found) if mask is None or mask.is_sparse else choose(found, min(found.allowed / every, 1.0))
    pairs = unsurveyed(call)
    smallest = _SMALLEST_SURVEYED_PATTERN if call.has_pattern and call.band.is_open else _SMALLEST_SURVEYED
    if not call.is_restricted or every * (call.widths + 20) < smallest:
        return choose(pairs)
    if call.has_pattern and call.band.is_open:
        in_full_tiles = choose(pairs._replace(tiled=pairs.allowed, partial=0))
        if in_full_tiles.path == "sparse" and (scattered := choose(pairs)).path == "sparse":
            return scattered  # no arrangement of the entries could favour tiles, so they need no survey
    survey = surveyor(call)
    least = choose(Pairs(0, 0, 0, 0))  # refuses now what could never fit, before the mask is converted
    return least._replace(survey=lambda *operands: survey(Given(*operands[-len(Given._fields) :])))
