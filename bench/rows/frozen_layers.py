"""`sparsenn.freeze` on channels-last arrays. ResNet-50 is its 53 convolutions as frozen layers, called one by one on
photographs, against the whole network in the engines. Without its ReLUs, the same layers read no zeros."""

from functools import partial

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

import engines
import sparsenn
from harness import Sides, row
from rows.pretrained import load, photographs
from sparsenn_kernels.lang import target


def _against_engines(ours, module, x):
    """`ours` takes and gives channels last, and the peers channels first."""
    peers = {"PyTorch": lambda: [torch.no_grad()(module)(x)]} | engines.as_peers(module.eval(), x)
    array = x.movedim(1, -1).contiguous().numpy()

    def check():
        for peer in peers.values():
            engines.assert_close_overall([torch.from_numpy(ours(array)).movedim(-1, 1)], peer())

    return Sides(partial(ours, array), peers, check=check)


def _frozen(unit, activation):
    conv = fuse_conv_bn_eval(unit.convolution, unit.normalization)
    arguments = conv.weight.detach().numpy(), conv.bias.detach().numpy(), conv.stride, conv.padding
    return sparsenn.freeze(sparsenn.conv2d, *arguments, channels_last=True, activation=activation)


def _resnet():
    return load("AutoModelForImageClassification", "microsoft/resnet-50").eval().resnet


class _Convolutions(nn.Module):
    def __init__(self, resnet):
        super().__init__()
        self.embedder, self.stages = resnet.embedder, nn.Sequential(*resnet.encoder.stages)

    def forward(self, x):
        return self.stages(self.embedder(x))


def convolutions(batch, activation):
    network = _Convolutions(_resnet())
    for module in network.modules():
        if activation is None and hasattr(module, "activation"):
            module.activation = nn.Identity()
    stem, blocks = _frozen(network.embedder.embedder, activation), []
    for block in [block for stage in network.stages for block in stage.layers]:
        shortcut = None if isinstance(block.shortcut, nn.Identity) else _frozen(block.shortcut, None)
        blocks.append((shortcut, *[_frozen(unit, activation) for unit in block.layer]))

    def ours(x):
        x = sparsenn.max_pool2d(stem(x), 3, 2, 1, channels_last=True)
        for shortcut, narrow, spatial, widen in blocks:
            x = widen(spatial(narrow(x)), residual=shortcut(x) if shortcut else x)
        return x

    return _against_engines(ours, network, photographs(batch))


def stem():
    """With its pool, which spares the engines most of their change of layout."""
    embedder = _resnet().embedder
    layer = _frozen(embedder.embedder, "relu")
    return _against_engines(
        lambda x: sparsenn.max_pool2d(layer(x), 3, 2, 1, channels_last=True), embedder, photographs(8)
    )


def int16_floor(*, avx2, vnni):
    """Return the floor for this CPU. There is none for AVX-512 without VNNI, or for Arm."""
    features = set(target.cpu()[2].split(","))
    if features & {"+avx512vnni", "+avxvnni"}:
        return vnni
    return avx2 if "+avx2" in features and "+avx512f" not in features else None


def linear(rows, precision="float32"):
    dense = load("AutoModel", "sentence-transformers/all-MiniLM-L6-v2").encoder.layer[0].intermediate.dense
    arrays = dense.weight.detach().numpy(), dense.bias.detach().numpy()
    layer = sparsenn.freeze(sparsenn.linear, *arrays, activation="gelu", precision=precision)
    return _against_engines(layer, nn.Sequential(dense, nn.GELU()).eval(), torch.randn(rows, 384))


TABLES = {
    "frozen layers": [
        row("ResNet-50's frozen layers, batch 8", 1.25, convolutions, 8, "relu"),
        row("ResNet-50's frozen layers, one image", 1.1, convolutions, 1, "relu"),
        row("ResNet-50's frozen layers without ReLUs, batch 8", 0.95, convolutions, 8, None),
        row("ResNet-50's frozen stem, batch 8", 0.95, stem),
        *[row(f"frozen linear and GELU, ({rows}, 384) to 1,536", 0.95, linear, rows) for rows in (1, 12, 192, 1024)],
        *[
            row(
                f"frozen int16 linear and GELU, ({rows}, 384) to 1,536",
                int16_floor(avx2=1.35, vnni=1.7),
                linear,
                rows,
                precision="int16",
                headline=True,
            )
            for rows in (1, 12, 192, 1024)
        ],
    ]
}
CAPTIONS = {"frozen layers": __doc__}
