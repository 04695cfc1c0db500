"""Reading files: their forms, and the errors of bad ones."""

import numpy as np
import pytest
from onnx_support import assert_matches_peer, assert_same, encoder, model_of, normal, onnx, session_of, sparsenn, tokens

InferenceSession = sparsenn.onnx.InferenceSession
ADD = "(float[N, 4] x) => (float[N, 4] y) { y = Add(x, w) }"
FEED = {"x": normal(2, 4)}


def save_external(model, path, location="weights.bin"):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0, convert_attribute=True)
    return path


def with_location(path, location):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


def test_a_path_its_text_its_bytes_and_external_weights_give_one_model(tmp_path):
    onnx.save(encoder(), tmp_path / "whole.onnx")
    expected = session_of(encoder()).run(None, tokens(5, 2))
    split = save_external(encoder(), tmp_path / "split.onnx")
    for source in (tmp_path / "whole.onnx", str(tmp_path / "whole.onnx"), split):
        np.testing.assert_array_equal(InferenceSession(source).run(None, tokens(5, 2)), expected)
    with pytest.raises(ValueError, match="pass the model's path"):
        InferenceSession(split.read_bytes())
    options = sparsenn.onnx.SessionOptions()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    np.testing.assert_array_equal(InferenceSession(split.read_bytes(), options).run(None, tokens(5, 2)), expected)


def test_external_data_works_through_the_links_of_a_hugging_face_cache(tmp_path):
    save_external(model_of(ADD, w=normal(4)), tmp_path / "blobs" / "model.onnx")
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert_same(InferenceSession(tmp_path / "snapshot" / "model.onnx").run(None, FEED), [FEED["x"] + normal(4)])


def test_external_data_outside_the_models_folder_is_refused(tmp_path):
    path = save_external(model_of(ADD, w=normal(4)), tmp_path / "model" / "model.onnx")
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    with pytest.raises(ValueError, match="missing"):
        InferenceSession(path)
    (path.parent / "link.bin").symlink_to(outside)
    for location in ("../weights.bin", str(outside), "link.bin"):
        with pytest.raises(ValueError, match="outside the model's folder"):
            InferenceSession(with_location(path, location))


def test_truncated_external_data_is_refused(tmp_path):
    path = save_external(model_of(ADD, w=normal(4)), tmp_path / "model.onnx")
    (tmp_path / "weights.bin").write_bytes(bytes(12))
    with pytest.raises(ValueError, match=r"'w'.*truncated"):
        InferenceSession(path)


def test_every_truncation_is_refused():
    whole = model_of(ADD, w=normal(4)).SerializeToString()
    for length in range(len(whole)):
        with pytest.raises(ValueError, match="can't load"):
            InferenceSession(whole[:length])


def test_foreign_files_are_refused(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=normal(4))
    (tmp_path / "pointer.onnx").write_text("version 1\noid sha256:0123\nsize 90387606\n")
    for path in tmp_path.iterdir():
        with pytest.raises(ValueError, match=f"{path.name}.*isn't an ONNX model"):
            InferenceSession(path)
    with pytest.raises(FileNotFoundError):
        InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="path_or_bytes"):
        InferenceSession(3)


@pytest.mark.parametrize(
    ("domain", "operator"), [("", "Frobnicate"), ("com.example", "Relu"), ("ai.onnx.ml", "ZipMap")]
)
def test_an_operator_that_nothing_implements_is_named_at_loading(domain, operator):
    model = model_of("(float[N, 4] x) => (float[N, 4] y) { y = Relu(x) unused = Relu(x) }")
    model.graph.node[1].MergeFrom(onnx.NodeProto(op_type=operator, domain=domain, name="odd one"))
    if operator == "ZipMap":
        model.graph.node[1].attribute.append(onnx.helper.make_attribute("classlabels_int64s", range(4)))
    if domain:
        model.opset_import.add(domain=domain, version=1)
    with pytest.raises(ValueError, match=f"'{operator}' of the domain '{domain or 'ai.onnx'}', at the node 'odd one'"):
        session_of(model)


@pytest.mark.parametrize("dims", [[5], [3], [-1], [-2, -2], [4, 0]])
def test_a_tensor_whose_data_doesnt_fit_its_shape_is_refused(dims):
    model = model_of(ADD, w=normal(4))
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ValueError, match=r"tensor 'w'.*its shape"):
        session_of(model)


def test_sizes_past_the_memory_limit_are_refused_before_they_are_allocated():
    declared = model_of(ADD, w=normal(4))
    declared.graph.initializer[0].dims[:] = [2**31, 2**31]
    huge = np.array([2**25, 2**25])
    for model in (
        declared,
        model_of("(float[33554432, 33554432] x) => (float[?, ?] y) { y = Relu(x) }"),
        model_of("() => (float[?, ?] y) { y = ConstantOfShape(huge) }", huge=huge),
        model_of("(float[1, 1] x) => (float[?, ?] y) { y = Expand(x, huge) }", huge=huge),
        model_of("(float[1, 1] x) => (float[?, ?] y) { y = Tile(x, huge) }", huge=huge),
    ):
        with pytest.raises(MemoryError, match="memory limit"):
            session_of(model).run(None, {"x": [[1]]})


def test_a_call_past_the_memory_limit_raises():
    session = session_of(model_of("(float[N, 1] x, float[M] w) => (float[N, M] y) { y = Add(x, w) }"))
    sparsenn.set_memory_limit(2**20)
    with pytest.raises(MemoryError, match="memory limit"):
        session.run(None, {"x": normal(1000, 1), "w": normal(1000)})
    assert session.run(None, {"x": [[1]], "w": [2]})[0].tolist() == [[3]]


@pytest.mark.parametrize(
    ("body", "opset", "message"),
    [
        ("y = Add(x, missing)", 21, "missing"),
        ("y = Relu(z) z = Relu(y)", 21, "cycle"),
        ("i = Shape(x) y = Add(x, i)", 21, "inconsistent type"),
        ("y = Transpose<perm = [0, 0]>(x)", 21, "Transpose node 'y'"),
        ("y = MatMul(x, x)", 21, "MatMul node 'y'"),
        ("y = Relu(x)", 999, "upgrade the onnx package"),
    ],
)
def test_an_invalid_graph_is_refused_at_loading(body, opset, message):
    with pytest.raises(ValueError, match=message):
        session_of(model_of(f"(float[2, 4] x) => (float[2, 4] y) {{ {body} }}", opset))


def test_files_that_onnx_runtime_forgives_work():
    model = model_of("(float[] x) => (float[9] y) <float[7, 7] z> { y = Neg(z) z = Relu(x) }")
    model.graph.node[0].domain = "ai.onnx"
    assert_same(session_of(model).run(None, FEED), [-np.maximum(FEED["x"], 0)])


def test_local_functions_and_sparse_initializers_work():
    model = model_of("(float[N, 4] x) => (float[N, 4] y) { y = local.Shifted<alpha = 0.5>(x, w) }")
    model.opset_import.add(domain="local", version=1)
    function = """<domain: "local", opset_import: ["": 21]>
        Shifted <alpha> (a, b) => (c) { sum = Add(a, b) c = LeakyRelu<alpha: float = @alpha>(sum) }"""
    model.functions.append(onnx.parser.parse_function(function))
    values = onnx.numpy_helper.from_array(np.float32([5, 7]), "w")
    indices = onnx.numpy_helper.from_array(np.array([1, 3]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [4]))
    assert_matches_peer(model, FEED)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Softmax(x)"),
        (9, "y = Clip<min = -0.5>(x)"),
        (9, "y = Pad<pads = [0, 0, 1, 0, 0, 0, 2, 1]>(x)"),
        (9, "y = Slice<starts = [1], ends = [3], axes = [2]>(x)"),
        (9, "scales = Constant<value = float[4] {1, 1, 2, 2}>() y = Upsample(x, scales)"),
        (10, 'scales = Constant<value = float[4] {1, 1, 2, 2}>() y = Resize<mode = "linear">(x, scales)'),
    ],
)
def test_old_opsets_are_converted(opset, body):
    model = model_of(f"(float[N, 2, 4, 4] x) => (float[?, ?, ?, ?] y) {{ {body} }}", opset)
    assert_matches_peer(model, {"x": normal(3, 2, 4, 4)})
