"""Shows, layer by layer, what `accelerate` or `freeze` gains on a model."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..._planning.trace import untraced
from .._accelerate import accelerate
from .._frozen.model import is_frozen, options_of, stock_copy
from .frozen import frozen_rows, rounding_note, timed_steps
from .report import Profile, Times
from .rows import make_rows
from .state import Attributes, lazy_twin, left_as_it_was
from .steps import Step, Watchers

_SIDES = {"torch": False, "sparsenn": True}
_FEWEST_ROUNDS, _MOST_ROUNDS, _BUDGET_SECONDS = 5, 25, 2.0


def _first_step(model: nn.Module, stock: Attributes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
    """One that runs. A model in training may have no derivative, and one in eval mode may take derivatives itself."""
    usual = Step(model, args, kwargs, has_graph=model.training, has_backward=model.training)
    with suppress(RuntimeError):
        usual.run()
        return usual
    stock.restore()
    (forward_only := Step(model, args, kwargs, has_graph=True, has_backward=False)).run()
    return forward_only


def _turns() -> Iterator[str]:
    """The sides, round after round, each first in turn."""
    order, deadline = list(_SIDES), time.perf_counter() + _BUDGET_SECONDS
    for rounds in range(1, _MOST_ROUNDS + 1):
        yield from order
        order.reverse()
        if rounds >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
            return


def _profile_frozen(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Profile:
    models = {"torch": stock_copy(model), "sparsenn": model}
    steps = {side: Step(each, args, kwargs, has_graph=False, has_backward=False) for side, each in models.items()}
    totals, ours, theirs = {side: list[float]() for side in _SIDES}, [], []
    buffers = [(tensor, tensor.clone()) for tensor in model.buffers() if type(tensor) is torch.Tensor]
    with torch.random.fork_rng(devices=[]), untraced():
        outputs = {side: step.outputs() for side, step in steps.items()}
        for side in _turns():
            totals[side].append(steps[side].run())
            if side == "torch":
                steps[side].run(clocks := Watchers(models[side], observes=False))
                theirs.append(clocks.seconds)
            else:
                ours.append(timed_steps(steps[side]))
    for tensor, values in buffers:
        tensor.data.copy_(values)
    options = options_of(model)
    notes = []
    if options["precision"] == "int16":
        notes = [rounding_note(outputs["sparsenn"], outputs["torch"], skips_padding=options["skip_padding"])]
    return Profile(totals, frozen_rows(model, ours, theirs, totals), "Forward", notes)


def profile(model: nn.Module, /, *args: Any, **kwargs: Any) -> Profile:
    """Time `model(*args, **kwargs)` with and without `accelerate`, and leave the model as it was.

    A model that is training also gets a backward pass: from its loss if it returns one, else from random gradients.
    A frozen model is timed against the stock one.
    The result prints as a verdict and a table of layers, and has `.seconds`, with the keys "torch" and "sparsenn".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"profile: model must be a torch.nn.Module, got {type(model).__name__}")
    if is_frozen(model):
        return _profile_frozen(model, args, kwargs)
    if (twin := lazy_twin(model)) is not None:
        with torch.random.fork_rng(devices=[]), untraced():
            Step(twin, args, kwargs, has_graph=True, has_backward=False).run()
        model = twin
    totals: Times = {side: [] for side in _SIDES}
    layers: dict[str, list[dict[str, float]]] = {side: [] for side in _SIDES}
    with left_as_it_was(model), untraced():
        sides = {side: Attributes(accelerate(model, enabled)) for side, enabled in _SIDES.items()}
        sides["torch"].restore()
        step = _first_step(model, sides["torch"], args, kwargs)

        def run(side: str, watchers: Watchers | None = None) -> float:
            sides[side].restore()  # so every step starts alike, and the stand-ins keep what they have learnt
            return step.run(watchers)

        run("sparsenn")  # compiles the kernels, and warms the allocator
        run("sparsenn", findings := Watchers(model, observes=True))
        for side in _turns():
            totals[side].append(run(side))  # without the clocks, which cost time
            run(side, clocks := Watchers(model, observes=False))
            layers[side].append(clocks.seconds)
    passes = "Forward and backward" if step.has_backward else "Forward"
    return Profile(totals, make_rows(model, findings, layers), passes)
