"""What `onnx.reference` ignores or gets wrong, and the corners of folding and loops, against ONNX Runtime."""

import numpy as np
import pytest
from onnx_support import assert_matches_peer, assert_same, model_of, normal, onnx, session_of

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def model_for(nodes, feed, outputs="y", opset=21, **weights):
    """A model whose inputs have the feed's types and free sizes, and whose outputs' types are inferred."""
    model = model_of(f"() => () {{ {nodes} }}", opset, **weights)
    for name, x in feed.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, [None] * x.ndim))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    return onnx.shape_inference.infer_shapes(model)


def check(nodes, feed, outputs="y", references=(), **weights):
    return assert_matches_peer(model_for(nodes, feed, outputs, **weights), feed, references=references)


def recurrent(operator, attributes, lengths):
    """Return a model with every optional input, and its feed."""
    directions = 2 if "bidirectional" in attributes else 1
    width = 3 * GATES[operator]
    weights = {"w": normal(directions, width, 5), "r": normal(directions, width, 3), "b": normal(directions, 2 * width)}
    feed = {"x": normal(4, 3, 5), "lengths": np.int32(lengths), "h0": normal(directions, 3, 3)}
    outputs = ["y", "h"]
    if operator == "LSTM":
        feed |= {"c0": normal(directions, 3, 3, seed=1), "p": normal(directions, 9)}
        outputs.append("c")
    inputs = ["x", *weights, *list(feed)[1:]]
    node = f"{', '.join(outputs)} = {operator}<hidden_size = 3, {attributes}>({', '.join(inputs)})"
    return model_for(node, feed, " ".join(outputs), **weights), feed


@pytest.mark.parametrize(
    ("operator", "attributes"),
    [
        *[(name, f'direction = "{way}"') for name in GATES for way in ("forward", "reverse", "bidirectional")],
        *[(name, "clip = 0.3") for name in GATES],
        ("RNN", 'activations = ["Relu"]'),
        ("RNN", 'direction = "bidirectional", activations = ["Softsign", "Softplus"]'),
        ("GRU", "linear_before_reset = 1"),
        ("GRU", 'activations = ["HardSigmoid", "Elu"], activation_alpha = [0.3, 0.7], activation_beta = [0.4]'),
        ("LSTM", "input_forget = 1"),
        ("LSTM", 'activations = ["HardSigmoid", "Relu", "LeakyRelu"]'),
        ("LSTM", 'activations = ["Sigmoid", "ScaledTanh", "Tanh"], activation_alpha = [2.0], activation_beta = [0.5]'),
    ],
)
def test_recurrent_layers(operator, attributes):
    model, feed = recurrent(operator, attributes, [4, 1, 3])
    assert_matches_peer(model, feed, feed | {"lengths": np.int32([4, 4, 4])}, feed | {"lengths": np.int32([2, 0, 3])})


@pytest.mark.parametrize(
    ("attributes", "lengths", "message"),
    [
        ("clip = 1.0", [5, 1, 1], "sequence_lens must be from 0 to 4"),
        ("clip = 1.0", [4], "sequence_lens must have the shape"),
        ('activations = ["Tanh", "Mish"]', [4, 4, 4], "'Mish' is unknown"),
    ],
)
def test_a_recurrent_layer_names_what_is_wrong(attributes, lengths, message):
    model, feed = recurrent("GRU", attributes, lengths)
    with pytest.raises(ValueError, match=message):
        session_of(model).run(None, feed)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8])
@pytest.mark.parametrize(
    "attributes",
    [
        "pads = [0, 1, 1, 1]",
        'auto_pad = "SAME_LOWER", strides = [2, 2]',
        "strides = [2, 2], ceil_mode = 1, storage_order = 1",
        "dilations = [2, 1]",
    ],
)
def test_max_pools_and_their_indices(attributes, dtype):
    x = np.round(2 * normal(2, 3, 5, 6) - 3).astype(dtype)  # with ties, and mostly below the padding's zero
    check(f"y, i = MaxPool<kernel_shape = [2, 3], {attributes}>(x)", {"x": x}, "y i")


@pytest.mark.parametrize(
    ("node", "weights"),
    [
        ("AveragePool<kernel_shape = [2, 2], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(x)", {}),
        ("MaxPool<kernel_shape = [3, 3], pads = [0, 1, 2, 1]>(x)", {}),
        ('LpPool<kernel_shape = [2, 2], strides = [2, 2], p = 3, auto_pad = "SAME_LOWER">(x)', {}),
        ("Resize(x, , scales)", {"scales": np.float32([1, 1, 1, 0.7])}),
        ("Slice(x, start, end, back, back)", {"start": [-19], "end": [-99], "back": [-1]}),
    ],
)
def test_a_constant_input_gives_what_a_fed_one_does(node, weights):
    x = normal(1, 2, 5, 10)
    fed = check(f"y = {node}", {"x": x}, **weights).run(None, {"x": x})
    assert_same(session_of(model_for(f"y = {node}", {}, x=x, **weights)).run(None, {}), fed)


def test_a_pool_that_only_the_reference_could_run_is_refused():
    feed = {"x": normal(1, 1, 2, 2, 2, 2)}
    with pytest.raises(ValueError, match="at most three axes"):
        session_of(model_for("y = MaxPool<kernel_shape = [1, 1, 1, 2]>(x)", feed)).run(None, feed)


def test_cubic_sampling_with_border_padding_is_refused():
    feed = {"x": normal(1, 1, 4, 4), "grid": normal(1, 2, 2, 2)}
    with pytest.raises(ValueError, match="cubic sampling with border padding"):
        session_of(model_for('y = GridSample<mode = "cubic", padding_mode = "border">(x, grid)', feed))


def test_a_result_of_the_wrong_shape_is_refused(monkeypatch):
    feed = {"x": normal(2, 3)}
    session = session_of(model_for("y = Softsign(x)", feed))
    monkeypatch.setattr("onnx.reference.ReferenceEvaluator.run", lambda *_: [normal(3, 2)])
    with pytest.raises(ValueError, match=r"Softsign node 'y'.*shape \(3, 2\)"):
        session.run(None, feed)


@pytest.mark.parametrize("zero", [np.uint8(128), np.int8(-3), np.int16(5)])
def test_quantising_saturates(zero):
    feed = {"x": np.float32([-3e38, -1e9, -0.25, 0.75, 1e9, np.inf])}
    session = session_of(model_for("y = QuantizeLinear(x, scale, zero)", feed, scale=np.float32(0.5), zero=zero))
    low, high = np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max
    assert_same(session.run(None, feed), [np.array([low, low, zero, zero + 2, high, high], zero.dtype)])


def test_a_left_matrix_has_a_zero_point_for_each_row():
    feed = {"x": np.uint8([[1, 2], [30, 40]])}
    model = model_for("y = MatMulInteger(x, w, zero)", feed, w=np.eye(2, dtype=np.uint8), zero=np.uint8([2, 10]))
    assert_same(session_of(model).run(None, feed), [np.int32([[-1, 0], [20, 30]])])


@pytest.mark.parametrize("scales", [[0.7, 0.9], [1.5, 1.3]])
def test_quantised_values_are_resized_as_floats_are(scales):
    x = np.arange(70, dtype=np.uint8).reshape(1, 1, 10, 7)
    check("y = Resize(x, , scales)", {"x": x}, scales=np.float32([1, 1, *scales]))


def test_one_hot_truncates_floats():
    feed = {"x": np.float32([[0, 1.7, -1, 9]])}
    check("y = OneHot<axis = -2>(x, depth, values)", feed, depth=np.float32(3.5), values=np.float32([2, 5]))


def test_strings_come_back_as_objects():
    check("y = StringNormalizer(x)", {"x": np.array(["a", "bc"], object)}, references=["StringNormalizer"])


@pytest.mark.parametrize("position", [-2, -1, 0, 1, 2])
def test_inserting_into_a_sequence(position):
    nodes = "pair = SequenceConstruct(x, x)  y = SequenceInsert(pair, w, at)"
    check(nodes, {"x": normal(2)}, references=["SequenceConstruct"], w=normal(3), at=position)


LOOP = "y = Loop<body = body(int64 i, bool c) => (bool go, float[3] row) { go = Less(i, one)  row = Neg(x) }>"


@pytest.mark.parametrize("count", [0, 1, 5])
@pytest.mark.parametrize("condition", ["yes", '""'])
def test_a_loop_stacks_rows_until_its_count_or_its_bodys_condition(count, condition):
    check(f"{LOOP}(count, {condition})", {"x": normal(3), "count": np.array(count)}, one=1, yes=True)


def test_a_value_that_a_graph_returns_twice_is_two_arrays():
    body = "body(int64 i, bool c, float[3] s) => (bool c, float[3] t, float[3] t) { t = Neg(s) }"
    feed = {"x": normal(3)}
    model = model_for(f'y, rows = Loop<body = {body}>(one, "", x)', feed, "y rows", one=1)
    model.graph.output.append(model.graph.output[0])
    y, rows, again = session_of(model).run(None, feed)
    assert_same([y, rows, again], [-feed["x"], -feed["x"][None], -feed["x"]])
    assert not np.shares_memory(y, rows)
    assert not np.shares_memory(y, again)


def test_an_input_may_be_named_as_anothers_shape():
    check('y = Reshape(x, "x.shape")', {"x": normal(2, 6), "x.shape": np.array([3, 4])})


def test_a_constant_index_out_of_range_names_its_node():
    feed = {"x": normal(5, 5)}
    model = model_for("rows = Gather(w, picks)  y = Add(x, rows)", feed, w=normal(30, 5), picks=[0, 1, 2, 3, 99])
    with pytest.raises(ValueError, match="out of range, in the Gather node 'rows'"):
        session_of(model).run(None, feed)
