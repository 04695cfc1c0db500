"""The table's rows for a frozen model: one for each step that its graphs run, beside the stock layers that it fused."""

import statistics
from collections import Counter, defaultdict
from typing import Any

from torch import Tensor, nn

from ..._model.report import Timed
from ..._ops.frozen.int16 import multiplies_faster
from ..._planning.trace import Decision, listening
from .report import Densities, Row, Times, no_remedy
from .rows import MORE_ZEROS
from .steps import Step

Steps = list[tuple[Decision, Timed]]
_PRODUCTS = ("linear", "addmm", "matmul", "mm", "conv1d", "conv2d", "conv3d")
_MOST_CALLS_NAMED = 3
_NOTABLE_REST = 0.1  # of the whole time


def timed_steps(step: Step) -> Steps:
    found: Steps = []

    def listen(decision: Decision, timed: Any) -> None:
        """An op of ours that the model calls for itself comes with the dispatcher's choice instead."""
        found.append((decision, timed if isinstance(timed, Timed) else Timed([], [decision.op], None, 0.0)))

    with listening(listen):
        step.run()
    return found


def rounding_note(found: list[Tensor], expected: list[Tensor], *, skips_padding: bool) -> str:
    """Say what 16-bit products cost in accuracy: the largest relative error of any output."""
    errors = [0.0]
    for ours, theirs in zip(found, expected, strict=False):
        if ours.shape == theirs.shape and ours.numel():
            is_compared = theirs.isfinite()
            if skips_padding and ours.dim():  # a skipped token's outputs are zeros
                is_compared &= ours.any(-1, keepdim=True)
            length = theirs[is_compared].double().norm()
            if length > 0:
                errors.append(float((ours.double() - theirs)[is_compared].norm() / length))
    note = f"With int16, the relative error on this input is {max(errors):.3%}."
    if not multiplies_faster():
        note += " This CPU multiplies 16-bit integers no faster than floats, so only products of a few rows gain."
    return note


def _module_name(model: nn.Module, names: dict[nn.Module, str], path: str) -> str:
    """Return the name that `named_modules` has for the module that the model's code reached by `path`.

    The two differ for a shared module, and under a wrapper that forwards attributes, as PEFT's does.
    """
    module: Any = model
    for word in path.split("."):
        if word not in ("", "__dict__", "_modules"):
            module = getattr(module, word, None)
    return names.get(module, path) if isinstance(module, nn.Module) else path


def _left_row(layer: str, calls: Steps, times: Times) -> Row:
    """Describe what PyTorch still runs of one module, by its costliest calls."""
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for decision, timed in calls:
        seconds[decision.op, decision.reason] += timed.seconds
    ranked = sorted(seconds, key=seconds.__getitem__, reverse=True)
    ops = list(dict.fromkeys(op for op, _ in ranked))
    kind = ", ".join(ops[:_MOST_CALLS_NAMED])
    if len(ops) > _MOST_CALLS_NAMED:
        kind += f" and {len(ops) - _MOST_CALLS_NAMED} more"
    reasons = "; ".join(dict.fromkeys(reason for _, reason in ranked))
    return Row(layer, kind, None, Densities(None, None, None), "torch", times, reasons, no_remedy(*ranked[0]))


def _taken_row(layer: str, decision: Decision, timed: Timed, times: Times) -> Row:
    remedy = MORE_ZEROS if decision.op in _PRODUCTS and decision.path == "dense" else ""
    densities = Densities(decision.density, timed.weight_density, None)
    reason = timed.precision if decision.reason.startswith("frozen") else decision.reason
    return Row(layer, " + ".join(timed.fused), None, densities, decision.path, times, reason, remedy)


def _rest_row(rows: list[Row], totals: Times) -> Row | None:
    """Account for the time outside the graphs, if it is notable."""
    times = {}
    for side, turns in totals.items():
        in_graphs = [sum(row.times[side][turn] for row in rows) for turn in range(len(turns))]
        times[side] = [max(total - part, 0.0) for total, part in zip(turns, in_graphs, strict=True)]
    if statistics.median(times["sparsenn"]) < _NOTABLE_REST * statistics.median(totals["sparsenn"]):
        return None
    untimed = [row.reason for row in rows if row.path == "torch" and not any(row.times["sparsenn"])]
    reason = "; ".join(dict.fromkeys(untimed)) or "it is Python, or code that wasn't captured"
    kind = "the code outside the graphs"
    return Row("(model)", kind, None, Densities(None, None, None), "torch", times, reason, no_remedy(kind, reason))


def frozen_rows(
    model: nn.Module, rounds: list[Steps], stock_rounds: list[dict[str, float]], totals: Times
) -> list[Row]:
    """Make a row for each of our steps, and one for what PyTorch still runs of each module.

    A module's own time in the stock model is shared among the rows that stand for calls of it.
    """
    last = rounds[-1]
    rounds = [steps if len(steps) == len(last) else last for steps in rounds]  # it may branch at random
    names = {module: name for name, module in model.named_modules()}
    layers = [tuple(dict.fromkeys(_module_name(model, names, path) for path in timed.layers)) for _, timed in last]
    groups: dict[Any, list[int]] = defaultdict(list)
    for number, (decision, _) in enumerate(last):
        groups[layers[number] if decision.path == "torch" and layers[number] else number].append(number)
    sharers = Counter(layer for numbers in groups.values() for layer in layers[numbers[0]])

    rows = []
    for numbers in groups.values():
        own_layers = layers[numbers[0]]
        times = {
            "torch": [sum(turn.get(layer, 0.0) / sharers[layer] for layer in own_layers) for turn in stock_rounds],
            "sparsenn": [sum(steps[number][1].seconds for number in numbers) for steps in rounds],
        }
        label = next(iter(own_layers), "") or "(model)"
        decision, timed = last[numbers[0]]
        if decision.path == "torch":
            rows.append(_left_row(label, [last[number] for number in numbers], times))
        else:
            rows.append(_taken_row(label, decision, timed, times))
    rest = _rest_row(rows, totals)
    return rows if rest is None else [*rows, rest]
