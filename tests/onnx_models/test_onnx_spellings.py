"""Layers as TensorFlow's and Paddle's converters spell them, which must become the same steps as PyTorch's."""

import pytest
from onnx_support import assert_matches_peer, assert_same, model_of, normal, peer_of, session_of, tokens, traced

# Channels come last, with a transpose on each side of a convolution. Padding and batch norm are nodes of their own.
TENSORFLOW_IMAGES = """
(float[N, H, W, 3] x) => (float[N, 5] y)
<int64[8] pads = {0, 0, 0, 0, 0, 1, 1, 0}, int64[2] spatial = {2, 3}, float zero = {0}, float six = {6}> {
    padded = Pad(x, pads)
    first = Transpose<perm = [0, 3, 1, 2]>(padded)
    stem = Conv<strides = [2, 2]>(first, w1)
    last = Transpose<perm = [0, 2, 3, 1]>(stem)
    scaled = Mul(last, gain)
    shifted = Add(scaled, shift)
    active = Clip(shifted, zero, six)
    first2 = Transpose<perm = [0, 3, 1, 2]>(active)
    filtered = Conv<auto_pad = "SAME_UPPER">(first2, w2)
    last2 = Transpose<perm = [0, 2, 3, 1]>(filtered)
    biased = Add(last2, shift)
    summed = Add(biased, active)
    rectified = Relu(summed)
    first3 = Transpose<perm = [0, 3, 1, 2]>(rectified)
    pooled = GlobalAveragePool(first3)
    flat = Squeeze(pooled, spatial)
    y = MatMul(flat, w3)
}
"""

# Every scalar has the shape [1], a bias is reshaped at run time, and hard-swish is spelled out.
PADDLE_IMAGES = """
(float[N, 3, H, W] x) => (float[N, 5] y)
<int64[4] column = {1, 16, 1, 1}, float[1] three = {3}, float[1] sixth = {6}, float zero = {0}, float six = {6},
 int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] rest = {-1}> {
    stem = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w1)
    normed = BatchNormalization(stem, gain, shift, shift, variance)
    raised = Add(normed, three)
    gate = Clip(raised, zero, six)
    gated = Mul(normed, gate)
    active = Div(gated, sixth)
    filtered = Conv<pads = [1, 1, 1, 1]>(active, w2)
    bias = Reshape(shift, column)
    biased = Add(filtered, bias)
    same = Identity(biased)
    rectified = Relu(same)
    pooled = GlobalAveragePool(rectified)
    shape = Shape(pooled)
    narrow = Cast<to = 6>(shape)
    batch = Slice(narrow, i0, i1, i0)
    wide = Cast<to = 7>(batch)
    rows = Concat<axis = 0>(wide, rest)
    flat = Reshape(pooled, rows)
    y = MatMul(flat, w3)
}
"""


def dense(name, x):
    """Keras's layer on three axes: the rows are merged, with sizes in int32, and split again."""
    return f"""
        {name}_shape = Shape({x})
        {name}_sizes = Cast<to = 6>({name}_shape)
        {name}_free = Gather({name}_sizes, leading)
        {name}_count = ReduceProd<keepdims = 0>({name}_free)
        {name}_rows = Unsqueeze({name}_count, i0)
        {name}_narrow = Concat<axis = 0>({name}_rows, width)
        {name}_matrix = Cast<to = 7>({name}_narrow)
        {name}_x = Reshape({x}, {name}_matrix)
        {name}_sums = MatMul({name}_x, w{name})
        {name}_split = Reshape({name}_sums, {name}_shape)
        {name} = Add({name}_split, shift)
    """


# Its layer norm scales the input and the mean apart, and its GELU may use the complementary error function.
TENSORFLOW_TEXT = f"""
(int64[N, T] ids, int64[N, T] mask) => (float[N, T, 16] y)
<int32[2] leading = {{0, 1}}, int32[1] width = {{16}}, int64[1] i0 = {{0}}, int64[2] inner = {{1, 2}},
 int64[4] heads = {{0, -1, 2, 8}}, float one = {{1}}, float lowest = {{-10000}}, float root = {{2.828427}},
 float half = {{0.5}}, float inverse_root = {{0.70710678}}, float epsilon = {{0.001}}> {{
    x = Gather(table, ids)
    wide_mask = Unsqueeze(mask, inner)
    kept = Cast<to = 1>(wide_mask)
    dropped = Sub(one, kept)
    bias = Mul(dropped, lowest)
    {dense("q", "x")} {dense("k", "x")} {dense("v", "x")}
    q1 = Reshape(q, heads)
    k1 = Reshape(k, heads)
    v1 = Reshape(v, heads)
    q2 = Transpose<perm = [0, 2, 1, 3]>(q1)
    k2 = Transpose<perm = [0, 2, 3, 1]>(k1)
    v2 = Transpose<perm = [0, 2, 1, 3]>(v1)
    products = MatMul(q2, k2)
    scaled = Div(products, root)
    scores = Add(scaled, bias)
    weights = Softmax(scores)
    mixed = MatMul(weights, v2)
    by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Reshape(by_token, q_shape)
    {dense("o", "joined")}
    halved = Mul(half, o)
    negated = Neg(o)
    argument = Mul(negated, inverse_root)
    error = Erf(argument)
    complement = Sub(one, error)
    h = Mul(halved, complement)
    mean = ReduceMean<axes = [2]>(h)
    centred = Sub(h, mean)
    squares = Mul(centred, centred)
    moment = ReduceMean<axes = [2]>(squares)
    raised = Add(moment, epsilon)
    deviation = Sqrt(raised)
    inverse = Reciprocal(deviation)
    factor = Mul(inverse, gain)
    stretched = Mul(h, factor)
    offset = Mul(mean, factor)
    moved = Sub(shift, offset)
    y = Add(stretched, moved)
}}
"""
VECTORS = {"gain": normal(16), "shift": normal(16, seed=1)}


def tensorflow_text():
    matrices = {f"w{name}": normal(16, 16, seed=seed) / 4 for seed, name in enumerate("qkvo")}
    return model_of(TENSORFLOW_TEXT, 13, table=normal(50, 16), **matrices, **VECTORS)


@pytest.mark.parametrize(
    ("graph", "order"), [(TENSORFLOW_IMAGES, (0, 2, 3, 1)), (PADDLE_IMAGES, (0, 1, 2, 3))], ids=["tensorflow", "paddle"]
)
def test_each_convolution_is_one_step(graph, order):
    weights = {"w1": normal(16, 3, 3, 3), "w2": normal(16, 16, 3, 3) / 12, "w3": normal(16, 5)}
    model = model_of(graph, 13, variance=normal(16) ** 2 + 1, **weights, **VECTORS)
    feeds = [{"x": normal(*shape).transpose(order).copy()} for shape in ((2, 3, 12, 9), (1, 3, 5, 20))]
    steps = [each.op for each in traced(assert_matches_peer(model, *feeds), feeds[0])]
    assert steps == ["Conv", "Conv", "GlobalAveragePool", "MatMul"]


def test_tensorflows_encoder_runs_as_fused_steps():
    session = assert_matches_peer(tensorflow_text(), tokens(12, 3), tokens(1), tokens(9, 9, 7))
    steps = [each.op for each in traced(session, tokens(12, 3))]
    assert steps[-4:] == ["MatMul", "attention", "MatMul", "layer_norm"]


def test_tensorflows_encoder_skips_its_padding():
    session = session_of(tensorflow_text(), skip_padding=True)
    feed = tokens(30, 2, 9, 1)
    is_real = feed["mask"] == 1
    (expected,) = peer_of(tensorflow_text()).run(None, feed)
    assert_same([session.run(None, feed)[0][is_real]], [expected[is_real]])
    assert any("42 of 120" in each.reason for each in traced(session, feed))
