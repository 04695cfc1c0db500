"""Every record in `records`, for the generic tests to run over."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.sparse as sp

import records
from support import random_array

OPS = [
    op
    for family in pkgutil.iter_modules(records.__path__)
    for op in importlib.import_module(f"records.{family.name}").OPS
]
every_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)


def widened(arrays):
    return {name: array.astype(np.float64) for name, array in arrays.items()}


@dataclass(frozen=True)
class Call:
    """One direction of an op on its example, as small integers that every type holds exactly."""

    function: Callable
    arrays: dict
    options: dict
    needs_sparse: bool
    in_place: bool

    def __call__(self, **changes):
        """With some arguments replaced or added."""
        stored = {name: sp.csr_array(x) if self.needs_sparse else x for name, x in self.arrays.items()}
        return self.function(**stored | self.options | changes)

    @property
    def has_out(self):
        return "out" in inspect.signature(self.function).parameters


def _calls(op):
    rng, (shapes, options) = np.random.default_rng(1), op.example

    def make(shape):
        return np.round(random_array(rng, shape, 0.5, np.float32) * 1.5) + np.float32(0)

    inputs = {name: make(shape) for name, shape in shapes.items()}
    shape = op.reference(**widened(inputs), **options).shape
    saved = {name: inputs[name] if name in inputs else np.abs(make(shape)) for name in op.saved if name not in options}
    yield Call(op.forward, inputs, options, op.needs_sparse, op.in_place)
    if not op.needs_sparse:
        yield Call(op.backward, {"dy": make(shape), **saved}, options, False, op.in_place)


CALLS = [call for op in OPS for call in _calls(op)]
every_call = pytest.mark.parametrize("call", CALLS, ids=lambda call: call.function.__name__)
