"""`sparsenn.onnx` and the engines on the same file, with real text or photographs.

MiniLM is `onnx/model.onnx` of `Xenova/all-MiniLM-L6-v2`, and the others are PyTorch's exports. Rows with padding use
`skip_padding`, and compare the real tokens.
"""

import io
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
from harness import Sides, row
from rows.frozen import _sentences
from rows.pretrained import MINILM, _tokens, load, photographs

REQUESTS = 200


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


def _race(path, feeds, *, skip_padding=False):
    """Each side answers every feed in turn."""
    names = list(feeds[0])
    shapes = [array.shape for array in feeds[0].values()] if len(feeds) == 1 else None
    session = sparsenn.onnx.InferenceSession(path, skip_padding=skip_padding)
    functions = {name: start(path, names, torch.get_num_threads(), shapes) for name, start in engines.ENGINES.items()}

    def theirs(function):
        for feed in feeds:
            function(*feed.values())

    def ours():
        if len(feeds) > 1:
            sparsenn.set_num_threads(sparsenn.get_num_threads())  # drops our plans, so that each shape is new again
        for feed in feeds:
            session.run(None, feed)

    def check():
        for feed in feeds[:: len(feeds) // 10 or 1]:
            compared = feed["attention_mask"] == 1 if skip_padding else ...
            found = session.run(None, feed)[0][compared]
            for function in functions.values():
                engines.assert_close_overall([found], [function(*feed.values())[0][compared]])

    return Sides(ours, {name: partial(theirs, function) for name, function in functions.items()}, check=check)


def minilm(batch, length, pruned=0.0):
    return _race(_pruned_file(pruned) if pruned else _minilm_file(), [_arrays(_tokens(MINILM, length, batch))])


def padded_sentences():
    tokens = load("AutoTokenizer", MINILM)(_sentences(), padding=True, return_tensors="pt")
    return _race(_minilm_file(), [_arrays(tokens)], skip_padding=True)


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
    return _race(_minilm_file(), feeds, skip_padding=True)


def _exported(model, x):
    return _race(engines.export(model, x), [{"input0": x.numpy()}])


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
import sys
import numpy as np
import {module} as ort

options = ort.SessionOptions()
options.intra_op_num_threads = 2
ids = np.arange(1000, 1012)[None]
feed = dict(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
np.save(sys.stdout.buffer, ort.InferenceSession(sys.argv[1], options).run(None, feed)[0])
if sys.platform == "linux":
    print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
"""


def first_answer():
    """OpenVINO takes longer to start than ONNX Runtime."""
    path = _minilm_file()

    def start(module):
        command = [sys.executable, "-c", _FIRST_ANSWER.format(module=module), path]
        return subprocess.run(command, check=True, capture_output=True)

    def answer(module):
        return np.load(io.BytesIO(start(module).stdout))

    answer("sparsenn.onnx")  # fills the kernel cache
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
        row("MiniLM, ONNX, from a process's start to its first answer", 0.2, first_answer),
    ]
}
CAPTIONS = {"onnx": __doc__.strip()}
