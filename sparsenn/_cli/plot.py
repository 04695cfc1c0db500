"""Draws time against density."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .arguments import SHORT_NAMES
from .console import percent
from .sweep import Point, Sweep

_STYLES: dict[str, dict[str, Any]] = {
    "dense": {"color": "#0072b2", "marker": "."},
    "sparse": {"color": "#e69f00", "marker": "."},
    "auto": {"color": "black", "marker": "o", "markerfacecolor": "none", "linestyle": "none"},
}
_OWN_COLOUR = "#009e73"
_COLUMNS = 4


def formats() -> list[str]:
    return sorted(Figure().canvas.get_supported_filetypes())


def _shortened(title: str) -> str:
    for short, name in SHORT_NAMES.items():
        title = title.replace(name, short)
    return title


def _mark(axes: Any, own: Point) -> None:
    """The user's density, and the time that "auto" took on the data itself."""
    if own.density > 0:
        axes.axvline(own.density, color=_OWN_COLOUR, linewidth=0.8)
        label = f"your data, {100 * own.density:.3g}% nonzero"
        axes.plot(own.density, 1e3 * own.seconds["auto"], "*", color=_OWN_COLOUR, markersize=10, label=label)


def draw(sweeps: list[Sweep], title: str, path: Path) -> None:
    columns = min(len(sweeps), _COLUMNS)
    rows = math.ceil(len(sweeps) / columns)
    figure = Figure(figsize=(max(3.3 * columns, 5.5), 2.6 * rows + 0.8), layout="constrained")
    for number, result in enumerate(sweeps, 1):
        axes, sweep = figure.add_subplot(rows, columns, number), result.curve or result
        points = [point for point in sweep.points if point.density > 0]
        for name, style in _STYLES.items():
            timed = [point for point in points if name not in point.estimated]
            times = [1e3 * point.seconds[name] for point in timed]
            axes.plot([point.density for point in timed], times, label=name, **style)
        if result.curve is not None:
            _mark(axes, result.points[0])
        if sweep.crossover is not None:
            axes.axvline(sweep.crossover, color="grey", linestyle=":")
            label = f"{percent(sweep.crossover)} "
            axes.text(sweep.crossover, 0.03, label, transform=axes.get_xaxis_transform(), ha="right", color="dimgrey")
        axes.set(xscale="log", yscale="log", xlabel="density", ylabel="ms")
        axes.set_title(f"{_shortened(sweep.op)} {sweep.shape}", fontsize=9)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(
            LogLocator(subs=(1,) if high > 50 * low else (1, 2, 5) if high > 4 * low else range(1, 10))
        )
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(title, fontsize=11)
    figure.savefig(path, dpi=90)
