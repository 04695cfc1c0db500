"""`sparsenn.autograd`, against central differences."""

import inspect
import pickle
import weakref
from functools import partial

import numpy as np
import pytest
import scipy.sparse as sp

import sparsenn
from sparsenn._planning.spec import SPECS
from support import assert_close, assert_same, dense
from table import every_op

autograd = pytest.importorskip("autograd")
anp, nn = pytest.importorskip("autograd.numpy"), pytest.importorskip("sparsenn.autograd")


def check_gradients(loss, arrays, rng):
    gradients = autograd.grad(loss)(arrays)
    for name, x in arrays.items():
        direction, step = rng.standard_normal(np.shape(x)), 1e-6
        ahead, behind = (loss(arrays | {name: x + sign * step * direction}) for sign in (1, -1))
        assert np.shape(gradients[name]) == np.shape(x)
        assert np.sum(gradients[name] * direction) == pytest.approx((ahead - behind) / (2 * step), rel=1e-5, abs=1e-7)


def test_it_has_every_forward_op_with_the_same_signature():
    assert nn.__all__ == sorted(SPECS)
    for name in SPECS:
        assert inspect.signature(getattr(nn, name)) == inspect.signature(SPECS[name].forward)
    assert pickle.loads(pickle.dumps(nn.relu)) is nn.relu


@every_op
def test_each_ops_gradients(op, rng):
    shapes, options = op.example
    arrays = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    function = getattr(nn, op.name)
    if op.needs_sparse:  # so its only operand is a constant
        x = sp.csr_array(arrays["x"])
        assert_same(function(x, **options), op.forward(x, **options))
        return
    dy = rng.standard_normal(op.forward(**arrays, **options).shape)
    traced = {each.of: arrays[each.of] for each in SPECS[op.name].gradients if each.of in arrays}
    check_gradients(lambda given: anp.sum(function(**{**arrays, **given}, **options) * dy), traced, rng)


def test_a_model_with_residuals_reshapes_and_sparse_constants(rng):
    x, pruned = sp.random_array((6, 20), density=0.3, rng=rng), sp.random_array((8, 8), density=0.5, rng=rng)

    def loss(parameters):
        hidden = nn.relu(nn.linear(x, parameters["weight"], bias=parameters["bias"]))
        heads = (hidden + nn.linear(hidden, pruned)).reshape(6, 2, 4).swapaxes(0, 1)
        attended = nn.scaled_dot_product_attention(heads, heads, heads, is_causal=True, dropout_p=0.2, seed=3)
        pooled, indices = nn.max_pool1d(attended, 2, return_indices=True)
        assert indices.dtype == np.int64
        return anp.sum(nn.softmax(pooled) ** 2)

    check_gradients(loss, {"weight": rng.standard_normal((8, 20)), "bias": 0.3}, rng)


def test_dropouts_backward_sees_the_mask_of_a_fresh_seed():
    backward, y = autograd.make_vjp(lambda x: nn.dropout(x, 0.5))(np.ones(1000))
    assert 0 < np.count_nonzero(y) < 1000
    assert_same(backward(np.ones(1000)), y)


def test_a_gradient_has_its_inputs_type(rng):
    x, weight = rng.standard_normal((3, 4)), rng.standard_normal((2, 4)).astype(np.float32)
    gradient = autograd.grad(lambda weight: anp.sum(nn.linear(x, weight)))(weight)
    assert gradient.dtype == np.float32
    assert_close(gradient, np.tile(dense(x).sum(0), (2, 1)))


def test_what_has_no_derivative_raises(rng):
    x, attention = rng.standard_normal((3, 3)), nn.scaled_dot_product_attention
    for message, loss in [
        ("second derivatives", autograd.elementwise_grad(lambda x: nn.softmax(x) * x)),
        ("second derivatives", lambda y: autograd.make_vjp(nn.softmax)(x)[0](y)),
        ("only its first result", lambda x: attention(x, x, x, return_lse=True)[1]),
        ("scale has no gradient", lambda y: attention(x, x, x, scale=y[0, 0])),
        ("sparse result", lambda x: nn.relu(x, out_format="csr")),
    ]:
        with pytest.raises(TypeError, match=message):
            autograd.elementwise_grad(loss)(x)
    with pytest.raises(ValueError, match="out"):
        autograd.elementwise_grad(lambda y: nn.relu(y, out=np.empty((3, 3))))(x)


def test_a_bfloat16_input_gets_a_bfloat16_gradient():
    x = np.arange(4.0).astype(pytest.importorskip("ml_dtypes").bfloat16)
    backward, y = autograd.make_vjp(lambda x: nn.layer_norm(x, 4, np.ones(4, np.float32)))(x)
    assert backward(y).dtype == x.dtype


@pytest.mark.parametrize(
    "drop",
    [
        lambda x, p, seed: nn.dropout(x, p, seed=seed),
        lambda x, p, seed: x * nn.dropout(np.ones(x.shape), p, seed=seed),
        lambda x, p, seed: nn.scaled_dot_product_attention(np.ones(x.shape), np.ones(x.shape), x, None, p, seed=seed),
    ],
)
def test_checkpointed_dropout_repeats_its_mask_or_raises(drop, rng):
    x = rng.standard_normal((8, 4))

    def value_and_gradient(p, seed):
        return autograd.value_and_grad(autograd.checkpoint(lambda x: anp.sum(drop(x, p, seed))))(x)

    for p, seed in [(0.5, 7), (0.0, None), (1.0, None)]:
        value, gradient = value_and_gradient(p, seed)
        assert np.sum(gradient * x) == pytest.approx(value)  # as it is linear in x
    with pytest.raises(ValueError, match=r"seed is None under autograd\.checkpoint"):
        value_and_gradient(0.5, None)


def test_the_error_for_a_backward_keyword_shows_the_way():
    x, weight = sp.eye_array(3, format="csr"), np.ones((2, 3))
    for call in (nn.linear, partial(sparsenn.vjp, sparsenn.linear)):
        with pytest.raises(TypeError, match=r"backward\(dy, dweight_columns=...\)`. docs/autograd.md"):
            call(x, weight, dweight_columns=True)


def test_a_checkpoint_updates_the_running_arrays_once():
    mean, variance = np.zeros(1), np.ones(1)
    norm = autograd.checkpoint(lambda x: nn.batch_norm(x, mean, variance, training=True))
    autograd.grad(lambda x: anp.sum(norm(x) ** 3))(np.array([[0.0], [2.0]]))
    assert_close(np.append(mean, variance), np.array([0.1, 1.1]))


def test_the_tape_keeps_only_what_backward_reads():
    def loss(weight):
        hidden = nn.linear(np.ones((3, 2)), weight)
        before_relu, hidden = weakref.ref(autograd.tracer.getval(hidden)), nn.relu(hidden)
        assert before_relu() is None
        return anp.sum(hidden)

    assert_same(autograd.grad(loss)(np.array([[1.0, 1.0], [-1.0, 0.0]])), np.array([[3.0, 3.0], [0.0, 0.0]]))
