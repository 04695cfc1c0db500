"""A frozen model against the stock one in float64. Each comparison also asserts which steps ran."""

import copy
import pickle

import pytest
from frozen_support import Formula, assert_same, encoder, norm, small_network, steps_of, text_model

import sparsenn
from support import DATA

torch = pytest.importorskip("torch")
nn, F, freeze = torch.nn, torch.nn.functional, pytest.importorskip("sparsenn.torch").freeze
pytestmark = pytest.mark.filterwarnings("ignore:this frozen model runs none")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.bn(y := m.conv(x)) + y, [6, 14]),
        (lambda m, x: m.bn(m.conv(m.bn(m.conv(x)))), [22, 58]),
        (lambda m, x: m.conv(x) + x, [3, 6]),
    ],
)
def test_known_answers(function, expected):
    conv, bn, x = nn.Conv1d(1, 1, 1, bias=False), nn.BatchNorm1d(1, eps=1e-12), torch.tensor([[[1.0, 2.0]]])
    for tensor, value in ((conv.weight, 2), (bn.running_mean, 1), (bn.running_var, 4), (bn.weight, 6), (bn.bias, 1)):
        tensor.data.fill_(value)
    assert freeze(Formula(function, conv=conv, bn=bn))(x).flatten().tolist() == expected
    assert x.flatten().tolist() == [1, 2]


def written_through_a_view(m, x):
    y = m.a(x)
    z = m.b(y)
    y[:, :2].mul_(3)
    return z + y, m.b(y)


def changes_its_input(m, x):
    return m.a(x.relu_()), x.add_(m.b(x))


def changes_copies_of_a_weight(m, x):
    return m.b(x) + m.a.weight[torch.arange(5)].mul_(2) + m.a.weight.t().contiguous().mul_(2)[0]


ROWS = {
    "shared value": (lambda m, x: ((y := m.a(x)).relu(), y), "linear"),
    "residual and activation": (lambda m, x: F.gelu(m.a(x) + x), "linear + add + gelu"),
    "one layer twice": (lambda m, x: m.a(m.a(x).relu()), "linear + relu"),
    "siblings": (lambda m, x: m.a(x) - m.b(x), "linear + linear"),
    "siblings with a call between": (lambda m, x: m.a(x).tanh() * m.b(x), "linear + linear"),
    "transposed weight": (lambda m, x: m.a(x) @ m.a.weight, "matmul"),
    "results that are views": (lambda m, x: m.b(m.a(x).transpose(0, 1))[1:, :, ::2], "linear"),
    "index by a list": (lambda m, x: m.b(m.a(x)[:, [1, 0]]), "linear"),
    "index by a range": (lambda m, x: m.b(m.a(x)[:, range(2)]), "linear"),
    "write through a view": (written_through_a_view, "linear"),
    "write to the input": (changes_its_input, "linear"),
    "write to copies of a weight": (changes_copies_of_a_weight, "linear"),
    "branch on data": (lambda m, x: m.b(y) if (y := m.a(x)).sum() > 0 else y.relu(), "linear"),
    "torch.cond": (lambda m, x: m.a(torch.cond(x.sum() > 0, lambda x: m.a(x), lambda x: m.b(x), (x,))), "linear"),
    "transposed pool": (lambda m, x: F.max_pool1d(m.a(x).mT, 2).relu(), "linear"),
    "transposed norm": (lambda m, x: F.batch_norm(m.a(x).mT, m.a.bias, m.b.bias.exp()).mT.relu(), "linear"),
    "keywords": (lambda m, x: torch.softmax(input=m.a(x), dim=-1) @ x.mT, "linear"),
    "spelled RMS norm": (lambda m, x: (y := m.a(x)) * torch.rsqrt(y.pow(2).mean(-1, True) + 1e-6), "rms_norm"),
    "spelled SiLU": (lambda m, x: (y := m.a(x)) * torch.sigmoid(y), "linear + silu"),
}


@pytest.mark.parametrize("name", ROWS)
def test_formulas_of_linear_layers(name):
    function, step = ROWS[name]
    stock = Formula(function, a=nn.Linear(16, 16), b=nn.Linear(16, 16))
    frozen = freeze(stock)
    for x in (torch.randn(3, 5, 16), torch.randn(3, 5, 16) - 3):
        assert step in assert_same(frozen, stock, x)


def every_image_step(m, x):
    x = F.max_pool2d(F.relu(m.bn(m.stem(F.pad(x, (0, 1, 0, 1))))), 3, 2, 1)
    y = F.relu6(m.depthwise(x))
    y = y * F.hardsigmoid(m.squeeze(y.mean((2, 3), True)))
    return torch.cat([F.hardswish(m.grouped(y) + x), m.wide((x - 1).relu())], 1), m.pruned(x).reshape(-1)


@pytest.mark.kernels
def test_every_image_step_at_any_size_and_layout():
    layers = {"stem": nn.Conv2d(3, 32, 3), "bn": norm(32), "depthwise": nn.Conv2d(32, 32, 3, padding=1, groups=32)}
    layers |= {"squeeze": nn.Conv2d(32, 32, 1), "grouped": nn.Conv2d(32, 32, 3, padding=1, groups=8)}
    stock = Formula(every_image_step, **layers, wide=nn.Conv2d(32, 130, 3, padding=1), pruned=nn.Conv2d(32, 7, 1))
    stock.pruned.weight.data[:, 3:] = 0
    frozen = freeze(stock)
    for x in (torch.randn(2, 3, 17, 12), torch.randn(3, 3, 9, 30), torch.randn(2, 11, 13, 3).movedim(3, 1)):
        steps = assert_same(frozen, stock, x)
        assert {"pad + conv2d + batch_norm + relu", "conv2d + add + hardswish", "max_pool2d", "cat"} <= set(steps)
    assert "cat" in assert_same(frozen, stock, torch.randn(1, 3, 2, 2))


@pytest.mark.kernels
@pytest.mark.parametrize(("queries", "keys", "width", "mask"), [(2, 1, 1, None), (13, 70, 20, bool), (7, 7, 64, float)])
def test_attention(queries, keys, width, mask):
    def attend(m, query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)

    query, key, value = torch.randn(2, 4, queries, width), *torch.randn(2, 2, 2, keys, width)
    allowed = torch.rand(2, 1, queries, keys) < 0.7
    allowed[0, 0, 0] = False  # a query with no key
    masks = {None: None, bool: allowed, float: torch.randn(allowed.shape).masked_fill(~allowed, -torch.inf)}
    steps = assert_same(freeze(Formula(attend)), Formula(attend), query, key, value, masks[mask])
    assert "scaled_dot_product_attention" in steps


@pytest.mark.parametrize("step", [1, 4])
def test_an_input_of_zeros_that_has_no_storage(step):
    stock, leaf = small_network().eval(), torch.randn(2, 3, 8, 8 * step, requires_grad=True)
    x = torch.autograd.grad(leaf.sgn().sum(), leaf)[0][..., ::step]
    assert x._is_zerotensor()
    frozen = freeze(stock)
    torch.testing.assert_close(frozen(x), stock(torch.zeros(x.shape)))
    assert steps_of(frozen, x)


def test_an_empty_batch():
    stock = small_network()
    assert assert_same(freeze(stock), stock, torch.randn(0, 3, 8, 8)) == []


def test_new_sizes_are_not_captured_again():
    frozen, counts = freeze(stock := small_network()), torch._dynamo.utils.counters["stats"]
    frozen(torch.randn(2, 3, 8, 8)), frozen(torch.randn(3, 3, 9, 10))
    before = counts["unique_graphs"]
    for size in range(4, 9):
        assert "conv2d + batch_norm + relu" in assert_same(frozen, stock, torch.randn(size, 3, 2 * size, 20 - size))
    assert counts["unique_graphs"] == before


def test_hooks_run_whenever_they_were_added():
    stock, x = small_network(), torch.randn(2, 3, 8, 8)
    stock[0].register_forward_hook(lambda layer, args, y: 2 * y)
    frozen = freeze(stock)
    assert assert_same(frozen, stock, x)
    handles = [model[1].register_forward_pre_hook(lambda layer, args: -args[0]) for model in (frozen, stock)]
    assert assert_same(frozen, stock, x)
    for handle in handles:
        handle.remove()
    assert assert_same(frozen, stock, x)


@pytest.mark.parametrize(("max_norm", "steps"), [(None, ["linear"]), (100.0, [])])
def test_tied_weights_stay_tied(max_norm, steps):
    stock = nn.Sequential(nn.Embedding(20, 16, max_norm=max_norm), nn.Linear(16, 20, bias=False))
    stock[1].weight = stock[0].weight
    frozen = freeze(stock)
    for _ in range(2):
        assert assert_same(frozen, stock, torch.randint(20, (2, 3))) == steps
    assert frozen[0].weight is frozen[1].weight


@pytest.mark.parametrize("pattern", ["mask", "2:4", "blocks"])
def test_pruned_weights(pattern):
    from torch.nn.utils import prune

    stock, x = nn.Sequential(nn.Linear(64, 48)), torch.randn(5, 64)
    frozen_from = stock
    if pattern == "mask":
        prune.l1_unstructured((frozen_from := copy.deepcopy(stock))[0], "weight", 0.9)
        stock[0].weight.data *= frozen_from[0].weight_mask
    else:
        stock[0].weight.data.view(48, -1, 4 if pattern == "2:4" else 16)[:, :, 2:] = 0
    frozen = freeze(frozen_from)
    assert assert_same(frozen, stock, x) == ["linear"]
    with sparsenn.trace() as decisions:
        frozen(x.abs())
    assert decisions[0].path == ("dense" if pattern == "2:4" else "sparse")


def test_it_is_a_snapshot():
    stock, x = small_network(), torch.randn(2, 3, 8, 8)
    frozen, before = freeze(stock), copy.deepcopy(stock)
    assert stock.training
    assert not frozen.training
    assert type(frozen) is type(stock)
    for parameter in stock.parameters():
        parameter.data.zero_()
    assert assert_same(frozen, before, x)
    torch.testing.assert_close(frozen.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert torch.equal(frozen[0].weight, before[0].weight)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.train(),
        lambda model: model.load_state_dict(model.state_dict()),
        lambda model: model.double(),
        lambda model: model.to("meta"),
        lambda model: model[0].weight.mul_(2),
        lambda model: model[0].weight[0].zero_(),
        lambda model: model(torch.randn(1, 3, 8, 8, requires_grad=True)),
    ],
)
def test_changes_are_refused(change):
    frozen = freeze(small_network()).eval().float().to("cpu")
    with pytest.raises(ValueError, match="accelerate"):
        change(frozen)


def test_a_weight_shares_no_memory():
    with pytest.raises((BufferError, RuntimeError)):
        torch.from_dlpack(freeze(small_network())[0].weight.detach()).zero_()


def test_a_write_to_a_small_parameter_takes_effect():
    stock, x = small_network(), torch.randn(2, 3, 8, 8)
    assert_same(frozen := freeze(stock), stock, x)
    for model in (frozen, stock):
        model[1].running_mean.add_(1), model[5].bias.data.add_(1)
    assert assert_same(frozen, stock, x)


def test_bad_arguments():
    with pytest.raises(TypeError, match="model must be"):
        freeze(F.relu)
    with pytest.raises(TypeError, match="skip_padding"):
        freeze(nn.ReLU(), skip_padding="yes")
    with pytest.raises(ValueError, match="weight is on meta"):
        freeze(nn.Linear(2, 2, device="meta"))


def test_copies_and_pickles_are_frozen_too():
    stock, x = small_network(), torch.randn(2, 3, 8, 8)
    (frozen := freeze(stock))(x)
    assert b"_frozen" not in pickle.dumps(frozen)
    for twin in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
        assert "conv2d + batch_norm + relu" in assert_same(twin, stock, x)


def test_a_stored_model_loads():
    stored = torch.load(DATA / "frozen-model.pt", weights_only=False)
    torch.testing.assert_close(stored["model"](stored["x"]), stored["y"])
    assert "conv2d + batch_norm + relu" in steps_of(stored["model"], stored["x"])


def test_an_error_is_pytorchs_and_leaves_it_usable():
    frozen = freeze(stock := small_network())
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        frozen(torch.randn(2, 4, 8, 8))
    assert "conv2d + batch_norm + relu" in assert_same(frozen, stock, torch.randn(2, 3, 8, 8))


def test_what_stays_pytorchs_has_its_reason():
    with sparsenn.trace() as decisions:
        freeze(nn.Linear(4, 4).double())(torch.ones(2, 4).double())
    assert [(each.op, each.path) for each in decisions] == [("linear", "torch")]
    assert "float32" in decisions[0].reason


def test_the_profile_shows_what_was_fused():
    stock = nn.Sequential(*small_network(), nn.Softplus())
    report = str(sparsenn.torch.profile(freeze(stock), torch.randn(2, 3, 8, 8)))
    assert "conv2d + batch_norm + relu" in report
    assert "softplus" in report


MASKS = {
    "right": lambda at: at < 5,
    "left": lambda at: at >= 19,
    "holes": lambda at: at % 3 == 1,
    "all padding": lambda at: at < 0,
}


def padded_masks():
    return [torch.stack([torch.arange(24) < 20, is_real(torch.arange(24))]) for is_real in MASKS.values()]


def skipping(frozen, *args, **kwargs):
    result = frozen(*args, **kwargs)
    with sparsenn.trace() as decisions:
        frozen(*args, **kwargs)
    return result, next(each for each in decisions if each.op == "skip_padding")


@pytest.mark.parametrize("name", ["Bert", "DistilBert", "Roberta", "MPNet", "T5Encoder", "GPT2"])
def test_skipping_padding_changes_no_other_output(name):
    frozen, ids = freeze(stock := text_model(name), skip_padding=True), torch.randint(3, 50, (2, 24))
    for mask, kind in zip(padded_masks(), MASKS, strict=True):
        found, decision = skipping(frozen, input_ids=ids, attention_mask=mask.long())
        expected = stock(input_ids=ids, attention_mask=mask.long())
        torch.testing.assert_close(found[0][mask], expected[0][mask], rtol=1e-4, atol=2e-5)
        torch.testing.assert_close(found.get("pooler_output"), expected.get("pooler_output"), rtol=1e-4, atol=2e-5)
        assert found[0].shape == expected[0].shape
        assert found[0].isfinite().all()
        assert decision.path == "sparse" or kind == "all padding", decision


@pytest.mark.kernels
def test_pytorchs_own_encoder_skips_padding():
    frozen, x = freeze(stock := encoder(), skip_padding=True), torch.randn(2, 24, 32)
    for mask in padded_masks()[:3]:
        found, decision = skipping(frozen, x, src_key_padding_mask=~mask)
        expected = copy.deepcopy(stock).double()(x.double(), src_key_padding_mask=~mask)
        torch.testing.assert_close(found[mask], expected[mask].float(), rtol=1e-4, atol=2e-5)
        assert decision.path == "sparse"


def test_pytorchs_own_encoder_takes_a_mask():
    stock, x = encoder(), torch.randn(2, 12, 32)
    assert "linear + relu" in assert_same(freeze(stock), stock, x, mask=torch.randn(12, 12) > 1)


def test_whispers_encoder():
    whisper = pytest.importorskip("transformers.models.whisper.modeling_whisper")
    sizes = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 64}
    stock = whisper.WhisperEncoder(whisper.WhisperConfig(**sizes, num_mel_bins=8, max_source_positions=10))
    assert "linear + linear + linear" in assert_same(freeze(stock), stock, torch.randn(2, 8, 20))


def test_a_model_that_reads_its_padding_keeps_its_answer():
    stock = Formula(lambda m, ids, mask: m.bert(ids, mask)[0].mean(1), bert=text_model("Bert"))
    ids, mask = torch.randint(3, 50, (2, 24)), padded_masks()[0].long()
    found, decision = skipping(freeze(stock, skip_padding=True), ids, mask)
    torch.testing.assert_close(found, stock(ids, mask), rtol=1e-4, atol=2e-5)
    assert decision.path == "dense"
    assert "through mean" in decision.reason


def test_generate_gives_the_same_tokens():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0)
    stock, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(1, 50, (2, 5))
    options = {"attention_mask": torch.ones_like(prompt), "min_new_tokens": 5, "max_new_tokens": 5, "pad_token_id": 0}
    frozen = freeze(stock)
    assert torch.equal(frozen.generate(prompt, **options), stock.generate(prompt, **options))
    with sparsenn.trace() as decisions:
        frozen.generate(prompt, **options)
    assert sum(each.reason == "frozen: addmm + gelu_tanh" for each in decisions) == 5


@pytest.mark.parametrize(
    ("axes", "options", "is_taken"),
    [
        (2, {"kernel_size": 2, "stride": 2}, True),
        (2, {"kernel_size": (4, 3), "stride": 2, "padding": 1, "output_padding": (0, 1), "groups": 2}, True),
        (1, {"kernel_size": 3, "stride": 3, "dilation": 2}, True),
        (3, {"kernel_size": 3, "stride": (1, 2, 2), "groups": 16}, True),
        (2, {"kernel_size": 1, "stride": 2}, False),
    ],
)
def test_transposed_convolutions(axes, options, is_taken):
    up = getattr(nn, f"ConvTranspose{axes}d")(16, 16, **options)
    stock = Formula(lambda m, x: m.up(F.pad(x, (1, 0))).relu(), up=up)
    frozen = freeze(stock)
    for shape in [(2, 16, *[5] * axes), (1, 16, *[1] * axes)]:
        assert assert_same(frozen, stock, torch.randn(shape)).count(f"conv_transpose{axes}d + relu") == is_taken
    assert torch.equal(frozen.up.weight.clone(), up.weight)
