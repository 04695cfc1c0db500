"""Answers whether the user's array is better held dense or as CSR, whichever way the file holds it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from .._ops.sampling import as_rows
from .._planning.calls import parameters_of
from .._planning.spec import Arguments, Op, OpSpec
from .._planning.splits import Windows
from .._runtime.memory import format_bytes, get_memory_limit
from .._storage.sparse import Shape
from .._tools.density import density
from .._tools.estimates import planned
from .._tools.timing import format_seconds, time_in_turns
from . import plain, sweep

_LARGEST_COPY_BYTES = 1 << 30
_LONG_SECONDS = 0.2
_TIE = 1.1  # a smaller ratio is within the noise
_LABELS = {"dense": "dense", "csr": "as CSR"}


def is_affordable(nbytes: float) -> bool:
    """Whether a dense copy is worth making, with room for the results and gradients of its size."""
    return nbytes <= min(_LARGEST_COPY_BYTES, get_memory_limit() / 8)


class Data:
    """The array, and a copy in the other storage if there is room. As CSR, its last axis is the columns."""

    def __init__(self, x: Any) -> None:
        self.shape, self.density, itemsize = x.shape, density(x), x.dtype.itemsize
        cells, rows = math.prod(x.shape), as_rows(x.shape)[0]
        entries = x.nnz if scipy.sparse.issparse(x) else round(self.density * cells)
        index_size = 4 if max(entries, x.shape[-1]) < 2**31 else 8
        self.nbytes = {"dense": cells * itemsize, "csr": entries * (itemsize + index_size) + (rows + 1) * index_size}

        self.held: dict[str, Any] = {}
        if scipy.sparse.issparse(x):
            self.held = {"dense": x.toarray()} if is_affordable(self.nbytes["dense"]) else {}
            self.held["csr"] = _as_csr(x)
        else:
            self.held = {"dense": x} | ({"csr": _as_csr(x)} if is_affordable(self.nbytes["csr"] / 2) else {})
        self.conversions: dict[str, float] = {}  # by the storage that they lead to
        if len(self.held) == 2:
            calls = {"dense": self.held["csr"].toarray, "csr": partial(_as_csr, self.held["dense"])}
            self.conversions = time_in_turns(calls, sweep.budget(1))

    def arguments(self, spec: OpSpec, storage: str, shape: Shape | None) -> Arguments:
        x = self.held[storage]
        if storage == "csr" and len(self.shape) > 2 and isinstance(spec.split, Windows):  # it needs the tensor's shape
            if shape is None and len(self.shape) == len(spec.samples.shape):
                shape = self.shape
            x = x.reshape(self.shape) if shape is None else x.reshape(spec.samples.matrix_shape(shape)).tocsr()
        return spec.samples.arguments(x, shape, x.dtype)

    def __str__(self) -> str:
        lines = [f"the input is {self.shape}, and {100 * self.density:.3g}% nonzero"]
        for storage, label in _LABELS.items():
            note = "" if storage in self.held else ", too large to try"
            if storage in self.conversions:
                note = f"; SciPy converts to it in {format_seconds(self.conversions[storage])}"
            lines.append(f"  held {label}, it takes {format_bytes(self.nbytes[storage])}{note}")
        if len(self.shape) > 2:
            lines.append(f"  as CSR it is {as_rows(self.shape)}, or for an op over windows, a row per sample")
        return "\n".join(lines) + "\n"

    def as_json(self) -> dict[str, Any]:
        conversions = {storage: self.conversions.get(storage) for storage in _LABELS}
        return {"shape": self.shape, "density": self.density, "bytes": self.nbytes, "convert_seconds": conversions}


def _as_csr(x: Any) -> Any:
    return scipy.sparse.csr_array(x if x.ndim <= 2 else x.reshape(as_rows(x.shape)))


def _ratio(value: float) -> str:
    return f"{value:.2g}×" if value < 9.95 else f"{value:,.0f}×"


@dataclass
class Holding:
    """One op's seconds by storage, ours and the plain way's. A storage that wasn't timed is left out."""

    data: Data
    ours: dict[str, float]
    plain: dict[str, float]
    assumed: str
    needs_sparse: bool = False

    @property
    def verdict(self) -> str:
        nbytes = self.data.nbytes
        if self.needs_sparse:
            return "Hold it as CSR: this op takes only sparse arrays."
        if len(self.ours) < 2:
            (kept,) = self.ours or ["csr" if nbytes["csr"] < nbytes["dense"] else "dense"]
            (other,) = _LABELS.keys() - {kept}
            sizes = f"it takes {format_bytes(nbytes[kept])}, against {format_bytes(nbytes[other])} {_LABELS[other]}"
            return f"Hold it {_LABELS[kept]}: {sizes}, which was too large to time."
        fast, slow = sorted(self.ours, key=self.ours.__getitem__)
        speedup = self.ours[slow] / self.ours[fast]
        if speedup < _TIE:
            small, large = sorted(nbytes, key=nbytes.__getitem__)
            saving = _ratio(nbytes[large] / nbytes[small])
            return f"Hold it {_LABELS[small]}: the speed is about the same, and it takes {saving} less memory."
        growth = nbytes[fast] / nbytes[slow]
        memory = f"{_ratio(max(growth, 1 / growth))} {'more' if growth > 1 else 'less'} memory"
        calls = math.ceil(self.data.conversions[fast] / (self.ours[slow] - self.ours[fast]))
        repaid = f"converting to that pays after {calls:,} call{'s' * (calls > 1)}"
        return f"Hold it {_LABELS[fast]}: that is {_ratio(speedup)} faster in {memory}, and {repaid}."

    def __str__(self) -> str:
        lines = [f"{'held':>10}{'sparsenn':>11}{'NumPy or SciPy':>17}"]
        for storage, label in _LABELS.items():
            ours = format_seconds(self.ours[storage]) if storage in self.ours else "-"
            theirs = format_seconds(self.plain[storage]) if storage in self.plain else "-"
            lines.append(f"{label:>10}{ours:>11}{theirs:>17}")
        return "\n".join([*lines, *[f"  assumed: {self.assumed}"] * bool(self.assumed), f"  {self.verdict}"])

    def as_json(self) -> dict[str, Any]:
        held = {storage: {"sparsenn": self.ours.get(storage), "plain": self.plain.get(storage)} for storage in _LABELS}
        return {"held": held, "assumed": self.assumed, "verdict": self.verdict}


def describe(arguments: Arguments) -> list[str]:
    """The arguments that the user didn't give."""
    parts = []
    for name, value in arguments.items():
        if value is None or name in ("x", "seed"):
            continue
        parts.append(f"{name} of shape {value.shape}" if getattr(value, "ndim", 0) else f"{name}={value}")
    return parts


def plain_call(op: Op, arguments: Arguments) -> Callable[[], Any] | None:
    way = plain.WAYS.get(op.__name__)
    return partial(way, **arguments) if way and arguments.keys() <= parameters_of(way) else None


def _is_runnable(call: Callable[[], Any]) -> bool:
    try:
        choice = planned(call)
    except MemoryError:
        return False
    return choice is None or choice.seconds < sweep.LONGEST_CALL_SECONDS


def measure(data: Data, op: Op, by_storage: dict[str, Arguments], known: dict[str, float], assumed: str) -> Holding:
    """Times the op's own choice of path on each storage, in turns with the plain way.

    A long call is steady enough to run only once, so it may take the time that is `known` for its storage.
    """
    calls: dict[str, Callable[[], Any]] = {}
    seconds = {storage: value for storage, value in known.items() if value > _LONG_SECONDS}
    with np.errstate(all="ignore"):
        for storage, arguments in by_storage.items():
            if storage not in seconds:
                if not _is_runnable(call := partial(op, **arguments)):
                    continue
                call()
                calls[storage] = call
            theirs, start = plain_call(op, arguments), time.perf_counter()
            if theirs is None or theirs() is NotImplemented:
                continue
            if (elapsed := time.perf_counter() - start) > _LONG_SECONDS:
                seconds[f"plain {storage}"] = elapsed
            else:
                calls[f"plain {storage}"] = theirs
        seconds |= time_in_turns(calls, sweep.budget(2))
    ours = {storage: seconds[storage] for storage in _LABELS if storage in seconds}
    return Holding(data, ours, {each: seconds[f"plain {each}"] for each in ours if f"plain {each}" in seconds}, assumed)
