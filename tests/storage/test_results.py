"""`out` and `out_format`."""

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from support import assert_canonical, assert_close, assert_same, dense
from table import CALLS

pytestmark = pytest.mark.kernels
with_out = pytest.mark.parametrize(
    "call", [call for call in CALLS if call.has_out], ids=lambda call: call.function.__name__
)


def storages(call):
    return [{}, {name: sp.csr_array(x) for name, x in call.arrays.items()}]


@with_out
def test_out_format_changes_only_the_storage(call, path):
    for stored in storages(call):
        expected = call(**stored, path=path)
        as_dense, as_csr = (call(**stored, path=path, out_format=name) for name in ("dense", "csr"))
        assert type(as_dense) is np.ndarray
        assert_canonical(as_csr, stores_zeros="y" in stored and sp.issparse(expected))
        assert_same(as_dense, expected)
        assert_same(as_csr, expected)


@with_out
def test_out_is_filled_and_returned(call, path, tmp_path):
    for number, stored in enumerate(storages(call)):
        expected = call(**stored, path=path)
        out = np.memmap(tmp_path / str(number), expected.dtype, "w+", shape=expected.shape)
        out[...] = np.nan
        assert call(**stored, path=path, out=out) is out
        assert_same(out, expected)


@with_out
def test_out_may_be_the_first_argument_only_where_that_is_safe(call, path, tiny_pieces):
    if call.needs_sparse:
        return
    expected = dense(call())
    for number, (name, x) in enumerate(call.arrays.items()):
        memory = np.zeros(max(x.size, expected.size) + 1, np.float32)
        given, out, shifted = memory[: x.size].reshape(x.shape), memory[: expected.size], memory[1 : expected.size + 1]
        given[...] = x
        with pytest.raises(ValueError, match="out overlaps an input"):
            call(**{name: given}, out=shifted.reshape(expected.shape), path=path)
        if call.in_place and number == 0:
            assert_close(call(**{name: given}, out=given, path=path), expected)
        else:
            with pytest.raises(ValueError, match="out overlaps an input"):
                call(**{name: given}, out=out.reshape(expected.shape), path=path)


@pytest.mark.parametrize("shape", [(40, 3), (40, 77), (5, 300), (3, 50, 3), (2, 9, 40)])
def test_softmax_in_place_for_each_kernel(shape, rng):
    x, dy = rng.standard_normal((2, *shape), np.float32)
    y = sparsenn.softmax(x, 1)
    dx = sparsenn.softmax_backward(dy, y, 1)
    assert_same(sparsenn.softmax(x, 1, out=x), y)
    assert_same(sparsenn.softmax_backward(dy, y, 1, out=dy), dx)


def test_out_may_not_be_a_sparse_inputs_buffer_or_a_transposed_view():
    x, square = sp.csr_array(np.ones((2, 2))), np.ones((2, 2))
    for given, out in ((x, x.data.reshape(2, 2)), (square.T, square)):
        with pytest.raises(ValueError, match="out overlaps an input"):
            sparsenn.relu(given, out=out)


@with_out
def test_a_wrong_out_raises(call):
    good = np.zeros(call().shape, np.float32)
    frozen = good.copy()
    frozen.flags.writeable = False
    for message, keywords in [
        ("shape", {"out": good[:-1]}),
        ("shape", {"out": good[None]}),
        ("dtype", {"out": good.astype(float)}),
        ("dtype", {"out": good.astype(good.dtype.newbyteorder())}),
        ("C-contiguous", {"out": np.repeat(good, 2, -1)[..., ::2]}),
        ("writable", {"out": frozen}),
        ("NumPy array", {"out": sp.csr_array(good)}),
        ("can't go with out_format='csr'", {"out": good, "out_format": "csr"}),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call(**keywords)
    assert not good.any()


@pytest.mark.parametrize("shape", [(), (2, 2, 2)])
def test_csr_needs_one_or_two_axes(shape):
    with pytest.raises(ValueError, match="needs a 1-D or 2-D result"):
        sparsenn.relu(np.ones(shape), out_format="csr")


def test_the_first_sparse_operand_decides_the_class():
    matrix, array = sp.coo_matrix(np.eye(2)), sp.coo_array(np.eye(2))
    assert type(sparsenn.relu_backward(matrix, array)) is sp.csr_matrix
    assert type(sparsenn.relu_backward(array, matrix)) is sp.csr_array
    assert type(sparsenn.relu_backward(np.eye(2), matrix)) is sp.csr_matrix


@pytest.mark.parametrize("kind", [sp.csr_array, sp.csr_matrix])
def test_a_sparse_result_is_all_that_scipy_would_build(kind):
    y = sparsenn.relu(kind(np.eye(3)))
    built = kind((y.data, y.indices, y.indptr), shape=y.shape)
    built.has_canonical_format = True
    assert {name: repr(value) for name, value in vars(y).items()} == {
        name: repr(value) for name, value in vars(built).items()
    }
