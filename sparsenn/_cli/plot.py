"""Draws time against density."""

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from .sweep import Sweep

_STYLES: dict[str, dict[str, Any]] = {
    "dense": {"color": "#0072b2", "marker": "."},
    "sparse": {"color": "#e69f00", "marker": "."},
    "auto": {"color": "black", "marker": "o", "markerfacecolor": "none", "linestyle": "none"},
}
_COLUMNS = 4


def formats() -> list[str]:
    return sorted(Figure().canvas.get_supported_filetypes())


def draw(sweeps: list[Sweep], title: str, path: Path) -> None:
    columns = min(len(sweeps), _COLUMNS)
    rows = math.ceil(len(sweeps) / columns)
    figure = Figure(figsize=(max(3.3 * columns, 5.5), 2.6 * rows + 0.8), layout="constrained")
    for number, sweep in enumerate(sweeps, 1):
        axes, points = figure.add_subplot(rows, columns, number), [point for point in sweep.points if point.density > 0]
        for name, style in _STYLES.items():
            axes.plot(
                [point.density for point in points],
                [1e3 * point.seconds[name] for point in points],
                label=name,
                **style,
            )
        if sweep.crossover is not None:
            axes.axvline(sweep.crossover, color="grey", linestyle=":")
            label = f"{100 * sweep.crossover:.0f}% " if sweep.crossover >= 0.1 else f"{100 * sweep.crossover:.2g}% "
            axes.text(sweep.crossover, 0.03, label, transform=axes.get_xaxis_transform(), ha="right", color="dimgrey")
        axes.set(xscale="log", yscale="log", xlabel="density", ylabel="ms")
        axes.set_title(f"{sweep.op.removeprefix('scaled_dot_product_')} {sweep.shape}", fontsize=9)
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(
            LogLocator(subs=(1,) if high > 50 * low else (1, 2, 5) if high > 4 * low else range(1, 10))
        )
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title, fontsize=11)
    figure.savefig(path, dpi=90)
