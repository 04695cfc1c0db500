"""The modules that hold or end a run of sparse layers."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ._tensor import SparseConvTensor

__all__ = ["Identity", "SparseModule", "SparseSequential", "ToDense", "is_spconv_module"]


class SparseModule(nn.Module):
    """Within a `SparseSequential`, one of these is given the whole `SparseConvTensor`."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name


def is_spconv_module(module: object) -> bool:
    return isinstance(module, SparseModule)


class SparseSequential(SparseModule):
    """Runs its modules in order. One that isn't a `SparseModule` is applied to the features, if there are any."""

    def __init__(self, /, *modules: Any, **named: nn.Module) -> None:
        super().__init__()
        is_mapping = len(modules) == 1 and isinstance(modules[0], OrderedDict)
        for name, module in [*(modules[0].items() if is_mapping else enumerate(modules)), *named.items()]:
            self.add(module, str(name))

    def add(self, module: nn.Module, name: str | None = None) -> None:
        self.add_module(str(len(self)) if name is None else name, module)

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._modules.values())

    def __getitem__(self, index: int) -> Any:
        return list(self._modules.values())[index]

    def forward(self, input: Any) -> Any:
        for module in self:
            if is_spconv_module(module) or not isinstance(input, SparseConvTensor):
                input = module(input)
            elif input.indices.shape[0]:
                input = input.replace_feature(module(input.features))
        return input


class Identity(nn.Module):
    def forward(self, input: Any) -> Any:
        return input


class ToDense(SparseModule):
    def forward(self, x: SparseConvTensor) -> Tensor:
        return x.dense()
