"""Results written past the cache. Such stores fault unless they are aligned, so `out` takes every offset."""

from unittest import mock

import numpy as np
import pytest

import sparsenn
from sparsenn._ops.drivers.blocks import can_stream, is_worth_streaming
from sparsenn._runtime import machine
from sparsenn._runtime.threads import Launch
from support import assert_close, run
from table import OPS, widened

pytestmark = pytest.mark.kernels
_GUARD = 0xA5


def check_at_every_offset(op, arguments, expected, dtype):
    size = expected.size * np.dtype(dtype).itemsize
    for offset in [1, 2, *range(4, 132, 4)]:
        room = np.full(size + 256, _GUARD, np.uint8)
        out = room[offset : offset + size].view(dtype).reshape(expected.shape)
        assert (is_worth_streaming(size), can_stream(out)) == (True, out.flags.aligned)
        assert run(op, **arguments, out=out, path="dense") is out
        assert_close(out, expected)
        assert (np.delete(room, slice(offset, offset + size)) == _GUARD).all()


@pytest.mark.parametrize("length", [5, 131, 531])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("relu", {}),
        ("dropout", {"p": 0.3, "seed": 5, "offset": 7}),
        ("softmax", {"axis": -1}),
        ("max_pool1d", {"kernel_size": 3, "stride": 2}),
    ],
)
def test_streamed_results_match_the_reference(name, options, length, dtype, tiny_pieces, rng):
    op = next(op for op in OPS if op.name == name)
    inputs = {"x": rng.normal(size=(1, 3, length)).astype(dtype)}
    y = op.reference(**widened(inputs), **options)
    check_at_every_offset(op.forward, inputs | options, y, dtype)
    dy = rng.normal(size=y.shape).astype(dtype)
    saved = {key: inputs.get(key, y.astype(dtype)) for key in op.saved}
    expected = op.reference_backward(dy.astype(np.float64), **widened(inputs), **options)
    check_at_every_offset(op.backward, {"dy": dy} | saved | options, expected, dtype)


@pytest.mark.parametrize("kind", [np.int8, np.int64, bool])
def test_streamed_integers(kind, tiny_pieces, monkeypatch, rng):
    monkeypatch.setattr("sparsenn._ops.drivers.elementwise._BRIEF_SECONDS", 0)  # a brief call never streams
    x = rng.integers(-3, 3, 1001).astype(kind)
    with mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as launched:
        y = sparsenn.relu(x, path="dense")
    launch, (_, _, streams) = launched.call_args.args
    assert (launch.kernel.name, streams) == ("relu_dense_integers", True)
    np.testing.assert_array_equal(y, np.maximum(x, kind(0)), strict=True)


def test_only_large_results_that_are_not_inputs_stream():
    large = np.empty(max(machine.largest_cache_bytes(), 1 << 23), np.uint8)
    assert [is_worth_streaming(large.nbytes), is_worth_streaming(4096)] == [True, False]
    assert [can_stream(large), can_stream(large, large)] == [True, False]


@pytest.mark.parametrize(("sizes", "expected"), [(["48K\n", "98304K\n"], 96 << 20), ([], 32 << 20), (["?"], 32 << 20)])
def test_the_cache_size(sizes, expected, tmp_path, monkeypatch):
    for level, size in enumerate(sizes):
        (tmp_path / f"index{level}").mkdir()
        (tmp_path / f"index{level}" / "size").write_text(size)
    monkeypatch.setattr(machine, "_CACHES", tmp_path)
    assert machine.largest_cache_bytes.__wrapped__() == expected


@pytest.mark.parametrize("name", ["gelu", "layer_norm", "rms_norm", "log_softmax", "softmax"])
def test_streamed_layers(name, tiny_pieces, rng):
    op = next(op for op in OPS if op.name == name)
    shape = (2, 5, 131) if name == "softmax" else (3, 131)  # for softmax, the kernel of an inner axis
    options = {"normalized_shape": 131, "eps": 0.1} if "norm" in name else {"axis": 1} if "softmax" in name else {}
    x, dy = rng.standard_normal((2, *shape), np.float32)
    y = op.reference(x.astype(float), **options)
    check_at_every_offset(op.forward, {"x": x} | options, y, np.float32)
    if "norm" not in name:  # their backwards take no `out`
        saved = {"y": y.astype(np.float32)} if "y" in op.saved else {"x": x}
        expected = op.reference_backward(dy.astype(float), x.astype(float), **options)
        check_at_every_offset(op.backward, {"dy": dy} | saved | options, expected, np.float32)
