"""One forward and backward pass of a model, with its time and its calls charged to the layers."""

import copy
import dataclasses
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from ..._planning.trace import Decision, listening
from .._context import frame_compiler, is_compiled, is_scripted, never_compiled_alone, next_node_number


def _floats(values: Any) -> list[Tensor]:
    found = []
    for value in tree_leaves(values):
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            found += _floats([getattr(value, field.name, None) for field in dataclasses.fields(value)])
        elif isinstance(value, Tensor) and value.is_floating_point() and not value.is_nested:
            found.append(value)
    return found


def _density(tensor: Tensor) -> float | None:
    """None if its values can't be read, as on the meta device or under `vmap`."""
    with suppress(RuntimeError, TypeError):
        tensor = tensor.detach()
        values = tensor if tensor.layout == torch.strided else tensor.to_sparse().coalesce().values()
        return int(torch.count_nonzero(values)) / max(tensor.numel(), 1)
    return None


def _weight(module: nn.Module) -> Tensor | None:
    """As it is used, so after pruning or a parametrisation; or else the module's first matrix."""
    with torch.no_grad():
        candidates = [getattr(module, "weight", None), *module.parameters(recurse=False)]
    return next((each for each in candidates if isinstance(each, Tensor) and each.dim() > 1), None)


@dataclasses.dataclass
class Seen:
    """Of one layer: the shapes of its first input and its weight, and the densities of each call."""

    shapes: tuple[Any, ...] = ()
    weight: float | None = None
    inputs: list[float | None] = dataclasses.field(default_factory=list)
    gradients: list[float | None] = dataclasses.field(default_factory=list)


def _nodes_behind(tensors: list[Tensor]) -> set[Any]:
    nodes, unseen = set(), [tensor.grad_fn for tensor in tensors]
    while unseen:
        if (node := unseen.pop()) is not None and node not in nodes:
            nodes.add(node)
            unseen += [earlier for earlier, _ in node.next_functions]
    return nodes


class Watchers:
    """Follows which layer is running. A layer is charged only for its own code, not for its children's.

    If it `observes`, it also collects densities and decisions, which spoils the times.
    """

    def __init__(self, model: nn.Module, observes: bool) -> None:
        self._model, self._observes = model, observes
        self.seconds: dict[str, float] = defaultdict(float)
        self.decisions: dict[str, list[Decision]] = defaultdict(list)
        self.layers: dict[str, Seen] = {}  # in the order in which they first ran
        self._thread = threading.get_ident()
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

    def _observed(self, name: str, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        seen, inputs = self.layers.setdefault(name, Seen()), _floats((args, kwargs))[:1]
        seen.inputs += map(_density, inputs)
        output = call(*args, **kwargs)
        if not seen.shapes:
            weight = _weight(module)
            seen.weight = None if weight is None else _density(weight)
            seen.shapes = tuple(tensor if tensor is None else tensor.shape for tensor in (*inputs, weight))
        for tensor in _floats(output)[:1]:
            if tensor.grad_fn is not None:
                tensor.register_hook(lambda dy: seen.gradients.append(None if dy is None else _density(dy)))  # type: ignore[no-untyped-call]
        return output

    @never_compiled_alone
    def _call(self, name: str, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or frame_compiler() or threading.get_ident() != self._thread:
            return call(*args, **kwargs)
        self._enter(name)
        try:
            return self._observed(name, module, call, args, kwargs) if self._observes else call(*args, **kwargs)
        finally:
            self._leave()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """It wraps each module's call, since a hook would stop PyTorch fusing layers, and so change what is seen."""
        modules = dict(self._model.named_modules())
        opaque = [module for module in modules.values() if is_compiled(module) or is_scripted(module)]
        hidden = {inner for module in opaque for inner in module.modules() if inner is not module}
        wrapped = []
        for name, module in modules.items():
            if module not in hidden:
                slot = "_call_impl" if vars(module).get("_compiled_call_impl") is None else "_compiled_call_impl"
                wrapped.append((vars(module), slot, vars(module).get(slot)))
                vars(module)[slot] = partial(self._call, name, module, getattr(module, slot))
        try:
            with listening(self._note) if self._observes else nullcontext():
                self._since, self._next_node = time.perf_counter(), next_node_number()
                yield
        finally:
            for own, slot, before in wrapped:
                del own[slot]
                own.update({} if before is None else {slot: before})

    def _note(self, decision: Decision, choice: Any) -> None:
        self.layers.setdefault(self._running[-1], Seen())
        self.decisions[self._running[-1]].append(decision)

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


@dataclasses.dataclass
class Step:
    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_graph: bool
    has_backward: bool

    def run(self, watchers: Watchers | None = None) -> float:
        """Return the seconds of the two passes."""
        return self._run(watchers)[1]

    def outputs(self) -> list[Tensor]:
        """Run the step, and return the tensors of floats that the model gave."""
        return _floats(self._run(None)[0])

    def _run(self, watchers: Watchers | None) -> tuple[Any, float]:
        """Return the output and the seconds. The model gets copies of the inputs, which it may overwrite."""
        leaves: list[Tensor] = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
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
            with _Copying(copy_tensor), suppress(TypeError, RuntimeError, copy.Error):  # not all can be copied
                return value if callable(value) else copy.deepcopy(value)  # such as a cache that each step lengthens
            return value

        with torch.set_grad_enabled(self.has_graph), watchers.attached() if watchers else nullcontext():
            args, kwargs = tree_map(copy_input, (self.args, self.kwargs))
            start = time.perf_counter()
            output = self.model(*args, **kwargs)
            seconds = time.perf_counter() - start
            return output, seconds + (_backward(output, leaves, watchers) if self.has_backward else 0)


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
