"""The U-Net of `examples/points.py`, on a depth scan whose rows are shuffled. Its maps are made within each call.

spconv's answer is checked on one thread, since it has races on two. It is timed on both. It has no backward pass on
a CPU, so training races a loop of gather, matmul and `index_add` in PyTorch, which is given the maps.
"""

import copy
import sys
from functools import cache
from pathlib import Path

import numpy as np
import spconv.pytorch as their_library
import torch

import sparsenn
import sparsenn.torch.spconv as our_library
from engines import assert_close_overall
from harness import Sides, row

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import scan
from points import UNet

CLASSES = 20
voxels = cache(scan.voxels)


def _tensor(library, size):
    coordinates, colours = map(torch.from_numpy, voxels(size))
    return library.SparseConvTensor(colours, coordinates, (coordinates.amax(0)[1:] + 1).tolist(), 1)


def _on_one_thread(call):
    def run():
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return call()
        finally:
            torch.set_num_threads(threads)

    return run


def _against_spconv(ours, theirs, check):
    return Sides(ours, {"spconv": theirs, "spconv on one thread": _on_one_thread(theirs)}, check=check)


def inference(size, width):
    torch.manual_seed(0)
    theirs, ours = (UNet(3, CLASSES, width, library) for library in (their_library, our_library))
    for _ in range(20):  # so that the norms' statistics are those of this scan, and ReLU makes its usual zeros
        torch.no_grad()(ours)(_tensor(our_library, 4 * size))
    theirs.load_state_dict(ours.state_dict())
    run_ours = torch.no_grad()(lambda: ours.eval()(_tensor(our_library, size)))
    run_theirs = torch.no_grad()(lambda: theirs.eval()(_tensor(their_library, size)))
    return _against_spconv(
        run_ours, run_theirs, lambda: assert_close_overall([run_ours()], [_on_one_thread(run_theirs)()])
    )


def pair_rows(neighbors):
    """For each tap, the input rows and the output rows that it joins."""
    ranks, sides = neighbors._ranks, (neighbors._inputs, neighbors._outputs)
    return [
        [torch.from_numpy(side.rows[ranks[start : start + count]]) for side, start in zip(sides, starts, strict=True)]
        for *starts, count in neighbors._lists
    ]


class _GatherLoop(torch.autograd.Function):
    """With its backward pass written out, since autograd's would make a whole `dx` for each tap."""

    @staticmethod
    def forward(ctx, x, taps, pairs, sites):
        ctx.save_for_backward(x, taps)
        ctx.pairs, y = pairs, x.new_zeros(sites, taps.shape[2])
        for weight, (sources, targets) in zip(taps, pairs, strict=True):
            y.index_add_(0, targets, x.index_select(0, sources) @ weight)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, taps = ctx.saved_tensors
        dx, dtaps = torch.zeros_like(x) if ctx.needs_input_grad[0] else None, torch.empty_like(taps)
        for weight, dweight, (sources, targets) in zip(taps, dtaps, ctx.pairs, strict=True):
            upstream = dy.index_select(0, targets)
            torch.mm(x.index_select(0, sources).T, upstream, out=dweight)
            if dx is not None:
                dx.index_add_(0, sources, upstream @ weight.T)
        return dx, dtaps, None, None


def _by_gather_loops(model, x):
    """A copy of the model, whose convolutions know their pairs."""
    twin, maps = copy.deepcopy(model), copy.deepcopy(model)
    maps = maps.coarse(maps.fine(x)).indice_dict

    def replace(layer):
        neighbors = maps[layer.indice_key].neighbors
        neighbors = neighbors.transposed() if layer.inverse else neighbors
        pairs, indices = pair_rows(neighbors), torch.tensor(neighbors.coordinates)

        def forward(input):
            taps = layer.weight.flatten(1, -2).permute(1, 2, 0).contiguous()
            output = input.replace_feature(_GatherLoop.apply(input.features, taps, pairs, len(indices)))
            output.indices = indices
            return output

        layer.forward = forward

    for layer in twin.modules():
        if isinstance(layer, our_library.conv.SparseConvolution):
            replace(layer)
    return twin


def training(size, width):
    torch.manual_seed(0)
    model, labels = UNet(3, CLASSES, width), torch.from_numpy(voxels(size)[0][:, 2] % CLASSES).long()
    loops = _by_gather_loops(model, _tensor(our_library, size))

    def step(network):
        loss = torch.nn.functional.cross_entropy(network(_tensor(our_library, size)), labels)
        return loss.detach(), *torch.autograd.grad(loss, [*network.parameters()])

    def check():
        assert_close_overall(step(model), step(loops))

    return Sides(lambda: step(model), {"PyTorch, gather loop": lambda: step(loops)}, check=check)


def submanifold_map(size):
    x, sizes = _tensor(their_library, size), [[each] * 3 for each in (3, 1, 1, 1, 0)]
    coordinates, algorithm = x.indices.numpy(), their_library.ConvAlgo.Native

    def ours():
        return sparsenn.neighbor_map(coordinates, 3, spatial_shape=x.spatial_shape, submanifold=True)

    def theirs():
        return their_library.ops.get_indice_pairs(x.indices, 1, x.spatial_shape, algorithm, *sizes, subm=True)

    def check():
        _, pairs, counts = _on_one_thread(theirs)()
        for tap, rows in enumerate(pair_rows(ours())[:13]):  # spconv counts only the first half
            np.testing.assert_array_equal(*[np.unique(each, axis=1) for each in (rows, pairs[:, tap, : counts[tap]])])

    return _against_spconv(ours, theirs, check)


TABLES = {
    "points": [
        row("point-cloud U-Net, 77,000 sites, inference", 4, inference, 0.01, 32, headline=True),
        row("point-cloud U-Net, 77,000 sites, training step", 2.5, training, 0.01, 32, headline=True),
        row("3×3×3 submanifold map of 77,000 sites", 2, submanifold_map, 0.01),
        row("point-cloud U-Net of 16 and 32 channels, 5 mm voxels, inference", 4, inference, 0.005, 16),
        row("point-cloud U-Net of 96 and 192 channels, 2 cm voxels, inference", None, inference, 0.02, 96),
    ]
}
