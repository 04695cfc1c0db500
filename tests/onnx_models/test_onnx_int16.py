"""Sessions with `precision="int16"`."""

import numpy as np
import pytest
from onnx_support import encoder, model_of, normal, peer_of, session_of, tokens, traced

pytestmark = pytest.mark.filterwarnings("ignore:.*onnx.reference")


def precisions(session, feed):
    return [each.reason.partition(", in ")[2] for each in traced(session, feed) if each.op == "MatMul"]


@pytest.mark.parametrize("skip_padding", [False, True])
def test_an_encoder_is_close_and_a_text_ignores_the_rest_of_its_batch(skip_padding):
    session = session_of(encoder(), precision="int16", skip_padding=skip_padding)
    feed = tokens(30, 2, 9)
    is_real = feed["mask"] == 1
    (found,) = session.run(None, feed)
    expected = peer_of(encoder()).run(None, feed)[0][is_real]
    assert 1e-6 < np.linalg.norm(found[is_real] - expected) / np.linalg.norm(expected) < 2e-3
    assert precisions(session, feed) == ["int16", "int16"]
    np.testing.assert_array_equal(session.run(None, {name: x[:1] for name, x in feed.items()})[0], found[:1])


def test_only_the_layers_that_read_the_input_stay_float32_across_a_reference_operator():
    graph = """(float[N, 16] x) => (float[N, 16] y, float[N, 16] z) {
        a = MatMul(x, w1)
        b = Softsign(a)
        y = MatMul(b, w2)
        c = Softsign(x)
        z = MatMul(c, w3)
    }"""
    model = model_of(graph, **{f"w{number}": normal(16, 16, seed=number) for number in (1, 2, 3)})
    unrounded = "float32, since it reads the model's own input"
    assert precisions(session_of(model, precision="int16"), {"x": normal(3, 16)}) == [unrounded, "int16", unrounded]


def test_a_table_that_a_later_stage_reads_stays_float32():
    graph = """(float[N, 16] x) => (float[N, 16] y, float[N, 2, 16] rows) <int64[1] two = {2}> {
        a = MatMul(x, first)
        y = MatMul(a, tied)
        scores, picks = TopK(x, two)
        rows = Gather(tied, picks)
    }"""
    session = session_of(model_of(graph, first=normal(16, 16), tied=normal(16, 16, seed=1)), precision="int16")
    x = normal(3, 16)
    np.testing.assert_array_equal(session.run(["rows"], {"x": x})[0], normal(16, 16, seed=1)[np.argsort(-x)[:, :2]])
    assert precisions(session, {"x": x})[1] == "int16"


def test_an_unknown_precision_lists_the_choices():
    with pytest.raises(ValueError, match="'float32' or 'int16', got 'int8'"):
        session_of(encoder(), precision="int8")


def test_a_layer_that_reads_the_input_is_exact_though_an_earlier_stage_rounds_its_weight():
    graph = """(float[N, 16] x) => (float[N, 16] z, float[N, 16] y) {
        a = MatMul(x, first)
        b = MatMul(a, shared)
        z = Softsign(b)
        y = MatMul(x, shared)
    }"""
    shared = normal(16, 16, seed=1)
    shared[0] *= 1e4
    x = normal(3, 16)
    x[:, 0] = 0
    session = session_of(model_of(graph, first=normal(16, 16), shared=shared), precision="int16")
    np.testing.assert_allclose(session.run(["y"], {"x": x})[0], x.astype(float) @ shared, atol=1e-5)
    assert precisions(session, {"x": x})[1] == "int16"
