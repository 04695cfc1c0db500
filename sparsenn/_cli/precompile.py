"""`sparsenn compile`: fills the kernel cache ahead of use, by making each op's sample calls."""

import argparse
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from sparsenn_kernels.runtime import board, cache

from .._ops.sampling import Dice, backward_arguments, generated
from .._planning.calls import signature_of
from .._planning.dispatch import Method
from .._planning.spec import SPECS, Arguments, Op, OpSpec, Trial
from .._planning.splits import Heads
from .._storage.operands import DType
from .._tools.estimates import planned
from . import arguments
from .console import UsageError, progress
from .workers import compile_ahead

_RANDOM_ROUNDS = 6
_LONGEST_CALL_SECONDS = 0.2  # a route that would take longer on a sample is one that "auto" rarely takes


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


def _in_type(value: Any, dtype: DType) -> Any:
    is_array = isinstance(value, np.ndarray) or scipy.sparse.issparse(value)
    return value.astype(dtype) if is_array and value.dtype == np.float32 else value


def _calls(spec: OpSpec, dtype: DType) -> Iterator[Trial]:
    for density, is_dense in ((1.0, True), (0.02, True), (0.002, False)):
        for given in _variations(spec, generated(spec, spec.samples.shape, density, dtype, is_dense)):
            yield spec.forward, given
            with suppress(ValueError, TypeError, MemoryError):
                backward = backward_arguments(spec, given, dtype)
                switched = {gradient.switch: True for gradient in spec.gradients if gradient.switch}
                yield from ((spec.backward, backward | change) for change in ({}, switched))
    for seed in range(_RANDOM_ROUNDS):
        for op, given in spec.samples.trials(spec, Dice(seed)):
            yield op, {name: _in_type(value, dtype) for name, value in given.items()}


def _compile_op(name: str, dtype: str) -> None:
    for op, given in _calls(SPECS[name], np.dtype(dtype)):
        with suppress(ValueError, TypeError, MemoryError):  # such as for a flag that doesn't go with this sample
            op(**given)
            choice = planned(partial(op, **given))
            for method, seconds in (choice.methods if choice else {}).items():
                if seconds < _LONGEST_CALL_SECONDS:
                    op(**given, path=Method(method))


def run(options: argparse.Namespace) -> None:
    names, folder = arguments.directions_by_op(options.ops), cache.writable_folder()
    if folder is None:
        raise UsageError("no cache folder is writable; set NUMBA_CACHE_DIR to one that is")
    dtypes = dict.fromkeys(options.dtype or arguments.DTYPES)
    before = set(folder.glob("*.nbc"))
    board.join.address  # noqa: B018  (no sample runs on PyTorch's threads)
    compile_ahead([partial(_compile_op, name, dtype) for name in names for dtype in dtypes])
    progress("")
    print(f"compiled {len(set(folder.glob('*.nbc')) - before)} new kernels into {folder}")
