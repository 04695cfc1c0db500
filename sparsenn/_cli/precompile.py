"""`sparsenn compile`: fills the kernel cache ahead of use, by making each op's sample calls and the warm-ups."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import scipy.sparse

from sparsenn_kernels.runtime import cache

from .._ops.sampling import Dice, backward_arguments, generated
from .._planning.calls import signature_of
from .._planning.spec import SPECS, Arguments, Op, OpSpec, Trial
from .._planning.splits import Heads
from .._storage.operands import DType
from .._tools.estimates import quote
from . import arguments
from .console import UsageError, progress
from .warm_ups import WARM_UPS, run_each_route, with_wide_indices
from .workers import compile_ahead

_RANDOM_ROUNDS = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_ops(parser)
    parser.add_argument("--dtype", choices=arguments.DTYPES, nargs="+", action="extend", help="default: both")


def _with_each_flag_turned(op: Op, given: Arguments) -> Iterator[Arguments]:
    yield given
    for name, parameter in signature_of(op).parameters.items():
        if isinstance(parameter.default, bool):
            yield given | {name: not parameter.default}


def _variations(spec: OpSpec, given: Arguments) -> Iterator[Arguments]:
    """The call, and without its optional arrays, each with every flag turned in turn."""
    optional = {name for name in spec.arrays if signature_of(spec.forward).parameters[name].default is None}
    bare = {name: value for name, value in given.items() if name not in optional}
    for base in [given, bare] if len(bare) < len(given) else [given]:
        yield from _with_each_flag_turned(spec.forward, base)
    if isinstance(spec.split, Heads):  # a bias, dropout and decoding each have steps of their own
        query, keys = bare["query"], bare["key"].shape[-2]
        bias, dropout = np.zeros((query.shape[-2], keys), query.dtype), {"dropout_p": 0.1, "seed": 0}
        for change in ({"attn_mask": bias}, dropout, dropout | {"is_causal": True}, {"query": query[..., :1, :]}):
            yield bare | change
        if scipy.sparse.issparse(mask := given["attn_mask"]):
            with_edge_bias = given | {"edge_bias": np.zeros(mask.nnz, query.dtype)}
            yield from (with_edge_bias, with_wide_indices(with_edge_bias))


def _in_type(value: Any, dtype: DType) -> Any:
    is_array = isinstance(value, np.ndarray) or scipy.sparse.issparse(value)
    return value.astype(dtype) if is_array and value.dtype == np.float32 else value


def _with_backward(spec: OpSpec, forward: Arguments, dtype: DType) -> Iterator[Trial]:
    yield spec.forward, forward
    backward = backward_arguments(spec, forward, dtype)
    yield spec.backward, backward
    if spec.extra is not None and forward.get(spec.extra.flag):
        yield spec.backward, backward | {spec.extra.name: spec.forward(**forward)[1]}
    with_every_gradient = backward | {gradient.switch: True for gradient in spec.gradients if gradient.switch}
    if len(with_every_gradient) > len(backward) and _is_valid(spec.backward, with_every_gradient):
        yield spec.backward, with_every_gradient


def _is_valid(op: Op, given: Arguments) -> bool:
    """Not every flag goes with every sample."""
    try:
        quote(op, **given)
    except (ValueError, TypeError, MemoryError):
        return False
    return True


def _sample_calls(spec: OpSpec, dtype: DType) -> Iterator[Trial]:
    for density, is_dense in ((1.0, True), (0.02, True), (0.002, False)):
        for given in _variations(spec, generated(spec, spec.samples.shape, density, dtype, is_dense)):
            if _is_valid(spec.forward, given):
                yield from _with_backward(spec, given, dtype)
    yield from _with_backward(spec, with_wide_indices(generated(spec, spec.samples.shape, 0.002, dtype, False)), dtype)
    yield from _with_backward(spec, generated(spec, spec.samples.shape, 0.3, dtype, False), dtype)


def _random_calls(spec: OpSpec, dtype: DType) -> Iterator[Trial]:
    for seed in range(_RANDOM_ROUNDS):
        for op, given in spec.samples.trials(spec, Dice(seed)):
            yield op, {name: _in_type(value, dtype) for name, value in given.items()}


def _compile_op(name: str, dtype: DType) -> None:
    for op, given in chain(_sample_calls(SPECS[name], dtype), _random_calls(SPECS[name], dtype)):
        run_each_route(op, given)


def run(options: argparse.Namespace) -> None:
    names, folder = arguments.directions_by_op(options.ops), cache.writable_folder()
    if folder is None:
        raise UsageError("no cache folder is writable; set NUMBA_CACHE_DIR to one that is")
    dtypes = [np.dtype(name) for name in dict.fromkeys(options.dtype or arguments.DTYPES)]
    before = set(folder.glob("*.nbc"))
    jobs: list[Callable[[DType], None]] = [partial(_compile_op, name) for name in names]
    if not options.ops:
        jobs += WARM_UPS
    compile_ahead([partial(job, dtype) for job in jobs for dtype in dtypes])
    progress("")
    print(f"compiled {len(set(folder.glob('*.nbc')) - before)} new kernels into {folder}")
