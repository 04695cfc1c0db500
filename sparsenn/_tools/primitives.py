"""Makes an op's record into a primitive of the `autograd` package, which keeps the tape."""

import functools
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from autograd.extend import defvjp_argnums, primitive
from autograd.tracer import getval, isbox

from .._planning.calls import (
    as_tuple,
    bind,
    keeping,
    parameters_of,
    refuse_backward_keywords,
    signature_of,
    with_spare_state,
)
from .._planning.spec import Arguments, Op, OpSpec
from .._storage.halves import is_float
from .._storage.operands import DType, is_lazy
from .._storage.sparse import Shape


class _NoDerivative(TypeError, NotImplementedError):
    """Our errors are of the first class, and autograd's for a missing derivative are of the second."""


@primitive  # type: ignore[untyped-decorator]
def _dead_end(value: Any, message: str, *sources: Any) -> Any:
    """`value`, as a function of `sources` that raises if it is differentiated. A constant would silently give 0."""
    return value


def _refusing(positions: Any, value: Any, arguments: tuple[Any, ...], keywords: Any) -> Callable[[Any], Any]:
    message = arguments[1]

    def refuse(dy: Any) -> Any:
        raise _NoDerivative(message)

    return refuse


def _like(gradient: Any, shape: Shape, dtype: DType) -> Any:
    """An input's, which may be a bias that was broadcast."""
    summed = gradient if gradient.shape == shape else gradient.sum().reshape(shape)
    return summed.astype(dtype, copy=False) if is_float(dtype) else summed


class _Step:
    """One traced call. It holds what the backward op needs, such as dropout's seed, and lets all else be freed."""

    def __init__(self, spec: OpSpec, arguments: Arguments, traced: list[str]) -> None:
        self.spec, self.traced = spec, traced
        values = {name: getval(arguments[name]) for name in traced}
        self._forms = {name: (np.shape(value), np.asarray(value).dtype) for name, value in values.items()}
        results, self._kept = keeping(spec, arguments | values)
        self.results = list(as_tuple(results))
        if is_lazy(y := self.results[0]):
            raise TypeError(f"{spec.name}: autograd can't follow a Dask array; call .compute() on it first")
        if not isinstance(y, np.ndarray):
            raise TypeError(f"{spec.name}: autograd can't follow a sparse result; pass out_format='dense'")
        self._dtype = y.dtype
        if spec.output_as is not None:  # in place of ReLU's input: the next layer holds the output anyway
            self._kept[spec.output_as] = y

    def gradients(self, dy: Any, wanted: list[str]) -> list[Any]:
        records = self.spec.gradients
        switches = {record.switch: False for record in records if record.switch}
        switches |= {record.switch: True for record in records if record.switch and record.of in wanted}
        results = as_tuple(self.spec.backward(np.asarray(dy, self._dtype), **self._kept | switches))
        # Arguments that exclude each other, as attention's two biases do, share the last place.
        by_name = {record.of: results[min(at, len(results) - 1)] for at, record in enumerate(records)}
        return [_like(by_name[name], *self._forms[name]) for name in wanted]


@primitive  # type: ignore[untyped-decorator]
def _output(step: _Step, *traced: Any) -> Any:
    return step.results.pop(0)


def _backward(positions: Any, y: Any, arguments: tuple[Any, ...], keywords: Any) -> Callable[[Any], Any]:
    step, inputs = arguments[0], [*filter(isbox, arguments)]  # these, and `dy`, are traced by an outer derivative
    wanted, message = [step.traced[at - 1] for at in positions], f"{step.spec.name}: there are no second derivatives"
    return lambda dy: [_dead_end(each, message, dy, *inputs) for each in step.gradients(getval(dy), wanted)]


defvjp_argnums(_dead_end, _refusing)
defvjp_argnums(_output, _backward)


def _is_rerun() -> bool:
    """Whether `autograd.checkpoint` is running its function a second time, for the gradient."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_qualname == "checkpoint.<locals>.wrapped_grad" for frame, _ in frames)


def _require_repeatable(spec: OpSpec, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Traced or not: a constant's mask shapes the gradient of whatever it multiplies."""
    given = signature_of(spec.forward).bind(*args, **kwargs)
    given.apply_defaults()
    options = given.arguments
    p = options["p"] if "p" in options else options["dropout_p"]
    if options["seed"] is None and options.get("training", True) and 0 < p < 1:
        raise ValueError(
            f"{spec.name}: seed is None under autograd.checkpoint, whose second run would draw another mask; "
            "draw a seed outside the checkpointed function, and pass it in"
        )


def differentiable(spec: OpSpec) -> Op:
    names = {gradient.of for gradient in spec.gradients}
    is_random = "seed" in parameters_of(spec.forward)

    @functools.wraps(spec.forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_random and _is_rerun():
            _require_repeatable(spec, args, kwargs)
        if spec.updated and _is_rerun():
            args, kwargs = (), with_spare_state(spec, bind("sparsenn.autograd", spec.forward, args, kwargs))
        refuse_backward_keywords(spec, kwargs)
        if not any(map(isbox, (*args, *kwargs.values()))):
            return spec.forward(*args, **kwargs)
        arguments = bind("sparsenn.autograd", spec.forward, args, kwargs)
        traced = [name for name, value in arguments.items() if isbox(value)]
        if constants := [name for name in traced if name not in names]:
            raise _NoDerivative(f"{spec.name}: {constants[0]} has no gradient; pass autograd.tracer.getval of it")
        if arguments.get("out") is not None:
            raise ValueError(f"{spec.name}: out would overwrite what the gradient needs; leave it out")
        step, inputs = _Step(spec, arguments, traced), [arguments[name] for name in traced]
        y, message = _output(step, *inputs), f"{spec.name}: only its first result has a gradient"
        extras = [_dead_end(extra, message, *inputs) if extra.dtype.kind == "f" else extra for extra in step.results]
        return (y, *extras) if extras else y

    call.__module__ = "sparsenn.autograd"  # so that it pickles
    return call
