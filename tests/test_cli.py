"""The command line."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp

from sparsenn._cli import sweep
from sparsenn._cli.main import main
from sparsenn._planning.spec import SPECS
from support import random_array


@pytest.fixture(autouse=True)
def _quick(monkeypatch, tmp_path):
    monkeypatch.setattr(sweep, "_POINT_SECONDS", 1e-4)
    monkeypatch.chdir(tmp_path)


def bench(capsys, *arguments):
    assert main(["bench", "--json", *arguments]) == 0
    return json.loads(capsys.readouterr().out)


def test_info():
    output = subprocess.run(
        [sys.executable, "-m", "sparsenn", "info"], check=True, capture_output=True, text=True
    ).stdout
    assert all(
        f"{name}:" in output
        for name in ("sparsenn", "Numba", "CPU", "vector width", "threads", "cache folder", "costs")
    )


@pytest.mark.parametrize("storage", ["csr", "dense"])
def test_every_op_in_both_directions(capsys, storage):
    report = bench(capsys, "--densities", "0,1%", "--storage", storage, "--threads", "3")
    assert (report["threads"], report["storage"]) == (3, storage)
    assert [result["op"] for result in report["results"]] == [
        name + suffix for name in SPECS for suffix in ("", "_backward")
    ]
    for result in report["results"]:
        assert [point["density"] for point in result["points"]] == [0, 0.01]
        assert all(
            min(point["seconds"].values()) > 0 and point["chosen"] in ("dense", "sparse") for point in result["points"]
        )


def test_the_table(capsys):
    assert (
        main(["bench", "attention_backward", "--shape", "1x2x70x8", "--dtype", "float64", "--densities", "0.1", "1"])
        == 0
    )
    captured = capsys.readouterr()
    assert all(
        text in captured.out
        for text in ("float64", "attention_backward (1, 2, 70, 8)", "auto chose", "10%", "crossover")
    )
    assert "[1/1]" in captured.err


def test_the_crossover_is_interpolated():
    points = [sweep.Point(density, {"dense": 1.0, "sparse": 10 * density}, "dense") for density in (0.001, 0.01, 1.0)]
    assert sweep.Sweep("op", (), points).crossover == pytest.approx(0.1)
    assert sweep.Sweep("op", (), points[:2]).verdict == "no crossover: sparse wins at every density tried"


def test_plot(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    bench(capsys, "relu", "--shape", "50,50", "--plot", "sweep.png")
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_the_users_own_array(capsys, rng):
    x = random_array(rng, (6, 32), 0.3)
    np.save("dense.npy", np.asfortranarray(x.astype(">f8")))
    np.savez("one.npz", x)
    sp.save_npz("sparse.npz", sp.csc_matrix(x))
    for name in ("dense.npy", "one.npz", "sparse.npz"):
        report = bench(capsys, "--input", name)
        assert len(report["results"]) == 14  # no 3-D pooling without a shape, and no square mask
        assert {point["density"] for result in report["results"] for point in result["points"]} == {np.mean(x != 0)}
        assert bench(capsys, "max_pool2d", "--input", name, "--shape", "6,2,4,4")["dtype"] == "float64"


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def truncated(path, save):
    save(path)
    path.write_bytes(path.read_bytes()[:-40])


def malformed(path):
    np.savez(path, format=b"csr", shape=(2, 2), data=[1.0], indices=[7], indptr=[0, 1, 1])


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("x.npy", lambda path: None, "No such file"),
        ("x.npy", lambda path: path.mkdir(), "can't be read"),
        ("x.npy", lambda path: path.touch(), "is empty"),
        ("x.csv", lambda path: path.write_text("1,2\n"), "not a .npy or .npz"),
        ("x.npy", lambda path: truncated(path, lambda p: np.save(p, np.ones(99))), "truncated"),
        ("x.npz", lambda path: truncated(path, lambda p: sp.save_npz(p, sp.eye_array(9))), "truncated"),
        ("x.npy", lambda path: path.write_bytes(pickle.dumps(Trap())), "pickle"),
        ("x.npy", lambda path: np.save(path, np.array([Trap()])), "pickle"),
        ("x.npz", lambda path: np.savez(path, np.array([Trap()])), "pickle"),
        ("x.npz", lambda path: np.savez(path, a=[1], b=[2]), "holds 2 arrays"),
        ("x.npz", malformed, "malformed"),
        ("x.npy", lambda path: np.save(path, np.ones(3, complex)), "complex"),
        ("x.npy", lambda path: np.save(path, 1.0), "has shape ()"),
        ("x.npy", lambda path: np.save(path, np.ones(5)), "must have shape"),
    ],
)
def test_a_bad_input_file_gets_one_line(name, write, cause, tmp_path, capsys):
    write(tmp_path / name)
    assert main(["bench", "max_pool2d", "--input", name]) == 1
    (line,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith("[1/1]"))
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("conv", "there is no op 'conv'"),
        ("linear --shape 3,4", "--shape must be N,in,out"),
        ("relu --shape 9999999,9999999", "memory limit"),
        ("relu --shape 3,0", "positive integers"),
        ("relu --densities 5", "from 0 to 1"),
        ("relu --threads 0", "positive integer"),
        ("relu --plot nowhere/x.png", "--plot"),
    ],
)
def test_bad_arguments(arguments, cause, capsys):
    with pytest.raises(SystemExit) as exit_info:
        raise SystemExit(main(["bench", *arguments.split()]))
    assert exit_info.value.code in (1, 2)
    assert cause in capsys.readouterr().err
