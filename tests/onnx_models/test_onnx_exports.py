"""Real files: small models from both of PyTorch's exporters, and MiniLM's published one."""

import warnings

import numpy as np
import pytest
from onnx_support import assert_same, normal, peer_of, reference_operators, sparsenn, traced

pytestmark = pytest.mark.slow
ATTENTION = "attention"


def texts(*lengths):
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    ids = np.random.default_rng(0).integers(100, size=mask.shape)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def images(*sizes):
    return [{"pixel_values": normal(batch, 3, height, width)} for batch, height, width in sizes]


def distilbert(transformers):
    config = transformers.DistilBertConfig(vocab_size=100, dim=32, n_layers=1, n_heads=2, hidden_dim=64)
    config.initializer_range = 0.2
    return transformers.DistilBertModel(config), [texts(9, 5), texts(1), texts(30, 2, 17)], (0, 1), ATTENTION


def vit(transformers):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, initializer_range=0.2, **sizes))
    return model, images((2, 32, 32), (1, 32, 32)), (0,), ATTENTION


def resnet(transformers):
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[32], depths=[2])
    return transformers.ResNetForImageClassification(config), images((2, 32, 40), (1, 19, 51)), (0, 2, 3), "Conv"


def mobile_unet(transformers):
    """A U-Net of one level around a block of MobileNetV2. It pads to any size, as the usual one does."""
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
            expansion = [nn.Conv2d(8, 48, 1), nn.ReLU6(), nn.Conv2d(48, 48, 3, padding=1, groups=48), nn.ReLU6()]
            self.inner = nn.Sequential(nn.MaxPool2d(2), *expansion, nn.ConvTranspose2d(48, 8, 2, 2))
            self.head = nn.Sequential(nn.Conv2d(16, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear"))

        def forward(self, pixel_values):
            skipped = self.stem(pixel_values)
            x = self.inner(skipped)
            x = nn.functional.pad(x, [0, skipped.shape[3] - x.shape[3], 0, skipped.shape[2] - x.shape[2]])
            return (self.head(torch.cat([skipped, x], 1)),)

    return Network(), images((2, 32, 40), (1, 19, 51)), (0, 2, 3), "ConvTranspose"


@pytest.mark.parametrize("dynamo", [False, True], ids=["script", "dynamo"])
@pytest.mark.parametrize("build", [distilbert, vit, resnet, mobile_unet])
def test_an_export_runs_with_no_reference_operator(build, dynamo, tmp_path):
    pytest.importorskip("onnxscript")
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, feeds, free_axes, step = build(pytest.importorskip("transformers"))
    names = list(feeds[0])

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, inputs):
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    axes = {name: {axis: f"size{axis}" for axis in free_axes} for name in names}
    free = {"dynamic_shapes": [list(axes.values())]} if dynamo else {"dynamic_axes": axes}
    example = [torch.from_numpy(array) for array in feeds[0].values()]
    path = tmp_path / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(FirstOutput().eval(), (example,), path, input_names=names, dynamo=dynamo, **free)

    session = sparsenn.onnx.InferenceSession(path)
    peer = peer_of(path)
    for feed in feeds:
        assert_same(session.run(None, feed), peer.run(None, feed))
    assert not reference_operators(session, feeds[0])
    assert step in [each.op for each in traced(session, feeds[0])]


def test_minilm_skips_its_padding():
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = sparsenn.onnx.InferenceSession(path, skip_padding=True)
    feed = texts(30, 2, 17)
    feed["token_type_ids"] = np.zeros_like(feed["input_ids"])
    is_real = feed["attention_mask"] == 1
    assert_same([session.run(None, feed)[0][is_real]], [peer_of(path).run(None, feed)[0][is_real]])
    assert not reference_operators(session, feed)
    decisions = traced(session, feed)
    assert [each.op for each in decisions].count(ATTENTION) == 6
    assert any(" of 90 tokens" in each.reason for each in decisions if each.op == "skip_padding")
