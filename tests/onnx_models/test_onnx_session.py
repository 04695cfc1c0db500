"""The session's interface, which is ONNX Runtime's."""

import multiprocessing
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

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
    peer_of,
    session_of,
    sparsenn,
    tokens,
    traced,
)

from sparsenn._runtime import threads
from sparsenn_kernels.runtime.kernel import compile_listeners
from support import python

ort = sparsenn.onnx
TWO_OUTPUTS = "(float[N, 2] x) => (float[N, 2] y, float[?, 2] z) { y = Relu(x) z = Neg(x) }"


@pytest.fixture(scope="module")
def session():
    return session_of(encoder())


def test_inputs_outputs_and_metadata_are_spelled_as_onnx_runtimes():
    model = model_of("""
        (float[N, ?, 2] x, bool flag, seq(int64[3]) many, uint8[] any) => (float[N, ?, 2] y) { y = Relu(x) }
    """)
    model.producer_name = "a test"
    model.doc_string = "Described."
    onnx.helper.set_model_props(model, {"labels": "cat, dog"})
    ours = session_of(model)
    theirs = peer_of(model)
    for getter in ("get_inputs", "get_outputs"):
        described = [[(arg.name, arg.type, arg.shape) for arg in getattr(side, getter)()] for side in (ours, theirs)]
        assert described[0] == described[1]
    assert vars(ours.get_modelmeta()) == {
        name: getattr(theirs.get_modelmeta(), name) for name in dir(theirs.get_modelmeta()) if name[0] != "_"
    }
    assert ours.get_providers() == theirs.get_providers() == ort.get_available_providers()
    assert ort.get_device() == "CPU"


def test_outputs_come_in_the_order_asked():
    session = session_of(model_of(TWO_OUTPUTS))
    feed = {"x": [[-1, 2]]}
    for names, expected in ((None, [0, 1]), ([], [0, 1]), (["z", "y"], [1, 0]), (("z",), [1])):
        assert [each[0, 0] for each in session.run(names, feed)] == expected
    with pytest.raises(ValueError, match=r"no output 'w'.*'y', 'z'"):
        session.run(["w"], feed)
    with pytest.raises(TypeError, match="output_names"):
        session.run("y", feed)


def test_results_are_new_arrays_even_where_the_model_only_passes_a_value_on():
    graph = """(float[2] x) => (float[2] x, float[2] w, float[2] same, float[1, 2] view, float[2] y, float[2] twin) {
        same = Identity(x)
        view = Flatten<axis = 0>(x)
        y = Add(x, w)
        twin = Identity(y)
    }"""
    session = session_of(model_of(graph, w=normal(2)))
    x = normal(2, seed=1)
    arrays = [x, *session.run(None, {"x": x}), *session.run(None, {"x": x}), *session.run(["y", "y"], {"x": x})]
    for number, array in enumerate(arrays):
        assert array.flags.writeable
        assert array.flags.c_contiguous
        assert not any(np.shares_memory(array, other) for other in arrays[:number])


def test_a_feed_may_have_any_layout_and_is_left_alone():
    x = normal(2, 8, 12, 3).transpose(0, 3, 1, 2)[:, :, ::-1, ::2]
    x.flags.writeable = False
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    assert_matches_peer(convolutional(), {"x": x}, {"x": np.broadcast_to(x[:1], x.shape)}, {"x": unaligned})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mask": None}, ValueError, "lacks.*'mask'"),
        ({"types": np.zeros((1, 3), np.int64)}, ValueError, "no input 'types'"),
        ({"ids": np.zeros((1, 3), np.int32)}, TypeError, r"'ids' must be a tensor\(int64\), got .*int32"),
        ({"ids": np.zeros((1, 3), ">i8")}, TypeError, "'ids'"),
        ({"ids": [[0.5, 1, 2]]}, TypeError, "'ids'"),
        ({"ids": "abc"}, TypeError, "'ids'"),
        ({"ids": [[1, 2, 3], [1]]}, ValueError, "unequal lengths"),
        ({"ids": np.zeros(3, np.int64)}, ValueError, "'ids' must have rank 2"),
        ({"ids": [[1, 2, 3, 4]]}, ValueError, "broadcast"),
        ({"ids": [[0, 50, 0]]}, ValueError, "out of range"),
        ({"ids": [[0, -51, 0]]}, ValueError, "out of range"),
        ({"ids": [[0, 2**62, 0]]}, ValueError, "out of range"),
        (tokens(41), ValueError, "broadcast"),
    ],
)
def test_a_bad_feed_raises_and_the_session_stays_usable(session, change, error, message):
    before = session.run(None, tokens(3))
    feed = {name: value for name, value in (tokens(3) | change).items() if value is not None}
    with pytest.raises(error, match=message):
        session.run(None, feed)
    np.testing.assert_array_equal(session.run(None, tokens(3)), before)


def test_a_fixed_size_is_checked():
    with pytest.raises(ValueError, match="size 2 on axis 1"):
        session_of(model_of(TWO_OUTPUTS)).run(None, {"x": normal(2, 3)})


def test_an_initializer_that_is_also_an_input_may_be_fed():
    model = model_of("(float[2] x, float[2] w) => (float[2] y) { v = Neg(w) y = Add(x, v) }", w=normal(2))
    feed = {"x": normal(2, seed=1)}
    session = assert_matches_peer(model, feed, feed | {"w": normal(2, seed=2)}, feed)
    assert [each.name for each in session.get_inputs()] == ["x"]


def test_providers_take_onnx_runtimes_forms():
    model = model_of(TWO_OUTPUTS)
    session_of(model, providers=[("CPUExecutionProvider", {"use_arena": "0"})])
    session_of(model, providers=["CPUExecutionProvider"], provider_options=[{}])
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = session_of(model, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(TypeError, match="providers"):
        session_of(model, providers="CPUExecutionProvider")
    with pytest.raises(ValueError, match="provider_options"):
        session_of(model, providers=["CPUExecutionProvider"], provider_options=[])


def test_options_that_only_tune_are_accepted():
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    session = session_of(model_of(TWO_OUTPUTS), sess_options=options)
    run_options = ort.RunOptions()
    assert session.run(["y"], {"x": [[-1, 2]]}, run_options)[0].tolist() == [[0, 2]]
    run_options.terminate = True
    with pytest.raises(ValueError, match="terminate"):
        session.run(None, {"x": [[-1, 2]]}, run_options)


def test_options_that_would_change_the_model_or_write_a_file_raise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in (("optimized_model_filepath", "out.onnx"), ("enable_profiling", True)):
        with pytest.raises(ValueError, match=name):
            session_of(model_of(TWO_OUTPUTS), sess_options=ort.SessionOptions(**{name: value}))
    with pytest.raises(ValueError, match="change the model"):
        ort.SessionOptions().add_free_dimension_override_by_name("N", 1)
    with pytest.raises(ValueError, match="write a file"):
        ort.SessionOptions().add_session_config_entry("ep.context_enable", "1")
    with pytest.raises(AttributeError):
        ort.SessionOptions().intra_op_threads = 1
    assert not list(tmp_path.iterdir())


def test_intra_op_num_threads_bounds_the_threads(monkeypatch):
    used = []
    sharing = threads.sharing
    monkeypatch.setattr(threads, "sharing", lambda count, *rest: used.append(count) or sharing(count, *rest))
    sparsenn.set_num_threads(3)
    for bound, expected in ((1, 1), (2, 2), (0, 3), (8, 3)):
        session = session_of(convolutional(), sess_options=ort.SessionOptions(intra_op_num_threads=bound))
        used.clear()
        session.run(None, {"x": normal(8, 3, 64, 64)})
        assert max(used) == expected


@pytest.mark.parametrize(("layers", "expected"), [(1, 1), (10, 2)])
def test_short_layers_share_threads_only_if_the_whole_model_is_worth_waking_them(monkeypatch, layers, expected):
    used = []
    sharing = threads.sharing
    monkeypatch.setattr(threads, "sharing", lambda count, *rest: used.append(count) or sharing(count, *rest))
    monkeypatch.setattr("sparsenn._model.ops.products.shareable_seconds", lambda work: 10e-6)
    sparsenn.set_num_threads(2)
    nodes = " ".join(f"x{layer + 1} = Gemm(x{layer}, w, b)" for layer in range(layers))
    graph = f"(float[1, 420] x0) => (float[1, 420] x{layers}) {{ {nodes} }}"
    session = session_of(model_of(graph, w=normal(420, 420) / 20, b=normal(420)))
    feed = {"x0": normal(1, 420)}
    session.run(None, feed)
    used.clear()
    session.run(None, feed)
    assert used == [expected]
    assert [decision.reason for decision in traced(session, feed)] == ["frozen: Gemm"] * layers


def test_skip_padding_leaves_the_real_tokens_unchanged():
    session = session_of(encoder(), skip_padding=True)
    peer = peer_of(encoder())
    for feed in (tokens(30, 2, 9, 1), tokens(5), tokens(1, 40)):
        (found,) = session.run(None, feed)
        is_real = feed["mask"] == 1
        assert_same([found[is_real]], [peer.run(None, feed)[0][is_real]])
        assert np.isfinite(found).all()
    (reason,) = [each.reason for each in traced(session, tokens(30, 2, 9, 1)) if each.op == "skip_padding"]
    assert "42 of 120" in reason


def test_a_pruned_weight_takes_the_sparse_path():
    weight = normal(64, 64)
    weight[abs(weight) < 2] = 0
    model = model_of("(float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=weight)
    feed = {"x": normal(32, 64)}
    assert [each.path for each in traced(assert_matches_peer(model, feed), feed)] == ["sparse"]


def test_a_new_shape_is_neither_translated_nor_compiled(session, monkeypatch):
    session.run(None, tokens(9, 3))
    monkeypatch.setattr("sparsenn.onnx._running.translate_stage", None)
    compiled = []
    compile_listeners.append(compiled.append)
    try:
        for lengths in ((1,), (1, 1), (40,), (2, 2), (33, 7, 1), (17,) * 16):
            assert session.run(None, tokens(*lengths))[0].shape == (len(lengths), max(lengths), 32)
    finally:
        compile_listeners.remove(compiled.append)
    assert not compiled


def test_threads_share_a_session_while_it_meets_new_shapes(session):
    feeds = [tokens(*[length] * batch) for batch in (1, 2, 5) for length in range(1, 25)]
    expected = [session.run(None, feed) for feed in feeds]
    fresh = session_of(encoder())
    with ThreadPoolExecutor(4) as pool:
        for found, wanted in zip(pool.map(lambda feed: fresh.run(None, feed), feeds * 2), expected * 2, strict=True):
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_session_works_after_a_fork(session):
    expected = peer_of(encoder()).run(None, tokens(31, 8))
    session.run(None, tokens(*[40] * 16))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same(session.run(None, tokens(31, 8)), expected), daemon=True
    )
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.slow
def test_memory_stops_growing_under_ever_new_shapes():
    session = session_of(model_of("(float[N, M] x) => (float[N, M] y) { y = Relu(x) }"))

    def held_after(rows):
        for shape in np.ndindex(len(rows), 40):
            session.run(None, {"x": np.zeros((rows[shape[0]], 1 + shape[1]), np.float32)})
        return tracemalloc.get_traced_memory()[0]

    held_after([120])  # compiles, which would hide a leak
    tracemalloc.start()
    try:
        before = held_after(range(120, 60, -1))  # 2,400 shapes, which is more than a model keeps plans for
        assert held_after(range(60, 0, -1)) < 1.2 * before
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_neither_pytorch_nor_onnx_runtime_is_imported(tmp_path):
    onnx.save(encoder(), tmp_path / "model.onnx")
    code = f"""
        import sys, sparsenn.onnx
        sparsenn.onnx.InferenceSession({str(tmp_path / "model.onnx")!r}).run(None, dict(ids=[[1, 2]], mask=[[1, 1]]))
        print(sorted(sys.modules.keys() & {{"torch", "onnxruntime", "sympy"}}))
    """
    assert python(code).strip() == "[]"


@pytest.mark.slow
def test_the_warm_up_of_sparsenn_compile_reaches_every_kernel_of_these_models(tmp_path):
    onnx.save(encoder(), tmp_path / "text.onnx")
    onnx.save(convolutional(), tmp_path / "images.onnx")
    code = """
        import sys
        from sparsenn._model.warm_up import run_every_step
        from sparsenn_kernels.runtime.code import _loaded
        run_every_step()
        print(sorted(sys.modules.keys() & {"torch", "onnx"}))
        warmed = set(_loaded)
        from sparsenn.onnx import InferenceSession
        ids = np.tri(30, dtype=np.int64)
        InferenceSession("text.onnx", skip_padding=True).run(None, {"ids": ids, "mask": ids})
        InferenceSession("images.onnx").run(None, {"x": np.ones((2, 3, 40, 40), np.float32)})
        print(sorted(_loaded.keys() - warmed))
    """
    assert python(code, cwd=tmp_path).split("\n") == ["[]", "[]"]


def test_a_call_like_the_last_one_reads_its_own_input_and_settings():
    session = session_of(model_of("(float[N, 4] x) => (float[N, 4] y) { y = Neg(x) }"))
    unaligned = np.frombuffer(b"." + normal(3, 4).tobytes(), np.float32, offset=1).reshape(3, 4)
    feeds = [normal(3, 4), normal(3, 4, seed=1), normal(4, 3).T, normal(3, 4)[::-1], unaligned, normal(2, 4)]
    results = [session.run(None, {"x": x})[0] for x in feeds for _ in range(2)]
    assert_same(results, [-x for x in feeds for _ in range(2)])
    assert [each.op for each in traced(session, {"x": feeds[-1]})] == ["Neg"]
    sparsenn.set_memory_limit(16)
    with pytest.raises(MemoryError):
        session.run(None, {"x": feeds[-1]})
