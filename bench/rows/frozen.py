"""Whole models under `sparsenn.torch.freeze`, with pretrained weights, on real text or photographs.

The U-Net's weights are random, and its norms are fitted to the photographs.
"""

import re
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parent.parent)

import engines
import mobilenet
import sparsenn.torch
import unet
from harness import Inexact, Sides, row
from rows import pretrained
from rows.pretrained import MINILM, inference, load, photographs

SORTED_BATCHES = 4


def _classifier(name, batch):
    return inference(load("AutoModelForImageClassification", name), photographs(batch))


def _pruned(share, build, *args):
    """Each layer by magnitude, but for a stem that reads three channels."""
    workload = build(*args)
    for layer in workload.model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.shape[1] > 3:
            sizes = layer.weight.data.abs()
            layer.weight.data[sizes <= sizes.flatten().kthvalue(int(share * sizes.numel())).values] = 0
    return workload


_resnet, _minilm = partial(_classifier, "microsoft/resnet-50"), pretrained.minilm
# name: (floor, whether the README shows it, a builder of its Workload).
MODELS = {
    "ResNet-50, frozen, batch 8": (1.2, True, partial(_resnet, 8)),
    "ResNet-50, frozen, one image": (1.05, True, partial(_resnet, 1)),
    "ResNet-18, frozen, batch 8": (1.15, False, partial(_classifier, "microsoft/resnet-18", 8)),
    "ViT-base, frozen, one image": (0.95, True, partial(_classifier, "google/vit-base-patch16-224", 1)),
    "MobileNetV2, frozen, one image": (0.9, True, lambda: inference(mobilenet.pretrained(), photographs(1))),
    "MobileNetV2, frozen, batch 8": (0.9, False, lambda: inference(mobilenet.pretrained(), photographs(8))),
    "U-Net, frozen, one image": (1.0, True, lambda: inference(unet.fitted_to(photographs(4)), photographs(1))),
    "MiniLM, frozen, 1 × 12 tokens": (0.9, True, partial(_minilm, 1, 12)),
    "MiniLM, frozen, 8 × 128 tokens": (1.0, False, partial(_minilm, 8, 128)),
    "T5-small encoder, frozen": (1.25, True, partial(pretrained.t5, 2, 512)),
    "MiniLM pruned by 74%, frozen, 8 × 24 tokens": (None, False, partial(_pruned, 0.74, _minilm, 8, 24)),
    "MiniLM pruned by 80%, frozen, 8 × 24 tokens": (1.3, False, partial(_pruned, 0.8, _minilm, 8, 24)),
    "MiniLM pruned by 95%, frozen, 8 × 24 tokens": (2.5, True, partial(_pruned, 0.95, _minilm, 8, 24)),
    "MiniLM pruned by 95%, frozen, 1 × 12 tokens": (1.3, False, partial(_pruned, 0.95, _minilm, 1, 12)),
    "ResNet-50 pruned by 90%, frozen, one image": (1.8, False, partial(_pruned, 0.9, _resnet, 1)),
    "DistilGPT-2, frozen, generating 16 tokens": (None, False, partial(pretrained.gpt2_text, 1)),
    "T5-small, frozen, generating 16 tokens": (None, False, partial(pretrained.t5_text, 1)),
}
_WITH_MEMORY = "ResNet-50, frozen, batch 8"


def _build(name):
    model, run, engine_peers = MODELS[name][2]()
    return model.eval(), torch.no_grad()(run), engine_peers


def _beside_int8(stock, frozen, inputs):
    """Return ONNX Runtime's int8 on a text model, with both sides' errors in the real tokens' hidden states."""
    call = partial(engines.as_int8_function(stock, **inputs), *[x.numpy() for x in inputs.values()])
    is_real = inputs["attention_mask"].bool()
    exact = stock(**inputs)[0][is_real]
    results = (torch.as_tensor(call()[0]), frozen(**inputs)[0])
    return Inexact(call, *[engines.relative_error([hidden[is_real]], [exact]) for hidden in results])


def whole_model(name):
    stock, run, engine_peers = _build(name)
    frozen, peers = sparsenn.torch.freeze(stock), {"PyTorch": lambda: run(stock)} | engine_peers()

    def check():
        for peer in peers.values():
            engines.assert_close_overall(run(frozen), peer())

    run(frozen)
    note = ""
    if name == _WITH_MEMORY and sys.platform == "linux":
        ours, theirs = (pretrained.peak(__file__, name, side) for side in ("sparsenn", "torch"))
        note = f"{name}: a call at a new size grows the process by {ours}, and by {theirs} without."
    inexact = _beside_int8(stock, frozen, engine_peers.keywords) if name.startswith("MiniLM pruned") else None
    return Sides(lambda: run(frozen), peers, check=check, note=note, inexact=inexact)


def _sentences():
    """The first 32 sentences of ordinary length in a part of Python's language reference."""
    return re.findall(r"(?<=\. )[A-Z][^.*=]{60,180}\.", " ".join(topics["types"].split()))[:32]


def padded(peer_batches):
    """We get one padded batch. The peers get it too, or its sentences sorted by length into several batches."""
    stock, tokenizer = load("AutoModel", MINILM).eval(), load("AutoTokenizer", MINILM)
    frozen, texts = sparsenn.torch.freeze(stock, skip_padding=True), _sentences()
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    is_real = inputs["attention_mask"].bool()
    groups = is_real.sum(1).argsort().chunk(peer_batches) if peer_batches > 1 else [torch.arange(len(texts))]
    batches = [dict(tokenizer([texts[at] for at in group], padding=True, return_tensors="pt")) for group in groups]
    calls = [
        {"PyTorch": partial(torch.no_grad()(stock), **batch)} | engines.as_peers(stock, **batch) for batch in batches
    ]
    peers = {name: lambda name=name: [each[name]() for each in calls] for name in calls[0]}

    def check():
        found = frozen(**inputs)
        for peer in peers.values():
            for group, batch, theirs in zip(groups, batches, peer(), strict=True):
                expected = [torch.as_tensor(theirs[0])[batch["attention_mask"].bool()], theirs[1]]
                engines.assert_close_overall([found[0][group][is_real[group]], found[1][group]], expected)

    note = (
        f"The 32 sentences are padded to {is_real.shape[1]} tokens, and {1 - is_real.float().mean():.0%} are padding."
    )
    if peer_batches > 1:
        return Sides(lambda: frozen(**inputs), peers, check=check)
    return Sides(lambda: frozen(**inputs), peers, check=check, note=note, inexact=_beside_int8(stock, frozen, inputs))


TABLES = {
    "frozen": [
        *[
            row(name, floor, whole_model, name, headline=shown, infers=True)
            for name, (floor, shown, _) in MODELS.items()
        ],
        row("MiniLM, frozen, 32 padded sentences", 1.5, padded, 1, headline=True, infers=True),
        row(
            f"MiniLM, frozen, 32 padded sentences, which the peers sort into {SORTED_BATCHES} batches",
            None,
            padded,
            SORTED_BATCHES,
            headline=True,
            infers=True,
        ),
    ]
}

if __name__ == "__main__":
    network, call, _ = _build(sys.argv[1])
    if sys.argv[2] == "sparsenn":
        network = sparsenn.torch.freeze(network)
    for count in (2, 3):  # so that capturing and packing are over, and a batch of any size is expected
        torch.no_grad()(network)(torch.zeros(count, 3, 224, 224))
    pretrained.print_growth(partial(call, network))
