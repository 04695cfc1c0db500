"""What `sparsenn bench` prints for several ops: a row for each, and a conclusion."""

import math
import statistics
import textwrap
from collections.abc import Callable, Mapping

from .console import percent, ratio
from .holding import LABELS
from .sweep import Point, Sweep

_NOISE = 1.25  # the ops are timed briefly, so a smaller ratio proves nothing
_WIDTH = 100


def _best(sweep: Sweep) -> Point:
    return max(sweep.points, key=lambda point: point.advantage if point.has_two_paths else 0)


def _gains(sweep: Sweep) -> bool:
    return _best(sweep).has_two_paths and _best(sweep).advantage > _NOISE


def _crossover(sweep: Sweep) -> str:
    if not _best(sweep).has_two_paths:
        return "one path"
    if not _gains(sweep):
        return "none"
    if sweep.crossover is not None:
        return percent(sweep.crossover)
    return "always wins" if sweep.points[-1].advantage > 1 else "unclear"


def _gain(sweep: Sweep) -> str:
    best = _best(sweep)
    if not _gains(sweep):
        return "-"
    if best.advantage == math.inf:
        return "memory"
    return f"~{ratio(best.advantage)}" if best.estimated else ratio(best.advantage)


def _auto(sweep: Sweep) -> str:
    worst = max(point.regret for point in sweep.points)
    return f"{ratio(worst)} slow" if worst > _NOISE else "good"


def _storage(sweep: Sweep) -> str:
    label, speedup = LABELS[sweep.holding.better], sweep.holding.speedup
    return label if speedup is None else f"{label}, {ratio(speedup)}"


def _table(by_op: dict[str, list[Sweep]], columns: Mapping[str, Callable[[Sweep], str]]) -> str:
    directions = {"forward": "", "backward": "_backward"}  # and the suffixes of their sweeps' names
    rows = [["op", *columns, *columns]]
    for name, sweeps in by_op.items():
        found = {sweep.op.removeprefix(name): sweep for sweep in sweeps}
        cells = [cell(found[key]) if key in found else "" for key in directions.values() for cell in columns.values()]
        rows.append([name, *cells])
    first, *widths = (max(map(len, column)) + 2 for column in zip(*rows, strict=True))
    forward_width = sum(widths[: len(columns)])
    lines = [f"{'':{first}}{'forward':{forward_width}}backward"]
    lines += ["".join(map(str.ljust, row, (first, *widths))).rstrip() for row in rows]
    return "\n".join(lines)


def _of_densities(sweeps: list[Sweep]) -> str:
    winners = [sweep for sweep in sweeps if _gains(sweep)]
    if not winners:
        return "The sparse path wins nowhere at these densities."
    text = f"The sparse path wins in {len(winners)} of these {len(sweeps)} calls"
    if crossovers := [sweep.crossover for sweep in winners if sweep.crossover is not None]:
        text += f", typically below {percent(statistics.median(crossovers))} nonzeros"
    return f"{text}."


def _of_storages(sweeps: list[Sweep]) -> str:
    counts = {label: [sweep.holding.better for sweep in sweeps].count(storage) for storage, label in LABELS.items()}
    usual = max(counts, key=counts.__getitem__)
    return f"Hold it {usual} for {counts[usual]} of these {len(sweeps)} calls."


def _of_auto(sweeps: list[Sweep]) -> str:
    points = [(point, sweep.op) for sweep in sweeps for point in sweep.points]
    misses = [(point, op) for point, op in points if point.regret > _NOISE]
    if not misses:
        return "auto chose well everywhere."
    worst, op = max(misses, key=lambda miss: miss[0].regret)
    return (
        f"auto chose well at {len(points) - len(misses)} of {len(points)} points, and worst in {op} at "
        f"{percent(worst.density)}. If naming that op confirms it, run `sparsenn calibrate`."
    )


def summarise(by_op: dict[str, list[Sweep]]) -> str:
    sweeps = [sweep for each in by_op.values() for sweep in each]
    if sweeps[0].holding:
        columns, finding = {"hold it": _storage, "sparse path": _gain, "auto": _auto}, _of_storages(sweeps)
        rest = "--verbose prints the times, and the sizes that were assumed."
    else:
        columns, finding = {"crossover": _crossover, "best gain": _gain, "auto": _auto}, _of_densities(sweeps)
        rest = "--verbose prints every point."
    conclusion = [textwrap.fill(text, _WIDTH) for text in (finding, _of_auto(sweeps), rest)]
    return "\n".join([_table(by_op, columns), "", *conclusion])
