"""Regenerates the tables and the plot of the README and the docs from bench/results. It times nothing."""

import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

import tables
from rows import MODEL_TABLES, all_captions, all_tables
from store import all_cpus

ROOT = Path(__file__).parent.parent
WORST_LOSSES = 3
# The tables that aren't races of declared rows: how each is written, and its caption.
STUDIES = {
    "density": (
        tables.density,
        "![The speed-up over the fastest peer against the share of nonzeros in x](density.png)\n\n"
        "Forward calls, with zeros at random places in `x`. The convolution is 3×3 with padding 1, from 128 to 128\n"
        "channels, on 16 channels-last images of 28×28. `linear` takes (1024, 3072) to 768 outputs. ONNX Runtime\n"
        "packs the weight ahead of time. Where we are given CSR, a peer may take CSR or the dense array.",
    ),
    "the dispatcher": (
        tables.dispatcher,
        "The time of `auto` over that of the better forced path: forward and backward, on CSR and dense input, at\n"
        "up to three sizes and nine densities from 0.01% to 100%. Cases where both paths are one route are left\n"
        "out. The paths alternate on one input, for one round if the other path is far slower, and up to 15 if it\n"
        "is close or faster. The ratio is the median over all those rounds. Where `auto` runs the very plan of a\n"
        "forced path, it isn't timed again: its time is that path's, plus the extra time that it takes to choose,\n"
        "which is measured apart.",
    ),
    "first calls": (tables.first_calls, "One run of a whole process, from its start to its exit, imports included."),
    "scaling": (tables.scaling, "A 2×2 pooling step on a 100,000 × 100,000 CSR matrix."),
}


def _races(stored):
    """By table. The record of a row that is no longer declared is left out."""
    races = {
        name: [(row, stored[name][row.name]) for row in rows if row.name in stored.get(name, {})]
        for name, rows in all_tables().items()
    }
    return {name: each for name, each in races.items() if each}


def sections(stored):
    texts = {name: tables.in_full(races) for name, races in _races(stored).items()}
    return texts | {name: write(stored[name]) for name, (write, _) in STUDIES.items() if name in stored}


def _listed(values):
    return ", ".join(dict.fromkeys(values))


def _machine(cpu):
    runs = cpu["runs"].values()
    versions = _listed(f"{name} {number}" for run in runs for name, number in run["versions"].items())
    return _listed(run["hardware"] for run in runs), _listed(run["date"] for run in runs), versions


def _results(cpus):
    captions = all_captions() | {name: caption for name, (_, caption) in STUDIES.items()}
    texts = [sections(cpu["tables"]) for cpu in cpus]
    parts = [tables.table(("hardware", "measured on", "libraries"), map(_machine, cpus))]
    for name in (*all_tables(), *STUDIES):
        measured = [(cpu, text[name]) for cpu, text in zip(cpus, texts, strict=True) if name in text]
        if measured:
            parts += [f"## {name.capitalize()}", captions.get(name)]
        for cpu, text in measured:
            commits = _listed(cpu["runs"][record["run"]]["commit"] for record in cpu["tables"][name].values())
            parts += [f"{cpu['cpu']}, at {commits}:", text]
    return "\n\n".join(filter(None, parts))


def _headline(cpu):
    models, ops = [], []
    for name, races in _races(cpu["tables"]).items():
        (models if name in MODEL_TABLES else ops).extend(race for race in races if tables.has_real_peer(race[1]))
    losses = sorted((race for race in models + ops if tables.is_loss(race[1])), key=lambda race: race[1]["speed-up"])
    others = [record["speed-up"] for row, record in models if not row.headline]
    groups = {
        "whole model": [race for race in models if race[0].headline],
        "op": [race for race in ops if race[0].headline],
        "worst losses": losses[:WORST_LOSSES],
    }
    parts = [tables.in_brief(subject, races) for subject, races in groups.items() if races]
    summary = f"Of the {len(models + ops)} rows that have a peer, sparsenn loses {len(losses)}."
    if others:
        summary += f" The other model rows range from {tables.times(min(others))} to {tables.times(max(others))}."
    return "\n\n".join([*parts, f"{summary}\nHardware: {_machine(cpu)[0]}."])


def _draw_density(cpu, path):
    ops = tables.curves_of(cpu["tables"]["density"])
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(ops), sharey=True, squeeze=False)[0]
    for axes, (op, curves) in zip(panels, ops.items(), strict=True):
        for storage, curve in curves.items():
            style = {"color": "#d55e00", "marker": "s"} if storage == "CSR" else {"color": "#0072b2", "marker": "o"}
            axes.plot(list(curve), [each["speed-up"] for each in curve.values()], label=f"x held as {storage}", **style)
        axes.axhline(1, color="black", linewidth=0.9, label="the fastest peer")
        axes.set(title=op, xscale="log", yscale="log", xlabel="nonzero share of x")
        axes.set_xticks([0.01, 0.03, 0.1, 0.3, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(color="0.9")
        axes.minorticks_off()
    low, high = panels[0].get_ylim()
    panels[0].set_yticks([tick for tick in (0.1, 0.2, 0.5, 1, 2, 3, 5, 10, 20, 50) if low <= tick <= high])
    panels[0].yaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    panels[0].set_ylabel("speed-up over the fastest peer")
    panels[-1].legend(frameon=False)
    figure.supxlabel(_machine(cpu)[0], fontsize=8, color="0.4")
    figure.savefig(path, dpi=100)


def _fill(path, block, text):
    pattern = rf"(<!-- generated: {block} -->\n).*?(<!-- end -->)"
    filled, count = re.subn(pattern, lambda match: f"{match[1]}{text}\n{match[2]}", path.read_text("utf-8"), flags=re.S)
    if not count:
        raise ValueError(f"{path} has no block '<!-- generated: {block} -->'")
    path.write_text(filled, "utf-8")


def publish():
    """The README and the plot show the CPU that has the most rows."""
    cpus = all_cpus()
    if not cpus:
        raise SystemExit("bench/results is empty: run `pytest bench --publish` first")
    _fill(ROOT / "docs" / "benchmarks.md", "results", _results(cpus))
    _fill(ROOT / "README.md", "headline", _headline(cpus[0]))
    if "density" in cpus[0]["tables"]:
        _draw_density(cpus[0], ROOT / "docs" / "density.png")


if __name__ == "__main__":
    publish()
