"""`sparsenn bench`: the sparse path against the dense one."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse

from .._ops.sampling import generated, per_sample
from .._planning.spec import SPECS, Arguments, OpSpec
from .._runtime.memory import require_memory
from .._runtime.thread_count import get_num_threads
from .._storage.operands import DType
from .._tools.estimates import quote
from . import arguments, own_data, weights, workers
from .console import UsageError, counted, in_command_line_terms, progress
from .files import FORMATS
from .holding import LABELS, Data
from .summary import summarise
from .sweep import DENSITIES, Sweep, direction_calls, sweep

_MOST_OPS_AT_FULL_EFFORT = 4
_SURVEY_EFFORT = 0.03  # for more ops than that: about one turn for each path
_CSR_CAVEAT = (
    "The dense path's time includes making the CSR input dense, and storing a sparse result as CSR again.\n"
    "So a gain here is not over an array that is already dense; for that, pass --storage dense.\n"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meanings = "; ".join(f"{name}: {spec.samples.axes}" for name, spec in SPECS.items() if spec.samples.axes != "...")
    arguments.add_ops(parser)
    parser.add_argument("--shape", type=arguments.shape, help=f"such as 32,64,56,56 ({meanings})")
    parser.add_argument(
        "--densities", type=arguments.densities, nargs="+", metavar="LIST", help="such as 0.001,0.01,5%%"
    )
    parser.add_argument("--dtype", choices=arguments.DTYPES, help="default: float32, or the input's")
    parser.add_argument("--storage", choices=sorted(LABELS), help="how the input is held; default: csr, or the input's")
    parser.add_argument("--input", type=Path, metavar="FILE", help=f"time your own array; the formats are {FORMATS}")
    parser.add_argument("--key", metavar="NAME", help="which array to take, from a file of several")
    parser.add_argument(
        "--role",
        choices=["x", "weight"],
        default="x",
        help="what the array is to linear and the convolutions; default: x",
    )
    parser.add_argument("--verbose", action="store_true", help="print every point, even for several ops")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="also draw time against density (needs the plot extra)"
    )


def _drawer(path: Path) -> Callable[[list[Sweep], str, Path], None]:
    try:
        from . import plot
    except ImportError:
        raise UsageError("--plot needs Matplotlib; install sparsenn's plot extra, or matplotlib itself") from None
    if path.suffix[1:].lower() not in plot.formats():
        raise UsageError(f"--plot {path} must end in one of {', '.join(plot.formats())}")
    if not path.parent.is_dir():
        raise UsageError(f"--plot {path} is in a folder that doesn't exist")
    return plot.draw


def _check_shape(spec: OpSpec, options: argparse.Namespace) -> None:
    axes, shape = spec.samples.axes, options.shape
    if shape and axes != "..." and len(shape) != axes.count(",") + 1:
        raise ValueError(f"{spec.name}: --shape must be {axes}, got {','.join(map(str, shape))}")


def _random_calls(
    spec: OpSpec, dtype: DType, options: argparse.Namespace, step: int = 1
) -> Iterator[tuple[float, Arguments]]:
    shape, is_dense = options.shape or spec.samples.shape, options.storage == "dense"
    cells = math.prod(spec.samples.matrix_shape(shape))
    for density in sorted({value for values in options.densities or [DENSITIES] for value in values})[::step]:
        dense_bytes = cells * dtype.itemsize if is_dense else 0
        require_memory(f"{spec.name}: making the input", 40 * cells * density + dense_bytes)
        yield density, generated(spec, shape, density, dtype, is_dense)


def _compile_for(name: str, dtype: DType, wanted: set[str], options: argparse.Namespace) -> None:
    """Makes a few calls of an op's sweep once. Its errors are left for the sweep itself to report."""
    spec = SPECS[name]
    with suppress(ValueError, MemoryError):
        _check_shape(spec, options)
        for _, forward in _random_calls(spec, dtype, options, step=3):
            for _, op, given in direction_calls(spec, forward, dtype, wanted, {}):
                for path in ("dense", "sparse", "auto"):
                    choice, call = quote(op, **given, path=path), partial(op, **given, path=path)
                    if choice.seconds < 0.1:
                        call()


class _Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.selected = options, arguments.directions_by_op(options.ops)
        self.x = None if options.input is None else own_data.user_array(options)
        is_weight = options.role == "weight"
        if is_weight and not options.ops:
            self.selected = {name: wanted for name, wanted in self.selected.items() if weights.is_product(SPECS[name])}
        self.data = None if self.x is None else Data(self.x, per_sample(self.x.shape) if is_weight else None)
        self.dtype = np.dtype(options.dtype or "float32") if self.x is None else self.x.dtype
        own_storage = "csr" if self.x is None or scipy.sparse.issparse(self.x) else "dense"
        self.storage = options.storage or own_storage
        self._may_compile_ahead = self.x is None and len(self.selected) > 1 and workers.worker_count() > 1

    def _measure(self, spec: OpSpec) -> list[Sweep]:
        options, wanted = self.options, self.selected[spec.name]
        _check_shape(spec, options)
        if self.data is not None:
            return own_data.measure(spec, self.x, self.data, wanted, options)
        effort = 1.0 if len(self.selected) <= _MOST_OPS_AT_FULL_EFFORT else _SURVEY_EFFORT
        calls = _random_calls(spec, self.dtype, options)
        return sweep(spec, options.shape or spec.samples.shape, calls, self.dtype, wanted, {}, effort)

    def measure(self, name: str) -> list[Sweep]:
        """At the first kernel that isn't cached, all cores compile for this op and for those after it."""
        try:
            with workers.refusing_to_compile() if self._may_compile_ahead else nullcontext():
                return self._measure(SPECS[name])
        except workers.ColdCache:
            self._may_compile_ahead = False
        remaining = [*self.selected.items()][[*self.selected].index(name) :]
        workers.compile_ahead([partial(_compile_for, op, self.dtype, wanted, self.options) for op, wanted in remaining])
        return self._measure(SPECS[name])


def run(options: argparse.Namespace) -> None:
    if options.input is None and (options.key is not None or options.role != "x"):
        raise UsageError("--key and --role describe the file of --input, which is missing")
    draw, bench, threads = options.plot and _drawer(options.plot), _Bench(options), get_num_threads()
    title = f"{bench.dtype}, {bench.storage} input, {counted(threads, 'thread')}"
    heading = f"{title}; both paths are checked to agree\n"
    if bench.storage == "csr":
        heading += _CSR_CAVEAT
    if bench.data:
        heading += f"\n{bench.data}"
    is_streamed = options.verbose and not options.json
    by_op: dict[str, list[Sweep]] = {}
    for number, name in enumerate(bench.selected, 1):
        progress(f"[{number}/{len(bench.selected)}] {name}")
        try:
            sweeps = bench.measure(name)
        except (ValueError, MemoryError) as error:
            is_one_of_several = isinstance(error, MemoryError) and len(bench.selected) > 1
            if options.ops and not is_one_of_several:
                raise
            progress("")
            print(f"skipped {in_command_line_terms(error)}", file=sys.stderr)
            continue
        progress("")
        if is_streamed:
            print(*sweeps if by_op else [heading, *sweeps], sep="\n", flush=True)
        by_op[name] = sweeps
    results = [result for sweeps in by_op.values() for result in sweeps]
    if not results:
        raise UsageError("no op could run on this shape")
    if options.json:
        summary = {"dtype": bench.dtype.name, "storage": bench.storage, "threads": threads}
        summary |= {"input": bench.data.as_json()} if bench.data else {}
        print(json.dumps(summary | {"results": [result.as_json() for result in results]}, indent=1))
    elif not is_streamed:
        print(heading, *[summarise(by_op)] if len(by_op) > 1 else results, sep="\n")
    if draw:
        draw(results, title, options.plot)
