"""Shows, layer by layer, what `accelerate` gains on a model."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..._planning.trace import untraced
from .._accelerate import accelerate
from .report import Profile, make_rows
from .steps import Step, Watchers

_SIDES = {"torch": False, "sparsenn": True}
_FEWEST_ROUNDS, _MOST_ROUNDS, _BUDGET_SECONDS = 3, 25, 2.0


@contextmanager
def _left_as_it_was(model: nn.Module) -> Iterator[None]:
    """A step changes running statistics and the generator, and may set gradients or clip an embedding."""
    forwards = [(module, vars(module).get("forward")) for module in model.modules()]
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    states = [(tensor, tensor.detach().clone()) for tensor in (*model.parameters(), *model.buffers())]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        for module, forward in forwards:
            vars(module).pop("forward", None)
            vars(module).update({} if forward is None else {"forward": forward})
        for module, named in buffers:
            module._buffers.update(named)
        for tensor, values in states:
            if tensor.shape != values.shape:  # as quantisation's observers resize theirs
                tensor.data = values
            elif tensor.layout == torch.strided and not torch.equal(tensor, values):
                tensor.data.copy_(values)
        for parameter, gradient in gradients:
            parameter.grad = gradient


class _Sides:
    """Switches the model between its two ways, keeping what the stand-ins have learnt."""

    def __init__(self, model: nn.Module) -> None:
        self._forwards = {}
        for side, enabled in _SIDES.items():
            accelerate(model, enabled)
            self._forwards[side] = [(vars(module), vars(module).get("forward")) for module in model.modules()]

    def switch_to(self, side: str) -> None:
        for attributes, forward in self._forwards[side]:
            attributes.pop("forward", None)
            attributes.update({} if forward is None else {"forward": forward})


def profile(model: nn.Module, /, *args: Any, **kwargs: Any) -> Profile:
    """Time `model(*args, **kwargs)` with and without `accelerate`, and leave the model as it was.

    A model that is training also gets a backward pass: from its loss if it returns one, else from random gradients.
    The result prints as a table with a row per layer, and has `.seconds`, with the keys "torch" and "sparsenn".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"profile: model must be a torch.nn.Module, got {type(model).__name__}")
    step = Step(model, args, kwargs)
    totals: dict[str, list[float]] = {side: [] for side in _SIDES}
    layers: dict[str, list[dict[str, float]]] = {side: [] for side in _SIDES}
    with _left_as_it_was(model), untraced():
        sides = _Sides(model)
        for side in _SIDES:  # compiles the kernels, and warms the allocator
            sides.switch_to(side)
            step.run()
        findings = Watchers(model, observes=True)
        step.run(findings)

        order, deadline = list(_SIDES), time.perf_counter() + _BUDGET_SECONDS
        for rounds in range(1, _MOST_ROUNDS + 1):
            for side in order:
                sides.switch_to(side)
                totals[side].append(step.run())  # without the hooks, which cost time and stop PyTorch fusing layers
                step.run(clocks := Watchers(model, observes=False))
                layers[side].append(clocks.seconds)
            order.reverse()
            if rounds >= _FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
    seconds = {side: statistics.median(samples) for side, samples in totals.items()}
    return Profile(seconds, make_rows(model, findings, layers))
