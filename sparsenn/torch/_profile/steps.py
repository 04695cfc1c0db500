"""One forward and backward pass of a model, with its time and its calls charged to the layers."""

import copy
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from ..._planning.trace import Decision, listening
from .._context import next_node_number


def _floats(values: Any) -> list[Tensor]:
    tensors = [value for value in tree_leaves(values) if isinstance(value, Tensor)]
    return [tensor for tensor in tensors if tensor.is_floating_point() and not tensor.is_nested]


def _density(tensor: Tensor) -> float:
    values = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_sparse().coalesce().values()
    return int(torch.count_nonzero(values)) / max(tensor.numel(), 1)


def _nodes_behind(tensors: list[Tensor]) -> set[Any]:
    nodes, unseen = set(), [tensor.grad_fn for tensor in tensors]
    while unseen:
        if (node := unseen.pop()) is not None and node not in nodes:
            nodes.add(node)
            unseen += [earlier for earlier, _ in node.next_functions]
    return nodes


class Watchers:
    """Hooks that follow which layer is running. A layer is charged only for its own code, not for its children's.

    If it `observes`, it also collects densities and decisions, which spoils the times.
    """

    def __init__(self, model: nn.Module, observes: bool) -> None:
        self._model, self._observes = model, observes
        self.seconds: dict[str, float] = defaultdict(float)
        self.decisions: dict[str, list[Decision]] = defaultdict(list)
        self.inputs: dict[str, list[float]] = {}  # densities, in the order in which the layers first ran
        self.gradients: dict[str, list[float]] = defaultdict(list)
        self._running, self._since = [""], 0.0
        self._owners: dict[int, str] = {}  # of autograd's nodes, which it numbers in the order it makes them
        self._next_node = 0

    def _settle(self) -> None:
        now, next_node = time.perf_counter(), next_node_number()
        self.seconds[self._running[-1]] += now - self._since
        self._owners |= dict.fromkeys(range(self._next_node, next_node), self._running[-1])
        self._since, self._next_node = time.perf_counter(), next_node

    def _enter(self, name: str, *unused: Any) -> None:
        self._settle()
        self._running.append(name)

    def _leave(self, *unused: Any) -> None:
        self._settle()
        self._running.pop()

    def _see_input(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.inputs.setdefault(name, []).extend(map(_density, _floats((args, kwargs))[:1]))

    def _see_output(self, name: str, module: nn.Module, args: Any, output: Any) -> None:
        def see_gradient(gradient: Tensor | None) -> None:
            self.gradients[name] += [] if gradient is None else [_density(gradient)]

        for tensor in _floats(output)[:1]:
            if tensor.grad_fn is not None:
                tensor.register_hook(see_gradient)  # type: ignore[no-untyped-call]

    @contextmanager
    def attached(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, module in self._model.named_modules():
                if isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    continue
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(module.register_forward_hook(self._leave, always_call=True))
                if self._observes:
                    see_input = partial(self._see_input, name)
                    hooks.enter_context(module.register_forward_pre_hook(see_input, with_kwargs=True))
                    hooks.enter_context(module.register_forward_hook(partial(self._see_output, name)))
            if self._observes:
                hooks.enter_context(listening(lambda decision, _: self.decisions[self._running[-1]].append(decision)))
            self._since, self._next_node = time.perf_counter(), next_node_number()
            yield

    def follow(self, nodes: set[Any]) -> None:
        for node in nodes:
            if (owner := self._owners.get(node._sequence_nr())) is not None:
                node.register_prehook(partial(self._enter, owner))
                node.register_hook(self._leave)
        self._since = time.perf_counter()


class _Copying(TorchFunctionMode):
    """Lets `deepcopy` pass tensors that are part of a graph, which it refuses by itself."""

    def __init__(self, copy_tensor: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._copy_tensor = copy_tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._copy_tensor(args[0]) if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


class Step:
    def __init__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, self._arguments = model, (args, kwargs)

    def run(self, watchers: Watchers | None = None) -> float:
        """Returns the seconds of the two passes. The model gets copies of the inputs, which it may overwrite."""
        leaves: list[Tensor] = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        tensor_copies: dict[int, Tensor] = {}  # attention tells self-attention by its arguments being one object

        def copy_tensor(tensor: Tensor) -> Tensor:
            if id(tensor) not in tensor_copies:
                leaf = tensor.detach().requires_grad_(tensor.requires_grad)
                leaves.extend([leaf] * tensor.requires_grad)
                tensor_copies[id(tensor)] = leaf.clone()
            return tensor_copies[id(tensor)]

        def copy_input(value: Any) -> Any:
            if isinstance(value, Tensor):
                return copy_tensor(value)
            with _Copying(copy_tensor):  # such as a cache of keys, which each step would lengthen
                return value if callable(value) else copy.deepcopy(value)

        with torch.set_grad_enabled(self._model.training), watchers.attached() if watchers else nullcontext():
            args, kwargs = tree_map(copy_input, self._arguments)
            start = time.perf_counter()
            output = self._model(*args, **kwargs)
            seconds = time.perf_counter() - start
            return seconds + (_backward(output, leaves, watchers) if self._model.training else 0)


def _backward(output: Any, leaves: list[Tensor], watchers: Watchers | None) -> float:
    outputs = [tensor for tensor in _floats(output) if tensor.requires_grad]
    if not outputs or not leaves:
        return 0.0
    losses = [tensor for tensor in outputs if tensor.dim() == 0]
    roots = losses[:1] or outputs[:1]
    upstream = [torch.ones_like(roots[0]) if losses else torch.randn_like(roots[0])]
    nodes = _nodes_behind(roots)
    if watchers:
        watchers.follow(nodes)
    start = time.perf_counter()
    if any("Checkpoint" in node.name() for node in nodes):  # the reentrant kind works only with `backward`
        for leaf in leaves:
            leaf.grad = None
        torch.autograd.backward(roots, upstream)
    else:  # which sets no `.grad`, and so runs no hook that might update a parameter
        torch.autograd.grad(roots, leaves, upstream, allow_unused=True)
    return time.perf_counter() - start
