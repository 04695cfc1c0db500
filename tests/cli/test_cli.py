"""The command line."""

import gzip
import io
import itertools
import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

import sparsenn
from sparsenn._cli import holding, plain, precompile, sweep
from sparsenn._cli.arguments import all_ops
from sparsenn._cli.main import main
from sparsenn._cli.summary import summarise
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


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["csr", "dense"])
def test_every_op_in_both_directions(capsys, storage):
    report = bench(capsys, "--densities", "0,1%", "--storage", storage, "--threads", "3")
    assert (report["threads"], report["storage"]) == (3, storage)
    assert [result["op"] for result in report["results"]] == [
        name + suffix for name in all_ops() for suffix in ("", "_backward")
    ]
    for result in report["results"]:
        assert [point["density"] for point in result["points"]] == [0, 0.01]
        assert all(
            min(point["seconds"].values()) > 0 and point["chosen"] in ("dense", "sparse") for point in result["points"]
        )


@pytest.mark.parametrize("encoding", ["cp1251", "ascii"])
def test_output_survives_an_encoding_that_lacks_its_characters(monkeypatch, encoding):
    screen = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setattr("sparsenn._cli.info.cpu_name", lambda: "2× 中")
    assert main(["info"]) == 0
    assert rb"2x \u4e2d" in screen.buffer.getvalue()


def test_an_old_pytorch_is_named_and_does_not_stop_compiling(tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.12.1+cpu'")
    code = """
        import sys
        from sparsenn._cli import warm_ups
        assert "torch" not in sys.modules
        try:
            import sparsenn.torch
        except ImportError as error:
            print(error)
    """
    refusal = python(code, cwd=tmp_path)
    assert refusal.startswith("sparsenn.torch needs PyTorch 2.13 or later, but 2.12.1+cpu is installed")


def test_the_main_ops_come_first():
    assert sorted(all_ops()) == sorted(SPECS)
    assert all_ops()[0] == "max_pool1d"
    assert all_ops()[6:10] == ["relu", "dropout", "softmax", "scaled_dot_product_attention"]


@pytest.mark.parametrize("storage", ["csr", "dense"])
def test_the_output_says_what_the_dense_path_includes(capsys, storage):
    assert main(["bench", "relu", "--shape", "8,8", "--densities", "10%", "--storage", storage]) == 0
    assert ("includes making the CSR input dense" in capsys.readouterr().out) == (storage == "csr")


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
    assert main(["bench", "softmax", "relu", "linear", "--input", "wide.npz", "--verbose"]) == 0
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


@pytest.mark.slow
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


def test_several_ops_get_a_row_each_and_a_conclusion(capsys):
    command = ["bench", "relu", "dropout_backward", "--shape", "40,50", "--densities", "1%,1"]
    assert main(command) == 0
    brief = capsys.readouterr().out
    assert [line.split()[0] for line in brief.splitlines()[5:8]] == ["op", "relu", "dropout"]
    assert "The sparse path wins" in brief
    assert "density " not in brief
    assert main([*command, "--verbose"]) == 0
    assert capsys.readouterr().out.count("density      dense") == 3


def test_the_summarys_figures():
    def swept(op, choices, has_two_paths=True):
        times = {density: {"dense": 1.0, "sparse": 10 * density} for density in (0.001, 0.01, 1.0)}
        points = [
            sweep.Point(density, seconds | {"auto": seconds[chosen]}, chosen, (), has_two_paths)
            for (density, seconds), chosen in zip(times.items(), choices.split(), strict=True)
        ]
        return sweep.Sweep(op, (), points)

    relu = [swept("relu", "sparse sparse dense"), swept("relu_backward", "sparse dense dense")]
    text = " ".join(summarise({"relu": relu, "gelu": [swept("gelu", "dense dense dense", False)]}).split())
    assert "relu 10% 100× good 10% 100× 10× slow gelu one path - good The" in text
    assert "wins in 2 of these 3 calls, typically below 10% nonzeros" in text
    assert "auto chose well at 8 of 9 points, and worst in relu_backward at 1%" in text


@pytest.mark.parametrize(
    ("shape", "arguments", "op", "assumed"),
    [
        ((6, 20), "", "linear", "x of shape (512, 20)"),
        ((6, 20), "linear --shape 3,20,6 --storage csr", "linear", "x of shape (3, 20)"),
        ((6, 2, 3), "", "conv1d", "x of shape (8, 2, 1024)"),
        ((6, 2, 3, 1), "conv2d --shape 1,4,5,5 --storage csr", "conv2d", "padding=(1, 0), groups=2"),
        ((6, 18), "conv2d --shape 1,2,5,5", "conv2d", "weight_shape=(6, 2, 3, 3)"),
    ],
)
def test_the_array_as_a_weight(capsys, rng, shape, arguments, op, assumed):
    np.save("w.npy", weight := random_array(rng, shape, 0.3).astype(np.float32))
    report = bench(capsys, *arguments.split(), "--input", "w.npy", "--role", "weight")
    ops = [op, "conv_transpose1d"] if op == "conv1d" else [op]
    assert [result["op"] for result in report["results"]] == [name + end for name in ops for end in ("", "_backward")]
    assert report["input"]["bytes"]["csr"] == 8 * np.count_nonzero(weight) + 4 * 7
    for result in report["results"][:2]:
        assert assumed in result["assumed"]
        assert result["points"][0]["density"] == pytest.approx(np.mean(weight != 0))
        assert min(times["sparsenn"] for times in result["held"].values()) > 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("linear --shape 3,6,20", "must be N,20,6"), ("conv2d", "must have 4 axes"), ("conv1d --shape 1,3,9", "3 axes")],
)
def test_a_weight_that_does_not_fit(capsys, arguments, cause):
    np.save("w.npy", np.ones((6, 20)))
    assert main(["bench", *arguments.split(), "--input", "w.npy", "--role", "weight"]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("name", SPECS)
def test_compile_can_make_each_ops_calls(name):
    """Only CI compiles every route."""
    spec = SPECS[name]
    small = replace(spec, samples=spec.samples._replace(shape=tuple(min(size, 8) for size in spec.samples.shape)))
    calls = list(precompile._sample_calls(small, np.dtype(np.float32)))
    assert {op for op, _ in calls} == {spec.forward, spec.backward}
    assert all(precompile._is_valid(op, given) for op, given in calls)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("relu --key x", "--key"),
        ("linear --role weight", "--input, which is missing"),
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
