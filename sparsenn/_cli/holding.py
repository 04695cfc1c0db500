"""Answers whether the user's array is better held dense or as CSR, whichever way the file holds it."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse

from .._ops.sampling import as_rows
from .._planning.calls import parameters_of
from .._planning.spec import Arguments, Op, OpSpec
from .._planning.splits import Channels, Windows
from .._runtime.memory import format_bytes, get_memory_limit
from .._storage.sparse import Shape
from .._tools.density import density
from .._tools.estimates import quote
from .._tools.timing import format_seconds, time_in_turns
from . import plain, sweep
from .console import counted, ratio

_LARGEST_COPY_BYTES = 1 << 30
_LONG_SECONDS = 0.2
_TIE = 1.1  # a smaller ratio is within the noise
LABELS = {"dense": "dense", "csr": "as CSR"}


def is_affordable(nbytes: float) -> bool:
    """Whether a dense copy is worth making, with room for the results and gradients of its size."""
    return nbytes <= min(_LARGEST_COPY_BYTES, get_memory_limit() / 8)


class Data:
    """The array, and a copy in the other storage if there is room. As CSR, it has the shape `matrix`."""

    def __init__(self, x: Any, matrix: tuple[int, int] | None = None) -> None:
        self.shape, self.density, itemsize = x.shape, density(x), x.dtype.itemsize
        rows, columns = self._matrix = matrix or as_rows(x.shape)
        cells = rows * columns
        entries = x.nnz if scipy.sparse.issparse(x) else round(self.density * cells)
        index_size = 4 if max(entries, columns) < 2**31 else 8
        self.nbytes = {"dense": cells * itemsize, "csr": entries * (itemsize + index_size) + (rows + 1) * index_size}

        self.held: dict[str, Any] = {}
        if scipy.sparse.issparse(x):
            self.held = {"dense": x.toarray()} if is_affordable(self.nbytes["dense"]) else {}
            self.held["csr"] = self._as_csr(x)
        else:
            self.held = {"dense": x} | ({"csr": self._as_csr(x)} if is_affordable(self.nbytes["csr"] / 2) else {})
        self.conversions: dict[str, float] = {}  # by the storage that they lead to
        if len(self.held) == 2:
            calls = {"dense": self.held["csr"].toarray, "csr": partial(self._as_csr, self.held["dense"])}
            self.conversions = time_in_turns(calls, sweep.budget(1))

    def _as_csr(self, x: Any) -> Any:
        return scipy.sparse.csr_array(x if x.ndim <= 2 else x.reshape(self._matrix))

    def arguments(self, spec: OpSpec, storage: str, shape: Shape | None) -> Arguments:
        x = self.held[storage]
        if storage == "csr" and len(self.shape) > 2 and isinstance(spec.split, Windows | Channels):
            if shape is None and len(self.shape) == len(spec.samples.shape):
                shape = self.shape
            x = x.reshape(self.shape) if shape is None else x.reshape(spec.samples.matrix_shape(shape)).tocsr()
        return spec.samples.arguments(x, shape, x.dtype)

    def __str__(self) -> str:
        lines = [f"the input is {self.shape}, and {100 * self.density:.3g}% nonzero"]
        for storage, label in LABELS.items():
            note = "" if storage in self.held else ", too large to try"
            if storage in self.conversions:
                note = f"; SciPy converts to it in {format_seconds(self.conversions[storage])}"
            lines.append(f"  held {label}, it takes {format_bytes(self.nbytes[storage])}{note}")
        if len(self.shape) > 2:
            other = "" if self._matrix[0] == self.shape[0] else ", or for an op over windows, a row per sample"
            lines.append(f"  as CSR it is {self._matrix}{other}")
        return "\n".join(lines) + "\n"

    def as_json(self) -> dict[str, Any]:
        conversions = {storage: self.conversions.get(storage) for storage in LABELS}
        return {"shape": self.shape, "density": self.density, "bytes": self.nbytes, "convert_seconds": conversions}


@dataclass
class Holding:
    """One op's seconds by storage, ours and the plain way's. A storage that wasn't timed is left out."""

    data: Data
    ours: dict[str, float]
    plain: dict[str, float]
    assumed: str
    needs_sparse: bool = False

    @property
    def speedup(self) -> float | None:
        """Of the faster storage. None unless both were timed, and differ by more than the noise."""
        if len(self.ours) < 2:
            return None
        fast, slow = sorted(self.ours.values())
        return slow / fast if slow / fast >= _TIE else None

    @property
    def better(self) -> str:
        """The faster storage, or else the only one that ran, or else the smaller."""
        if self.needs_sparse:
            return "csr"
        costs: Mapping[str, float] = self.ours if self.speedup or len(self.ours) == 1 else self.data.nbytes
        return min(costs, key=costs.__getitem__)

    @property
    def verdict(self) -> str:
        return f"Hold it {LABELS[self.better]}: {self._reason()}."

    def _reason(self) -> str:
        if self.needs_sparse:
            return "this op takes only sparse arrays"
        (other,) = LABELS.keys() - {self.better}
        size, other_size = self.data.nbytes[self.better], self.data.nbytes[other]
        if len(self.ours) < 2:
            sizes = f"{format_bytes(size)}, against {format_bytes(other_size)} {LABELS[other]}"
            return f"it takes {sizes}, which was too large to time"
        memory = f"{ratio(size / other_size)} more" if size > other_size else f"{ratio(other_size / size)} less"
        if self.speedup is None:
            return f"the speed is about the same, and it takes {memory} memory"
        calls = math.ceil(self.data.conversions[self.better] / (self.ours[other] - self.ours[self.better]))
        repaid = f"converting to that pays after {counted(calls, 'call')}"
        return f"that is {ratio(self.speedup)} faster in {memory} memory, and {repaid}"

    def __str__(self) -> str:
        lines = [f"{'held':>10}{'sparsenn':>11}{'NumPy or SciPy':>17}"]
        for storage, label in LABELS.items():
            ours = format_seconds(self.ours[storage]) if storage in self.ours else "-"
            theirs = format_seconds(self.plain[storage]) if storage in self.plain else "-"
            lines.append(f"{label:>10}{ours:>11}{theirs:>17}")
        if self.assumed:
            lines.append(f"  assumed: {self.assumed}")
        return "\n".join([*lines, f"  {self.verdict}"])

    def as_json(self) -> dict[str, Any]:
        held = {storage: {"sparsenn": self.ours.get(storage), "plain": self.plain.get(storage)} for storage in LABELS}
        return {"held": held, "assumed": self.assumed, "verdict": self.verdict}


def describe(arguments: Arguments, role: str) -> list[str]:
    """The arguments that the user didn't give."""
    parts = []
    for name, value in arguments.items():
        if value is None or name in (role, "seed"):
            continue
        parts.append(f"{name} of shape {value.shape}" if getattr(value, "ndim", 0) else f"{name}={value}")
    return parts


def plain_call(op: Op, arguments: Arguments) -> Callable[[], Any] | None:
    way = plain.WAYS.get(op.__name__)
    return partial(way, **arguments) if way and arguments.keys() <= parameters_of(way) else None


def _is_runnable(call: partial[Any]) -> bool:
    try:
        choice = quote(call.func, **call.keywords)
    except MemoryError:
        return False
    return choice.seconds < sweep.LONGEST_CALL_SECONDS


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
    ours = {storage: seconds[storage] for storage in LABELS if storage in seconds}
    return Holding(data, ours, {each: seconds[f"plain {each}"] for each in ours if f"plain {each}" in seconds}, assumed)
