"""What attention's tests share."""

import numpy as np

from reference import attention as reference
from sparsenn import scaled_dot_product_attention as attention
from sparsenn import scaled_dot_product_attention_backward as backward
from sparsenn._planning.dispatch import ForcedRoute
from support import TOLERANCE, assert_close, kernels_run

# For each way to force a kernel: the forward method and kernel, then the backward ones.
KERNELS = {
    "dense": ("dense", "attention_dense_forward", "dense", "attention_dense_backward"),
    "few": ("few", "attention_few_forward", "sparse", "attention_csr_backward"),
    "sparse": ("sparse", "attention_csr_forward", "sparse", "attention_csr_backward"),
}


def make(rng, dtype, batch=(2,), queries=70, keys=150, width=12, value_width=None):
    """dy, query, key and value."""
    value_width = width if value_width is None else value_width
    matrices = [(queries, value_width), (queries, width), (keys, width), (keys, value_width)]
    return [rng.standard_normal((*batch, *matrix)).astype(dtype) for matrix in matrices]


def check(arrays, path, clean=None, need_dbias=False, backward_path=None, **options):
    """Compares the output, `lse` and the gradients with the reference's for `clean`, or else for `arrays`."""
    dy, *inputs = arrays
    wide_dy, *wide = (x.astype(float) for x in clean or arrays)
    output, lse = attention(*inputs, **options, return_lse=True, path=path)
    assert_close(output, reference.attention(*wide, **options))
    assert lse.dtype == np.float64
    assert_close(lse, reference.attention_lse(*wide, **options), dy.dtype)
    expected = reference.attention_backward(wide_dy, *wide, need_dbias=need_dbias, **options)
    for saved in ({}, {"output": output, "lse": lse}):
        gradients = backward(dy, *inputs, **options, **saved, need_dbias=need_dbias, path=backward_path or path)
        for gradient, wanted in zip(gradients, expected, strict=True):
            assert_close(gradient, wanted, dy.dtype)


def paths_of(kernel):
    forward_method, _, backward_method, _ = KERNELS[kernel]
    return ForcedRoute(f"attention/{forward_method}"), ForcedRoute(f"attention_backward/{backward_method}")


def check_kernel(arrays, kernel, **options):
    """`check`, and that just the kernels asked for did the work."""
    forward_path, backward_path = paths_of(kernel)
    with kernels_run() as names:
        check(arrays, forward_path, backward_path=backward_path, **options)
    _, forward_kernel, backward_method, backward_kernel = KERNELS[kernel]
    if np.prod(arrays[0].shape[:-1]):
        ran = {name for name in names if name.startswith("attention_")}
        assert ran == {forward_kernel, backward_kernel, KERNELS[backward_method][1]}


def step(arrays, kernel, is_saved=True, need_dbias=False, **options):
    """The output and the gradients."""
    (dy, *inputs), (forward_path, backward_path) = arrays, paths_of(kernel)
    output, lse = attention(*inputs, **options, return_lse=True, path=forward_path)
    saved = {"output": output, "lse": lse} if is_saved else {}
    return output, *backward(dy, *inputs, **options, **saved, need_dbias=need_dbias, path=backward_path)


def assert_relatively_close(actual, expected):
    """On the scale of the data, however small that is."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE[actual.dtype] * np.abs(expected).max())
