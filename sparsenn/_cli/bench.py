"""`sparsenn bench`: the sparse path against the dense one."""

import argparse
import json
import math
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from .._ops.sampling import generated
from .._planning.spec import SPECS, Arguments
from .._runtime.memory import require_memory
from .._runtime.thread_count import get_num_threads
from .._storage.operands import compute_type, float_type
from .._storage.sparse import Shape
from .._tools.density import density
from .._tools.timing import format_seconds
from .console import UsageError, progress
from .files import load_array
from .sweep import Sweep, sweep

_DENSITIES = (0.0001, 0.001, 0.01, 0.05, 0.2, 0.5, 1.0)


def _words(text: str) -> list[str]:
    return text.translate(str.maketrans("()[],x×", "       ")).split()


def _shape(text: str) -> Shape:
    if not _words(text) or not all(word.isdecimal() and int(word) > 0 for word in _words(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of positive integers, such as 32,64,56,56")
    return tuple(map(int, _words(text)))


def _densities(text: str) -> list[float]:
    try:
        values = [float(word[:-1]) / 100 if word.endswith("%") else float(word) for word in _words(text)]
    except ValueError:
        values = []
    if not values or not all(0 <= value <= 1 for value in values):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of densities from 0 to 1, such as 0.01,5%")
    return values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meanings = "; ".join(f"{name}: {spec.samples.axes}" for name, spec in SPECS.items() if spec.samples.axes != "...")
    parser.add_argument(
        "ops",
        nargs="*",
        metavar="OP",
        help=f"any of {', '.join(SPECS)} (or attention), or one with _backward; default: all",
    )
    parser.add_argument("--shape", type=_shape, help=f"such as 32,64,56,56 ({meanings})")
    parser.add_argument("--densities", type=_densities, nargs="+", metavar="LIST", help="such as 0.001,0.01,5%%")
    parser.add_argument("--dtype", choices=["float32", "float64"], help="default: float32, or the input's")
    parser.add_argument(
        "--storage", choices=["csr", "dense"], help="how the input is held; default: csr, or the input's"
    )
    parser.add_argument("--input", type=Path, metavar="FILE", help="time your own .npy or SciPy .npz array")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="also draw time against density (needs the plot extra)"
    )


def _selection(names: list[str]) -> dict[str, set[str]]:
    """Each forward op's name, and the directions wanted of it."""
    selected: dict[str, set[str]] = {}
    for given in [word for name in names for word in name.split(",") if word] or SPECS:
        name = given.removesuffix("_backward")
        name = "scaled_dot_product_attention" if name == "attention" else name
        if name not in SPECS:
            raise UsageError(f"there is no op {given!r}; choose from {', '.join(SPECS)}")
        selected.setdefault(name, set()).update(
            {"backward"} if given.endswith("_backward") else {"forward", "backward"}
        )
    return selected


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


def _user_array(options: argparse.Namespace) -> Any:
    if options.densities:
        raise UsageError("--input has its own density, so it can't go with --densities")
    x = load_array(options.input)
    x = x.astype(options.dtype or compute_type(float_type(x)), copy=False)
    if options.storage == "dense" and scipy.sparse.issparse(x):
        require_memory(f"--storage dense for shape {x.shape}", math.prod(x.shape) * x.dtype.itemsize)
        return x.toarray()
    if options.storage == "csr" and not scipy.sparse.issparse(x):
        return scipy.sparse.csr_array(x) if x.ndim <= 2 else scipy.sparse.coo_array(x)
    return x


def _calls(name: str, x: Any, dtype: Any, options: argparse.Namespace) -> Iterator[tuple[float, Arguments]]:
    workload, shape = SPECS[name].samples, options.shape
    if shape and workload.axes != "..." and len(shape) != workload.axes.count(",") + 1:
        raise ValueError(f"{name}: --shape must be {workload.axes}, got {','.join(map(str, shape))}")
    if x is not None:
        if shape and math.prod(workload.matrix_shape(shape)) != math.prod(x.shape):
            raise ValueError(f"{name}: --shape {','.join(map(str, shape))} doesn't fit the input's shape {x.shape}")
        if name == "scaled_dot_product_attention" and not options.ops and x.shape != x.shape[:1] * 2:
            raise ValueError(f"{name}: it would take the input as its mask, but {x.shape} isn't square")
        if name == "max_pool3d" and x.ndim == 2 and not shape:
            raise ValueError(f"{name}: the input of shape {x.shape} is flattened, so pass --shape {workload.axes}")
        yield density(x), workload.arguments(x, shape, dtype)
        return
    cells = math.prod(workload.matrix_shape(shape or workload.shape))
    for value in sorted({value for values in options.densities or [_DENSITIES] for value in values}):
        require_memory(
            f"{name}: making the input", cells * (40 * value + dtype.itemsize * (options.storage == "dense"))
        )
        progress(f"{name} at {100 * value:g}%", transient=True)
        yield value, generated(SPECS[name], shape or workload.shape, value, dtype, options.storage == "dense")


def _table(result: Sweep) -> str:
    lines = [f"{result.op} {result.shape}", f"{'density':>10}{'dense':>11}{'sparse':>11}{'auto':>11}  auto chose"]
    for point in result.points:
        times = "".join(
            f"{format_seconds(seconds) if seconds < math.inf else 'no memory':>11}"
            for seconds in point.seconds.values()
        )
        lines.append(f"{100 * point.density:>9.4g}%{times}  {point.chosen}")
    if len(result.points) > 1:
        lines.append(f"  {result.verdict}")
    if result.op == "linear_backward":
        lines.append("  auto picks a path for each of the two products, so it can beat both; sparse means either is")
    return "\n".join(lines) + "\n"


def run(options: argparse.Namespace) -> None:
    selected, draw = _selection(options.ops), options.plot and _drawer(options.plot)
    x = None if options.input is None else _user_array(options)
    dtype = np.dtype(options.dtype or "float32") if x is None else x.dtype
    storage = (options.storage or "csr") if x is None else "csr" if scipy.sparse.issparse(x) else "dense"
    title = f"{dtype}, {storage} input, {get_num_threads()} thread{'s' * (get_num_threads() > 1)}"
    results: list[Sweep] = []
    for number, (name, directions) in enumerate(selected.items(), 1):
        progress(f"[{number}/{len(selected)}] {name}")
        shape = options.shape or (SPECS[name].samples.shape if x is None else x.shape)
        try:
            sweeps = sweep(name, shape, _calls(name, x, dtype, options), dtype, directions)
        except (ValueError, MemoryError) as error:
            if options.ops:
                raise
            progress("")
            print(f"skipped {error}", file=sys.stderr)  # nobody asked for this op by name
            continue
        progress("")
        if not options.json:
            print(
                *[f"{title}; both paths are checked to agree\n"] * (not results),
                *map(_table, sweeps),
                sep="\n",
                flush=True,
            )
        results += sweeps
    if not results:
        raise UsageError("no op could run on this shape")
    if options.json:
        summary = {"dtype": dtype.name, "storage": storage, "threads": get_num_threads()}
        print(json.dumps(summary | {"results": [result.as_json() for result in results]}, indent=1))
    if draw:
        draw(results, title, options.plot)
