"""`sparsenn profile`."""

import importlib.util
import json

import numpy as np
import pytest
from onnx_support import encoder, model_of, normal, onnx, session_of, tokens

from sparsenn._cli.main import main


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr("sparsenn.onnx._profile.BUDGET_SECONDS", 1e-3)
    monkeypatch.chdir(tmp_path)
    onnx.save(encoder(), "encoder.onnx")


def test_made_up_inputs_are_said_to_be(capsys):
    assert main(["profile", "encoder.onnx"]) == 0
    output = capsys.readouterr().out
    assert output.startswith("Verdict: a call takes")
    assert "densities mean little" in output
    assert "ids (1, 32)" in output  # the model has too few positions for 128
    assert "attention" in output
    assert ("ONNX Runtime (" in output) == bool(importlib.util.find_spec("onnxruntime"))


def test_real_inputs_show_their_padding(capsys):
    np.savez("inputs.npz", **tokens(30, 2, 9, 1))
    assert main(["profile", "encoder.onnx", "inputs.npz", "--skip-padding", "--precision", "float32"]) == 0
    output = capsys.readouterr().out
    assert "42 of 120" in output
    assert "mean little" not in output


@pytest.mark.parametrize("can_gain", [False, True])
def test_int16_shows_its_error_beside_its_gain(can_gain, capsys, monkeypatch):
    monkeypatch.setattr("sparsenn.onnx._profile.multiplies_faster", lambda: can_gain)
    np.savez("inputs.npz", **tokens(30, 2))
    assert main(["profile", "encoder.onnx", "inputs.npz", "--precision", "int16", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    rounded, exact = (
        session_of(encoder(), precision=each).run(None, tokens(30, 2))[0] for each in ("int16", "float32")
    )
    error = np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
    assert report["errors"] == {"y": pytest.approx(error, rel=1e-3)}
    assert "float32 (" in report["verdict"]
    assert f"{100 * error:.2g}% in y" in report["verdict"]
    assert any("no faster than floats" in note for note in report["notes"]) != can_gain
    assert [step["precision"] for step in report["steps"] if step["precision"]] == ["int16", "int16"]


def test_json_has_each_steps_densities_path_and_times(capsys):
    pruned = normal(64, 64) * (np.arange(64) % 8 == 0).astype(np.float32)
    graph = "(float[N, 64] x) => (float[N, 64] y) { a = MatMul(x, w) b = Relu(a) y = Hardmax(b) }"
    onnx.save(model_of(graph, w=pruned), "pruned.onnx")
    np.savez("inputs.npz", x=normal(16, 64))
    assert main(["profile", "pruned.onnx", "inputs.npz", "--json", "--threads", "1"]) == 0
    report = json.loads(capsys.readouterr().out)
    product, hardmax = report["steps"]
    assert (product["operators"], product["path"], hardmax["path"]) == (["MatMul", "Relu"], "sparse", "reference")
    assert (product["input_density"], product["weight_density"]) == (1, 1 / 8)
    assert min(product["seconds"], product["seconds_without_skipping"], *report["seconds"].values()) > 0
    assert report["threads"] == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["inputs.npz"], "isn't an ONNX model"),
        (["encoder.onnx", "encoder.onnx"], "numpy.savez"),
        (["encoder.onnx", "inputs.npz"], "lacks the inputs ['mask']"),
    ],
)
def test_an_error_is_one_line(arguments, message, capsys):
    np.savez("inputs.npz", ids=tokens(3)["ids"])
    assert main(["profile", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
