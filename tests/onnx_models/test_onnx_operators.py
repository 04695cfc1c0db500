"""Operators against ONNX Runtime, with free sizes, and each at several of them."""

import numpy as np
import pytest
from onnx_support import (
    assert_matches_peer,
    assert_same,
    convolutional,
    encoder,
    model_of,
    normal,
    onnx,
    session_of,
    tokens,
    traced,
)

CONSTANTS = {
    **{f"i{value}": np.array([value]) for value in range(5)},
    **{f"minus{value}": np.array([-value]) for value in range(1, 4)},
    "last": np.array([2**63 - 1]),
    "first": np.array([-(2**63)]),
    "s0": np.array(0),
    "s1": np.array(1),
    "s3": np.array(3),
    "i23": np.array([2, 3]),
    "picks": np.array([[0, -1], [0, 0]]),
    "pads": np.array([0, 0, 1, 0, 0, 0, 2, 1]),
    "half": np.float32(0.5),
    "two": np.float32(2),
    "doubled": np.float32([1, 1, 2, 2]),
    "stretched": np.float32([1, 1, 1.5, 0.7]),
    "channels": normal(4),
    "variances": normal(4) ** 2,
    "per_channel": normal(4, 1, 1),
    "filters": normal(6, 4, 3, 2),
    "grouped": normal(4, 2, 3, 3),
    "matrix": normal(4, 4),
}
SHAPES = [(2, 4, 7, 6), (1, 4, 3, 9), (3, 4, 12, 12)]

# Each is the body of a graph from x, of the shape (N, 4, H, W), to y. It may start with its opset.
OURS = """
y = Abs(x)
y = Erf(x)
y = Sigmoid(x)
y = Tanh(x)
y = Softplus(x)
y = Mish(x)
y = Elu<alpha = 0.3>(x)
y = LeakyRelu<alpha = 0.2>(x)
y = PRelu(x, per_channel)
y = HardSigmoid(x)
y = HardSigmoid<alpha = 0.3, beta = 0.1>(x)
y = HardSwish(x)
y = Gelu(x)
y = Gelu<approximate = "tanh">(x)
y = Clip(x, half, two)
y = Clip(x, two, half)
y = Clip(x, , half)
y = Pow(x, two)
y = Pow(x, s3)
y = Reciprocal(x)
y = Sum(x, x, half)
y = Mean(x, x, half)
y = Max(x, half, per_channel)
a = Greater(x, half) b = Not(a) y = Where(b, x, two)
a = Mul(x, two) b = Cast<to = 7>(a) c = Div(b, minus2) y = Cast<to = 1>(c)
a = Dropout(x) y = Identity(a)
y = Softmax<axis = 1>(x)
y = LogSoftmax(x)
11 y = Softmax(x)
11 y = LogSoftmax<axis = 2>(x)
11 y = ReduceMean<axes = [2, -1], keepdims = 0>(x)
y = ReduceSum(x, i1)
y = ReduceSum<noop_with_empty_axes = 1>(x)
y = ReduceMax(x)
y = ReduceL2(x, minus1)
y = ReduceSumSquare<keepdims = 0>(x, i23)
y = LpNormalization<axis = 1>(x)
y = GlobalMaxPool(x)
y = InstanceNormalization(x, variances, channels)
y = GroupNormalization<num_groups = 2>(x, variances, channels)
y = BatchNormalization<epsilon = 0.1>(x, channels, channels, channels, variances)
a = Transpose<perm = [0, 2, 3, 1]>(x) y = LayerNormalization(a, variances, channels)
23 a = Transpose<perm = [0, 2, 3, 1]>(x) y = RMSNormalization(a, channels)
y = Conv<pads = [1, 0, 2, 1], strides = [2, 1]>(x, filters)
y = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(x, filters)
y = Conv<auto_pad = "SAME_LOWER", strides = [3, 1]>(x, filters)
y = Conv<group = 2, dilations = [1, 2], pads = [1, 1, 1, 1]>(x, grouped, channels)
y = ConvTranspose<strides = [2, 3], pads = [1, 0, 1, 0], output_padding = [1, 0]>(x, grouped)
y = ConvTranspose<strides = [2, 2], pads = [0, 1, 1, 0], group = 2>(x, grouped, channels)
y = ConvTranspose<strides = [2, 2], auto_pad = "SAME_UPPER">(x, grouped)
y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)
y = MaxPool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>(x)
y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER">(x)
y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)
y = AveragePool<kernel_shape = [3, 3], pads = [0, 1, 2, 1], count_include_pad = 1>(x)
y = AveragePool<kernel_shape = [3, 2], strides = [2, 2], auto_pad = "SAME_LOWER">(x)
y = AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1>(x)
y = Pad(x, pads, half)
y = Pad<mode = "reflect">(x, pads)
y = Pad<mode = "edge">(x, i23, , minus1)
amounts = Concat<axis = 0>(minus1, i2) y = Pad(x, amounts, , i2)
y = Resize(x, , doubled)
y = Resize<mode = "linear">(x, , doubled)
y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , doubled)
y = Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , doubled)
y = Resize<mode = "linear">(x, , stretched)
y = Resize<mode = "cubic">(x, , doubled)
s = Shape<start = 2>(x) t = Add(s, i3) y = Resize<mode = "linear", axes = [2, 3]>(x, , , t)
y = DepthToSpace<blocksize = 2>(x)
y = DepthToSpace<blocksize = 2, mode = "CRD">(x)
y = Transpose(x)
y = Flatten<axis = -2>(x)
y = Gather<axis = 2>(x, picks)
y = Gather<axis = -1>(x, s1)
y = Slice(x, i1, last, i2, i2)
y = Slice(x, minus2, first, i3, minus2)
y = Slice(x, i2, i4, i2)
y = Slice(x, i4, i2, i2)
a, y = Split<axis = 2, num_outputs = 2>(x)
11 a, y = Split<axis = 1, split = [1, 3]>(x)
a = Unsqueeze(x, i23) y = Squeeze(a)
repeats = Concat<axis = 0>(i2, i1, i23) y = Tile(x, repeats)
shape = Concat<axis = 0>(i0, minus1, i2) y = Reshape(x, shape)
a = Transpose<perm = [0, 1, 3, 2]>(x) y = MatMul(x, a)
a = Transpose<perm = [0, 2, 3, 1]>(x) y = MatMul(a, channels)
a = Transpose<perm = [0, 2, 1, 3]>(x) y = MatMul(matrix, a)
a = ReduceMax<keepdims = 0>(x, i23) y = Gemm<alpha = 0.5, beta = 2.0>(a, matrix, channels)
a = ReduceMax<keepdims = 0>(x, i23) y = Gemm<transA = 1>(a, a, half)
y = Einsum<equation = "nchw,nchv->ncwv">(x, x)
y = Einsum<equation = "...chw,dc->...hwd">(x, matrix)
s = Shape(x) y = ConstantOfShape<value = float[1] {3}>(s)
s = Shape(x) y = Expand(per_channel, s)
n = Size(x) f = Cast<to = 1>(n) r = Sqrt(f) y = Div(x, r)
s = Shape(x) w = Gather(s, s3) r = Range(s0, w, s1) f = CastLike(r, x) y = Add(x, f)
s = Shape<start = 3>(x) t = Div(s, i2) u = Mod(s, i3) v = Max(t, u) y = Slice(x, i0, v, i3)
s = Shape<start = 3>(x) t = Sub(i4, s) u = Div(t, i2) y = Slice(x, u, last, i3)
s = Shape<start = 3>(x) f = Cast<to = 1>(s) g = Mul(f, half) t = Cast<to = 7>(g) y = Slice(x, i0, t, i3)
s = Shape<start = 1>(x) n = ReduceProd(s) t = Concat<axis = 0>(minus1, n) y = Reshape(x, t)
"""
# And the operators that they leave to `onnx.reference`.
PARTLY_OURS = {
    "a = Relu(x) b = NonZero(a) c = Cast<to = 1>(b) y = Tanh(c)": ["NonZero"],
    "a, b = TopK(x, i2) y = Neg(a)": ["TopK"],
    "11 a = Hardmax(x) y = Add(a, x)": ["Hardmax"],
    "a = SplitToSequence<axis = 1>(x) b = SequenceAt(a, s1) y = Neg(b)": ["SplitToSequence", "SequenceAt"],
    "11 q, scale, zero = DynamicQuantizeLinear(x) y = DequantizeLinear(q, scale, zero)": [
        "DynamicQuantizeLinear",
        "DequantizeLinear",
    ],
}


def graph_of(line):
    opset, _, body = line.partition(" ") if line[0].isdigit() else (21, "", line)
    model = model_of(f"(float[N, 4, H, W] x) => (float[] y) {{ {body} }}", int(opset))
    used = {name for node in model.graph.node for name in node.input} & CONSTANTS.keys()
    model.graph.initializer.extend(onnx.numpy_helper.from_array(CONSTANTS[name], name) for name in sorted(used))
    return model


@pytest.mark.parametrize("line", [*OURS.strip().splitlines(), *PARTLY_OURS])
def test_operator(line):
    feeds = [{"x": normal(*shape)} for shape in SHAPES]
    assert_matches_peer(graph_of(line), *feeds, references=PARTLY_OURS.get(line, ()))


def test_an_encoder_runs_as_fused_steps():
    session = assert_matches_peer(encoder(), tokens(12, 3), tokens(1), tokens(40, 40, 7))
    steps = [decision.op for decision in traced(session, tokens(12, 3))]
    assert steps[-4:] == ["MatMul", "attention", "MatMul", "layer_norm"]


def test_a_convolutional_network_takes_any_even_size():
    feeds = [{"x": normal(*shape)} for shape in ((2, 3, 8, 12), (1, 3, 2, 2), (0, 3, 4, 4), (3, 3, 30, 18))]
    session = assert_matches_peer(convolutional(), *feeds)
    with pytest.raises(ValueError, match="Concat node 'features'"):
        session.run(None, {"x": normal(1, 3, 7, 8)})


def test_axes_of_one_name_may_differ_where_they_broadcast():
    model = model_of("(float[N, M] a, float[N, M] b) => (float[N, M] y) { y = Sub(a, b) }")
    pairs = [((3, 4), (3, 4)), ((1, 4), (3, 1)), ((3, 4), (1, 1)), ((0, 4), (1, 4)), ((5, 2), (5, 2))]
    assert_matches_peer(model, *[{"a": normal(*a), "b": normal(*b, seed=1)} for a, b in pairs])


def test_a_shape_may_be_fed():
    model = model_of("(float[N] x, int64[K] shape) => (float[] y) { a = Reshape(x, shape) y = Softmax(a) }")
    shapes = ([3, 4], [4, 3], [-1, 2], [0], [2, 3, 2], [12])
    session = assert_matches_peer(model, *[{"x": normal(12), "shape": np.array(shape)} for shape in shapes])
    for shape in ([5, 3], [-1, -1], [-3, -4], [-1, 5], [12, 0]):
        with pytest.raises(ValueError, match="Reshape node 'a'"):
            session.run(None, {"x": normal(12), "shape": shape})


@pytest.mark.parametrize("opset", [11, 21])
def test_a_branch_on_the_data_keeps_our_steps(opset):
    graph = """(float[N, 4] x) => (float[] y) {
        total = ReduceMax<keepdims = 0>(x)
        is_large = Greater(total, two)
        y = If(is_large) <
            then_branch = large () => (float[] a) { a = MatMul(x, w) },
            else_branch = small () => (float[] b) { c = Flatten<axis = 0>(x) b = Softmax(c) }
        >
    }"""
    model = model_of(graph, opset, two=np.float32(2), w=normal(4, 4))
    feeds = [{"x": normal(3, 4) + 9}, {"x": normal(2, 4) - 9}, {"x": normal(5, 4) + 9}]
    assert "MatMul" in [each.op for each in traced(assert_matches_peer(model, *feeds), feeds[0])]


def test_a_branch_on_a_size_follows_each_feed():
    graph = """(float[N, M] x) => (float[] y) {
        columns = Shape<start = 1>(x)
        is_single = Equal(columns, one)
        z = If(is_single) <
            then_branch = single () => (float[] a) { a = Squeeze(x, one) },
            else_branch = several () => (float[] b) { b = Identity(x) }
        >
        y = Relu(z)
    }"""
    assert_matches_peer(model_of(graph, one=[1]), *[{"x": normal(*shape)} for shape in ((3, 2), (3, 1), (1, 5))])


@pytest.mark.parametrize("condition", ["", "yes"])
def test_a_loop_carries_and_stacks_values(condition):
    graph = f"""(float[N, 4] x, int64 count) => (float[N, 4] y, float[?, N, 4] steps) {{
        y, steps = Loop(count, {condition}, x) <
            body = step (int64 i, bool going, float[N, 4] h) => (bool goes_on, float[N, 4] next, float[N, 4] seen) {{
                product = MatMul(h, w)
                next = Tanh(product)
                seen = Add(next, x)
                goes_on = Less(i, limit)
            }}
        >
    }}"""
    model = model_of(graph, w=normal(4, 4), yes=True, limit=4)
    assert_matches_peer(model, *[{"x": normal(2, 4), "count": np.array(count)} for count in (3, 1, 9)])


def test_a_scan_takes_any_axis_and_direction():
    graph = """(float[2] start, float[2, T] x) => (float[2] y, float[2, T] sums) {
        y, sums = Scan(start, x) <
            num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [-1],
            body = step (float[2] total, float[2] each) => (float[2] next, float[2] seen) {
                next = Add(total, each)
                seen = Identity(next)
            }
        >
    }"""
    assert_matches_peer(model_of(graph), {"start": normal(2), "x": normal(2, 5)})


def test_dequantised_weights_are_folded_into_a_product_of_ours():
    graph = "(float[N, 8] x) => (float[N, 6] y) { w = DequantizeLinear(q, scale) y = MatMul(x, w) }"
    model = model_of(graph, 13, q=(normal(8, 6) * 30).astype(np.int8), scale=normal(6) ** 2)
    assert_matches_peer(model, {"x": normal(3, 8)})


def test_a_dynamically_quantised_product_is_right():
    graph = """(float[N, 8] x) => (float[N, 6] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        sums = MatMulInteger(q, w, zero)
        floats = Cast<to = 1>(sums)
        y = Mul(floats, scale)
    }"""
    model = model_of(graph, 11, w=(normal(8, 6) * 20).astype(np.int8))
    assert_matches_peer(model, {"x": normal(3, 8)}, references=["DynamicQuantizeLinear"])


def test_a_slow_operator_is_warned_of_once():
    model = model_of("(float[N, 3, 2, 2] x) => (float[N, 3, 2, 2] y) { a = LRN<size = 3>(x) y = LRN<size = 3>(a) }")
    with pytest.warns(UserWarning, match="model's LRN, .*onnx.reference") as warned:
        session_of(model).run(None, {"x": normal(1, 3, 2, 2)})
    assert len(warned) == 1


def test_random_operators_are_not_folded():
    session = session_of(model_of("() => (float[50] y) { y = RandomNormal<shape = [50]>() }"))
    assert not np.array_equal(session.run(None, {}), session.run(None, {}))


def test_strings_and_sequences_may_be_fed():
    graph = "(string[N] words, seq(float[2]) rows) => (string[M] twice, float[?] y) {"
    graph += "twice = Concat<axis = 0>(words, words) y = ConcatFromSequence<axis = 0>(rows) }"
    found = session_of(model_of(graph)).run(None, {"words": ["a", "bc"], "rows": [normal(2), normal(2)]})
    assert_same(found, [np.array(["a", "bc"] * 2, object), np.tile(normal(2), 2)])
