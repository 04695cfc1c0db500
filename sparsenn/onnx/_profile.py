"""Times a model and its steps, with and without skipping zeros, for `sparsenn profile`."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._model.report import Timed
from .._model.types import FLOAT32, Array
from .._model.weights import Weight
from .._model.workspace import Workspace
from .._ops.frozen.int16 import multiplies_faster
from .._ops.frozen.weights import Precision
from .._planning.trace import Decision, listening
from .._tools.timing import time_in_turns
from ._folding import fold_constants
from ._loading import load
from ._nodes import Body
from ._reading import read_model
from ._session import InferenceSession
from ._signature import Declared

BUDGET_SECONDS = 1.5  # for the whole calls, and again for the steps
_FEWEST_ROUNDS = 3
_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
_NEGLIGIBLE = 1e-12  # a weight that changes no sum, but isn't skipped

Feed = Mapping[str, Any]
StartPeer = Callable[[Path, Feed], Callable[[], Any]]  # returns a warm call of ONNX Runtime


class StepProfile(NamedTuple):
    """A step that runs more than once, in a loop, has the sum of its times."""

    node: str
    operators: list[str]
    input_density: float | None
    weight_density: float | None
    path: str
    precision: str  # of a linear layer, with any reason, if int16 was asked for
    seconds: float
    seconds_without_skipping: float | None


class ModelProfile(NamedTuple):
    # Of a whole call: "sparsenn", "without_skipping", and perhaps "float32" and "onnxruntime".
    seconds: dict[str, float]
    steps: list[StepProfile]
    notes: list[str]
    shapes: dict[str, tuple[int, ...]]  # of the inputs
    errors: dict[str, float]  # with int16, each float output's relative error against float32


def _made_up(declared: Declared, length: int) -> Array:
    """Return one sample. A mask keeps everything, and other integers are 0 or 1, which any table has."""
    if declared.dtype is None or declared.shape is None or declared.dtype.kind == "O":
        raise ValueError(f"the input {declared.name!r} has no shape or no numbers to make up; pass INPUTS.npz")
    is_image = len(declared.shape) == 4
    guesses = [1, 3 if is_image else length, *[length] * len(declared.shape)]
    shape = [size if isinstance(size, int) else guess for size, guess in zip(declared.shape, guesses, strict=False)]
    rng = np.random.default_rng(0)
    if "mask" in declared.name.lower():
        return np.ones(shape, declared.dtype)
    values = rng.integers(2, size=shape) if declared.dtype.kind in "biu" else rng.standard_normal(shape)
    return np.asarray(values, declared.dtype)


def _made_up_feed(session: InferenceSession) -> Feed:
    inputs = session._inputs.values()
    has_images = any(len(each.shape or ()) == 4 for each in inputs)
    for length in (224 if has_images else 128, 32, 8, 1):
        feed = {each.name: _made_up(each, length) for each in inputs}
        try:
            session.run(None, feed)
        except ValueError as error:
            failure = error
        else:
            return feed
    raise ValueError(f"the model takes none of the inputs that were made up ({failure}); pass INPUTS.npz")


def _without_pruning(body: Body) -> Body:
    """Return the body with negligible numbers for its pruned weights' zeros, so that they are multiplied in full."""
    constants = dict(body.constants)
    nodes = []
    for node in body.nodes:
        weight = constants.get(node.inputs[1]) if node.operator in _PRODUCTS else None
        if weight is not None and weight.dtype == FLOAT32 and weight.is_pruned:
            constants[node.inputs[1]] = Weight(np.where(weight.values() == 0, _NEGLIGIBLE, weight.values()))
        bodies = {name: _without_pruning(inner) for name, inner in node.bodies.items()}
        nodes.append(replace(node, attributes=node.attributes | bodies))
    return replace(body, nodes=tuple(nodes), constants=constants)


def _without_skipping(path: Path, session: InferenceSession, feed: Feed) -> Callable[[], Any]:
    file = read_model(path)
    inputs = [each for each in (*file.inputs, *file.overridable) if each.name in feed or each in file.inputs]
    body = file.body if len(inputs) > len(file.inputs) else fold_constants(file.body, {})
    runner = load(_without_pruning(body), inputs, session._settings._replace(workspace=Workspace(), skips_zeros=False))
    return lambda: runner.run({each.name: each.checked(feed.get(each.name)) for each in inputs})


class _StepTimes:
    """Collects one call's steps over several rounds."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self.steps: dict[Any, tuple[Decision, Timed]] = {}  # by what they stand for
        self.notes: dict[str, None] = {}
        self._rounds: list[dict[Any, float]] = []

    def _listen(self, decision: Decision, timed: Any) -> None:
        if not isinstance(timed, Timed):
            self.notes[f"{decision.op}: {decision.reason}"] = None
            return
        key = (*timed.layers, *timed.fused)
        self.steps.setdefault(key, (decision, timed))
        self._rounds[-1][key] += timed.seconds

    def take_round(self) -> None:
        self._rounds.append(defaultdict(float))
        with listening(self._listen):
            self._call()

    def seconds(self, key: Any) -> float:
        return statistics.median([times[key] for times in self._rounds])


def _step_profiles(skipping: _StepTimes, plain: _StepTimes) -> Iterator[StepProfile]:
    for key, (decision, timed) in skipping.steps.items():
        yield StepProfile(
            node=next(iter(timed.layers), ""),
            operators=timed.fused,
            input_density=decision.density,
            weight_density=timed.weight_density,
            path=decision.path,
            precision=timed.precision,
            seconds=skipping.seconds(key),
            seconds_without_skipping=plain.seconds(key) if key in plain.steps else None,
        )


def _relative_errors(session: InferenceSession, found: list[Any], exact: list[Any]) -> dict[str, float]:
    """Return each float output's relative L2 error, over the values that are finite in float32."""
    errors = {}
    for output, ours, expected in zip(session.get_outputs(), found, exact, strict=True):
        if isinstance(expected, np.ndarray) and expected.dtype.kind == "f" and ours.shape == expected.shape:
            is_finite = np.isfinite(expected)
            expected = expected[is_finite].astype(np.float64)
            error = float(np.linalg.norm(ours[is_finite] - expected))
            errors[output.name] = error / (float(np.linalg.norm(expected)) or 1.0)
    return errors


def profile_model(
    path: Path, feed: Feed | None, *, skip_padding: bool, precision: Precision, start_peer: StartPeer | None
) -> ModelProfile:
    """Time a model on a feed, or without one, on inputs that are made up."""
    session = InferenceSession(path, skip_padding=skip_padding, precision=precision)
    notes = []
    if feed is None:
        feed = _made_up_feed(session)
        notes.append("The inputs are made up, so their densities mean little; pass real ones as INPUTS.npz")
    calls: dict[str, Callable[[], Any]] = {"sparsenn": partial(session.run, None, feed)}
    calls["sparsenn"]()
    calls["without_skipping"] = _without_skipping(path, session, feed)
    calls["without_skipping"]()
    errors = {}
    if precision == "int16":
        calls["float32"] = partial(InferenceSession(path, skip_padding=skip_padding).run, None, feed)
        errors = _relative_errors(session, calls["sparsenn"](), calls["float32"]())
        if not multiplies_faster():
            notes.append("This CPU multiplies int16s no faster than floats, so only products of a few rows can gain")
    if start_peer is not None:
        try:
            calls["onnxruntime"] = start_peer(path, feed)
        except Exception as error:  # its errors have no class in common
            notes.append(f"ONNX Runtime can't run this model: {' '.join(str(error).split())}")
    seconds = time_in_turns(calls, BUDGET_SECONDS)

    sides = [_StepTimes(calls["sparsenn"]), _StepTimes(calls["without_skipping"])]
    deadline = time.perf_counter() + BUDGET_SECONDS
    rounds = 0
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < deadline:
        for side in sides:
            side.take_round()
        rounds += 1
    shapes = {name: np.shape(value) for name, value in feed.items()}
    return ModelProfile(seconds, list(_step_profiles(*sides)), [*notes, *sides[0].notes], shapes, errors)
