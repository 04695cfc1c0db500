"""Drafts attention's plans, forward and backward."""

import math
from functools import cache, partial
from typing import Any

import numpy as np

from sparsenn_kernels.attention.problem import Softmaxed

from ..._arguments import flag
from ..._planning.dispatch import Choice, Request, Route, Run
from ..._runtime.thread_count import get_num_threads
from ..._storage.convert import to_dense
from ..._storage.forms import Form
from ..._storage.operands import FLOAT64, require_shape
from ..._storage.sparse import Array, Operand, Shape
from . import forward
from .backward import Backward
from .call import Call, Forms, Given, Options
from .heads import record
from .pairs import Pairs
from .routes import KERNELS, Way, choose_route, route_of, strategy_poser
from .work import FORWARD, Strategy

# Beyond the first, max + log(sum) has rounded away digits of the sum. Beyond the second, so have the scores,
# which matters if the forward kernel summed their terms in another order.
_LARGEST_TRUSTED_LSE = 1024.0
_LARGEST_PORTABLE_LSE = 32.0


def _split(arguments: tuple[Any, ...], name: str) -> tuple[Forms, bool, Options]:
    """Split the planner's arguments: the forms, the flag that one direction has, and the shared options."""
    count = len(Forms._fields)
    own_flag, *options = arguments[count:] or (False,)
    return Forms(*arguments[:count]), flag(name, own_flag), Options(*options)


def draft_forward(request: Request, *arguments: Any) -> Choice:
    forms, return_lse, options = _split(arguments, "return_lse")
    original = Call(forms, options)
    result = request.result(original.layout.output_shape, original.dtype, forms[:4])
    call = original.grouped() or original
    query_shape = call.forms.query.shape

    def prepare(strategy: Strategy, seconds: float) -> Run:
        pose = strategy_poser(call, strategy)
        attend = forward.attender(call, KERNELS[strategy], seconds)

        shape = result.shape
        dtype = result.dtype
        is_direct = result.is_direct
        is_grouped = call is not original

        def run(out: Array | None, query: Any, key: Operand, value: Operand, *given: Any) -> Any:
            posed = pose(query.reshape(query_shape) if is_grouped else query, key, value, record(Given, given))
            if is_direct:
                results = attend(posed, output := np.empty(shape, dtype) if out is None else out)
            else:
                results = attend(posed, result.buffer(out))
                output = result.from_buffer(results.output, out)
            return (output, forward.to_lse(results)) if return_lse else output

        return run

    def make_route(way: Way, pairs: Pairs, lead: Any) -> Route:
        workspace = forward.workspace_cells(call, KERNELS[way.strategy]) * call.compute.itemsize * get_num_threads()
        return route_of(
            call, way, pairs, False, result.buffered_nbytes + workspace, partial(prepare, way.strategy), lead
        )

    return choose_route(request, call, result.shape, make_route, False)


def _check_saved(name: str, saved: Form | None, shape: Shape) -> None:
    if saved is not None:
        require_shape(name, saved, shape, f"the forward call's {name}")
        if saved.dtype.kind in "biu":
            raise TypeError(f"{name} must be the float array that the forward call returned, got {saved.dtype}")


def _scores_alike(request: Request, call: Call, strategy: Strategy) -> bool:
    """Return whether the forward op, on the same arguments, rounds its scores as this backward strategy does."""
    if call.grouped() is not None:
        return False
    choice = draft_forward(Request(request.path, findings=request.findings), *call.forms, False, *call.options)
    models = {model for model, _ in choice.work}
    kernels = {KERNELS[name] for name, model in FORWARD.items() if model.name in models}
    return choice.survey is None and kernels == {KERNELS[strategy]}


def draft_backward(request: Request, dy: Form, output: Form | None, lse: Form | None, *arguments: Any) -> Choice:
    forms, need_dbias, options = _split(arguments, "need_dbias")
    call = Call(forms, options, dy)
    shape = call.layout.output_shape
    compute = call.compute
    require_shape("dy", dy, shape, "the output")
    _check_saved("output", output, shape)
    _check_saved("lse", lse, shape[:-1])
    if need_dbias and call.bias is None:
        raise ValueError("need_dbias=True needs a bias to differentiate: pass a float attn_mask, or edge_bias")

    def prepare(strategy: Strategy, backward: Backward, seconds: float) -> Run:
        pose = strategy_poser(call, strategy)
        differentiate = backward.prepare(seconds)
        attend = forward.attender(call, KERNELS[strategy], seconds / 2)
        scores_alike = cache(lambda: _scores_alike(request, call, strategy))

        def is_trusted(largest: float) -> bool:
            return largest <= _LARGEST_PORTABLE_LSE or (largest <= _LARGEST_TRUSTED_LSE and scores_alike())

        def run(
            _: None, dy: Operand, output: Any, lse: Any, query: Operand, key: Operand, value: Operand, *given: Any
        ) -> Any:
            posed = pose(query, key, value, record(Given, given))
            statistics = None
            if output is not None and lse is not None:
                statistics = forward.from_lse(to_dense(lse, FLOAT64), compute, is_trusted)
            if statistics is None:
                return differentiate(posed, attend(posed, np.empty(shape, compute)), dy)
            return differentiate(posed, Softmaxed(to_dense(output, compute), statistics), dy)

        return run

    def make_route(way: Way, pairs: Pairs, lead: Any) -> Route:
        backward = Backward(call, KERNELS[way.strategy], pairs, dy, need_dbias)
        nbytes = backward.nbytes + math.prod(shape) * compute.itemsize  # the output, converted or computed again
        return route_of(call, way, pairs, True, nbytes, partial(prepare, way.strategy, backward), lead)

    return choose_route(request, call, forms.query.shape, make_route, True)
