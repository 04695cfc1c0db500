"""Every argument of every op, in every storage and type, gives the clean input's answer or a clear error."""

import copy
import inspect

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsenn
from support import assert_canonical, assert_close, dense, parts, run
from table import CALLS, every_call

pytestmark = pytest.mark.kernels


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def unaligned(x):
    moved = np.zeros(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


def with_buffers(change_data, change_indices, change_indptr):
    def build(x):
        csr = sp.csr_array(x)
        csr.data, csr.indices, csr.indptr = (
            change_data(csr.data),
            change_indices(csr.indices),
            change_indptr(csr.indptr),
        )
        return csr

    return build


def messy(x):
    """Unsorted, with duplicates and spare room, while claiming to be canonical."""
    csr = sp.csr_array(x)
    order = np.concatenate(
        [np.arange(stop - 1, start - 1, -1) for start, stop in zip(csr.indptr, csr.indptr[1:], strict=False)]
    )
    result = sp.csr_array(
        (np.repeat(csr.data[order], 2) / 2, np.repeat(csr.indices[order], 2), 2 * csr.indptr), shape=x.shape
    )
    result.data, result.indices = np.append(result.data, x.dtype.type(1)), np.append(result.indices, np.int32(-7))
    result.has_canonical_format = True
    return result


def strided(x):
    return np.repeat(x, 2, axis=-1)[..., ::2]


def swapped(x):
    return x.astype(x.dtype.newbyteorder())


DENSE_FORMS = [np.asfortranarray, strided, swapped, read_only, unaligned, lambda x: np.flip(np.flip(x).copy())]
SPARSE_FORMS = [
    sp.csr_array,
    sp.coo_array,
    sp.dok_array,
    messy,
    with_buffers(read_only, read_only, read_only),
    with_buffers(strided, strided, strided),
    with_buffers(swapped, swapped, swapped),
    with_buffers(unaligned, lambda i: i.astype(np.uint16), lambda i: i.astype(np.uint64)),
]
MATRIX_FORMS = [
    *[getattr(sp, f"{name}_{kind}") for name in ("csc", "lil", "dia") for kind in ("array", "matrix")],
    *(sp.csr_matrix, sp.coo_matrix, sp.dok_matrix),
    lambda x: sp.bsr_array(x, blocksize=(2, 1)),
]


def buffers(x):
    if not sp.issparse(x):
        return [x]
    held = [getattr(x, name, None) for name in ("data", "indices", "indptr")] + list(getattr(x, "coords", ()))
    return [buffer for buffer in held if isinstance(buffer, np.ndarray) and buffer.dtype != object]


@every_call
@pytest.mark.filterwarnings("ignore:Constructing a DIA matrix")
def test_any_storage_gives_the_same_answer_and_is_left_alone(call, path, tmp_path):
    def memory_mapped(x):
        np.save(file := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", x)
        return np.load(file, mmap_mode="r")

    for name, x in call.arrays.items():
        forms = SPARSE_FORMS + MATRIX_FORMS * (x.ndim == 2) + [*DENSE_FORMS, memory_mapped] * (not call.needs_sparse)
        for form in forms:
            given = form(x)
            before = copy.deepcopy(buffers(given))
            clean = sp.csr_array(x) if sp.issparse(given) else x
            if call.needs_sparse and given.format == "bsr":  # its blocks store zeros, which count here
                clean = given.tocsr()
            results, expected = parts(call(**{name: given}, path=path)), parts(call(**{name: clean}, path="dense"))
            for result, wanted in zip(results, expected, strict=True):
                assert (sp.issparse(result), result.dtype) == (sp.issparse(wanted), wanted.dtype)
                if not (name == "weight" and sp.issparse(result) and given.format == "bsr"):
                    assert_close(result, wanted)
                if sp.issparse(result):
                    assert_canonical(result, stores_zeros=True)
                    assert isinstance(result, sp.spmatrix) == isinstance(given, sp.spmatrix)
                else:
                    assert type(result) is np.ndarray
                assert not any(np.shares_memory(mine, theirs) for mine in buffers(result) for theirs in buffers(given))
            assert all(map(np.array_equal, before, buffers(given)))


@every_call
def test_stored_zeros_change_no_value(call, path):
    if call.needs_sparse:
        pytest.skip("stored zeros are entries here")
    for name, x in call.arrays.items():
        everything = sp.csr_array(np.ones_like(x))
        everything.data = x.ravel().copy()
        result = parts(call(**{name: everything}, path=path))[0]
        assert_close(result, parts(call())[0])
        if sp.issparse(result):
            assert_canonical(result, stores_zeros=name == "y")
            assert name != "y" or result.nnz == x.size


@pytest.mark.slow
@every_call
@pytest.mark.parametrize("kind", [np.float16, np.float64, np.int8, np.uint64, bool])
def test_types(call, kind, path):
    keeps_integers = call.function.__name__ in ("relu", "max_pool1d", "max_pool2d", "max_pool3d")
    is_shape_only = call.function.__name__.startswith("avg_pool") and "dy" in call.arrays
    for name, x in call.arrays.items():
        x = (np.abs(x) if kind is np.uint64 else x).astype(kind)
        typed = [each for each in call.arrays if not (each == "x" and is_shape_only)]
        floats = [np.float32] * (typed != [name]) + [kind] * (x.dtype.kind == "f" and name in typed)
        wanted = np.result_type(*floats) if floats else np.dtype(kind if keeps_integers else np.float32)
        for store in [sp.csr_array] * (kind is not np.float16) + [np.asarray] * (not call.needs_sparse):
            result = parts(call(**{name: store(x)}, path=path))[0]
            assert result.dtype == wanted
            assert_close(
                result,
                parts(call(**{name: store(x.astype(np.float32))}))[0],
                np.float16 if wanted == np.float16 else np.float32,
            )


@every_call
def test_float16_throughout(call, path):
    if call.needs_sparse:
        pytest.skip("SciPy has no float16")
    halves = {name: x.astype(np.float16) for name, x in call.arrays.items()}
    for result, wanted in zip(parts(call(**halves, path=path)), parts(call()), strict=True):
        assert result.dtype == np.float16
        assert_close(result, wanted)
    if call.has_out:
        assert call(**halves, path=path, out_format="csr").dtype == np.float32


def test_wide_integers_stay_exact(path):
    x = np.array([[2**63 - 1, 2**63 - 2, -(2**63), -(2**63) + 1]])
    assert run(sparsenn.max_pool1d, x, 2, path=path).tolist() == [[2**63 - 1, -(2**63) + 1]]
    assert run(sparsenn.relu, x, path=path).tolist() == [[2**63 - 1, 2**63 - 2, 0, 0]]


@every_call
@pytest.mark.parametrize(
    "kind", [np.complex64, np.longdouble, object, str, "datetime64[s]", "masked", "sparse complex", "none"]
)
def test_unsupported_types_raise(call, kind):
    for name, x in call.arrays.items():
        if kind == "none" and inspect.signature(call.function).parameters[name].default is None:
            continue
        special = {"masked": np.ma.array(x), "sparse complex": sp.csr_array(x.astype(complex)), "none": None}
        with pytest.raises(TypeError, match=f"^{call.function.__name__}: {name} "):
            call(**{name: special[kind] if kind in special else x.astype(int).astype(kind)})


@every_call
def test_nested_lists(call):
    lists = {name: x.tolist() for name, x in call.arrays.items()}
    if not call.needs_sparse:
        assert_close(parts(call(**lists))[0], parts(call())[0], np.float32)
    with pytest.raises(ValueError, match="can't be read as an array"):
        call(**{next(iter(lists)): [[1.0], [1.0, 2.0]]})


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0), (2, 0, 3)])
def test_empty_and_0d(shape, path):
    for x in [np.full(shape, 2.0), sp.coo_array(shape)] if shape else [np.float64(2)]:
        full = dense(x)
        for op, arguments, expected in [
            (sparsenn.relu, [x], full),
            (sparsenn.relu_backward, [x, x], full),
            (sparsenn.dropout, [x, 0.0], full),
            (sparsenn.softmax, [x], full / 2),
            (sparsenn.softmax_backward, [x, x / 2], full * 0),
        ]:
            assert_close(run(op, *arguments, path=path), expected)
    assert sparsenn.density(x) == (not shape)


@every_call
def test_mismatched_shapes_raise(call):
    has_edges = "edges" in call.options  # which fix every array's rows
    if len(call.arrays) > 1 or "input_shape" in call.options or has_edges:
        for name, x in call.arrays.items():
            with pytest.raises(ValueError, match=f"^{call.function.__name__}: .*shape"):
                call(**{name: x[:-1] if has_edges or name in ("key", "value", "bias") else x[..., :-1]})
    else:
        assert call(**{name: sp.csr_array(x[:-1]) for name, x in call.arrays.items()}).shape == (5, 36)


def _damage(draw, x):
    """Breaks one buffer of a valid sparse array."""
    extreme = st.sampled_from([-1, -(2**31), 2**31 - 1, 1000])
    if x.format == "coo":
        axis, coords = draw(st.integers(0, 1)), list(x.coords)
        if draw(st.booleans()):
            coords[axis][draw(st.integers(0, x.nnz - 1))] = draw(st.one_of(extreme, st.just(x.shape[axis])))
        else:
            coords[axis] = coords[axis][:-1]
        x.coords = tuple(coords)
        return
    minor = x.shape[x.format != "csc"]
    fault = draw(st.sampled_from(["index", "indptr", "falls", "start", "short", "type"]))
    if fault == "index":
        x.indices[draw(st.integers(0, len(x.indices) - 1))] = draw(st.one_of(extreme, st.just(minor)))
    elif fault == "indptr":
        x.indptr[draw(st.integers(0, len(x.indptr) - 1))] = draw(extreme)
    elif fault == "falls":
        row = draw(st.integers(1, len(x.indptr) - 2))
        x.indptr[row] = x.indptr[row + 1] + 1
    elif fault == "start":
        x.indptr[0] = 1
    elif fault == "short":
        name = draw(st.sampled_from(["data", "indices", "indptr"]))
        setattr(x, name, getattr(x, name)[:-1])
    else:
        x.indices = x.indices + 0.5


@settings(max_examples=300)
@given(
    data=st.data(),
    call=st.sampled_from(CALLS),
    form=st.sampled_from([sp.csr_array, sp.csc_matrix, sp.coo_array, MATRIX_FORMS[-1]]),
)
def test_malformed_structures_raise(data, call, form):
    arrays = {name: x for name, x in call.arrays.items() if x.ndim == 2 and len(x) > 2}
    if "query" in arrays:
        arrays["attn_mask"] = np.tri(18, 12, dtype=bool)
    name = data.draw(st.sampled_from(sorted(arrays)))
    x = form(arrays[name])
    _damage(data.draw, x)
    with pytest.raises(ValueError, match=f"^{call.function.__name__}: {name} is a malformed"):
        call(**{name: x}, path=data.draw(st.sampled_from(["auto", "dense", "sparse"])))


def test_malformed_lil_and_dia_raise():
    longer, outside, dia = sp.lil_array(np.eye(3)), sp.lil_array(np.eye(3)), sp.dia_array(np.eye(3))
    longer.data[0].append(1.0)
    outside.rows[0][0] = 3
    dia.offsets = np.array([0, 1])
    for x in (longer, outside, dia):
        with pytest.raises(ValueError, match="malformed"):
            sparsenn.relu(x)


@every_call
@pytest.mark.parametrize("value", ["fast", None, 1, np.array(["auto", "auto"])])
def test_a_wrong_path_raises(call, value):
    with pytest.raises(ValueError, match="path must be 'auto', 'dense' or 'sparse'"):
        call(path=value)


@every_call
@pytest.mark.parametrize("value", ["2", 1j, [[[1]]], {}, object(), float("nan"), -(2**70), np.ones((3, 3, 3, 3))])
def test_a_nonsensical_option_raises_and_is_named(call, value):
    for name in inspect.signature(call.function).parameters.keys() - call.arrays.keys():
        is_valid = (name in ("offset", "query_offset", "scale", "eps", "momentum") and isinstance(value, int)) or (
            name in ("attn_mask", "eps", "momentum") and isinstance(value, float)
        )
        if not is_valid:
            with pytest.raises((TypeError, ValueError), match=f"^{call.function.__name__}: .*{name}"):
                call(**{name: value})
