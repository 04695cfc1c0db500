"""`sparsenn bench --input`: the ops on the user's own array."""

import argparse
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse

from .._ops.sampling import as_rows, random_csr
from .._planning.spec import Arguments, OpSpec
from .._planning.splits import Heads, Whole, Windows
from .._runtime.memory import require_memory
from .._storage.operands import compute_type, float_type
from .._storage.sparse import Shape
from .._tools.estimates import quote
from . import holding, weights
from .console import UsageError
from .files import load_array
from .sweep import DENSITIES, LONGEST_CALL_SECONDS, Sweep, direction_calls, sweep

_MOST_PLOTTED_ENTRIES = 8e6


def user_array(options: argparse.Namespace) -> Any:
    if options.densities:
        raise UsageError("--input has its own density, so it can't go with --densities")
    x = load_array(options.input, options.key)
    try:
        with np.errstate(over="raise"):
            x = x.astype(options.dtype or compute_type(float_type(x)), copy=False)
    except FloatingPointError:
        raise UsageError(f"--input {options.input} has values too large for float32; pass --dtype float64") from None
    if options.storage == "dense" and scipy.sparse.issparse(x):
        require_memory(f"--storage dense for shape {x.shape}", math.prod(x.shape) * x.dtype.itemsize)
        return x.toarray()
    if options.storage == "csr" and not scipy.sparse.issparse(x):
        return scipy.sparse.csr_array(x) if x.ndim <= 2 else scipy.sparse.coo_array(x)
    return x


def _check_fit(spec: OpSpec, x: Any, shape: Shape | None, is_named: bool) -> None:
    if shape and math.prod(spec.samples.matrix_shape(shape)) != math.prod(x.shape):
        raise ValueError(f"{spec.name}: --shape {','.join(map(str, shape))} doesn't fit the input's shape {x.shape}")
    if isinstance(spec.split, Heads) and not is_named and x.shape != x.shape[:1] * 2:
        raise ValueError(f"{spec.name}: it would take the input as its mask, but {x.shape} isn't square")
    if isinstance(spec.split, Windows) and x.ndim == 2 and not shape:
        is_tensor = spec.split.axes <= (1 if spec.split.shared else 2)  # (C, L), or to a pool, one image
        if not is_tensor:
            raise ValueError(f"{spec.name}: the input {x.shape} is flattened, so pass --shape {spec.samples.axes}")


def _check_bearable(spec: OpSpec, forward: Arguments) -> None:
    choice = quote(spec.forward, **forward)
    if choice.seconds > LONGEST_CALL_SECONDS:
        raise ValueError(f"{spec.name}: one call would take about {choice.seconds:.0f} s; name it to time it anyway")


def _without_dx(spec: OpSpec, data: holding.Data) -> Arguments:
    """Data that is too wide to hold dense is a first layer's, whose own gradient would be dense and unwanted."""
    switch = spec.gradients[0].switch
    return {switch: False} if switch and not holding.is_affordable(data.nbytes["dense"]) else {}


def _like(x: Any, density: float) -> Any:
    """Random data in the shape and the storage of `x`."""
    random = random_csr(*as_rows(x.shape), density, x.dtype)
    return random.reshape(x.shape) if scipy.sparse.issparse(x) else random.toarray().reshape(x.shape)


def _curve_calls(spec: OpSpec, x: Any, shape: Shape | None, own: float) -> Iterator[tuple[float, Arguments]]:
    highest = max(_MOST_PLOTTED_ENTRIES / math.prod(x.shape), 2 * own)
    lowest = [own / 10, own / 3] if 0 < own < 10 * DENSITIES[0] else []
    for density in sorted({density for density in (*lowest, *DENSITIES, min(highest, 1)) if density <= highest}):
        yield density, spec.samples.arguments(_like(x, density), shape, x.dtype)


def measure(spec: OpSpec, x: Any, data: holding.Data, wanted: set[str], options: argparse.Namespace) -> list[Sweep]:
    """For each direction, the paths on `x` as it is held, and the op on each storage."""
    shape, role = options.shape or x.shape, options.role if weights.is_product(spec) else "x"
    if options.role == "weight" and isinstance(spec.split, Whole):
        raise ValueError(f"{spec.name}: it takes the array only as x; leave out --role")
    if role == "weight":
        spec, switches = weights.around_weight(spec, x.shape, options.shape), {}
    else:
        _check_fit(spec, x, options.shape, bool(options.ops))
        switches = _without_dx(spec, data)
    forward = spec.samples.arguments(x, options.shape, x.dtype)
    if not options.ops:
        _check_bearable(spec, forward)
    sweeps = sweep(spec, shape, [(data.density, forward)], x.dtype, wanted, switches)

    by_storage = {storage: data.arguments(spec, storage, options.shape) for storage in data.held}
    needs_sparse = any(map(scipy.sparse.issparse, by_storage.get("dense", {}).values()))
    calls: dict[str, dict[str, Arguments]] = {result.op: {} for result in sweeps}
    for storage in by_storage.keys() - ({"dense"} if needs_sparse else set()):
        with suppress(MemoryError):  # the verdict says so
            for title, _, arguments in direction_calls(spec, by_storage[storage], x.dtype, wanted, switches):
                calls[title][storage] = arguments

    own_storage = "csr" if scipy.sparse.issparse(x) else "dense"
    for result in sweeps:
        op = spec.forward if result.op == spec.name else spec.backward
        assumed = holding.describe(forward, role)
        if op is spec.backward:
            assumed += ["a random dy", *[f"no gradient for the input ({switch}=False)" for switch in switches]]
        is_same_call = own_storage in calls[result.op] and (own_storage == "dense" or x.ndim == 2)
        known = {own_storage: result.points[0].seconds["auto"]} if is_same_call else {}
        result.holding = holding.measure(data, op, calls[result.op], known, ", ".join(assumed))
        result.holding.needs_sparse = needs_sparse

    if options.plot:
        curves = sweep(spec, shape, _curve_calls(spec, x, options.shape, data.density), x.dtype, wanted, switches)
        return [replace(result, curve=curve) for result, curve in zip(sweeps, curves, strict=True)]
    return sweeps
