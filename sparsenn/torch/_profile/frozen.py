"""The table's rows for a frozen model: one for each step that its graphs run, beside the stock layers that it fused."""

from collections import defaultdict
from typing import Any

from ..._planning.trace import Decision, listening
from .._graph.running import Timed
from .report import Densities, Row
from .rows import MORE_ZEROS
from .steps import Step

Steps = list[tuple[Decision, Timed]]
_PRODUCTS = ("linear", "addmm", "matmul", "mm", "conv1d", "conv2d", "conv3d")


def timed_steps(step: Step) -> Steps:
    found: Steps = []

    def listen(decision: Decision, timed: Any) -> None:
        """An op of ours that the model calls for itself comes with the dispatcher's choice instead."""
        found.append((decision, timed if isinstance(timed, Timed) else Timed([], [decision.op], None, 0.0)))

    with listening(listen):
        step.run()
    return found


def _owner(timed: Timed, stock: dict[str, float]) -> list[str]:
    return [layer for layer in dict.fromkeys(timed.layers) if layer in stock]


def frozen_rows(rounds: list[Steps], stock_rounds: list[dict[str, float]]) -> list[Row]:
    """A module's own time in PyTorch is shared among the steps that took calls of it. What PyTorch still runs of one
    module is one row."""
    rounds = [steps if len(steps) == len(rounds[-1]) else rounds[-1] for steps in rounds]  # it may branch at random
    groups: dict[Any, list[int]] = defaultdict(list)
    takers: dict[str, int] = defaultdict(int)
    for number, (decision, timed) in enumerate(rounds[-1]):
        groups[tuple(timed.layers) if decision.path == "torch" and timed.layers else number].append(number)
    for numbers in groups.values():
        for layer in _owner(rounds[-1][numbers[0]][1], stock_rounds[0]):
            takers[layer] += 1

    rows = []
    for numbers in groups.values():
        (decision, timed), calls = rounds[-1][numbers[0]], [rounds[-1][number] for number in numbers]
        layers = _owner(timed, stock_rounds[0])
        times = {
            "torch": [sum(turn[layer] / takers[layer] for layer in layers) for turn in stock_rounds],
            "sparsenn": [sum(steps[number][1].seconds for number in numbers) for steps in rounds],
        }
        is_taken = decision.reason.startswith("frozen")
        kind = " + ".join(timed.fused) if is_taken else ", ".join(dict.fromkeys(each.op for each, _ in calls))
        reason = "" if is_taken else "; ".join(dict.fromkeys(each.reason for each, _ in calls))
        remedy = MORE_ZEROS if decision.op in _PRODUCTS and decision.path == "dense" else ""
        densities = Densities(decision.density, timed.weight_density, None)
        rows.append(
            Row(next(iter(timed.layers), "") or "(model)", kind, None, densities, decision.path, times, reason, remedy)
        )
    return rows
