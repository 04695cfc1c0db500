"""`accelerate` and `profile`, on small models. Most tests lower the sizes at which calls are taken."""

import copy
import inspect
import io
import itertools
import math
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import sparsenn
from support import python

torch = pytest.importorskip("torch")
ours = pytest.importorskip("sparsenn.torch")
nn, F, accelerate = torch.nn, torch.nn.functional, ours.accelerate
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The PyTorch API of nested tensors")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def eager(monkeypatch):
    """Takes every call that can be taken, however small and full."""
    from sparsenn.torch._accelerate import formulas, fused, linear, products, rules

    for function, rule in rules.RULES.items():
        size = partial(lambda size, *args, **kwargs: 1 + size(*args, **kwargs), rule.size)
        monkeypatch.setitem(rules.RULES, function, rule._replace(size=size))
    monkeypatch.setattr(fused, "_SMALL", 0)
    monkeypatch.setattr(fused, "_SHORTEST_UNFUSED", 0)
    monkeypatch.setattr(linear, "_LARGE", 0)
    monkeypatch.setattr(products, "_has_zeros", lambda tensor: True)
    monkeypatch.setattr(products, "_CALL_SECONDS", 100)
    monkeypatch.setattr(formulas, "GELU", rules.RULES[F.gelu])
    monkeypatch.setattr(formulas, "RMS_NORM", rules.RULES[F.rms_norm])


@pytest.fixture
def full_width(monkeypatch):
    """Prices PyTorch's dense product as on a CPU whose whole vectors it uses."""
    monkeypatch.setattr("sparsenn.torch._accelerate.linear._slowness", lambda: 0.9)


def taken(decisions):
    return {decision.op for decision in decisions if decision.path != "torch"}


def reasons(decisions):
    return " ".join(decision.reason for decision in decisions if decision.path == "torch")


def step(model, *args, **kwargs):
    """The first output, and the gradients if there are any."""
    y = torch.utils._pytree.tree_leaves(model(*args, **kwargs))[0]
    if not y.requires_grad:
        return y
    model.zero_grad()
    y.backward(torch.linspace(-1, 2, y.numel(), dtype=y.dtype).view(y.shape))
    return y, [parameter.grad for parameter in model.parameters()]


def check(model, *args, **kwargs):
    """Returns the decisions of an accelerated copy, which gives the same results in the same layout."""
    fast, expected = accelerate(copy.deepcopy(model)), step(model, *args, **kwargs)
    with sparsenn.trace() as decisions:
        found = step(fast, *args, **kwargs)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    y, stock_y = (result[0] if isinstance(result, tuple) else result for result in (found, expected))
    assert y.stride() == stock_y.stride()
    return decisions


class Calling(nn.Module):
    def __init__(self, function, *shapes):
        super().__init__()
        self.function, self.weights = function, nn.ParameterList(torch.randn(shape) for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.weights)


def mlp(p=0.0):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(inplace=True), nn.Dropout(p), nn.LayerNorm(16), nn.Linear(16, 3))


def heads(x):
    return x.view(2, 6, 2, 4).transpose(1, 2)


FUNCTIONS = {
    "linear": (lambda x, w, b: F.linear(x, w, b).relu_(), (5, 8), (5,)),
    "linear, as addmm": (lambda x, w, b: torch.addmm(b, x.view(-1, 8), w), (8, 5), (5,)),
    "scaled_dot_product_attention": (  # the view works only on the layout that PyTorch's kernel gives
        lambda x, w: F.scaled_dot_product_attention(*[heads(x * w)] * 3).transpose(1, 2).view(2, 6, 8),
        (8,),
    ),
    "scaled_dot_product_attention, biased": (
        lambda x, bias: F.scaled_dot_product_attention(*[heads(x)] * 3, attn_mask=bias, scale=1.0),
        (1, 2, 6, 6),
    ),
    "conv1d": (lambda x, w, b: F.conv1d(x, w, b, padding="same").relu_(), (4, 6, 3), (4,)),
    "conv2d": (
        lambda x, w, v: F.conv2d(F.conv2d(x.view(2, 2, 3, 8), w, None, (1, 2), 1), v),
        (4, 2, 3, 3),
        (3, 4, 1, 1),
    ),
    "conv2d, channels last": (lambda x, w: F.conv2d(x.view(1, 4, 6, 4).movedim(3, 1), w, groups=2), (6, 2, 2, 2)),
    "gelu": (lambda x, w: F.gelu((x * w).transpose(0, 2), approximate="tanh"), (8,)),
    "silu": (lambda x, w: F.silu(x * w), (8,)),
    "softmax": (lambda x, w: (x * w).softmax(1) + torch.softmax(x, -1, torch.float32) + F.softmax(x, dim=0), (8,)),
    "log_softmax": (lambda x, w: F.log_softmax(x * w, -1), (8,)),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (8,), w, b), (8,), (8,)),
    "rms_norm": (lambda x, w: F.rms_norm(x, (8,), w), (8,)),
    "cross_entropy": (lambda x, w: F.cross_entropy((x * w).view(12, 8), torch.arange(12) % 8), (8,)),
    "max_pool1d": (lambda x, w: F.max_pool1d(x * w, 3, 2, 1), (8,)),
    "max_pool2d": (lambda x, w: F.max_pool2d((x * w).view(1, 4, 6, 4).movedim(3, 1), 2), (8,)),
    "avg_pool2d": (lambda x, w: F.avg_pool2d(x * w, 2), (8,)),
}


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_functional_calls(name, mode):
    model = Calling(*FUNCTIONS[name])
    with mode():
        assert name.split(",")[0] in taken(check(model, torch.randn(2, 6, 8)))


@pytest.mark.usefixtures("full_width")
def test_at_its_own_sizes_it_takes_a_product_only_for_its_zeros():
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256))
    with torch.no_grad():
        model[0].bias -= 1.2  # which leaves about 2% of the activations
    paths = [(decision.op, decision.path) for decision in check(model, torch.randn(1024, 256))]
    assert paths[:3] == [("linear", "torch"), ("relu", "torch"), ("linear", "sparse")]
    assert paths[-1] == ("linear_backward", "sparse")  # of the first layer, whose gradient is mostly zeros


@pytest.mark.usefixtures("full_width")
@pytest.mark.parametrize("is_full", [False, True])
def test_a_middling_product_joins_the_graph_as_ours_only_if_its_input_has_zeros(is_full):
    model, x = nn.Linear(1024, 256), (torch.randn(512, 1024) - 2).relu() + is_full
    assert taken(check(model, x)) == (set() if is_full else {"linear", "linear_backward"})
    assert (type(accelerate(copy.deepcopy(model))(x).grad_fn) is type(model(x).grad_fn)) == is_full


def test_a_full_product_is_taken_where_pytorchs_is_slow(monkeypatch):
    monkeypatch.setattr("sparsenn.torch._accelerate.linear._slowness", lambda: 1.7)
    decisions = check(nn.Linear(1024, 256), torch.randn(512, 1024))
    assert [(decision.op, decision.path) for decision in decisions] == [
        ("linear", "dense"),
        ("linear_backward", "dense"),
    ]


def test_small_calls_stay_pytorchs_and_say_so():
    model, x = mlp(0.5), torch.randn(4, 8)
    fast = accelerate(copy.deepcopy(model))
    with sparsenn.trace() as decisions:
        fast(x)
    assert [decision.op for decision in decisions] == ["linear", "relu", "dropout", "layer_norm", "linear"]
    assert not taken(decisions)
    assert "too small" in reasons(decisions)
    for training in (True, False):
        results = [(torch.manual_seed(1), step(each.train(training), x))[1] for each in (model, fast)]
        torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_module_with_only_small_calls_is_watched_once():
    seen = []
    model = accelerate(Calling(lambda x: seen.append(torch._C._len_torch_function_stack()) or F.dropout(x)))
    for size in (10, 10, 10**5, 10**5, 11):
        model(torch.ones(size))
    assert seen == [1, 0, 1, 1, 0]


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda model, x: model.to("meta")(x.to("meta")).shape, "on meta"),
        (lambda model, x: model.bfloat16()(x.bfloat16()), "float32"),
        (lambda model, x: torch.autocast("cpu")(model)(x), "autocast"),
        (lambda model, x: torch.vmap(model)(x), "torch.func"),
        (lambda model, x: torch.func.jacfwd(model)(x), "torch.func"),
        (lambda model, x: model(torch.nested.nested_tensor([x, x[:2]])).unbind(), "nested"),
    ],
)
def test_what_it_cannot_do_stays_pytorchs(run, reason):
    model, x = mlp(), torch.randn(4, 8)
    fast = accelerate(copy.deepcopy(model))
    with sparsenn.trace() as decisions:
        torch.testing.assert_close(run(fast, x), run(model, x), rtol=0, atol=0)
    assert not taken(decisions)
    assert reason in reasons(decisions)


@pytest.mark.usefixtures("eager")
def test_errors_are_pytorchs_and_leave_nothing_behind():
    def interrupted(x):
        F.dropout(x)
        raise KeyboardInterrupt

    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        accelerate(Calling(lambda x: F.linear(x, x.T)))(torch.ones(3, 4))
    with pytest.raises(KeyboardInterrupt):
        accelerate(Calling(Calling(interrupted)))(torch.ones(3))
    with sparsenn.trace() as decisions:
        mlp()(torch.ones(4, 8))
    assert not decisions
    assert not torch._C._len_torch_function_stack()


@pytest.mark.usefixtures("eager")
def test_other_threads_are_unaffected():
    def elsewhere():
        with sparsenn.trace() as decisions:
            mlp()(torch.ones(4, 8))
        seen.append(decisions)

    def waiting(x):
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()

    seen = []
    accelerate(Calling(waiting))(torch.ones(1))
    assert seen == [[]]


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention(need_weights):
    x, padding = torch.randn(6, 2, 8), torch.tensor([[False] * 6, [False] * 4 + [True] * 2])
    decisions = check(nn.MultiheadAttention(8, 2), x, x, x, key_padding_mask=padding, need_weights=need_weights)
    assert {"linear", "softmax" if need_weights else "scaled_dot_product_attention"} <= taken(decisions)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("padding", [None, torch.tensor([[False] * 6, [False] * 4 + [True] * 2])])
def test_transformer_encoder(training, padding):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 2).train(training)
    with torch.set_grad_enabled(training):
        decisions = check(model, torch.randn(2, 6, 8), src_key_padding_mask=padding)
    if training or padding is None:
        assert "scaled_dot_product_attention" in taken(decisions)
    else:  # PyTorch packs the batch, which leaves zeros in the padding
        assert "nested" in reasons(decisions)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded])
def test_a_copy_is_accelerated_and_has_its_own_weights(clone):
    model, x = accelerate(nn.Sequential(mlp(), nn.TransformerEncoderLayer(3, 1, 4, 0.0))), torch.randn(4, 8)
    expected, other = model(x), clone(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    with sparsenn.trace() as decisions:
        assert torch.equal(other(x), expected)
    assert "linear" in taken(decisions)


@pytest.mark.usefixtures("eager")
def test_the_model_stays_the_users():
    model, x, calls = Calling(mlp()), torch.randn(4, 8), []
    before = repr(model), list(model.state_dict()), list(map(id, model.parameters())), inspect.signature(model.forward)
    attributes = [set(vars(module)) for module in model.modules()]
    model.function[4].register_forward_hook(lambda module, args, y: y * 0)
    model.function[3].register_full_backward_hook(lambda *unused: calls.append("backward"))
    assert accelerate(accelerate(model)) is model
    after = repr(model), list(model.state_dict()), list(map(id, model.parameters())), inspect.signature(model.forward)
    assert after == before
    assert not step(model, x)[0].any()
    assert calls == ["backward"]
    assert accelerate(model, enabled=False) is model
    assert [set(vars(module)) for module in model.modules()] == attributes
    with pytest.raises(TypeError, match=r"must be a torch\.nn\.Module"):
        accelerate(F.relu)


@pytest.mark.usefixtures("eager")
def test_another_librarys_forward_is_kept():
    model = nn.Linear(8, 8)
    model.forward = theirs = lambda x: nn.Linear.forward(model, x) * 0
    with sparsenn.trace() as decisions:
        assert not accelerate(model)(torch.ones(8, 8)).any()
    assert taken(decisions) == {"linear"}
    assert accelerate(model, False).forward is theirs


def test_pruned_and_parametrised_layers():
    from torch.nn.utils import parametrizations, prune

    model, x = accelerate(nn.Sequential(*mlp(), nn.Conv1d(4, 2, 2), nn.Conv1d(2, 2, 1))), torch.randn(4, 8)
    results = [model(x), model(x)]  # the second call knows that each layer is small
    assert torch.equal(*results)
    prune.l1_unstructured(model[0], "weight", 0.5)
    prune.l1_unstructured(model[3], "weight", 0.5)
    parametrizations.weight_norm(model[4])
    parametrizations.weight_norm(model[5])
    assert torch.equal(model(x), accelerate(model, False)(x))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.jit.script(model.function),
        lambda model, x: torch.fx.symbolic_trace(model.function),
    ],
    ids=["compile", "export", "jit.trace", "jit.script", "fx"],
)
@pytest.mark.filterwarnings("ignore:torch.compile runs")
def test_compilers_see_the_plain_model(convert, request):
    if "jit." in request.node.name and not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    torch.compiler.reset()
    model, x = Calling(mlp()), torch.randn(4, 8)
    converted = convert(fast := accelerate(copy.deepcopy(model)), -x)
    torch.testing.assert_close(step(converted, x), step(model, x))
    assert all("forward" in vars(layer) for layer in fast.function)


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
def test_checkpointing_repeats_every_mask(outer, inner):
    from torch.utils.checkpoint import checkpoint

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.drop = nn.Dropout()

        def forward(self, x):
            return F.dropout(checkpoint(lambda x: F.dropout(self.drop(x) * x), x, use_reentrant=inner))

    block, x = Block(), torch.ones(2000, requires_grad=True)
    model = accelerate(Calling(partial(checkpoint, accelerate(block), use_reentrant=outer)))
    with sparsenn.trace() as decisions:
        y = model(x)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)
    assert [decision.path for decision in decisions] == ["dense", "torch", "dense"]


def test_manual_seed_repeats_a_run():
    model, x = accelerate(nn.Dropout()), torch.ones(10**5)
    first, second = ((torch.manual_seed(3), model(x))[1] for _ in range(2))
    assert torch.equal(first, second)
    assert not torch.equal(first, model(x))


@pytest.mark.usefixtures("eager")
def test_a_second_derivative_is_right_or_raises():
    def penalty(model):
        x = torch.linspace(-1, 1, 64).view(8, 8).requires_grad_()
        (gradient,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), list(model.parameters()))

    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    torch.testing.assert_close(penalty(accelerate(copy.deepcopy(model))), penalty(model))
    with pytest.raises(RuntimeError, match="no second derivative"):
        penalty(accelerate(mlp()))


@pytest.mark.skipif(sys.platform != "linux" or not torch.distributed.is_available(), reason="needs fork and Gloo")
def test_workers_and_distributed_training(tmp_path):
    code = f"""
        import os, torch, sparsenn.torch
        rank = int(os.environ["RANK"])
        torch.distributed.init_process_group("gloo", "{(tmp_path / "store").as_uri()}", world_size=2, rank=rank)
        model = sparsenn.torch.accelerate(torch.nn.Sequential(torch.nn.Linear(8, 512), torch.nn.Dropout()))
        shared, x = torch.nn.parallel.DistributedDataParallel(model), torch.full((512, 8), rank + 1.0)
        with sparsenn.trace() as decisions:
            shared(x).sum().backward()
        gradients = [torch.empty(512, 8) for _ in range(2)]
        torch.distributed.all_gather(gradients, model[0].weight.grad)
        torch.distributed.destroy_process_group()
        loader = torch.utils.data.DataLoader(
            [x], num_workers=1, collate_fn=lambda batch: model(batch[0]).detach(), multiprocessing_context="fork"
        )
        print(torch.equal(*gradients), *decisions[-1][:2], *[len(batch) for batch in loader])
    """
    with ThreadPoolExecutor(2) as pool:
        settings = [{"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"} for rank in range(2)]
        printed = list(pool.map(lambda env: python(code, env=env, check=False), settings))
    assert printed == ["True dropout_backward dense 512"] * 2


def hugging_face(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    if name == "t5":
        sizes |= {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    sizes |= {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    if name == "gpt2":
        config = transformers.GPT2Config(**sizes, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
        return transformers.GPT2LMHeadModel(config)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, intermediate_size=32, num_key_value_heads=1))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(("name", "formula"), [("t5", "rms_norm"), ("gpt2", "gelu"), ("llama", "rms_norm")])
def test_hugging_face_models(name, formula, tmp_path):
    model, tokens = hugging_face(name), torch.randint(3, 50, (2, 7))
    inputs = {"input_ids": tokens, "attention_mask": (torch.arange(7) < torch.tensor([[7], [5]])).long()}
    wanted = {"linear", "scaled_dot_product_attention", "cross_entropy", formula}
    assert wanted <= taken(check(model, **inputs, labels=tokens))
    model.gradient_checkpointing_enable()
    assert wanted <= taken(check(model, **inputs, labels=tokens, use_cache=False))

    fast = accelerate(copy.deepcopy(model.eval()))
    assert torch.equal(*[each.generate(tokens, max_new_tokens=4, do_sample=False) for each in (model, fast)])
    fast.save_pretrained(tmp_path)
    torch.testing.assert_close(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("name", ["gelu_10", "quick_gelu", "gelu_python"])
def test_a_formula_that_only_looks_like_gelu_is_left(name):
    activation = pytest.importorskip("transformers.activations").ACT2FN[name]
    assert not taken(check(activation, torch.linspace(-20, 20, 50)))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("was_accelerated", [False, True])
def test_profile(was_accelerated, monkeypatch):
    monkeypatch.setattr("sparsenn.torch._profile._BUDGET_SECONDS", 0)
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(1.0))
    x = torch.tensor([[1.0] * 2 + [-1.0] * 6] * 8)
    step(accelerate(model, was_accelerated), x.clone())

    def state():
        attributes = [copy.deepcopy(module._forward_hooks) | {0: vars(module).get("forward")} for module in model]
        tensors = [model.state_dict(), [parameter.grad for parameter in model.parameters()], torch.get_rng_state(), x]
        return attributes, copy.deepcopy(tensors)

    before, result = state(), ours.profile(model, x)
    assert state()[0] == before[0]
    torch.testing.assert_close(state()[1], before[1], rtol=0, atol=0)
    assert set(result.seconds) == {"torch", "sparsenn"}
    assert min(result.seconds.values()) > 0
    verdict, where, _, _, _, relu, linear, norm, dropout, total = repr(result).splitlines()
    assert verdict.startswith("Verdict: ")
    assert "Forward and backward" in verdict
    assert "Linear" in where
    assert linear.split()[:5] == ["1", "Linear", "25%", "100%", "0%"]
    assert dropout.split()[3:5] == ["100%", "dense"]
    assert relu.endswith("none  it is bound by memory, and PyTorch's is as fast")
    assert norm.endswith("no call that accelerate takes")
    assert total.startswith("whole model")


def test_profile_restores_resized_buffers_and_clipped_weights(monkeypatch):
    class Growing(nn.Embedding):
        def forward(self, tokens):
            self.seen.resize_(3).fill_(1)
            return super().forward(tokens)

    monkeypatch.setattr("sparsenn.torch._profile._BUDGET_SECONDS", 0)
    model = Growing(4, 8, max_norm=1)
    model.register_buffer("seen", torch.zeros(0))
    before = copy.deepcopy(model.state_dict())
    ours.profile(model, torch.arange(4))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_profile_leaves_a_cache_of_keys_alone(monkeypatch):
    monkeypatch.setattr("sparsenn.torch._profile._BUDGET_SECONDS", 0)
    model, tokens = hugging_face("gpt2").eval(), torch.randint(3, 50, (1, 4))
    cache = model(tokens).past_key_values
    ours.profile(model, tokens[:, :1], past_key_values=cache)
    assert cache.get_seq_length() == 4


@pytest.mark.usefixtures("eager")
def test_a_tracer_sees_a_product():
    from torch.fx.experimental.proxy_tensor import make_fx

    model, (x, other) = accelerate(nn.Linear(8, 4)), torch.randn(2, 8, 8).relu()
    with torch.no_grad():
        torch.testing.assert_close(make_fx(model)(x)(other), F.linear(other, model.weight, model.bias))


@pytest.mark.usefixtures("eager")
def test_the_layers_of_an_fx_graph():
    assert "linear" in taken(check(torch.fx.symbolic_trace(mlp()), torch.randn(8, 8)))


@pytest.mark.usefixtures("eager")
def test_a_norm_with_a_weight_for_each_head_is_left():
    cohere = pytest.importorskip("transformers.models.cohere.modeling_cohere")
    assert "rms_norm" not in taken(check(cohere.CohereLayerNorm((2, 4)), torch.randn(3, 2, 4)))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("options", [{}, {"num_heads": 1}, {"bias": False}, {"add_zero_attn": True}])
@pytest.mark.parametrize("is_self_attention", [True, False])
def test_attention_that_might_be_fused_keeps_its_layout(options, is_self_attention):
    model, x = nn.MultiheadAttention(8, **{"num_heads": 2} | options, batch_first=True).eval(), torch.randn(2, 6, 8)
    with torch.no_grad():
        decisions = check(model, x, *[x if is_self_attention else x + 1] * 2, need_weights=False)
    assert "scaled_dot_product_attention" in taken(decisions)


@pytest.mark.usefixtures("eager")
def test_a_causal_hint_with_no_mask_stays_fused():
    model = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad():
        assert not taken(check(model, torch.randn(2, 6, 8), is_causal=True))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(("inputs", "kernel"), [(4, 1), (1, 3), (4, 3)])
def test_a_channels_last_weight_decides_the_layout(inputs, kernel):
    model, x = nn.Conv2d(inputs, 6, kernel).to(memory_format=torch.channels_last), torch.randn(2, inputs, 5, 5)
    assert "conv2d" in taken(check(model, x))
    assert ours.conv2d(x, model.weight).stride() == model(x).stride()


@pytest.mark.usefixtures("full_width")
@pytest.mark.parametrize("is_full", [False, True])
def test_the_operands_of_a_product_can_still_be_resized(is_full):
    model, x = accelerate(nn.Linear(1024, 1024)), (torch.randn(256, 1024) - 2).relu() + is_full
    dy = torch.randn(256, 1024)
    with sparsenn.trace() as decisions:
        model(x).backward(dy)
    assert taken(decisions) == (set() if is_full else {"linear", "linear_backward"})
    assert all(tensor.untyped_storage().resizable() for tensor in (x, dy, *model.parameters()))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    "layer", [partial(nn.Linear, 8, 4), partial(nn.Conv1d, 6, 4, 3), partial(nn.RMSNorm, 8), partial(nn.LayerNorm, 8)]
)
def test_a_gradient_of_zeros_that_has_no_storage(layer):
    model, x = accelerate(layer()), torch.randn(2, 6, 8, requires_grad=True)
    with sparsenn.trace() as decisions:
        model(x).sgn().sum().backward()
    assert any(op.endswith("_backward") for op in taken(decisions))
    assert not any(tensor.grad.any() for tensor in (x, *model.parameters()))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("shape", [(6, 8), (2, 6, 8)])
def test_operands_that_get_other_data_before_the_backward_pass(shape):
    def gradients(model):
        x = torch.linspace(-1, 1, math.prod(shape)).view(shape).requires_grad_()
        y = model(x)
        x.data, model.weight.data = 2 * x.data, 3 * model.weight.data
        return torch.autograd.grad(y.sum(), (x, model.weight))

    model = nn.Linear(8, 4)
    with sparsenn.trace() as decisions:
        found = gradients(accelerate(copy.deepcopy(model)))
    assert taken(decisions) == {"linear", "linear_backward"}
    torch.testing.assert_close(found, gradients(model))


@pytest.mark.usefixtures("eager")
def test_a_product_of_a_lazily_negated_view():
    x = torch.randn(64, 32, dtype=torch.complex64).conj().imag
    assert x.is_neg()
    model = nn.Linear(32, 16)
    torch.testing.assert_close(accelerate(copy.deepcopy(model))(x), model(x))


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "function",
    [
        F.dropout,
        F.silu,
        lambda x: F.rms_norm(x, x.shape[-1:]),
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: getattr(F, f"avg_pool{x.dim() - 2}d")(x, 1),
        lambda x: getattr(F, f"conv{x.dim() - 2}d")(x, x.new_ones(4, x.shape[1], *[1] * (x.dim() - 2))),
    ],
)
def test_strides_in_every_order_of_axes(function, dtype):
    model = accelerate(Calling(function))
    for shape in [(2, 1, 4), (1, 3, 4, 5), (2, 3, 1, 5), (2, 3, 2, 4, 3)]:
        for order in itertools.permutations(range(len(shape))):
            x = torch.empty_permuted(shape, order, dtype=dtype).normal_()
            assert model(x).stride() == function(x).stride()


@pytest.mark.usefixtures("eager")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 2, 2, 2),
        lambda x: F.avg_pool3d(x, (5, 1, 1), 1, (1, 0, 0)),
        lambda x: F.conv2d(x, x, stride=0),
        lambda x: F.linear(x, x[0, 0].long()),
        lambda x: F.layer_norm(x, 8),
        lambda x: F.cross_entropy(x, x.argmax(1).int()),
        lambda x: F.scaled_dot_product_attention(x, x, x, torch.ones(6)),
    ],
)
def test_what_pytorch_refuses_is_still_refused(function):
    x = torch.randn(2, 4, 6, 8)
    with pytest.raises((RuntimeError, TypeError, IndexError)) as refusal:
        function(x)
    with pytest.raises(refusal.type):
        accelerate(Calling(function))(x)


def test_a_middling_layer_that_gains_nothing_rests_and_is_looked_at_again(monkeypatch):
    layer, x, looks = sparsenn.torch.accelerate(nn.Linear(384, 1536)), torch.ones(192, 384), []
    monkeypatch.setattr("sparsenn.torch._accelerate.products._wins", lambda *call: looks.append(call))
    with torch.no_grad():
        for _ in range(17):
            layer(x)
    assert len(looks) == 2
    layer(x)
    assert len(looks) == 3
