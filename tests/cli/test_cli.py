"""The command line."""

import gzip
import itertools
import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import sparsenn
from sparsenn._cli import holding, plain, sweep
from sparsenn._cli.main import main
from sparsenn._ops.sampling import generated
from sparsenn._planning.spec import SPECS
from support import assert_close, dense, parts, python, random_array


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
        ops = {result["op"] for result in report["results"]}
        assert {"relu", "linear_backward", "max_pool2d"} <= ops
        assert not {"max_pool3d", "scaled_dot_product_attention"} & ops  # there is no shape, and no square mask
        assert {point["density"] for result in report["results"] for point in result["points"]} == {np.mean(x != 0)}
        assert bench(capsys, "max_pool2d", "--input", name, "--shape", "6,2,4,4")["dtype"] == "float64"


def test_every_format_gets_the_same_answer(capsys, rng):
    x = sp.random_array((3000, 2000), density=1e-4, rng=rng, format="csr")
    np.save("x.npy", x.toarray())
    np.savez("several.npz", labels=[1, 2], features=x.toarray())
    scipy.io.mmwrite("x.mtx", x)
    with open("x.mtx", "rb") as text, gzip.open("x.mtx.gz", "wb") as packed:
        packed.write(text.read())
    for source in ("x.npy", "several.npz --key features", "x.mtx", "x.mtx.gz"):
        report = bench(capsys, "relu", "--input", *source.split())
        assert report["input"]["bytes"] == {"dense": 8 * 6_000_000, "csr": 12 * x.nnz + 4 * 3001}
        assert min(report["input"]["convert_seconds"].values()) > 0
        for result in report["results"]:
            assert all(min(seconds.values()) > 0 for seconds in result["held"].values())
            assert result["points"][0]["density"] == x.nnz / 6_000_000


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (
            {"dense": 5.0, "csr": 1.0},
            "as CSR: that is 5× faster in 31× less memory, and converting to that pays after 3",
        ),
        ({"dense": 1.0, "csr": 3.0}, "dense: that is 3× faster in 31× more memory"),
        ({"dense": 1.0, "csr": 1.05}, "as CSR: the speed is about the same"),
        ({"csr": 1.0}, "as CSR: it takes 804 bytes, against 24.4 KiB dense"),
    ],
)
def test_the_verdict(seconds, expected):
    data = holding.Data(np.eye(50, 125, dtype=np.float32))
    data.nbytes["csr"], data.conversions = 804, {"dense": 1.0, "csr": 10.0}
    assert f"Hold it {expected}" in holding.Holding(data, seconds, {}, "").verdict


def test_each_plain_way_computes_what_the_op_does(rng):
    for spec, is_dense in itertools.product(SPECS.values(), (True, False)):
        if spec.name not in plain.WAYS or spec.name == "dropout":  # its mask is NumPy's
            continue
        forward = generated(spec, tuple(min(size, 12) for size in spec.samples.shape), 0.9, np.dtype(float), is_dense)
        calls = sweep.direction_calls(spec, forward, np.dtype(float), {"forward", "backward"}, {})
        for _, op, arguments in calls:
            call = holding.plain_call(op, arguments)
            expected = NotImplemented if call is None else call()
            if expected is NotImplemented:
                assert not is_dense or op is spec.backward
                continue
            for theirs, ours in zip(parts(expected), parts(op(**arguments)), strict=True):
                assert_close(dense(theirs).reshape(ours.shape), ours)


def test_wide_data_skips_what_does_not_fit_and_goes_on(capsys, rng):
    rows = np.arange(50_000)
    sp.save_npz("wide.npz", sp.csr_array((np.ones(50_000, np.float32), (rows, 4 * rows)), (50_000, 200_000)))
    sparsenn.set_memory_limit(8 * 2**30)
    assert main(["bench", "softmax", "relu", "linear", "--input", "wide.npz"]) == 0
    captured = capsys.readouterr()
    assert "skipped softmax" in captured.err
    assert "set_memory_limit" not in captured.err
    for text in ("~ marks an estimate", "weight of shape (256, 200000)", "need_dx=False", "Hold it as CSR"):
        assert text in captured.out


def test_the_plot_marks_the_users_density(capsys, rng, tmp_path):
    pytest.importorskip("matplotlib")
    np.save("x.npy", np.eye(20))
    bench(capsys, "relu", "--input", "x.npy", "--plot", "mine.svg")
    assert "your data, 5% nonzero" in (tmp_path / "mine.svg").read_text()


def test_compile_leaves_nothing_for_a_first_call(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "sparsenn", "compile", "relu", "dropout", "--dtype", "float64"]
    assert (
        "new kernels"
        in subprocess.run(command, env=os.environ | cache, check=True, capture_output=True, text=True).stdout
    )
    code = """
        import logging
        logging.basicConfig(level="INFO")  # a compilation would write to standard error
        for x in (np.ones((2000, 1000)), np.ones(3), sp.eye_array(3000, format="csr")):
            sparsenn.relu_backward(x, sparsenn.dropout(sparsenn.relu(x)))
    """
    python(code, env=cache)


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def truncated(path, save):
    save(path)
    path.write_bytes(path.read_bytes()[:-40])


MARKET = "%%MatrixMarket matrix coordinate real general\n"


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
        ("x.npz", lambda path: np.savez(path, a=[1], b=[2]), "holds 2 arrays; pass --key with one of a, b"),
        ("x.mtx", lambda path: path.write_text(MARKET + "3 3 2\n1 1 1.0\n"), "truncated"),
        ("x.mtx", lambda path: path.write_text(MARKET + "3 3 1\n9 1 1.0\n"), "out of bounds"),
        ("x.mtx", lambda path: path.write_text(MARKET + "3 3 1\n1 1 1,5\n"), "',' on line 3"),
        ("x.mtx.gz", lambda path: path.write_bytes(gzip.compress(MARKET.encode() * 9)[:-9]), "truncated"),
        ("x.gz", lambda path: path.write_bytes(gzip.compress(b"1,2")), "doesn't hold a Matrix Market"),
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
        ("relu --key x", "--key"),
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
