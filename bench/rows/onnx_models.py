"""`sparsenn.onnx` and the engines on the same file, with real text or photographs.

MiniLM is `onnx/model.onnx` of `Xenova/all-MiniLM-L6-v2`, and the others are PyTorch's exports. Rows with padding use
`skip_padding`, and compare the real tokens.
"""

import io
import os
import subprocess
import sys
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import onnx
import torch
from torch import nn

import engines
import mobilenet
import sparsenn.onnx
from harness import Inexact, Sides, row
from rows.frozen import _sentences
from rows.frozen_layers import int16_floor
from rows.pretrained import MINILM, _tokens, load, photographs
from sparsenn._runtime import settings

REQUESTS = 200
DISTILBERT = "distilbert/distilbert-base-uncased"
MOST_ERROR = {"float32": 1e-3, "int16": 2e-3}  # relative, of the first output


def _minilm_file():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def _pruned_file(share):
    """Each matrix of a product, by magnitude."""
    model = onnx.load(_minilm_file())
    multiplied = {name for node in model.graph.node if node.op_type == "MatMul" for name in node.input}
    for tensor in model.graph.initializer:
        if tensor.name in multiplied:
            weight = onnx.numpy_helper.to_array(tensor)
            tensor.raw_data = np.where(abs(weight) > np.quantile(abs(weight), share), weight, 0).tobytes()
    engines.EXPORTS.mkdir(parents=True, exist_ok=True)
    path = engines.EXPORTS / f"MiniLM-pruned-{share}.onnx"
    onnx.save(model, path)
    return str(path)


def _arrays(tensors):
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _race(path, feeds, *, skip_padding=False, precision="float32", shows_int8=False):
    """Each side answers every feed in turn."""
    names = list(feeds[0])
    threads = torch.get_num_threads()
    shapes = [array.shape for array in feeds[0].values()] if len(feeds) == 1 else None
    session = sparsenn.onnx.InferenceSession(path, skip_padding=skip_padding, precision=precision)
    functions = {name: start(path, names, threads, shapes) for name, start in engines.ENGINES.items()}
    checked_feeds = feeds[:: len(feeds) // 10 or 1]

    def theirs(function):
        for feed in feeds:
            function(*feed.values())

    def ours():
        if len(feeds) > 1:  # each shape must be new again
            session._settings.workspace.plans.clear()
            settings.changed()
        for feed in feeds:
            session.run(None, feed)

    def first_outputs(function):
        """For each of the checked feeds, without its padding."""
        outputs = [function(*feed.values())[0].copy() for feed in checked_feeds]
        if skip_padding:
            return [output[feed["attention_mask"] == 1] for output, feed in zip(outputs, checked_feeds, strict=True)]
        return outputs

    found = first_outputs(lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True))))

    def check():
        for function in functions.values():
            errors = [engines.relative_error([a], [b]) for a, b in zip(found, first_outputs(function), strict=True)]
            assert all(error <= MOST_ERROR[precision] for error in errors), errors

    sides = Sides(ours, {name: partial(theirs, function) for name, function in functions.items()}, check=check)
    if shows_int8 or precision == "int16":
        int8 = engines.in_dynamic_int8(path, names, threads)
        exact = first_outputs(functions["ONNX Runtime"])
        errors = [engines.relative_error(outputs, exact) for outputs in (first_outputs(int8), found)]
        sides.inexact = Inexact(partial(theirs, int8), *errors)
    return sides


def minilm(batch, length, pruned=0.0, precision="float32"):
    path = _pruned_file(pruned) if pruned else _minilm_file()
    return _race(path, [_arrays(_tokens(MINILM, length, batch))], precision=precision, shows_int8=pruned > 0)


def padded_sentences(precision="float32"):
    tokens = load("AutoTokenizer", MINILM)(_sentences(), padding=True, return_tensors="pt")
    return _race(_minilm_file(), [_arrays(tokens)], skip_padding=True, precision=precision, shows_int8=True)


def random_requests():
    """A request's first text has its full length, and each of the others any length from 4 tokens to that."""
    rng = np.random.default_rng(0)
    text = np.array(load("AutoTokenizer", MINILM)(" ".join(topics["types"].split()), verbose=False)["input_ids"])
    feeds = []
    for _ in range(REQUESTS):
        batch = rng.integers(1, 17)
        length = rng.integers(4, 101)
        lengths = np.append(length, rng.integers(4, length + 1, batch - 1))
        mask = (np.arange(length) < lengths[:, None]).astype(np.int64)
        ids = text[rng.integers(len(text) - length, size=(batch, 1)) + np.arange(length)] * mask
        feeds.append({"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)})
    return _race(_minilm_file(), feeds, skip_padding=True, shows_int8=True)


def _exported(model, *inputs, precision="float32"):
    feed = {f"input{number}": x.numpy() for number, x in enumerate(inputs)}
    return _race(engines.export(model, *inputs), [feed], precision=precision)


def vit_in_int16():
    classifier = load("AutoModelForImageClassification", "google/vit-base-patch16-224")
    return _exported(classifier.vit, photographs(1), precision="int16")


def distilbert_in_int16():
    tokens = _tokens(DISTILBERT, 100, 1)
    return _exported(load("AutoModel", DISTILBERT), tokens["input_ids"], tokens["attention_mask"], precision="int16")


def resnet():
    return _exported(load("AutoModelForImageClassification", "microsoft/resnet-50"), photographs(1))


def mobilenet_v2(batch):
    return _exported(mobilenet.pretrained(), photographs(batch))


def relu_layers():
    torch.manual_seed(0)
    layers = [nn.Linear(420, 420) for _ in range(10)]
    for layer in layers:
        nn.init.kaiming_normal_(layer.weight)  # so that the input still matters in the last layer
    return _exported(nn.Sequential(*[each for layer in layers for each in (layer, nn.ReLU())]), torch.randn(1, 420))


_FIRST_ANSWER = """
import os, sys
import numpy as np
import {module} as ort

options = ort.SessionOptions()
options.intra_op_num_threads = 2
ids = np.arange(1000, 1012)[None]
feed = dict(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
np.save(sys.stdout.buffer, ort.InferenceSession(sys.argv[1], options).run(None, feed)[0])
if sys.platform == "linux":
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
sys.stdout.flush()
os._exit(0)  # shutting down comes after the answer
"""


def first_answer():
    """OpenVINO takes longer to start than ONNX Runtime. Both sides have their bytecode cached, as after pip."""
    path = _minilm_file()
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(engines.EXPORTS / "bytecode")}

    def start(module):
        command = [sys.executable, "-c", _FIRST_ANSWER.format(module=module), path]
        return subprocess.run(command, check=True, capture_output=True, env=environment)

    def answer(module):
        return np.load(io.BytesIO(start(module).stdout))

    for module in ("sparsenn.onnx", "onnxruntime"):  # fills the caches
        answer(module)
    note = ""
    if sys.platform == "linux":
        ours, theirs = (int(start(module).stderr.split()[-1]) / 1024 for module in ("sparsenn.onnx", "onnxruntime"))
        note = f"Up to MiniLM's first answer, a process peaks at {ours:.0f} MiB, and at {theirs:.0f} with ONNX Runtime."
    return Sides(partial(answer, "sparsenn.onnx"), {"ONNX Runtime": partial(answer, "onnxruntime")}, note=note)


model_row = partial(row, infers=True)
TABLES = {
    "onnx": [
        model_row("MiniLM, ONNX, 1 × 12 tokens", 1.0, minilm, 1, 12, headline=True),
        model_row("MiniLM, ONNX, 8 × 128 tokens", 0.95, minilm, 8, 128),
        model_row("MiniLM, ONNX, 32 padded sentences", 1.6, padded_sentences, headline=True),
        model_row(f"MiniLM, ONNX, {REQUESTS} requests of new shapes", 1.4, random_requests, headline=True),
        model_row("ResNet-50, ONNX, one image", 1.2, resnet, headline=True),
        model_row("MobileNetV2, ONNX, one image", 0.9, mobilenet_v2, 1),
        model_row("MobileNetV2, ONNX, batch 8", 0.9, mobilenet_v2, 8),
        model_row("ten ReLU layers of width 420, ONNX, one sample", 1.2, relu_layers),
        model_row("MiniLM pruned by 95%, ONNX, 8 × 24 tokens", 3.0, minilm, 8, 24, pruned=0.95),
        model_row(
            "MiniLM, ONNX, int16, 8 × 128 tokens", int16_floor(avx2=1.25, vnni=1.5), minilm, 8, 128, precision="int16"
        ),
        model_row("ViT-base, ONNX, int16, one image", int16_floor(avx2=1.25, vnni=1.5), vit_in_int16),
        model_row("DistilBERT, ONNX, int16, 1 × 100 tokens", int16_floor(avx2=1.3, vnni=1.5), distilbert_in_int16),
        model_row(
            "MiniLM, ONNX, int16, 32 padded sentences", int16_floor(avx2=2.3, vnni=2.8), padded_sentences, "int16"
        ),
        row("MiniLM, ONNX, from a process's start to its first answer", 0.2, first_answer),
    ]
}
CAPTIONS = {"onnx": __doc__.strip()}
