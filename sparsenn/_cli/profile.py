"""`sparsenn profile`: where an ONNX model's time goes, and what skipping zeros gains it."""

import argparse
import json
import os
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from .._ops.frozen.weights import Precision
from .._runtime.thread_count import get_num_threads
from .._tools.timing import format_seconds
from .console import UsageError, counted, percent, progress, ratio

if TYPE_CHECKING:
    from ..onnx._profile import ModelProfile, StepProfile

_HEADINGS = ("node", "step", "input", "weight", "path", "time", "without skipping")
_LEFT_ALIGNED = ("node", "step", "path")
_LONGEST_NAME = 48
_SMALLEST_DIFFERENCE = 1.05  # of two times, that isn't noise
_MOST_NAMED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.onnx")
    parser.add_argument("inputs", type=Path, nargs="?", metavar="INPUTS.npz", help="by name; default: made-up ones")
    parser.add_argument("--skip-padding", action="store_true", help="don't compute the tokens that masks exclude")
    parser.add_argument("--precision", choices=get_args(Precision), default="float32", help="default: float32")
    parser.add_argument("--json", action="store_true", help="print JSON, with times in seconds")


def _read_inputs(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return dict(archive)
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise UsageError(f"{path} isn't a file of arrays by name ({error}); save it with numpy.savez") from None


def _in_onnx_runtime(path: Path, feed: Mapping[str, Any]) -> Callable[[], Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_num_threads()
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its idle threads would slow our turns
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    session.run(None, feed)
    return partial(session.run, None, feed)


def _comparison(ours: float, theirs: float) -> str:
    if max(ours, theirs) < _SMALLEST_DIFFERENCE * min(ours, theirs):
        return "about as fast as"
    return f"{theirs / ours:.2f}× the speed of"


def _precision_verdict(profile: "ModelProfile") -> str:
    if "float32" not in profile.seconds:
        return ""
    exact = profile.seconds["float32"]
    errors = [f"{100 * error:.2g}% in {name}" for name, error in profile.errors.items()]
    return (
        f" With int16 it is {_comparison(profile.seconds['sparsenn'], exact)} float32 ({format_seconds(exact)}), "
        f"and its relative error is {', '.join(errors) or 'unknown, as no output is an array of floats'}."
    )


def _verdict(profile: "ModelProfile") -> list[str]:
    ours = profile.seconds["sparsenn"]
    plain = profile.seconds["without_skipping"]
    call = f"a call takes {format_seconds(ours)} on {counted(get_num_threads(), 'thread')}"
    if "onnxruntime" in profile.seconds:
        theirs = profile.seconds["onnxruntime"]
        call += f", {_comparison(ours, theirs)} ONNX Runtime ({format_seconds(theirs)})"
    if plain > _SMALLEST_DIFFERENCE * ours and any(step.path == "sparse" for step in profile.steps):
        zeros = f"Skipping zeros gains {ratio(plain / ours)}"
    else:
        zeros = "Skipping zeros gains nothing beyond the noise"

    by_kind: dict[str, float] = defaultdict(float)
    for step in profile.steps:
        by_kind[step.operators[0] + (" in onnx.reference" if step.path == "reference" else "")] += step.seconds
    largest = sorted(by_kind, key=by_kind.__getitem__, reverse=True)[:_MOST_NAMED]
    shares = [f"{kind} {percent(by_kind[kind] / sum(by_kind.values()))}" for kind in largest]
    return [
        f"Verdict: {call}. {zeros}: without it, {format_seconds(plain)}.{_precision_verdict(profile)}",
        f"Where the time goes: {', '.join(shares) or 'to no step'}.",
        f"Inputs: {', '.join(f'{name} {shape}' for name, shape in profile.shapes.items()) or 'none'}.",
        *[f"{note}." for note in profile.notes],
    ]


def _cells(step: "StepProfile") -> list[str]:
    name = step.node if len(step.node) <= _LONGEST_NAME else "..." + step.node[3 - _LONGEST_NAME :]
    densities = ["" if share is None else percent(share) for share in (step.input_density, step.weight_density)]
    times = ["" if each is None else format_seconds(each) for each in (step.seconds, step.seconds_without_skipping)]
    path = f"{step.path}, in {step.precision}" if step.precision else step.path
    return [name, " + ".join(step.operators), *densities, path, *times]


def _table(profile: "ModelProfile") -> list[str]:
    lines = [_HEADINGS, *map(_cells, profile.steps)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    formats = [f"{'<' if name in _LEFT_ALIGNED else '>'}{width}" for name, width in zip(_HEADINGS, widths, strict=True)]
    return ["  ".join(map(format, line, formats)).rstrip() for line in lines]


def run(options: argparse.Namespace) -> None:
    if not find_spec("onnx"):
        raise UsageError("profile needs the onnx package: pip install 'sparsenn[onnx]'")
    from ..onnx._profile import profile_model

    feed = None if options.inputs is None else _read_inputs(options.inputs)
    progress(f"timing {options.model.name}", transient=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*onnx.reference")  # the report says so
        profile = profile_model(
            options.model,
            feed,
            skip_padding=options.skip_padding,
            precision=options.precision,
            start_peer=_in_onnx_runtime if find_spec("onnxruntime") else None,
        )
    progress("")
    if options.json:
        steps = [step._asdict() for step in profile.steps]
        summary = {"verdict": _verdict(profile)[0], "threads": get_num_threads()}
        print(json.dumps(summary | profile._asdict() | {"steps": steps}, indent=2))
    else:
        print(*_verdict(profile), "", *_table(profile), sep="\n")
