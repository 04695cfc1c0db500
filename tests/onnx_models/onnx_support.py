"""Small models from ONNX's text format, and their comparison with ONNX Runtime."""

import os
import warnings

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

import sparsenn  # noqa: E402
import sparsenn.onnx  # noqa: E402


def model_of(graph, opset=21, **weights):
    """`graph` is as `(float[N] x) => (float[N] y) { y = Relu(x) }`, and the keywords are its initializers."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> main {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(weights[name]), name) for name in weights)
    return model


def session_of(model, **options):
    return sparsenn.onnx.InferenceSession(model.SerializeToString(), **options)


def peer_of(source):
    """ONNX Runtime's session for a model or a path, without the optimisations that approximate."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, list):
            assert_same(ours, theirs)
        elif theirs.dtype.kind == "f":
            scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=2e-5 * scale, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def traced(session, feed):
    with sparsenn.trace() as decisions:
        session.run(None, feed)
    return decisions


def reference_operators(session, feed):
    return [decision.op for decision in traced(session, feed) if decision.path == "reference"]


def assert_matches_peer(model, *feeds, references=()):
    """Return our session, which gave ONNX Runtime's answers and left only these operators to the reference."""
    with warnings.catch_warnings():
        if references:
            warnings.filterwarnings("ignore", ".*onnx.reference")
        session = session_of(model)
        peer = peer_of(model)
        for feed in feeds:
            assert_same(session.run(None, feed), peer.run(None, feed))
        assert set(reference_operators(session, feeds[0])) == set(references)
    return session


ENCODER = """
(int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 32] y) {
    zero = Constant<value = int64[1] {0}>()
    one = Constant<value = int64[1] {1}>()
    two = Constant<value = int64[1] {2}>()
    heads = Constant<value = int64[2] {2, 16}>()
    shape = Shape(ids)
    length = Gather(shape, one)
    positions = Slice(position_table, zero, length, zero)
    words = Gather(word_table, ids)
    x = Add(words, positions)

    wide_mask = Unsqueeze<axes = [1, 2]>(mask)
    kept = Cast<to = 1>(wide_mask)
    dropped = Sub(unit, kept)
    bias = Mul(dropped, lowest)

    split = Concat<axis = 0>(shape, heads)
    q0 = MatMul(x, wq)
    k0 = MatMul(x, wk)
    v0 = MatMul(x, wv)
    q1 = Reshape(q0, split)
    k1 = Reshape(k0, split)
    v1 = Reshape(v0, split)
    q = Transpose<perm = [0, 2, 1, 3]>(q1)
    k = Transpose<perm = [0, 2, 3, 1]>(k1)
    v = Transpose<perm = [0, 2, 1, 3]>(v1)
    products = MatMul(q, k)
    scaled = Div(products, four)
    scores = Add(scaled, bias)
    weights = Softmax<axis = 3>(scores)
    mixed = MatMul(weights, v)
    by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
    whole = Shape(x)
    joined = Reshape(by_token, whole)
    projected = MatMul(joined, wo)
    biased = Add(bo, projected)
    h = Add(biased, x)

    mean = ReduceMean<axes = [-1]>(h)
    centred = Sub(h, mean)
    squares = Mul(centred, centred)
    variance = ReduceMean<axes = [-1]>(squares)
    padded = Add(variance, epsilon)
    deviation = Sqrt(padded)
    normed = Div(centred, deviation)
    gained = Mul(normed, gain)
    y = Add(gained, bo)
}
"""


def encoder():
    """One layer of BERT as old exporters spell it, with 50 words and 40 positions."""
    matrices = {name: normal(32, 32, seed=seed) / 6 for seed, name in enumerate(("wq", "wk", "wv", "wo"))}
    tables = {"word_table": normal(50, 32), "position_table": normal(40, 32)}
    scalars = {"unit": 1, "lowest": -10000, "four": 4, "epsilon": 1e-5}
    scalars = {name: np.float32(value) for name, value in scalars.items()}
    return model_of(ENCODER, 11, bo=normal(32), gain=normal(32, seed=1), **matrices, **tables, **scalars)


def tokens(*lengths):
    """A feed for `encoder`, with texts of these lengths."""
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return {"ids": np.random.default_rng(0).integers(50, size=mask.shape), "mask": mask.astype(np.int64)}


CONVOLUTIONAL = """
(float[batch, 3, height, width] x) => (float[batch, 5] y, float[batch, 32, ?, ?] features) {
    stem = Conv<pads = [1, 1, 1, 1]>(x, w1)
    normed = BatchNormalization(stem, gain, shift, shift, variance)
    active = Relu(normed)
    small = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    filtered = Conv<auto_pad = "SAME_UPPER", group = 16>(small, w2, shift)
    summed = Add(filtered, small)
    large = ConvTranspose<strides = [2, 2]>(summed, w3)
    features = Concat<axis = 1>(active, large)
    pooled = GlobalAveragePool(features)
    flat = Flatten(pooled)
    logits = Gemm<transB = 1>(flat, w4)
    y = Softmax(logits)
}
"""


def convolutional():
    filters = {"w1": normal(16, 3, 3, 3), "w2": normal(16, 1, 3, 3), "w3": normal(16, 16, 2, 2) / 4}
    norm = {"gain": normal(16) / 4, "shift": normal(16, seed=1), "variance": normal(16) ** 2 + 1}
    return model_of(CONVOLUTIONAL, 17, w4=normal(5, 32) / 8, **filters, **norm)
