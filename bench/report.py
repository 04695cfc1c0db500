"""Turns results into the tables and plots of the README and the docs."""

import re
import statistics
import subprocess
import sys
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from sparsenn._cli.info import cpu_name
from sparsenn._runtime.machine import usable_cpus
from sparsenn_kernels.lang.target import vector_bytes

ROOT = Path(__file__).parent.parent
DISPATCH_TARGET = 1.15


class Race(NamedTuple):
    row: object
    ours: float
    peer: str
    theirs: float
    limit: float | None

    @property
    def ratio(self):
        return self.theirs / self.ours

    @property
    def verdict(self):
        text = f"{self.ratio:.2f}×" if self.ratio < 10 else f"{self.ratio:.0f}×"
        return f"{text} (loss)" if round(self.ratio, 2) < 1 else text


def milliseconds(seconds):
    return "" if seconds is None else f"{1e3 * seconds:.3g}" if seconds < 0.9995 else f"{1e3 * seconds:,.0f}"


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, cells)) + " |" for cells in (header, ["---"] * len(header), *rows))


class Results:
    def __init__(self):
        self._races, self._notes = defaultdict(list), defaultdict(list)
        self._dispatch, self._first_calls, self._scaling = [], [], {}

    def add_race(self, name, row, seconds, note):
        peer = min(seconds.keys() - {"ours", "limit"}, key=seconds.get)
        self._races[name].append(Race(row, seconds["ours"], peer, seconds[peer], seconds.get("limit")))
        self._notes[name] += [note] * bool(note)

    def add_dispatch(self, op, storage, slowdowns):
        ratios, (worst, where) = [ratio for ratio, _ in slowdowns], max(slowdowns)
        within = sum(ratio <= DISPATCH_TARGET for ratio in ratios)
        self._dispatch.append(
            (op, storage, within, len(ratios), f"{statistics.median(ratios):.2f}×", f"{worst:.2f}× ({where})")
        )

    def add_first_call(self, name, cold, cached):
        self._first_calls.append((name, f"{cold:.1f}", f"{cached:.2f}"))

    def add_scaling(self, seconds):
        self._scaling = seconds

    def sections(self):
        sections = {}
        for name, races in self._races.items():
            rows = [
                (
                    race.row.name,
                    *(milliseconds(race.ours), race.peer, milliseconds(race.theirs), milliseconds(race.limit)),
                    race.verdict,
                    f"{race.row.floor:g}×" + ("" if round(race.ratio, 2) >= race.row.floor else " **missed**"),
                )
                for race in races
            ]
            header = ("case", "ours (ms)", "fastest peer", "its time (ms)", "limit (ms)", "speed-up", "floor")
            sections[name] = "\n\n".join([table(header, rows), *self._notes[name]])
        if self._dispatch:
            total = ("all", "", *(sum(row[column] for row in self._dispatch) for column in (2, 3)), "", "")
            sections["dispatcher"] = table(
                ("op", "input", f"within {DISPATCH_TARGET}×", "of", "median", "worst"), [*self._dispatch, total]
            )
        if self._first_calls:
            sections["first calls"] = table(("in a new process", "cold (s)", "from the cache (s)"), self._first_calls)
        if self._scaling:
            sections["scaling"] = table(
                ("stored entries", "ms"), [(count, milliseconds(time)) for count, time in self._scaling.items()]
            )
        return sections

    def _headline(self):
        races = [race for races in self._races.values() for race in races]
        losses = [race for race in races if round(race.ratio, 2) < 1]
        shown = [race for race in races if race.row.headline]
        shown += [race for race in sorted(losses, key=lambda race: race.ratio)[:2] if race not in shown]
        rows = [(race.row.name, milliseconds(race.ours), race.peer, race.verdict) for race in shown]
        return (
            table(("case", "ms", "fastest peer", "speed-up"), rows)
            + f"\n\nsparsenn loses {len(losses)} of the {len(races)} rows; the two worst are shown. {_hardware()}"
        )

    def _draw(self, path):
        races = [race for name, races in self._races.items() if name != "other shapes" for race in races][::-1]
        figure = Figure(figsize=(9, 0.25 * len(races) + 1), layout="constrained")
        axes, names = figure.add_subplot(), [race.row.name for race in races]
        colours = ["#0072b2" if race.ratio >= 1 else "#d55e00" for race in races]
        axes.barh(names, [race.ratio - 1 for race in races], left=1, color=colours)
        axes.plot([race.row.floor for race in races], names, "k|", label="floor")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xscale="log", xlabel="the fastest peer's time over ours", xticks=[0.5, 1, 2, 5, 10, 20], ymargin=0.01)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
        axes.tick_params(labelsize=8)
        axes.minorticks_off()
        axes.legend(loc="lower right", frameon=False)
        figure.savefig(path, dpi=90)

    def publish(self):
        libraries = ", ".join(f"{name} {version(name)}" for name in ("NumPy", "SciPy", "Numba", "torch", "onnxruntime"))
        sections = self.sections() | {"headline": self._headline(), "machine": f"{_hardware()} {libraries}."}
        for path in (ROOT / "README.md", ROOT / "docs" / "benchmarks.md"):
            pattern = r"(<!-- generated: (.+?) -->\n).*?(<!-- end -->)"
            text = re.sub(
                pattern,
                lambda match: f"{match[1]}{sections[match[2]]}\n{match[3]}",
                path.read_text("utf-8"),
                flags=re.S,
            )
            path.write_text(text, "utf-8")
        self._draw(ROOT / "docs" / "peers.png")
        ops = ["max_pool2d", "sparse_softmax", "attention", "linear"]
        command = [
            sys.executable,
            "-m",
            "sparsenn",
            "bench",
            *ops,
            "--threads",
            "2",
            "--plot",
            ROOT / "docs" / "density.png",
        ]
        subprocess.run(command, check=True, capture_output=True)


def _hardware():
    return f"Hardware: {cpu_name()}, {usable_cpus()} cores, {8 * vector_bytes()}-bit vectors."
