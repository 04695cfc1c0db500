"""A small model that has every kind of step, so that `sparsenn compile` reaches the kernels between products."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from .model import freeze


class _EveryStep(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU())
        self.wide, self.pruned = nn.Conv2d(16, 128, 3, padding=1), nn.Linear(16, 16)
        self.pruned.weight.data[:, 1:] = 0
        self.projections = nn.ModuleList([nn.Linear(16, 16) for _ in range(3)])
        self.norms = nn.ModuleList([nn.LayerNorm(16), nn.RMSNorm(16)])

    def forward(self, images: Tensor, tokens: Tensor, allowed: Tensor) -> list[Tensor]:
        x = self.wide(self.stem(images))
        results = [x.relu() + x, x.mean((2, 3)), x[..., :3, :3].mean((2, 3))]
        results += [x.sigmoid(), functional.hardsigmoid(x), functional.hardswish(x)]
        for kernel, stride, padding in ((2, 2, 0), (3, 2, 1), (3, 1, 1), (5, 1, 2)):
            results += [pool(x, kernel, stride, padding) for pool in (functional.max_pool2d, functional.avg_pool2d)]
        query, key, value = (layer(tokens).view(2, 24, 2, 8).transpose(1, 2) for layer in self.projections)
        attended = functional.scaled_dot_product_attention(query, key, value, allowed).transpose(1, 2).flatten(2)
        plain = functional.layer_norm(attended, (16,)), functional.rms_norm(attended, (16,))
        return [*results, *plain, *[norm(self.pruned(attended)) for norm in self.norms]]


def run_every_step() -> None:
    allowed = (torch.arange(24) < 4).expand(2, 1, 1, 24)
    freeze(_EveryStep(), skip_padding=True)(torch.randn(2, 3, 18, 18), torch.randn(2, 24, 16), allowed)
