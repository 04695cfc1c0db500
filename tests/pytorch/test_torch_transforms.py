"""The adapter's rule: under any of PyTorch's tracers and transforms, PyTorch's result or a clear error."""

import numpy as np
import pytest

import sparsenn

torch = pytest.importorskip("torch")
F, ours = torch.nn.functional, pytest.importorskip("sparsenn.torch")
attend = ours.scaled_dot_product_attention
pytestmark = pytest.mark.filterwarnings("ignore:Sparse ... tensor support", "ignore::DeprecationWarning")

WEIGHT = torch.linspace(-1, 1, 18, dtype=torch.float64).reshape(3, 6)
CALLS = {
    "relu": lambda F, x: F.relu(x),
    "dropout": lambda F, x: F.dropout(x, 0.0),
    "softmax": lambda F, x: F.softmax(x, 1),
    "max_pool1d": lambda F, x: F.max_pool1d(x, 2, return_indices=True)[0],
    "max_pool2d": lambda F, x: F.max_pool2d(x, 2),
    "attention": lambda F, x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "avg_pool1d": lambda F, x: F.avg_pool1d(x, 2),
    "gelu": lambda F, x: F.gelu(x),
    "layer_norm": lambda F, x: F.layer_norm(x, (6,)),
    "cross_entropy": lambda F, x: F.cross_entropy(x, (WEIGHT[:2] > -0.5).long()),
    "linear": lambda F, x: F.linear(x, WEIGHT, WEIGHT[:, 0]),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def sample(*shape):
    return torch.randn(shape or (2, 4, 6), dtype=torch.float64)


@pytest.fixture(autouse=True)
def _fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def dual(function, x):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))))


def make_fx(function, x, **options):
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, _allow_non_fake_inputs=True, **options)(-x)(x)


class Wrapping(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def gradient(function):
    def differentiate(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).square().sum(), x)[0]

    return differentiate


def jit_trace(f, x):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")
    return torch.jit.trace(f, -x)(x)


# Each tracer sees another input than it is then run on.
TRANSFORMS = {
    "dual": dual,
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
    "hessian": lambda f, x: torch.func.hessian(lambda x: f(x).square().sum())(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x])),
    "functionalize": lambda f, x: torch.func.functionalize(lambda x: f(x.clone().mul_(2)))(x),
    "jit.trace": jit_trace,
    "symbolic_trace": lambda f, x: torch.fx.symbolic_trace(f)(x),
    "make_fx": make_fx,
    "make_fx symbolic": lambda f, x: make_fx(f, x, tracing_mode="symbolic"),
    "make_fx before dispatch": lambda f, x: make_fx(f, x, pre_dispatch=True),
    "make_fx of a gradient": lambda f, x: make_fx(gradient(f), x),
    "export": lambda f, x: torch.export.export(Wrapping(f), (-x,)).module()(x),
    "compiled jvp": lambda f, x: torch.compile(lambda x: torch.func.jvp(f, (x,), (x.cos(),)), backend="aot_eager")(x),
}


@every_call
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_give_pytorchs_result(transform, call):
    x = sample()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # its fused kernel has no forward mode
        torch.testing.assert_close(transform(lambda x: call(ours, x) + 1, x), transform(lambda x: call(F, x) + 1, x))


@pytest.mark.parametrize("name", ["dual", "jvp", "grad", "vmap", "functionalize", "jit.trace"])
@pytest.mark.parametrize("call", [lambda x: ours.dropout(x, seed=1), lambda x: attend(x, x, x, window=(1, 1))])
def test_what_pytorch_lacks_raises_under_its_transforms(name, call):
    with pytest.raises(RuntimeError, match=r"leaves the call to PyTorch .* can't then take (seed|window)="):
        TRANSFORMS[name](call, sample())


def test_a_graph_refuses_what_it_would_get_wrong():
    x, mask = sample(), torch.eye(4, dtype=torch.bool).to_sparse_csr()
    with pytest.raises(RuntimeError, match="can't be traced or exported with a sparse tensor"):
        make_fx(lambda x: attend(x, x, x, mask), x)
    exported = torch.export.export(Wrapping(ours.relu), (x,)).module()
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        dual(exported, x)


def test_a_backward_pass_is_traced_or_refused():
    x = sample().requires_grad_()
    y, dy = ours.softmax(x, 1), sample()

    def pull_back(dy, **options):
        return torch.autograd.grad(y, x, dy, retain_graph=True, **options)[0]

    torch.testing.assert_close(make_fx(pull_back, dy), pull_back(dy))
    with pytest.raises(RuntimeError, match="batch of upstream gradients"):
        pull_back(torch.stack([dy, dy]), is_grads_batched=True)
    with pytest.raises(RuntimeError, match="forward-mode"):
        dual(pull_back, dy)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(dynamo, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript" if dynamo else "onnx")

    def network(x):
        return ours.softmax(ours.max_pool2d(ours.relu(attend(x, x, x)), 2), -1)

    x, file = torch.randn(1, 2, 4, 6), tmp_path / "network.onnx"
    torch.onnx.export(Wrapping(network).eval(), (-x,), file, input_names=["x"], dynamo=dynamo, verbose=False)
    (y,) = runtime.InferenceSession(file).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), network(x))


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    """Its memory holds half of what it stands for."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            if function not in vars(F).values():
                return function(*args, **kwargs or {})
            return function(args[0] * 2, *args[1:], **kwargs or {})


@every_call
@pytest.mark.parametrize("kind", [Tagged, Doubling])
def test_subclasses(kind, call):
    x = sample().as_subclass(kind)
    with sparsenn.trace() as decisions:
        y, expected = call(ours, x), call(F, x)
    assert type(y) is type(expected)
    assert torch.allclose(y, expected)
    assert len(decisions) == (kind is Tagged)


def test_a_subclass_that_wraps_other_tensors():
    pytest.importorskip("expecttest")
    from torch.testing._internal.two_tensor import TwoTensor

    a, b = sample(), sample()
    y = ours.relu(TwoTensor(a, b))
    torch.testing.assert_close((y.a, y.b), (a.relu(), b.relu()))


SIZED = {
    "pool": lambda x: ours.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "grouped attention": lambda x: attend(x, x[:, :2], x[:, :2], enable_gqa=True),
    "broadcast attention": lambda x: attend(x, x[:1], x[:1]),
    "decoding": lambda x: attend(x[:, :, :2], x, x, is_causal=True, query_offset=x.shape[2] - 2),
    "linear": lambda x: ours.linear(x, x[0, 0]),
}


@pytest.mark.parametrize("function", SIZED.values(), ids=SIZED)
def test_one_graph_serves_every_size(function):
    compiled = torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=True)
    for size in range(7, 22):
        x = sample(3, 4, size, size + 1).requires_grad_()
        with torch.compiler.set_stance("default" if size == 7 else "fail_on_recompile"):
            torch.testing.assert_close(gradient(compiled)(x), gradient(function)(x))


def test_export_keeps_sizes_symbolic():
    module = Wrapping(lambda x: ours.max_pool2d(attend(x, x[:, :2], x[:, :2], enable_gqa=True), 2))
    sizes = {"x": {2: torch.export.Dim.DYNAMIC}}
    exported = torch.export.export(module, (sample(3, 4, 8, 6),), dynamic_shapes=sizes).module()
    x = sample(3, 4, 13, 6)
    torch.testing.assert_close(exported(x), module(x))


HALF, TWO = np.float32(0.5), np.int64(2)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: attend(x, x, x, scale=1 / np.sqrt(4)),
        lambda x: attend(x, x, x, scale=1 / np.sqrt(x.shape[-1]), dropout_p=HALF, seed=2**64 - 1),
        lambda x: attend(x, x, x, scale=torch.tensor(0.5)),
        lambda x: ours.dropout(x, HALF, seed=TWO),
        lambda x: ours.softmax(ours.max_pool2d(x, np.int64(2)), TWO),
    ],
)
def test_compiled_code_takes_numpy_scalars(function):
    x, compiled = sample(), torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradient(compiled)(x), gradient(function)(x))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("recomputation", ["checkpoint", "budget"])
def test_a_recomputation_keeps_the_seed(backend, recomputation):
    from torch.utils.checkpoint import checkpoint

    def block(x):
        return ours.dropout(ours.dropout(x) * x)  # kept entries give 4, and their gradient is 8

    function = block if recomputation == "budget" else lambda x: checkpoint(block, x, use_reentrant=False)
    with torch._functorch.config.patch(activation_memory_budget=0.0 if recomputation == "budget" else 1.0):
        x = torch.ones(500, requires_grad=True)
        y = torch.compile(function, backend=backend, fullgraph=True)(x)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], 2 * y)


@every_call
def test_the_operators_pass_opcheck(call):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "sparsenn":
                calls.append((operator, args))
            return operator(*args, **kwargs or {})

    calls = []
    with Spy():
        gradient(lambda x: call(ours, x))(sample())
    (forward, arguments), (backward, backward_arguments) = calls
    torch.library.opcheck(forward, arguments)
    detached = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), backward_arguments)
    torch.library.opcheck(backward, detached)
