"""The classic U-Net. No trained one is at hand, so its weights are random, and its norms are fitted to its inputs."""

import torch
from torch import nn


def _convolutions(inputs, outputs):
    pair = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(*[layer for conv in pair for layer in (conv, nn.BatchNorm2d(outputs, momentum=1), nn.ReLU())])


class _Level(nn.Module):
    def __init__(self, inputs, width, depth):
        super().__init__()
        inner = _Level(width, 2 * width, depth - 1) if depth > 1 else _convolutions(width, 2 * width)
        self.before, self.after = _convolutions(inputs, width), _convolutions(2 * width, width)
        self.below = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * width, width, 2, stride=2))

    def forward(self, x):
        skipped = self.before(x)
        return self.after(torch.cat([skipped, self.below(skipped)], 1))


def fitted_to(images, width=32, depth=4):
    torch.manual_seed(0)
    model = nn.Sequential(_Level(3, width, depth), nn.Conv2d(width, 2, 1))
    with torch.no_grad():
        model(images)
    return model.eval()
