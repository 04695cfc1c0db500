"""An accelerated model against the stock one, with the judge on. Three calls each, since a module is treated
differently once it has been seen."""

import copy
import functools
import pickle
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest

import sparsenn

torch = pytest.importorskip("torch")
nn, F, accelerate = torch.nn, torch.nn.functional, pytest.importorskip("sparsenn.torch").accelerate
leaves = torch.utils._pytree.tree_leaves
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The PyTorch API of nested tensors")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def outcome(model, args, kwargs):
    """The tensors that a call returns, and the parameters' gradients."""
    torch.manual_seed(1)
    args, kwargs = copy.deepcopy((args, kwargs))
    outputs = [value for value in leaves(model(*args, **kwargs)) if isinstance(value, torch.Tensor)]
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not (outputs[0].requires_grad and parameters):
        return outputs, []
    dy = torch.randn_like(outputs[0]) / max(outputs[0].numel(), 1) ** 0.5
    return outputs, torch.autograd.grad(outputs[0], parameters, dy, allow_unused=True)


def assert_alike(fast, stock, *args, **kwargs):
    """Returns the ops that a fourth call took."""
    for _ in range(3):
        found, expected = outcome(fast, args, kwargs), outcome(stock, args, kwargs)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5, equal_nan=True)
        assert [y.stride() for y in found[0]] == [y.stride() for y in expected[0]]
    with sparsenn.trace() as decisions:
        outcome(fast, args, kwargs)
    return {decision.op for decision in decisions if decision.path != "torch"}


def check(model, *args, **kwargs):
    return assert_alike(accelerate(copy.deepcopy(model)), model, *args, **kwargs)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def pruned(model, density=0.05):
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data *= torch.rand_like(layer.weight) < density
    return model


def test_pytorchs_module_samples():
    pytest.importorskip("expecttest")  # which PyTorch's test utilities import
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_modules import module_db

    compared = 0
    for record in module_db:
        for training in (False, True):
            samples = record.module_inputs_func(record, "cpu", torch.float32, requires_grad=False, training=training)
            for sample in samples[:: len(samples) // 2 + 1]:
                made, given = sample.constructor_input, sample.forward_input
                models = [(torch.manual_seed(0), record.module_cls(*made.args, **made.kwargs))[1] for _ in range(2)]
                with warnings.catch_warnings(action="ignore"), torch.set_grad_enabled(training):
                    fast, stock = (model.float().train(training) for model in models)
                    assert_alike(accelerate(fast), stock, *given.args, **given.kwargs)
                compared += 1
    assert compared > 300


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("name", "formula"), [("Bert", None), ("GPT2", "gelu"), ("Llama", "rms_norm"), ("T5", "rms_norm")]
)
def test_transformers_models(name, formula, training):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
    sizes |= {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 256}
    config = getattr(transformers, f"{name}Config")(**sizes, d_ff=256)
    config.update({key: 0.0 for key in config.to_dict() if "drop" in key})
    model = pruned(getattr(transformers, "T5EncoderModel" if name == "T5" else f"{name}Model")(config))
    tokens, mask = torch.randint(3, 50, (16, 72)), (torch.arange(72) < torch.arange(57, 73)[:, None]).long()
    with torch.set_grad_enabled(training):
        taken = check(model.train(training), input_ids=tokens, attention_mask=mask)
    assert formula is None or formula in taken


def test_pruned_layers_at_a_serving_size_are_taken():
    model = pruned(nn.Sequential(nn.Linear(384, 1536), nn.Linear(1536, 384)))
    with torch.no_grad(), sparsenn.trace() as decisions:
        check(model, torch.randn(8, 24, 384))
    assert {decision.path for decision in decisions} == {"sparse"}


def test_a_product_that_is_left_has_the_dispatchers_reason_and_can_be_resized(monkeypatch):
    monkeypatch.setattr("sparsenn.torch._accelerate.linear._slowness", lambda: 0.5)  # PyTorch wins, on any CPU
    model, x = accelerate(pruned(nn.Linear(512, 512), 0.7)), torch.randn(128, 512)
    with torch.no_grad(), sparsenn.trace() as decisions:
        model(x)
    assert decisions[0].path == "torch"
    assert "estimated work" in decisions[0].reason
    assert x.resize_(256, 512).shape == (256, 512)


@pytest.mark.parametrize(("name", "taken"), [("layers", "linear"), ("formulas", "rms_norm")])
def test_a_model_saved_by_an_earlier_release(name, taken):
    if name == "formulas":
        pytest.importorskip("transformers")
    path = Path(__file__).parents[1] / "data" / f"accelerated-{name}-0.1.0.pt"
    fast, stock = (torch.load(path, weights_only=False) for _ in range(2))
    accelerate(stock, False)
    with torch.no_grad():
        ops = assert_alike(fast, stock, torch.randn(16, 1100 if name == "formulas" else 512, 8))
        with sparsenn.trace() as decisions:
            fast(torch.randn(1, 2, 8))
            seen = len(decisions)
            stock(torch.randn(1, 2, 8))
    assert ops == ({"gelu", "rms_norm"} if name == "formulas" else {"scaled_dot_product_attention"})
    assert taken in {decision.op for decision in decisions}
    assert len(decisions) == seen


class Meddling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear:
            args = (args[0], -args[1], *args[2:])
        y = func(*args, **kwargs or {})
        return y.clamp(max=6) if func is F.relu else y


class Doubling(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        y = func(*args, **kwargs or {})
        return 2 * y if func is torch.ops.aten.silu.default else y


@pytest.mark.parametrize("mode", [Meddling, Doubling])
def test_other_modes_see_every_call(mode):
    model, x = nn.Sequential(nn.Linear(1024, 1024), nn.SiLU(), nn.ReLU()), 900 * torch.eye(1024)
    with torch.no_grad(), mode():
        assert not check(model, x)
        assert not check(nn.ReLU(), torch.tensor([9.0]))

    def within(x):
        with mode():
            return F.silu(F.linear(x, x))

    check(Calling(within), x / 300)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_a_mode_that_the_backward_pass_is_outside(reentrant):
    model, x = accelerate(nn.Dropout()), torch.ones(10**5, requires_grad=True)
    with Meddling():
        y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, y)


def test_a_subclass_runs_its_own_code():
    class Doubled(nn.Linear):
        weight = property(lambda self: 2 * self._parameters["weight"] if "weight" in self._parameters else self.absent)

    class Attending(nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x)[0]

    class Unheeded(nn.TransformerEncoderLayer):
        def _ff_block(self, x):  # which the fused call never runs
            return 0 * x

    x = torch.randn(2, 600, 8)
    with torch.no_grad():
        check(Doubled(8, 8), x)
        check(Attending(8, 2, batch_first=True).eval(), x)
        check(Unheeded(8, 2, 8, batch_first=True).eval(), x)


@pytest.mark.parametrize("name", ["Linear", "MultiheadAttention", "LlamaRMSNorm", "NewGELUActivation"])
def test_a_class_that_is_patched_later(name, monkeypatch):
    x = torch.randn(2, 600, 128)
    if name == "LlamaRMSNorm":
        model = pytest.importorskip("transformers.models.llama.modeling_llama").LlamaRMSNorm(128)
    elif name == "NewGELUActivation":
        model = pytest.importorskip("transformers.activations").NewGELUActivation()
    else:
        model = nn.Linear(128, 2) if name == "Linear" else nn.MultiheadAttention(128, 2, batch_first=True)
    fast, forward = accelerate(copy.deepcopy(model.eval())), type(model).forward
    args = [x] * (3 if name == "MultiheadAttention" else 1)
    with torch.no_grad():
        assert_alike(fast, model, *args)
        monkeypatch.setattr(type(model), "forward", functools.wraps(forward)(lambda *a: leaves(forward(*a))[0] + 10))
        assert_alike(fast, model, *args)


def test_a_patched_function_is_applied_once(monkeypatch):
    monkeypatch.setattr(F, "linear", functools.partial(lambda linear, *args: linear(*args) + 10, F.linear))
    check(nn.Linear(512, 512), torch.randn(128, 512))


def test_a_norm_is_not_known_by_its_answers():
    model = pytest.importorskip("transformers.models.cohere.modeling_cohere").CohereLayerNorm(512)
    fast, x = accelerate(copy.deepcopy(model)), torch.randn(1024, 512) + 1
    fast.weight.data.zero_()
    fast(x)
    fast.weight.data.fill_(1)
    assert not assert_alike(fast, model, x)


def test_an_argument_that_pytorch_keeps_from_modes():
    model = accelerate(Calling(lambda x: F.l1_loss(x, 0 * x, weight=torch.tensor([3.0, 1.0]))))
    assert [model(torch.tensor([1.0, 3.0])).item() for _ in range(3)] == [1.5] * 3


@pytest.mark.parametrize("is_within", [False, True])
def test_a_chosen_attention_backend_keeps_its_second_derivative(is_within):
    def math_only(is_on):
        return nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH) if is_on else nullcontext()

    def attend(x):
        with math_only(is_within):
            return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    def penalty(model):
        x = torch.linspace(-1, 1, 1024 * 32).view(1, 1, 1024, 32).requires_grad_()
        with math_only(not is_within):
            (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), x)

    torch.testing.assert_close(penalty(accelerate(Calling(attend))), penalty(Calling(attend)), rtol=0, atol=0)


def test_undoing_reaches_under_another_wrapper():
    model, x = accelerate(nn.Dropout()), torch.ones(10**5)
    model.forward = wrapper = functools.partial(model.forward)
    for enabled in (False, True, False):
        accelerate(model, enabled)
        for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            with sparsenn.trace() as decisions:
                each(x)
            assert [decision.path for decision in decisions] == ["dense"] * enabled
    assert model.forward is wrapper


def test_a_stand_in_is_what_it_says_it_is():
    forward = accelerate(nn.ReLU()).forward
    assert forward.__class__ is type(forward)


@pytest.mark.parametrize("how", ["module", "in place", "function"])
def test_compiled_code_within_an_accelerated_model(how):
    def graphs_of(enabled):
        torch.compiler.reset()
        graphs, child = [], nn.Sequential(nn.Linear(8, 8), nn.ReLU(), Calling(lambda x: F.l1_loss(x, 0 * x, weight=x)))
        options = {"backend": lambda graph, inputs: graphs.append(graph) or graph, "fullgraph": True}
        if how == "in place":
            (child := Calling(child)).compile(**options)
        compiled = (
            child if how == "in place" else torch.compile(child if how == "module" else lambda x: child(x), **options)
        )
        model, x = accelerate(Calling(compiled), enabled), torch.randn(4, 8)
        for _ in range(3):
            torch.testing.assert_close(model(x), (child.function if how == "in place" else child)(x))
        return len(graphs)

    with warnings.catch_warnings(action="error", category=UserWarning):
        assert graphs_of(True) == graphs_of(False) == 1


@pytest.mark.parametrize("root", [lambda model: model, Calling])
def test_compiling_warns_once_and_makes_no_more_graphs(root):
    def broken(x):
        torch._dynamo.graph_break()
        return x.sin()

    def graphs_of(enabled):
        torch.compiler.reset()
        model = root(nn.Sequential(nn.Linear(8, 8), Calling(broken), nn.ReLU(), Calling(lambda x: x.cos())))
        graphs = []
        compiled = torch.compile(accelerate(model, enabled), backend=lambda graph, _: graphs.append(graph) or graph)
        for _ in range(3):
            compiled(torch.ones(4, 8))
        return len(graphs)

    with warnings.catch_warnings(record=True, action="always") as caught:
        assert graphs_of(True) == graphs_of(False)
    assert len([warning for warning in caught if "accelerate is dropped" in str(warning.message)]) == 1
