"""The routes of attention, forward and backward."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from sparsenn_kernels.attention.problem import Softmaxed
from sparsenn_kernels.lang.target import vector_bytes

from ..._arguments import flag
from ..._planning.dispatch import Choice, Request, Route, Run
from ..._runtime.thread_count import get_num_threads
from ..._storage.convert import csr_bytes, to_csr, to_dense
from ..._storage.forms import Form
from ..._storage.operands import FLOAT64, require_shape
from ..._storage.sparse import Array, Operand, Shape, Sparse
from . import forward
from .backward import Backward
from .call import Call, Forms, Given, Options
from .heads import distinct_shape
from .pairs import Pairs, surveyor, unsurveyed
from .problems import Kernel, MakeProblem, matrices_of, problem_maker
from .work import BACKWARD, FORWARD, Method, work_of

_KERNELS: dict[Method, Kernel] = {"dense": "tiles", "few": "few", "sparse": "rows", "listed": "rows"}
_MOST_FEW, _USUALLY_FEW, _NARROWEST_FOR_FEW = 16, 8, 32  # it sums along rows, which must fill its vectors
_SMALLEST_SURVEYED = 1 << 21  # in multiply-adds
# Beyond the first, max + log(sum) has rounded away digits of the sum. Beyond the second, so have the scores,
# which matters if the forward kernel summed their terms in another order.
_LARGEST_TRUSTED_LSE, _LARGEST_PORTABLE_LSE = 1024.0, 32.0


class _Way(NamedTuple):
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


def _ways(call: Call, is_backward: bool) -> Iterator[_Way]:
    mask, dense_method = call.forms.mask, _dense_method(call, is_backward)
    yield _Way("dense", "dense", dense_method != "dense")
    if not is_backward and not call.options.has_dropout and call.layout.queries <= _MOST_FEW:
        yield _Way("few", "dense", dense_method != "few")
    if dense_method == "sparse":
        yield _Way("sparse", "dense", False)
    yield _Way("sparse", "sparse", mask is None and call.options.window is None)
    if (
        mask is not None
        and not mask.is_sparse
        and mask.dtype.kind == "b"
        and call.band.is_open
        and call.layout.heads > 2
    ):
        shape, plane = distinct_shape(mask.shape, mask.strides), (call.layout.queries, call.layout.keys)
        if shape[-2:] == plane and math.prod(shape[:-2]) == 1:  # one mask that many heads share
            yield _Way("listed", "sparse", False)


def _problem_maker(call: Call, method: Method) -> MakeProblem:
    make = problem_maker(call, _KERNELS[method])

    def listing_first(query: Operand, key: Operand, value: Operand, given: Given) -> Any:
        mask, _ = given.readable()
        if not isinstance(mask, Sparse):
            given.converted[0] = Sparse(to_csr(mask, mask.dtype), mask.shape[-2:])
        return make(query, key, value, given)

    return listing_first if method == "listed" else make


def _route(call: Call, way: _Way, pairs: Pairs, is_backward: bool, nbytes: float, prepare: Any, lead: Any) -> Route:
    """`nbytes` is that of the results and the workspace."""
    copy_bytes = sum(x.copy_bytes for x in matrices_of(call, _KERNELS[way.method]))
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


def _choose(
    request: Request, call: Call, shape: Shape, make_route: Callable[[_Way, Pairs, Any], Route], is_backward: bool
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
    survey, first = surveyor(call), 3 if is_backward else 0
    least = choose(Pairs(0, 0, 0, 0))  # refuses now what could never fit, before the mask is converted
    return least._replace(survey=lambda *operands: survey(Given(*operands[first + 3 :])))


def draft_forward(request: Request, *arguments: Any) -> Choice:
    forms, options, return_lse = Forms(*arguments[:6]), Options(*arguments[6:-1]), flag("return_lse", arguments[-1])
    original = Call(forms, options)
    result = request.result(original.layout.output_shape, original.dtype, forms[:4])
    call = original.grouped() or original
    query_shape = call.forms.query.shape

    def prepare(method: Method, seconds: float) -> Run:
        make_problem, attend = _problem_maker(call, method), forward.attender(call, _KERNELS[method], seconds)

        def run(out: Array | None, query: Any, key: Operand, value: Operand, *given: Any) -> Any:
            if call is not original:
                query = query.reshape(query_shape)
            results = attend(make_problem(query, key, value, Given(*given)), result.buffer(out))
            output = result.from_buffer(results.output, out)
            return (output, forward.to_lse(results)) if return_lse else output

        return run

    def make_route(way: _Way, pairs: Pairs, lead: Any) -> Route:
        workspace = forward.workspace_cells(call, _KERNELS[way.method]) * call.compute.itemsize * get_num_threads()
        return _route(call, way, pairs, False, result.buffered_nbytes + workspace, partial(prepare, way.method), lead)

    return _choose(request, call, result.shape, make_route, False)


def _check_saved(name: str, saved: Form | None, shape: Shape) -> None:
    if saved is not None:
        require_shape(name, saved, shape, f"the forward call's {name}")
        if saved.dtype.kind in "biu":
            raise TypeError(f"{name} must be the float array that the forward call returned, got {saved.dtype}")


def _scores_alike(request: Request, call: Call, method: Method) -> bool:
    """Whether the forward op, given the same arguments, rounds its scores as this backward method does."""
    if call.grouped() is not None:
        return False
    choice = draft_forward(Request(request.path, findings=request.findings), *call.forms, *call.options, False)
    models = {model for model, _ in choice.work}
    kernels = {_KERNELS[name] for name, model in FORWARD.items() if model.name in models}
    return choice.survey is None and kernels == {_KERNELS[method]}


def draft_backward(request: Request, dy: Form, output: Form | None, lse: Form | None, *arguments: Any) -> Choice:
    forms, options, need_dbias = Forms(*arguments[:6]), Options(*arguments[6:-1]), flag("need_dbias", arguments[-1])
    call = Call(forms, options, dy)
    shape, compute = call.layout.output_shape, call.compute
    require_shape("dy", dy, shape, "the output")
    _check_saved("output", output, shape)
    _check_saved("lse", lse, shape[:-1])
    if need_dbias and call.bias is None:
        raise ValueError("need_dbias=True needs a bias to differentiate: pass a float attn_mask, or edge_bias")

    def prepare(method: Method, backward: Backward, seconds: float) -> Run:
        make_problem, differentiate = _problem_maker(call, method), backward.prepare(seconds)
        attend = forward.attender(call, _KERNELS[method], seconds / 2)
        scores_alike = cache(lambda: _scores_alike(request, call, method))

        def is_trusted(largest: float) -> bool:
            return largest <= _LARGEST_PORTABLE_LSE or (largest <= _LARGEST_TRUSTED_LSE and scores_alike())

        def run(
            _: None, dy: Operand, output: Any, lse: Any, query: Operand, key: Operand, value: Operand, *given: Any
        ) -> Any:
            problem, statistics = make_problem(query, key, value, Given(*given)), None
            if output is not None and lse is not None:
                statistics = forward.from_lse(to_dense(lse, FLOAT64), compute, is_trusted)
            if statistics is None:
                return differentiate(problem, attend(problem, np.empty(shape, compute)), dy)
            return differentiate(problem, Softmaxed(to_dense(output, compute), *statistics), dy)

        return run

    def make_route(way: _Way, pairs: Pairs, lead: Any) -> Route:
        backward = Backward(call, _KERNELS[way.method], pairs, dy, need_dbias)
        nbytes = backward.nbytes + math.prod(shape) * compute.itemsize  # the output, converted or computed again
        return _route(call, way, pairs, True, nbytes, partial(prepare, way.method, backward), lead)

    return _choose(request, call, forms.query.shape, make_route, True)
