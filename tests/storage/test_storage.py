"""Conversions between layouts, types and containers, and what the memory limit makes of them."""

import re
import sys
import types

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn._storage import copying, sparse
from sparsenn._storage.convert import to_csr
from sparsenn._storage.operands import operand
from sparsenn._storage.sampling import count_nonzeros
from support import assert_canonical, assert_close, assert_same, kernels_run, random_array, traced

LAYOUTS = {
    "contiguous": (lambda x: x, "copy_rows"),
    "a slice of columns": (lambda x: x[..., 1:], "copy_rows"),
    "reversed rows": (lambda x: x[:, ::-1], "copy_rows"),
    "swapped heads": (lambda x: x.swapaxes(0, 1), "copy_rows"),
    "broadcast": (lambda x: np.broadcast_to(x, (2, *x.shape)), "copy_rows"),
    "every other column": (lambda x: x[..., ::2], "copy_rows"),
    "transposed": (lambda x: x.swapaxes(1, 2), "copy_transposed"),
    "Fortran order": (lambda x: x.T, "copy_transposed"),
    "channels last": (lambda x: np.moveaxis(x, -1, 0), "copy_transposed"),
}


@pytest.mark.kernels
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("held", "wanted"), [("f2", "f4"), ("f4", "f2"), ("f4", "f4"), ("f8", "f8")])
def test_copies_match_numpy(layout, held, wanted, rng, monkeypatch):
    for name in ("_FEWEST_HALVES", "_FEWEST_CELLS", "_SMALLEST_PLANE"):
        monkeypatch.setattr(copying, name, 2)
    monkeypatch.setattr(copying, "_TILE_CELLS", 40)
    copying._copier.cache_clear()
    view, kernel = LAYOUTS[layout]
    with kernels_run() as ran:
        for shape in [(2, 2, 3), (1, 1, 5), (3, 7, 9), (2, 16, 17), (2, 47, 48), (49, 2, 97), (1, 100, 33)]:
            source = view(random_array(rng, shape, 1, held))
            copying.copy_into(target := np.empty(source.shape, wanted), source)
            np.testing.assert_array_equal(target, source.astype(wanted))
    copying._copier.cache_clear()
    if wanted == "f2":
        assert ran == {"copy_rows"}
    else:
        assert (kernel in ran) == (held == "f2" or kernel == "copy_transposed")


@pytest.mark.kernels
def test_a_transpose_in_bands(rng, monkeypatch, tiny_pieces):
    monkeypatch.setattr(sparse, "_BAND_COLUMNS", 7)
    monkeypatch.setattr(sparse, "_BAND_ENTRIES", 1)
    for shape in [(0, 3), (3, 0), (1, 1), (1, 50), (50, 1), (2, 15), (30, 71)]:
        x = sp.csr_array(random_array(rng, shape, 0.6))
        actual, expected = sparse.transposed(operand("x", x).csr), x.T.tocsr()
        for name in ("indptr", "indices", "data"):
            np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.kernels
@pytest.mark.parametrize("density", [0, 0.01, 1])
def test_a_contiguous_array_to_csr(density, rng, tiny_pieces):
    for shape in [(1, 1), (2, 63), (2, 64), (3, 65), (1, 4096), (3, 4097), (9000, 1), (128, 96), (1, 20_000)]:
        x = random_array(rng, shape, density)
        with kernels_run() as ran:
            actual, expected = to_csr(x, x.dtype), sp.csr_array(x)
        assert {"mark_nonzeros", "store_marked"} <= ran
        for name in ("indptr", "indices", "data"):
            np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_csc_is_converted_only_when_needed(axis, path, rng):
    x = sp.csc_array(random_array(rng, (30, 20), 0.3))
    with kernels_run() as ran:
        assert operand("x", x).by_columns.data is x.data
    assert "transpose_csr" not in ran
    y = sparsenn.sparse_softmax(x, axis, path=path)
    assert_canonical(y)
    assert_close(y, sparsenn.sparse_softmax(x.tocsr(), axis))


def refusal(limit, function, *args, **kwargs):
    """The MiB that the error states, and the bytes that were allocated before it."""
    sparsenn.set_memory_limit(limit)
    caught, peak = traced(pytest.raises, MemoryError, function, *args, **kwargs)
    size, unit = re.search(r"needs about ([\d.]+) ([MG])iB", str(caught.value)).groups()
    return float(size) * (1024 if unit == "G" else 1), peak


_TALL = (50_000_000, 2)
TALL = {
    "coo": lambda: sp.coo_array(([1.0], ([7], [1])), _TALL),
    "csc": lambda: sp.csc_array(([1.0], [7], [0, 0, 1]), _TALL),
    "dia": lambda: sp.dia_array(([[1.0, 1.0]], [0]), _TALL),
    "dok": lambda: sp.dok_array(_TALL),
    "bsr": lambda: sp.bsr_array((np.ones((1, 1000, 1)), [1], np.minimum(np.arange(50_001), 1)), _TALL),
}


@pytest.mark.parametrize("kind", TALL)
def test_a_conversion_is_refused_before_it_allocates(kind):
    sparsenn.relu(sp.eye_array(2, format=kind))  # compiles
    stated, allocated = refusal(64 << 20, sparsenn.relu, TALL[kind]())
    assert stated >= 381
    assert allocated < 4 << 20


def test_a_conversion_counts_with_the_result(rng):
    x = sp.csr_array(rng.standard_normal((1000, 1000)))
    alone = refusal(13 << 20, sparsenn.relu, x)[0]
    for converted in (x.tocoo(), x.tocsc()):
        assert refusal(13 << 20, sparsenn.relu, converted)[0] == pytest.approx(alone + 11.5, rel=0.06)


def test_a_sparse_result_is_refused_at_its_true_size(path, rng):
    x = rng.standard_normal((2000, 2000))
    stated, allocated = refusal(24 << 20, sparsenn.relu, x, out_format="csr", path=path)
    assert 45 < stated < 200  # it is made in parts and then joined, and can have 4 million entries of 12 bytes
    assert allocated < 4 << 20


def test_arrays_of_many_axes(path, rng):
    x = random_array(rng, (80, 90), 0.1).T.reshape(90, *[1] * 40, 80)[::2]
    for op in (sparsenn.relu, sparsenn.gelu, sparsenn.softmax):
        assert_close(op(x, path=path).squeeze(), op(x.squeeze()))
    assert_same(sparsenn.relu_backward(x, x, path=path).squeeze(), sparsenn.relu(x.squeeze()))
    nested = 1.0
    for _ in range(70):
        nested = [nested]
    with pytest.raises(ValueError, match="x can't be read as an array"):
        sparsenn.relu(nested)


def test_counting_a_broadcast_array_follows_its_memory():
    assert count_nonzeros(np.broadcast_to([0.0, 2.0, 3.0], (10**15, 3))) == 2 * 10**15


def test_sparse_arrays_do_not_need_the_matrix_base_class(monkeypatch):
    monkeypatch.delattr(sp, "spmatrix")
    assert type(sparsenn.relu(sp.eye_array(2))) is sp.csr_array


def test_every_other_type_of_ml_dtypes_is_refused():
    """Some have the character code of one of NumPy's types, or of bfloat16."""
    ml_dtypes = pytest.importorskip("ml_dtypes")
    types = [each for each in vars(ml_dtypes).values() if isinstance(each, type) and issubclass(each, np.generic)]
    assert ml_dtypes.float8_e4m3b11fnuz in types
    sparsenn.relu(np.ones(2, ml_dtypes.bfloat16))  # whose plan must not be reused
    for dtype in set(types) - {ml_dtypes.bfloat16}:
        for x in (np.ones(2, dtype), np.ones(4, dtype)[::2]):
            with pytest.raises(TypeError, match="x must hold"):
                sparsenn.relu(x)
            with pytest.raises(TypeError, match="weight must hold"):
                sparsenn.freeze(sparsenn.linear, x[None])
            with pytest.raises((TypeError, ValueError), match="out must"):
                sparsenn.relu(np.ones(2, np.float32), out=x)


def test_bfloat16_promotes_like_float16():
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    x = np.array([[-1, 0, 2]], bfloat16)
    for other, expected in [(bfloat16, bfloat16), (int, bfloat16), (np.float16, np.float32), (float, float)]:
        assert sparsenn.relu_backward(x, x.astype(other)).dtype == expected
    assert sparsenn.relu(x, out_format="csr").dtype == np.float32
    assert_same(sparsenn.relu(x, path="sparse"), np.array([[0, 0, 2]], bfloat16))


@pytest.mark.parametrize("shape", [(12,), (4, 5), (3, 4, 5)])
@pytest.mark.parametrize("kind", ["coo", "gcxs", "dok"])
def test_pydata_sparse_comes_back_in_its_class(kind, shape, rng):
    pydata = pytest.importorskip("sparse")
    values = random_array(rng, shape, 0.4)
    x = pydata.COO.from_numpy(values)
    x = pydata.GCXS.from_coo(x, [len(shape) - 1] if len(shape) > 1 else None) if kind == "gcxs" else x.asformat(kind)
    y = sparsenn.relu(x)
    assert type(y) is type(x)
    assert_same(y.todense(), np.maximum(values, 0))
    assert_close(sparsenn.softmax(x), sparsenn.softmax(values))


def test_bad_pydata_sparse_arrays():
    pydata = pytest.importorskip("sparse")
    with pytest.raises(ValueError, match=r"fill value 1\.0"):
        sparsenn.relu(pydata.COO.from_numpy(np.eye(2), fill_value=1.0))
    x = pydata.COO.from_numpy(np.eye(2))
    x.coords[0, 0] = 9
    with pytest.raises(ValueError, match="malformed"):
        sparsenn.relu(x)


def test_a_sparse_frame_is_read_by_its_entries_and_gives_an_array(rng):
    pandas = pytest.importorskip("pandas")
    values = random_array(rng, (20_000, 40), 0.001)
    frame = pandas.DataFrame(values).astype(pandas.SparseDtype(float, 0))
    assert operand("x", frame).entries == np.count_nonzero(values)
    y = sparsenn.relu(frame)
    assert type(y) is np.ndarray
    assert_same(y, np.maximum(values, 0))
    assert sp.issparse(sparsenn.relu_backward(frame, sp.csr_array(values)))
    with pytest.raises(TypeError, match="sparse"):
        sparsenn.sparse_softmax(frame)
    sparsenn.set_memory_limit(1 << 20)  # a sixth of the dense copy
    assert_same(sparsenn.relu(frame, out_format="csr"), y)
    with pytest.raises(MemoryError, match="dense copy of the frame"):
        sparsenn.relu(frame.astype(pandas.SparseDtype(float, np.nan)))


def test_errors_name_the_way_out(monkeypatch):
    backed = type("CSRDataset", (), {})
    monkeypatch.setitem(sys.modules, "anndata.abc", types.SimpleNamespace(CSRDataset=backed))
    with pytest.raises(TypeError, match=r"slice.*Dask"):
        sparsenn.relu(backed())
    torch = pytest.importorskip("torch")
    for tensor in (torch.ones(2, requires_grad=True), torch.ones(2, dtype=torch.bfloat16), torch.eye(2).to_sparse()):
        with pytest.raises((TypeError, ValueError), match=r"sparsenn\.torch"):
            sparsenn.relu(tensor)
