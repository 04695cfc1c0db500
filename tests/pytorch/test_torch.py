"""The PyTorch adapter's functions."""

import inspect

import numpy as np
import pytest

import sparsenn
from support import python

torch = pytest.importorskip("torch")
F, ours = torch.nn.functional, pytest.importorskip("sparsenn.torch")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse ... tensor support is in beta")
attend = ours.scaled_dot_product_attention


def leaf(*shape, dtype=None):
    return torch.randn(*shape, dtype=dtype or torch.float64, requires_grad=True)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", [name for name in ours.__all__ if hasattr(F, name)])
def test_signatures_are_pytorchs(name):
    theirs = torch.overrides.get_testing_overrides()[getattr(F, name)]
    if name.startswith("max_pool"):
        theirs = getattr(F, f"{name}_with_indices")
    elif inspect.isfunction(getattr(F, name)):
        theirs = getattr(F, name)
    wanted = [(p.name, p.default) for p in inspect.signature(theirs).parameters.values()]
    found = [(p.name, p.default) for p in inspect.signature(getattr(ours, name)).parameters.values()]
    assert found[: len(wanted)] == wanted


MASK = torch.tensor([[True, False, True, True, False]] * 3)
CASES = {
    "relu": (ours.relu, [(3, 5)]),
    "relu in place": (lambda x, **kw: ours.relu(x * 1, inplace=True, **kw), [(3, 5)]),
    "dropout": (lambda x, **kw: ours.dropout(x, 0.3, seed=1, **kw), [(3, 5)]),
    "dropout in place": (lambda x, **kw: ours.dropout(x * 1, 0.3, True, True, seed=1, **kw), [(3, 5)]),
    "softmax": (lambda x, **kw: ours.softmax(x, dim=0, **kw), [(3, 5)]),
    "max_pool1d": (lambda x, **kw: ours.max_pool1d(x, 2, return_indices=True, **kw)[0], [(3, 5)]),
    "max_pool2d": (lambda x, **kw: ours.max_pool2d(x, 3, 2, 1, **kw), [(2, 4, 5)]),
    "max_pool3d": (lambda x, **kw: ours.max_pool3d(x, (2, 2, 2), **kw), [(1, 2, 4, 4)]),
    "attention": (
        lambda *qkv, **kw: attend(*qkv, MASK, 0.3, seed=1, enable_gqa=True, **kw),
        [(4, 3, 2), (2, 5, 2), (2, 5, 3)],
    ),
    "biased attention": (lambda q, bias, **kw: attend(q, q, q, bias, softcap=2.0, **kw), [(2, 3, 2), (1, 3)]),
    "avg_pool1d": (lambda x, **kw: ours.avg_pool1d(x, 3, 2, 1, True, False, **kw), [(3, 6)]),
    "channels-last avg_pool2d": (lambda x, **kw: ours.avg_pool2d(x.movedim(3, 1), 2, **kw), [(2, 4, 5, 3)]),
    "channels-last max_pool2d": (
        lambda x, **kw: ours.max_pool2d(x.movedim(3, 1), 2, memory_format=torch.preserve_format, **kw),
        [(2, 4, 5, 3)],
    ),
    "gelu": (lambda x, **kw: ours.gelu(x.T, "tanh", **kw), [(3, 5)]),
    "silu in place": (lambda x, **kw: ours.silu(x * 1, inplace=True, **kw), [(3, 5)]),
    "log_softmax": (lambda x, **kw: ours.log_softmax(x, 1, **kw), [(3, 5)]),
    "layer_norm": (lambda x, *affine, **kw: ours.layer_norm(x, x.shape[1:], *affine, **kw), [(3, 5), (5,), (5,)]),
    "rms_norm": (lambda x, weight, **kw: ours.rms_norm(x, [5], weight, 1e-6, **kw), [(3, 5), (5,)]),
    "cross_entropy": (lambda x, **kw: ours.cross_entropy(x, torch.tensor([1, -100, 4]), **kw), [(3, 5)]),
    "conv1d": (lambda *xs, **kw: ours.conv1d(*xs, padding="causal", **kw), [(1, 2, 5), (3, 2, 2), (3,)]),
    "channels-last conv2d": (
        lambda x, weight, **kw: ours.conv2d(x.movedim(3, 1), weight, None, 2, 1, **kw),
        [(2, 3, 4, 2), (3, 2, 2, 3)],
    ),
    "linear": (ours.linear, [(2, 3, 5), (4, 5), (4,)]),
}
every_case = pytest.mark.parametrize(("function", "shapes"), CASES.values(), ids=CASES)


@every_case
def test_gradcheck(function, shapes, path):
    assert torch.autograd.gradcheck(lambda *xs: function(*xs, path=path), [leaf(*shape) for shape in shapes])


@every_case
def test_compiles_into_one_graph(function, shapes):
    torch.compiler.reset()
    leaves = [leaf(*shape) for shape in shapes]
    compiled = torch.compile(
        lambda *xs: function(*[x.sin() for x in xs]).square().sum(), fullgraph=True, backend="aot_eager"
    )
    eager = function(*[x.sin() for x in leaves]).square().sum()
    torch.testing.assert_close(compiled(*leaves), eager)
    torch.testing.assert_close(torch.autograd.grad(compiled(*leaves), leaves), torch.autograd.grad(eager, leaves))


def test_the_default_compiler_draws_new_masks_and_follows_new_shapes_and_options():
    compiled = torch.compile(lambda x, p: ours.dropout(x, p) + ours.dropout(x, p))
    for size, p in ((1000, 0.5), (2000, 0.75), (3000, 0.875)):
        x = torch.ones(size, requires_grad=True)
        y = compiled(x, p)
        assert set(y.tolist()) == {0, 1 / (1 - p), 2 / (1 - p)}
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
        assert not torch.equal(compiled(x, p), y)


def test_compiled_code_takes_a_sparse_mask():
    q, mask = leaf(5, 4), torch.eye(5, dtype=torch.bool).to_sparse_csr()
    y = torch.compile(lambda q, mask: attend(q, q, q, mask) * 2, backend="aot_eager")(q, mask)
    torch.testing.assert_close(y, 2 * q)


@every_case
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(function, shapes, mode):
    leaves = [leaf(*shape) for shape in shapes]
    with mode():
        y = function(*leaves)
    assert not y.requires_grad
    assert torch.equal(y, function(*leaves))


@every_case
def test_bfloat16_is_computed_in_float32(function, shapes):
    leaves = [leaf(*shape, dtype=torch.bfloat16) for shape in shapes]
    y = function(*leaves)
    assert torch.equal(y, function(*[x.float() for x in leaves]).bfloat16())
    assert all(gradient.dtype == torch.bfloat16 for gradient in torch.autograd.grad(y.sum(), leaves))


@every_case
def test_a_second_derivative_raises(function, shapes):
    leaves = [leaf(*shape) for shape in shapes]
    gradient = torch.autograd.grad(function(*leaves).square().sum(), leaves[0], create_graph=True)[0]
    with pytest.raises(RuntimeError, match="no second derivative"):
        gradient.sum().backward()


def test_a_second_derivative_raises_even_when_dy_is_constant():
    x = leaf(4)
    gradient = torch.autograd.grad(ours.softmax(x, 0), x, torch.randn(4, dtype=x.dtype), create_graph=True)[0]
    with pytest.raises(RuntimeError, match="no second derivative"):
        (gradient.sum() + x.sum()).backward()


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo])
@pytest.mark.parametrize(
    ("function", "stays_sparse"),
    [
        (ours.relu, True),
        (lambda x: ours.dropout(x, seed=3), True),
        (lambda x: ours.max_pool2d(x, 2, input_shape=(3, 1, 4, 4)), True),
        (lambda x: ours.softmax(x, 1), False),
        (lambda x: ours.linear(x, torch.arange(32.0).reshape(2, 16)), False),
        (lambda w: ours.linear(torch.arange(32.0).reshape(2, 16), w), False),
    ],
)
def test_sparse_inputs(layout, function, stays_sparse):
    full = (leaf(3, 16).detach() * (torch.rand(3, 16) < 0.4)).requires_grad_()
    stored = full.detach().to_sparse(layout=layout).requires_grad_()
    y, expected = function(stored), function(full)
    assert y.layout == (layout if stays_sparse else torch.strided)
    torch.testing.assert_close(y.to_dense(), expected)
    (gradient,), (wanted,) = (
        torch.autograd.grad(out.to_dense().square().sum(), x) for out, x in ((y, stored), (expected, full))
    )
    torch.testing.assert_close(gradient.to_dense() * (full != 0), wanted * (full != 0))


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_sparse_masks(layout):
    q, k, v = leaf(2, 3, 4), leaf(2, 5, 4), leaf(2, 5, 4)
    torch.testing.assert_close(
        attend(q, k, v, MASK.to_sparse(layout=layout)), F.scaled_dot_product_attention(q, k, v, MASK)
    )


def assert_like_pytorch(function, *leaves):
    """`function(F, *leaves)` has the same value and gradients with either `F`."""
    y, expected = function(ours, *leaves), function(F, *leaves)
    torch.testing.assert_close(y, expected)
    if wanted := [x for x in leaves if x.requires_grad]:
        dy = torch.randn_like(expected)
        torch.testing.assert_close(torch.autograd.grad(y, wanted, dy), torch.autograd.grad(expected, wanted, dy))


@pytest.mark.parametrize("layout", [torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc])
def test_a_weight_in_any_sparse_layout(layout):
    full = leaf(4, 6).detach() * torch.tensor([[1, 0], [1, 1]]).repeat_interleave(2, 0).repeat_interleave(3, 1)
    weight = full.to_sparse(layout=layout, blocksize=None if layout == torch.sparse_csc else (2, 3)).requires_grad_()
    x = leaf(5, 6)
    y = ours.linear(x, weight)
    torch.testing.assert_close(y, x @ full.T)
    dx, dweight = torch.autograd.grad(y.sum(), (x, weight))
    torch.testing.assert_close(dx, full.sum(0).expand(5, 6))
    assert dweight.layout == layout
    torch.testing.assert_close(dweight.to_dense(), x.sum(0) * (full != 0))
    torch.testing.assert_close(ours.relu(weight.detach()).to_dense(), full.relu())


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 5), (5,)],
        [(2, 3, 5), (5,)],
        [(5,), (5,)],
        *[[(3, 5), (4, 5), bias] for bias in [(), (1,), (1, 4), (3, 1), (3, 4)]],
    ],
)
def test_linear_takes_every_shape_that_pytorch_does(shapes):
    assert_like_pytorch(lambda F, *xs: F.linear(*xs), *[leaf(*shape) if shape else leaf(()) for shape in shapes])


def test_a_bias_may_not_enlarge_the_result():
    with pytest.raises(ValueError, match="bias must broadcast"):
        ours.linear(leaf(1, 5), leaf(4, 5), leaf(3, 4))


@pytest.mark.parametrize("number", [torch.tensor, np.array, lambda value: np.array(value)[()]])
def test_settings_may_be_tensors_and_numpy_scalars(number):
    x = leaf(2, 4, 6)
    torch.testing.assert_close(attend(x, x, x, scale=number(0.5)), attend(x, x, x, scale=0.5))
    assert torch.equal(ours.dropout(x, number(0.25), seed=number(3)), ours.dropout(x, 0.25, seed=3))
    assert torch.equal(ours.max_pool2d(x, (number(2), number(3)), number(2)), ours.max_pool2d(x, (2, 3), 2))
    assert torch.equal(ours.softmax(x, number(1)), ours.softmax(x, 1))


@pytest.mark.parametrize(
    "function", [lambda F, w: F.relu(w), lambda F, w: F.softmax(w, 1), lambda F, w: F.linear(w, w)]
)
def test_a_sparse_upstream_gradient(function):
    weight, rows = leaf(6, 4), torch.tensor([1, 4, 1])
    found = torch.autograd.grad(F.embedding(rows, function(ours, weight), sparse=True).square().sum(), weight)
    torch.testing.assert_close(found, torch.autograd.grad(function(F, weight)[rows].square().sum(), weight))


def test_an_input_that_backward_does_not_read_may_be_overwritten():
    def residual(F, x, frozen):
        h = x * 2
        h += F.linear(h, frozen)
        return h

    def updated(F, x, weight):
        weight = weight * 2
        y = F.linear(x, weight)
        weight.zero_()
        return y

    assert_like_pytorch(residual, leaf(3, 4), leaf(4, 4).detach())
    assert_like_pytorch(updated, leaf(3, 4).detach(), leaf(4, 4))


def test_attentions_output_may_be_overwritten():
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # PyTorch's fused kernel forbids it
        assert_like_pytorch(lambda F, x: F.scaled_dot_product_attention(x, x, x).mul_(3).add_(x), leaf(2, 5, 4))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize("kind", ["causal_upper_left", "causal_lower_right"])
@pytest.mark.parametrize(("queries", "keys"), [(3, 3), (2, 5), (5, 2)])
def test_causal_mask_objects(kind, queries, keys):
    from torch.nn.attention import bias

    mask = getattr(bias, kind)(queries, keys)
    q, k, v = leaf(2, queries, 4), leaf(2, keys, 4), leaf(2, keys, 4)
    assert_like_pytorch(lambda F, *qkv: F.scaled_dot_product_attention(*qkv, mask), q, k, v)
    allowed = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries if "right" in kind else 0)
    torch.testing.assert_close(attend(q, k, v, mask, window=(1, 1)), attend(q, k, v, allowed, window=(1, 1)))
    torch.testing.assert_close(torch.vmap(lambda *qkv: attend(*qkv, mask))(q, k, v), attend(q, k, v, allowed))
    with pytest.raises(ValueError, match="is_causal must be False"):
        attend(q, k, v, mask, is_causal=True)


def test_a_float_mask_gets_its_gradient():
    assert_like_pytorch(lambda F, q, mask: F.scaled_dot_product_attention(q, q, q, mask), leaf(2, 3, 4), leaf(1, 3))


def test_an_edge_bias_gets_its_gradient():
    def attention(module, q, k, edges):
        if module is ours:
            return attend(q, k, k, MASK.to_sparse_csr(), edge_bias=edges)
        bias = torch.full((2, 3, 5), -torch.inf, dtype=q.dtype).masked_scatter(MASK, edges)
        return F.scaled_dot_product_attention(q, k, k, bias)

    assert_like_pytorch(attention, leaf(2, 3, 4), leaf(2, 5, 4), leaf(2, 9))


@pytest.mark.parametrize("rank", [4, 5])
def test_channels_last_pools_keep_the_layout(rank):
    x = leaf(*range(2, rank + 2)).movedim(-1, 1)
    theirs, function = (getattr(module, f"max_pool{rank - 2}d") for module in (F, ours))
    assert function(x, 2).is_contiguous()
    found = function(x, 2, 1, return_indices=True, memory_format=torch.preserve_format)
    torch.testing.assert_close(found, theirs(x, 2, 1, return_indices=True), check_stride=True)
    assert getattr(ours, f"avg_pool{rank - 2}d")(x, 2, 1).stride() == found[0].stride()


@pytest.mark.parametrize("last", [(), (0,), (1,), (0, 1)])
def test_a_convolution_is_channels_last_if_either_operand_is(last):
    x, weight = (leaf(2, 3, 3, 4).movedim(3, 1) if at in last else leaf(2, 4, 3, 3) for at in (0, 1))
    assert ours.conv2d(x, weight, padding=1).stride() == F.conv2d(x, weight, padding=1).stride()
    assert_like_pytorch(lambda F, x, weight: F.conv2d(x, weight, padding=1), x, weight)


def test_a_convolution_of_flattened_sparse_operands():
    x, weight = leaf(2, 3, 4, 4).detach().relu(), leaf(5, 3, 2, 2).detach().relu().requires_grad_()
    stored = weight.detach().flatten(1).to_sparse_csr().requires_grad_()
    y = ours.conv2d(x.flatten(1).to_sparse_csr(), stored, input_shape=x.shape, weight_shape=weight.shape)
    torch.testing.assert_close(y, F.conv2d(x, weight).flatten(1))
    (expected,) = torch.autograd.grad(F.conv2d(x, weight).sum(), weight)
    torch.testing.assert_close(
        torch.autograd.grad(y.sum(), stored)[0].to_dense(), (expected * (weight != 0)).flatten(1)
    )


def test_the_newer_functions_follow_autocast():
    x, weight = torch.randn(1, 2, 5), torch.randn(3, 2, 2)
    with torch.autocast("cpu"):
        torch.testing.assert_close(ours.conv1d(x, weight), F.conv1d(x, weight))


def test_dx_on_pattern():
    full, weight = leaf(4, 6).detach().relu(), leaf(3, 6)
    x = full.to_sparse_csr().requires_grad_()
    (dx,) = torch.autograd.grad(ours.linear(x, weight, dx_on_pattern=True).sum(), x)
    assert torch.equal(dx.col_indices(), x.col_indices())
    torch.testing.assert_close(dx.to_dense(), weight.sum(0) * (full != 0))
    with pytest.raises(ValueError, match="needs a sparse input"):
        ours.linear(full, weight, dx_on_pattern=True)


def test_sparse_softmax_is_pytorchs():
    x = (leaf(4, 6).detach() * (torch.rand(4, 6) < 0.5)).to_sparse().requires_grad_()
    y, expected, dy = ours.sparse_softmax(x, 1), torch.sparse.softmax(x, 1), (x.detach() ** 2).coalesce()
    torch.testing.assert_close(y, expected.coalesce())
    torch.testing.assert_close(*[torch.autograd.grad(out, x, dy)[0].to_dense() for out in (y, expected)])


@pytest.fixture
def _small_limit():
    sparsenn.set_memory_limit(2**22)
    yield
    sparsenn.set_memory_limit(None)


@pytest.mark.usefixtures("_small_limit")
def test_gradients_and_conversions_count_against_the_memory_limit():
    graph = torch.eye(700).to_sparse_csr().requires_grad_()  # its dense gradient fits, but not as a CSR tensor
    with pytest.raises(MemoryError, match="490000 entries"):
        ours.linear(graph, torch.ones(2, 700)).sum().backward()
    with pytest.raises(MemoryError, match="copy of a bfloat16 tensor"):
        ours.max_pool1d(torch.ones(2, 2**20, dtype=torch.bfloat16), 2**10)
    q, mask = torch.ones(2000, 2), torch.zeros(1, 2000, dtype=torch.bfloat16).expand(2000, 2000)
    torch.testing.assert_close(attend(q, q, q, mask), q)  # a broadcast mask isn't expanded


@pytest.mark.parametrize("function", [ours.relu, lambda x, **kw: ours.dropout(x, seed=1, **kw)])
def test_memory_format(function):
    x = leaf(2, 3, 4, 5).detach().contiguous(memory_format=torch.channels_last).requires_grad_()
    assert function(x).is_contiguous()
    y = function(x, memory_format=torch.preserve_format)
    expected = function(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    torch.testing.assert_close(y, expected, check_stride=True)
    torch.testing.assert_close(*[torch.autograd.grad(out, x, x.detach()) for out in (y, expected)], check_stride=True)
    with pytest.raises(ValueError, match="memory_format must be"):
        function(x, memory_format=torch.channels_last)


def test_other_names_are_pytorchs():
    assert (ours.embedding, ours.pad, ours.mse_loss) == (F.embedding, F.pad, F.mse_loss)
    assert ours.relu is not F.relu
    with pytest.raises(AttributeError, match="neither"):
        ours.no_such_function  # noqa: B018


def test_kernels_run_on_pytorchs_threads_and_follow_their_number():
    code = """
        import threading, torch, sparsenn.torch
        from sparsenn._planning.trace import listening
        def threads():
            seen = []
            with listening(lambda *_: seen.append(sparsenn.get_num_threads())):
                assert sparsenn.torch.relu(torch.ones(10**7)).sum() == 10**7
            return seen[0]
        for count in (1, 3):
            torch.set_num_threads(count)
            print(threads())
        print(threading.active_count() == 1 or not sparsenn.torch._threads.team().parallel)
        sparsenn.set_num_threads(2)
        print(threads())
    """
    assert python(code, env={"SPARSENN_NUM_THREADS": None}).split() == ["1", "3", "True", "2"]


def test_tensors_pass_without_copies():
    from sparsenn.torch._tensors import to_array

    x = torch.randn(4, 6, requires_grad=True)
    assert to_array(x.T).ctypes.data == x.data_ptr()
    csr = x.detach().to_sparse_csr()
    assert (to_array(csr).data.ctypes.data, to_array(csr).indices.ctypes.data) == (
        csr.values().data_ptr(),
        csr.col_indices().data_ptr(),
    )


def test_in_place_returns_the_input():
    x = torch.tensor([-1.0, 2.0])
    assert ours.relu(x, inplace=True) is x
    assert x.tolist() == [0, 2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_seeding_and_checkpointing_repeat_the_mask(reentrant):
    from torch.utils.checkpoint import checkpoint

    def block(x):
        return ours.dropout(attend(x, x, x, dropout_p=0.4), 0.5).square()

    x, gradients = leaf(2, 9, 4), []
    for run_block in (block, lambda x: checkpoint(block, x, use_reentrant=reentrant)):
        torch.manual_seed(5)
        x.grad = None
        run_block(x).sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)
    assert not torch.equal(block(x), block(x))


def test_what_is_unsupported_raises():
    q = leaf(3, 4)
    with pytest.raises(ValueError, match="CPU only"):
        ours.relu(torch.empty(3, device="meta"))
    with pytest.raises(TypeError, match="no gradient for a setting"):
        attend(q, q, q, scale=leaf(()))
    with pytest.raises(TypeError, match="must be a tensor"):
        ours.relu(np.ones(3))
    with pytest.raises(ValueError, match="malformed"):
        ours.relu(torch.sparse_csr_tensor([0, 1], [9], [1.0], (1, 2), check_invariants=False))


def test_importing_leaves_pytorch_alone():
    assert python("import sys; print('torch' in sys.modules, 'dask' in sys.modules)") == "False False"
    code = """
        import torch
        torch.set_num_threads(1)
        import sparsenn.torch
        sparsenn.torch.relu(torch.ones(10**6))
        print(torch.get_num_threads())
    """
    assert python(code) == "1"
