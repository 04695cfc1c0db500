"""Each example, at a small size, learns what it should."""

import re
import subprocess
import sys

import pytest

from support import ROOT

pytestmark = pytest.mark.slow


def run_example(name, *arguments):
    script = ROOT / "examples" / name
    output = subprocess.run([sys.executable, script, *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout
    return output, float(output.split()[-1])


def test_mnist():
    pytest.importorskip("mlxtend")
    output, accuracy = run_example("mnist.py")
    assert accuracy > 0.96
    assert re.search(r"conv2 +conv2d_backward +sparse +\d+% nonzero", output)


def test_sequence():
    pytest.importorskip("autograd")
    output, explained = run_example("sequence.py", "--length", "512")
    assert explained > 0.9
    assert "peak memory" in output


def test_graph():
    output, accuracy = run_example("graph.py", "--nodes", "4000")
    assert accuracy > 0.85
    assert "sparse path" in output


def test_classify():
    pytest.importorskip("transformers"), pytest.importorskip("skimage")
    output, difference = run_example("classify.py")
    assert re.search("chelsea: .*cat", output)
    assert difference < 1e-3


def test_embed():
    pytest.importorskip("transformers")
    output, difference = run_example("embed.py")
    assert re.search(r"nearest: Knead.*\nit computes \d+ of", output)
    assert difference < 1e-5


def test_points(tmp_path):
    pytest.importorskip("torch"), pytest.importorskip("skimage")
    _, accuracy = run_example("points.py", "--voxel", "0.03", "--plot", tmp_path / "floor.png")
    assert accuracy > 0.9
    assert (tmp_path / "floor.png").stat().st_size > 10_000


def test_serve():
    for package in ("onnx", "tokenizers", "huggingface_hub"):
        pytest.importorskip(package)
    output, similarity = run_example("serve.py")
    assert output.startswith("nearest: Knead")
    assert similarity > 0.4
