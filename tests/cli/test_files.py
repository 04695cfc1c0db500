"""The files that `sparsenn bench --input` reads."""

import gzip
import pickle
import sys
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse as sp

from sparsenn._cli.console import UsageError
from sparsenn._cli.files import load_array
from sparsenn._cli.main import main
from support import dense

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta")
X = np.array([[0, 1.5, 0, 0], [-2, 0, 0, 0.25]], np.float32)  # exact in every float type


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file was unpickled",)


def truncated(path, save):
    save(path)
    path.write_bytes(path.read_bytes()[:-40])


MARKET = "%%MatrixMarket matrix coordinate real general\n"


def market(text):
    return lambda path: path.write_text(f"%%MatrixMarket matrix {text}")


def malformed(path):
    np.savez(path, format=b"csr", shape=(2, 2), data=[1.0], indices=[7], indptr=[0, 1, 1])


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("x.npy", lambda path: None, "No such file"),
        ("x.npy", lambda path: path.mkdir(), "can't be read"),
        ("x.npy", lambda path: path.touch(), "is empty"),
        ("x.csv", lambda path: path.write_text("1,2\n"), "unknown format; the formats that work are .npy, .npz"),
        ("x.npy", lambda path: truncated(path, lambda p: np.save(p, np.ones(99))), "truncated"),
        ("x.npz", lambda path: truncated(path, lambda p: sp.save_npz(p, sp.eye_array(9))), "truncated"),
        ("x.npy", lambda path: path.write_bytes(pickle.dumps(Trap())), "pickle"),
        ("x.npy", lambda path: np.save(path, np.array([Trap()])), "pickle"),
        ("x.npz", lambda path: np.savez(path, np.array([Trap()])), "pickle"),
        ("x.npz", lambda path: np.savez(path, a=[1], b=[2]), "holds 2 arrays; pass --key with one of a, b"),
        ("x.mtx", lambda path: path.write_text(MARKET + "3 3 2\n1 1 1.0\n"), "truncated"),
        ("x.mtx", lambda path: path.write_text(MARKET + "3 3 1\n9 1 1.0\n"), "out of bounds"),
        ("x.mtx", lambda path: path.write_text(MARKET + "3 3 1\n1 1 1,5\n"), "',' on line 3"),
        ("x.mtx", lambda path: path.write_text(MARKET + "3 3 1\n1 1 1\n2 2 1\n"), "too long"),
        ("x.mtx", lambda path: path.write_text(MARKET + "3 3 2\n1 1 1\0\n2 2 1"), "on line 3"),
        ("x.mtx", lambda path: path.write_text(MARKET + "%\n3 3 1\n\n1 1 1.5x"), "'x' on line 5"),
        ("x.mtx", lambda path: path.write_text(MARKET + "3 3 1\n1 1 1 234.5"), "4 numbers on line 3"),
        ("x.mtx", lambda path: path.write_text(MARKET + "3 3 1\n1 1.5 1"), "column 1.5"),
        ("x.mtx", lambda path: path.write_text(MARKET + "3 -3 1\n1 1 1"), "on line 2"),
        ("x.mtx", lambda path: path.write_text(MARKET + "999999999999999 3 1\n1 1 1"), "memory limit"),
        ("x.mtx", lambda path: path.write_text(MARKET), "truncated"),
        ("x.mtx", market("array real general\n0 3"), "has shape (0, 3)"),
        ("x.mtx", market("array real symmetric\n2 3\n1\n2\n3\n4\n5"), "isn't square"),
        ("x.mtx", market("array real skew-symmetric\n1 1\n1\n2"), "too long"),
        ("x.mtx", market("coordinate real symmetric\n2 2 2\n1 2 1\n2 1 1"), "both triangles"),
        ("x.mtx", market("coordinate integer general\n2 2 1\n1 2 1.5"), "holds 1.5"),
        ("x.mtx", market("coordinate complex general\n2 2 1\n1 2 1 1"), "complex"),
        ("x.xlsx", lambda path: zipfile.ZipFile(path, "w").close(), "holds no array; the formats that work"),
        ("x.npy", lambda path: np.save(path, np.ones((2, 2), "M8[s]")), "datetime64"),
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
    assert main(["bench", "max_pool2d", "--input", str(tmp_path / name)]) == 1
    (line,) = (line for line in capsys.readouterr().err.splitlines() if not line.startswith("[1/1]"))
    assert cause in line


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("end", ["", " ", "\t", "\r", "\n\n ", "\n% done", " % done", "\n\x1a", "\0"])
def test_matrix_market_however_its_lines_end(tmp_path, newline, end):
    text = f"\ufeff{MARKET}% café, 2D\n2 4 3\n1 2 +1.5\n 2\t1 -2 \n2 4 2.5E-1".replace("\n", newline) + end
    (tmp_path / "x").write_bytes(text.encode())
    np.testing.assert_array_equal(dense(load_array(tmp_path / "x")), X)


@pytest.mark.parametrize("storage", [np.asarray, sp.coo_array])
@pytest.mark.parametrize("dtype", [float, int])
@pytest.mark.parametrize(("symmetry", "sign"), [("general", 0), ("symmetric", 1), ("skew-symmetric", -1)])
def test_each_kind_of_matrix_market(tmp_path, storage, dtype, symmetry, sign):
    x = np.arange(16, dtype=dtype).reshape(4, 4) ** 2 % 7
    x = x + sign * x.T if sign else x[:3]
    scipy.io.mmwrite(tmp_path / "x.mtx", storage(x), symmetry=symmetry)
    np.testing.assert_array_equal(dense(load_array(tmp_path / "x.mtx")), x)


def test_a_matrix_market_pattern(tmp_path):
    market("coordinate pattern symmetric\n2 2 2\n1 1\n2 1 ")(tmp_path / "x")
    np.testing.assert_array_equal(dense(load_array(tmp_path / "x")), [[1, 1], [1, 0]])


@pytest.mark.parametrize(
    ("arguments", "cause"), [("relu --dtype float32", "too large for float32"), ("linear", "memory limit")]
)
def test_what_only_the_run_can_refuse(tmp_path, capsys, arguments, cause):
    market("coordinate real general\n1 1000000000000 1\n1 1 1e300")(tmp_path / "x")
    assert main(["bench", *arguments.split(), "--input", str(tmp_path / "x")]) == 1
    assert cause in capsys.readouterr().err


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("is_zipped", [True, False])
def test_each_kind_of_tensor(torch, tmp_path, is_zipped):
    x = torch.tensor(X)
    dense_kinds = [x.double(), x.half(), x.bfloat16(), x.T.contiguous().T, torch.nn.Parameter(x), (-x)._neg_view()]
    dense_kinds += [
        torch.quantize_per_tensor(x, 0.25, 3, torch.qint8),
        *([x.to(torch.float8_e4m3fn)] if is_zipped else []),
    ]
    sparse_kinds = [x.to_sparse(), x.to_sparse(1), x.bfloat16().to_sparse_csr(), x.to_sparse_csc()]
    sparse_kinds += [x.to_sparse_bsr((1, 2)), torch.nn.Parameter((x / 2).to_sparse() + (x / 2).to_sparse())]
    saved = {"epoch": 3, "model": {"dense": dense_kinds, "sparse": tuple(sparse_kinds)}}
    torch.save(saved, tmp_path / "x", _use_new_zipfile_serialization=is_zipped)
    for storage, kinds in saved["model"].items():
        for number in range(len(kinds)):
            found = load_array(tmp_path / "x", f"model.{storage}.{number}")
            assert sp.issparse(found) == (storage == "sparse")
            np.testing.assert_array_equal(dense(found), X)


def test_a_lone_tensor_and_a_state_dict(torch, tmp_path):
    torch.save(torch.tensor(X), path := tmp_path / "x.pt")
    np.testing.assert_array_equal(load_array(path), X)
    with pytest.raises(UsageError, match="leave out --key"):
        load_array(path, "weight")
    torch.save(torch.nn.Sequential(*[torch.nn.Linear(4, 2) for _ in range(20)]).state_dict(), path)
    assert load_array(path, "19.weight").shape == (2, 4)
    with pytest.raises(UsageError, match=r"holds 40 arrays; pass --key with one of 0.weight, 0.bias, .* and 28 more"):
        load_array(path)
    with pytest.raises(UsageError, match=r"one of 19\.weight"):
        load_array(path, "19.wieght")


@pytest.mark.parametrize("is_zipped", [True, False])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda torch: {"x": torch.ones(2), "trap": Trap()}, "never loaded"),
        (lambda torch: torch.nn.Linear(2, 2), "state_dict"),
        (lambda torch: {"epoch": 3}, "holds no array"),
        (lambda torch: torch.ones(2, device="meta"), "no values"),
        (lambda torch: torch.ones(2, dtype=torch.complex64), "complex64"),
        (lambda torch: torch.ones(1).expand(10**7, 10**7), "doesn't fit in memory"),
        (lambda torch: torch.sparse_csr_tensor([0, 99], [7], [1.0], (1, 2), check_invariants=False), "damaged"),
    ],
)
def test_a_refused_checkpoint(torch, tmp_path, make, cause, is_zipped):
    torch.save(make(torch), tmp_path / "x.pt", _use_new_zipfile_serialization=is_zipped)
    with pytest.raises((UsageError, TypeError), match=cause):
        load_array(tmp_path / "x.pt")


def test_safetensors(torch, tmp_path, monkeypatch):
    save_file = pytest.importorskip("safetensors.torch").save_file
    dtypes = ["float64", "float16", "bfloat16", "float8_e4m3fn"]
    save_file({name: torch.tensor(X).to(getattr(torch, name)) for name in dtypes}, path := tmp_path / "x")
    for name in dtypes:
        np.testing.assert_array_equal(load_array(path, name), X)
    monkeypatch.setitem(sys.modules, "torch", None)
    for name in dtypes[:3]:
        np.testing.assert_array_equal(load_array(path, name), X)
    with pytest.raises(UsageError, match="needs torch"):
        load_array(path, dtypes[3])
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(UsageError, match="truncated"):
        load_array(path, "float64")
