"""Trains a U-Net that was written for spconv to tell the floor of a depth scan from what stands on it.

It sees only which voxels are occupied. It learns from labels on 2% of them, and is scored on the rest.
The labels come from a plane that is fitted to the lowest rows. It needs PyTorch, scikit-image and Matplotlib.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import nn

import scan
import sparsenn.torch.spconv as spconv  # was: import spconv.pytorch as spconv


class UNet(nn.Module):
    def __init__(self, inputs, classes, width=32, library=spconv):
        super().__init__()

        def block(kind, *sizes, key, **options):
            layer = getattr(library, kind)(*sizes, 3, indice_key=key, bias=False, **options)
            return library.SparseSequential(layer, nn.BatchNorm1d(sizes[1]), nn.ReLU())

        self.fine = library.SparseSequential(
            block("SubMConv3d", inputs, width, key="fine"), block("SubMConv3d", width, width, key="fine")
        )
        self.coarse = library.SparseSequential(
            block("SparseConv3d", width, 2 * width, key="down", stride=2, padding=1),
            block("SubMConv3d", 2 * width, 2 * width, key="coarse"),
            block("SubMConv3d", 2 * width, 2 * width, key="coarse"),
            block("SparseInverseConv3d", 2 * width, width, key="down"),
        )
        self.head = library.SparseSequential(
            block("SubMConv3d", 2 * width, width, key="fine"), nn.Linear(width, classes)
        )

    def forward(self, x):
        skipped = self.fine(x)
        joined = torch.cat([skipped.features, self.coarse(skipped).features], dim=1)
        return self.head(skipped.replace_feature(joined)).features


def is_floor(coordinates, voxel_size):
    """Within 4 cm of the plane through the sites that are lowest in the picture."""
    depth, drop, sideways = coordinates[:, 1:].T * voxel_size
    ground = np.stack([depth, sideways, np.ones_like(depth)], axis=1)
    is_near = drop > np.quantile(drop, 0.9)
    for _ in range(20):
        is_near = abs(ground @ np.linalg.lstsq(ground[is_near], drop[is_near])[0] - drop) < 0.04
    return is_near


def draw(coordinates, colours, found, path):
    _, sides = plt.subplots(1, 2, figsize=(12, 4), layout="constrained")
    far_first = np.argsort(-coordinates[:, 1])
    guesses = np.where(found[:, None], [0.9, 0.6, 0.1], [0.2, 0.4, 0.7])
    for side, shades, title in zip(
        sides, [colours, guesses], ["the scan", "floor, as the network finds it"], strict=True
    ):
        side.scatter(coordinates[far_first, 3], -coordinates[far_first, 2], s=4, c=shades[far_first], marker="s")
        side.set(title=title, aspect="equal", xticks=[], yticks=[])
    plt.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voxel", type=float, default=0.02, help="in metres")
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--plot", default="points.png")
    options = parser.parse_args()

    coordinates, colours = scan.voxels(options.voxel)
    labels = torch.from_numpy(is_floor(coordinates, options.voxel)).long()
    is_learnt = torch.from_numpy(np.arange(len(labels)) % 50 == 0)
    x = spconv.SparseConvTensor(
        torch.ones(len(labels), 1), torch.from_numpy(coordinates), coordinates.max(0)[1:] + 1, 1
    )

    torch.manual_seed(0)
    model = UNet(1, 2)
    optimizer, start = torch.optim.Adam(model.parameters(), 3e-3), time.perf_counter()
    for _ in range(options.updates):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x)[is_learnt], labels[is_learnt]).backward()
        optimizer.step()
    print(f"{options.updates} updates on {len(labels)} sites took {time.perf_counter() - start:.1f} s")

    with torch.no_grad():
        found = model.eval()(x).argmax(1)
    draw(coordinates, colours, found.bool().numpy(), options.plot)
    print(f"drew {options.plot}; {labels[~is_learnt].float().mean():.0%} of the other sites are floor")
    print(f"accuracy there: {(found == labels)[~is_learnt].float().mean():.3f}")


if __name__ == "__main__":
    main()
