"""Prints every stored result. With `--publish`, writes the README's and the docs' tables instead. It times nothing."""

import argparse
import re
from functools import partial
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

import tables
from harness import Row
from rows import MODEL_TABLES, all_captions, all_tables
from store import all_cpus, forget

ROOT = Path(__file__).parent.parent
# What a user decides by. `pytest bench -m readme` measures them.
README_ROWS = (
    "linear, x is dense, 5% nonzero",
    "pool 2×2, X as 1% CSR",
    "ResNet-50, ONNX, one image",
    "ViT-base, frozen, one image",
    "MiniLM, ONNX, 1 × 12 tokens",
    "MiniLM, frozen, 32 padded sentences, which the peers sort into 4 batches",
    "MiniLM pruned by 95%, frozen, 8 × 24 tokens",
    "MiniLM, training",
    "GATConv with 4 heads and dropout, training step, against the best form",
    "point-cloud U-Net, 77,000 sites, inference",
    "five layers of width 16, one sample",
)
README_SHARE = 0.7  # of the most README rows that any CPU has, from which a newer CPU takes the table over
TRAINING_TABLES = ("pretrained", "models")
TITLES = {"points": "Point clouds", "onnx": "ONNX"}  # of the tables whose name isn't their title
MEMORY_CAPTION = (
    "How much one step or call grows the process's peak resident size, after a warm-up at a smaller size.\n"
    "In the transformer step, only the attention is sparsenn's."
)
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
        "up to three sizes and nine densities from 0.01% to 100%. Cases where both paths are one route are left out.",
    ),
    "first calls": (tables.first_calls, "One run of a whole process, from its start to its exit, imports included."),
    "scaling": (tables.scaling, "A 2×2 pooling step on a 100,000 × 100,000 CSR matrix."),
    "growth": (
        tables.growth,
        "A 3×3×3 submanifold map and a step of 32 channels on it, for a part of the scan or copies of it side by side.",
    ),
    "graph growth": (
        partial(tables.growth, unit="edges"),
        "The map and a step of attention with 4 heads of 16 channels, on arrays. There is a node for every 14 edges.\n"
        "In the star, all edges lead to one node.",
    ),
}
GROWTH_STUDIES = {"points": "growth", "graphs": "graph growth"}  # by the table that each follows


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


def _hardware(cpus):
    rows = [(*_machine(cpu), _listed(run["commit"] for run in cpu["runs"].values())) for cpu in cpus]
    return tables.table(("hardware", "measured on", "libraries", "commits"), rows)


def everything(cpus):
    captions = all_captions() | {name: caption for name, (_, caption) in STUDIES.items()}
    texts = [sections(cpu["tables"]) for cpu in cpus]
    parts = [_hardware(cpus)]
    for name in (*all_tables(), *STUDIES):
        measured = [(cpu, text[name]) for cpu, text in zip(cpus, texts, strict=True) if name in text]
        if measured:
            parts += [f"## {name.capitalize()}", captions.get(name)]
        for cpu, text in measured:
            commits = _listed(cpu["runs"][record["run"]]["commit"] for record in cpu["tables"][name].values())
            parts += [f"{cpu['cpu']}, at {commits}:", text]
    return "\n\n".join(filter(None, parts))


class Measured(NamedTuple):
    """A row that has a peer other than sparsenn itself."""

    row: Row
    table: str
    records: dict  # by the CPU's name

    @property
    def is_model(self):
        return self.table in MODEL_TABLES

    @property
    def latest(self):
        return self.row, max(self.records.values(), key=lambda record: record["date"])


def _measured(cpus):
    for name, rows in all_tables().items():
        for row in rows:
            records = {}
            for cpu in cpus:
                record = cpu["tables"].get(name, {}).get(row.name)
                if record and tables.has_real_peer(record):
                    records[cpu["name"]] = record | {"cpu": cpu["name"], "date": cpu["runs"][record["run"]]["date"]}
            if records:
                yield Measured(row, name, records)


def _with_study(cpus, name):
    """The CPUs that have as much of this study as any has."""
    most = max(len(cpu["tables"].get(name, {})) for cpu in cpus)
    return [cpu for cpu in cpus if name in cpu["tables"] and len(cpu["tables"][name]) == most]


def _study_on_one_cpu(cpus, name):
    """A study's caption and table, or nothing if no CPU has it."""
    write, caption = STUDIES[name]
    for cpu in _with_study(cpus, name):
        return [f"{caption} On {cpu['name']}:", write(cpu["tables"][name])]
    return []


def _by_cpu(cpus, subject, chosen):
    columns = [cpu["name"] for cpu in cpus if any(cpu["name"] in each.records for each in chosen)]
    return tables.by_cpu(subject, columns, {each.row.name: each.records for each in chosen})


def _against_ourselves(cpus, name):
    """The section of a table whose only peer is sparsenn itself, or nothing if no CPU has it."""
    parts = []
    for cpu in cpus:
        if races := _races(cpu["tables"]).get(name):
            parts += [f"On {cpu['name']}:", tables.in_brief(races), tables.notes(races)]
    return parts and [f"## {name.capitalize()}", all_captions()[name], *parts]


def _model_sections(cpus, measured):
    inference = [each for each in measured if each.row.infers]
    remarked = [each.latest for each in inference if not tables.is_memory_note(each.latest[1])]
    races = [(each.row, record) for each in inference for record in each.records.values()]
    parts = ["## Inference", tables.inference(races), tables.notes(remarked)]

    parts += _against_ourselves(cpus, "int16 generation")

    others = [each for each in measured if each.is_model and not each.row.infers]
    parts += ["## Training", _by_cpu(cpus, "model", [each for each in others if each.table in TRAINING_TABLES])]
    for name in dict.fromkeys(each.table for each in others if each.table not in TRAINING_TABLES):
        parts += [f"## {TITLES.get(name, name.capitalize())}", all_captions().get(name)]
        parts += [_by_cpu(cpus, "case", [each for each in others if each.table == name])]
        if name in GROWTH_STUDIES:
            parts += _study_on_one_cpu(cpus, GROWTH_STUDIES[name])

    with_memory = [each.latest for each in measured if tables.is_memory_note(each.latest[1])]
    return [*parts, "## Memory", MEMORY_CAPTION, tables.memory(with_memory)]


def _op_sections(cpus, measured):
    ops = [each for each in measured if not each.is_model and not each.row.infers]
    losses = [each for each in ops if any(map(tables.is_loss, each.records.values()))]
    parts = ["## Ops", _by_cpu(cpus, "op", [each for each in ops if each.row.headline])]
    parts += ["## Losses", "Each op row that loses on any CPU. The models' losses are marked above."]
    return [*parts, _by_cpu(cpus, "op", losses)]


def _study_sections(cpus):
    parts = ["## Density", STUDIES["density"][1]]
    for cpu in _with_study(cpus, "density"):
        parts += [f"On {cpu['name']}:", tables.density(cpu["tables"]["density"])]
    regrets = {cpu["name"]: cpu["tables"]["the dispatcher"] for cpu in cpus if "the dispatcher" in cpu["tables"]}
    parts += ["## The dispatcher", STUDIES["the dispatcher"][1], tables.dispatcher_by_cpu(regrets)]
    return [*parts, "## First calls", *_study_on_one_cpu(cpus, "first calls")]


def _page(cpus):
    """What a user decides by, and every loss."""
    measured = list(_measured(cpus))
    parts = [_hardware(cpus), *_model_sections(cpus, measured), *_op_sections(cpus, measured), *_study_sections(cpus)]
    return "\n\n".join(filter(None, parts))


def _headline(cpus):
    """The README's rows and the worst loss, all on the latest CPU that has most of those rows."""
    measured = list(_measured(cpus))
    by_name = {each.row.name: each for each in measured}
    wanted = [by_name[name] for name in README_ROWS if name in by_name]
    counts = {cpu["name"]: sum(cpu["name"] in each.records for each in wanted) for cpu in cpus}
    cpu = next(cpu for cpu in cpus if counts[cpu["name"]] >= README_SHARE * max(counts.values()))

    def races_of(chosen):
        return [(each.row, each.records[cpu["name"]]) for each in chosen if cpu["name"] in each.records]

    shown = races_of(wanted)
    worst = min(races_of(measured), key=lambda race: tables.speed_up(race[1]))
    if tables.is_loss(worst[1]) and worst not in shown:
        shown.append(worst)
    losses = sum(tables.is_loss(each.latest[1]) for each in measured)
    tally = f"Over all CPUs, sparsenn loses {losses} of the {len(measured)} benchmarks that have a peer."
    return f"{tables.in_brief(shown)}\n\nOn {_machine(cpu)[0]}. {tally}"


def _draw_density(cpu, path):
    ops = tables.curves_of(cpu["tables"]["density"])
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(ops), sharey=True, squeeze=False)[0]
    for axes, (op, curves) in zip(panels, ops.items(), strict=True):
        for storage, curve in curves.items():
            style = {"color": "#d55e00", "marker": "s"} if storage == "CSR" else {"color": "#0072b2", "marker": "o"}
            speed_ups = [tables.speed_up(record) for record in curve.values()]
            axes.plot(list(curve), speed_ups, label=f"x held as {storage}", **style)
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
    cpus = all_cpus()
    _fill(ROOT / "docs" / "benchmarks.md", "results", _page(cpus))
    _fill(ROOT / "README.md", "headline", _headline(cpus))
    for cpu in _with_study(cpus, "density")[:1]:
        _draw_density(cpu, ROOT / "docs" / "density.png")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--publish", action="store_true")
    parser.add_argument(
        "--forget",
        nargs=2,
        metavar=("REGEX", "COMMIT"),
        help="first delete the results whose 'table: name' matches, and that were measured before that commit",
    )
    options = parser.parse_args()
    if options.forget:
        forget(*options.forget)
    if options.publish or options.forget:
        publish()
    else:
        print(everything(all_cpus()))
