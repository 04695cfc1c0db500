"""Every op's main kernels in float32, with as few compilations as can be, for the emulator of .ci/arm."""

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn._runtime import threads
from sparsenn_kernels.lang.atomics import atomic_add, atomic_read
from sparsenn_kernels.runtime.launch import range_kernel
from support import assert_close, parts, random_array, run
from table import OPS, widened

_BY_NAME = {op.name: op for op in OPS}
_ALLOWED = np.random.default_rng(0).random((37, 150)) < 0.6
_HEADS = {"query": (2, 37, 19), "key": (2, 150, 19), "value": (2, 150, 21)}
_SITES = np.argwhere(_ALLOWED[None, :20, :30])
_ROWS = {"x": (5, 301)}

# In place of the records' examples, these span whole register tiles and whole words of bits, and end raggedly.
_LARGER = {
    "linear": ({"x": (37, 150), "weight": (53, 150), "bias": (53,)}, {}),
    "conv1d": ({"x": (2, 19, 37), "weight": (19, 1, 3), "bias": (19,)}, {"padding": 1, "groups": 19}),
    "conv2d": ({"x": (2, 19, 9, 11), "weight": (21, 19, 3, 3), "bias": (21,)}, {"padding": 1}),
    "sparse_conv": ({"x": (len(_SITES), 70), "weight": (53, 70, 3, 3)}, {"neighbors": None}),
    "max_pool2d": ({"x": (2, 3, 9, 37)}, {"kernel_size": 3, "stride": 2, "padding": 1}),
    "avg_pool2d": ({"x": (2, 3, 9, 37)}, {"kernel_size": 2}),
    "scaled_dot_product_attention": (_HEADS, {"attn_mask": _ALLOWED}),
    "dropout": (_ROWS, {"p": 0.25, "seed": 7}),
    **dict.fromkeys(["relu", "gelu", "silu", "softmax", "log_softmax"], (_ROWS, {})),
}
_HAVE_SPARSE_KERNELS = ("relu", "linear", "conv2d", "sparse_conv", "max_pool2d", "scaled_dot_product_attention")
_CASES = [(name, "dense") for name in _BY_NAME] + [(name, "sparse") for name in _HAVE_SPARSE_KERNELS]


@pytest.mark.parametrize(("name", "path"), _CASES)
def test_both_directions(name, path, rng):
    op = _BY_NAME[name]
    shapes, options = _LARGER.get(name, op.example)
    if "neighbors" in options:
        options = {"neighbors": sparsenn.neighbor_map(_SITES, 3, spatial_shape=(20, 30), submanifold=True)}
    inputs = {key: random_array(rng, shape, 0.3 if key == "x" else 1, np.float32) for key, shape in shapes.items()}
    stored = {key: sp.csr_array(x) if op.needs_sparse else x for key, x in inputs.items()}
    y = run(op.forward, **stored, **options, path=path)
    assert y.dtype == np.float32
    assert_close(y, op.reference(**widened(inputs), **options))

    dy = random_array(rng, y.shape, 0.3, np.float32)
    gradients = run(op.backward, dy, **{key: stored.get(key, y) for key in op.saved}, **options, path=path)
    expected = op.reference_backward(dy.astype(np.float64), **widened(inputs), **options)
    for gradient, reference in zip(parts(gradients), parts(expected), strict=True):
        assert_close(gradient, reference)


@range_kernel
def _meet(arrivals, own, first, last):
    """Marks its thread's workspace, and gives the other thread a while to arrive."""
    own[0] = 1
    atomic_add(arrivals, 1)
    for _ in range(10**7):
        if atomic_read(arrivals) > 1:
            break


def test_threads_share_a_kernel():
    """A caller never waits for a helper, so on a busy machine it may take several calls."""
    sparsenn.set_num_threads(2)
    for _ in range(10_000):
        seats = threads.per_thread(1, np.int64, 2)
        seats.data.fill(0)
        threads.run_kernel(_meet, (np.zeros(1, np.int64), seats), 2, 0.01, 2)
        if seats.data.sum() == 2:
            break
    assert seats.data.sum() == 2


def test_half_precision_is_converted_in_the_kernel(rng):
    x = random_array(rng, (5, 301), dtype=np.float16)
    assert_close(sparsenn.silu(x, path="dense"), _BY_NAME["silu"].reference(x.astype(np.float64)))
