"""Each of pooling's kernels and methods, forced, at degenerate sizes and at the edges of its tiles."""

import math

import numpy as np
import pytest

import sparsenn
from reference import pool as reference
from sparsenn._ops.pool import bands
from sparsenn._ops.pool import dense as dense_pool
from sparsenn._ops.pool.geometry import PoolOptions
from sparsenn._planning.dispatch import ForcedRoute
from sparsenn._planning.trace import listening
from sparsenn._runtime import settings
from sparsenn_kernels.lang.target import vector_bytes
from support import assert_close, assert_same, dense, kernels_run, random_array, sparse

pytestmark = pytest.mark.kernels
LANES = vector_bytes() // 4
AROUND_VECTORS = [1, 2, LANES - 1, LANES, LANES + 1, 2 * LANES, 2 * LANES + 1]
SAME = {"kernel_size": 3, "stride": 1, "padding": 1}
HALVING = {"kernel_size": 3, "stride": 2, "padding": 1}
LAST = {"channels_last": True}

# By method: (axes, shape, options)
CASES = {
    "stencil": [
        *[(2, (n, 4, 2 * w), {"kernel_size": 2}) for n in (1, 3) for w in AROUND_VECTORS[1:]],
        *[(2, (2, h, w), SAME) for h in (1, 2) for w in AROUND_VECTORS],
        *[(2, (2, 5, 2 * w), HALVING | {"ceil_mode": True}) for w in AROUND_VECTORS],
        (2, (40, 7, 7), {"kernel_size": 2, "ceil_mode": True}),
        (2, (1, 8200, 4), SAME),  # its table is too large to keep in a plan
        (3, (2, 3, 3, 9), {"kernel_size": 2, "padding": 1}),
        (1, (2, 9000), {"kernel_size": 2}),
    ],
    "runs": [
        *[(1, (n, size), {"kernel_size": size}) for n in (1, 2) for size in (*AROUND_VECTORS[3:], 33 * LANES + 1)],
        (1, (2, 100), {"kernel_size": 33, "stride": 20}),
        (2, (3, 7, 7), {"kernel_size": 7}),
        (2, (3, 9, 20), {"kernel_size": (2, 20)}),
    ],
    "separable": [
        *[(2, (2, h, w), SAME | {"stride": s}) for h in (1, 3) for w in AROUND_VECTORS for s in (1, 2, 3)],
        *[(1, (2, size), {"kernel_size": 7, "stride": 1, "padding": 3}) for size in (2047, 2048, 2049, 4100)],
        (1, (2, 4100), {"kernel_size": 1, "stride": 2}),
        (1, (2, 4100), {"kernel_size": 7, "stride": 9}),
        (1, (1, 700), {"kernel_size": 300, "stride": 1, "padding": 100}),  # sums in float64
        (2, (3, 2, 20), {"kernel_size": (2, 20), "stride": 1, "padding": (1, 0)}),
        (2, (1, 100, 100), {"kernel_size": 12}),
        (3, (1, 4, 3, 9), {"kernel_size": (3, 2, 4), "stride": 1, "padding": 1}),
    ],
    "interleaved": [
        *[(2, (n, h, w, 3), SAME | LAST) for n in (1, 2) for h in (1, 2) for w in (1, 2)],
        *[
            (2, (2, 9, 6, channels), options | LAST)
            for channels in (2, 3, 2 * LANES, 2 * LANES + 1, 6 * LANES - 1)
            for options in ({"kernel_size": 2}, {"kernel_size": 3}, {"kernel_size": 1, "stride": 2}, HALVING)
        ],
        (2, (1, 40, 5, 3), HALVING | LAST),
        (1, (50, 3), SAME | LAST),
        (1, (1, 700, 3), {"kernel_size": 300, "stride": 1, "padding": 100} | LAST),
        (3, (2, 21, 3, 4, 2), HALVING | LAST),
        (2, (3, 4, 5), HALVING),
    ],
}
each_method = pytest.mark.parametrize("method", CASES)


@pytest.fixture
def thin_bands(tiny_pieces, monkeypatch):
    monkeypatch.setattr(bands, "_FEWEST_CELLS", 1)


def forced(model, kernel, op, *arguments, **options):
    """Calls an op by one route, and checks that it was taken, and that `kernel` ran."""
    chosen = []
    with kernels_run() as names, listening(lambda decision, choice: chosen.extend(choice.methods)):
        result = op(*arguments, **options, path=ForcedRoute(model))
    assert chosen == [model]
    assert kernel in names
    return result


def max_pools(axes):
    return getattr(sparsenn, f"max_pool{axes}d"), getattr(sparsenn, f"max_pool{axes}d_backward")


def avg_pools(axes):
    return getattr(sparsenn, f"avg_pool{axes}d"), getattr(sparsenn, f"avg_pool{axes}d_backward")


def contested(rng, shape):
    return rng.choice(np.float32([0, 0, 0, -1, -2, 1, 2, 3, -np.inf] * 9 + [np.nan]), shape)


@each_method
@pytest.mark.slow
def test_dense_max_pool(method, rng, thin_bands):
    forward_kernel, backward_kernel = "max_pool_dense_forward", "max_pool_dense_backward"
    if method == "interleaved":
        forward_kernel, backward_kernel = "max_pool_interleaved_forward", "pool_interleaved_backward"
    for axes, shape, options in CASES[method]:
        (forward, backward), x = max_pools(axes), contested(rng, shape)
        kernel = forward_kernel.replace("dense", "dense_indexed")
        y, indices = forced(f"max_pool/{method}", kernel, forward, x, **options, return_indices=True)
        assert_same(y, forced(f"max_pool/{method}", forward_kernel, forward, x, **options))
        assert_same(y, reference.max_pool(axes, x, **options))
        assert_same(indices, reference.max_pool_indices(axes, x, **options))
        dy = random_array(rng, y.shape, 0.8, np.float32)
        expected, is_long = reference.max_pool_backward(axes, dy, x, **options), options["kernel_size"] == 300
        kernel = "add_at_indices" if is_long else backward_kernel
        assert_close(forced(f"max_pool_backward/{method}", kernel, backward, dy, x, **options), expected)
        if not is_long:
            kernel = backward_kernel if "channels_last" in options else "max_pool_indexed_backward"
        assert_close(forced("max_pool_backward/indexed", kernel, backward, dy, x, **options, indices=indices), expected)


@each_method
@pytest.mark.slow
def test_max_pool_backward_in_steps(method, rng, monkeypatch):
    monkeypatch.setattr(dense_pool, "_MOST_UNBROKEN_WORK", 0)
    monkeypatch.setattr(dense_pool, "_STEP_WINDOWS", 50)
    settings.changed()
    for axes, shape, options in CASES[method]:
        if math.prod(shape) < 5000:
            x = contested(rng, shape)
            dy = random_array(rng, reference.max_pool(axes, x, **options).shape, 0.8, np.float32)
            dx = forced(f"max_pool_backward/{method}", "add_at_indices", max_pools(axes)[1], dy, x, **options)
            assert_close(dx, reference.max_pool_backward(axes, dy, x, **options))
    settings.changed()


@each_method
@pytest.mark.slow
@pytest.mark.parametrize("count_include_pad", [True, False])
def test_dense_avg_pool(method, count_include_pad, rng, thin_bands):
    forward_kernel = "avg_pool_interleaved_forward" if method == "interleaved" else "avg_pool_dense_forward"
    for axes, shape, options in CASES[method]:
        (forward, backward), x = avg_pools(axes), random_array(rng, shape, 0.8, np.float32)
        options = options | {"count_include_pad": count_include_pad}
        x.flat[x.size // 2] = np.nan  # it must reach its own windows, and no others
        y = forced(f"avg_pool/{method}", forward_kernel, forward, x, **options)
        assert_close(y, reference.avg_pool(axes, x, **options))
        model, kernel = "avg_pool_backward/spreading", "avg_pool_dense_backward"
        if "channels_last" in options:
            model, is_long = "avg_pool_backward/interleaved", options["kernel_size"] == 300
            kernel = "avg_pool_interleaved_long_backward" if is_long else "pool_interleaved_backward"
        assert_close(
            forced(model, kernel, backward, y, x, **options), reference.avg_pool_backward(axes, y, x, **options)
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@pytest.mark.parametrize("options", [{"kernel_size": 2}, HALVING], ids=["apart", "overlapping"])
def test_half_precision_with_channels_last_is_rounded_once(name, options, rng):
    half = np.float16 if name == "float16" else pytest.importorskip("ml_dtypes").bfloat16
    x, options = random_array(rng, (2, 7, 6, 2 * LANES + 1), 0.8, half), options | LAST | {"path": "dense"}
    for forward, backward in (max_pools(2), avg_pools(2)):
        with kernels_run() as names:
            y = forward(x, **options)
        assert len(names) == 1  # so no kernel converted it
        assert_same(y, forward(np.float32(x), **options).astype(half))
        assert_same(backward(y, x, **options), backward(np.float32(y), np.float32(x), **options).astype(half))


@pytest.mark.parametrize(("axes", "shape"), [(2, (2, 5, 6, 3)), (2, (1, 1, 6, 2)), (2, (5, 6, 3)), (1, (9, 3))])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_view_of_channels_last_memory_is_pooled_as_it_lies(axes, shape, dtype, rng):
    memory = random_array(rng, shape, 0.8, dtype)
    x = np.moveaxis(memory, -1, -1 - axes)
    for kind, (forward, _) in (("max", max_pools(axes)), ("avg", avg_pools(axes))):
        with kernels_run() as names:
            y = forward(x, **HALVING)
        assert f"{kind}_pool_interleaved_forward" in names
        assert y.flags.c_contiguous
        assert_close(y, getattr(reference, f"{kind}_pool")(axes, x, **HALVING))
        out = np.empty_like(y)
        assert forward(x, **HALVING, out=out) is out
        assert_same(out, y)
        assert_close(
            forward(x[..., ::-1], **HALVING), getattr(reference, f"{kind}_pool")(axes, x[..., ::-1], **HALVING)
        )


def test_a_volume_with_no_channel_axis_is_not_taken_for_such_a_view(rng):
    x = np.moveaxis(random_array(rng, (4, 6, 2), 1, np.float32), -1, 0)
    assert_same(sparsenn.max_pool3d(x, 2, input_shape=x.shape), reference.max_pool(3, x[None], kernel_size=2)[0])


def test_16_bit_integers_are_not_taken_for_half_precision():
    x = np.int16([[-2, 300], [-1, 7]])
    assert_same(sparsenn.max_pool1d(x, 2, **LAST), np.int16([[-1, 300]]))
    assert_same(sparsenn.avg_pool1d(x, 2, **LAST), np.float32([[-1.5, 153.5]]))
    assert_same(sparsenn.max_pool1d_backward(np.float16([[1, 2]]), x, 2, **LAST), np.float16([[0, 2], [1, 0]]))


SPARSE_CASES = [
    *[(2, (n, c, h, w), SAME) for n in (1, 2) for c in (1, 2) for h in (1, 2) for w in (1, 2)],  # too small for a table
    (2, (5, 3, 8, 8), {"kernel_size": 2}),  # a tiling
    (2, (5, 3, 9, 7), HALVING),
    (2, (5, 9, 7, 3), HALVING | LAST),
    (2, (5, 8, 8, 3), {"kernel_size": 2} | LAST),
    (2, (2, 300, 300, 3), {"kernel_size": (100, 3), "stride": (50, 100)} | LAST),  # too large for a table
    (3, (2, 70, 70, 70), {"kernel_size": (9, 2, 3), "stride": 10}),
    (1, (3, 5000), {"kernel_size": 4, "stride": 3}),  # several batches
]


@pytest.mark.parametrize(
    ("axes", "shape", "options", "planes"),
    [
        (2, (1, 400, 100), {"kernel_size": (2, 7), "stride": (2, 5), "padding": (0, 1)}, 10),
        (2, (2, 21, 900, 2), {"kernel_size": (2, 90), "stride": (3, 90)} | LAST, 14),
        (1, (1, 40_009 * 2), {"kernel_size": 2}, 40_009),
        (2, (1, 401, 100), {"kernel_size": (2, 50)}, 1),
    ],
)
def test_a_large_sparse_plane_is_cut_where_no_window_crosses(axes, shape, options, planes, rng, tiny_pieces):
    given = dict.fromkeys(PoolOptions._fields) | {
        "padding": 0,
        "dilation": 1,
        "ceil_mode": False,
        "channels_last": False,
    }
    assert bands.in_smaller_planes(PoolOptions(**given | options | {"axes": axes}).over(shape)).planes == planes
    x = random_array(rng, shape, 0.3, np.float32)
    for forward, backward in (max_pools(axes), avg_pools(axes)):
        y = forward(x, **options, path="dense")
        assert_close(forward(sparse(x), **options, path="sparse"), y)
        for source in (x, sparse(x)):
            assert_close(backward(y, source, **options, path="sparse"), backward(y, x, **options, path="dense"))


@pytest.mark.parametrize("density", [0, 0.002, 0.3, 1])
def test_sparse_max_pool(density, rng, tiny_pieces):
    for axes, shape, options in SPARSE_CASES:
        (forward, backward), x = max_pools(axes), np.where(rng.random(shape) < density, contested(rng, shape), 0)
        y = forced("max_pool/sparse", "max_pool_csr_forward", forward, sparse(x), **options)
        assert_same(y, reference.max_pool(axes, x, **options))
        both = forced("max_pool/sparse", "max_pool_csr_indexed_forward", forward, x, **options, return_indices=True)
        assert_same(both, (y, reference.max_pool_indices(axes, x, **options)))
        dy = random_array(rng, y.shape, 0.5, np.float32)
        expected = reference.max_pool_backward(axes, dy, x, **options)
        for kernel, source, indices in [
            ("max_pool_csr_backward", sparse(x), None),
            ("locate_winners", x, None),
            ("locate_winners", x, both[1]),
        ]:
            dx = forced("max_pool_backward/sparse", kernel, backward, sparse(dy), source, **options, indices=indices)
            assert_close(dx, expected)


@pytest.mark.parametrize("density", [0, 0.002, 0.3, 1])
def test_sparse_avg_pool(density, rng, tiny_pieces):
    for axes, shape, options in SPARSE_CASES:
        (forward, backward), x = avg_pools(axes), random_array(rng, shape, density, np.float32)
        options = options | {"count_include_pad": False}
        y = forced("avg_pool/sparse", "avg_pool_csr_forward", forward, sparse(x), **options)
        assert_close(y, reference.avg_pool(axes, x, **options))
        dx = forced("avg_pool_backward/sparse", "avg_pool_csr_backward", backward, y, x, **options)
        assert_close(dx, reference.avg_pool_backward(axes, dense(y), x, **options))
